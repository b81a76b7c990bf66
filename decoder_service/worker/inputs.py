"""Turns a plan's chunks into the rows that the kernels read."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoder_service.models.transformer import ModelInputs
from decoder_service.plan import Chunk, NewSequence
from decoder_service.worker.division import Division
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.sequence import ROTARY_AXES, SequenceState
from decoder_service.worker.states import StateInputs
from shared.device import Device
from shared.model.paging import PAGE_TOKENS, pages_for
from shared.ops import AttentionMetadata

_SLOTS, _POSITIONS, _LAST_VISIBLE, _AXES = range(4)

_Cell = tuple[int, ...]  # an index into a table


class InputBatch:
    """Tables by slot and vectors by row, which stay in place on the device.

    A step uploads its vectors in one copy. Until the first step, every row is padding.
    """

    def __init__(self, config: RankConfig, device: Device) -> None:
        spec, shard, slots = config.spec, config.shard, config.settings.max_num_seqs
        self.max_rows = config.settings.max_num_batched_tokens + spec.longest_span
        self.sequences: dict[int, SequenceState] = {}  # by slot
        self._drafted: dict[int, Chunk] = {}  # a slot's last chunk, if it had drafts
        layout = config.cache_layout()
        self._device, self._shard, self._sliding = device, shard, layout.sliding
        self._has_spans, self._has_axes = bool(spec.longest_span), bool(spec.rotary_axes)
        self._vocab_size = spec.vocab_size

        def table(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device.place)

        # A step scheduled ahead may sample one token past the context, which is then discarded.
        tokens = table(slots if shard.first or shard.last else 0, config.max_model_len + 1)
        page_tables = table(layout.tables, slots, pages_for(config.max_model_len)).zero_()
        self._host = np.zeros((_AXES + ROTARY_AXES * self._has_axes, self.max_rows), np.int32)
        self._host[_SLOTS] = -1
        self._vectors = device.upload(self._host, table(*self._host.shape))
        self._states = StateInputs(layout, slots, self.max_rows, device) if layout.state else None
        shares = None
        if (ranks := shard.context_ranks) > 1:
            self._shares = np.zeros((ranks, _POSITIONS + 1, self.max_rows // ranks), np.int32)
            self._shares[:, _SLOTS] = -1
            shares = device.upload(self._shares, table(*self._shares.shape))
        self.tensors = ModelInputs(
            tokens,
            page_tables,
            AttentionMetadata(page_tables[0], *self._vectors[:_AXES]),
            self._vectors[_AXES:] if self._has_axes else self._vectors[_POSITIONS, None],
            self._states.offsets if self._states else table(0, 0),
            self._states.metadata if self._states else None,
            shares,
        )

    def open(self, new: NewSequence) -> SequenceState:
        if len(tokens := self.tensors.tokens):
            self._device.upload(np.array(new.tokens, np.int32), tokens[new.slot, : len(new.tokens)])
        sequence = self.sequences[new.slot] = SequenceState(new)
        return sequence

    def close(self, slot: int) -> None:
        del self.sequences[slot]
        self._drafted.pop(slot, None)

    def put_tokens(self, places: Sequence[tuple[int, int]], tokens: Tensor) -> None:
        """Sampled tokens that this rank's draw did not store, each at its (slot, position)."""
        self._scatter(self.tensors.tokens, places, tokens)
        for slot, position in places:
            sequence = self.sequences[slot]
            sequence.length = max(sequence.length, position + 1)

    def put_seen_tokens(self, chunks: Sequence[Chunk]) -> None:
        """Likewise, the `token` of each of these chunks."""
        if chunks:
            tokens = self._device.upload(np.array([chunk.token for chunk in chunks], np.int32))
            self.put_tokens([(chunk.slot, chunk.start) for chunk in chunks], tokens)

    def accept_drafts(self, chunks: tuple[Chunk, ...]) -> dict[int, tuple[int, ...]]:
        """Take in what earlier drafts gained. Returns the tokens that their rows drew, by slot.

        Where a slot's next chunk starts tells every rank how many were accepted. Those are in the
        table already, so only the token after them is missing.
        """
        gained, behind = {}, []
        for chunk in chunks if self._drafted else ():
            if (before := self._drafted.pop(chunk.slot, None)) is None:
                continue
            accepted = chunk.start - before.start - 1
            if chunk.token is None or not 0 <= accepted <= len(before.drafts):
                raise ValueError(f"{chunk} does not go on from a sample of {before}.")
            if accepted:
                gained[chunk.slot] = *before.drafts[1:accepted], chunk.token
                behind.append(chunk)
        self.put_seen_tokens(behind)
        return gained

    def place(
        self, chunks: tuple[Chunk, ...], padded: int, division: Division | None = None
    ) -> None:
        """Lay this rank's rows of the chunks end to end, and pad them to `padded` rows."""
        if padded > self.max_rows:
            raise ValueError(f"A step has more rows than the {self.max_rows} that fit.")
        self._extend_tables(chunks)
        if drafted := [chunk for chunk in chunks if chunk.drafts]:
            self._place_drafts(drafted)
        if division is not None:
            for vectors, share in zip(self._shares, division.shares, strict=True):
                _lay_out(vectors, share)
            self._device.upload(self._shares, self.tensors.shares)
            chunks = division.chunks_of(self._shard.context_rank)
        host, first = self._host, 0
        slots, starts, counts = _lay_out(host[:, :padded], chunks)
        for chunk in chunks if self._has_spans or self._has_axes else ():
            _place_media(host[:, first : first + chunk.count], chunk, self.sequences[chunk.slot])
            first += chunk.count
        self._device.upload(host, self._vectors)
        if self._states:
            self._states.place(slots, starts, counts)

    def _extend_tables(self, chunks: tuple[Chunk, ...]) -> None:
        """It also checks the chunks, since the kernels of a GPU check no bounds."""
        pages: dict[_Cell, int] = {}
        for chunk in chunks:
            sequence, end = self.sequences[chunk.slot], chunk.start + chunk.count
            if chunk.new_pages:
                first, sequence.pages = sequence.pages, sequence.pages + len(chunk.new_pages)
                pages.update(((0, chunk.slot, i), p) for i, p in enumerate(chunk.new_pages, first))
            if self._sliding:
                pages.update(self._take_units(chunk, sequence))
            if end > sequence.pages * PAGE_TOKENS:
                raise ValueError(f"{chunk} reaches past its slot's pages.")
            if end - len(chunk.drafts) > sequence.length and self._shard.first:
                raise ValueError(f"{chunk} reaches past the tokens that have been sampled.")
            for first, stop in sequence.spans if chunk.start < sequence.prompt_length else ():
                if first < chunk.start < stop or first < end < stop:
                    raise ValueError(f"{chunk} cuts the span from {first} to {stop}.")
        if pages:
            values = self._device.upload(np.fromiter(pages.values(), np.int32))
            self._scatter(self.tensors.page_tables, list(pages), values)

    def _place_drafts(self, chunks: list[Chunk]) -> None:
        """They go behind their slots' tokens, where the embedding and the sampler's bans read."""
        drafts: dict[_Cell, int] = {}
        for chunk in chunks:
            if self._states:
                raise ValueError(f"{chunk} has drafts, but a recurrent state cannot go back.")
            if not chunk.samples or chunk.count != 1 + len(chunk.drafts):
                raise ValueError(f"{chunk} is not one token and its drafts.")
            if not 0 <= min(chunk.drafts) <= max(chunk.drafts) < self._vocab_size:
                raise ValueError(f"{chunk} has a draft that is no token.")
            drafts.update(((chunk.slot, i), d) for i, d in enumerate(chunk.drafts, chunk.start + 1))
        if len(self.tensors.tokens):
            self._drafted.update((chunk.slot, chunk) for chunk in chunks)
            values = self._device.upload(np.fromiter(drafts.values(), np.int32))
            self._scatter(self.tensors.tokens, list(drafts), values)

    def _take_units(self, chunk: Chunk, sequence: SequenceState) -> Iterator[tuple[_Cell, int]]:
        """Takes in a chunk's sliding pages, and yields those of windows, for the page tables."""
        for new in chunk.sliding:
            cache = self._sliding[new.cache]
            for unit, pages in enumerate(new.units, new.first_unit):
                sequence.units[new.cache] = unit + 1
                if not cache.recurrent:
                    yield from (((table, chunk.slot, unit), p) for table, p in enumerate(pages, 1))
                elif self._states:
                    self._states.assign(chunk.slot, unit, pages)
        for index, cache in enumerate(self._sliding):
            if cache.units_for(chunk.start + chunk.count) > sequence.units.get(index, 0):
                raise ValueError(f"{chunk} reaches past its slot's window or state.")

    def _scatter(self, table: Tensor, places: Sequence[_Cell], values: Tensor) -> None:
        flat = np.ravel_multi_index(tuple(np.array(places).T), table.shape)  # checks the bounds
        table.view(-1).index_copy_(0, self._device.upload(flat), values)


def _lay_out(vectors: NDArray[np.int32], chunks: tuple[Chunk, ...]) -> NDArray[np.int64]:
    """Fill in slots and positions, and then padding. Returns each chunk's slot, start and count."""
    slots, starts, counts = fields = np.array([(c.slot, c.start, c.count) for c in chunks]).T
    ends = counts.cumsum()
    count = ends[-1]
    vectors[_SLOTS, :count] = slots.repeat(counts)
    vectors[_POSITIONS:, :count] = (starts + counts - ends).repeat(counts) + np.arange(count)
    vectors[:, count:] = 0
    vectors[_SLOTS, count:] = -1
    return fields


def _place_media(rows: NDArray[np.int32], chunk: Chunk, sequence: SequenceState) -> None:
    """Spans that attend both ways, and rotary positions on three axes."""
    first, stop = chunk.start, chunk.start + chunk.count
    if sequence.rotary_shift:
        rows[_AXES:] += sequence.rotary_shift
    if first >= sequence.prompt_length:
        return
    if len(given := sequence.rotary[first:stop]):
        rows[_AXES:, : len(given)] = given.T
    for start, end in sequence.spans:
        if start < stop and end > first:
            rows[_LAST_VISIBLE, max(start - first, 0) : end - first] = end - 1
