"""Embeddings, norms, RoPE and the write to the cache. No program sees more than one row."""

import triton.language as tl

from shared.ops.gpu.attention import token_offset
from shared.ops.gpu.jit import inline, kernel
from shared.ops.gpu.linear import activated


@kernel()
def embed(
    table: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, columns = (
        tl.load(slots + row).to(tl.int64),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
    )
    token = tl.load(tokens + slot * tokens_stride + tl.load(positions + row), slot >= 0, 0)
    x = tl.load(table + token.to(tl.int64) * width + columns, (columns < width) & (slot >= 0), 0.0)
    tl.store(out + row * out_stride + columns, x.to(tl.float32) * scale, columns < width)


@kernel()
def rope_angles(
    positions: tl.tensor,
    axis_stride: tl.tensor,
    axes: tl.tensor,
    frequencies: tl.tensor,
    half: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    cos_stride: tl.tensor,
    sin: tl.tensor,
    sin_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = lanes < half
    position = tl.load(positions + tl.load(axes + lanes, inside, 0) * axis_stride + row)
    angle = (position.to(tl.float32) * tl.load(frequencies + lanes, inside, 0.0)).to(tl.float64)
    tl.store(cos + row * cos_stride + lanes, tl.cos(angle).to(tl.float32) * gain, inside)
    tl.store(sin + row * sin_stride + lanes, tl.sin(angle).to(tl.float32) * gain, inside)


@kernel()
def norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    residual: tl.tensor,  # or None
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    eps: tl.tensor,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * WIDTH + lanes, lanes < WIDTH
    y = tl.load(x + row * x_stride + columns, inside, 0.0)
    if CENTER:
        y = tl.where(inside, y - tl.sum(y, 0) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps) * tl.load(weight + lanes, inside)
    if bias is not None:
        y += tl.load(bias + lanes, inside)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + columns, inside)
    tl.store(out + row * out_stride + columns, y, inside)


@kernel()
def gate(
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + row * x_stride + columns, columns < width
    factors = activated(tl.load(gates + row * gates_stride + columns, inside, 0.0), ACTIVATION)
    tl.store(at, tl.load(at, inside).to(tl.float32) * factors, inside)


@kernel()
def soft_cap(
    x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + row * x_stride + columns, columns < width
    y = tl.load(at, inside, 0.0)
    fade = tl.exp(-2 * tl.abs(y) / cap)
    tl.store(at, (1 - fade) / (1 + fade) * tl.where(y < 0, -cap, cap), inside)


@inline
def _rotate(
    low_at: tl.tensor, apart: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.load(low_at, inside), tl.load(low_at + apart, inside)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(low_at, low, inside)
    tl.store(low_at + apart, high, inside)
    return low, high


@inline
def _store_kv(
    at: tl.tensor, HEAD_DIM: tl.constexpr, key: tl.tensor, value: tl.tensor, inside: tl.tensor
) -> None:
    """A value that is not finite is stored as 0, and its key as NaN.

    So the rows that see the token get NaN, and those that give it a share of zero do not.
    """
    value = value.to(at.dtype.element_ty)
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    tl.store(at, tl.where(finite, key, float("nan")), inside)
    tl.store(at + HEAD_DIM, tl.where(finite, value, tl.zeros_like(value)), inside)


@kernel()
def rope_kv(
    q: tl.tensor,  # None if there is nothing to rotate; so are cos and sin then
    q_stride: tl.tensor,
    heads: tl.tensor,
    cos: tl.tensor,
    cos_stride: tl.tensor,
    sin: tl.tensor,
    sin_stride: tl.tensor,
    k: tl.tensor,  # None if there is nothing to store; so is all that follows then
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    cache: tl.tensor,
    page_eights: tl.tensor,
    kv_heads: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    HALF: tl.constexpr,  # of a head
    TURNED: tl.constexpr,  # pairs at its start
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes two numbers of a head in q, k and v. Those after the turned ones turn by 0."""
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, pair = pairs // HALF, pairs % HALF
    turns = pair < TURNED
    lane, apart = tl.where(turns, pair, pair + TURNED), tl.where(turns, TURNED, HALF - TURNED)
    columns = head * (2 * HALF) + lane
    if q is not None:
        cosines = tl.load(cos + row * cos_stride + pair, turns, 1.0)
        sines = tl.load(sin + row * sin_stride + pair, turns, 0.0)
        _rotate(q + row * q_stride + columns, apart, head < heads, cosines, sines)
    if k is not None:
        slot = tl.load(slots + row).to(tl.int64)
        inside = (head < kv_heads) & (slot >= 0)
        keys, values = k + row * k_stride + columns, v + row * v_stride + columns
        if q is not None:
            low, high = _rotate(keys, apart, inside, cosines, sines)
        else:
            low, high = tl.load(keys, inside), tl.load(keys + apart, inside)
        pages, position = page_table + slot * table_stride, tl.load(positions + row)
        token = token_offset(pages, position, slot >= 0, page_eights, kv_heads, 2 * HALF)
        at = cache + token + head * (4 * HALF) + lane
        _store_kv(at, 2 * HALF, low, tl.load(values, inside), inside)
        _store_kv(at + apart, 2 * HALF, high, tl.load(values + apart, inside), inside)
