import asyncio
import itertools
import random
import socket
import threading
import tracemalloc
from pathlib import Path

import grpc
import msgspec
import pytest

from decoder_service.encoder_client import Priority
from encoder_service import main, regions, work_queue
from encoder_service.api import uploads
from shared.model.layout import Layout
from shared.region import AttachError, Grant
from splitserve.protocol.errors import (
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    StartupError,
)
from splitserve.settings import MIB, EncoderSettings
from splitserve.v1 import encoder_pb2 as pb
from splitserve.v1.encoder_pb2_grpc import EncoderStub
from tests.support.encoders import (
    asynchronous,
    backlog_reaches,
    decoder,
    encoder,
    held_encoder,
    item,
    rows_of,
    tiny_encoder,
    until,
)
from tests.support.pictures import picture


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@asynchronous
async def test_rows_land_in_the_granted_blocks_piece_by_piece(dtype):
    async with encoder(tiny_encoder(dtype)) as address, decoder(address, dtype=dtype) as ours:
        progress = []
        rows = await ours.encode(item(1), on_progress=progress.append)
        assert rows == rows_of(item(1), dtype) != rows_of(item(2), dtype)
        assert progress == [16, 32, 48, 64, 80]
        (status,) = ours.encoders.status()
        assert (status.region_bytes, status.stream_bytes, status.active_calls) == (len(rows), 0, 0)


@asynchronous
async def test_one_encoder_serves_several_decoders():
    expected = [rows_of(item(seed)) for seed in range(6)]
    async with encoder() as address, decoder(address) as first, decoder(address) as second:
        calls = [(first, second)[seed % 2].encode(item(seed)) for seed in range(6)]
        assert await asyncio.gather(*calls) == expected


@asynchronous
async def test_rows_come_in_the_stream_when_the_encoder_cannot_attach(monkeypatch, caplog):
    class Elsewhere:
        def attach(name):
            raise AttachError("it is on another host")

    monkeypatch.setattr(regions, "Mapping", Elsewhere)
    async with encoder() as address, decoder(address) as ours:
        for seed in (1, 2):
            rows = await ours.encode(item(seed))
            assert rows == rows_of(item(seed))
        (status,) = ours.encoders.status()
    assert (status.region_bytes, status.stream_bytes) == (0, 2 * len(rows))
    assert caplog.text.count("over gRPC") == 2  # once on each side


@asynchronous
async def test_priority_overtakes_between_pieces_and_arrival_breaks_ties():
    async with held_encoder() as (address, tower), decoder(address) as ours:
        items = [item(0), item(1), item(2), item(3, low_detail=True)]
        calls = []
        for one, priority, backlog in zip(items, (0, 0, 0, -1), (5, 10, 15, 16), strict=True):
            calls.append(asyncio.create_task(ours.encode(one, priority)))
            await backlog_reaches(address, backlog)
            await until(lambda: tower.entered)
        await until(lambda: items[3] in tower.decoded)
        await asyncio.sleep(0.2)  # for that decoding to end
        assert items[2] not in tower.decoded, "only the next two items are held decoded"
        tower.let()
        assert await asyncio.gather(*calls) == [rows_of(one) for one in items]
        assert [items.index(one) for one, _ in tower.entered] == [
            0,
            3,
            *[0] * 4,
            *[1] * 5,
            *[2] * 5,
        ]


@asynchronous
async def test_describe_does_not_wait_for_the_tower():
    async with held_encoder() as (address, tower), decoder(address) as ours:
        stuck = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: tower.entered)
        assert (await ours.encoders.describe(item(picture(2, (200, 60))))).pieces == (16, 16, 16)
        assert not stuck.done()
        stuck.cancel()


@asynchronous
async def test_a_cancel_stops_at_the_next_piece_and_holds_no_lock():
    async with held_encoder() as (address, tower), decoder(address) as ours:
        layout = await ours.encoders.describe(item(1))
        grant = ours.grant(layout.rows)
        call = asyncio.ensure_future(
            anext(ours.encoders.encode(item(1), layout, grant, Priority(0)))
        )
        await until(lambda: tower.entered)
        call.cancel()
        assert ours.region.revoke(grant.blocks) == []
        await backlog_reaches(address, 0)
        tower.let()
        assert await ours.encode(item(2)) == rows_of(item(2))
        assert tower.entered == [(item(1), 0), *((item(2), index) for index in range(5))]
        assert not any(ours.read(grant, layout.rows))


