"""uvicorn's HTTP/1.1, with bounds on what a connection may send before its key is checked."""

import asyncio
from http import HTTPStatus

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format import error_body

MAX_HEAD_BYTES = 2**16  # a request's line and headers; likewise a chunked body's trailers
MAX_PIPELINED = 64  # requests that wait behind the one being answered


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn's idle timer runs here until a whole head has come, so it bounds a slow one too.

    An offer to change protocols, as Java and `curl --http2` make, is declined by ignoring it.
    """

    _room = MAX_HEAD_BYTES  # what may still come before a head or some of a body is complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self.transport.is_closing():
            piece = rest[: self._room]
            self._room -= len(piece)
            try:
                rest = rest[self._feed(piece) :]
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._refuse(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")
                return
            if not self._room:
                self._refuse(
                    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                    f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.",
                )

    def on_headers_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        if len(self.pipeline) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        if not self.parser.should_upgrade():
            self._unset_keepalive_if_required()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _feed(self, piece: memoryview) -> int:
        """Returns how many bytes the parser took."""
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as offer:
            # The parser would skip the body, so a new one gets the same head without the offer.
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
            return int(offer.args[0])
        return len(piece)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        body = msgspec.json.encode(error_body(InvalidRequestError(message), None))
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()
