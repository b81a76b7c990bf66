"""The convolution and the delta rule: their values, and that no way to cut a sequence shows."""

import itertools

import pytest
import torch
from torch.nn import functional

from shared.ops.states import StateMetadata
from tests.support.devices import INTERPRETED
from tests.support.states import state_cache, state_of

ENTRIES, ZEROS = 5, -1


def runs_of(*runs, padding=0):
    """A run is the entry that it reads, and by its number of rows so far, each that it writes."""
    rows = [
        (max(writes) * (done == 1), read, writes.get(done, -1))
        for read, writes in runs
        for done in range(1, max(writes) + 1)
    ]
    return StateMetadata(*torch.tensor(rows + [(0, -1, -1)] * padding).int().T.contiguous())


class Recurrence:
    def cache(self):
        return state_cache(ENTRIES, *self.pieces)

    def run(self, x, cache, *runs, padding=0):
        """On rows with a stride of their own."""
        return self(functional.pad(x, (1, 1))[:, 1:-1], cache, runs_of(*runs, padding=padding))

    def in_one_step(self, x):
        return self.run(x, self.cache(), (ZEROS, {len(x): 0}))


class Conv(Recurrence):
    def __init__(self, ops, width=21, taps=4):
        self.ops, self.weight = ops, torch.randn(taps, width)
        self.width, self.pieces = width, (taps - 1, width)

    def __call__(self, x, cache, runs):
        self.ops.causal_conv(x, self.weight, cache, runs)
        return x

    def expected(self, x):
        padded = functional.pad(x.double().T, (len(self.weight) - 1, 0))
        kernel = self.weight.double().T[:, None]
        return functional.silu(functional.conv1d(padded, kernel, groups=self.width)).T


class Delta(Recurrence):
    """A row of its input is the queries and keys, the values, and the gates."""

    def __init__(self, ops, key_head_of=(0, 1), key_dim=10, value_dim=7):
        self.ops, self.key_head_of, heads = ops, torch.tensor(key_head_of).int(), len(key_head_of)
        self.key_dim, self.pieces = key_dim, (heads, key_dim * value_dim)
        self.decay = torch.stack([torch.linspace(-4, 1, heads), torch.randn(heads)])
        self.widths = [2 * (max(key_head_of) + 1) * key_dim, heads * value_dim, 2 * heads]
        self.width = sum(self.widths)

    def parts(self, x):
        """Keys much longer than 1 would make the state grow without bound."""
        qk, v, gates = x.split(self.widths, 1)
        return qk / (2 * self.key_dim) ** 0.5, v, 3 * gates

    def __call__(self, x, cache, runs):
        qk, v, gates = self.parts(x)
        self.ops.delta_rule(qk, v, gates, self.decay, cache, runs, 0.5, self.key_head_of)
        return v

    def expected(self, x):
        (log_rate, bias), heads, outputs = self.decay.double(), len(self.key_head_of), []
        state = torch.zeros(self.pieces).double().view(heads, self.key_dim, -1)
        for qk, v, gates in zip(*self.parts(x.double()), strict=True):
            (q, k), (b, a) = qk.view(2, -1, 1, self.key_dim)[:, self.key_head_of], gates.chunk(2)
            state *= torch.exp(-log_rate.exp() * functional.softplus(a + bias))[:, None, None]
            state += b.sigmoid()[:, None, None] * k.mT @ (v.view(heads, 1, -1) - k @ state)
            outputs.append((0.5 * q @ state).flatten())
        return torch.stack(outputs)


@pytest.fixture(params=[Conv, Delta])
def layer(request, ops):
    return request.param(ops)


@pytest.mark.parametrize(
    ("kind", "shape", "tokens"),
    [
        (Conv, (530, 4), 9),
        (Conv, (5, 2), 9),
        (Delta, ((0, 0, 1), 24, 70), 3),
        (Delta, ((0,), 128, 128), 3),
        (Delta, ((0,), 6, 5), 100),
    ],
)
def test_it_matches_float64(ops, kind, shape, tokens):
    layer = kind(ops, *shape)
    x = torch.randn(tokens, layer.width)
    torch.testing.assert_close(layer.in_one_step(x), layer.expected(x).float())


def test_gates_far_from_zero_shut_or_open_fully(ops):
    layer = Delta(ops)
    x = torch.randn(8, layer.width)
    x[:, -4:] *= 100
    torch.testing.assert_close(layer.in_one_step(x), layer.expected(x).float())


