"""Bounds how often the engine writes to its callers, since a write costs ten times a token."""

import asyncio
from itertools import islice

from decoder_service.engine.request import EngineRequest
from decoder_service.scheduler.sequence import Sequence

REPLIES_PER_SECOND = 3000  # on all streams together; over gRPC that takes a third of a core
BURST = 512  # so that a whole step goes out at once, unless steps come faster than the rate
_RETRY_S = 0.02


class ReplyPacer:
    """A token bucket. Below its rate no token waits.

    Above it the sequences take turns, and each reply carries all that its sequence has gained.
    """

    def __init__(self) -> None:
        self._waiting: dict[Sequence, EngineRequest] = {}  # longest first
        self._credit = 0.0
        self._credited_at = float("-inf")
        self._retry: asyncio.TimerHandle | None = None

    def add(self, sequence: Sequence, request: EngineRequest) -> None:
        self._waiting[sequence] = request

    def release(self) -> None:
        """Flushes as many as the rate allows. The rest follow even if no step does."""
        loop = asyncio.get_running_loop()
        now = loop.time()
        self._credit = min(self._credit + (now - self._credited_at) * REPLIES_PER_SECOND, BURST)
        self._credited_at = now
        for sequence in list(islice(self._waiting, int(self._credit))):
            self._waiting.pop(sequence).flush(sequence)
            self._credit -= 1
        if self._retry is not None:
            self._retry.cancel()
        self._retry = loop.call_later(_RETRY_S, self.release) if self._waiting else None
