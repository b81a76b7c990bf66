"""Sends a batch's requests, a bounded number at a time, and waits out a busy server."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Container
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from splitserve.client import AsyncClient
from splitserve.protocol.dialect.writer import ABORTED
from splitserve.protocol.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.protocol.openai_format import Call, CompletionWriter, error_body
from splitserve.protocol.records import ModelInfo, Reply, Request
from splitserve.tools.batch.items import BatchItem, Source, digest
from splitserve.tools.batch.options import blaming_options
from splitserve.tools.batch.results import Result, ResultFile, request_id
from splitserve.tools.batch.resume import origin_of

T = TypeVar("T")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0


@dataclass
class Runner:
    client: AsyncClient
    model: ModelInfo
    source: Source
    out: ResultFile
    concurrency: int
    max_wait_s: float  # for a server that answers nothing
    on_result: Callable[[Result], None]
    on_retry: Callable[[SplitserveError], None]  # may raise, to end the batch

    def __post_init__(self) -> None:
        self._refused_since: float | None = None

    async def check_options(self) -> None:
        """Only the server knows the limits, and whether it can compile a schema."""
        with blaming_options():
            for call in self.source.probes:
                await self._with_retries(partial(self._first_reply, call.requests[0]))

    async def run(self, done: Container[str | None]) -> None:
        """Give a line to each item that is not done."""
        calls = self.source.calls(done)
        places = asyncio.Semaphore(self.concurrency)
        try:
            async with asyncio.TaskGroup() as tasks:
                # The next page is read and drawn on a thread while the server works.
                while entry := await asyncio.to_thread(next, calls, None):
                    await places.acquire()
                    task = tasks.create_task(self._work(*entry))
                    task.add_done_callback(lambda _: places.release())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, item: BatchItem, call: Call | InvalidRequestError) -> None:
        outcome = call if isinstance(call, SplitserveError) else await self._answer(item, call)
        if isinstance(outcome, SplitserveError):
            status, body = outcome.http_status, error_body(outcome, request_id(item))
        else:
            status, body = 200, outcome
        origin = origin_of(item, self.source, self.model)
        self.on_result(self.out.append(item, origin, status, body))

    async def _answer(self, item: BatchItem, call: Call) -> dict[str, object] | SplitserveError:
        """An item's own fault is returned. One that would fail every item is raised."""
        name, model = request_id(item), self.model
        try:
            streams = [
                await self._with_retries(partial(self._stream, _seeded(request, item), name))
                for request in call.requests
            ]
            if any(reply.finish_reason == "abort" for stream in streams for reply in stream):
                return UnavailableError(ABORTED)
            # An older server's replies name no weights.
            if {last.checkpoint_digest for *_, last in streams} - {"", model.checkpoint_digest}:
                raise UnavailableError(
                    f"The server answered {item.custom_id!r} with other weights; to go on, serve "
                    "the earlier ones and run the same command."
                )
            writer = CompletionWriter(
                call,
                request_id=name,
                model=model.names[0],
                fingerprint=model.fingerprint,
                checkpoint_digest=model.checkpoint_digest,
            )
            return writer.whole(streams)
        except (AuthenticationError, UnavailableError):
            raise
        except SplitserveError as error:
            return error

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause = _FIRST_PAUSE_S
        lost_server = False
        while True:
            try:
                if lost_server and not _same_model(await self.client.model_info(), self.model):
                    break
                return await attempt()
            except (OverloadedError, UnavailableError) as error:
                lost_server |= isinstance(error, UnavailableError)
                self._note_refusal(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        raise UnavailableError("The server came back with another model; start the earlier one.")

    async def _stream(self, request: Request, name: str) -> list[Reply]:
        replies = []
        async for reply in self.client.generate(request, request_id=name):
            self._refused_since = None
            replies.append(reply)
        return replies

    async def _first_reply(self, request: Request) -> None:
        async with aclosing(self.client.generate(request)) as replies:
            await anext(replies)
        self._refused_since = None

    def _note_refusal(self, error: SplitserveError) -> None:
        self.on_retry(error)
        now = time.monotonic()
        self._refused_since = self._refused_since or now
        if now - self._refused_since > self.max_wait_s:
            raise UnavailableError(
                f"The server answered nothing for {self.max_wait_s:g} s (--max-wait); "
                f"run the same command to go on. {error}"
            )


def _seeded(request: Request, item: BatchItem) -> Request:
    """Left to the server, the seed would differ between a first run and a resumed one."""
    if request.sampling.seed is not None:
        return request
    seed = int(digest(item.custom_id)[:13], 16)  # 52 bits, which JSON readers keep exactly
    return replace(request, sampling=replace(request.sampling, seed=seed))


def _same_model(a: ModelInfo, b: ModelInfo) -> bool:
    return all(
        getattr(a, name) == getattr(b, name)
        for name in ("checkpoint_digest", "dtype", "quantization")
    )
