"""Gemma 4's configs at their published sizes, and what its unlike layers ask of a rank."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from decoder_service.models import describe_model
from decoder_service.models.description import check_config
from decoder_service.models.layer import weight_shapes
from decoder_service.models.rotary import frequencies
from decoder_service.models.shard import plan_shards
from decoder_service.worker.memory.graph_trial import GraphTrial
from shared.device import open_device
from shared.device.cpu import CpuDevice
from shared.ops.autotune import PLAIN
from splitserve.protocol.errors import StartupError
from tests.support.families import seeded_checkpoint
from tests.support.ranks import starts

SLIDING, FULL = "sliding_attention", "full_attention"
LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 30.0,
}
TEXT_CONFIGS = {
    "E2B": {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": None,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "26B-A4B": LARGE
    | {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "ending in a window": {"num_hidden_layers": 8, "num_global_key_value_heads": 1},
}


def described(text, shapes):
    config = {"model_type": "gemma4", "text_config": text}
    return describe_model(SimpleNamespace(config=config, names=shapes.keys, shape=shapes.get))


@pytest.mark.ci
@pytest.mark.parametrize("name", TEXT_CONFIGS)
def test_each_layers_shapes_and_frequencies_are_those_of_transformers(name):
    import transformers

    config = transformers.Gemma4TextConfig(**copy.deepcopy(TEXT_CONFIGS[name]))
    with torch.device("meta"):
        model = transformers.Gemma4TextModel(config)
    shapes = {f"model.language_model.{k}": tuple(v.shape) for k, v in model.state_dict().items()}
    spec = described(TEXT_CONFIGS[name], shapes)
    assert weight_shapes(spec) == shapes
    assert spec.windows == tuple(layer.self_attn.sliding_window for layer in model.layers)
    assert described(json.loads(config.to_json_string()), shapes) == spec

    rotary = type(model.rotary_emb)(config)
    for kind, rope in zip((FULL, SLIDING), spec.ropes, strict=True):
        theirs = getattr(rotary, f"{kind}_inv_freq")  # whose last bit follows the CPU
        torch.testing.assert_close(frequencies(*rope), theirs, rtol=2**-22, atol=0)
    if name == "E2B":
        assert [shape.kv_layer for shape in spec.layer_shapes[14:20]] == [None, *[13] * 4, 14]
        with pytest.raises(StartupError, match=r"--pp is 2.*num_kv_shared_layers"):
            plan_shards(spec, 2, 1)
    elif spec.per_layer:
        with pytest.raises(StartupError, match=r"--pp is 2.*hidden_size_per_layer_input"):
            plan_shards(spec, 2, 1)
    else:
        assert len(plan_shards(spec, 2, 16)) == 32


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "sources"), [("gemma4", [None, None]), ("gemma4-small", [None, None, 0, 1])]
)
def test_the_trial_of_graphs_runs_a_layer_of_each_kind(name, sources, monkeypatch):
    monkeypatch.setattr(CpuDevice, "captures_graphs", True)
    trial = GraphTrial.of(starts(seeded_checkpoint(name))[0])
    assert [shape.kv_layer for shape in trial.spec.layer_shapes] == sources
    form = trial.prepare(open_device(torch.device("cpu")))
    plain, padded = (torch.cat(form(each).outputs) for each in (PLAIN, "graphs"))
    assert torch.equal(plain, padded) and not torch.equal(plain[0], plain[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention to 'all'"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers to 25"),
        ({"num_kv_shared_layers": 99}, "num_kv_shared_layers to 99"),
        ({"per_layer_config": {"05": {"head_dim": 512}}}, "per_layer_config.11"),
        ({"per_layer_config": {"0": {"sliding_window": 8}}}, "per_layer_config.0.*sliding_window"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "num_key_value_heads to 3"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ({"pad_token_id": 262144}, "malformed.*pad_token_id"),
        ({"enable_moe_block": True}, "malformed.*num_experts"),
        ({"final_logit_softcapping": 0}, "malformed.*logit_cap"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(text, message):
    check_config({"model_type": "gemma4", "text_config": {"num_hidden_layers": 30}})
    with pytest.raises(StartupError, match=message):
        check_config({"model_type": "gemma4", "text_config": text})
