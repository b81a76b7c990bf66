"""Products in integers, with the very roundings of `reference.integer_sums`."""

import triton.language as tl

from shared.model.quantization.matrix import W8A8
from shared.ops.gpu.jit import inline, kernel

_GROUP = tl.constexpr(W8A8.group)
# Floats near 1.5 * 2**23 are whole numbers, which their last bits count. So an addition rounds to
# an integer and a subtraction converts from one, at several times the rate of a conversion.
_WHOLE, _WHOLE_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@kernel("codes")
def quantize_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,  # int8 [rows, GROUPS * 32]
    scales: tl.tensor,  # [rows, GROUPS]
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,  # groups in one program
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    terms = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    values = tl.load(x + row * x_stride + terms, terms < DEPTH, 0.0).to(tl.float32)
    top, limit = (
        tl.maximum(tl.max(tl.abs(values), 1), 2.0**-100),
        tl.full((BLOCK,), 127, tl.float32),
    )
    rounded = (values * tl.div_rn(limit, top)[:, None] + _WHOLE).to(tl.int32, bitcast=True)
    tl.store(codes + row * GROUPS * _GROUP + terms, rounded.to(tl.int8), terms < GROUPS * _GROUP)
    broken = tl.sum(values - values, 1)  # NaN after a NaN, which `max` passes over, or an infinity
    tl.store(scales + row * GROUPS + groups, tl.div_rn(top, limit) + broken, groups < GROUPS)


@inline
def _group_sums(
    inputs: tl.tensor,  # [rows, 32]
    input_scales: tl.tensor,  # [rows, 1]
    weights: tl.tensor,  # pointers [32, columns]
    scales: tl.tensor,  # pointers [1, columns]
    inside: tl.tensor,
) -> tl.tensor:
    whole = tl.full((inputs.shape[0], weights.shape[1]), _WHOLE_BITS, tl.int32)
    whole = tl.dot(inputs, tl.load(weights, inside, 0), whole, out_dtype=tl.int32)
    exact = whole.to(tl.float32, bitcast=True) - _WHOLE
    return exact * input_scales * tl.load(scales, inside, 0.0).to(tl.float32)


@inline
def integer_sums(
    x: tl.tensor,
    x_scales: tl.tensor,  # both from `quantize_rows`
    rows: tl.tensor,  # [rows, 1]
    real: tl.tensor,  # [rows, 1]: which of them may be read
    weight: tl.tensor,  # int8 [matrices, columns, ROW_SIZE]
    scales: tl.tensor,  # [matrices, groups, columns]
    first_column: tl.tensor,  # of the gate, past the columns of the matrices before it
    columns: tl.tensor,  # [1, columns]
    column_count: tl.tensor,
    ROW_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    TERMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the gate, or the only matrix, and those of the up projection."""
    count: tl.constexpr = ROW_SIZE // _GROUP
    terms, to_up = tl.arange(0, _GROUP), column_count.to(tl.int64)
    row_codes, row_scales = x + rows * ROW_SIZE + terms[None, :], x_scales + rows * count
    gate_codes = weight + (first_column + columns) * ROW_SIZE + terms[:, None]
    gate_scales = scales + first_column * count + columns

    y = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    up = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for first in range(0, count, TERMS // _GROUP):
        for step in tl.static_range(TERMS // _GROUP):
            group = first + step
            inside = group < count  # past the last, zeros are added
            inputs = tl.load(row_codes + group * _GROUP, real & inside, 0)
            input_scales = tl.load(row_scales + group, real & inside, 0.0)
            codes, own = gate_codes + group * _GROUP, gate_scales + group * column_count
            y += _group_sums(inputs, input_scales, codes, own, inside)
            if GATED:
                codes, own = codes + to_up * ROW_SIZE, own + to_up * count
                up += _group_sums(inputs, input_scales, codes, own, inside)
    return y, up
