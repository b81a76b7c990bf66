"""What both services' HTTP ports do with a connection, before any route sees it."""

import asyncio
import re
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from starlette.requests import Request
from starlette.responses import Response

from shared.serving import http_server
from shared.serving.http_protocol import MAX_HEAD_BYTES, MAX_PIPELINED
from splitserve.settings import DecoderSettings

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SIZED = b"Content-Length: 5\r\n\r\nhello"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n"
POST = b"POST / HTTP/1.1\r\n"
LAST = POST + b"Connection: close\r\n\r\n"


async def echo(scope, receive, send):
    request = Request(scope, receive)
    await asyncio.sleep(float(request.query_params.get("wait", 0)))
    await Response(b"<%b>" % await request.body())(scope, receive, send)


def exchange(pieces, pause=0.0):
    """All that the server sends until it closes the connection."""

    async def write(writer):
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(pause)

    async def run():
        async with asyncio.timeout(60), http_server.serving_http(echo, DecoderSettings(), 0) as url:
            reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
            writing, received = asyncio.create_task(write(writer)), b""
            with closing(writer), suppress(ConnectionError):
                while data := await reader.read(2**16):
                    received += data
            writing.cancel()
            return received

    return asyncio.run(run())


def forever(first, then):
    yield first
    while True:
        yield then


@pytest.mark.parametrize("body", [SIZED, CHUNKED + b"\r\n"], ids=["sized", "chunked"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_offer_of_http2_is_ignored_and_the_body_kept(body, size):
    sent = 2 * (POST + OFFER + body) + LAST
    received = exchange(sent[start : start + size] for start in range(0, len(sent), size))
    assert re.findall(b"<(.*?)>", received) == [b"hello", b"hello", b""]


@pytest.mark.parametrize(("past", "status"), [(0, b"200"), (1, b"431")])
def test_a_head_may_be_as_large_as_the_limit(past, status):
    head = (POST + b"Connection: close\r\nCookie: ").ljust(MAX_HEAD_BYTES - 4 + past, b"a")
    assert exchange([head + b"\r\n\r\n"]).split()[1] == status


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (b"GET /", b"a"),
        (POST + b"Cookie: ", b"a"),
        (POST, b"A: b\r\n"),
        (POST + CHUNKED, b"A: b\r\n"),
    ],
    ids=["path", "one header", "many headers", "trailers"],
)
def test_a_head_without_end_is_refused(first, then):
    assert b"larger than 65536 bytes" in exchange([first + then * MAX_HEAD_BYTES])


def test_a_body_and_a_connections_requests_may_add_up_to_more():
    body = b"a" * (3 * MAX_HEAD_BYTES)
    head = POST + b"Cookie: %b\r\nContent-Length: %d\r\n\r\n" % (b"b" * 40_000, len(body))
    assert exchange([3 * (head + body) + LAST]).count(b"<%b>" % body) == 3


@pytest.mark.parametrize("waiting", [MAX_PIPELINED, MAX_PIPELINED + 1])
def test_only_so_many_requests_may_wait_on_a_connection(waiting):
    received = exchange([waiting * (POST + SIZED) + LAST])
    assert received.count(b"<hello>") == (waiting if waiting == MAX_PIPELINED else 0)


@pytest.mark.parametrize("first", [b"", POST, POST + SIZED + POST])
def test_a_head_that_trickles_is_cut_off(first, monkeypatch):
    monkeypatch.setattr(http_server, "_IDLE_SECONDS", 0.2)
    received = exchange(forever(first, b"A: b\r\n" if first else b""), pause=0.02)
    assert b" 4" not in received[:12]  # the connection is closed, with no refusal of its size


def test_an_answer_may_take_longer_than_a_head(monkeypatch):
    monkeypatch.setattr(http_server, "_IDLE_SECONDS", 0.5)
    assert b"<hello>" in exchange([b"POST /?wait=0.7 HTTP/1.1\r\nConnection: close\r\n" + SIZED])


@pytest.mark.parametrize("sent", [b"\x16\x03\x01", b"CONNECT / HTTP/1.1\r\n\r\n"])
def test_what_is_not_a_request_is_refused(sent):
    assert b"not valid HTTP/1.1" in exchange([sent])
