"""Small weights written out in full. `tests/system/families` has those that libraries made."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shared.model.checkpoint import Checkpoint
from shared.model.quantization.stored import StoredWeights
from splitserve.protocol.errors import StartupError
from tests.shared.model.quantization.test_scheme import AWQ, FP8, GPTQ, W4, compressed


def words(*shape, value=0x76543210):
    return torch.full(shape, value).int()


GROUPS_OF_8 = {"group_size": 8}
CONFIGS = {
    "fp8": FP8 | {"weight_block_size": [8, 8]},
    "awq": AWQ | GROUPS_OF_8,
    "gptq": GPTQ | GROUPS_OF_8,
    "gptq_v2": GPTQ | GROUPS_OF_8 | {"checkpoint_format": "gptq_v2"},
    "packed": compressed({"weights": W4 | GROUPS_OF_8}),
}
_SCALES = torch.tensor([[1.0, 10.0]] * 8)
_GPTQ = {"qweight": words(2, 8), "qzeros": words(2, 1), "scales": _SCALES.T}
TENSORS = {  # of a layer with 8 outputs and 16 inputs
    "fp8": {"weight": torch.ones(8, 16).to(torch.float8_e4m3fn), "weight_scale_inv": _SCALES[:1]},
    "awq": _GPTQ | {"qweight": words(16, 1)},
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "packed": {
        "weight_packed": words(8, 2),
        "weight_scale": _SCALES,
        "weight_shape": torch.tensor([8, 16]),
    },
}
ALTERNATING = torch.arange(16).int() % 2


@pytest.fixture
def stored(tmp_path):
    def of(format, **changes):
        tensors = {f"a.{k}": v for k, v in (TENSORS[format] | changes).items() if v is not None}
        save_file({k: v.contiguous() for k, v in tensors.items()}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[format]}))
        return StoredWeights(Checkpoint(tmp_path))

    return of


@pytest.mark.parametrize("format", TENSORS)
def test_a_weight_has_its_old_name_and_scales_for_activations_are_left_out(stored, format):
    weights = stored(format, **{name: torch.ones(1) for name in ("input_scale", "k_scale", "bias")})
    assert weights.names == {"a.weight", "a.bias"}
    assert weights.floats("a.weight").shape == (8, 16)


def test_gptqs_first_format_stores_zero_points_less_one_even_where_one_is_zero(stored):
    expected = (torch.arange(16) % 8 - torch.arange(8)[:, None]) * _SCALES.repeat_interleave(8, 1)
    assert torch.equal(stored("gptq_v2").floats("a.weight"), expected)
    borrowed = words(2, 1, value=0x76543210 - 0x11111111)
    assert torch.equal(stored("gptq", qzeros=borrowed).floats("a.weight"), expected)


def test_g_idx_gives_each_input_its_group(stored):
    codes = torch.arange(16) % 8 - 8
    reordered = stored("packed", weight_g_idx=ALTERNATING).floats("a.weight")
    assert torch.equal(reordered, codes * _SCALES[:, ALTERNATING])
    for in_turn in ALTERNATING.sort().values, torch.full((16,), -1):
        assert stored("packed", weight_g_idx=in_turn).read("a.weight").order is None


@pytest.mark.parametrize(
    ("format", "changes", "cause"),
    [
        ("fp8", {"weight": torch.ones(8, 16)}, r"codes are float32 \[8, 16\]"),
        ("fp8", {"weight": torch.ones(8, 16).to(torch.float8_e5m2)}, "codes are float8_e5m2"),
        ("fp8", {"weight": torch.full((8, 16), torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        ("fp8", {"weight_scale_inv": torch.ones(2, 1)}, r"scales are float32 \[2, 1\]"),
        ("fp8", {"weight_scale_inv": torch.ones(1, 2).byte()}, "scales are uint8"),
        ("awq", {"qzeros": None}, "has no zeros"),
        ("awq", {"qzeros": words(1, 1)}, "8 zero points for 16 scales"),
        ("awq", {"qweight": words(16, 1).short()}, "int16"),
        ("gptq", {"qzeros": words(2, 3)}, "neither 4 nor 8 bits"),
        ("gptq", {"g_idx": torch.zeros(16).int()}, "g_idx"),
        ("gptq", {"g_idx": ALTERNATING[:8]}, "g_idx"),
        ("packed", {"weight_shape": None, "weight_scale": torch.ones(8, 3)}, "has no shape"),
        ("packed", {"weight_shape": torch.tensor([8, 24])}, "neither 4 nor 8 bits"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_with_the_weights_name(stored, format, changes, cause):
    with pytest.raises(StartupError, match=rf"'a\.weight'.*{cause}"):
        stored(format, **changes).read("a.weight")
