import gc
import logging
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from msgspec import structs

from decoder_service.worker.memory.budget import Measurements, divide, page_bytes
from decoder_service.worker.messages import MemoryState
from decoder_service.worker.rank import Rank
from shared.device import Memory
from shared.device.cpu import CpuDevice
from splitserve.protocol.errors import StartupError
from splitserve.protocol.records import MemoryBudget
from tests.support.ranks import starts

MIB, GIB = 2**20, 2**30
PAGE_BYTES = 16 * 4 * 2 * 3 * 16 * 4  # tokens, layers, K and V, KV heads, their size, float32
GPU = Measurements(
    memory=Memory(1000 * MIB, 700 * MIB),
    on_cpu=False,
    ranks=1,
    weights_bytes=200 * MIB,
    step_bytes=50 * MIB,
    outside_bytes=10 * MIB,
)


@pytest.fixture
def pages(tiny):
    def pages(found=GPU, **flags):
        return [divide(s, found).kv_cache_bytes // page_bytes(s) for s in starts(tiny, **flags)]

    return pages


def test_the_cache_gets_the_whole_pages_that_the_share_leaves(tiny):
    [start] = starts(tiny, memory_fraction=0.5)
    assert divide(start, GPU) == MemoryBudget(500 * MIB, 200 * MIB, 50 * MIB, 10 * MIB, 240 * MIB)
    assert divide(start, replace(GPU, step_bytes=50 * MIB + 1)).kv_cache_bytes == (
        240 * MIB - PAGE_BYTES
    )


def test_ranks_on_one_device_divide_the_share(pages):
    half_pages = 140 * MIB // (PAGE_BYTES // 2)
    assert pages(replace(GPU, ranks=2), memory_fraction=0.8, pp=2) == [half_pages] * 2


def test_the_cache_takes_no_more_than_is_free_beside_a_step(pages):
    assert pages(replace(GPU, memory=Memory(GIB, 74 * MIB))) == [24 * MIB // PAGE_BYTES]


def test_a_share_that_is_spent_leaves_zero_and_the_error_shows_the_sum_and_the_flag(pages):
    with pytest.raises(StartupError) as refusal:
        pages(memory_fraction=0.1)
    assert str(refusal.value) == (
        "One request of 256 tokens needs 0.4 MiB of KV cache on stage 0, tensor rank 0, but a "
        "share of 100.0 MiB, less 200.0 MiB of weights, 50.0 MiB for a step and 10.0 MiB outside "
        "torch, leaves 0.0 MiB; raise --memory-fraction, or lower --max-model-len."
    )
    with pytest.raises(StartupError, match=r"only 0\.0 MiB is free; free some memory"):
        pages(replace(GPU, memory=Memory(GIB, MIB)))


def test_only_a_context_that_was_asked_for_must_fit_whole(tiny):
    def tokens(found=GPU, **flags):
        [config] = starts(tiny, memory_fraction=0.5, **flags)
        config = structs.replace(config, max_model_len=2**20)
        return divide(config, found).kv_cache_bytes // PAGE_BYTES * 16

    assert tokens() == 163_840
    with pytest.raises(StartupError, match="One request of 1048576 tokens"):
        tokens(max_model_len=2**20)
    with pytest.raises(StartupError, match="One request of 2048 tokens"):
        tokens(replace(GPU, weights_bytes=438 * MIB))


def test_the_cache_flags_skip_the_sum(pages):
    assert pages(kv_cache_tokens=33, memory_fraction=0.1) == [3]
    assert pages(kv_cache_size=6 * PAGE_BYTES - 1, memory_fraction=0.1) == [5]
    assert pages(kv_cache_size=6 * PAGE_BYTES - 1, pp=3) == [11, 23, 23]
    with pytest.raises(StartupError, match="lower --kv-cache-tokens"):
        pages(kv_cache_tokens=10**9)


def test_with_windows_a_flags_tokens_take_what_they_did_and_a_context_needs_less(tiny):
    def size(windows, **flags):
        [config] = starts(tiny, memory_fraction=0.5, **flags)
        spec = structs.replace(config.spec, windows=windows)
        return divide(structs.replace(config, spec=spec, max_model_len=2**19), GPU).kv_cache_bytes

    sliding, full = (64, 64, 64, None), (None,) * 4
    assert size(sliding, kv_cache_tokens=800) == size(full, kv_cache_tokens=800) == 50 * PAGE_BYTES
    assert size(sliding, max_model_len=2**19) == 240 * MIB
    with pytest.raises(StartupError, match=r"needs 768\.0 MiB"):
        size(full, max_model_len=2**19)


def test_on_the_cpu_only_the_default_share_is_capped(tiny):
    roomy = replace(GPU, memory=Memory(100 * GIB, 100 * GIB), on_cpu=True)
    default, chosen = (
        divide(structs.replace(start, max_model_len=4096), roomy).kv_cache_bytes
        for start in starts(tiny) + starts(tiny, memory_fraction=0.5)
    )
    assert default == 131072 // 16 * PAGE_BYTES
    assert 49 * GIB < chosen < 50 * GIB


def test_a_rank_measures_a_step_even_with_a_flag_and_touches_no_page(tiny, caplog):
    [start] = starts(tiny, kv_cache_size=GIB // 2, max_num_batched_tokens=4096, executor="inproc")
    gc.collect()  # or what earlier tests left might go in the middle of the measurement
    before = psutil.Process().memory_info().rss
    with caplog.at_level(logging.INFO), Rank(start) as rank:
        grown, budget = psutil.Process().memory_info().rss - before, rank.ready().status.memory
    assert grown < 0.2 * GIB and budget.kv_cache_bytes > 0.49 * GIB
    assert budget.step_bytes > 4096 * (3 * 144 + 256) * 4 / 2  # its buffers, give or take reuse
    assert budget.weights_bytes > 4 * (4 * 144 * (240 + 144 + 3 * 256) + 2 * 450 * 144)
    assert f"{budget.weights_bytes / MIB:.1f} MiB of weights" in caplog.text


def test_a_rank_allocates_under_the_shared_lock_and_measures_outside_it(tiny, monkeypatch):
    events = []

    class Watched(CpuDevice):
        @contextmanager
        def loading(self):
            events.append("[")
            yield
            events.append("]")

        def measure(self, run):
            events.append("measure")
            return super().measure(run)

    def watch(name, real):
        return lambda *arguments: events.append(name) or real(*arguments)

    from decoder_service.worker import rank
    from decoder_service.worker.memory import model_memory

    monkeypatch.setattr(rank, "open_device", lambda _: Watched())
    monkeypatch.setattr(model_memory, "load_weights", watch("weights", model_memory.load_weights))
    monkeypatch.setattr(rank, "ModelRunner", watch("buffers", rank.ModelRunner))
    with Rank(starts(tiny, kv_cache_tokens=256)[0]) as running:
        running.set_memory_state(MemoryState("disk", kv_cache=False))
        running.set_memory_state(MemoryState())
    assert " ".join(events) == "[ weights ] measure buffers [ buffers ] [ weights buffers ]"
