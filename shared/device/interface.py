"""All that is specific to a device, but for its kernels (`shared.ops`).

Computing is queued on the device in the order of the calls, and may run after they return.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from shared.device.profiler import Profiler


class Copy(NamedTuple):
    """Two contiguous stretches with the same number of bytes."""

    host: memoryview
    tensor: Tensor  # on the device, of any dtype


class Event(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool:
        """Whether all work before it is done."""

    def synchronize(self) -> None:
        """Wait until it is."""


@dataclass(frozen=True, slots=True)
class Memory:
    total_bytes: int  # on the CPU, the machine's or the tightest cgroup's
    free_bytes: int  # what this process could still take


@dataclass(frozen=True, slots=True)
class MemoryUsage:
    """What this process alone holds on the device."""

    held_bytes: int  # before the measured call: its tensors, and all that is outside torch
    peak_bytes: int  # the most at any time during the call


class Device(ABC):
    """One process's handle on one device. `shared.device.open_device` makes it."""

    place: torch.device
    """Where tensors go."""

    kind: str
    """What bits depend on: the device's part of the fingerprint."""

    captures_graphs = False
    """Whether `capture_graph` saves so much that steps are padded for it."""

    def __init__(self, place: torch.device, kind: str) -> None:
        self.place, self.kind = place, kind
        self.profiler = Profiler(place)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all computing and copying."""

    @abstractmethod
    def record(self, timed: bool = False) -> Event:
        """An event after all the computing so far."""

    @abstractmethod
    def times_ns(self, events: Sequence[Event]) -> list[int]:
        """When each of these timed events was done, since the epoch. The last has just been."""

    @abstractmethod
    def upload(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        """Copy in line with the computing, without waiting. `array` may be changed at once."""

    @abstractmethod
    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Likewise. The array is valid once an event that is recorded after this call is done."""

    def capture_graph(self, run: Callable[[], object]) -> Callable[[], object]:
        """Return what launches all of `run`'s work at once. It may call `run` first, to warm up.

        `run` must use only buffers that stay in place, and never wait for the device.
        """
        return run

    @abstractmethod
    def close(self) -> None:
        """Wait for the copies, then unpin all that is pinned. May be repeated."""

    @abstractmethod
    def pin(self, mapping: memoryview) -> Callable[[], None]:
        """Let copies reach `mapping` directly; if the platform refuses, log it and stage them.

        Returns the function that waits for the copies and unpins. Call it before unmapping. No
        reference to `mapping` is kept.
        """

    @abstractmethod
    def copy_in(self, copies: Sequence[Copy]) -> Event:
        """Start one batch of copies to the device, after earlier computing and before later.

        Pinned bytes must stay as they are until the event is done. Others are free at once.
        """

    @abstractmethod
    def copy_out(self, copies: Sequence[Copy]) -> None:
        """Copy one batch to the host, after earlier computing, and return once it has landed."""

    @abstractmethod
    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A host tensor that the device copies to and from at full speed."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def loading(self) -> AbstractContextManager[None]:
        """Hold the device's lock shared. Allocate weights and caches inside, at start and wake."""

    @abstractmethod
    def measure(self, run: Callable[[], object]) -> MemoryUsage:
        """Call `run` under the device's exclusive lock, so never from inside `loading`.

        `run` must not wait for another process on this device, which may be waiting for the lock.
        """

    @abstractmethod
    def offload(self, tensors: Iterable[Tensor]) -> Callable[[], None]:
        """Move the tensors' memory to the host, and return the function that brings it back.

        The tensors and their views stay the same objects, and must not be used in between. If
        bringing them back fails for lack of memory, it may be tried again.
        """

    @abstractmethod
    def release(self) -> None:
        """Give the memory of all tensors that have been dropped back to the system."""
