import asyncio
import dataclasses
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import aclosing
from functools import partial

import pytest

from decoder_service.encoder_client import BlocksBusyError, Priority, addresses, link, pool
from encoder_service.work_queue import BatchLimits, Job, WorkQueue
from splitserve.protocol.errors import InvalidRequestError, StartupError, UnavailableError
from splitserve.settings import EncoderSettings
from tests.support.encoders import (
    asynchronous,
    decoder,
    die_on_decoding,
    encoder,
    fail_like_a_gpu,
    hang_in,
    held_encoder,
    item,
    rows_of,
    signal_at_upload,
    signal_at_write,
    start_process,
    tiny_encoder,
    until,
)
from tests.support.pictures import picture


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory() as folder:  # shorter than tmp_path, as a socket needs
        yield f"unix:{folder}/encoder"


@pytest.fixture
def start():
    processes = []

    def start(address, fault=None):
        processes.append(start_process(address, fault))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


async def be_patient_for(ours, seconds):
    """Shorten the timeout only now, so that a slow start does not count as a hang."""
    await until(lambda: set(ours.states()) == {"ready"})
    for one in ours.encoders._pool._links.values():
        one.timeout_s = seconds


@asynchronous
async def test_a_decoder_starts_first_and_finds_its_encoder_when_it_comes(address):
    async with decoder(address) as ours:
        waiting = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: ours.states() == ["unreachable"])
        assert ours.encoders.fingerprint is None and address in ours.encoders.not_ready()
        async with encoder(host=address):
            assert await waiting == rows_of(item(1))
            assert await ours.encoders.wait_for_fingerprint() == tiny_encoder().fingerprint
            assert ours.encoders.not_ready() is None
            assert ours.encoders.status()[0].pid == os.getpid()


@asynchronous
async def test_the_wait_for_an_encoder_is_bounded(address):
    async with decoder(address, encoder_timeout=0.3) as ours:
        for call in (ours.encoders.wait_for_fingerprint(), ours.encoders.describe(item(1))):
            with pytest.raises(UnavailableError, match=f"{address} is .*--encoder"):
                await call
    async with decoder() as ours:
        with pytest.raises(UnavailableError, match="none is named"):
            await ours.encoders.describe(item(1))


@pytest.mark.parametrize("name", ["host", "host:", ":1", "host:http", "host:70000"])
def test_a_malformed_name_stops_the_start(name):
    with pytest.raises(StartupError, match="HOST:PORT"):
        addresses.check_name(name)


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({"digest": "other", "tower_digest": "other"}, {}, "other weights"),
        ({"dtype": "bfloat16"}, {}, "--dtype float32"),
        ({"settings": EncoderSettings(quantization="int8")}, {}, "without --quantization"),
        ({}, {"api_key": ("secret",)}, "--api-key"),
    ],
)
@asynchronous
async def test_an_unfit_encoder_is_refused_at_the_handshake(change, flags, reason):
    model = dataclasses.replace(tiny_encoder(), **change)
    async with encoder(model, **flags) as address, decoder(address) as ours:
        await until(lambda: reason in ours.states()[0])
        assert ours.encoders.fingerprint is None and reason in ours.encoders.not_ready()


@asynchronous
async def test_a_decoder_in_int8_refuses_an_encoder_in_floats():
    async with encoder() as address, decoder(address, quantization="int8") as ours:
        await until(lambda: "start it with --quantization int8" in ours.states()[0])
        assert ours.encoders.fingerprint is None


@asynchronous
async def test_a_decoder_presents_its_key():
    async with encoder(api_key=("k",)) as address, decoder(address, api_key=("k",)) as ours:
        assert await ours.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_a_certificate_is_checked_against_the_name_and_not_its_address(tmp_path):
    chain, key = str(tmp_path / "chain.pem"), str(tmp_path / "key.pem")
    with pytest.raises(StartupError, match="--encoder-ca-file"):
        async with decoder("localhost:1", encoder_ca_file=chain):
            pass
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:localhost", "-out", chain, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    async with encoder(ssl_certfile=chain, ssl_keyfile=key) as address:
        async with decoder(
            address.replace("127.0.0.1", "localhost"), encoder_ca_file=chain
        ) as ours:
            assert await ours.encode(item(1)) == rows_of(item(1))
        async with decoder(address, encoder_ca_file=chain) as ours:
            await until(lambda: ours.states() == ["unreachable"])


@asynchronous
async def test_another_fingerprint_is_refused_also_behind_a_known_address(address):
    other = dataclasses.replace(tiny_encoder(), fingerprint="other")
    async with decoder(address) as ours:
        async with encoder(host=address):
            await ours.encoders.wait_for_fingerprint()
        async with encoder(other, host=address):
            waiting = asyncio.create_task(ours.encode(item(1)))
            await until(lambda: "its fingerprint is other" in ours.states()[0])
            assert not waiting.done()
        async with encoder(host=address):
            assert await waiting == rows_of(item(1))


