"""Linear layers. One program sums a tile of outputs from first term to last."""

import triton.language as tl

from shared.ops.gpu.jit import inline, kernel

_BAND = tl.constexpr(8)  # tiles of rows that cross the columns together, and share the L2 cache


@inline
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2 u
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    return x


@kernel("x", "weight")
def linear(
    x: tl.tensor,  # in the weight's dtype
    x_eights: tl.tensor,  # the row stride in eights, which shows the compiler that rows are aligned
    weight: tl.tensor,  # [gate and up, or just one; columns; PADDED_DEPTH]
    bias: tl.tensor,  # [gate and up, or just one; columns], or None
    residual: tl.tensor,  # or None
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    in_band = _BAND * tl.cdiv(column_count, COLUMNS)
    band, within = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(row_count, ROWS) - band * _BAND, _BAND)
    rows = (band * _BAND + within % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (within // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own = tl.minimum(columns, column_count - 1)  # what lies past the edge is computed, not stored
    terms = tl.arange(0, TERMS)
    inputs = x + rows * x_eights * 8 + terms[None, :]
    weights = weight + own * PADDED_DEPTH + terms[:, None]
    to_up = column_count.to(tl.int64) * PADDED_DEPTH

    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, TERMS):
        part = tl.load(inputs + start, (rows < row_count) & (start + terms[None, :] < DEPTH), 0.0)
        there = start + terms[:, None] < PADDED_DEPTH
        y = tl.dot(part, tl.load(weights + start, there, 0.0), y, input_precision="ieee")
        if GATED:
            ups = tl.load(weights + to_up + start, there, 0.0)
            up = tl.dot(part, ups, up, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + own)
        if GATED:
            up += tl.load(bias + column_count + own)
    y = _activated(y, ACTIVATION)
    if GATED:
        y *= up
    inside = (rows < row_count) & (columns < column_count)
    if residual is not None:
        y += tl.load(residual + rows * residual_stride + columns, inside)
    tl.store(out + rows * out_stride + columns, y, inside)
