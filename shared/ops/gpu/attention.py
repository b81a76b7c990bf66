"""Paged attention, with the same arithmetic in prefill and decode.

A sequence is cut at multiples of SPLIT keys. Each split has a softmax of its own, over tiles that
begin at multiples of KEYS, and the splits are merged from first to last. A tile or a split of which
a row sees nothing leaves that row as it was, so a row's bits do not depend on the rows beside it.

With many rows, one program takes all of a row's splits and merges as it goes. A few rows would
leave the GPU idle, so their splits become *parts*, which go to several programs, and `merge` does
the same merging after. The device counts the parts from each row's own context, so one grid serves
any context. Where a row has more splits than there is room for, its first part takes the surplus:
merging a merged head of the sequence into nothing changes no bit.

A padding row, whose slot is -1, reads no page and gives zeros.

The cache is [pages; PAGE_TOKENS; KV heads; key and value; HEAD_DIM], with any gap between pages.
The parts are [rows; heads; room; PADDED_DIM sums, the top score, the total, the count, padding].
"""

import triton.language as tl

from shared.model import paging
from shared.ops.gpu.jit import inline, kernel

PAGE_TOKENS = tl.constexpr(paging.PAGE_TOKENS)
MOST_HEADS = tl.constexpr(256)
PART_TAIL = tl.constexpr(4)
_LOWEST = tl.constexpr(-1e30)  # finite, so that no difference of two is NaN
_LOG2_E = tl.constexpr(1.4426950408889634)


