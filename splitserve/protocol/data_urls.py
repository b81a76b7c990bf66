"""Data URLs, as people write them."""

import binascii
import re
from urllib.parse import unquote_to_bytes

import pybase64

from splitserve.protocol.errors import InvalidRequestError

_HEADER = re.compile(r"\s{0,64}data:([^,]{0,1024}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SLICE = 2**18  # characters; even a copy of a whole large URL would hold the GIL for long


def is_data_url(url: str) -> bool:
    return url[:69].lstrip().lower().startswith("data:")


def decode_data_url(url: str, path: str) -> bytes:
    """The bytes in a data URL, whatever type it declares. `path` names it in errors."""
    header = _HEADER.match(url)
    if header is None:
        raise InvalidRequestError(f"{path} is not a data URL; write data:image/png;base64,DATA.")
    is_base64 = "base64" in (parameter.strip() for parameter in header[1].lower().split(";"))
    return _decode(url, header.end(), is_base64, path)


def decode_base64(text: str, path: str) -> bytes:
    """The bytes in bare base64, or in a data URL, which people send in its place."""
    return decode_data_url(text, path) if is_data_url(text) else _decode(text, 0, True, path)


def _decode(url: str, start: int, is_base64: bool, path: str) -> bytes:
    pieces = []
    rest = b""
    try:
        while start < len(url):
            end = start + _SLICE
            if (escape := url.find("%", end - 2, end)) >= 0:
                end = escape  # keep a percent escape in one piece
            piece = unquote_to_bytes(url[start:end])
            start = end
            if is_base64:
                piece = rest + piece.translate(_URL_SAFE, b" \t\r\n")
                whole = len(piece.rstrip(b"=")) // 4 * 4
                piece, rest = _base64(piece[:whole]), piece[whole : whole + 4]
            pieces.append(piece)
        rest = rest.rstrip(b"=")
        pieces.append(_base64(rest + b"=" * (-len(rest) % 4)))
    except binascii.Error as error:
        raise InvalidRequestError(f"{path} is not valid base64 ({error}).") from None
    return b"".join(pieces)


def _base64(text: bytes) -> bytes:
    return pybase64.b64decode(text, validate=True)
