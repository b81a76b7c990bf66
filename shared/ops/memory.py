"""Memory straight from the system, which gets it back when the last tensor on it goes."""

import math
import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 32 * _HUGE_PAGE


def _map(size: int, advice: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(advice)
    return memory


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take up memory only where they are written, in small pages."""
    count = math.prod(shape)
    if count == 0:
        return torch.zeros(shape, dtype=dtype)
    memory = _map(count * dtype.itemsize, mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def flat_buffer(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On huge pages if it fills one, since a strip of a wide matrix lies on a small page a row."""
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(count, dtype=dtype, device=device)
    return torch.frombuffer(_map(size, mmap.MADV_HUGEPAGE), dtype=dtype, count=count)


class Arena:
    """Lays tensors end to end on huge pages, which most weights are too small to fill alone.

    A decode step reads every weight once, and in small pages would miss the TLB every 4 KiB.
    """

    def __init__(self) -> None:
        self._chunk: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.zeros(shape, dtype=dtype)
        size = count * dtype.itemsize
        chunk = self._chunk() if self._chunk else None
        if chunk is None or self._used + size > len(chunk):
            chunk = _map(max(_CHUNK, size + -size % _HUGE_PAGE), mmap.MADV_HUGEPAGE)
            self._chunk, self._used = weakref.ref(chunk), 0
        offset, self._used = self._used, self._used + size + -size % 64
        return torch.frombuffer(chunk, dtype=dtype, count=count, offset=offset).view(shape)