@asynchronous
async def test_a_call_is_refused_by_an_encoder_that_changed_since_the_handshake(monkeypatch):
    monkeypatch.setattr(link, "_HANDSHAKE_INTERVAL_S", 1000)
    model = dataclasses.replace(tiny_encoder())
    async with encoder(model) as address, decoder(address) as ours:
        await ours.encoders.wait_for_fingerprint()
        model.fingerprint = "other"
        waiting = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: "its fingerprint is other" in ours.states()[0])
        assert not waiting.done()
        waiting.cancel()


@asynchronous
async def test_work_goes_to_the_encoder_with_the_least_of_it_from_any_decoder(monkeypatch):
    monkeypatch.setattr(link, "_HANDSHAKE_INTERVAL_S", 0.02)
    async with held_encoder() as one, held_encoder() as two:
        (busy, busy_tower), (idle, idle_tower) = sorted([one, two])  # a tie would go to `busy`
        async with decoder(busy) as theirs, decoder(busy, idle) as ours:
            calls = [asyncio.create_task(theirs.encode(item(0)))]
            await until(lambda: ours.states() == ["ready"] * 2)
            await until(lambda: ours.encoders._pool._links[busy].load[0] == 5)
            for one in (item(1, low_detail=True), item(2), item(3, low_detail=True)):
                calls.append(asyncio.create_task(ours.encode(one)))
                await until(lambda one=one: one in busy_tower.decoded + idle_tower.decoded)
            assert idle_tower.decoded == [item(1, low_detail=True), item(2)]
            for call in calls:
                call.cancel()


@asynchronous
async def test_a_name_is_resolved_again_and_each_address_gets_a_channel(monkeypatch):
    hosts, real = ["127.0.0.1"], socket.getaddrinfo

    def lookup(host, *args, **kwargs):
        if host != "pool.test":
            return real(host, *args, **kwargs)
        if not hosts:
            raise socket.gaierror
        return [entry for one in hosts for entry in real(one, *args, **kwargs)]

    def known():
        return [status.address for status in ours.encoders.status() if status.state == "ready"]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(pool, "_RESOLVE_INTERVAL_S", 0.02)
    async with encoder() as first:
        port = int(first.rpartition(":")[2])
        async with (
            encoder(host="127.0.0.2", grpc_port=port) as second,
            decoder(f"pool.test:{port}") as ours,
        ):
            await until(lambda: known() == [first])
            hosts.append("127.0.0.2")
            await until(lambda: known() == [first, second])
            hosts.clear()
            await asyncio.sleep(0.1)
            assert known() == [first, second], "an outage of the name service loses none"
            hosts.append("127.0.0.2")
            await until(lambda: known() == [second])
            assert await ours.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_a_long_queue_is_no_hang():
    async with held_encoder() as (address, tower), decoder(address) as ours:
        await be_patient_for(ours, 2.0)
        first = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: tower.entered)
        last = asyncio.create_task(ours.encode(item(2, low_detail=True)))
        for _ in range(5):
            await asyncio.sleep(0.5)
            tower.let(1)
        tower.let()
        await first
        assert await last == rows_of(item(2, low_detail=True))
        assert len(tower.decoded) == 2, "nothing was tried twice"


@asynchronous
async def test_a_stuck_tower_is_a_hang_and_another_encoder_takes_the_rest(address):
    async with held_encoder() as (stuck, stuck_tower), decoder(stuck, address) as ours:
        call = asyncio.create_task(ours.encode(item(1)))
        stuck_tower.let(2)
        await until(lambda: len(stuck_tower.entered) == 3)
        async with held_encoder(host=address) as (_, tower):
            tower.let()
            await until(lambda: ours.states() == ["ready"] * 2)
            ours.encoders._pool._links[stuck].timeout_s = 0.2
            assert await call == rows_of(item(1))
            assert [index for _, index in tower.entered] == [2, 3, 4]
            assert "hung" in ours.states()


@asynchronous
async def test_a_piece_is_stalled_only_since_its_last_layer():
    model, work, stalls = tiny_encoder(), WorkQueue(BatchLimits.of(0)), []

    def decode(first_piece):
        yield list(model.adapter.prepare(item(1), first_piece))

    def compute(batch):
        time.sleep(0.01)
        between = time.monotonic()
        model.rows(*batch)
        stalls.append((work.stalled_s, time.monotonic() - between))
        return [b""]

    job = Job("", decode, compute, on_taken=lambda: None, priority=0, next_piece=0, pieces=(16,))
    working = asyncio.create_task(work.run())
    with work.queued(job):
        assert await job.results.get() == b""
    working.cancel()
    [(stalled, in_tower)] = stalls
    assert 0 < stalled < in_tower


