"""One rank: applies a plan to its slots, runs its stage, and passes the step on."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import torch
from msgspec import structs

from decoder_service.plan import Plan
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.distributed.rendezvous import Rendezvous
from decoder_service.worker.distributed.token_exchange import TokenExchange
from decoder_service.worker.distributed.transport import Transport
from decoder_service.worker.loader import EmbeddingLoader
from decoder_service.worker.memory.budget import breakdown
from decoder_service.worker.memory.model_memory import ModelMemory
from decoder_service.worker.messages import (
    Acknowledged,
    LoadWeights,
    MemoryState,
    RankConfig,
    Ready,
    SetProfiler,
)
from decoder_service.worker.runner import ModelRunner
from decoder_service.worker.sampling.registry import OptionRegistry
from decoder_service.worker.step import LaunchedStep
from shared import cores
from shared.device import TRACE_SUFFIX, Device, open_device, resolve
from shared.ops import Ops, load_ops
from splitserve.protocol.errors import StartupError
from splitserve.protocol.records import Trace, WorkerStatus
from splitserve.settings import MIB

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = (MemoryError, OSError, torch.OutOfMemoryError)  # OSError: from mmap


def build_of(device: Device, ops: Ops) -> str:
    """A rank's part in the fingerprint."""
    return f"{device.kind} {ops.arithmetic} {ops.build}".strip()


