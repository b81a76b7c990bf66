"""Inflates a compressed HTTP body as it arrives."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.strict_json import shorten

_GZIP = 16 + zlib.MAX_WBITS
_WBITS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": zlib.MAX_WBITS}
_SLICE = 2**16  # bytes inflated before the streams have their turn


async def inflated(chunks: AsyncIterator[bytes], encoding: str) -> AsyncGenerator[bytes, None]:
    """In slices, so that the caller can refuse a body long before all of it is inflated."""
    if encoding not in _WBITS:
        raise InvalidRequestError(
            f"Content-Encoding '{shorten(encoding)}' is not supported; use gzip, deflate or none."
        )
    inflater = zlib.decompressobj(_WBITS[encoding])
    async for chunk in chunks:
        while chunk:
            if inflater.eof:  # gzip may have several members
                inflater = zlib.decompressobj(_WBITS[encoding])
            try:
                yield inflater.decompress(chunk, _SLICE)
            except zlib.error as error:
                raise InvalidRequestError(f"The body is not valid {encoding} ({error}).") from None
            chunk = inflater.unused_data or inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not inflater.eof:
        raise InvalidRequestError(f"The body's {encoding} stream is cut short.")
