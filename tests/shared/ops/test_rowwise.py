import pytest
import torch
from torch.nn import functional


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(1, 576), (1, 3), (5, 18)])
def test_norm_matches_float64(ops, center, heads, width):
    x, residual = torch.randn(2, 4, heads * width + 2)[:, :, 1:-1] + 3
    weight, bias = torch.randn(2, width)
    norm = functional.layer_norm if center else functional.rms_norm
    plain = norm(x.double().unflatten(1, (heads, width)), [width], weight.double(), eps=0.01)
    out = torch.empty(x.shape)
    ops.norm(x, weight, out, 0.01, center=center)
    torch.testing.assert_close(out, plain.flatten(1).float())
    expected = (plain + bias).flatten(1) + residual
    ops.norm(x, weight, x, 0.01, center=center, bias=bias, residual=residual)
    torch.testing.assert_close(x, expected.float())


@pytest.mark.parametrize("head_dim", [2, 64, 72])
def test_rope_rotates_half_against_half(ops, head_dim):
    x, angles = torch.randn(5, 3 * head_dim), 10 * torch.rand(5, head_dim // 2)
    pairs = torch.complex(*x.double().view(5, 3, 2, -1).unbind(2))
    turned = pairs * torch.exp(1j * angles.double())[:, None]
    ops.rope(x, angles.cos(), angles.sin())
    torch.testing.assert_close(x, torch.cat([turned.real, turned.imag], 2).flatten(1).float())


def test_rope_leaves_the_rest_of_a_wider_head_alone(ops):
    x, (cos, sin) = torch.randn(5, 3, 50), torch.randn(2, 5, 7)
    turned, rest = x[:, :, :14].flatten(1), x[:, :, 14:].clone()
    ops.rope(turned, cos, sin)
    ops.rope(x.flatten(1), cos, sin, 50)
    assert torch.equal(x, torch.cat([turned.view(5, 3, 14), rest], 2))
    with pytest.raises(ValueError, match="head of 10 does not have 14"):
        ops.rope(x.flatten(1), cos, sin, 10)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gate_matches_float64(ops, activation):
    x, gates = torch.randn(2, 3, 1030)[:, :, 1:-2]
    gates[0, :2] = torch.tensor([-200, 200])
    expected = x * getattr(functional, activation)(gates.double())
    ops.gate(x, gates, activation)
    torch.testing.assert_close(x, expected.float())


def test_soft_cap_matches_float64_and_keeps_what_is_not_a_number(ops):
    wider = 40 * torch.randn(2, 16390)  # more than one thread takes at a time
    x, edges = wider[:, 1:-2], wider[:, [0, -2]]
    x[0, :6] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0, -1e-3])
    expected = 30 * (x.double() / 30).tanh()
    ops.soft_cap(x, 30)
    torch.testing.assert_close(x, expected.float(), atol=6e-6, rtol=0, equal_nan=True)
    assert torch.equal(wider[:, [0, -2]], edges)


def test_a_head_is_normalised_and_rotated_alike_alone_and_among_others(ops):
    x, weight, (cos, sin) = torch.randn(3, 5 * 18), torch.randn(18), torch.randn(2, 3, 9)

    def prepared(x, eps=1e-6):
        x = x.clone()
        ops.norm(x, weight, x, eps)
        ops.rope(x, cos, sin)
        return x

    assert torch.equal(prepared(x[:, 18:54]), prepared(x)[:, 18:54])
    assert not torch.equal(prepared(x[:, 18:54], eps=2e-6), prepared(x)[:, 18:54])
