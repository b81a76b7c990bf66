"""A device on host memory that does nothing until it is waited for, as a GPU is free to.

It runs the real `Copier`, so a wait that is missing there, or in a caller, shows as wrong bytes.
"""

from collections import deque

import torch

from shared.device.copier import Copier
from shared.device.cpu import CpuDevice


class Stream:
    def __init__(self):
        self.waiting, self.done = deque(), 0

    def add(self, work):
        self.waiting.append(work)

    def event(self):
        return Event(self, self.done + len(self.waiting))


class Event:
    def __init__(self, stream, place):
        self._stream, self._place = stream, place

    def query(self):
        return self._stream.done >= self._place

    def synchronize(self):
        while not self.query():
            self._stream.waiting.popleft()()
            self._stream.done += 1


class LateDriver:
    def __init__(self, can_pin, queued_computing):
        self.copies, self.computing = Stream(), Stream()
        self.pinned, self.staging_buffers, self.batches = {}, [], 0
        self._can_pin, self._queued_computing = can_pin, queued_computing

    def register(self, address, size):
        if not self._can_pin:
            raise OSError("this platform pins nothing")
        self.pinned[address] = size

    def unregister(self, address):
        assert not self.copies.waiting, "unpinned under a copy"
        del self.pinned[address]

    def staging(self, size):
        self.staging_buffers.append(torch.zeros(size, dtype=torch.uint8))
        return self.staging_buffers[-1]

    def enqueue(self, copies):
        self.batches += bool(copies)
        for target, source in copies:
            self.copies.add(lambda target=target, source=source: target.copy_(source))
        return self.copies.event()

    def copies_wait_for_computing(self):
        self.copies.add(self.computing.event().synchronize)

    def computing_waits_for(self, event):
        self.computing.add(event.synchronize)
        if not self._queued_computing:
            self.computing.event().synchronize()


class LateDevice(CpuDevice):
    """With `queued_computing`, computing is what goes through `compute`, and is late as well."""

    def __init__(self, *, can_pin=True, queued_computing=False, staging_bytes=256):
        super().__init__()
        self.driver = LateDriver(can_pin, queued_computing)
        copier = Copier(self.driver, staging_bytes)
        self.pin, self.close = copier.pin, copier.close
        self.copy_in, self.copy_out = copier.copy_in, copier.copy_out

    def compute(self, work):
        self.driver.computing.add(work)

    def synchronize(self):
        self.driver.computing.event().synchronize()
        self.driver.copies.event().synchronize()
