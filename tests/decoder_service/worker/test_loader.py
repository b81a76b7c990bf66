import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from decoder_service.plan import Chunk, EmbeddingLoad, EmbeddingRows, NewSequence, Plan, SamplerSpec
from decoder_service.worker.loader import EmbeddingLoader
from shared.device.cpu import CpuDevice
from shared.model.checkpoint import Checkpoint
from shared.region import Geometry, Mapping, Region
from tests.support.late_device import LateDevice
from tests.support.ranks import Job, generate, pages_of, prompt, ranks, write

WIDTH = 144


def region_of(dtype=torch.float32):
    return closing(Region.create(Geometry(8, 4, WIDTH * dtype.itemsize)))


def noise(seed, rows, dtype=torch.float32):
    """Any bytes at all, NaNs among them."""
    shape, random = (rows, WIDTH * dtype.itemsize), torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, dtype=torch.uint8, generator=random).view(dtype)


def same(a, b):
    bytes_equal = torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bytes_equal


def loader_of(region, dtype=torch.float32, device=None):
    return closing(EmbeddingLoader(region.name, WIDTH, dtype, device or CpuDevice()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_several_items_in_one_load_keep_their_bytes_shape_and_dtype(dtype):
    partial, exact = noise(1, 9, dtype), noise(2, 8, dtype)
    with region_of(dtype) as region, loader_of(region, dtype) as loader:
        loader.load((write(region, 1, (7, 0, 3), partial), write(region, 2, (2, 1), exact)))
        assert same(loader.rows(1), partial)
        assert same(loader.rows(2), exact)
        assert not same(loader.rows(2), partial[:8])


def test_a_loaded_row_is_not_loaded_again_until_its_item_is_dropped():
    old, new = noise(1, 7), noise(2, 7)
    with region_of() as region, loader_of(region) as loader:
        whole = write(region, 1, (5, 2), old)
        loader.load((EmbeddingLoad(1, (5, 2), 7, ready_rows=3),))
        assert same(loader.rows(1), old[:3])

        write(region, 2, (5, 2), new)
        loader.load((whole,))
        write(region, 3, (5, 2), noise(3, 7))
        loader.load((whole,))
        assert same(loader.rows(1), torch.cat([old[:3], new[3:]]))

        loader.drop((1, 99))
        loader.load((whole,))
        assert same(loader.rows(1), noise(3, 7))


def test_a_steps_items_go_in_one_batch_from_the_pinned_region_and_ahead_of_computing():
    device, first, second, seen = LateDevice(queued_computing=True), noise(1, 9), noise(2, 5), []
    with region_of() as region, loader_of(region, device=device) as loader:
        assert list(device.driver.pinned.values()) == [region.geometry.size]
        loaded = loader.load((write(region, 1, (7, 0, 3), first), write(region, 2, (2, 1), second)))
        assert loaded == ((1, 9, first.nbytes), (2, 5, second.nbytes))
        assert device.driver.batches == 1
        assert device.driver.copies.waiting  # nothing has landed
        device.compute(lambda: seen.append(torch.cat([loader.rows(1), loader.rows(2)])))
        device.driver.computing.event().synchronize()
        assert same(seen[0], torch.cat([first, second]))
        loader.load((write(region, 3, (4,), noise(3, 2)),))
    assert not device.driver.pinned and not device.driver.copies.waiting


def test_a_row_that_has_not_landed_is_never_used():
    with region_of() as region, loader_of(region) as loader:
        loader.load((EmbeddingLoad(1, (0, 1), 7, ready_rows=1),))
        with pytest.raises(ValueError, match="has not been loaded"):
            loader.insert(
                (Chunk(0, 0, 4, False, rows=(EmbeddingRows(1, 0, 0, 4),)),), torch.empty(4, WIDTH)
            )


def test_every_first_stage_rank_loads_and_rows_stand_in_for_their_tokens(tiny, monkeypatch):
    """Rows that hold some tokens' embeddings must give the bits that those tokens give."""
    readers, views = [], Mapping.views
    monkeypatch.setattr(Mapping, "views", lambda self, *a: readers.append(self) or views(self, *a))
    tokens, digests = prompt(1, 12), SamplerSpec(digests=True)
    blanked = (*tokens[:2], *[0] * 9, tokens[11])
    rows = Checkpoint(tiny).tensor("model.text_model.embed_tokens.weight")[list(tokens[2:11])]
    with region_of() as region, ranks(tiny, pp=2, tp=2, segment=region.name) as running:
        [text, blank] = generate(running, [Job(tokens, 1, digests), Job(blanked, 1, digests)])
        loads = (write(region, 1, (6, 1, 4), rows),)
        opens = (NewSequence(0, blanked, 12, digests), NewSequence(1, (1, 2, 3), 3, digests))
        early = Chunk(0, 0, 5, False, None, pages_of(0), (EmbeddingRows(1, 0, 2, 3),))
        late = Chunk(0, 5, 7, True, rows=(EmbeddingRows(1, 3, 5, 6),))
        running.submit(Plan(0, opens=opens, loads=loads, chunks=(early,)))
        running.submit(Plan(1, loads=loads, chunks=(Chunk(1, 0, 3, False, None, (99,)), late)))
        running.result()
        [sample] = running.result().samples
    assert sample.digests == text.samples[0][2] != blank.samples[0][2]
    assert len(readers) == len(set(readers)) == 2


def test_ranks_at_every_tensor_and_context_index_load_and_none_writes(tiny, monkeypatch):
    readers, views = [], Mapping.views

    def read(mapping, *place):
        found = list(views(mapping, *place))
        readers.append((threading.current_thread().name, all(view.readonly for view, _ in found)))
        return found

    monkeypatch.setattr(Mapping, "views", read)
    tokens, digests, grid = prompt(1, 32), SamplerSpec(digests=True), {"pp": 2, "tp": 2, "pcp": 2}
    blanked = (*tokens[:2], *[0] * 29, tokens[31])
    rows = Checkpoint(tiny).tensor("model.text_model.embed_tokens.weight")[list(tokens[2:31])]
    with region_of() as region, ranks(tiny, **grid, segment=region.name) as running:
        item = write(region, 1, tuple(range(8)), rows)
        before = (segment := Path("/dev/shm", region.name.lstrip("/"))).read_bytes()
        jobs = Job(tokens, 1, digests), Job(blanked, 1, digests, item=item, item_at=2)
        text, media, blank = generate(running, [*jobs, Job(blanked, 1, digests)])
        assert segment.read_bytes() == before
    assert media == text != blank
    assert sorted(readers) == [
        (f"stage 0, tensor rank {tensor}, context rank {context}", True)
        for tensor in (0, 1)
        for context in (0, 1)
    ]


@pytest.mark.parametrize(("place", "read_only"), [("cpu", True), ("cuda:0", False)])
def test_a_gpu_is_given_a_mapping_that_any_driver_can_pin(place, read_only):
    device, seen = CpuDevice(), []
    device.place = torch.device(place)
    device.pin = lambda pages: seen.append(pages.readonly)
    with region_of() as region, loader_of(region, device=device):
        assert seen == [read_only]
