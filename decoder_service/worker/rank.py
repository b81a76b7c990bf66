"""One rank: applies a plan to its slots, runs its stage, and passes the step on."""

import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
from msgspec import structs

from decoder_service.models.transformer import Transformer
from decoder_service.plan import Plan, StepResult, Timing
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.distributed.token_exchange import TokenExchange
from decoder_service.worker.distributed.transport import Transport
from decoder_service.worker.inputs import InputBatch
from decoder_service.worker.loader import BlockLoader
from decoder_service.worker.memory.budget import breakdown
from decoder_service.worker.memory.model_memory import ModelMemory
from decoder_service.worker.messages import (
    Acknowledged,
    MemoryState,
    RankConfig,
    Ready,
    SetProfiler,
)
from decoder_service.worker.sampling.sampler import Sampler
from decoder_service.worker.sequence import SequenceState
from shared import cores
from shared.device import TRACE_SUFFIX, open_device, resolve
from shared.ops import load_ops
from splitserve.protocol.errors import StartupError
from splitserve.protocol.records import Trace, WorkerStatus
from splitserve.settings import MIB

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = (MemoryError, OSError, torch.OutOfMemoryError)  # OSError: from mmap


class Rank:
    def __init__(self, config: RankConfig) -> None:
        settings, spec, shard = config.settings, config.spec, config.shard
        self._shard, self._has_features = shard, spec.deep_layers > 0
        places = [resolve(settings.device, i) for i in range(shard.stages * shard.tensor_ranks)]
        place = places[shard.stage * shard.tensor_ranks + shard.tensor_rank]
        self._device = device = open_device(place)
        try:
            self._ops = load_ops(place)
            cores.threads()
        except ValueError as error:  # a bad value in the environment
            raise StartupError(str(error)) from error
        gpu = None if place.type == "cpu" else device
        self._transport = Transport(
            shard, config.rendezvous, settings.step_timeout, gpu, len(set(places)) < len(places)
        )
        self._exchange = TokenExchange(self._transport.tokens, shard.stages, config.depth)

        # A step scheduled ahead may sample one token past the context, which is then discarded.
        self._max_length = config.max_model_len + 1
        self._sequences: dict[int, SequenceState] = {}
        self._inputs = InputBatch(config, gpu)
        # Every rank of the last stage samples. All get the same bits, so they need not confer.
        tokenizer = GrammarTokenizer(Path(config.folder), spec.vocab_size, config.eos_tokens)
        self._sampler = Sampler(self._ops, tokenizer)
        self._memory = ModelMemory(config, device, self._ops, self._inputs, self._transport.gather)

        with ExitStack() as stack:
            stack.callback(device.close)
            stack.callback(device.profiler.stop)
            stack.callback(self._memory.set_memory_state, MemoryState("disk", kv_cache=False))
            segment, dtype = config.segment if shard.first else None, getattr(torch, config.dtype)
            self._loader = BlockLoader(segment, spec.row_width, dtype, device)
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
        )
        build = f"{self._device.kind} {self._ops.name} {self._ops.build}"
        return Ready(status, self._memory.kv_pages, build)

    def set_memory_state(self, wanted: MemoryState) -> Acknowledged:
        self._device.synchronize()
        if not wanted.kv_cache:
            self._close(tuple(self._sequences))
            self._loader.drop_all()
        try:
            self._memory.set_memory_state(wanted)
        except StartupError as error:
            return Acknowledged(str(error))
        except _OUT_OF_MEMORY as error:
            return Acknowledged(self._no_memory(error, "free some, and wake again"))
        self._device.release()
        return Acknowledged()

    def profile(self, command: SetProfiler) -> Acknowledged:
        try:
            if command.kind is not None:
                self._device.profiler.start(command.kind)
            elif (data := self._device.profiler.stop()) is not None:
                name = f"rank-{self._shard.stage}-{self._shard.tensor_rank}{TRACE_SUFFIX}"
                return Acknowledged(trace=Trace(name, data))
        except (OSError, RuntimeError, ValueError) as error:
            return Acknowledged(str(error).partition("\n")[0])
        return Acknowledged()

    def execute(self, plan: Plan) -> StepResult:
        with self._device.profiler.step(f"step {plan.step}"):
            result = self._execute(plan)
            # Once a step is reported, its blocks and pages may go to others.
            self._device.synchronize()
        return result

    def _execute(self, plan: Plan) -> StepResult:
        shard, model, named = self._shard, self._memory.model, self._device.profiler.step
        if model is None:
            raise ValueError("A step came to a rank that sleeps.")
        self._close(plan.closes)
        self._open(plan)
        self._loader.drop(plan.drops)
        load_start = self._clock(plan)
        with named("load rows"):
            loaded = self._loader.load(plan.loads) if shard.first else ()
        load_end = self._clock(plan)
        if not plan.chunks:
            return StepResult(plan.step)

        deep = self._has_features and any(chunk.rows for chunk in plan.chunks)
        with named("inputs"):
            count = self._take_inputs(plan, model, deep)
        compute_start, result = self._clock(plan), StepResult(plan.step)
        with cores.working():
            with named("layers"):
                model.forward(count, deep)
            if shard.last:
                with named("sample"):
                    result = self._sampler.step(plan, model.logits)
        if plan.timed:
            compute = compute_start, self._clock(plan)
            load = (load_start, load_end) if loaded else None
            timing = Timing(shard.stage, shard.tensor_rank, os.getpid(), compute, load, loaded)
            result = structs.replace(result, timings=(timing,))

        with named("send"):
            if shard.last:
                self._exchange.send(plan, [sample.token for sample in result.samples])
            else:
                self._transport.send_forward(model.outgoing(count, deep))
                if shard.first:
                    self._exchange.expect(plan, self._sequences)
        return result

    def _take_inputs(self, plan: Plan, model: Transformer, deep: bool) -> int:
        count = self._inputs.place(plan.chunks, self._sequences)
        if self._shard.first:
            self._exchange.complete(plan, self._sequences)
            model.embed(self._inputs.tokens(plan.chunks, self._sequences), deep)
            self._loader.insert(plan.chunks, model.hidden, *model.features.values())
        else:
            self._transport.receive(model.incoming(count, deep))
        return count

    def _clock(self, plan: Plan) -> int:
        """In a timed step, the time at which the device has done all that it was given."""
        if not plan.timed:
            return 0
        self._device.synchronize()
        return time.time_ns()

    def _close(self, slots: tuple[int, ...]) -> None:
        for slot in slots:
            del self._sequences[slot]
            if self._shard.last:
                self._sampler.close(slot)

    def _open(self, plan: Plan) -> None:
        for opening in plan.opens:
            sequence = self._sequences[opening.slot] = SequenceState(opening, self._max_length)
            self._inputs.clear(opening.slot)
            if self._shard.last:
                self._sampler.open(opening.slot, sequence, opening.sampler)

    def _no_memory(self, error: Exception, fix: str) -> str:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        place = self._device.place
        return f"The worker of {self._shard} ran out of memory on {place} ({cause}); {fix}."
