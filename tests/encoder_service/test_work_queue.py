"""What a tower is given where it takes batches, as on a GPU, and when priorities change."""

import asyncio
import threading
from collections import Counter

import grpc
import pytest

from decoder_service.encoder_client import Priority
from encoder_service.api.servicer import EncoderServicer
from encoder_service.work_queue import WorkQueue
from shared.telemetry import tracing
from splitserve.protocol.errors import SplitserveError
from tests.support.encoders import (
    asynchronous,
    backlog_reaches,
    decoder,
    held_encoder,
    item,
    rows_of,
    until,
)
from tests.support.telemetry import exported, named, new_trace

TILE_ROWS = 16
FIRST = item(0, low_detail=True)  # one piece, which holds the tower while the others gather


@pytest.fixture
def queues(monkeypatch):
    """The queues of the encoders that start from now on."""
    found, run = [], WorkQueue.run
    monkeypatch.setattr(WorkQueue, "run", lambda self: found.append(self) or run(self))
    return found


async def gathered(queue, tower, *encodes):
    """Queues the calls in order. Returns their tasks once all that may be decoded is."""
    tasks = []
    for encode in encodes:
        tasks.append(asyncio.ensure_future(encode))
        await until(lambda: tower.entered and len(queue._jobs) == len(tasks))
    await decoded(queue)
    return tasks


async def decoded(queue):
    await until(lambda: not queue._next_to_decode() and not any(s.job for s in queue._decoders))


@pytest.mark.parametrize(
    ("batch_rows", "expected"),
    [
        (4 * TILE_ROWS + 15, [[0], [3, 1, 1, 1], [1, 1, 2]]),
        (None, [[0], [3], [1], [1], [1], [1], [1], [2]]),  # as the CPU has it
    ],
)
@asynchronous
async def test_pieces_that_wait_run_together_in_order_of_urgency(queues, batch_rows, expected):
    items = [FIRST, item(1), item(2, low_detail=True), item(3, low_detail=True)]
    async with held_encoder(batch_rows) as (address, tower), decoder(address) as ours:
        calls = await gathered(*queues, tower, *map(ours.encode, items, (0, 0, 0, -1)))
        for entered in range(2, len(expected) + 1):
            tower.let(1)
            await until(lambda entered=entered: len(tower.batches) == entered)
            await decoded(*queues)
        tower.let()
        assert await asyncio.gather(*calls) == [rows_of(one) for one in items]
    assert [[items.index(one) for one, _ in batch] for batch in tower.batches] == expected


@asynchronous
async def test_a_slow_file_keeps_neither_the_tower_nor_other_files_waiting():
    def prepare(one, first_piece):
        for piece in unhindered(one, first_piece):
            yield piece
            if one == item(1):
                go_on.wait()

    go_on = threading.Event()
    async with held_encoder(4 * TILE_ROWS) as (address, tower), decoder(address) as ours:
        unhindered, tower.prepare = tower.prepare, prepare
        tower.let()
        slow = asyncio.create_task(ours.encode(item(1), priority=-1))
        try:
            await until(lambda: tower.entered)
            assert await ours.encode(item(2)) == rows_of(item(2))
        finally:
            go_on.set()
        assert await slow == rows_of(item(1))


@pytest.mark.parametrize("fault", ["in the tower", "revoked grant"])
@asynchronous
async def test_a_fault_in_a_batch_fails_its_item_alone(queues, fault):
    def compute(*pieces):
        rows = sound(*pieces)
        if fault == "in the tower" and any(one == item(1) for one, _, _ in pieces):
            raise ZeroDivisionError
        return rows

    good = item(2, low_detail=True)
    async with held_encoder(8 * TILE_ROWS) as (address, tower), decoder(address) as ours:
        sound, tower.compute = tower.compute, compute
        layout = await ours.encoders.describe(item(1))
        grant = ours.grant(layout.rows)
        if fault == "revoked grant":
            ours.region.revoke(grant.blocks)
        doomed = anext(ours.encoders.encode(item(1), layout, grant, Priority(0)))
        calls = await gathered(*queues, tower, ours.encode(FIRST), doomed, ours.encode(good))
        tower.let()
        _, error, rows = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(error, SplitserveError) and rows == rows_of(good)
    assert {one.data for one, _ in tower.batches[1]} == {item(1).data, good.data}


def test_each_piece_of_a_batch_has_its_spans_in_its_own_callers_trace(queues):
    @asynchronous
    async def work():
        async def encode(one, headers):
            with tracing.serving_span("caller", headers.items()):
                await ours.encode(one)

        async with held_encoder(8 * TILE_ROWS) as (address, tower), decoder(address) as ours:
            encodes = map(encode, (item(1), item(2, low_detail=True)), headers)
            calls = await gathered(*queues, tower, ours.encode(FIRST), *encodes)
            tower.let()
            await asyncio.gather(*calls)
        assert list(map(len, tower.batches)) == [1, 6]

    trace_ids, headers = zip(new_trace(), new_trace(), strict=True)
    with exported() as collector:
        work()
    for spans, pieces in zip(map(collector.trace, trace_ids), (5, 1), strict=True):
        (call,) = named(spans, "splitserve.v1.Encoder/Encode")
        parts = Counter(span.name for span in spans if span.parent == call.id)
        assert parts["tower"] == parts["write blocks"] == pieces


@pytest.mark.parametrize("when", ["queued", "uploading"])
@asynchronous
async def test_a_new_priority_reorders_the_queue_and_computes_nothing_twice(queues, when):
    items = [FIRST, item(1, low_detail=True), item(2, low_detail=True)]
    async with held_encoder() as (address, tower), decoder(address) as ours:
        calls, priority = [], Priority(0)
        for one in items[:2]:
            calls.append(asyncio.create_task(ours.encode(one)))
            await until(lambda one=one: one in tower.decoded and tower.entered)
        layout = await ours.encoders.describe(items[2])
        last = ours.encoders.encode(items[2], layout, ours.grant(layout.rows), priority)
        calls.append(asyncio.ensure_future(anext(last)))
        await (backlog_reaches(address, 3) if when == "queued" else asyncio.sleep(0))
        priority.set(-1)
        await until(lambda: items[2] in tower.decoded)
        await decoded(*queues)
        tower.let()
        await asyncio.gather(*calls)
        await last.aclose()
    assert [items.index(one) for one, _ in tower.entered] == [0, 2, 1]


@asynchronous
async def test_an_encoder_from_before_set_priority_still_encodes(monkeypatch):
    async def unknown(self, request, context):
        asked.set()
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")

    asked, priority = asyncio.Event(), Priority(0)
    monkeypatch.setattr(EncoderServicer, "SetPriority", unknown)
    async with held_encoder() as (address, tower), decoder(address) as ours:
        call = asyncio.create_task(ours.encode(item(1), priority))
        await until(lambda: tower.entered)
        priority.set(-1)
        await asked.wait()
        tower.let()
        assert await call == rows_of(item(1))
    assert len(tower.entered) == 5
