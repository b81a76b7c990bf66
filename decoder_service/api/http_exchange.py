"""One HTTP request and its answer, on bare ASGI: a token costs one encode and one send."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from decoder_service.api.content_encoding import inflated
from decoder_service.api.outcomes import CallerLeftError
from decoder_service.api.request_reader import RequestReader
from splitserve.protocol.dialect.writer import Json, Writer
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.openai_format import CompletionWriter
from splitserve.protocol.request_ids import REQUEST_ID, take_or_make
from splitserve.protocol.strict_json import FEW_VALUES, values_at_most

T = TypeVar("T")

_SILENT_SECONDS = 60  # in the middle of a body
_RETRY = ((b"retry-after", b"1"),)
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 429: _RETRY, 503: _RETRY}
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
# JSON allows these raw, but many clients split lines at them.
_LINE_BREAKS = [(raw.encode(), b"\\u%04x" % ord(raw)) for raw in "\x85\u2028\u2029"]


class HttpExchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, dialect: type[Writer] = CompletionWriter
    ) -> None:
        self.dialect = dialect
        self.headers = Headers(scope=scope)
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.request_id = take_or_make(self.headers.get(REQUEST_ID))
        self._scope = scope
        self._receive = receive
        self._send = send
        self._streaming: Writer | None = None  # whose events have begun to go out
        self._starting = asyncio.Lock()  # each prompt of a list has a task that sends

    @cached_property
    def query(self) -> QueryParams:
        return QueryParams(self._scope["query_string"])

    async def read(self, reader: RequestReader, parser: Callable[..., T], *options: object) -> T:
        """Reads the body, which is refused as soon as it is known to be too large."""
        reader.check_size(int(self.headers.get("content-length", 0)))
        chunks = self._chunks(reader)
        if (encoding := self.headers.get("content-encoding", "").lower()) not in ("", "identity"):
            chunks = inflated(chunks, encoding)
        body, values = bytearray(), 0
        with reader.arrival() as count:
            async for chunk in chunks:
                count(len(chunk))
                values += values_at_most(chunk)
                reader.check_size(0, values)
                body += chunk
            parsing = reader.parse(parser, body, values, *options)
            may_queue = values > FEW_VALUES
            return await (self.unless_caller_leaves(parsing) if may_queue else parsing)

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

    async def events(self, writer: Writer, events: Iterable[Json]) -> None:
        """Sends server-sent events; the first sends the status. It waits for a slow reader."""
        content = b"".join(map(_named_event if writer.names_events else _event, events))
        if not content:
            return
        if not self._streaming:
            await self._start_stream(writer)
        await self._send({"type": "http.response.body", "body": content, "more_body": True})

    async def end_events(self) -> None:
        ending = b"" if self.dialect.names_events else b"data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": ending})

    async def refuse(self, error: SplitserveError) -> None:
        if writer := self._streaming:
            await self.events(writer, writer.error_chunks(error))
            await self.end_events()
        else:
            body = self.dialect.error_body(error, self.request_id)
            await self.answer(body, error.http_status, _ERROR_HEADERS.get(error.http_status, ()))

    async def _start_stream(self, writer: Writer) -> None:
        async with self._starting:
            if not self._streaming:
                await self._start(200, _STREAM_HEADERS)
                self._streaming = writer

    async def _start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        request_id = self.request_id.encode()
        headers = [*headers, *((n.encode(), request_id) for n in self.dialect.request_id_headers)]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _chunks(self, reader: RequestReader) -> AsyncIterator[bytes]:
        """The body as it was sent, which has the same limit as what it inflates to."""
        size, more = 0, True
        while more:
            try:
                async with asyncio.timeout(_SILENT_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                raise InvalidRequestError(
                    f"The body stopped arriving for {_SILENT_SECONDS} s; check its Content-Length."
                ) from None
            if message["type"] == "http.disconnect":
                raise CallerLeftError
            chunk, more = message.get("body", b""), message.get("more_body", False)
            size += len(chunk)
            reader.check_size(size)
            yield chunk


def _named_event(event: Json) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), _event(event))


def _event(event: Json) -> bytes:
    line = msgspec.json.encode(event)
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS:
            line = line.replace(raw, escaped)
    return b"data: %b\n\n" % line
