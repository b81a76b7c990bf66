"""Products with quantised weights, against the same weights widened beforehand."""

from dataclasses import replace

import pytest
import torch

from shared.model.quantization.matrix import (
    CodeFormat,
    Quantized,
    Scaling,
    concatenate,
    floats,
    seeded,
)
from tests.shared.ops.test_experts import grouped, routed
from tests.shared.ops.test_linear import linear
from tests.support.devices import INTERPRETED

# A group that no tile is a multiple of, one of several turns of a loop, and a whole row.
ENCODINGS = [
    CodeFormat("int4", 24, symmetric=False),
    CodeFormat("int4", 128),
    CodeFormat("int8", 32, symmetric=False),
    CodeFormat("int8", 304),
    CodeFormat("fp8", 128),
]
DEPTH = 301  # several chunks, and no whole number of words or groups

each_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=str)


def widened(ops, matrix):
    """As this backend multiplies it."""
    return matrix.widened().to(ops.operand_dtype(matrix.scaling.dtype))


def agree(actual, of_floats):
    """A GPU's compiler may hand terms to the tensor cores in another order than it does floats."""
    if actual.is_cuda:
        return torch.allclose(actual, of_floats, atol=2e-5, rtol=1e-5)
    return torch.equal(actual, of_floats)


def in_pairs(ops, matrix):
    """Whether the product rounds its input to bfloat16, and scales each group's sum."""
    form = matrix.scaling.encoding.kind, matrix.scaling.dtype
    return ops.name in ("amx", "avx512bf16") and form == ("int4", torch.bfloat16)


def check_pairs(actual, x, matrix, bias=0):
    """Against float64, a hundred times closer than rounding the weights or not rounding `x`."""
    expected = x.bfloat16().double() @ matrix.widened().double().T + bias
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-6)


def reordered(matrix, order):
    return replace(matrix, scaling=replace(matrix.scaling, order=order.int()))


@each_encoding
def test_a_row_has_the_bits_of_the_widened_weights_in_any_batch(ops, dtype, encoding):
    x, bias, matrix = torch.randn(15, DEPTH), torch.randn(70), seeded(70, DEPTH, encoding, dtype)
    weight, expected = ops.pack(matrix, bias), linear(ops, x, ops.pack(matrix, bias))
    if in_pairs(ops, matrix):
        check_pairs(expected, x, matrix, bias)
    else:
        assert agree(expected, linear(ops, x, ops.pack(widened(ops, matrix), bias)))
    for rows in (1,) if INTERPRETED else (1, 2, 3, 4, 5, 6):
        assert torch.equal(linear(ops, x[:rows], weight), expected[:rows])
    assert torch.equal(linear(ops, x, ops.pack(matrix[3:40], bias[3:40])), expected[:, 3:40])

    matrix.scaling.scales[0, -1] *= 1.01
    assert not torch.equal(linear(ops, x, ops.pack(matrix, bias)), expected)


@each_encoding
def test_experts_have_the_bits_of_their_widened_weights(ops, encoding):
    x, routing = torch.randn(4, 140), routed(ops, torch.randn(4, 3), 2)
    parts = [[seeded(21, 140, encoding, torch.float32) for _ in range(3)] for _ in range(2)]
    wide = ops.pack_experts(*([matrix.widened() for matrix in part] for part in parts))
    expected = grouped(ops, x, wide, routing, "silu")
    assert agree(grouped(ops, x, ops.pack_experts(*parts), routing, "silu"), expected)
    assert not torch.equal(
        grouped(ops, x, ops.pack_experts(*parts[::-1]), routing, "silu"), expected
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("encoding", [*ENCODINGS[:2], CodeFormat("int4", 8, False)], ids=str)
def test_experts_in_pairs_round_only_their_input_and_take_their_own_order(ops, dtype, encoding):
    plain = [seeded(70, DEPTH, encoding, dtype) for _ in range(3)]
    if not in_pairs(ops, plain[0]):
        pytest.skip("multiplies no pairs")
    x, routing = torch.rand(9, DEPTH), routed(ops, torch.randn(9, 3), 2)  # whose sums grow
    experts = [plain[0], *(reordered(matrix, torch.randperm(DEPTH)) for matrix in plain[1:])]
    each = torch.stack([linear(ops, x, ops.pack(matrix)) for matrix in experts], 1)
    for actual, matrix in zip(each.unbind(1), experts, strict=True):
        check_pairs(actual, x, matrix)
    chosen = each[torch.arange(9)[:, None], routing.experts].flatten(0, 1)
    assert torch.equal(grouped(ops, x, ops.pack_experts(experts), routing), chosen)
    assert not torch.allclose(grouped(ops, x, ops.pack_experts(plain), routing), chosen)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_every_code_is_read_exactly_in_every_place_of_a_word(ops, dtype, kind):
    codes = (torch.arange(256)[:, None] + 17 * torch.arange(8)).to(torch.uint8)
    if kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
        expected = codes.view(torch.float8_e4m3fn).float()
    elif kind == "int8":
        expected = codes - 128.0
    else:
        expected = torch.stack([codes % 16, codes // 16], 2).flatten(1) - 8.0
    depth = expected.shape[1]
    scaling = Scaling(CodeFormat(kind, depth), dtype, torch.ones(256, 1))
    weight = ops.pack(Quantized(codes, depth, scaling))
    assert torch.equal(linear(ops, torch.eye(depth), weight), expected.T)


def test_each_layer_and_expert_takes_its_terms_in_its_own_order(ops):
    x, routing = torch.randn(4, 72), routed(ops, torch.randn(4, 3), 2)
    plain = [seeded(20, 72, ENCODINGS[0], torch.float32) for _ in range(3)]
    experts = [plain[0], *(reordered(matrix, torch.randperm(72)) for matrix in plain[1:])]
    each = torch.stack([linear(ops, x, ops.pack(matrix)) for matrix in experts], 1)
    expected = torch.stack([x @ matrix.widened().T for matrix in experts], 1)
    torch.testing.assert_close(each, expected)
    chosen = each[torch.arange(4)[:, None], routing.experts].flatten(0, 1)
    for inputs in x, x.repeat_interleave(2, 0):
        assert torch.equal(grouped(ops, inputs, ops.pack_experts(experts), routing), chosen)
    assert not torch.allclose(grouped(ops, x, ops.pack_experts(plain), routing), chosen)


def test_parts_of_one_product_stay_quantised_only_if_they_are_alike(ops):
    x, first, second = (
        torch.randn(3, 72),
        *(seeded(20, 72, ENCODINGS[0], torch.float32) for _ in "ab"),
    )
    unlike = seeded(20, 72, ENCODINGS[2], torch.float32), reordered(second, torch.randperm(72))
    for other in second, second.widened(), *unlike:
        gate, up = x @ first.widened().T, x @ floats(other).T
        joined, gated = ops.pack(concatenate([first, other])), ops.pack_gated(first, other)
        torch.testing.assert_close(linear(ops, x, joined), torch.cat([gate, up], 1))
        torch.testing.assert_close(linear(ops, x, gated), gate * up)
        assert bool(joined.scaling) == bool(gated.scaling) == (other is second)
