"""Linear layers. One program sums a tile of outputs from first term to last."""

import triton.language as tl

from shared.ops.gpu.integer import integer_sums
from shared.ops.gpu.jit import inline, kernel

_BAND = tl.constexpr(8)  # tiles of rows that cross the columns together, and share the L2 cache


@inline
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2 u
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    return x


@inline
def _weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,  # [1, columns]
    start: tl.tensor,
    DEPTH: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # terms that lie in one group wherever a turn of the loop starts
    TERMS: tl.constexpr,
) -> tl.tensor:
    """[TERMS, columns], from `start` on. Codes are widened to float32."""
    if CODES == "floats":
        terms = start + tl.arange(0, TERMS)[:, None]
        values = tl.load(weight + columns * ROW_SIZE + terms, terms < ROW_SIZE, 0.0)
    else:
        width: tl.constexpr = columns.shape[1]
        rows = tl.reshape(columns, (width, 1))
        if CODES == "int4":
            places = tl.multiple_of(start // 2, TERMS // 2) + tl.arange(0, TERMS // 2)[None, :]
            pairs = tl.load(weight + rows * ROW_SIZE + places, places < ROW_SIZE, 0)
            codes = tl.interleave(pairs & 15, pairs >> 4)
        else:
            places = start + tl.arange(0, TERMS)[None, :]
            codes = tl.load(weight + rows * ROW_SIZE + places, places < ROW_SIZE, 0)
        codes = tl.reshape(codes, (width, TERMS // SPAN, SPAN))
        count: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
        groups = tl.minimum((start + tl.arange(0, TERMS // SPAN) * SPAN) // GROUP, count - 1)
        groups = rows * count + groups[None, :]
        scale = tl.load(scales + groups)[:, :, None]
        if CODES == "fp8":  # which sm_80 lacks: with the exponent's top bit clear, a half is 1/256
            wide = codes.to(tl.uint16)
            halves = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True)
            values = halves.to(tl.float32) * (scale * 256)
        else:  # as the last bits of 2**23, a code needs no conversion
            values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            if zeros is None:
                values = (values - (2.0**23 + (8 if CODES == "int4" else 128))) * scale
            else:
                zero = tl.load(zeros + groups).to(tl.float32)[:, :, None]
                values = (values - (2.0**23 + zero)) * scale
        values = tl.trans(tl.reshape(values, (width, TERMS)))
    return values


@inline
def _tile(
    x: tl.tensor,
    x_eights: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    real: tl.tensor,  # [rows, 1]: which of them may be read
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_column: tl.tensor,  # of these three, past those of other experts
    bias: tl.tensor,
    columns: tl.tensor,  # [1, columns]
    column_count: tl.tensor,
    DEPTH: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    own = tl.minimum(columns, column_count - 1)  # what lies past the edge is computed, not stored
    if CODES == "w8a8":
        y, up = integer_sums(
            x,
            x_scales,
            rows,
            real,
            weight,
            scales,
            first_column,
            own,
            column_count,
            ROW_SIZE,
            GATED,
            TERMS,
        )
    else:
        terms = tl.arange(0, TERMS)
        inputs = x + rows * x_eights * 8 + terms[None, :]
        gates = first_column + own
        ups = gates + column_count
        y = tl.zeros((real.shape[0], columns.shape[1]), tl.float32)
        up = tl.zeros((real.shape[0], columns.shape[1]), tl.float32)
        for start in range(0, DEPTH, TERMS):
            part = tl.load(inputs + start, real & (start + terms[None, :] < DEPTH), 0.0)
            w = _weights(
                weight, scales, zeros, gates, start, DEPTH, ROW_SIZE, CODES, GROUP, SPAN, TERMS
            )
            y = tl.dot(part, w.to(part.dtype), y, input_precision="ieee")
            if GATED:
                w = _weights(
                    weight, scales, zeros, ups, start, DEPTH, ROW_SIZE, CODES, GROUP, SPAN, TERMS
                )
                up = tl.dot(part, w.to(part.dtype), up, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + own)
        if GATED:
            up += tl.load(bias + column_count + own)
    y = activated(y, ACTIVATION)
    if GATED:
        y *= up
    return y


@kernel("x", "weight")
def linear(
    x: tl.tensor,  # in the weight's dtype, or codes
    x_eights: tl.tensor,  # the row stride in eights, which shows the compiler that rows are aligned
    x_scales: tl.tensor,  # if it is codes, or None
    weight: tl.tensor,  # [gate and up, or just one; columns; ROW_SIZE]
    scales: tl.tensor,  # [gate and up, or just one; columns; groups] if it is codes, or None
    zeros: tl.tensor,  # likewise
    bias: tl.tensor,  # [gate and up, or just one; columns], or None
    residual: tl.tensor,  # or None
    residual_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    DEPTH: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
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
    y = _tile(
        x,
        x_eights,
        x_scales,
        rows,
        rows < row_count,
        weight,
        scales,
        zeros,
        0,
        bias,
        columns,
        column_count,
        DEPTH,
        ROW_SIZE,
        CODES,
        GROUP,
        SPAN,
        GATED,
        ACTIVATION,
        TERMS,
    )
    inside = (rows < row_count) & (columns < column_count)
    if residual is not None:
        y += tl.load(residual + rows * residual_stride + columns, inside)
    tl.store(out + rows * out_stride + columns, y, inside)


@kernel("x", "weight")
def grouped_linear(
    x: tl.tensor,
    x_eights: tl.tensor,
    x_scales: tl.tensor,
    sharing: tl.tensor,  # pairs to a row of `x`
    weight: tl.tensor,  # [experts; gate and up, or just one; columns; ROW_SIZE]
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    expert_count: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    column_count: tl.tensor,
    EXPERTS: tl.constexpr,  # their count, up to a power of two
    DEPTH: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Each expert's pairs are cut into tiles. The grid has as many as any routing could need."""
    ids = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + ids, ids < expert_count, 0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < expert_count:
        own_tile = tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0), 0)
        places = own_tile * ROWS + tl.arange(0, ROWS)[:, None]
        real = places < tl.load(counts + expert)
        pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0), 0) + places, real, 0)
        columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        y = _tile(
            x,
            x_eights,
            x_scales,
            (pairs // sharing).to(tl.int64),
            real,
            weight,
            scales,
            zeros,
            expert.to(tl.int64) * column_count * (1 + GATED),
            None,
            columns,
            column_count,
            DEPTH,
            ROW_SIZE,
            CODES,
            GROUP,
            SPAN,
            GATED,
            ACTIVATION,
            TERMS,
        )
        inside = real & (columns < column_count)
        tl.store(out + pairs.to(tl.int64) * out_stride + columns, y, inside)
