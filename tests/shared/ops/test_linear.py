import pytest
import torch
from torch.nn import functional

from tests.support.devices import DTYPES, rounded

ACTIVATIONS = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}


def layer(columns, depth, dtype):
    return (torch.randn(columns, depth) / depth**0.5).to(dtype), torch.randn(columns)


def product(ops, x, weight, bias):
    if ops.name in ("amx", "avx512bf16") and weight.dtype == torch.bfloat16:
        x = x.bfloat16()
    return functional.linear(rounded(ops, x, weight.dtype).double(), weight.double(), bias.double())


def linear(ops, x, weight, **options):
    out = torch.full((len(x), weight.out_features), torch.nan)
    ops.linear(x, weight, out, **options)
    return out


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 17, 33), (7, 100, 75), (131, 70, 1100)])
def test_linear_matches_float64(ops, dtype, shape):
    rows, columns, depth = shape
    x, (weight, bias) = torch.randn(rows, depth), layer(columns, depth, dtype)
    assert_close(linear(ops, x, ops.pack(weight, bias)), product(ops, x, weight, bias))
    assert_close(linear(ops, x, ops.pack(weight)), product(ops, x, weight, 0 * bias))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gate_is_activated_and_multiplies_the_up_projection(ops, dtype, activation):
    x = torch.randn(9, 50)
    (gate, gate_bias), (up, up_bias) = layer(83, 50, dtype), layer(83, 50, dtype)
    activated = ACTIVATIONS[activation](product(ops, x, gate, gate_bias))
    assert_close(linear(ops, x, ops.pack(gate, gate_bias), activation=activation), activated)
    gated = linear(ops, x, ops.pack_gated(gate, up, gate_bias, up_bias), activation=activation)
    assert_close(gated, activated * product(ops, x, up, up_bias))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_hold_over_the_whole_range(ops, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e15, -200, 200, 1e15])])[None]
    out = linear(ops, torch.ones(1, 1), ops.pack(x.T.contiguous()), activation=activation)
    expected = ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(out.double(), expected, atol=1e-6, rtol=1e-6)


def test_the_residual_is_one_last_addition_and_may_be_the_output(ops, dtype):
    x, residual = torch.randn(8, 40), torch.randn(8, 45)
    weight = ops.pack(*layer(45, 40, dtype))
    expected = linear(ops, x, weight, activation="silu") + residual
    ops.linear(x, weight, residual, residual, "silu")
    assert torch.equal(residual, expected)


def test_slices_of_buffers_work_and_their_neighbours_are_left_alone(ops, dtype):
    inputs, outputs = torch.full((5, 60), torch.nan), torch.full((7, 50), 7.0)
    x, weight = inputs[:, 3:40].normal_(), ops.pack(*layer(21, 37, dtype))
    expected = outputs.clone()
    expected[1:6, 5:26] = linear(ops, x.contiguous(), weight)
    ops.linear(x, weight, outputs[1:6, 5:26])
    assert torch.equal(outputs, expected)


@pytest.mark.parametrize("gated", [False, True])
def test_a_column_has_the_same_bits_in_any_share_of_the_weight(ops, dtype, gated):
    x, (first, bias), (second, _) = torch.randn(7, 90), layer(200, 90, dtype), layer(200, 90, dtype)

    def share(columns, x=x):
        if gated:
            weight = ops.pack_gated(first[columns], second[columns], bias[columns])
        else:
            weight = ops.pack(first[columns], bias[columns])
        return linear(ops, x, weight, activation="gelu_tanh")

    whole = share(slice(None))
    shares = [share(slice(a, b)) for a, b in [(0, 1), (1, 67), (67, 70), (70, 200)]]
    assert torch.equal(torch.cat(shares, 1), whole)

    # The control: the same terms in another order give other bits.
    first, second = first.flip(1), second.flip(1)
    reordered = share(slice(None), x.flip(1))
    assert torch.allclose(reordered, whole, atol=1e-4)
    assert not torch.equal(reordered, whole)


@pytest.mark.parametrize("depth", [1, 30, 33, 64])
def test_what_is_not_finite_stays_in_its_own_row_and_column(ops, dtype, depth):
    """Tiles reach past a weight's depth and a block's rows, and zero times NaN is NaN."""
    x, (weight, _) = torch.randn(19, depth), layer(70, depth, dtype)
    expected = linear(ops, x, ops.pack(weight))
    x[9], weight[16], expected[9], expected[:, 16] = torch.nan, torch.nan, 0, 0
    assert torch.equal(linear(ops, x, ops.pack(weight)).nan_to_num(), expected)


@pytest.mark.parametrize("dtype", DTYPES[1:], indirect=True)
def test_every_normal_or_half_precision_weight_is_read_exactly(ops, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.float().abs() >= torch.finfo(torch.float32).tiny]
    assert torch.equal(linear(ops, torch.ones(1, 1), ops.pack(values[:, None]))[0], values.float())


def test_an_operand_in_its_own_dtype_changes_no_bit_of_the_product(ops, dtype):
    x, norm = torch.randn(5, 40), torch.randn(40)
    first, second = (ops.pack(*layer(40, 40, dtype)) for _ in range(2))

    def through(operand_dtype):
        normed, activated = torch.empty(2, 5, 40, dtype=operand_dtype)
        ops.norm(x, norm, normed, 1e-5)
        ops.linear(normed, first, activated, activation="silu")
        return linear(ops, activated, second)

    expected = through(torch.float32)
    assert torch.equal(through(ops.operand_dtype(dtype)), expected)
    x[0, 0] += 0.1
    assert not torch.equal(through(ops.operand_dtype(dtype)), expected)
