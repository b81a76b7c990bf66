"""Receives files in parts, so that each is in memory once. gRPC copies a message several times."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from splitserve.protocol.errors import InvalidRequestError, OverloadedError
from splitserve.v1 import encoder_pb2 as pb

Request = TypeVar("Request", pb.DescribeRequest, pb.EncodeRequest, pb.DrawPagesRequest)

_MOST_CALLS = 4096
_MOST_BYTES = 2 * 2**30


class Uploads:
    """The files of one method's open calls."""

    def __init__(self, largest_file: int) -> None:
        self._largest_file = largest_file
        self._sizes: list[int] = []

    @asynccontextmanager
    async def received(
        self, requests: AsyncIterator[Request]
    ) -> AsyncIterator[tuple[Request, bytes]]:
        """A call's first message and its whole file, which takes up room during the block."""
        if (first := await anext(requests, None)) is None:
            raise InvalidRequestError("The call has no message.")
        size = first.item.size_bytes
        if refusal := self._refusal(size):
            async for _ in requests:  # a Python caller that is still writing would lose the status
                pass
            raise refusal
        self._sizes.append(size)
        try:
            file = io.BytesIO(first.item.data)
            file.seek(0, io.SEEK_END)
            async for request in requests:
                if file.tell() <= size:
                    file.write(request.item.data)
            if file.tell() != size:
                raise InvalidRequestError("The file's parts do not add up to its size_bytes.")
            yield first, file.getvalue()
        finally:
            self._sizes.remove(size)

    def _refusal(self, size: int) -> Exception | None:
        if size > self._largest_file:
            return InvalidRequestError(
                "The file is too large for the encoder; raise its --max-request-size."
            )
        if len(self._sizes) >= _MOST_CALLS or 0 < sum(self._sizes) > _MOST_BYTES - size:
            return OverloadedError("The encoder's queue is full; try later or add encoders.")
        return None
