"""An encode's priority, which may change while it runs."""

import asyncio


class Priority:
    """Lower goes first."""

    def __init__(self, value: int) -> None:
        self.value = value
        self._changed = asyncio.Event()

    def set(self, value: int) -> None:
        if value != self.value:
            self.value = value
            self._changed.set()

    async def other_than(self, known: int) -> int:
        while self.value == known:
            self._changed.clear()
            await self._changed.wait()
        return self.value
