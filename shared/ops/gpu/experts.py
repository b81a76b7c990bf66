"""What comes before and after the experts' products, which are in `linear.py`."""

import triton.language as tl

from shared.ops.gpu.jit import kernel

_INFINITY = tl.constexpr(float("inf"))


@kernel()
def route(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    expert_count: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,  # or None
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,  # their count, up to a power of two
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    x = tl.load(logits + row * logits_stride + ids, ids < expert_count, -_INFINITY)
    ranks = tl.where(x == x, x, _INFINITY)
    chosen = ids < 0
    for _ in range(CHOSEN):
        best = tl.max(tl.where(chosen, -_INFINITY, ranks), 0)
        chosen |= ids == tl.min(tl.where(~chosen & (ranks == best), ids, EXPERTS), 0)
    terms = tl.exp(x - tl.max(ranks, 0))
    total = tl.sum(tl.where(chosen, terms, 0.0) if RENORMALIZE else terms, 0)
    pairs = row * CHOSEN + tl.cumsum(chosen.to(tl.int32), 0) - 1
    shares = terms / total
    if scales is not None:
        shares *= tl.load(scales + ids, chosen, 0.0)
    tl.store(experts + pairs, ids, chosen)
    tl.store(weights + pairs, shares, chosen)


@kernel()
def group(
    experts: tl.tensor,
    pair_count: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program counts the pairs of the experts before its own, and lists its own after them."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pair_count, BLOCK):
        pairs = start + lanes
        before += (tl.load(experts + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    places, count = order + tl.sum(before, 0), 0
    for start in range(0, pair_count, BLOCK):
        pairs = start + lanes
        own = tl.load(experts + pairs, pairs < pair_count, -1) == expert
        tl.store(places + count + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@kernel()
def weighted_sum(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    residual: tl.tensor,  # or None
    residual_stride: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    y = tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        part = tl.load(x + (row * TERMS + term) * x_stride + columns, inside)
        y += tl.load(weights + row * weights_stride + term) * part
    if residual is not None:
        y += tl.load(residual + row * residual_stride + columns, inside)
    tl.store(out + row * out_stride + columns, y, inside)
