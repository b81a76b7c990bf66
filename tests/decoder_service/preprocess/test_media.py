import asyncio
import tracemalloc

import pytest

from decoder_service.preprocess import media
from decoder_service.preprocess.media import DESCRIBES_AT_ONCE, MediaProcessor
from shared.model.layout import Layout
from splitserve.protocol.errors import InvalidRequestError
from splitserve.settings import MIB, DecoderSettings
from tests.support.encoders import asynchronous, until
from tests.support.engines import chat


def processor(describe):
    return MediaProcessor(DecoderSettings(), ("image",), "digest", describe)


def layout_of(rows):
    return Layout("", "<|video_pad|>" * rows, "", 8, (rows,), rotary=tuple(range(3 * rows)))


class HeldDescribes:
    """Each call waits for its answer."""

    def __init__(self):
        self.calls = []

    async def __call__(self, item):
        self.calls.append((item.data, answer := asyncio.Future()))
        return await answer


@asynchronous
async def test_a_requests_items_are_described_a_few_at_a_time_and_each_once():
    describes, sizes = HeldDescribes(), [1, 2, 1, 3, 4, 2, 5, 6]
    preparing = asyncio.create_task(processor(describes).of(chat(*(b"x" * n for n in sizes))))
    for asked in (DESCRIBES_AT_ONCE, 6):
        await until(lambda asked=asked: len(describes.calls) >= asked)
        assert len(describes.calls) == asked
        for data, answer in reversed(describes.calls):
            if not answer.done():
                answer.set_result(layout_of(len(data)))
    assert [one.layout.rows for one in await preparing] == sizes
    assert len(describes.calls) == 6


@asynchronous
async def test_the_first_bad_item_is_named_whichever_fails_first_and_the_rest_are_dropped():
    describes = HeldDescribes()
    preparing = asyncio.create_task(processor(describes).of(chat(b"a", b"b", b"c")))
    await until(lambda: len(describes.calls) == 3)
    first, second, third = (answer for _, answer in describes.calls)
    second.set_exception(InvalidRequestError("it is cut short."))
    await asyncio.sleep(0.01)
    first.set_exception(InvalidRequestError("it is no picture."))
    with pytest.raises(InvalidRequestError, match=r"media item 1 .* it is no picture"):
        await preparing
    assert third.cancelled()


@asynchronous
async def test_the_layouts_kept_are_the_latest_and_take_no_more_than_their_bytes(monkeypatch):
    async def describe(item):
        described.append(int(item.data))
        return layout_of(int(item.data))

    monkeypatch.setattr(media, "LAYOUT_CACHE_BYTES", MIB // 4)
    described, ours = [], processor(describe)
    await ours.of(chat(b"1"))
    tracemalloc.start()
    try:
        for rows in (*range(500, 510), 3000):  # the last is larger than the whole cache
            assert (await ours.of(chat(b"%d" % rows)))[0].layout.rows == rows
        await asyncio.sleep(0)  # until then, the event loop holds the last result
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
    finally:
        tracemalloc.stop()
    assert MIB / 8 < sum(trace.size for trace in snapshot.traces) <= MIB / 4
    described.clear()
    await ours.of(chat(b"509", b"500"))
    assert described == [500]
