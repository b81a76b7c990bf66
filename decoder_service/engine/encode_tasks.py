"""Keeps one Encode call going for each item that the scheduler waits for, and none besides."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from operator import attrgetter
from typing import NamedTuple

from decoder_service.encoder_client import EncoderClient, Priority
from decoder_service.engine.request import EngineRequest, MediaInput, about_item
from decoder_service.scheduler.blocks import Item
from decoder_service.scheduler.scheduler import Scheduler
from decoder_service.scheduler.sequence import Sequence
from decoder_service.telemetry import Observer
from shared.region import BlocksBusyError, Grant
from splitserve.protocol.errors import InvalidRequestError, SplitserveError

log = logging.getLogger(__name__)

QUARANTINE_RETRY_S = 0.05
_PRIORITY = attrgetter("priority")


class _Encode(NamedTuple):
    task: asyncio.Task[None]
    priority: Priority


class EncodeTasks:
    def __init__(
        self,
        scheduler: Scheduler,
        encoders: EncoderClient,
        segment: str,
        observer: Observer,
        request_of: Callable[[Sequence], EngineRequest],
        fail: Callable[[EngineRequest, SplitserveError], None],
        wake: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._encoders = encoders
        self._segment = segment
        self._observer = observer
        self._request_of = request_of
        self._fail = fail
        self._wake = wake
        self._calls: dict[int, _Encode] = {}  # by item id
        self._retry: asyncio.TimerHandle | None = None

    def follow_scheduler(self) -> None:
        blocks = self._scheduler.blocks
        for item_id in self._calls.keys() - blocks.encoding.keys():
            task = self._calls[item_id].task
            if not task.cancelling():
                task.cancel()
        if blocks.encoding:
            for item, holder in self._most_urgent_holders().items():
                if call := self._calls.get(item.id):
                    call.priority.set(holder.priority)
                else:
                    self._start(item, holder)
        if blocks.quarantined and self._retry is None:
            loop = asyncio.get_running_loop()
            self._retry = loop.call_later(QUARANTINE_RETRY_S, self._retry_quarantined)

    async def cancel_all(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        tasks = [call.task for call in self._calls.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _most_urgent_holders(self) -> dict[Item, Sequence]:
        """Of each item that lacks rows. It takes one pass, since it runs at every step."""
        encoding = self._scheduler.blocks.encoding
        holders: dict[Item, Sequence] = {}
        for sequence in self._scheduler.running:
            for item in () if sequence.finished else sequence.held_items:
                if item.id in encoding:
                    holders[item] = min(holders.get(item, sequence), sequence, key=_PRIORITY)
        return holders

    def _start(self, item: Item, holder: Sequence) -> None:
        media_input = self._request_of(holder).media_inputs[item.key]
        priority = Priority(holder.priority)
        task = asyncio.create_task(self._encode(item, media_input, priority))
        task.add_done_callback(lambda _: self._calls.pop(item.id))
        self._calls[item.id] = _Encode(task, priority)

    async def _encode(self, item: Item, media_input: MediaInput, priority: Priority) -> None:
        grant = Grant(self._segment, item.id, item.blocks)
        progress = self._encoders.encode(media_input.item, media_input.layout, grant, priority)
        try:
            with self._observer.encoding(item, self._scheduler.holders(item)):
                async with aclosing(progress):
                    async for ready_rows in progress:
                        if ready_rows < item.rows:
                            self._landed(item, ready_rows)
            self._landed(item, item.rows)  # only now, or `follow_scheduler` would cancel the call
        except BlocksBusyError:
            self._scheduler.regrant(item)
        except SplitserveError as error:
            self._fail_holders(item, error)
        except Exception:
            log.exception("An encode failed.")
            self._fail_holders(item, SplitserveError("Encoding failed; see the server's log."))
        self._wake()

    def _landed(self, item: Item, ready_rows: int) -> None:
        self._scheduler.blocks.landed(item, ready_rows)
        self._wake()

    def _fail_holders(self, item: Item, error: SplitserveError) -> None:
        self._scheduler.blocks.abandon(item)
        for request in set(map(self._request_of, self._scheduler.holders(item))):
            where = request.media_inputs[item.key].where
            bad_item = isinstance(error, InvalidRequestError)
            self._fail(request, about_item(where, error) if bad_item else error)

    def _retry_quarantined(self) -> None:
        self._retry = None
        self._scheduler.retry_quarantined()
        self._wake()
