"""The largest step that a rank can be given, run once so that its memory can be measured.

On a GPU it also compiles every kernel, so that no request is the first to use one.
"""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from decoder_service.models.layer import Caches, new_caches
from decoder_service.models.program import Gather
from decoder_service.models.shard import Split
from decoder_service.models.weights import Weights
from decoder_service.plan import Chunk, NewSequence, Plan, SamplerSpec
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.runner import ModelRunner
from shared.model.paging import PAGE_TOKENS, pages_for
from shared.ops import Ops

NewRunner = Callable[[Weights, Caches, Gather], ModelRunner]

_EVERY_OPERATION = SamplerSpec(temperature=1, top_p=0.5, presence_penalty=1, logprobs=1)


def profile_run(
    config: RankConfig, weights: Weights, ops: Ops, new_runner: NewRunner, graphs: bool
) -> ModelRunner:
    """Returns the runner that it used, to be closed once its graphs have been measured too."""
    spec, shard = config.spec, config.shard
    caches = new_caches(spec, shard, ops, 1, weights.dtype)
    if not graphs:  # then one layer of each kind is enough, since all share their buffers
        kinds = [(spec.mixers[index], spec.feed_forwards[index]) for index in shard.layers(spec)]
        firsts = sorted(map(kinds.index, set(kinds)))
        weights = dataclasses.replace(weights, layers=tuple(weights.layers[i] for i in firsts))
        caches = [caches[index] for index in firsts]
    runner = new_runner(weights, caches, _gather)
    if graphs:
        runner.capture_graphs()

    plan = _largest_plan(config, runner.inputs.max_rows)
    runner.open_slots(plan.opens)
    count, _ = runner.place(plan.chunks)
    for buffer in (runner.model.hidden, *runner.model.features.values()):
        buffer.zero_()
    if shard.first:
        runner.model.embed(count, deep=True)
    for rows in 1, count:  # few rows take other kernels
        runner.model.forward(rows, deep=True)
    if runner.sampler is not None:
        runner.sampler.launch(plan, runner.model.logits, collect=lambda: None)
    return runner


def _largest_plan(config: RankConfig, rows: int) -> Plan:
    """Every slot samples. One sees a whole context, all in one page; the others cost less time."""
    context, slots = config.max_model_len, min(config.settings.max_num_seqs, rows)
    lengths = [context] + [1] * (slots - 1)
    opens = tuple(
        NewSequence(slot, (0,) * length, length, _EVERY_OPERATION)
        for slot, length in enumerate(lengths)
    )
    chunks = [
        Chunk(slot, length - 1, 1, True, new_pages=(0,) * pages_for(length))
        for slot, length in enumerate(lengths)
    ]
    size = min(PAGE_TOKENS, context)
    chunks += (Chunk(0, 0, min(size, left), False) for left in range(rows - slots, 0, -size))
    return Plan(0, opens=opens, chunks=tuple(chunks))


def _gather(matrix: Tensor, split: Split) -> None:
    """Takes the memory of a real gather. The other ranks may be waiting for the device's lock."""
    matrix.copy_(matrix.new_zeros(3, *matrix.shape)[0])
