"""Which rows of a step each context rank computes. All ranks ask `divide` about the same plan.

A prompt's chunk is cut into two equal parts for each rank, which takes an early and a late one. So
all have as many rows, and those see as many keys. With three ranks:

    positions   ───────────────────────────────────>
    rank        │ 0 │ 1 │ 2 │ 2 │ 1 │ 0 │ all │

Every rank computes the few rows that are left over, and all that draw a token. So each samples for
itself, and no hidden state ever passes between context ranks.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import astuple

from decoder_service.plan import Chunk, EmbeddingRows


class Division(NamedTuple):
    shares: tuple[tuple[Chunk, ...], ...]  # by context rank, the parts that it alone computes
    common: tuple[Chunk, ...]

    def chunks_of(self, rank: int) -> tuple[Chunk, ...]:
        """Its share comes first, so the rows that it gives to the others lie side by side."""
        return self.shares[rank] + self.common


def divide(chunks: tuple[Chunk, ...], ranks: int, least_rows: int) -> Division | None:
    """None if fewer than `least_rows` would be divided. Then every rank computes them all."""
    if ranks == 1:
        return None
    parts = 2 * ranks
    sizes = [(chunk.count - chunk.samples - len(chunk.drafts)) // parts for chunk in chunks]
    if sum(sizes) * parts < least_rows:
        return None

    def share(rank: int) -> Iterator[Chunk]:
        for chunk, size in zip(chunks, sizes, strict=True):
            for index in (rank, parts - 1 - rank) if size else ():
                yield _part(chunk, index * size, size)

    common = (
        _part(chunk, parts * size, chunk.count - parts * size) if size else chunk
        for chunk, size in zip(chunks, sizes, strict=True)
        if parts * size < chunk.count
    )
    return Division(tuple(tuple(share(rank)) for rank in range(ranks)), tuple(common))


def _part(chunk: Chunk, offset: int, count: int) -> Chunk:
    """It names no pages, since every rank takes in those of the whole chunk."""
    start, end, rows = chunk.start + offset, chunk.start + offset + count, []
    for item, first_row, position, length in map(astuple, chunk.rows):
        first, stop = max(position, start), min(position + length, end)
        if first < stop:
            rows.append(EmbeddingRows(item, first_row + first - position, first, stop - first))
    samples = chunk.samples and offset + count == chunk.count
    return Chunk(chunk.slot, start, count, samples, rows=tuple(rows))
