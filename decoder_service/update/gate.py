"""Keeps the requests of one set of weights apart from those of the next."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.protocol.errors import UnavailableError


def cut_off() -> UnavailableError:
    return UnavailableError("The weights were replaced before this answer was done; ask again.")


class Cohort:
    """The open requests that came in under one set of weights."""

    def __init__(self) -> None:
        self.size = 0
        self._left = asyncio.Event()

    def leave(self) -> None:
        self.size -= 1
        self._left.set()

    async def until_empty(self) -> None:
        while self.size:
            self._left.clear()
            await self._left.wait()


class UpdateGate:
    """The server's limits on open requests bound how many wait here."""

    def __init__(self, longest_wait_s: float) -> None:
        self.cohort = Cohort()
        self.waiting = 0
        self._longest_wait_s = longest_wait_s
        self._open = asyncio.Event()
        self._open.set()

    async def until_open(self) -> None:
        if self._open.is_set():
            return
        self.waiting += 1
        try:
            async with asyncio.timeout(self._longest_wait_s):
                while not self._open.is_set():
                    await self._open.wait()
        except TimeoutError:
            raise UnavailableError(
                f"The server has been updating its weights for {self._longest_wait_s:g} s; try "
                "again later."
            ) from None
        finally:
            self.waiting -= 1

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    @contextmanager
    def joined(self) -> Iterator[Cohort]:
        cohort = self.cohort
        cohort.size += 1
        try:
            yield cohort
        finally:
            cohort.leave()
