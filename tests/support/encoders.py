"""Real encoders on the tiny model, in this process or in their own, and a decoder's side."""

import asyncio
import dataclasses
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from contextlib import asynccontextmanager, contextmanager

import grpc

from decoder_service.encoder_client import EncoderClient, Priority, WantedTower
from encoder_service import main
from encoder_service.api.servicer import EncoderServicer
from encoder_service.api.uploads import Uploads
from encoder_service.families.idefics3 import Idefics3
from encoder_service.model import EncoderModel
from shared.device.cpu import CpuDevice
from shared.model.checkpoint import Checkpoint
from shared.model.layout import MediaItem
from shared.region import Geometry, Grant, Mapping, Region
from splitserve.settings import DecoderSettings, EncoderSettings
from splitserve.v1 import encoder_pb2 as pb
from splitserve.v1.encoder_pb2_grpc import EncoderStub
from tests.support.pictures import picture
from tests.support.tiny_model import tiny_checkpoint

BLOCK_ROWS = 12  # so that pieces of 16 rows straddle blocks


def item(source, low_detail=False, **options):
    """A picture, from its seed or its bytes."""
    data = source if isinstance(source, bytes) else picture(source)
    return MediaItem("image", data, low_detail, options)


@functools.cache
def tiny_encoder(dtype="float32"):
    return EncoderModel.load(
        Checkpoint(tiny_checkpoint()), EncoderSettings(dtype=dtype, device="cpu")
    )


def rows_of(item, dtype="float32"):
    """The item's rows, computed with no service in between."""
    model = tiny_encoder(dtype)
    return b"".join(model.fetch(model.rows(piece)) for piece in model.adapter.prepare(item))


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 240))

    return run


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.005)


async def backlog_reaches(address, pieces):
    async with grpc.aio.insecure_channel(address) as channel, asyncio.timeout(30):
        ask = EncoderStub(channel).GetEncoderInfo
        while (await ask(pb.GetEncoderInfoRequest())).backlog_pieces != pieces:
            await asyncio.sleep(0.005)


class Turnstile:
    """An adapter whose tower takes one batch for each `let`, and that records what it is given."""

    def __init__(self, adapter):
        self._adapter = adapter
        self._passes = threading.Semaphore(0)
        self.describe, self.weights = adapter.describe, adapter.weights
        self.release_buffers, self.check_options = adapter.release_buffers, adapter.check_options
        self.decoded = []  # items
        self.prepared = []  # (item, piece index)
        self.entered = []  # (item, piece index)
        self.batches = []  # the same, by batch

    def let(self, batches=10_000):
        self._passes.release(batches)

    def prepare(self, item, first_piece):
        self.decoded.append(item)
        for index, tile in enumerate(self._adapter.prepare(item, first_piece), first_piece):
            self.prepared.append((item, index))
            yield item, index, tile

    def compute(self, *pieces):
        self.batches.append([piece[:2] for piece in pieces])
        self.entered += self.batches[-1]
        self._passes.acquire()
        return self._adapter.compute(*(piece[2] for piece in pieces))


@asynccontextmanager
async def encoder(model=None, **flags):
    """An encoder on this event loop. Yields its address."""
    settings = EncoderSettings(**{"grpc_port": 0, "drain_timeout": 0, **flags})
    async with main.serving(model or tiny_encoder(), settings) as (address, _):
        yield address


@asynccontextmanager
async def held_encoder(batch_rows=None, **flags):
    """An encoder behind a Turnstile, with a tower of its own. Yields address and turnstile."""
    model = tiny_encoder.__wrapped__()
    model.batch_rows = batch_rows or model.batch_rows
    turnstile = Turnstile(model.adapter)
    async with encoder(dataclasses.replace(model, loaded=turnstile), **flags) as address:
        try:
            yield address, turnstile
        finally:
            turnstile.let()


