"""What the queue's threads do for Encode calls: decode, compute and hand over."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import accumulate, count
from operator import length_hint
from typing import Any, NamedTuple

from torch import Tensor

from encoder_service.model import EncoderModel
from encoder_service.observer import EncoderObserver
from encoder_service.work_queue import Feed
from shared.device import Copy, Device
from shared.model.layout import Layout, MediaItem
from shared.region import Grant, Mapping
from shared.telemetry import tracing

log = logging.getLogger(__name__)


class UnfitGrantError(Exception):
    """The caller's grant or first piece does not fit the item."""

    grpc_status = "OUT_OF_RANGE"


class DecodedPiece(NamedTuple):
    encoding: "Encoding"
    number: int  # its place in the layout
    input: Any


class Encoding:
    """One call's item. Make it inside the call's span."""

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
        self._call_span = tracing.current_span()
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
        numbers = count(first_piece)
        with closing(self._inputs(first_piece)) as feed:
            while True:
                with self._observer.decoding(self._call_span, self._item):
                    inputs = next(feed)
                yield [DecodedPiece(self, next(numbers), each) for each in inputs]

    def in_tower(self, number: int) -> AbstractContextManager[None]:
        return self._observer.tower(self._call_span, number, self._layout.pieces[number])

    def name_of(self, number: int) -> str:
        return f"{self._item.kind} piece {number}"

    def bytes_of(self, number: int) -> int:
        return self._layout.pieces[number] * self._row_bytes

    def hand_over(self, number: int, rows: Tensor) -> bytes:
        """Returns the piece's rows, or nothing once they have landed in the region."""
        transport, row_count = self.transport, self._layout.pieces[number]
        with (
            self._observer.handing_over(self._call_span, transport, row_count, len(rows)) as span,
            self._model.device.profiler.step(f"copy to {transport}"),
        ):
            if self._mapping is None:
                return self._model.fetch(rows)
            blocks = self._write(self._mapping, self._first_rows[number], rows)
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


def compute_batch(model: EncoderModel, batch: list[DecodedPiece]) -> list[bytes | Exception]:
    """Runs pieces of any calls together, and hands each over. A fault ends only its own call."""
    try:
        computed = _run_tower(model, batch)
    except Exception as error:
        _exit_if_failed(model.device)
        if len(batch) == 1:
            return [error]
        log.warning("A batch failed, so its pieces run one by one: %r", error)
    else:
        return list(_hand_over(model, batch, computed))
    return [result for piece in batch for result in compute_batch(model, [piece])]


def _run_tower(model: EncoderModel, batch: list[DecodedPiece]) -> Sequence[Tensor]:
    name = ", ".join(encoding.name_of(number) for encoding, number, _ in batch)
    with ExitStack() as spans:
        for encoding, number, _ in batch:
            spans.enter_context(encoding.in_tower(number))
        with model.device.profiler.step(name):
            rows = model.rows(*(piece.input for piece in batch))
    sizes = [encoding.bytes_of(number) for encoding, number, _ in batch]
    if len(rows) != sum(sizes):
        raise RuntimeError(f"The rows of {name} are not of the size in the layout.")
    return rows.split_with_sizes(sizes)


def _hand_over(
    model: EncoderModel, batch: list[DecodedPiece], computed: Sequence[Tensor]
) -> Iterator[bytes | Exception]:
    failures: dict[Encoding, Exception] = {}  # so that a stuck lock is waited for only once
    for (encoding, number, _), rows in zip(batch, computed, strict=True):
        try:
            yield failures.get(encoding) or encoding.hand_over(number, rows)
        except Exception as error:
            _exit_if_failed(model.device)
            yield failures.setdefault(encoding, error)


def _exit_if_failed(device: Device) -> None:
    """Most CUDA errors last as long as the process, which would seem idle and draw all the work."""
    try:
        device.synchronize()
    except RuntimeError:
        log.exception("Exiting, since %s has failed.", device.place)
        os._exit(1)