@inline
def token_offset(
    pages: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    page_eights: tl.tensor,
    kv_heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    page = tl.load(pages + position // PAGE_TOKENS, wanted, 0).to(tl.int64)
    return page * page_eights * 8 + position % PAGE_TOKENS * kv_heads * (2 * HEAD_DIM)


@inline
def _merged(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    both = tl.maximum(top, next_top)
    fade, next_fade = tl.exp2(top - both), tl.exp2(next_top - both)
    total = total * fade + next_total * next_fade
    return both, total, sums * fade[:, None] + next_sums * next_fade[:, None]


@inline
def _result(total: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adding 0 turns -0 into 0. That sign is all that a tile can change in a row that it masks."""
    return tl.div_rn(sums, total[:, None]) + 0.0


@kernel("q", "out", "cache", "parts")
def attention(
    q: tl.tensor,
    q_eights: tl.tensor,  # row strides in eights, which shows the compiler that rows are aligned
    out: tl.tensor,
    out_eights: tl.tensor,
    cache: tl.tensor,
    page_eights: tl.tensor,
    kv_heads: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    window: tl.tensor,
    parts: tl.tensor,
    room: tl.tensor,  # for so many parts of each row and head; if more than 1, `merge` follows
    kv_head_of: tl.tensor,
    heads: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is rows by KV heads by parts, and each program strides on where it is smaller.

    A tile holds a *run*: consecutive tokens of one sequence, each with the heads that share the KV
    head, so the keys are read once for all of them. Whoever has a run's first row computes it, and
    the other rows are skipped. So the host need not know whose rows are whose.
    """
    kv_head, skipped = tl.program_id(1) % kv_heads, tl.program_id(1) // kv_heads * QUERIES
    every_head = tl.arange(0, MOST_HEADS)
    shares_it = tl.load(kv_head_of + every_head, every_head < heads, -1) == kv_head
    group = tl.minimum(tl.sum(shares_it.to(tl.int32), 0) - skipped, QUERIES)
    if group <= 0:
        return
    first_head = tl.min(tl.where(shares_it, every_head, heads), 0) + skipped
    longest = QUERIES // group

    # Addresses that are hoisted out of these loops would not fit the registers.
    for row in tl.range(tl.program_id(0), row_count, tl.num_programs(0), disable_licm=True):
        slot, position = tl.load(slots + row), tl.load(positions + row)
        may_follow = row % longest > 0
        other_sequence = tl.load(slots + row - 1, may_follow, -1) != slot
        if other_sequence | (tl.load(positions + row - 1, may_follow, 0) != position - 1):
            lanes, dims = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
            steps, head = lanes // group, first_head + lanes % group
            rows = row + steps
            near = (rows < row_count) & (steps < longest - row % longest)
            follows = tl.load(slots + rows, near, -1) == slot
            follows &= tl.load(positions + rows, near, 0) == position + steps
            last = tl.load(last_visible + rows, near, -1)
            in_run = steps < tl.min(tl.where(follows, QUERIES, steps), 0)
            real = in_run & (slot >= 0)
            first, last = position + steps - window + 1, tl.where(real, last, -1)
            run_first, run_end = tl.maximum(position - window + 1, 0), tl.max(last, 0) + 1
            inside = in_run[:, None] & (dims < HEAD_DIM)
            queries = q + rows.to(tl.int64) * q_eights * 8 + head * HEAD_DIM
            query = tl.load(queries[:, None] + dims, inside, 0.0).to(cache.dtype.element_ty)
            pages = page_table + slot.to(tl.int64) * table_stride
            kv = cache + kv_head * (2 * HEAD_DIM), pages, page_eights, kv_heads

            first_split, stop = run_first // SPLIT, (run_end + SPLIT - 1) // SPLIT
            count = tl.maximum(tl.minimum(stop - first_split, room), 1)
            for index in tl.range(tl.program_id(2), count, tl.num_programs(2), disable_licm=True):
                top = tl.full((QUERIES,), _LOWEST, tl.float32)
                total = tl.zeros((QUERIES,), tl.float32)
                sums = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
                own_stop = stop - count + index + 1
                own_first = tl.where(index == 0, first_split, own_stop - 1)
                for split in tl.range(own_first, own_stop, disable_licm=True):
                    begin = tl.maximum(split * SPLIT, run_first)
                    end = tl.minimum(split * SPLIT + SPLIT, run_end)
                    its_top, its_total, its_sums = _attend(
                        query, first, last, begin, end, scale, kv, HEAD_DIM, KEYS
                    )
                    top, total, sums = _merged(top, total, sums, its_top, its_total, its_sums)

                part = parts + ((rows * heads + head) * room + index) * (PADDED_DIM + PART_TAIL)
                tl.store(part + PADDED_DIM + 2, count.to(tl.float32), in_run & (room > 1))
                if count > 1:
                    tl.store(part[:, None] + dims, sums, in_run[:, None])
                    tl.store(part + PADDED_DIM, top, in_run)
                    tl.store(part + PADDED_DIM + 1, total, in_run)
                else:
                    results = out + rows.to(tl.int64) * out_eights * 8 + head * HEAD_DIM
                    result = _result(tl.where(real, total, 1), sums)
                    tl.store(results[:, None] + dims, result, inside)


@inline
def _attend(
    queries: tl.tensor,
    first: tl.tensor,  # these two: the keys that each query sees
    last: tl.tensor,
    begin: tl.tensor,  # these two: the keys to read, all in one split
    end: tl.tensor,
    scale: tl.tensor,
    kv: tl.tuple,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    own_head, pages, page_eights, kv_heads = kv
    dims = tl.arange(0, queries.shape[1])[None, :]
    top = tl.full(first.shape, _LOWEST, tl.float32)
    total, sums = tl.zeros(first.shape, tl.float32), tl.zeros(queries.shape, tl.float32)
    for start in range(begin // KEYS * KEYS, end, KEYS):
        at = start + tl.arange(0, KEYS)
        written = (at >= begin) & (at < end)
        offsets = token_offset(pages, at, written, page_eights, kv_heads, HEAD_DIM)
        tokens = (own_head + offsets)[:, None] + dims
        there = written[:, None] & (dims < HEAD_DIM)
        keys, values = tl.load(tokens, there, 0.0), tl.load(tokens + HEAD_DIM, there, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * _LOG2_E)
        seen = (at[None, :] >= first[:, None]) & (at[None, :] <= last[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        sums = tl.dot(shares.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(shares, 1)
    return top, total, sums


@kernel()
def merge(
    out: tl.tensor,
    out_eights: tl.tensor,
    parts: tl.tensor,
    room: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """There is a program for each row and head."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = parts + (row * tl.num_programs(1) + head) * room * (PADDED_DIM + PART_TAIL)
    count = tl.load(own + PADDED_DIM + 2).to(tl.int32)
    if count == 1:  # `attention` has stored the result itself
        return
    dims = tl.arange(0, PADDED_DIM)[None, :]
    top, total = tl.full((1,), _LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    sums = tl.zeros((1, PADDED_DIM), tl.float32)
    for index in tl.range(0, count, loop_unroll_factor=4):
        part = own + index * (PADDED_DIM + PART_TAIL) + tl.arange(0, 1)
        part_top, part_total = tl.load(part + PADDED_DIM), tl.load(part + PADDED_DIM + 1)
        part_sums = tl.load(part[:, None] + dims)
        top, total, sums = _merged(top, total, sums, part_top, part_total, part_sums)
    results = out + row * out_eights * 8 + head * HEAD_DIM
    tl.store(results + dims, _result(total, sums), dims < HEAD_DIM)