@asynchronous
async def test_a_hundred_cancels_leave_nothing_behind_and_change_no_answer():
    expected = rows_of(item(0))
    async with encoder() as address, decoder(address) as ours:
        layout = await ours.encoders.describe(item(1))
        blocks = ours.grant(layout.rows).blocks
        ours.region.revoke(blocks)
        for number in range(2, 102):
            ours.region.grant(number, blocks)
            call = ours.encoders.encode(
                item(1), layout, Grant(ours.region.name, number, blocks), Priority(0)
            )
            await anext(call)
            await call.aclose()
            await until(lambda: not ours.region.revoke(blocks))
        await backlog_reaches(address, 0)
        assert ours.encoders.status()[0].active_calls == 0
        assert await ours.encode(item(0)) == expected


@pytest.mark.parametrize("fault", ["revoked", "too small", "outside"])
@asynchronous
async def test_a_bad_grant_gets_no_write(fault):
    async with encoder() as address, decoder(address) as ours:
        layout = await ours.encoders.describe(item(1))
        real = ours.grant(layout.rows)
        blocks = {"too small": real.blocks[:-1], "outside": (*real.blocks, 999)}.get(fault)
        if fault == "revoked":
            ours.region.revoke(real.blocks)
        grant = Grant(real.segment, real.number, blocks or real.blocks)
        with pytest.raises(SplitserveError, match=r"revoked|do not fit|outside"):
            await anext(ours.encoders.encode(item(1), layout, grant, Priority(0)))
        assert not any(ours.read(real, layout.rows))


@asynchronous
async def test_bad_files_are_refused_and_harm_no_other_item():
    expected = rows_of(item(1))
    bad = {"not a picture": b"hello", "truncated": picture(2, (300, 300), "JPEG")[:-900]}
    async with encoder() as address, decoder(address) as ours:
        calls = [*(ours.encode(item(data)) for data in bad.values()), ours.encode(item(1))]
        *errors, rows = await asyncio.gather(*calls, return_exceptions=True)
    assert rows == expected
    for cause, error in zip(bad, errors, strict=True):
        assert isinstance(error, InvalidRequestError) and cause in str(error)


@asynchronous
async def test_a_fault_in_the_tower_fails_its_item_alone(monkeypatch):
    async with held_encoder() as (address, tower), decoder(address) as ours:
        tower.let()
        with monkeypatch.context() as patch, pytest.raises(SplitserveError, match="its log"):
            patch.setattr(tower, "compute", lambda piece: 1 / 0)
            await ours.encode(item(1))
        assert await ours.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_a_file_past_the_encoders_message_limit_names_the_flag():
    async with encoder(max_request_size=1024) as address, decoder(address) as ours:
        with pytest.raises(InvalidRequestError, match="--max-request-size"):
            await ours.encoders.describe(item(picture(1, (800, 800), "BMP")))


@asynchronous
async def test_a_full_queue_turns_calls_away_until_there_is_room(monkeypatch):
    monkeypatch.setattr(uploads, "_MOST_CALLS", 1)
    async with held_encoder() as (address, tower), decoder(address) as patient:
        first = asyncio.create_task(patient.encode(item(1)))
        await until(lambda: tower.entered)
        second = asyncio.create_task(patient.encode(item(2)))
        async with decoder(address) as hasty:
            hasty.encoders._timeout_s = 0.1
            with pytest.raises(OverloadedError):
                await hasty.encode(item(3))
        tower.let()
        assert [await first, await second] == [rows_of(item(1)), rows_of(item(2))]


