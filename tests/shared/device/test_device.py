import gzip
import json

import pytest
import torch

from shared.device import Memory, open_device, resolve
from shared.device.cpu import host_memory
from shared.ops.memory import untouched
from splitserve.protocol.errors import StartupError

MIB = 2**20


@pytest.fixture
def cpu():
    return open_device(resolve("cpu"))


@pytest.fixture
def gpus(monkeypatch):
    def install(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return install


@pytest.mark.parametrize(
    ("name", "count", "places"),
    [
        ("auto", 0, "cpu cpu cpu"),
        ("cpu", 2, "cpu cpu cpu"),
        ("auto", 1, "cuda:0 cuda:0 cuda:0"),
        ("auto", 4, "cuda:0 cuda:1 cuda:2"),
        ("cuda", 2, "cuda:0 cuda:1 cuda:0"),
        ("cuda:2", 4, "cuda:2 cuda:3 cuda:2"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_while_there_are_enough(gpus, name, count, places):
    gpus(count)
    assert [str(resolve(name, rank)) for rank in range(3)] == places.split()


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("cuda:0", 0, "use the device cpu"), ("cuda:2", 2, "last GPU.*cuda:1"), ("tpu", 2, "auto")],
)
def test_a_device_that_is_not_there_is_refused(gpus, name, count, message):
    gpus(count)
    with pytest.raises(StartupError, match=message):
        resolve(name)


def test_the_tightest_cgroup_bounds_the_memory(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("meminfo", "MemTotal: 99 kB\nMemAvailable: 8 kB\n")
    write("self/cgroup", "4:memory:/old/box\n0::/pod/box\n")
    write("pod/box/memory.max", "max\n")
    write("pod/box/memory.stat", "anon 100\n")
    assert host_memory(tmp_path, tmp_path) == Memory(99 * 1024, 8192)
    write("pod/memory.max", "5000\n")
    write("pod/memory.stat", "anon 1000\nfile 3000\nshmem 500\n")
    assert host_memory(tmp_path, tmp_path) == Memory(5000, 3500)
    write("memory/old/memory.limit_in_bytes", "4000\n")  # version 1
    write("memory/old/memory.stat", "total_rss 4100\ntotal_cache 9\n")
    assert host_memory(tmp_path, tmp_path) == Memory(4000, 0)


def test_measuring_counts_the_pages_that_a_call_touches(cpu):
    def step_bytes(touched):
        kept = []
        usage = cpu.measure(
            lambda: kept.append(untouched((256 * MIB,), torch.uint8)[:touched].fill_(1))
        )
        return usage.peak_bytes - usage.held_bytes

    assert 56 * MIB < step_bytes(64 * MIB) < 96 * MIB
    assert step_bytes(0) < 32 * MIB


def test_a_profile_holds_the_steps_that_were_named_while_it_ran(cpu):
    profiler = cpu.profiler
    with profiler.step("too early"):
        assert profiler.stop() is None
    profiler.start("torch")
    with pytest.raises(ValueError, match="already"):
        profiler.start("torch")
    with profiler.step("step 7"):
        torch.ones(2).neg()
    names = {event["name"] for event in json.loads(gzip.decompress(profiler.stop()))["traceEvents"]}
    assert {"step 7", "aten::neg"} <= names and "too early" not in names
    with pytest.raises(ValueError, match="--kind torch"):
        profiler.start("cuda")
    assert profiler.running is None
