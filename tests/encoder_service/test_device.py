"""How the encoder uses its device: copies, its share of the memory, and the profiler."""

import dataclasses
import gzip
import json

import pytest
import torch

from decoder_service.encoder_client import Priority
from encoder_service import profile, regions
from encoder_service.memory_budget import check_memory_budget
from shared.device import Memory, MemoryUsage
from shared.device.cpu import CpuDevice
from shared.region import AttachError
from splitserve.protocol.errors import StartupError
from splitserve.settings import MIB, EncoderSettings
from tests.support.encoders import (
    asynchronous,
    decoder,
    encoder,
    item,
    rows_of,
    tiny_encoder,
    until,
)
from tests.support.late_device import LateDevice


@pytest.mark.parametrize("can_pin", [True, False])
@asynchronous
async def test_a_piece_is_one_batch_of_copies_and_has_landed_when_it_is_acknowledged(can_pin):
    device, expected = LateDevice(can_pin=can_pin, staging_bytes=MIB), rows_of(item(1))
    model = dataclasses.replace(tiny_encoder(), device=device)
    async with encoder(model) as address, decoder(address) as ours:
        layout = await ours.encoders.describe(item(1))
        grant = ours.grant(layout.rows)
        async for landed in ours.encoders.encode(item(1), layout, grant, Priority(0)):
            assert ours.read(grant, landed) == expected[: len(expected) // layout.rows * landed]
        assert device.driver.batches == len(layout.pieces) < len(grant.blocks)
        assert list(device.driver.pinned.values()) == [ours.region.geometry.size] * can_pin
    assert not device.driver.pinned


@asynchronous
async def test_rows_for_the_stream_are_waited_for_as_well(monkeypatch):
    class Elsewhere:
        def attach(name):
            raise AttachError("it is on another host")

    monkeypatch.setattr(regions, "Mapping", Elsewhere)
    model = dataclasses.replace(tiny_encoder(), device=LateDevice())
    async with encoder(model) as address, decoder(address) as ours:
        assert await ours.encode(item(1)) == rows_of(item(1))


class Measured(CpuDevice):
    """1,000 MiB, of which the encoder holds 200, and a piece takes 50 while it is computed."""

    def __init__(self, place):
        super().__init__()
        self.place, self.pieces = torch.device(place), 0

    def memory(self):
        return Memory(1000 * MIB, 800 * MIB)

    def measure(self, run):
        computed = run() is not None
        self.pieces += computed
        return MemoryUsage(200 * MIB, (200 + 50 * computed) * MIB)


@pytest.mark.parametrize(
    ("place", "fraction", "pieces", "error"),
    [
        ("cpu", 0.9, 0, None),
        ("cuda:0", 0.9, 1, None),
        ("cpu", 0.25, 1, None),
        ("cpu", 0.24, 1, r"200 MiB .* \+ 50 MiB .* 240 MiB of 1,000 MiB; .*fraction.* 0.25 "),
        ("cpu", 0.1, 0, r"needs 200 MiB .* 100 MiB of 1,000 MiB; raise --memory-fraction"),
    ],
)
def test_the_share_is_proved_on_the_largest_piece_on_a_gpu_or_where_it_is_tight(
    place, fraction, pieces, error
):
    device, settings = Measured(place), EncoderSettings(memory_fraction=fraction)
    model = dataclasses.replace(tiny_encoder(), device=device, settings=settings)
    if error:
        with pytest.raises(StartupError, match=error):
            check_memory_budget(model)
    else:
        check_memory_budget(model)
    assert device.pieces == pieces


def events_of(trace):
    events = json.loads(gzip.decompress(trace.data))["traceEvents"]
    return [event for event in events if event.get("ph") == "X"]


@asynchronous
async def test_a_profile_has_each_piece_by_name_with_the_towers_work_inside():
    async with encoder() as address, decoder(address) as ours:
        await ours.encode(item(2))
        await ours.encoders.start_profile("torch")
        assert await ours.encode(item(1)) == rows_of(item(1))
        (trace,) = await ours.encoders.stop_profile()
        assert await ours.encoders.stop_profile() == ()
    events = events_of(trace)
    pieces = [event for event in events if " piece " in event["name"]]
    assert trace.name == "encoder-0.json.gz"
    assert sorted(piece["name"] for piece in pieces) == [f"image piece {n}" for n in range(5)]
    assert sum(event["name"] == "copy to region" for event in events) == 5
    for piece in pieces:
        inside = [one for one in events if 0 < one["ts"] - piece["ts"] < piece["dur"]]
        assert any(one["name"] == "aten::embedding" for one in inside)


@asynchronous
async def test_an_encoder_that_cannot_join_a_profile_is_logged_and_left_out(caplog):
    async with encoder() as address, decoder(address) as ours:
        await until(lambda: ours.states() == ["ready"])
        await ours.encoders.start_profile("cuda")
        assert await ours.encoders.stop_profile() == ()
    assert "cannot start a profile. A CUDA profile needs a CUDA device" in caplog.text


@asynchronous
async def test_a_forgotten_profile_ends_by_itself_and_keeps_its_trace(monkeypatch):
    monkeypatch.setattr(profile, "_LONGEST_S", 0.0)
    async with encoder() as address, decoder(address) as ours:
        await until(lambda: ours.states() == ["ready"])
        await ours.encoders.start_profile("torch")
        await until(lambda: not tiny_encoder().device.profiler.running)
        await ours.encode(item(1))
        (trace,) = await ours.encoders.stop_profile()
    assert not any(" piece " in event["name"] for event in events_of(trace))
