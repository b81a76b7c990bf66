"""The encoder's queue: by priority and then arrival, piece by piece.

One thread decodes files and another runs the tower, so the tower seldom waits for a file. Decoding
stays only a little ahead, so memory does not grow with a clip's length. All decisions are taken
on the event loop, between two pieces.
"""

import asyncio
import bisect
import contextvars
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from encoder_service import progress
from shared import cores

T = TypeVar("T")

Feed = Generator[list[Any], None, None]  # the inputs of an item's pieces, one or more at a time

_DECODED_ITEMS = 2  # the one in the tower and the next; the others wait as files
_PIECES_AHEAD = 4
_HEADER_THREADS = 4


@dataclass(eq=False)
class Job:
    decode: Callable[[int], Feed]  # from that piece on
    compute: Callable[[int, Any], bytes]  # a piece's index and input -> what its caller gets
    on_taken: Callable[[], None]  # called as the tower takes each piece
    priority: int
    next_piece: int  # for the tower to take
    pieces: int
    # Each piece's result in order, or the error that ended the job. The item's size bounds it.
    results: asyncio.Queue[bytes | Exception] = field(default_factory=asyncio.Queue)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # the caller's
    feed: Feed | None = None
    inputs: deque[Any] | None = None  # from `next_piece` on; None until the feed gives any

    @property
    def hungry(self) -> bool:
        return len(self.inputs or ()) < min(_PIECES_AHEAD, self.pieces - self.next_piece)


class WorkQueue:
    def __init__(self) -> None:
        self._jobs: list[Job] = []  # the most urgent first
        self._in_tower: Job | None = None
        self._decoder, self._tower = _Stage("decode"), _Stage("tower")
        self._headers = ThreadPoolExecutor(_HEADER_THREADS, "headers")
        self._reading: set[Future[Any]] = set()
        self._reading_since: dict[int, float] = {}  # by thread

    @property
    def backlog_pieces(self) -> int:
        return sum(job.pieces - job.next_piece + (job is self._in_tower) for job in self._jobs)

    @property
    def stalled_s(self) -> float:
        """The longest that a busy thread has gone without progress."""
        reading = (time.monotonic() - began for began in self._reading_since.copy().values())
        return max(self._decoder.busy_s, self._tower.busy_s, *reading)

    @contextmanager
    def queued(self, job: Job) -> Iterator[None]:
        """Work on `job` for as long as the caller stays. A piece under way is finished unseen."""
        bisect.insort_right(self._jobs, job, key=lambda queued: queued.priority)
        for overtaken in self._jobs[_DECODED_ITEMS : _DECODED_ITEMS + 1]:
            self._drop_inputs(overtaken)
        self._decoder.wake.set()
        try:
            yield
        finally:
            self._remove(job)

    async def read_header(self, read: Callable[[], T]) -> T:
        """Call `read` without waiting for any job."""

        def timed() -> T:
            self._reading_since[threading.get_ident()] = time.monotonic()
            try:
                return read()
            finally:
                del self._reading_since[threading.get_ident()]

        future = self._headers.submit(contextvars.copy_context().run, timed)
        self._reading.add(future)
        future.add_done_callback(self._reading.discard)
        return await asyncio.wrap_future(future)

    async def between_pieces(self, act: Callable[[], T]) -> T:
        """Call `act` on the tower's thread."""
        return await asyncio.wrap_future(self._tower.thread.submit(act))

    async def clear(self, error: Exception) -> None:
        """End every job with `error`, and wait until no thread has one of their files."""
        for job in list(self._jobs):
            self._fail(job, error)
        last = (stage.thread.submit(lambda: None) for stage in (self._decoder, self._tower))
        under_way = map(asyncio.wrap_future, (*self._reading.copy(), *last))
        await asyncio.gather(*under_way, return_exceptions=True)

    async def run(self) -> None:
        """Work until cancelled."""
        with self._decoder.thread, self._tower.thread, self._headers:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._decoder.repeat(self._next_to_decode, self._decode))
                group.create_task(self._tower.repeat(self._next_to_compute, self._compute))

    def _next_to_decode(self) -> Job | None:
        return next((job for job in self._jobs[:_DECODED_ITEMS] if job.hungry), None)

    def _next_to_compute(self) -> Job | None:
        """A job is passed only until it has begun to arrive: from then on, it is worth the wait."""
        begun = next((job for job in self._jobs[:_DECODED_ITEMS] if job.inputs is not None), None)
        return begun if begun and begun.inputs else None

    async def _decode(self, job: Job) -> None:
        feed = job.feed = job.feed or job.decode(job.next_piece)
        try:
            inputs = await self._decoder.call(job, next, feed)
        except Exception as error:
            self._fail(job, error)
            return
        if job.feed is feed:
            job.inputs = job.inputs or deque()
            job.inputs.extend(inputs)
            self._tower.wake.set()

    async def _compute(self, job: Job) -> None:
        assert job.inputs
        index, self._in_tower = job.next_piece, job
        job.next_piece += 1
        job.on_taken()
        self._decoder.wake.set()
        try:
            result = await self._tower.call(job, job.compute, index, job.inputs.popleft())
        except Exception as error:
            self._fail(job, error)
            return
        finally:
            self._in_tower = None
        job.results.put_nowait(result)
        if job.next_piece == job.pieces:
            self._remove(job)

    def _fail(self, job: Job, error: Exception) -> None:
        job.results.put_nowait(error)
        self._remove(job)

    def _remove(self, job: Job) -> None:
        self._drop_inputs(job)
        if job in self._jobs:
            self._jobs.remove(job)
            self._decoder.wake.set()

    def _drop_inputs(self, job: Job) -> None:
        feed, job.feed, job.inputs = job.feed, None, None
        if feed is not None:
            with suppress(RuntimeError):  # the service has stopped
                self._decoder.thread.submit(feed.close)
            self._tower.wake.set()


class _Stage:
    """A thread that takes one thing at a time."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self.wake = asyncio.Event()
        self._began: float | None = None

    @property
    def busy_s(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    async def repeat(
        self, choose: Callable[[], Job | None], step: Callable[[Job], Awaitable[None]]
    ) -> NoReturn:
        while True:
            if (job := choose()) is not None:
                await step(job)
            else:
                self.wake.clear()
                await self.wake.wait()

    async def call(self, job: Job, function: Callable[..., T], *arguments: Any) -> T:
        run = job.context.copy().run  # a copy, since only one thread at a time can be in a context
        run(progress.listener.set, self._restart_clock)
        self._restart_clock()
        try:
            with cores.working():
                return await asyncio.wrap_future(self.thread.submit(run, function, *arguments))
        finally:
            self._began = None

    def _restart_clock(self) -> None:
        self._began = time.monotonic()