def test_every_cut_of_a_sequence_gives_the_same_bits_and_state(layer):
    tokens = 10 if INTERPRETED else 40
    x, cache = torch.randn(tokens, layer.width), layer.cache()
    whole = layer.run(x, cache, (ZEROS, {tokens: 0}))
    for entry, sizes in enumerate([[1], [2], [3, 1, 4], [7, 2]], start=1):
        ends = itertools.accumulate(itertools.cycle(sizes), initial=0)
        cuts = itertools.pairwise([*itertools.takewhile(tokens.__gt__, ends), tokens])
        parts = [layer.run(x[a:b], cache, (entry if a else ZEROS, {b - a: entry})) for a, b in cuts]
        assert torch.equal(torch.cat(parts), whole), sizes
        assert torch.equal(state_of(cache, entry), state_of(cache, 0))
    assert not torch.equal(layer.in_one_step(x[1:])[0], whole[1])


def test_a_run_saves_states_on_its_way_from_which_others_go_on(layer):
    x, cache = torch.randn(9, layer.width), layer.cache()
    whole = layer.in_one_step(x)
    layer.run(x[:4], cache, (ZEROS, {4: 0}))
    # The second state is so close to the first that its convolution needs what that one replaced.
    assert torch.equal(layer.run(x[4:], cache, (0, {1: 0, 2: 1, 5: 2})), whole[4:])
    again = layer.run(
        torch.cat([x[5:], x[6:], x[6:]]), cache, (0, {4: 0}), (1, {3: 3}), (1, {3: 4})
    )
    assert torch.equal(again, torch.cat([whole[5:], whole[6:], whole[6:]]))
    assert not torch.equal(layer.run(x[5:], cache, (1, {4: 1})), whole[5:])


def test_padding_stays_as_it_is_and_only_the_named_entry_is_written(layer):
    x, cache = torch.randn(5, layer.width), layer.cache()
    out = layer.run(x, cache, (ZEROS, {3: 2}), padding=2)
    untouched = layer.run(x, cache, padding=5)
    assert torch.equal(out[:3], layer.in_one_step(x)[:3])
    assert torch.equal(out[3:], untouched[3:]) and torch.isin(untouched, x).all()
    assert cache.memory.isfinite().sum() == state_of(cache, 2).isfinite().sum() > 0


def test_a_share_of_the_heads_has_the_bits_that_it_has_among_all(ops):
    whole, share = Delta(ops, (0, 0, 1, 1, 2, 2)), Delta(ops, (0, 1))
    x = torch.randn(4, whole.width)
    qk, v, gates = x.split(whole.widths, 1)
    own = qk.view(4, 2, -1)[:, :, 10:], v[:, 21:35], gates.view(4, 2, -1)[:, :, 3:5]
    own, expected = torch.cat([part.flatten(1) for part in own], 1), whole.in_one_step(x)[:, 21:35]
    assert not torch.equal(share.in_one_step(own), expected)
    share.decay = whole.decay[:, 3:5].contiguous()
    assert torch.equal(share.in_one_step(own), expected)


def test_a_capture_reads_its_runs_anew(layer):
    x, cache, runs = torch.randn(3, layer.width), layer.cache(), runs_of((ZEROS, {3: 0}))
    layer.run(x.repeat(2, 1), cache, (ZEROS, {6: 1}))
    rows = x.clone()
    replay = layer.ops.capture(lambda: layer(rows, cache, runs))
    assert state_of(cache, 0).isnan().all()
    replay()
    rows.copy_(x), runs.reads.zero_()
    replay()
    assert torch.equal(state_of(cache, 0), state_of(cache, 1))


def test_the_c_kernels_refuse_a_state_that_is_not_there(layer):
    if layer.ops.name in ("reference", "triton"):
        pytest.skip("the caller checks the runs")
    x, cache = torch.randn(1, layer.width), layer.cache()
    cache.offsets[1, -1] = len(cache.memory) - 1
    for row in (1, ENTRIES, 0), (1, 0, ENTRIES), (1, -2, 0), (1, 0, -1), (2, 0, 0), (1, 1, 0):
        with pytest.raises(IndexError):
            layer(x, cache, StateMetadata(*torch.tensor(row).int()[:, None]))
