"""Tells the recurrent layers which states a step's rows read and write."""

import numpy as np
import torch
from numpy.typing import NDArray

from decoder_service.models.cache.layout import CacheLayout
from shared.device import Device
from shared.model.paging import STATE_TOKENS
from shared.ops.states import StateMetadata

Integers = NDArray[np.int64]

_COUNTS, _READS, _WRITES = range(3)
_PADDING = np.array([[0], [-1], [-1]], np.int32)


class StateInputs:
    """Each slot has a ring of entries, with room for all the states that one chunk can touch."""

    def __init__(self, layout: CacheLayout, slots: int, max_rows: int, device: Device) -> None:
        self._device = device
        self._ring = layout.sliding[-1].most_units(max_rows)
        self._page_floats = layout.page_bytes // 4
        self._pages, starts, _ = np.array(layout.state).T  # of each piece
        self._starts = starts // 4
        shape = slots * self._ring, len(layout.state)
        self.offsets = torch.zeros(shape, dtype=torch.int64, device=device.place)
        self._host = _PADDING.repeat(max_rows, axis=1)
        self._vectors = torch.empty(self._host.shape, dtype=torch.int32, device=device.place)
        self.metadata = StateMetadata(*device.upload(self._host, self._vectors))

    def assign(self, slot: int, unit: int, pages: tuple[int, ...]) -> None:
        offsets = np.array(pages)[self._pages] * self._page_floats + self._starts
        self._device.upload(offsets, self.offsets[slot * self._ring + unit % self._ring])

    def place(self, slots: Integers, starts: Integers, counts: Integers) -> None:
        """For chunks that lie end to end."""
        ends, host = counts.cumsum(), self._host
        positions = (starts + counts - ends).repeat(counts) + np.arange(ends[-1])
        stores = (positions + 1) % STATE_TOKENS == 0
        stores[ends - 1] = True
        reads = np.where(starts > 0, self._entries(slots, starts - 1), -1)
        writes = np.where(stores, self._entries(slots.repeat(counts), positions), -1)
        host[:] = _PADDING
        host[_COUNTS, ends - counts] = counts
        host[_READS, : ends[-1]] = reads.repeat(counts)
        host[_WRITES, : ends[-1]] = writes
        self._device.upload(host, self._vectors)

    def _entries(self, slots: Integers, positions: Integers) -> Integers:
        """Those of the states after these positions."""
        return slots * self._ring + positions // STATE_TOKENS % self._ring
