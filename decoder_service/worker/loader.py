"""Copies embedding rows from the region to a first-stage rank, each row once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from decoder_service.plan import Chunk, EmbeddingLoad
from shared.device import Copy, Device
from shared.region import Mapping


@dataclass(slots=True)
class _Item:
    rows: Tensor  # [all its rows, width]
    loaded: int = 0


class EmbeddingLoader:
    def __init__(
        self, segment: str | None, row_width: int, dtype: torch.dtype, device: Device
    ) -> None:
        self._row_width, self._dtype, self._device = row_width, dtype, device
        self._items: dict[int, _Item] = {}
        self._mapping = None
        self.most_bytes = 0  # that it holds: every item's blocks are held for as long as it is here
        if segment is not None:
            # A rank only reads, but not every GPU's driver can pin pages that are mapped so.
            self._mapping = Mapping.attach(segment, read_only=device.place.type == "cpu")
            self._mapping.pin(device.pin)
            self.most_bytes = self._mapping.geometry.size

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()

    def drop(self, items: tuple[int, ...]) -> None:
        for item in items:
            self._items.pop(item, None)

    def drop_all(self) -> None:
        self._items.clear()

    def load(self, loads: tuple[EmbeddingLoad, ...]) -> tuple[tuple[int, int, int], ...]:
        """Start one batch of the rows that have become ready, and return each (item, rows, bytes).

        Later computing waits for it. The blocks must stay until the device has been synchronised.
        """
        copies, counts = [], []
        for load in loads:
            assert self._mapping is not None
            if load.item not in self._items:
                shape = load.rows, self._row_width
                rows = torch.empty(shape, dtype=self._dtype, device=self._device.place)
                self._items[load.item] = _Item(rows)
            item = self._items[load.item]
            if load.ready_rows > item.loaded:
                fresh = item.rows[item.loaded : load.ready_rows].view(-1).view(torch.uint8)
                views = self._mapping.views(load.blocks, item.loaded, len(fresh))
                copies += [Copy(view, fresh[part]) for view, part in views]
                counts.append((load.item, load.ready_rows - item.loaded, len(fresh)))
                item.loaded = load.ready_rows
        if copies:
            self._device.copy_in(copies)
        return tuple(counts)

    def rows(self, item: int) -> Tensor:
        """The rows of `item` that have been loaded."""
        return self._items[item].rows[: self._items[item].loaded]

    def insert(self, chunks: tuple[Chunk, ...], *targets: Tensor) -> None:
        """Put the rows that the chunks name at their tokens' places, a part in each target."""
        row = 0
        for chunk in chunks:
            for span in chunk.rows:
                rows = self.rows(span.item)[span.first_row : span.first_row + span.count]
                if len(rows) < span.count:
                    raise ValueError(f"{span} has not been loaded.")
                first = row + span.position - chunk.start
                for target, part in zip(targets, rows.chunk(len(targets), dim=1), strict=True):
                    target[first : first + span.count] = part
            row += chunk.count
