"""What the launcher and a child say to each other, as lines of JSON on a socket pair.

Settings travel here because they hold keys, which `ps` would show in a command line.
"""

import socket

import msgspec
from msgspec import Struct

from splitserve.settings import DecoderSettings, EncoderSettings


class Order(Struct, frozen=True, tag=True):
    folder: str  # the launcher's private one


class FetchModel(Order, frozen=True):
    settings: DecoderSettings


class RunEncoder(Order, frozen=True):
    settings: EncoderSettings


class RunDecoder(Order, frozen=True):
    settings: DecoderSettings


class Fetched(Struct, frozen=True, tag=True):
    media_kinds: tuple[str, ...]


class Listening(Struct, frozen=True, tag=True):
    grpc_address: str
    http_url: str = ""


class Working(Struct, frozen=True, tag=True):
    """An encoder has been given its first file, or has finished its first piece."""

    finished: bool


class ChildFailed(Struct, frozen=True, tag=True):
    reason: str


AnyOrder = FetchModel | RunEncoder | RunDecoder
Report = Fetched | Listening | Working | ChildFailed


def send(line: socket.socket, message: AnyOrder | Report) -> None:
    """Send `message`. If the other side is gone, whoever reads the socket will act on that."""
    try:
        line.sendall(msgspec.json.encode(message) + b"\n")
    except ConnectionError:
        return
