"""Runs the profiler on the tower's thread, the only one that it can follow."""

import asyncio
from functools import partial

from encoder_service.work_queue import WorkQueue
from shared.device import Device, ProfileKind
from splitserve.protocol.errors import InvalidRequestError

_LONGEST_S = 600.0  # whoever started it may be gone, and a profile grows for as long as it runs


class TowerProfiler:
    """`start` and `stop` must not be cancelled halfway."""

    def __init__(self, device: Device, work: WorkQueue) -> None:
        self._profiler, self._work = device.profiler, work
        self._limit: asyncio.Task[None] | None = None
        self._trace: bytes | None = None  # belongs to the tower's thread

    async def start(self, kind: ProfileKind) -> None:
        try:
            await self._work.between_pieces(partial(self._begin, kind))
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None
        self._limit = asyncio.create_task(self._end_in_time())

    async def stop(self) -> bytes | None:
        """The trace, also of a profile that ran out of time."""
        if self._limit is not None:
            self._limit.cancel()
        return await self._work.between_pieces(self._take)

    async def _end_in_time(self) -> None:
        await asyncio.sleep(_LONGEST_S)
        await self._work.between_pieces(self._end)

    def _begin(self, kind: ProfileKind) -> None:
        self._profiler.start(kind)
        self._trace = None

    def _end(self) -> None:
        self._trace = self._profiler.stop() or self._trace

    def _take(self) -> bytes | None:
        self._end()
        trace, self._trace = self._trace, None
        return trace
