"""Sparse configs, in the forms that are on the hub, against what transformers builds from them."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from decoder_service.models import describe_model
from decoder_service.models.layer import weight_shapes
from tests.support.rotary import angles

pytestmark = pytest.mark.ci

FEW = {"num_hidden_layers": 7}
TOWER = {"vision_config": {"num_hidden_layers": 1}}
QWEN_TOWER = {"vision_config": {"depth": 1}}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
GEMMA = {**FEW, "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}

CONFIGS = {
    "llama": FEW,
    "llama with llama3": {
        **FEW,
        "rope_theta": 5e5,
        "max_position_embeddings": 131072,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
    },
    "llama with all of yarn": {
        **FEW,
        "rope_parameters": YARN
        | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1, "mscale_all_dim": 0.7},
    },
    "qwen2": {**FEW, "sliding_window": 32768, "num_key_value_heads": None},
    "qwen2 with dynamic": {**FEW, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "qwen2 with windows": {**FEW, "use_sliding_window": True, "max_window_layers": 5},
    "qwen3 with yarn": {**FEW, "hidden_size": 1024, "sliding_window": None, "rope_scaling": YARN},
    "gemma3_text": {**FEW, "rope_local_base_freq": 20000, "sliding_window_pattern": 3},
    "gemma3": {**TOWER, "text_config": {**GEMMA, "hidden_size": 2560}},
    "llava": {**TOWER, "text_config": {**FEW, "model_type": "llama", "vocab_size": 32064}},
    "qwen2_audio": {"audio_config": {"encoder_layers": 1}, "text_config": FEW},
    "qwen2_vl": {**FEW, **QWEN_TOWER, "rope_scaling": {"type": "mrope"}},
    "qwen2_5_vl": {**QWEN_TOWER, "text_config": FEW},
    "qwen3_vl": {**QWEN_TOWER, "text_config": FEW},
    "qwen3_5": {**QWEN_TOWER, "text_config": {**FEW, "linear_num_value_heads": 48}},
    "qwen3_5_moe_text with yarn": {**FEW, "full_attention_interval": 3, "rope_parameters": YARN},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_shapes_windows_and_angles_are_those_of_transformers(name):
    import transformers

    model_type = name.split()[0]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[name]))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    shapes = {f"model.{key}": tuple(value.shape) for key, value in model.state_dict().items()}
    text = getattr(model, "language_model", model)
    shapes["lm_head.weight"] = tuple(text.embed_tokens.weight.shape)

    published = {"model_type": model_type, **CONFIGS[name]}
    checkpoint = SimpleNamespace(config=published, names=lambda: list(shapes), shape=shapes.get)
    spec = describe_model(checkpoint)
    assert weight_shapes(spec).items() <= shapes.items()
    attentions = [getattr(layer, "self_attn", None) for layer in text.layers]
    assert spec.windows == tuple(getattr(each, "sliding_window", None) for each in attentions)
    assert spec.attention_scale == next(filter(None, attentions)).scaling

    axes = 3 if spec.rotary_axes else 1
    positions = torch.randint(200, (9, axes), generator=torch.Generator().manual_seed(0)).int()
    ours = angles(spec, positions)
    their_rotary = type(text.rotary_emb)(text.config)
    ids = positions.T[:, None] if spec.rotary_axes else positions.T
    kinds = [("full_attention",), ("sliding_attention",)] if spec.window_rope else [()]
    for index, kind in enumerate(kinds):
        pair = their_rotary(torch.zeros(1), ids, *kind)
        theirs = torch.stack(pair, 2)[0].chunk(2, dim=2)[0].numpy()
        assert abs(ours[:, index] - theirs).max() < 2e-5
        # The slowest frequency, which scaling is about, and in which a small error would hide.
        assert np.allclose(ours[:, index, 1, -1], theirs[:, 1, -1], rtol=1e-5, atol=0)
        assert abs(ours[1:, index] - theirs[:-1]).max() > 0.5
