"""The region's round trip, and the memory figures."""

from contextlib import closing

import pytest
import torch

from decoder_service.plan import EmbeddingLoad
from decoder_service.worker.loader import EmbeddingLoader
from shared.device import Copy, open_device, resolve
from shared.region import Geometry, Grant, Mapping, Region

pytestmark = pytest.mark.gpu

MIB = 2**20
WIDTH, BLOCK_ROWS, BLOCKS = 4096, 256, (9, 0, 3, 4, 11, 2, 7, 1, 5, 10)  # more than staging holds


@pytest.fixture
def device(device_name):
    with closing(open_device(resolve(device_name))) as device:
        yield device


@pytest.mark.parametrize("pinned", [True, False])
def test_rows_reach_the_region_and_come_back_bit_for_bit(device, pinned, monkeypatch):
    if not pinned:
        monkeypatch.setattr(device, "pin", lambda _: lambda: None)
    count = len(BLOCKS) * BLOCK_ROWS - 5
    with (
        closing(Region.create(Geometry(12, BLOCK_ROWS, WIDTH * 4))) as region,
        closing(Mapping.attach(region.name)) as writer,
        closing(EmbeddingLoader(region.name, WIDTH, torch.float32, device)) as loader,
    ):
        writer.pin(device.pin)
        for item in 1, 2:  # the second finds the first one's bytes in every buffer
            rows = torch.randn(count, WIDTH, device=device.place).sin_()  # perhaps still queued
            data = rows.view(-1).view(torch.uint8)
            region.grant(item, BLOCKS)
            with writer.writing(Grant(region.name, item, BLOCKS), 0, len(data)) as views:
                device.copy_out([Copy(view, data[part]) for view, part in views])
            assert not region.revoke(BLOCKS)
            in_region = bytearray(len(data))
            writer.read(BLOCKS, 0, in_region)
            assert in_region == data.cpu().numpy().tobytes()

            for ready in 300, count:
                loader.load((EmbeddingLoad(item, BLOCKS, count, ready),))
                assert torch.equal(loader.rows(item), rows[:ready])
        assert not torch.equal(loader.rows(1), loader.rows(2))


def test_measuring_sees_a_peak_that_has_passed(device):
    usage = device.measure(lambda: torch.ones(64 * MIB, device=device.place).sum())
    assert 240 * MIB < usage.peak_bytes - usage.held_bytes < 300 * MIB


def test_offloaded_tensors_and_their_views_come_back(device):
    weights = torch.randn(16 * MIB, device=device.place)
    view, expected = weights[5:9], weights.cpu().clone()
    held = device.measure(lambda: None).held_bytes
    bring_back = device.offload([weights, view])
    if device.place.type != "cpu":
        assert held - device.measure(lambda: None).held_bytes > 0.9 * expected.nbytes
    bring_back()
    assert torch.equal(weights.cpu(), expected) and torch.equal(view.cpu(), expected[5:9])
