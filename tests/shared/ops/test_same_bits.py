"""Every kernel gives a row the same bits at every batch size and thread count."""

import pytest
import torch

from encoder_service.tower.attention import PackedAttention
from shared.model.quantization.matrix import W8A8, CodeFormat, seeded
from shared.ops import AttentionMetadata, Routing
from shared.ops.states import StateMetadata
from tests.support.devices import DTYPES, INTERPRETED
from tests.support.states import state_cache

ROWS = 70
THREADS = (1, 2, 3, 5, 7)
SIZES = (1, 2, 17) if INTERPRETED else range(1, ROWS + 1)
FULL_AND_HALF = [getattr(torch, name) for name in DTYPES[:2]]

with_threads = pytest.mark.skipif(INTERPRETED, reason="the interpreter has one thread")

# A kernel here is a function of (ops, dtype, width) that returns compute(x, at): the result for
# the rows `x`, which are the rows `at` of the whole batch.


def linear(ops, dtype, width):
    weight = ops.pack(torch.randn(250, width).to(dtype), torch.randn(250))
    residual = torch.randn(ROWS, 250)
    return lambda x, at: into(residual[at], lambda out: ops.linear(x, weight, out, out, "gelu"))


def gated_linear(ops, dtype, width):
    weight = ops.pack_gated(*torch.randn(2, 123, width).to(dtype))
    return lambda x, at: into(
        torch.empty(len(x), 123), lambda out: ops.linear(x, weight, out, None, "silu")
    )


def quantized_linear(ops, dtype, width):
    weight = ops.pack(seeded(100, width, CodeFormat("int4", 32, symmetric=False), dtype))
    return lambda x, at: into(torch.empty(len(x), 100), lambda out: ops.linear(x, weight, out))


def integer_linear(ops, dtype, width):
    weight = ops.pack(seeded(200, width, W8A8, dtype))
    return lambda x, at: into(torch.empty(len(x), 200), lambda out: ops.linear(x, weight, out))


def experts(ops, dtype, width):
    """Routing, a grouped product and the sum, which a row's neighbours regroup."""
    weight = ops.pack_experts(*torch.randn(2, 7, 35, width).to(dtype))

    def compute(x, at):
        routing, each = Routing.empty(len(x), 3, 7, ops.device), torch.empty(3 * len(x), 35)
        ops.route(x[:, :7], routing, renormalize=False)
        ops.grouped_linear(x, weight, routing, each, "silu")
        return into(x[:, :35], lambda out: ops.weighted_sum(each, routing.weights, out, out))

    return compute


def rms_norm(ops, dtype, width):
    weight = torch.randn(width // 2)
    return lambda x, at: into(x, lambda out: ops.norm(x, weight, out, 1e-5))


def layer_norm(ops, dtype, width):
    weight, bias = torch.randn(2, width)
    return lambda x, at: into(x, lambda out: ops.norm(x, weight, out, 1e-5, center=True, bias=bias))


def rope(ops, dtype, width):
    cos, sin = torch.randn(2, ROWS, width // 2)
    return lambda x, at: into(x, lambda out: ops.rope(out, cos[at], sin[at]))


def gate(ops, dtype, width):
    return lambda x, at: into(x, lambda out: ops.gate(out, x, "sigmoid"))


def soft_cap(ops, dtype, width):
    return lambda x, at: into(x, lambda out: ops.soft_cap(out, 2.0))


def recurrent(ops, dtype, width):
    """Each row decodes a sequence of its own. `test_recurrent.py` cuts longer runs."""
    history, states = state_cache(2 * ROWS, 3, width), state_cache(2 * ROWS, 2, 20 * 6)
    history.memory.normal_(), states.memory.normal_()
    weight, decay, heads = torch.randn(4, width), torch.randn(2, 2), torch.zeros(2).int()
    entries = torch.arange(ROWS).int()

    def compute(x, at):
        runs = StateMetadata(torch.ones(len(x)).int(), entries[at], ROWS + entries[at])
        mixed = into(x, lambda out: ops.causal_conv(out, weight, history, runs))
        ops.delta_rule(mixed[:, :40], mixed[:, 40:52], x[:, :4], decay, states, runs, 1.0, heads)
        return mixed

    return compute


def attention(ops, dtype, width):
    """Thirty rows of a prefill across a split, then forty decoding rows of four lengths."""
    table = torch.randperm(41 * 40).int().view(41, 40)
    slots = torch.tensor([0] * 30 + list(range(1, 41))).int()
    positions = torch.tensor(list(range(240, 270)) + [0, 37, 256, 600] * 10).int()
    cache = ops.new_kv(table.numel(), 1, 18, dtype)
    cache.data.normal_()
    heads = torch.zeros(2, dtype=torch.int32)
    k, v = torch.randn(2, ROWS, 18)
    ops.write_kv(k, v, cache, AttentionMetadata(table, slots, positions, positions))

    def compute(x, at):
        rows, q = AttentionMetadata(table, slots[at], positions[at], positions[at]), x[:, :36]
        ops.write_kv(k[at], v[at], cache, rows)
        return into(q, lambda out: ops.attention(q, cache, rows, out, 0.2, heads))

    return compute


def into(initial, write):
    out = initial.clone(memory_format=torch.contiguous_format)
    write(out)
    return out


CASES = [
    *(
        (kernel, dtype)
        for kernel in (linear, gated_linear, quantized_linear, experts, attention)
        for dtype in FULL_AND_HALF
    ),
    *((kernel, None) for kernel in (rms_norm, layer_norm, rope, gate, soft_cap, recurrent)),
    (integer_linear, FULL_AND_HALF[-1]),
]
each_kernel = pytest.mark.parametrize(
    ("kernel", "dtype"), CASES, ids=lambda v: getattr(v, "__name__", str(v))
)


def nudged(x):
    """The control: an input that is off by a few parts in a thousand must show."""
    return x * (1 + 2**-8)


@each_kernel
def test_a_row_has_the_same_bits_at_every_batch_size(ops, kernel, dtype):
    compute, x = kernel(ops, dtype, 150), torch.randn(ROWS, 150)
    whole = compute(x, slice(None))
    for size in SIZES:
        start = 37 * size % (ROWS - size + 1)
        at = slice(start, start + size)
        assert torch.equal(compute(x[at], at), whole[at]), size
    assert not torch.equal(compute(nudged(x), slice(None)), whole)


@each_kernel
@with_threads
def test_the_bits_are_the_same_at_every_thread_count(ops, kernel, dtype):
    width = 3302  # wide enough for the row-wise kernels to use seven threads
    compute, x = kernel(ops, dtype, width), torch.randn(ROWS, width)
    for at in slice(None), slice(33, 34):
        results = []
        for threads in THREADS:
            ops.set_threads(threads)
            results.append(compute(x[at], at))
        assert all(torch.equal(result, results[0]) for result in results)
        assert not torch.equal(compute(nudged(x[at]), at), results[0])


@with_threads
def test_dense_attention_has_the_same_bits_at_every_thread_count(ops):
    q, k, v = torch.randn(3, 260, 48)

    def attend(threads, k, v):
        ops.set_threads(threads)
        return into(q, lambda out: PackedAttention(2, 24, out.dtype, ops)(q, k, v, out, (260,)))

    alone = attend(1, k, v)
    assert all(torch.equal(attend(threads, k, v), alone) for threads in THREADS[1:])
    assert not torch.equal(attend(1, k.flip(0), v.flip(0)), alone)
