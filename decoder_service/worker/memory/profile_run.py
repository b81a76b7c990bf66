"""The largest step that a rank can be given, run once so that its memory can be measured.

On a GPU it also compiles every kernel, so that no request is the first to use one.
"""

import dataclasses
from collections.abc import Callable, Iterator
from itertools import islice, repeat

from msgspec import structs
from torch import Tensor

from decoder_service.models.cache.storage import Caches
from decoder_service.models.program import Peers
from decoder_service.models.shard import Split
from decoder_service.models.weights import Weights
from decoder_service.plan import Chunk, NewSequence, Plan, SamplerSpec, SlidingPages
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.runner import ModelRunner
from shared.model.paging import PAGE_TOKENS, Paging, pages_for
from shared.ops import Ops

NewRunner = Callable[[Weights, Caches, Peers], ModelRunner]

_EVERY_OPERATION = SamplerSpec(temperature=1, top_p=0.5, presence_penalty=1, logprobs=1)


class AbsentPeers:
    """Takes the memory of real gathers. The other ranks may be waiting for the device's lock."""

    def gather(self, matrix: Tensor, split: Split) -> None:
        matrix.copy_(matrix.new_zeros(3, *matrix.shape)[0])

    def gather_rows(self, parts: Tensor, own: Tensor) -> None:
        parts.copy_(parts.new_zeros(3, *parts.shape)[0])


def profile_run(
    config: RankConfig, weights: Weights, ops: Ops, new_runner: NewRunner, graphs: bool
) -> ModelRunner:
    """Returns the runner that it used, to be closed once its graphs have been measured too."""
    spec, shard = config.spec, config.shard
    caches = Caches(config.cache_layout(), ops, 1, weights.dtype)
    if not graphs:  # then one layer of each kind is enough, since all share their buffers
        shapes = caches.layout.shapes.items()
        kinds = [(spec.mixers[index], spec.feed_forwards[index], shape) for index, shape in shapes]
        firsts = sorted(map(kinds.index, set(kinds)))
        weights = dataclasses.replace(weights, layers=tuple(weights.layers[i] for i in firsts))
    runner = new_runner(weights, caches, AbsentPeers())
    if graphs:
        runner.capture_graphs()

    plan = _largest_plan(config, runner.inputs.max_rows, runner.most_drafts)
    runner.open_slots(plan.opens)
    count, _ = runner.place(plan.chunks)
    for buffer in (runner.model.hidden, *runner.model.features.values()):
        buffer.zero_()
    if shard.first:
        runner.model.embed(count, deep=True)
    for rows in 1, count:  # few rows take other kernels
        runner.model.forward(rows, deep=True)
    if shard.context_ranks > 1:
        runner.model.forward(count, deep=True, divided=True)
    if runner.sampler is not None:
        runner.sampler.launch(plan, runner.model.logits, collect=lambda: None)
    return runner


def with_pages(chunk: Chunk, paging: Paging, reached: int, fresh: Iterator[int]) -> Chunk:
    """For a plan that no scheduler makes. The slot has pages for `reached` tokens so far."""
    end, sliding = chunk.start + chunk.count, []
    for index, cache in enumerate(paging.sliding):
        first = max(cache.units_for(reached), cache.first_unit(chunk.start))
        units = [tuple(islice(fresh, cache.unit_pages)) for _ in range(first, cache.units_for(end))]
        if units:
            sliding.append(SlidingPages(index, first, tuple(units)))
    new_pages = tuple(islice(fresh, max(pages_for(end) - pages_for(reached), 0)))
    return structs.replace(chunk, new_pages=new_pages, sliding=tuple(sliding))


def _largest_plan(config: RankConfig, rows: int, drafts: int) -> Plan:
    """Every slot samples. One fills a context with drafts, all in one page; the rest cost less."""
    context, slots = config.max_model_len, min(config.settings.max_num_seqs, rows)
    drafts = min(drafts, rows - slots, context - 1)
    lengths, paging = [context - drafts] + [1] * (slots - 1), config.paging()
    opens = tuple(
        NewSequence(slot, (0,) * length, length, _EVERY_OPERATION)
        for slot, length in enumerate(lengths)
    )
    chunks = [Chunk(0, lengths[0] - 1, 1 + drafts, True, drafts=(0,) * drafts)]
    chunks += (Chunk(slot, 0, 1, True) for slot in range(1, slots))
    chunks = [with_pages(chunk, paging, 0, repeat(0)) for chunk in chunks]
    size, spare = min(PAGE_TOKENS, lengths[0]), rows - slots - drafts
    chunks += (Chunk(0, 0, min(size, left), False) for left in range(spare, 0, -size))
    return Plan(0, opens=opens, chunks=tuple(chunks))