class Decoder:
    """A region and an encoder client."""

    def __init__(self, encoders, region):
        self.encoders, self.region = encoders, region
        self._numbers = itertools.count(1)
        self._unused = reversed(range(region.geometry.blocks))

    def grant(self, rows):
        blocks = tuple(itertools.islice(self._unused, -(-rows // BLOCK_ROWS)))
        grant = Grant(self.region.name, next(self._numbers), blocks)
        self.region.grant(grant.number, blocks)
        return grant

    def read(self, grant, rows):
        mapping = Mapping.attach(self.region.name, read_only=True)
        out = bytearray(rows * mapping.geometry.row_bytes)
        mapping.read(grant.blocks, 0, out)
        mapping.close()
        return bytes(out)

    def states(self):
        return [status.state for status in self.encoders.status()]

    async def encode(self, item, priority=0, on_progress=lambda landed: None):
        layout = await self.encoders.describe(item)
        grant = self.grant(layout.rows)
        priority = priority if isinstance(priority, Priority) else Priority(priority)
        async for landed in self.encoders.encode(item, layout, grant, priority):
            on_progress(landed)
        return self.read(grant, layout.rows)


@asynccontextmanager
async def decoder(*addresses, dtype="float32", **flags):
    model = tiny_encoder(dtype)
    row_bytes = model.row_bytes(model.adapter.describe(item(0)).row_width)
    region = Region.create(Geometry(256, BLOCK_ROWS, row_bytes))
    tower = WantedTower(
        checkpoint_digest=model.digest, weights_digest=model.weights_digest, files=model.tower.files
    )
    encoders = EncoderClient(DecoderSettings(encoder=addresses, **flags), tower, dtype, region)
    try:
        await encoders.start()
        yield Decoder(encoders, region)
    finally:
        await encoders.stop()
        region.close()


def start_process(address, fault=None):
    """An encoder in a process of its own, which first calls `fault()`. The caller ends it."""
    context = multiprocessing.get_context("forkserver")  # torch is then imported only once
    context.set_forkserver_preload([__name__])
    process = context.Process(target=_run, args=(address, fault), daemon=True)
    process.start()
    return process


def _run(address, fault):
    if fault:
        fault()
    main.run(EncoderSettings(model=str(tiny_checkpoint()), host=address), lambda *addresses: None)


def die_on_decoding(data):
    prepare = Idefics3.prepare

    def fatal(self, item, first_piece):
        if item.data == data:
            os.kill(os.getpid(), signal.SIGKILL)
        return prepare(self, item, first_piece)

    Idefics3.prepare = fatal


def hang_in(method):
    main._LONGEST_STALL_S = 0.3
    setattr(Idefics3, method, lambda *arguments: threading.Event().wait())


def fail_like_a_gpu():
    """From the first piece on, every call to the device raises."""

    def fail(*_):
        CpuDevice.synchronize = fail
        raise RuntimeError("an illegal memory access was encountered")

    Idefics3.compute = fail


def signal_at_upload(count, number):
    """Have this process signal itself once it has the first part of its `count`th file."""
    refusal, files = Uploads._refusal, itertools.count(1)

    def faulty(self, size):
        if next(files) == count:
            signal.raise_signal(number)
        return refusal(self, size)

    Uploads._refusal = faulty


def signal_at_write(count, number, holding_lock):
    """Have this process signal itself at its `count`th write: before it, or under its lock."""
    locked, writes = Mapping._locked, itertools.count(1)
    acknowledge, acknowledged = EncoderServicer._acknowledge, threading.Semaphore(0)

    async def counted(*arguments):
        await acknowledge(*arguments)
        acknowledged.release()

    def spring(now):
        if now:
            for _ in range(count - 1):  # so that the decoder knows of all earlier writes
                acknowledged.acquire()
            signal.raise_signal(number)

    def faulty(self, blocks, wait_s):
        now = next(writes) == count
        spring(now and not holding_lock)
        with locked(self, blocks, wait_s):
            spring(now and holding_lock)
            yield

    Mapping._locked = contextmanager(faulty)
    EncoderServicer._acknowledge = counted
