"""The encoder's queue: by priority and then arrival, piece by piece.

Some threads decode files and another runs the tower, so the tower seldom waits for a file. Decoding
stays only a little ahead, so memory does not grow with a clip's length. The tower takes the pieces
that are decoded, as many as fit a batch, and never waits for one to fill. All decisions are taken
on the event loop, between two batches.
"""

import asyncio
import bisect
import contextvars
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from encoder_service import progress
from shared import cores

T = TypeVar("T")

Feed = Generator[list[Any], None, None]  # the inputs of an item's pieces, one or more at a time

_PIECES_AHEAD = 4  # of each item, or a batch of them if that is more
_MOST_BATCH_PIECES = 32  # each costs the host some time, however small it is
_HEADER_THREADS = 4


class BatchLimits(NamedTuple):
    batch_rows: int  # the most in pieces that run together; a larger piece runs alone
    decode_threads: int
    decoded_items: int  # the most urgent ones; the others wait as files

    @classmethod
    def of(cls, batch_rows: int) -> Self:
        """A tower that takes batches leaves the cores free, and outruns one decoding thread."""
        return cls(batch_rows, 4, 16) if batch_rows else cls(0, 1, 2)


@dataclass(eq=False)
class Job:
    name: Hashable
    decode: Callable[[int], Feed]  # from that piece on
    # A batch's inputs, which other jobs may have a part in -> the result of each
    compute: Callable[[list[Any]], list[bytes | Exception]]
    on_taken: Callable[[], None]  # called as the tower takes each piece
    priority: int
    next_piece: int  # for the tower to take
    pieces: tuple[int, ...]  # the rows of each
    # Each piece's result in order, or the error that ended the job. The item's size bounds it.
    results: asyncio.Queue[bytes | Exception] = field(default_factory=asyncio.Queue)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # the caller's
    feed: Feed | None = None
    decoder: "_Stage | None" = None  # the last to have read the feed
    inputs: deque[Any] | None = None  # from `next_piece` on; None until the feed gives any

    @property
    def pieces_left(self) -> int:
        return len(self.pieces) - self.next_piece