class Rank:
    def __init__(self, config: RankConfig) -> None:
        settings, spec, shard = config.settings, config.spec, config.shard
        self._shard, self._has_features = shard, spec.deep_layers > 0
        host = config.host
        places = [resolve(settings.device, i) for i in range(host.ranks if host else shard.ranks)]
        place = places[shard.index - (host.first_rank if host else 0)]
        self._device = device = open_device(place)
        try:
            self._ops = load_ops(place)
            cores.threads()
        except ValueError as error:  # a bad value in the environment
            raise StartupError(str(error)) from error
        gpu = None if place.type == "cpu" else device
        shared_gpu = host.shared_gpu if host else len(set(places)) < len(places)
        meeting = Rendezvous(config.rendezvous, host, config.store_fd)
        self._transport = Transport(shard, meeting, settings.step_timeout, gpu, shared_gpu)
        self._exchange = TokenExchange(self._transport.tokens, shard.stages, config.depth, device)
        # Every rank of the last stage samples. All get the same bits, so they need not confer.
        tokenizer = GrammarTokenizer(Path(config.folder), spec.vocab_size, config.eos_tokens)
        self.options = OptionRegistry(tokenizer if shard.last else None)
        new_runner = partial(ModelRunner, config, device, self._ops, self.options)
        self._memory = ModelMemory(config, device, self._ops, new_runner, self._transport)

        with ExitStack() as stack:
            stack.callback(device.close)
            stack.callback(device.profiler.stop)
            stack.callback(self._memory.set_memory_state, MemoryState("disk", kv_cache=False))
            segment, dtype = config.segment if shard.first else None, getattr(torch, config.dtype)
            self._loader = EmbeddingLoader(segment, spec.row_width, dtype, device)
            stack.callback(self._loader.close)
            try:
                self._budget = self._memory.initialize(places.count(place), self._loader.most_bytes)
            except _OUT_OF_MEMORY as error:
                fix = "free some, spread the model with --pp, or lower --max-num-batched-tokens"
                raise StartupError(self._no_memory(error, fix)) from error
            self._cleanup = stack.pop_all()
        log.info(
            "Memory of %s on %s: %s; the KV cache has %.1f MiB.",
            *(shard, place, breakdown(self._budget), self._budget.kv_cache_bytes / MIB),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def ready(self) -> Ready:
        status = WorkerStatus(
            pid=os.getpid(),
            stage=self._shard.stage,
            tensor_rank=self._shard.tensor_rank,
            device=str(self._device.place),
            kernels=self._ops.name,
            memory=self._budget,
            autotune=self._memory.autotuned,
            context_rank=self._shard.context_rank,
        )
        return Ready(status, self._memory.kv_pages, build_of(self._device, self._ops))

    def set_memory_state(self, wanted: MemoryState) -> Acknowledged:
        if not wanted.kv_cache:
            self._forget_sequences()
        self._device.synchronize()
        try:
            self._memory.set_memory_state(wanted)
        except StartupError as error:
            return Acknowledged(str(error))
        except _OUT_OF_MEMORY as error:
            return Acknowledged(self._no_memory(error, "free some, and wake again"))
        self._device.release()
        return Acknowledged()

    def load_weights(self, new: LoadWeights) -> Acknowledged:
        """It cannot refuse, since a failure leaves a mix of two sets. That ends the rank."""
        self._forget_sequences()
        self._device.synchronize()
        self._memory.replace_weights(new.folder, new.spec)
        if new.new_tokenizer and self._shard.last:
            self.options.use(
                GrammarTokenizer(Path(new.folder), new.spec.vocab_size, new.eos_tokens)
            )
        self._device.release()
        return Acknowledged()

    def profile(self, command: SetProfiler) -> Acknowledged:
        try:
            if command.kind is not None:
                self._device.profiler.start(command.kind)
            elif (data := self._device.profiler.stop()) is not None:
                shard = self._shard
                context = f"-{shard.context_rank}" if shard.context_rank else ""
                name = f"rank-{shard.stage}-{shard.tensor_rank}{context}{TRACE_SUFFIX}"
                return Acknowledged(trace=Trace(name, data))
        except (OSError, RuntimeError, ValueError) as error:
            return Acknowledged(str(error).partition("\n")[0])
        return Acknowledged()

    def launch(self, plan: Plan, collect: Callable[[], None]) -> LaunchedStep:
        """Enqueue a step, without waiting for the device. A grammar calls `collect`, which does."""
        if (runner := self._memory.runner) is None:
            raise ValueError("A step came to a rank that sleeps.")
        step, named = LaunchedStep(plan, self._shard, self._device), self._device.profiler.step
        with named(f"step {plan.step}"):
            self._close(runner, plan.closes)
            runner.open_slots(plan.opens)
            self._loader.drop(plan.drops)
            if self._shard.first:
                with named("load rows"), step.timing("load"):
                    step.loaded = self._loader.load(plan.loads)
            if plan.chunks:
                self._compute(runner, step, collect)
            step.seal()
        return step

    def _compute(
        self, runner: ModelRunner, step: LaunchedStep, collect: Callable[[], None]
    ) -> None:
        plan, shard, model, named = step.plan, self._shard, runner.model, self._device.profiler.step
        deep = self._has_features and any(chunk.rows for chunk in plan.chunks)
        with named("inputs"):
            runner.accept_drafts(plan.chunks)
            if shard.first:
                self._exchange.complete(plan, runner.inputs)
            division, own = runner.divide(plan.chunks), plan
            if division is not None:
                own = structs.replace(plan, chunks=division.chunks_of(shard.context_rank))
            count, padded = runner.place(plan.chunks, division)
            if shard.first:
                model.embed(padded, deep)
                self._loader.insert(own.chunks, model.hidden, *model.features.values())
            else:
                self._transport.receive(model.incoming(count, deep))
        with cores.working(), step.timing("compute"):
            with named("layers"):
                model.forward(padded, deep, divided=division is not None)
            if runner.sampler is not None:
                with named("sample"):
                    step.pending = runner.sampler.launch(own, model.logits, collect)
        with named("send"):
            if step.pending is not None:
                self._exchange.send(plan, step.pending.tokens)
            else:
                self._transport.send_forward(model.outgoing(count, deep))
                if shard.first:
                    self._exchange.expect(plan, runner.inputs)

    def _close(self, runner: ModelRunner, slots: tuple[int, ...]) -> None:
        if slots:
            self._exchange.drain(set(slots), runner.inputs)
            runner.close_slots(slots)

    def _forget_sequences(self) -> None:
        if (runner := self._memory.runner) is not None:
            self._close(runner, tuple(runner.inputs.sequences))
        self._loader.drop_all()

    def _no_memory(self, error: Exception, fix: str) -> str:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        place = self._device.place
        return f"The worker of {self._shard} ran out of memory on {place} ({cause}); {fix}."
