"""Counts the open requests and their media bytes, and refuses a request past either limit."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from decoder_service.preprocess.media import media_parts
from splitserve.protocol.errors import InvalidRequestError, OverloadedError
from splitserve.protocol.records import Request
from splitserve.settings import DecoderSettings


class _Quota:
    def __init__(self, what: str, limit: int, flag: str) -> None:
        self.used = 0
        self._limit = limit
        self._rule = f"the server holds at most {limit} {what} ({flag})"

    @contextmanager
    def take(self, amount: int) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes more, until the same end."""
        taken = 0

        def take_more(more: int) -> None:
            nonlocal taken
            if (total := taken + more) > self._limit:
                raise InvalidRequestError(f"The request alone counts as {total}, and {self._rule}.")
            if self.used + more > self._limit:
                raise OverloadedError(f"The queue is full: {self._rule}; try again shortly.")
            self.used, taken = self.used + more, total

        take_more(amount)
        try:
            yield take_more
        finally:
            self.used -= taken


class RequestLimiter:
    def __init__(self, settings: DecoderSettings) -> None:
        self._choices = _Quota(
            "requests, n choices being n", settings.max_queued_requests, "--max-queued-requests"
        )
        self._media = _Quota(
            "bytes of media", settings.max_queued_media_size, "--max-queued-media-size"
        )
        self._left = asyncio.Event()

    @contextmanager
    def enter(self, request: Request) -> Iterator[Callable[[int], None]]:
        """Yields a function that reserves more bytes of media, for the pages of documents."""
        media_bytes = sum(len(part.data) for part, _ in media_parts(request))
        with self._choices.take(max(request.choices, 1)), self._media.take(media_bytes) as reserve:
            try:
                yield reserve
            finally:
                self._left.set()

    async def until_empty(self) -> None:
        while self._choices.used:
            self._left.clear()
            await self._left.wait()
