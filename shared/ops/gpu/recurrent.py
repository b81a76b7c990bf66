"""The operations that carry a state from token to token.

A program holds a part of a state in registers, and takes it through a whole run. The programs of
the first axis take the rows in turns, and only a run's first row gives them work.
"""

import triton.language as tl

from shared.ops.gpu.jit import inline, kernel
from shared.ops.gpu.linear import activated


@inline
def _piece(memory: tl.tensor, offsets: tl.tensor, stride: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """`offsets` points to the piece's offset in entry 0."""
    return memory + tl.load(offsets + entry.to(tl.int64) * stride, entry >= 0, 0)


@kernel()
def causal_conv(
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    weight: tl.tensor,
    memory: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    counts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    row_count: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    for first in range(tl.program_id(0), row_count, tl.num_programs(0)):
        length, before = tl.load(counts + first), tl.load(reads + first)
        if length > 0:
            inputs = ()  # type: tuple[tl.tensor, ...]
            for tap in tl.static_range(TAPS - 1):
                piece = _piece(memory, offsets + tap, offsets_stride, before)
                inputs += (tl.load(piece + columns, inside & (before >= 0), 0.0),)
            for row in range(first, first + length):
                at, entry = x + tl.cast(row, tl.int64) * x_stride + columns, tl.load(writes + row)
                window = inputs + (tl.load(at, inside, 0.0),)  # noqa: RUF005
                y = tl.zeros((BLOCK,), tl.float32)
                for tap in tl.static_range(TAPS):
                    y += tl.load(weight + tap * width + columns, inside, 0.0) * window[tap]
                tl.store(at, activated(y, "silu"), inside)
                inputs = window[1:]
                if entry >= 0:
                    for tap in tl.static_range(TAPS - 1):
                        piece = _piece(memory, offsets + tap, offsets_stride, entry)
                        tl.store(piece + columns, inputs[tap], inside)


@inline
def _softplus(x: tl.tensor) -> tl.tensor:
    """ln(1 + e) by its series in e / (2 + e), since float32 would round a small e out of 1 + e."""
    e = tl.exp(-tl.abs(x))
    ratio, series = e / (2 + e), 0.0
    for n in tl.static_range(15, 0, -2):
        series = series * (ratio * ratio) + 2 / n
    return tl.maximum(x, 0.0) + series * ratio


@kernel()
def delta_rule(
    qk: tl.tensor,
    qk_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay: tl.tensor,
    key_head_of: tl.tensor,
    key_heads: tl.tensor,
    scale: tl.tensor,
    memory: tl.tensor,  # a piece is [VALUE_DIM, KEY_DIM]
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    counts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    row_count: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, heads = tl.program_id(1), tl.num_programs(1)
    dims, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
    own, inside = columns[:, None] * KEY_DIM + dims[None, :], in_value[:, None] & in_key[None, :]
    queries, values = qk + tl.load(key_head_of + head) * KEY_DIM + dims, v + head * VALUE_DIM
    rate, bias = tl.exp(tl.load(decay + head)), tl.load(decay + heads + head)

    for first in range(tl.program_id(0), row_count, tl.num_programs(0)):
        length, before = tl.load(counts + first), tl.load(reads + first)
        if length > 0:
            piece = _piece(memory, offsets + head, offsets_stride, before)
            state = tl.load(piece + own, inside & (before >= 0), 0.0)
            for index in range(first, first + length):
                row = tl.cast(index, tl.int64)
                q = tl.load(queries + row * qk_stride, in_key, 0.0)
                k = tl.load(queries + row * qk_stride + key_heads * KEY_DIM, in_key, 0.0)
                at, b = values + row * v_stride + columns, gates + row * gates_stride + head
                value, entry = tl.load(at, in_value, 0.0), tl.load(writes + row)
                state *= tl.exp(-rate * _softplus(tl.load(b + heads) + bias))
                delta = (value - tl.sum(state * k[None, :], 1)) * activated(tl.load(b), "sigmoid")
                state += delta[:, None] * k[None, :]
                tl.store(at, tl.sum(state * q[None, :], 1) * scale, in_value)
                if entry >= 0:
                    tl.store(
                        _piece(memory, offsets + head, offsets_stride, entry) + own, state, inside
                    )