class WorkQueue:
    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._jobs: list[Job] = []  # the most urgent first
        self._in_tower: list[Job] = []  # the job of each piece
        self._may_decode, self._may_compute = asyncio.Event(), asyncio.Event()
        self._decoders = [_Stage("decode") for _ in range(limits.decode_threads)]
        self._tower = _Stage("tower")
        self._headers = ThreadPoolExecutor(_HEADER_THREADS, "headers")
        self._reading: set[Future[Any]] = set()
        self._reading_since: dict[int, float] = {}  # by thread

    @property
    def backlog_pieces(self) -> int:
        return sum(job.pieces_left + self._in_tower.count(job) for job in self._jobs)

    @property
    def stalled_s(self) -> float:
        """The longest that a busy thread has gone without progress."""
        reading = (time.monotonic() - began for began in self._reading_since.copy().values())
        return max([*(stage.busy_s for stage in self._stages), *reading])

    @contextmanager
    def queued(self, job: Job) -> Iterator[None]:
        """Work on `job` for as long as the caller stays. A piece under way is finished unseen."""
        self._insert(job)
        try:
            yield
        finally:
            self._remove(job)

    def set_priority(self, name: Hashable, priority: int) -> bool:
        """Returns whether a job has that name. It queues as if it had just arrived."""
        named = [job for job in self._jobs if job.name == name]
        for job in named:
            self._jobs.remove(job)
            job.priority = priority
            self._insert(job)
        return bool(named)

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
        last = (stage.thread.submit(lambda: None) for stage in self._stages)
        under_way = map(asyncio.wrap_future, (*self._reading.copy(), *last))
        await asyncio.gather(*under_way, return_exceptions=True)

    async def run(self) -> None:
        """Work until cancelled."""
        with ExitStack() as threads:
            for pool in (*(stage.thread for stage in self._stages), self._headers):
                threads.enter_context(pool)
            async with asyncio.TaskGroup() as group:
                for stage in self._decoders:
                    decode = partial(self._decode, stage)
                    group.create_task(_repeat(self._next_to_decode, decode, self._may_decode))
                group.create_task(_repeat(self._next_batch, self._compute, self._may_compute))

    @property
    def _stages(self) -> list["_Stage"]:
        return [*self._decoders, self._tower]

    def _next_to_decode(self) -> Job | None:
        return next(filter(self._hungry, self._jobs[: self._limits.decoded_items]), None)

    def _hungry(self, job: Job) -> bool:
        if not job.pieces_left or (job.decoder and job.decoder.job is job):
            return False
        batch = min(self._limits.batch_rows // job.pieces[job.next_piece], _MOST_BATCH_PIECES)
        return len(job.inputs or ()) < min(max(_PIECES_AHEAD, batch), job.pieces_left)

    def _next_batch(self) -> list[Job]:
        """The job of each piece."""
        batch: list[Job] = []
        room = self._limits.batch_rows
        for job, rows in islice(self._decoded_pieces(), _MOST_BATCH_PIECES):
            if batch and rows > room:
                break
            batch.append(job)
            room -= rows
        return batch

    def _decoded_pieces(self) -> Iterator[tuple[Job, int]]:
        """The job and the rows of each piece that the tower may take, the most urgent first."""
        for job in self._jobs[: self._limits.decoded_items]:
            for rows in job.pieces[job.next_piece : job.next_piece + len(job.inputs or ())]:
                yield job, rows
            # Where a piece takes far longer than its decoding, a job that has begun to arrive is
            # worth the wait.
            if job.inputs is not None and not self._limits.batch_rows:
                return

    async def _decode(self, stage: "_Stage", job: Job) -> None:
        feed = job.feed = job.feed or job.decode(job.next_piece)
        job.decoder = stage
        try:
            inputs = await stage.call(job, next, feed)
        except Exception as error:
            self._fail(job, error)
            return
        if job.feed is feed:
            job.inputs = job.inputs or deque()
            job.inputs.extend(inputs)
            self._may_compute.set()
        self._may_decode.set()  # this thread may now turn to a more urgent job

    async def _compute(self, batch: list[Job]) -> None:
        inputs, self._in_tower = [self._take(job) for job in batch], batch
        self._may_decode.set()
        try:
            results = await self._tower.call(batch[0], batch[0].compute, inputs)
        except Exception as error:
            results = [error] * len(batch)
        self._in_tower = []
        for job, result in zip(batch, results, strict=True):
            job.results.put_nowait(result)
            if isinstance(result, Exception) or not job.pieces_left:
                self._remove(job)

    def _take(self, job: Job) -> Any:
        assert job.inputs
        job.next_piece += 1
        job.on_taken()
        return job.inputs.popleft()

    def _insert(self, job: Job) -> None:
        bisect.insort_right(self._jobs, job, key=lambda queued: queued.priority)
        for overtaken in self._jobs[self._limits.decoded_items :]:
            self._drop_inputs(overtaken)
        self._may_decode.set()
        self._may_compute.set()

    def _fail(self, job: Job, error: Exception) -> None:
        job.results.put_nowait(error)
        self._remove(job)

    def _remove(self, job: Job) -> None:
        self._drop_inputs(job)
        if job in self._jobs:
            self._jobs.remove(job)
            self._may_decode.set()
            self._may_compute.set()

    def _drop_inputs(self, job: Job) -> None:
        feed, job.feed, job.inputs = job.feed, None, None
        if feed is not None and job.decoder is not None:
            with suppress(RuntimeError):  # the service has stopped
                job.decoder.thread.submit(feed.close)  # behind a read that may be under way


async def _repeat(
    choose: Callable[[], T | None], step: Callable[[T], Awaitable[None]], wake: asyncio.Event
) -> NoReturn:
    while True:
        if chosen := choose():
            await step(chosen)
        else:
            wake.clear()
            await wake.wait()


class _Stage:
    """A thread that takes one thing at a time."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self.job: Job | None = None  # that it is busy with
        self._began = 0.0

    @property
    def busy_s(self) -> float:
        return time.monotonic() - self._began if self.job else 0.0

    async def call(self, job: Job, function: Callable[..., T], *arguments: Any) -> T:
        run = job.context.copy().run  # a copy, since only one thread at a time can be in a context
        run(progress.listener.set, self._restart_clock)
        self._restart_clock()
        self.job = job
        try:
            with cores.working():
                return await asyncio.wrap_future(self.thread.submit(run, function, *arguments))
        finally:
            self.job = None

    def _restart_clock(self) -> None:
        self._began = time.monotonic()