@asynchronous
async def test_the_encoder_lets_go_of_a_region_whose_owner_is_gone(monkeypatch):
    def mapped():
        return ours.region.name in Path("/proc/self/maps").read_text()

    monkeypatch.setattr(regions, "_OWNER_CHECK_S", 0.02)
    async with encoder() as address:
        async with decoder(address) as ours:
            await ours.encode(item(1))
            await asyncio.sleep(0.1)
            assert mapped()
        await until(lambda: not mapped())


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = EncoderSettings(model="/no/such/model", grpc_port=taken.getsockname()[1])
        with pytest.raises(StartupError, match=r"in use.*--grpc-port"):
            main.run(settings, print)


@asynchronous
async def test_every_field_of_a_layout_reaches_the_decoder():
    layout = Layout("<v>", "a<r><r>b", "<r>", 8, (1, 1), True, (0, 0, 0, 2_000_000, 0, 1), (7,))
    assert all(msgspec.structs.astuple(layout))
    async with held_encoder() as (address, tower), decoder(address) as ours:
        tower.describe = lambda item: layout
        assert await ours.encoders.describe(item(1)) == layout


@asynchronous
async def test_decoding_stays_a_few_pieces_ahead_and_an_overtaken_item_goes_on_where_it_was():
    long = item(picture(1, (400, 400)), size={"longest_edge": 256})
    urgent = [item(seed, low_detail=True) for seed in (2, 3)]
    async with held_encoder() as (address, tower), decoder(address) as ours:
        pieces = len((await ours.encoders.describe(long)).pieces)
        calls = [asyncio.create_task(ours.encode(long))]
        await until(lambda: len(tower.prepared) >= 1 + work_queue._PIECES_AHEAD)
        calls += [asyncio.create_task(ours.encode(one, priority=-1)) for one in urgent]
        await until(lambda: all(one in tower.decoded for one in urgent))
        assert (
            sum(one == long for one, _ in tower.prepared) == 1 + work_queue._PIECES_AHEAD < pieces
        )
        assert ours.encoders.status()[0].pending_pieces == pieces + 2
        tower.let()
        assert await asyncio.gather(*calls) == [rows_of(one) for one in (long, *urgent)]
    assert tower.decoded.count(long) == 2
    assert [index for one, index in tower.entered if one == long] == list(range(pieces))


@pytest.mark.parametrize("ending", ["damaged", "short", "cancelled"])
@asynchronous
async def test_a_clip_that_ends_early_is_closed_on_the_thread_that_decodes_it(ending):
    closed_on = []

    def clip(one, first_piece):
        try:
            yield from itertools.islice(
                prepare(one, first_piece), 5 if ending == "cancelled" else 2
            )
            if ending == "damaged":
                raise InvalidRequestError("The clip is damaged.")
        finally:
            closed_on.append(threading.current_thread().name)

    async with held_encoder() as (address, tower), decoder(address) as ours:
        prepare, tower.prepare = tower.prepare, clip
        call = asyncio.create_task(ours.encode(item(1)))
        if ending == "cancelled":
            await until(lambda: tower.entered)
            call.cancel()
        else:
            with pytest.raises(SplitserveError, match="damaged" if ending == "damaged" else "log"):
                await call
        await until(lambda: closed_on)
        await backlog_reaches(address, 0)
    assert closed_on == ["decode_0"]


@asynchronous
async def test_a_large_file_arrives_whole_and_is_held_once():
    large = item(random.Random(0).randbytes(40 * MIB + 1))
    async with held_encoder() as (address, tower), decoder(address) as ours:
        layout = await ours.encoders.describe(item(1))
        tower.describe = lambda one: msgspec.structs.replace(layout, bidirectional=one == large)
        tracemalloc.start()
        try:
            assert (await ours.encoders.describe(large)).bidirectional
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert len(large.data) < peak < 1.5 * len(large.data)


@pytest.mark.parametrize("parts", [[], [b"ab"], [b"abc", b"d"]])
@asynchronous
async def test_parts_that_do_not_add_up_are_refused(parts):
    requests = [pb.DescribeRequest(item=pb.MediaItem(data=part, size_bytes=3)) for part in parts]
    async with encoder() as address, grpc.aio.insecure_channel(address) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match=r"no message|do not add up"):
            await EncoderStub(channel).Describe(iter(requests))
