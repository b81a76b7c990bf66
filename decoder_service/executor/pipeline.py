"""Steps in flight: a step completes on every rank, or the pipeline has failed."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec import structs

from decoder_service.executor.executor import Executor, NewExecutor
from decoder_service.executor.inbox import HostLostError, Inbox, PipelineError
from decoder_service.executor.results import merge_results
from decoder_service.models.served import ServedModel
from decoder_service.plan import Plan, StepResult, TokenOptions
from decoder_service.worker.messages import (
    Acknowledged,
    Done,
    LoadWeights,
    MemoryState,
    RankConfig,
    Ready,
    Register,
    SetProfiler,
    Step,
    Unregister,
)
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import InvalidRequestError, StartupError, UnavailableError
from splitserve.protocol.records import ProfileKind, Trace, WorkerStatus

START_TIMEOUT_S = 3600.0  # a large checkpoint on a slow disk takes many minutes
_LEAST_ANSWER_TIMEOUT_S = 60.0  # moving weights or writing a trace takes longer than a step


class Pipeline:
    def __init__(
        self,
        configs: tuple[RankConfig, ...],
        executor: NewExecutor,
        checkpoint: Checkpoint,
    ) -> None:
        self._configs, self._new_executor, self._checkpoint = configs, executor, checkpoint
        self._step_timeout_s = configs[0].settings.step_timeout
        self._answer_timeout_s = max(self._step_timeout_s, _LEAST_ANSWER_TIMEOUT_S)
        self._executor: Executor | None = None
        self._inbox = Inbox(len(configs))
        self._in_flight = 0
        self._start_s = 0.0  # how long the last start took
        self._held = MemoryState()
        self._asking = asyncio.Lock()
        self._options: dict[bytes, TokenOptions] = {}
        self._users: Counter[bytes] = Counter()
        self._registered: set[bytes] = set()  # the keys that this life of the ranks has been sent
        self.depth = configs[0].depth  # the most steps in flight
        self.paging = configs[0].paging()
        self.kv_pages = 0  # these three are known once it has started
        self.build = ""
        self.workers: tuple[WorkerStatus, ...] = ()

    async def start(self) -> None:
        """Return once every rank is awake. If that fails, nothing is left."""
        await self.stop()
        began = time.monotonic()
        inbox = self._inbox = Inbox(len(self._configs))
        self._in_flight, self._held, self._registered = 0, MemoryState(), set()
        self._executor = self._new_executor(self._configs, inbox.deliver)
        overdue = f"The workers did not start in {START_TIMEOUT_S:g} s; check the model's disk."
        try:
            await self._executor.launch()
            await self._require_same_checkpoint()
            reports = await inbox.collect(inbox.steps, START_TIMEOUT_S, overdue)
            await self._require_same_checkpoint()  # a trainer may have saved while they read it
        except BaseException as error:
            await self.stop()
            if isinstance(error, PipelineError) and not isinstance(error, HostLostError):
                raise StartupError(str(error)) from None
            raise
        self._start_s = time.monotonic() - began
        ready = [report for report in reports if isinstance(report, Ready)]
        self.kv_pages = min(report.kv_pages for report in ready)
        self._configs = tuple(
            structs.replace(each, kv_pages=self.kv_pages) for each in self._configs
        )
        self.build = ", ".join(sorted({report.build for report in ready}))
        self.workers = tuple(report.status for report in ready)

    @asynccontextmanager
    async def registered(self, options: TokenOptions) -> AsyncIterator[None]:
        """Inside it, plans may open sequences with these options, and no step waits for them."""
        key = options.key
        self._options[key] = options
        self._users[key] += 1
        try:
            if self.workers:
                self._register(key)
                with suppress(TimeoutError):  # the deadline of the first step takes over
                    await asyncio.wait_for(self._inbox.until_built(key), self._answer_timeout_s)
            yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._options[key], self._users[key]
                self._unregister(key)

    def submit(self, plan: Plan) -> None:
        """Send a step on its way. A failure shows in `result`."""
        if self._executor is None or self._in_flight >= self.depth:
            raise RuntimeError("The pipeline is stopped or full.")
        self._in_flight += 1
        for new in plan.opens:  # after a restart, so that a crash is laid at this request's door
            if key := new.sampler.token_options:
                self._register(key)
        self._executor.broadcast(Step(plan))

    async def result(self) -> StepResult:
        """The result of the oldest step in flight, once every rank has finished it."""
        overdue = f"A step took longer than --step-timeout, {self._step_timeout_s:g} s."
        reports = await self._inbox.collect(self._inbox.steps, self._step_timeout_s, overdue)
        self._in_flight -= 1
        results = [report.result for report in reports if isinstance(report, Done)]
        return merge_results(results)

    async def failure(self) -> PipelineError:
        """Wait until a rank is lost, whether or not a step is in flight."""
        inbox = self._inbox
        await inbox.failed.wait()
        return inbox.error()

    async def stop(self) -> None:
        """End the ranks and drop the steps in flight. Safe to repeat."""
        if self._executor is not None:
            self._inbox.fail("The workers were stopped.")
            self.workers = ()
            await self._executor.halt()
            self._executor = None

    async def sleep(self, level: int) -> None:
        """With no step in flight: drop slots, items and KV, and at level 2 the weights as well.

        Like `wake`, it raises PipelineError if a rank is lost.
        """
        await asyncio.to_thread(self._checkpoint.digest)  # known from here on, for the wake
        on_disk = level == 2 or self._held.weights == "disk"
        wanted = MemoryState("disk" if on_disk else "host", kv_cache=False)
        refusal = _refusal(await self._ask(wanted, self._answer_timeout_s))
        self._held = wanted
        if refusal:
            raise UnavailableError(f"The weights are still on the device. {refusal}")

    async def wake(self, tags: tuple[str, ...] = ()) -> None:
        """Bring back what the tags name, or all. After an UnavailableError nothing has changed."""
        held = self._held
        wanted = MemoryState(
            "device" if "weights" in tags or not tags else held.weights,
            kv_cache=held.kv_cache or "kv_cache" in tags or not tags,
        )
        refusal = _refusal(await self._ask(wanted, START_TIMEOUT_S))
        if not refusal and held.weights == "disk" != wanted.weights:
            # After the reading, so that a change during it shows too.
            refusal = await asyncio.to_thread(self._checkpoint_change)
        if refusal:
            await self._ask(held, self._answer_timeout_s)
            raise UnavailableError(f"The server cannot wake, and sleeps on. {refusal}")
        self._held = wanted

    async def load_weights(self, model: ServedModel, new_tokenizer: bool) -> None:
        """With no step in flight: drop slots and items, and serve `model` from now on.

        If a rank is lost or hangs, all are stopped, and start on the new weights. After an
        UnavailableError they are stopped too, and start on the earlier ones.
        """
        earlier = self._checkpoint, self._configs
        folder, spec, eos_tokens = str(model.checkpoint.folder), model.spec, model.eos_tokens
        self._checkpoint = model.checkpoint
        self._configs = tuple(
            structs.replace(each, folder=folder, spec=spec, eos_tokens=eos_tokens)
            for each in self._configs
        )
        if self._held.weights == "host":
            self._held = structs.replace(self._held, weights="disk")
        for key in list(self._registered) if new_tokenizer else ():
            self._unregister(key)
        # A start reads as much and does more. Giving up too early costs only a restart.
        timeout_s = self._answer_timeout_s + 2 * self._start_s
        try:
            await self._ask(LoadWeights(folder, spec, eos_tokens, new_tokenizer), timeout_s)
        except PipelineError:
            await self.stop()
        if await asyncio.to_thread(self._checkpoint_change):
            self._checkpoint, self._configs = earlier
            await self.stop()
            raise UnavailableError(
                f"'{model.checkpoint.origin}' was written to while it was read, so the server goes "
                "back to the earlier weights; update again once it is saved."
            )

    async def start_profile(self, kind: ProfileKind) -> None:
        if refusal := _refusal(await self._profile(SetProfiler(kind))):
            raise InvalidRequestError(refusal)

    async def stop_profile(self) -> tuple[Trace, ...]:
        """Empty if no profile ran since the ranks last started, or if Nsight has it."""
        answers = await self._profile(SetProfiler(None))
        if refusal := _refusal(answers):
            raise UnavailableError(f"A worker cannot write its trace: {refusal}")
        return tuple(answer.trace for answer in answers if answer.trace)

    def _register(self, key: bytes) -> None:
        if self._executor is not None and key not in self._registered:
            self._registered.add(key)
            self._executor.broadcast(Register(self._options[key]))
            if self._options[key].slow_to_build:
                self._inbox.builds_owed[key] += len(self._configs)

    def _unregister(self, key: bytes) -> None:
        if self._executor is not None and key in self._registered:
            self._registered.remove(key)
            self._executor.broadcast(Unregister(key))

    async def _profile(self, command: SetProfiler) -> list[Acknowledged]:
        try:
            return await self._ask(command, self._answer_timeout_s)
        except PipelineError as error:
            raise UnavailableError(f"The workers cannot be profiled now. {error}") from None

    async def _ask(
        self, command: MemoryState | LoadWeights | SetProfiler, timeout_s: float
    ) -> list[Acknowledged]:
        overdue = f"A worker gave no answer in {timeout_s:g} s."
        async with self._asking:
            inbox = self._inbox
            if self._executor is None or not self.workers:
                raise PipelineError("They are not running.")
            self._executor.broadcast(command)
            inbox.answers_owed += 1
            while inbox.answers_owed:  # more than one, after a call that was cancelled
                reports = await inbox.collect(inbox.answers, timeout_s, overdue)
                inbox.answers_owed -= 1
        return [report for report in reports if isinstance(report, Acknowledged)]

    async def _require_same_checkpoint(self) -> None:
        """At a restart, other weights would give streams under way other tokens."""
        if self.build and (change := await asyncio.to_thread(self._checkpoint_change)):
            raise StartupError(change)

    def _checkpoint_change(self) -> str | None:
        try:
            if not self._checkpoint.has_changed():
                return None
        except StartupError as error:
            return str(error)
        folder = self._checkpoint.origin
        return f"The checkpoint in '{folder}' has changed; restore it, or restart the server."


def _refusal(answers: list[Acknowledged]) -> str | None:
    return next((answer.refusal for answer in answers if answer.refusal), None)
