"""Ends open requests by their ids, at an operator's word."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from splitserve.protocol.errors import SplitserveError


class AbortedError(SplitserveError):
    """It stays in the engine. The caller gets the finish reason `abort`."""


class Aborts:
    """Several open requests may have one id: the prompts of a list do."""

    def __init__(self) -> None:
        self._hooks: dict[str, set[Callable[[], object]]] = {}

    def abort(self, request_id: str) -> bool:
        """Returns whether a request with this id was open."""
        hooks = self._hooks.pop(request_id, ())
        for hook in hooks:
            hook()
        return bool(hooks)

    @contextmanager
    def calling(self, request_id: str, hook: Callable[[], object]) -> Iterator[None]:
        """Inside it, an abort calls `hook`, once."""
        hooks = self._hooks.setdefault(request_id, set())
        hooks.add(hook)
        try:
            yield
        finally:
            hooks.remove(hook)
            if not hooks and self._hooks.get(request_id) is hooks:
                del self._hooks[request_id]

    @asynccontextmanager
    async def interrupting(self, request_id: str) -> AsyncIterator[None]:
        """An abort cancels what is awaited inside it, and raises `AbortedError`."""
        try:
            async with asyncio.timeout(None) as scope:
                with self.calling(request_id, lambda: scope.reschedule(0)):
                    yield
        except TimeoutError:
            if not scope.expired():
                raise
        if scope.when() is not None:  # also if the block ended before it could be cancelled
            raise AbortedError
