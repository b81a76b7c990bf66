"""Products in integers: every backend gives the bits of `integer_sums`."""

from dataclasses import replace

import pytest
import torch

from shared.model.quantization.matrix import W8A8, Quantized, Scaling, seeded
from shared.ops.native import NativeOps
from shared.ops.reference import integer_sums
from tests.shared.ops.test_experts import grouped, routed
from tests.shared.ops.test_linear import ACTIVATIONS, linear
from tests.support.devices import INTERPRETED

# The dtype changes nothing here. With bfloat16 in their names, these tests run on `amx` too.
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)


@pytest.fixture(params=["extended", "plain"], autouse=True)
def extensions(ops, request):
    """Each backend, with its instructions for dot products and without."""
    if request.param == "extended":
        yield
    elif not isinstance(ops, NativeOps):
        pytest.skip("has one form")
    else:
        before = ops._library.extensions
        assert not ops._library.use_extensions([])
        yield
        ops._library.use_extensions(before)


def defined(x, matrix):
    return integer_sums(x, matrix.codes, matrix.scaling.scales)


def uneven(rows, depth):
    """Neighbouring groups and rows have very different scales."""
    sizes = 10 ** torch.randn(rows, -(-depth // 32)).repeat_interleave(32, 1)[:, :depth]
    return torch.randn(rows, depth + 3)[:, 3:].mul_(sizes)


@pytest.mark.parametrize("depth", [1, 32, 75, 16 * 32 + 33])
def test_a_row_has_the_defined_bits_in_any_batch(ops, dtype, depth):
    x, matrix = uneven(37, depth), seeded(70, depth, W8A8, dtype)
    weight, expected = ops.pack(matrix), defined(x, matrix)
    for rows in (1, 17) if INTERPRETED else (1, 2, 3, 4, 5, 6, 7, 16, 17, 37):
        assert torch.equal(linear(ops, x[-rows:], weight), expected[-rows:]), rows
    assert torch.equal(linear(ops, x, ops.pack(matrix[3:40])), expected[:, 3:40])

    matrix.codes[0, 0] ^= 1
    assert not torch.equal(linear(ops, x, ops.pack(matrix)), expected)


def test_the_error_is_within_half_a_step_of_each_input(ops, dtype):
    x, matrix = uneven(13, 320), seeded(40, 320, W8A8, dtype)
    weights, steps = matrix.widened().double(), x.view(13, 10, 32).abs().amax(2).double() / 127
    error = (linear(ops, x, ops.pack(matrix)) - x.double() @ weights.T).abs()
    bound = steps.repeat_interleave(32, 1) / 2 @ weights.abs().T
    assert 0.05 < (error / bound).max() < 0.5


def test_the_largest_codes_and_inputs_do_not_saturate(ops, dtype):
    codes = torch.tensor([0, 255], dtype=torch.uint8)[:, None].repeat(1, 64)
    scales = torch.tensor([[1, 2], [-1, -2]], dtype=torch.bfloat16)
    weight = ops.pack(Quantized(codes, 64, Scaling(W8A8, dtype, scales)))
    x = torch.tensor([127.0, -127.0] * 8)[:, None].repeat(1, 64)
    assert torch.equal(linear(ops, x, weight), x[:, :1] * 96 * torch.tensor([-128, -127]))


def test_an_input_halfway_between_two_codes_gets_the_even_one(ops, dtype):
    codes = 128 + torch.eye(32, dtype=torch.uint8)
    weight = ops.pack(Quantized(codes, 32, Scaling(W8A8, dtype, torch.ones(32, 1).bfloat16())))
    out = linear(ops, torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5] + [0] * 26]), weight)
    assert out[0, :6].tolist() == [127, 0, 2, 2, 0, -2]


def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others(ops, dtype):
    x, matrix = torch.randn(14, 100), seeded(20, 100, W8A8, dtype)
    x[0, 5], x[1, 40], x[2, 99], x[3, 64] = torch.nan, torch.inf, -torch.inf, -torch.nan
    x[4], x[5, 32:64], x[6, :32], x[7] = 0, 0, 1e-42, 1e30 * x[7]
    out = linear(ops, x, ops.pack(matrix))
    assert out[:4].isnan().all()
    assert torch.equal(out[4:], defined(x[4:], matrix))
    assert out[4:].isfinite().all()
    assert not out[4].any()


def test_biases_gates_and_residuals_follow_as_they_do_floats(ops, dtype):
    x, residual, (gate_bias, up_bias) = torch.randn(13, 90), torch.randn(13, 41), torch.randn(2, 41)
    gate, up = (seeded(41, 90, W8A8, dtype) for _ in "ab")
    out = linear(ops, x, ops.pack(up, up_bias), residual=residual)
    assert torch.equal(out, defined(x, up) + up_bias + residual)
    out = linear(ops, x, ops.pack_gated(gate, up, gate_bias, up_bias), activation="silu")
    expected = ACTIVATIONS["silu"](defined(x, gate) + gate_bias) * (defined(x, up) + up_bias)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("rows", [2, 30])
def test_each_pair_gets_the_bits_of_its_expert(ops, dtype, rows):
    x, routing = uneven(rows, 70), routed(ops, torch.randn(rows, 3), 2)
    gates, ups = ([seeded(21, 70, W8A8, dtype) for _ in range(3)] for _ in "ab")
    each = torch.stack([defined(x, g) * defined(x, u) for g, u in zip(gates, ups, strict=True)], 1)
    expected = each[torch.arange(rows)[:, None], routing.experts].flatten(0, 1)
    for inputs in x, x.repeat_interleave(2, 0):
        assert torch.equal(grouped(ops, inputs, ops.pack_experts(gates, ups), routing), expected)
    assert not torch.equal(grouped(ops, x, ops.pack_experts(gates[::-1], ups), routing), expected)


def test_codes_that_do_not_fill_their_groups_are_refused(ops, dtype):
    matrix = seeded(4, 40, W8A8, dtype)
    with pytest.raises(ValueError, match="whole groups"):
        ops.pack(replace(matrix, codes=matrix.codes[:, :40]))
