"""The step loop: keeps the pipeline full, and hands each result to the requests it belongs to."""

import asyncio
from typing import NoReturn

from decoder_service.encoder_client import EncoderClient
from decoder_service.engine.encode_tasks import EncodeTasks
from decoder_service.engine.pacer import ReplyPacer
from decoder_service.engine.request import EngineRequest
from decoder_service.engine.watchdog import Watchdog
from decoder_service.executor import Pipeline
from decoder_service.plan import StepResult
from decoder_service.scheduler.scheduler import Scheduler, TooLargeError
from decoder_service.scheduler.sequence import Sequence, WaitReason
from decoder_service.telemetry import Observer
from splitserve.protocol.errors import InvalidRequestError, SplitserveError


class StepLoop:
    """One loop at any depth. At 1 it is synchronous; deeper, it plans while earlier steps run."""

    def __init__(
        self,
        scheduler: Scheduler,
        pipeline: Pipeline,
        encoders: EncoderClient | None,
        segment: str,
        observer: Observer,
        watchdog: Watchdog,
    ) -> None:
        self.scheduler = scheduler
        self.watchdog = watchdog
        self.tokens_sampled = 0
        self._pipeline = pipeline
        self._observer = observer
        self._requests: dict[Sequence, EngineRequest] = {}
        self._pacer = ReplyPacer()
        self._changed = asyncio.Event()  # something has changed that may allow a new plan
        self._returned = asyncio.Event()  # a step has, or has been lost
        self._paused = False
        self._encodes = encoders and EncodeTasks(
            scheduler,
            encoders,
            segment,
            observer,
            self._requests.__getitem__,
            self.fail,
            self._wake,
        )

    def add(self, request: EngineRequest) -> None:
        """After a refusal too, `remove` must follow: the earlier choices may have been added."""
        for sequence in request.sequences:
            try:
                self.scheduler.add(sequence)
            except TooLargeError as error:
                raise _refusal(error) from None
            self._requests[sequence] = request
        self._wake()

    def remove(self, request: EngineRequest) -> None:
        for sequence in request.sequences:
            self._finish(sequence)

    def fail(self, request: EngineRequest, error: SplitserveError) -> None:
        request.fail(error)
        self.remove(request)

    def fail_all(self, error: SplitserveError) -> None:
        for request in set(self._requests.values()):
            self.fail(request, error)

    async def run(self) -> NoReturn:
        """Raises PipelineError when a rank is lost."""
        self.watchdog.reset()  # nothing was due while the ranks started
        submitted = asyncio.Semaphore(0)
        tasks = [
            asyncio.create_task(job)
            for job in (self._feed(submitted), self._collect(submitted), self._watch())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise next(task.exception() for task in tasks if task in done) or AssertionError()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def forget_ranks(self) -> list[tuple[Sequence, EngineRequest]]:
        """After a crash all is computed again, from its tokens. Returns what was in flight."""
        interrupted = self.scheduler.reset()
        if self._encodes:
            self._encodes.follow_scheduler()  # their grants are void
        self._returned.set()
        return [(sequence, self._requests[sequence]) for sequence in interrupted]

    async def pause(self) -> None:
        """Returns with nothing in flight and nothing held. Sequences keep their tokens."""
        self._paused = True
        while self.scheduler.steps_in_flight:
            self._returned.clear()
            await self._returned.wait()
        self.scheduler.reset()
        if self._encodes:
            await self._encodes.cancel_all()

    def resume(self) -> None:
        self._paused = False
        self._wake()

    async def stop(self) -> None:
        if self._encodes:
            await self._encodes.cancel_all()

    def _wake(self) -> None:
        self._changed.set()
        self.watchdog.expect("plan")

    async def _feed(self, submitted: asyncio.Semaphore) -> NoReturn:
        scheduler, pipeline = self.scheduler, self._pipeline
        while True:
            self._changed.clear()
            self.watchdog.done("plan")
            depth = 0 if self._paused else pipeline.depth
            while scheduler.steps_in_flight < depth and (plan := scheduler.plan()):
                pipeline.submit(self._observer.planned(plan))
                submitted.release()
                self.watchdog.expect("result")
            if self._encodes:
                self._encodes.follow_scheduler()
            await self._changed.wait()

    async def _collect(self, submitted: asyncio.Semaphore) -> NoReturn:
        while True:
            await submitted.acquire()
            result = await self._pipeline.result()
            self._wake()  # first, so that the next plan goes out ahead of the replies
            self._deliver(result)
            self.watchdog.done("result")
            if self.scheduler.steps_in_flight:
                self.watchdog.expect("result")
            self._returned.set()

    async def _watch(self) -> NoReturn:
        """An idle rank's death shows in no result."""
        raise await self._pipeline.failure()

    def _deliver(self, result: StepResult) -> None:
        progress = self.scheduler.complete(result)
        self._observer.returned(result, progress)
        delivered = 0
        for sequence, sample in progress.samples:
            # An earlier token of this step may have ended it, or another choice have failed it.
            if request := self._requests.get(sequence):
                delivered += 1
                try:
                    if request.add_sample(sequence, sample):
                        self._finish(sequence)
                    else:
                        self._pacer.add(sequence, request)
                except SplitserveError as error:
                    self.fail(request, error)
        self.tokens_sampled += delivered
        self._observer.delivered(delivered)
        self._pacer.release()

    def _finish(self, sequence: Sequence) -> None:
        if self._requests.pop(sequence, None):
            self.scheduler.remove(sequence)
            self._wake()


def _refusal(error: TooLargeError) -> InvalidRequestError:
    unit, flag = (
        ("region blocks", "--region-size")
        if error.pool is WaitReason.REGION
        else ("KV pages", "--kv-cache-tokens")
    )
    return InvalidRequestError(
        f"The request needs {error.needed} {unit} at once and the server has {error.total}; "
        f"make it smaller, or raise {flag}."
    )
