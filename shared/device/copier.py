"""Copies between the host and a device that works behind the host's back.

    computing   ──work──●───────────────────wait──work──>
                        ╰─╮               ╭─╯
    copy stream ─────────wait──copy──copy─●─────────────>   ● an event

A batch waits for earlier computing, which may still use its tensors' memory. Host bytes outside
a pinned mapping pass through a staging buffer, which is used again only after that batch's event.
"""

import ctypes
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shared.device.interface import Copy, Event

log = logging.getLogger(__name__)

_STAGING_BUFFERS = 4
_STAGING_BYTES = 8 << 20


class Driver(Protocol):
    """The calls that copying needs from a device. All tensors are flat bytes."""

    def register(self, address: int, size: int) -> None:
        """Pin host memory, or raise OSError."""

    def unregister(self, address: int) -> None: ...

    def staging(self, size: int) -> Tensor:
        """New pinned host memory."""

    def enqueue(self, copies: Sequence[tuple[Tensor, Tensor]]) -> Event:
        """Queue each (target, source) on the copy stream, and an event after them."""

    def copies_wait_for_computing(self) -> None: ...

    def computing_waits_for(self, event: Event) -> None: ...


@dataclass(slots=True)
class _Staging:
    memory: Tensor
    last_use: Event | None = None


Pair = tuple[Tensor, Tensor]  # host bytes, device bytes


class Copier:
    """Implements `Device.pin`, `copy_in`, `copy_out` and `close`, for any number of threads."""

    def __init__(self, driver: Driver, staging_bytes: int = _STAGING_BYTES) -> None:
        self._driver = driver
        self._pool = deque(_Staging(driver.staging(staging_bytes)) for _ in range(_STAGING_BUFFERS))
        self._pins: list[range] = []  # of addresses
        self._mutex = threading.Lock()

    def pin(self, mapping: memoryview) -> Callable[[], None]:
        start = _address(mapping)
        pin = range(start, start + mapping.nbytes)
        with self._mutex:
            try:
                self._driver.register(start, len(pin))
            except OSError as error:
                log.warning("The region cannot be pinned, so its copies are staged: %s", error)
            else:
                self._pins.append(pin)
        return lambda: self._unpin([pin])

    def close(self) -> None:
        self._unpin(list(self._pins))

    def copy_in(self, copies: Sequence[Copy]) -> Event:
        with self._mutex:
            direct, staged = self._sort(copies)
            self._driver.copies_wait_for_computing()
            event = self._driver.enqueue([(tensor, host) for host, tensor in direct])
            for staging, parts in self._through_staging(staged):
                for host, between, _ in parts:
                    between.copy_(host)
                event = self._driver.enqueue([(tensor, between) for _, between, tensor in parts])
                staging.last_use = event
            self._driver.computing_waits_for(event)
            return event

    def copy_out(self, copies: Sequence[Copy]) -> None:
        if any(host.readonly for host, _ in copies):
            raise TypeError("Cannot copy to read-only memory.")
        with self._mutex:
            direct, staged = self._sort(copies)
            self._driver.copies_wait_for_computing()
            event = self._driver.enqueue(direct)
            for _, parts in self._through_staging(staged):
                event = self._driver.enqueue([(between, tensor) for _, between, tensor in parts])
                event.synchronize()
                for host, between, _ in parts:
                    host.copy_(between)
            event.synchronize()

    def _sort(self, copies: Sequence[Copy]) -> tuple[list[Pair], list[Pair]]:
        """Those that lie in a pinned mapping, and the others."""
        direct: list[Pair] = []
        staged: list[Pair] = []
        for host, tensor in copies:
            if (size := host.nbytes) != tensor.nbytes:
                raise ValueError(f"Cannot copy between {size} bytes and {tensor.nbytes}.")
            if size:
                start = _address(host)
                # By address, because torch warns of read-only buffers, and a tensor that outlived
                # this call would keep the mapping from closing.
                memory = (ctypes.c_char * size).from_address(start)
                pair = (
                    torch.frombuffer(memory, dtype=torch.uint8),
                    tensor.view(-1).view(torch.uint8),
                )
                pinned = any(start in pin and start + size <= pin.stop for pin in self._pins)
                (direct if pinned else staged).append(pair)
        return direct, staged

    def _through_staging(
        self, pairs: list[Pair]
    ) -> Iterator[tuple[_Staging, list[tuple[Tensor, Tensor, Tensor]]]]:
        """Pack the pairs into free buffers: each with its (host, staging, device) parts."""
        left = deque(pairs)
        while left:
            self._pool.rotate(-1)
            staging = self._pool[-1]  # the one that has rested longest
            if staging.last_use is not None:
                staging.last_use.synchronize()
            room, parts = staging.memory, []
            while left and len(room):
                host, tensor = left.popleft()
                size = min(len(host), len(room))
                if size < len(host):
                    left.appendleft((host[size:], tensor[size:]))
                parts.append((host[:size], room[:size], tensor[:size]))
                room = room[size:]
            yield staging, parts

    def _unpin(self, pins: list[range]) -> None:
        with self._mutex:
            self._driver.enqueue([]).synchronize()
            # By identity: a later mapping may have the addresses of one that has gone.
            for pin in [pin for pin in self._pins if any(pin is given for given in pins)]:
                self._pins.remove(pin)
                self._driver.unregister(pin.start)


def _address(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
