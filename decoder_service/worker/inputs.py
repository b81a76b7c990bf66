"""Turns a plan's chunks into the rows that the kernels read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoder_service.models.rotary import Rotary
from decoder_service.plan import Chunk
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.sequence import ROTARY_AXES, SequenceState
from shared.device import Device
from shared.model.paging import PAGE_TOKENS, pages_for
from shared.ops import AttentionMetadata


class _Buffer:
    """It is filled through numpy, which costs far less a call than torch, and read as a tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: type, gpu: Device | None) -> None:
        self._filled = self.tensor = torch.from_numpy(np.zeros(shape, dtype))
        if gpu is not None:
            self._filled = gpu.host_empty(shape, self.tensor.dtype).zero_()
            self.tensor = self._filled.to(gpu.place, copy=True)
        self.host: NDArray[Any] = self._filled.numpy()

    def upload(self, *part: int | slice) -> None:
        """In line with the computing. A step ends only once the device is done with `host`."""
        self.tensor[part].copy_(self._filled[part], non_blocking=True)


class InputBatch:
    """Buffers that stay in place. With no `gpu`, the kernels read them where they are filled."""

    def __init__(self, config: RankConfig, gpu: Device | None) -> None:
        spec, slots = config.spec, config.settings.max_num_seqs
        self.max_rows = config.settings.max_num_batched_tokens + spec.longest_span
        self._gpu, self._rotary = gpu, Rotary(spec)
        self._page_counts = [0] * slots
        self._page_table = _Buffer((slots, pages_for(config.max_model_len)), np.int32, gpu)
        self._counting = np.arange(config.max_model_len, dtype=np.int32)
        self._tokens, self._slots, self._positions, last_visible = (
            _Buffer((self.max_rows,), np.int32, gpu) for _ in range(4)
        )
        self._last_visible = last_visible if spec.longest_span else self._positions
        self._axes = np.zeros((self.max_rows, ROTARY_AXES), np.int32) if spec.rotary_axes else None
        self._angles = _Buffer((self.max_rows, *self._rotary.shape), np.float32, gpu)
        self.angles = self._angles.tensor
        self.rows = AttentionMetadata(
            page_table=self._page_table.tensor,
            slots=self._slots.tensor,
            positions=self._positions.tensor,
            last_visible=self._last_visible.tensor,
        )

    def clear(self, slot: int) -> None:
        self._page_counts[slot] = 0

    def place(self, chunks: tuple[Chunk, ...], sequences: Mapping[int, SequenceState]) -> int:
        """Lay the chunks' rows end to end in `rows` and `angles`, and return how many there are."""
        row, slots, positions = 0, self._slots.host, self._positions.host
        for chunk in chunks:
            slot, end = chunk.slot, row + chunk.count
            if end > self.max_rows:
                raise ValueError(f"A step has more rows than the {self.max_rows} that fit.")
            if chunk.new_pages:
                held = self._page_counts[slot]
                self._page_counts[slot] += len(chunk.new_pages)
                self._page_table.host[slot, held : self._page_counts[slot]] = chunk.new_pages
            # The kernels check no bounds, and would write into another sequence's page.
            if chunk.start + chunk.count > self._page_counts[slot] * PAGE_TOKENS:
                raise ValueError(f"{chunk} reaches past its slot's pages.")
            slots[row:end] = slot
            positions[row:end] = self._counting[chunk.start : chunk.start + chunk.count]
            if self._last_visible is not self._positions:
                self._last_visible.host[row:end] = positions[row:end]
                _widen_spans(self._last_visible.host[row:end], chunk, sequences[slot])
            if self._axes is not None:
                sequence = sequences[slot]
                given = sequence.rotary[chunk.start : chunk.start + chunk.count]
                self._axes[row:end] = positions[row:end, None] + sequence.rotary_shift
                self._axes[row : row + len(given)] = given
            row = end
        axes = positions[:row, None] if self._axes is None else self._axes[:row]
        self._rotary.fill(axes, self._angles.host[:row])
        if self._gpu is not None:
            self._upload(chunks, row)
        return row

    def tokens(self, chunks: tuple[Chunk, ...], sequences: Mapping[int, SequenceState]) -> Tensor:
        """The token id of each row."""
        row = 0
        for chunk in chunks:
            tokens = sequences[chunk.slot].tokens[chunk.start : chunk.start + chunk.count]
            if len(tokens) < chunk.count:
                raise ValueError(f"{chunk} reaches past the tokens that have been sampled.")
            self._tokens.host[row : row + chunk.count] = tokens
            row += chunk.count
        if self._gpu is not None:
            self._tokens.upload(slice(row))
        return self._tokens.tensor[:row]

    def _upload(self, chunks: tuple[Chunk, ...], count: int) -> None:
        for buffer in {self._slots, self._positions, self._last_visible, self._angles}:
            buffer.upload(slice(count))
        for chunk in chunks:
            if chunk.new_pages:
                self._page_table.upload(chunk.slot, slice(self._page_counts[chunk.slot]))


def _widen_spans(last_visible: NDArray[np.int32], chunk: Chunk, sequence: SequenceState) -> None:
    first, stop = chunk.start, chunk.start + chunk.count
    for start, end in sequence.spans:
        if start < stop and end > first:
            if start < first or end > stop:
                raise ValueError(f"{chunk} cuts the span from {start} to {end}.")
            last_visible[start - first : end - first] = end - 1
