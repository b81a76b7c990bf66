"""Brings requests in, within the limits on their bytes, without holding up running streams."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from msgspec.structs import replace

from decoder_service.api.media_urls import MediaFetcher
from shared.telemetry import tracing
from splitserve.protocol.data_urls import decode_data_url, is_data_url
from splitserve.protocol.errors import InvalidRequestError, OverloadedError
from splitserve.protocol.records import Media, Request
from splitserve.protocol.strict_json import FEW_VALUES
from splitserve.settings import DecoderSettings

T = TypeVar("T")
Body = TypeVar("Body", bytes, bytearray, str)

_INLINE_BYTES = 2**14  # less is parsed sooner than a thread is woken
# A value takes two bytes to send and far more to parse, so values have a limit of their own.
_BYTES_PER_VALUE = 512
_FEWEST_VALUES = 2**16


class RequestTooLargeError(InvalidRequestError):
    http_status = 413


class RequestReader:
    def __init__(self, settings: DecoderSettings) -> None:
        self._settings = settings
        self._fetcher = MediaFetcher(settings.allowed_media_hosts)
        self.most_values = max(settings.max_request_size // _BYTES_PER_VALUE, _FEWEST_VALUES)
        self._most_arriving = max(settings.max_queued_media_size, settings.max_request_size)
        self._arriving = 0  # bytes of all requests that have not reached the engine yet
        # Bodies with many values take turns, so that they neither fill the pool of threads that
        # other requests need nor crowd the event loop out of the GIL.
        self._slow_lane = ThreadPoolExecutor(1, "parse")

    def check_size(self, size: int, values: int = 0) -> None:
        if size > self._settings.max_request_size:
            raise RequestTooLargeError(
                f"The request is larger than {self._settings.max_request_size} bytes; "
                "send less or raise --max-request-size."
            )
        if values > self.most_values:
            raise RequestTooLargeError(
                f"The request holds more than {self.most_values} values; "
                "send fewer or raise --max-request-size."
            )

    @contextmanager
    def arrival(self, size: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts one request's bytes as they come, beyond `size`."""
        counted = 0

        def count(more: int) -> None:
            nonlocal counted
            counted += more
            self._arriving += more
            self.check_size(size + counted)
            if self._arriving > self._most_arriving:
                raise OverloadedError(
                    "Too many bytes are arriving at once; try again, "
                    "or raise --max-queued-media-size."
                )

        try:
            yield count
        finally:
            self._arriving -= counted

    async def parse(self, parser: Callable[..., T], body: Body, values: int, *options: object) -> T:
        """Runs a parser: at once if the body is small, else on a thread."""
        if values > FEW_VALUES:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._slow_lane, parser, body, *options)
        if len(body) > _INLINE_BYTES:
            return await asyncio.to_thread(parser, body, *options)
        return parser(body, *options)

    async def with_media(self, request: Request) -> Request:
        """The request with bytes in place of every URL."""
        items = [
            part for turn in request.messages for part in turn.parts if isinstance(part, Media)
        ]
        if not any(item.url for item in items):
            return request
        if len(items) > self._settings.max_media_items:
            raise InvalidRequestError(
                f"The request has {len(items)} media items and the most is "
                f"{self._settings.max_media_items}; send fewer or raise --max-media-items."
            )
        urls = {f"Media item {n}": item.url for n, item in enumerate(items, 1) if item.url}
        files = {
            name: await self.parse(decode_data_url, url, 1, f"{name}'s URL")
            for name, url in urls.items()
            if is_data_url(url)
        }
        present = sum(len(item.data) for item in items) + sum(map(len, files.values()))
        with self.arrival(present) as count, tracing.span("fetch media"):
            remote = {name: url for name, url in urls.items() if name not in files}
            files |= await self._fetcher.fetch(remote, count, self._settings.media_fetch_timeout)
        in_order = (files[name] for name in urls)

        def filled(part: str | Media) -> str | Media:
            if isinstance(part, Media) and part.url:
                return replace(part, data=next(in_order), url="")
            return part

        turns = (replace(turn, parts=tuple(map(filled, turn.parts))) for turn in request.messages)
        return replace(request, messages=await asyncio.to_thread(tuple, turns))

    async def aclose(self) -> None:
        self._slow_lane.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()
