"""The CPU as a device: a copy is one memcpy, and all work is done when its call returns."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shared import heap
from shared.device.interface import Copy, Device, Event, Memory, MemoryUsage

# What precedes the group in /proc/self/cgroup, its root, its limit, and what cannot be reclaimed.
_CGROUP_VERSIONS = (
    ("0::/", "", "memory.max", ("anon", "shmem")),
    (":memory:/", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def host_memory(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> Memory:
    """By the machine and by this process's cgroups. File pages count as free."""
    machine = _sizes(proc / "meminfo")
    total, free = machine["MemTotal"], machine["MemAvailable"]
    membership = ""
    with suppress(OSError):
        membership = (proc / "self/cgroup").read_text()
    limits = []
    for marker, root, name, counted in _CGROUP_VERSIONS:
        own = Path(membership.partition(marker)[2].partition("\n")[0])
        limits += [(cgroups / root / group / name, counted) for group in (own, *own.parents)]
    for path, unreclaimable in limits:
        with suppress(OSError, ValueError):  # no limit is "max"
            limit = int(path.read_text())
            total, free = min(total, limit), min(free, limit)
            lines = path.with_name("memory.stat").read_text().splitlines()
            used = sum(int(size) for name, size in map(str.split, lines) if name in unreclaimable)
            free = min(free, limit - used)
    return Memory(total, max(0, free))


def _sizes(path: Path) -> dict[str, int]:
    """The lines "Name: 12 kB" of a file in /proc, in bytes."""
    lines = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[2:] == ["kB"]}


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True, slots=True)
class _Done:
    at_ns: int = 0

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CpuDevice(Device):
    """It takes no lock: the kernel counts each process's memory apart."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), "cpu")

    def synchronize(self) -> None:
        pass

    def record(self, timed: bool = False) -> Event:
        return _Done(time.time_ns())

    def times_ns(self, events: Sequence[Event]) -> list[int]:
        return [cast(_Done, event).at_ns for event in events]

    def upload(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        if out is None:
            return torch.from_numpy(array.copy())
        np.copyto(out.numpy(), array, casting="no")
        return out

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.numpy().copy()

    def close(self) -> None:
        pass

    def pin(self, mapping: memoryview) -> Callable[[], None]:
        return lambda: None

    def copy_in(self, copies: Sequence[Copy]) -> Event:
        for host, tensor in copies:
            if host.nbytes or tensor.nbytes:
                _bytes(tensor)[:] = host.cast("B")
        return _Done()

    def copy_out(self, copies: Sequence[Copy]) -> None:
        for host, tensor in copies:
            if host.nbytes or tensor.nbytes:
                host.cast("B")[:] = _bytes(tensor)

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def memory(self) -> Memory:
        return host_memory()

    def loading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def measure(self, run: Callable[[], object]) -> MemoryUsage:
        """Counts anonymous memory. Mapped files, such as libraries, can be reclaimed."""
        status = Path("/proc/self/status")
        heap.trim()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak of VmRSS
        before = _sizes(status)
        run()
        after = _sizes(status)
        held, kept = (sizes.get("RssAnon", sizes["VmRSS"]) for sizes in (before, after))
        # Where the peak could not be reset, it may be an older one, and says nothing.
        rose = after.get("VmHWM", 0) > before.get("VmHWM", 0)
        passing = after["VmHWM"] - after["VmRSS"] if rose else 0
        return MemoryUsage(held, max(held, kept + passing))

    def offload(self, tensors: Iterable[Tensor]) -> Callable[[], None]:
        return lambda: None

    def release(self) -> None:
        gc.collect()
        heap.trim()
