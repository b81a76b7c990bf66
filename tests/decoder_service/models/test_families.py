from types import SimpleNamespace

import pytest

from decoder_service.models import describe_model
from decoder_service.models.config.text_models import TEXT_MODELS
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import StartupError

GRANITE_4 = {"model_type": "granitemoehybrid"}


@pytest.fixture
def describe(tiny):
    """Describes the tiny checkpoint with changes. None takes an option out."""

    def describe(top=(), text=(), add=(), remove=()):
        checkpoint = Checkpoint(tiny)
        section = {**checkpoint.config["text_config"], **dict(text)}
        section = {name: value for name, value in section.items() if value is not None}
        config = {**checkpoint.config, "text_config": section, **dict(top)}
        names = [name for name in [*checkpoint.names(), *add] if name not in remove]
        return describe_model(SimpleNamespace(config=config, names=lambda: names))

    return describe


@pytest.mark.parametrize(
    ("family", "kinds"), [("idefics3", ("image",)), ("smolvlm", ("image", "video"))]
)
def test_the_family_comes_from_the_model_type(describe, family, kinds):
    spec = describe(top={"model_type": family})
    assert (spec.family, spec.media_kinds, spec.row_width) == (family, kinds, 144)
    assert (spec.vocab_size, spec.max_positions) == (450, 4096)


@pytest.mark.parametrize("text_type", TEXT_MODELS)
def test_the_defaults_are_those_of_transformers(text_type):
    from transformers import AutoConfig

    config, ours = AutoConfig.for_model(text_type), TEXT_MODELS[text_type].defaults
    theirs = vars(type(config)) | {
        name: value for name, value in config.to_dict().items() if value is not None
    }
    # Those that transformers keeps elsewhere are compared in test_published_configs.py.
    elsewhere = {"sliding_window_pattern", "partial_rotary_factor"}
    names = {name for name in ours if "rope" not in name} - elsewhere
    assert {name: ours[name] for name in names} == {name: theirs[name] for name in names}


@pytest.mark.parametrize(
    "text",
    [
        {"rope_parameters": None, "rope_theta": 273768},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_theta": 7.0},
        {"rope_parameters": None, "rms_norm_eps": None, "max_position_embeddings": None},
        {"head_dim": None, "num_key_value_heads": None, "model_type": None},
    ],
)
def test_older_and_sparser_configs_are_read_as_transformers_reads_them(tiny, describe, text):
    from transformers import Idefics3Config

    section = {**Checkpoint(tiny).config["text_config"], **text}
    section = {name: value for name, value in section.items() if value is not None}
    theirs, ours = Idefics3Config(text_config=section).text_config, describe(text=text)
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
    assert (ours.norm_eps, ours.max_positions) == (
        theirs.rms_norm_eps,
        theirs.max_position_embeddings,
    )
    assert (ours.head_dim, ours.kv_heads) == (theirs.head_dim, theirs.num_key_value_heads)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": {"model_type": "bert"}}, "'bert' is not supported.*idefics3"),
        ({"top": {"model_type": ["a"]}}, "is not supported"),
        ({"top": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"top": {"text_config": 3}}, "malformed"),
        ({"text": {"model_type": "mamba"}}, "text_config.model_type to 'mamba'"),
        ({"text": {"model_type": "granite"}}, "text_config.model_type to 'granite'"),
        ({"top": GRANITE_4, "text": {"layer_types": ["attention", "mamba"] * 2}}, "to 'mamba'"),
        ({"top": GRANITE_4, "text": {"position_embedding_type": "nope"}}, "embedding_type to 'no"),
        ({"top": {"model_type": "granite"}, "text": {"residual_multiplier": 0}}, "malformed"),
        ({"text": {"rope_parameters": {"rope_type": "longrope"}}}, "rope_type to 'longrope'"),
        ({"text": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"text": {"sliding_window": 128}}, "sliding_window"),
        ({"text": {"layer_types": ["chunked_attention"] * 4}}, "layer_types to 'chunked"),
        ({"text": {"layer_types": ["full_attention"]}}, "malformed.*layer_types"),
        ({"text": {"rope_parameters": {"mrope_section": [4, 2, 2]}}}, "mrope_section"),
        ({"text": {"rope_parameters": {"rope_type": "llama3"}}}, "malformed.*low_freq_factor"),
        ({"text": {"rope_parameters": {"type": "linear", "factor": 0}}}, "malformed.*factor"),
        ({"text": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ({"text": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"text": {"hidden_act": "relu2"}}, "hidden_act to 'relu2'"),
        ({"text": {"num_key_value_heads": 2}}, "num_key_value_heads"),
        ({"text": {"num_attention_heads": 0}}, "malformed"),
        ({"text": {"num_hidden_layers": "4"}}, "malformed"),
        ({"text": {"num_hidden_layers": 3}}, r"unknown weight .*layers\.3.* and 8 more"),
        ({"text": {"mlp_bias": True}}, "lacks the weight .*bias"),
        ({"remove": ["lm_head.weight"]}, "lacks the weight 'lm_head.weight';"),
        ({"add": ["model.adapter.weight"]}, "unknown weight 'model.adapter.weight';"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name_in_one_line(describe, changes, message):
    with pytest.raises(StartupError, match=message) as refusal:
        describe(**changes)
    assert "\n" not in str(refusal.value)