@asynchronous
async def test_an_encoder_killed_in_mid_write_is_replaced_with_the_same_bits(address, start):
    doomed = start(address, partial(signal_at_write, 3, signal.SIGKILL, holding_lock=True))
    async with decoder(address) as ours:
        progress = []
        call = asyncio.create_task(ours.encode(item(1), on_progress=progress.append))
        await asyncio.to_thread(doomed.join)
        successor = start(address)
        assert await call == rows_of(item(1))
        assert progress == [16, 32, 48, 64, 80]
        assert ours.encoders.status()[0].pid == successor.pid
    successor.terminate()
    successor.join()
    assert successor.exitcode == 0


@pytest.mark.parametrize(
    "fault",
    [partial(hang_in, "describe"), partial(hang_in, "prepare"), fail_like_a_gpu],
    ids=["header", "decoding", "device"],
)
@asynchronous
async def test_an_encoder_that_stays_stuck_exits_so_that_it_can_be_replaced(address, start, fault):
    stuck = start(address, fault)
    async with decoder(address) as ours:
        call = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: stuck.exitcode == 1)
        async with encoder(host=address):
            assert await call == rows_of(item(1))


@pytest.mark.parametrize("holding_lock", [False, True])
@asynchronous
async def test_a_paused_encoder_that_goes_on_later_harms_nothing(address, start, holding_lock):
    paused = start(address, partial(signal_at_write, 2, signal.SIGSTOP, holding_lock))
    async with decoder(address, f"{address}2") as ours:
        layout = await ours.encoders.describe(item(1))
        grant = ours.grant(layout.rows)
        progress = ours.encoders.encode(item(1), layout, grant, Priority(0))
        assert await anext(progress) == 16
        ours.encoders._pool._links[address].timeout_s = 0.3
        async with encoder(host=f"{address}2"), aclosing(progress):
            if holding_lock:
                with pytest.raises(BlocksBusyError):
                    await anext(progress)
                assert ours.region.revoke(grant.blocks) == list(grant.blocks[1:3])
                assert await ours.encode(item(1)) == rows_of(item(1))
                os.kill(paused.pid, signal.SIGCONT)
                await until(lambda: not ours.region.revoke(grant.blocks))
                return
            assert [landed async for landed in progress] == [32, 48, 64, 80]
            assert ours.read(grant, layout.rows) == rows_of(item(1))
            assert ours.region.revoke(grant.blocks) == []
            reused = type(grant)(grant.segment, 99, grant.blocks)
            ours.region.grant(reused.number, reused.blocks)
            assert (
                len([_ async for _ in ours.encoders.encode(item(2), layout, reused, Priority(0))])
                == 5
            )
        ours.encoders._pool._links[address].timeout_s = 60
        os.kill(paused.pid, signal.SIGCONT)
        assert await ours.encode(item(3)) == rows_of(item(3))
        assert ours.read(reused, layout.rows) == rows_of(item(2))


@asynchronous
async def test_an_input_that_keeps_killing_encoders_fails_alone(address, start):
    poison, deaths = item(0), []

    async def supervise():
        while True:
            process = start(address, partial(die_on_decoding, poison.data))
            while process.is_alive():
                await asyncio.sleep(0.01)
            deaths.append(process.exitcode)

    supervisor = asyncio.create_task(supervise())
    async with decoder(address) as ours:
        calls = [ours.encode(poison, priority=-1), *(ours.encode(item(seed)) for seed in (1, 2, 3))]
        error, *rows = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(error, InvalidRequestError) and "3 times" in str(error)
        assert rows == [rows_of(item(seed)) for seed in (1, 2, 3)]
        assert await ours.encode(item(4)) == rows_of(item(4))
        assert deaths == [-signal.SIGKILL] * 3
    supervisor.cancel()


@pytest.mark.ci
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
@asynchronous
async def test_an_encoder_that_is_lost_in_mid_upload_is_replaced(address, start, number):
    large = item(picture(1, (2000, 2000), "BMP"), low_detail=True)
    start(address, partial(signal_at_upload, 2, number))
    async with decoder(address, f"{address}2") as ours:
        layout = await ours.encoders.describe(large)
        grant = ours.grant(layout.rows)
        async with aclosing(ours.encoders.encode(large, layout, grant, Priority(0))) as progress:
            ours.encoders._pool._links[address].timeout_s = 2.0
            call = asyncio.ensure_future(anext(progress))
            await until(lambda: ours.states()[0] in ("unreachable", "hung"))
            async with encoder(host=f"{address}2"):
                assert await call == layout.rows
        assert ours.read(grant, layout.rows) == rows_of(large)
