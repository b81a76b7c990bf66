import math

import pytest
import torch

from shared.ops import Routing
from tests.shared.ops.test_linear import linear
from tests.support.devices import INTERPRETED

INF, NAN = math.inf, math.nan


def routed(ops, logits, chosen, renormalize=True):
    routing = Routing.empty(len(logits), chosen, logits.shape[1], ops.device)
    ops.route(logits, routing, renormalize)
    return routing


def grouped(ops, x, weight, routing, activation=None):
    out = torch.full((len(routing.order), weight.out_features), NAN)
    ops.grouped_linear(x, weight, routing, out, activation)
    return out


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 5), (9, 21, 4), (4, 70, 18)])
def test_a_row_gets_its_best_experts_in_id_order_with_their_softmax(ops, shape, renormalize):
    rows, experts, chosen = shape
    logits = 3 * torch.randn(rows, experts + 2)[:, 2:] + 100  # whose exp would overflow
    routing = routed(ops, logits, chosen, renormalize)
    expected = logits.topk(chosen).indices.sort().values
    weights = logits.double().softmax(1).gather(1, expected)
    weights /= weights.sum(1, keepdim=True) if renormalize else 1
    assert routing.experts.tolist() == expected.tolist()
    torch.testing.assert_close(routing.weights.double(), weights, atol=1e-7, rtol=1e-5)


def test_each_weight_is_multiplied_by_its_experts_scale_which_changes_no_choice(ops):
    logits, scales = torch.randn(5, 21), 9 * torch.rand(21)
    plain, scaled = routed(ops, logits, 4), Routing.empty(5, 4, 21, ops.device)
    ops.route(logits, scaled, True, scales)
    assert torch.equal(scaled.experts, plain.experts)
    assert torch.equal(scaled.weights, plain.weights * scales[plain.experts])


def test_a_sum_of_one_term_scales_rows_in_place(ops):
    x, scale = torch.randn(3, 37), torch.tensor([0.3])
    expected = x * scale
    ops.weighted_sum(x, scale.expand(3, 1), x)
    assert torch.equal(x, expected)


def test_pairs_are_listed_by_expert_and_none_is_dropped(ops):
    logits = torch.randn(45, 31)  # more pairs than Triton takes in one turn
    logits[:, 3], logits[:, [0, 30]] = 9, -9
    routing = routed(ops, logits, 25)
    experts = routing.experts.flatten().tolist()
    assert routing.order.tolist() == sorted(range(45 * 25), key=experts.__getitem__)
    assert routing.counts.tolist() == [experts.count(expert) for expert in range(31)]
    assert routing.counts[[0, 3, 30]].tolist() == [0, 45, 0]


def test_ties_go_to_the_lower_id(ops):
    logits = torch.randint(3, (30, 11)).float()
    logits[0], logits[1, ::2], logits[1, 1::2] = 0, -0.0, 0.0
    best = [sorted(range(11), key=lambda expert: -row[expert])[:4] for row in logits.tolist()]
    assert routed(ops, logits, 4).experts.tolist() == list(map(sorted, best))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's
@pytest.mark.parametrize("renormalize", [False, True])
def test_logits_that_are_not_finite_get_real_experts_and_weights_that_show_it(ops, renormalize):
    """Padding rows may hold anything, and a broken router must not go unnoticed."""
    logits = torch.tensor([[NAN] * 5, [-INF] * 5, [1, 2, 3, NAN, 0], [1, INF, 3, 2, 0]])
    routing = routed(ops, logits, 2, renormalize)
    assert routing.experts.tolist() == [[0, 1], [0, 1], [2, 3], [1, 2]]
    assert routing.weights.isnan().any(1).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 83, 50), (150, 21, 140 if INTERPRETED else 1100)])
def test_a_pair_gets_the_bits_of_its_experts_own_linear_layer(ops, dtype, shape, gated):
    """The last shape cuts the first expert's rows into several blocks."""
    rows, columns, depth = shape
    matrices = (torch.randn(1 + gated, 5, columns, depth) / depth**0.5).to(dtype)
    routing = routed(ops, torch.randn(rows, 5) + torch.tensor([9, 0, -9, 0, -1]), 2)
    x = torch.randn(2 * rows, depth)
    pack = ops.pack_gated if gated else ops.pack
    each = [linear(ops, x, pack(*own), activation="silu") for own in matrices.unbind(1)]
    each, experts, pairs = torch.stack(each), routing.experts.flatten(), torch.arange(2 * rows)

    weight = ops.pack_experts(*matrices)
    assert torch.equal(grouped(ops, x, weight, routing, "silu"), each[experts, pairs])
    shared = grouped(ops, x[:rows], weight, routing, "silu")
    assert torch.equal(shared, each[experts, pairs // 2])
    assert not torch.equal(shared, each[experts.flip(0), pairs // 2])


def test_a_share_of_the_columns_has_the_same_bits_and_leaves_its_neighbours_alone(ops, dtype):
    x, matrices = torch.randn(6, 45)[:, 4:41], torch.randn(2, 4, 37, 70).to(dtype).mT
    routing = routed(ops, torch.randn(6, 4), 3)
    expected, out = torch.full((2, 20, 80), 7.0)
    expected[1:19, 5:26] = grouped(ops, x, ops.pack_experts(*matrices), routing)[:, 19:40]
    ops.grouped_linear(x, ops.pack_experts(*matrices[:, :, 19:40]), routing, out[1:19, 5:26])
    assert torch.equal(out, expected)


@pytest.mark.parametrize("width", [1, 45, 1100])
def test_the_weighted_sum_matches_float64_and_the_residual_comes_last(ops, width):
    x, weights = torch.randn(15, width + 3)[:, 3:], torch.rand(5, 3)
    out, residual = torch.randn(2, 5, width + 1)[:, :, 1:]
    ops.weighted_sum(x, weights, out)
    expected = torch.einsum("rt,rtw->rw", weights.double(), x.unflatten(0, (5, 3)).double())
    torch.testing.assert_close(out.double(), expected, atol=1e-6, rtol=1e-6)
    out += residual
    ops.weighted_sum(x, weights, residual, residual)
    assert torch.equal(residual, out)


def test_the_weighted_sum_takes_its_terms_from_first_to_last(ops):
    """Beside the large term, a 1 is rounded away."""
    x, out = torch.tensor([[1, 2.0**25], [2.0**25, -(2.0**25)], [-(2.0**25), 1]]), torch.empty(1, 2)
    ops.weighted_sum(x, torch.ones(1, 3), out)
    assert out.tolist() == [[0, 1]]


def test_a_replay_routes_anew(ops):
    x, logits, out = torch.randn(3, 20), torch.randn(3, 6), torch.empty(6, 9)
    weight, routing = ops.pack_experts(torch.randn(6, 9, 20)), routed(ops, logits, 2)
    before = grouped(ops, x, weight, routing)
    replay = ops.capture(
        lambda: (ops.route(logits, routing, True), ops.grouped_linear(x, weight, routing, out))
    )
    logits.neg_()
    replay()
    assert torch.equal(out, grouped(ops, x, weight, routed(ops, logits, 2)))
    assert not torch.equal(out, before)
