"""One HTTP request and its answer, on bare ASGI: a token costs one encode and one send."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from decoder_service.api.outcomes import CallerLeftError
from decoder_service.api.request_reader import RequestReader, parse
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.openai_format import error_body
from splitserve.protocol.request_ids import REQUEST_ID, take_or_make

T = TypeVar("T")

_SILENT_SECONDS = 60  # in the middle of a body
_RETRY = ((b"retry-after", b"1"),)
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 429: _RETRY, 503: _RETRY}
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


class HttpExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers = Headers(scope=scope)
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.request_id = take_or_make(self.headers.get(REQUEST_ID))
        self._receive = receive
        self._send = send
        self._streaming = False
        self._turn = asyncio.Lock()  # each prompt of a list has a task that sends

    async def read(self, reader: RequestReader, parser: Callable[..., T], *options: object) -> T:
        """Reads the body, which is refused as soon as it is known to be too large."""
        reader.check_size(int(self.headers.get("content-length", 0)))
        if self.headers.get("content-encoding", "identity") != "identity":
            raise InvalidRequestError("Content-Encoding is not supported; send plain JSON.")
        body = bytearray()
        values = 0  # an upper bound: these marks count inside strings too
        with reader.arrival() as count:
            more = True
            while more:
                chunk, more = await self._next_chunk()
                count(len(chunk))
                values += sum(chunk.count(mark) for mark in b",[{" if mark in chunk)
                reader.check_size(0, values)
                body += chunk
            return await parse(parser, body, *options)

    async def unless_caller_leaves(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work`, and cancels it the moment that the connection closes."""
        task = asyncio.create_task(work)
        watch = asyncio.ensure_future(self._receive())  # after the body, only a disconnect comes
        try:
            await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)
        if task.cancelled():
            raise CallerLeftError
        return task.result()

    async def answer(
        self, body: object, status: int = 200, headers: Iterable[tuple[bytes, bytes]] = ()
    ) -> None:
        await self.send(msgspec.json.encode(body), "application/json", status, headers)

    async def send(
        self,
        content: bytes,
        kind: str,
        status: int = 200,
        headers: Iterable[tuple[bytes, bytes]] = (),
    ) -> None:
        length = (b"content-length", b"%d" % len(content))
        await self._start(status, ((b"content-type", kind.encode()), length, *headers))
        await self._send({"type": "http.response.body", "body": content})

    async def events(self, events: Iterable[object]) -> None:
        """Sends server-sent events; the first sends the status. It waits for a slow reader."""
        content = b"".join(map(_event, events))
        if not content:
            return
        async with self._turn:
            if not self._streaming:
                await self._start(200, _STREAM_HEADERS)
                self._streaming = True
            await self._send({"type": "http.response.body", "body": content, "more_body": True})

    async def end_events(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def refuse(self, error: SplitserveError) -> None:
        body = error_body(error, self.request_id)
        if self._streaming:
            await self.events([body])
            await self.end_events()
        else:
            await self.answer(body, error.http_status, _ERROR_HEADERS.get(error.http_status, ()))

    async def _start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        headers = [*headers, (REQUEST_ID.encode(), self.request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _next_chunk(self) -> tuple[bytes, bool]:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise InvalidRequestError(
                f"The body stopped arriving for {_SILENT_SECONDS} s; check its Content-Length."
            ) from None
        if message["type"] == "http.disconnect":
            raise CallerLeftError
        return message.get("body", b""), message.get("more_body", False)


def _event(event: object) -> bytes:
    line = msgspec.json.encode(event)
    if not line.isascii():
        # JSON allows these raw, but many clients split lines at them.
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % line
