"""Quantising floats as they load."""

import numpy as np
import pytest
import torch

from shared.model.quantization import matrix
from shared.model.quantization.matrix import W8A8, quantize


def weights(columns, depth, dtype=torch.float32):
    """With outliers, as trained ones have."""
    noise = torch.randn(2, columns, depth, generator=torch.Generator().manual_seed(0))
    return (noise[0] * noise[1].exp() / 50).to(dtype)


def same(one, other):
    pairs = (one.codes, other.codes), (one.scaling.scales, other.scaling.scales)
    return all(torch.equal(*pair) for pair in pairs)


def by_scalars(group):
    """A group's scale and codes by IEEE 754 alone, which leaves a CPU no choice."""
    bits = int((max(map(abs, group)) * np.float32(1 / 127)).view(np.uint32))
    scale = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return float(scale), [round(float(weight / scale)) + 128 for weight in group]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_vector_instructions_give_the_codes_of_scalar_arithmetic(dtype):
    weight = weights(40, 256, dtype)
    weight[0, :32] = torch.arange(-127, 127, 8) + 0.5 * (torch.arange(32) > 0)  # ties
    scales, codes = zip(*map(by_scalars, weight.float().view(-1, 32).numpy()), strict=True)
    found = quantize(weight)
    assert found.scaling.scales.flatten().tolist() == list(scales)
    assert found.codes.view(-1, 32).tolist() == list(codes)
    assert (found.scaling.encoding, found.dtype) == (W8A8, dtype)


@pytest.mark.parametrize("depth", [5, 64, 77])
def test_each_weight_is_within_half_a_step_and_each_group_uses_its_whole_range(depth):
    weight = weights(300, depth)
    before, found = weight.clone(), quantize(weight)
    steps = found.scaling.scales.float().repeat_interleave(32, 1)[:, :depth]
    assert ((found.widened() - weight).abs() <= 0.5001 * steps).all()
    assert ((found.codes.view(-1, 32) - 128.0).abs().amax(1) == 127).all()
    assert torch.equal(weight, before)


def test_a_rows_codes_depend_on_that_row_alone(monkeypatch):
    """So a rank of --tp gets the codes that one rank alone has for those rows."""
    weight = weights(50, 72)
    whole = quantize(weight)
    monkeypatch.setattr(matrix, "_BLOCK_WEIGHTS", 7 * 72)
    assert same(quantize(weight[11:38]), whole[11:38])
    assert same(quantize(weight.T.contiguous().T), whole)  # as some families store their experts
    assert not same(quantize(weight[12:39]), whole[11:38])


def test_zeros_stay_zeros_and_a_broken_weight_spoils_its_own_group():
    weight = weights(4, 64)
    weight[0], weight[1, :32], weight[2, 3], weight[3, 3] = 0, 1e-44, torch.nan, torch.inf
    widened = quantize(weight).widened()
    assert not widened[0].any() and not widened[1, :32].any()
    assert widened[2:, :32].isnan().all() and widened[:, 32:].isfinite().all()
