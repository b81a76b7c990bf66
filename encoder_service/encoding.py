"""What the queue's threads do for one Encode call: decode, compute and hand over."""

import logging
import os
from contextlib import closing
from itertools import accumulate
from operator import length_hint
from typing import Any

from torch import Tensor

from encoder_service.model import EncoderModel
from encoder_service.observer import EncoderObserver
from encoder_service.work_queue import Feed
from shared.device import Copy, Device
from shared.model.layout import Layout, MediaItem
from shared.region import Grant, Mapping

log = logging.getLogger(__name__)


class UnfitGrantError(Exception):
    """The caller's grant or first piece does not fit the item."""

    grpc_status = "OUT_OF_RANGE"


class Encoding:
    def __init__(
        self,
        model: EncoderModel,
        observer: EncoderObserver,
        item: MediaItem,
        layout: Layout,
        grant: Grant,
        mapping: Mapping | None,  # None if the rows must travel in the stream
    ) -> None:
        self._model, self._observer = model, observer
        self._item, self._layout, self._grant, self._mapping = item, layout, grant, mapping
        self._row_bytes = model.row_bytes(layout.row_width)
        self._first_rows = list(accumulate(layout.pieces, initial=0))
        self.transport = "stream" if mapping is None else "region"

    def check_fit(self, first_piece: int) -> None:
        """Refuse before anything is computed or written."""
        layout, blocks = self._layout, self._grant.blocks
        if first_piece >= len(layout.pieces):
            raise UnfitGrantError(f"The item has only {len(layout.pieces)} pieces.")
        if self._mapping is None:
            return
        geometry, row_bytes = self._mapping.geometry, self._row_bytes
        try:
            geometry.check(blocks)
        except ValueError as error:
            raise UnfitGrantError(str(error)) from None
        if row_bytes != geometry.row_bytes or layout.rows > len(blocks) * geometry.block_rows:
            raise UnfitGrantError(f"{layout.rows} rows of {row_bytes} bytes do not fit the grant.")

    def decode(self, first_piece: int) -> Feed:
        with closing(self._inputs(first_piece)) as feed:
            while True:
                with self._observer.decoding(self._item):
                    inputs = next(feed)
                yield inputs

    def compute(self, index: int, piece: Any) -> bytes:
        """Returns the piece's rows, or nothing once they have landed in the region."""
        try:
            return self._compute(index, piece)
        except RuntimeError:
            _exit_if_failed(self._model.device)
            raise

    def _compute(self, index: int, piece: Any) -> bytes:
        profiler, count = self._model.device.profiler, self._layout.pieces[index]
        with self._observer.tower(index, count), profiler.step(f"{self._item.kind} piece {index}"):
            rows = self._model.rows(piece)
        if len(rows) != count * self._row_bytes:
            raise RuntimeError(f"Piece {index} is not of the size in its layout.")
        with (
            self._observer.handing_over(self.transport, count, len(rows)) as span,
            profiler.step(f"copy to {self.transport}"),
        ):
            if self._mapping is None:
                return self._model.fetch(rows)
            blocks = self._write(self._mapping, self._first_rows[index], rows)
            span.set_attribute("splitserve.blocks", blocks)
            return b""

    def _inputs(self, first_piece: int) -> Feed:
        pieces = self._model.adapter.prepare(self._item, first_piece)
        if length_hint(pieces):  # they all exist already, so taking them costs no memory
            yield list(pieces)
        for piece in pieces:
            yield [piece]
        raise RuntimeError("The item has fewer pieces than its layout.")

    def _write(self, mapping: Mapping, first_row: int, rows: Tensor) -> int:
        """One batch of copies, which lands before the lock is let go. Returns its blocks."""
        device = self._model.device
        mapping.pin(device.pin)
        with mapping.writing(self._grant, first_row, len(rows)) as views:
            device.copy_out([Copy(block, rows[part]) for block, part in views])
            return len(views)


def _exit_if_failed(device: Device) -> None:
    """Most CUDA errors last as long as the process, which would seem idle and draw all the work."""
    try:
        device.synchronize()
    except RuntimeError:
        log.exception("Exiting, since %s has failed.", device.place)
        os._exit(1)
