import asyncio
import gzip
import random
import zlib

import pytest

from decoder_service.api.content_encoding import inflated
from splitserve import InvalidRequestError

TEXT = random.Random(0).randbytes(300) + bytes(2**18)
GZIPPED = gzip.compress(TEXT)


def slices(data, encoding, size=100):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    async def run():
        return [piece async for piece in inflated(chunks(), encoding)]

    return asyncio.run(run())


@pytest.mark.parametrize("size", [1, 100, 2**20])
@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("gzip", GZIPPED),
        ("gzip", gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:])),
        ("deflate", zlib.compress(TEXT)),
    ],
    ids=["gzip", "two members", "deflate"],
)
def test_a_body_comes_out_whole_in_small_slices(encoding, data, size):
    pieces = slices(data, encoding, size)
    assert b"".join(pieces) == TEXT
    assert max(map(len, pieces)) <= 2**16


@pytest.mark.parametrize(
    ("encoding", "data", "named"),
    [
        ("gzip", GZIPPED[:-1], "cut short"),
        ("gzip", GZIPPED[:-8] + bytes(8), "not valid gzip"),
        ("gzip", GZIPPED + b"more", "not valid gzip"),
        ("deflate", b"{}", "not valid deflate"),
        ("br", GZIPPED, "'br' is not supported"),
    ],
    ids=range(5),
)
def test_a_damaged_body_is_refused(encoding, data, named):
    with pytest.raises(InvalidRequestError, match=named):
        slices(data, encoding)
