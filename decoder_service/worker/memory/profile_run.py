"""The largest step that a rank can be given, run once so that its memory can be measured."""

import dataclasses
from contextlib import closing

from torch import Tensor

from decoder_service.models.layer import new_caches
from decoder_service.models.shard import Split
from decoder_service.models.transformer import LOGIT_ROWS, Transformer
from decoder_service.models.weights import Weights
from decoder_service.plan import Chunk, NewSequence, SamplerSpec
from decoder_service.worker.inputs import InputBatch
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.sampling.truncation import truncate
from decoder_service.worker.sequence import SequenceState
from shared.model.paging import PAGE_TOKENS, pages_for
from shared.ops import Ops


def profile_run(config: RankConfig, weights: Weights, inputs: InputBatch, ops: Ops) -> None:
    """One layer is enough, since all use the same buffers. It leaves nothing behind."""
    spec, shard = config.spec, config.shard
    weights = dataclasses.replace(weights, layers=weights.layers[:1])
    caches = new_caches(spec, shard, ops, 1, weights.dtype)
    model = Transformer(spec, shard, weights, caches, inputs.rows, inputs.angles, ops, _gather)
    blank = SequenceState(NewSequence(0, (), 0, SamplerSpec()), 0)
    count = inputs.place(_chunks(inputs.max_rows, config.max_model_len), {0: blank})
    inputs.clear(0)
    with closing(model):
        for buffer in (model.hidden, *model.features.values()):
            buffer.zero_()
        model.forward(count, deep=True)
        if shard.last:
            # The sampler keeps a copy of each row that it is to score.
            logits = model.logits([0] * min(LOGIT_ROWS, count)).clone()
            if logits.is_cuda:
                truncate(logits, [SamplerSpec(temperature=1, top_p=0.5)] * len(logits))


def _chunks(rows: int, context: int) -> tuple[Chunk, ...]:
    """One row sees a whole context, which lies in a single page. The others cost less time."""
    longest = Chunk(0, context - 1, 1, False, new_pages=(0,) * pages_for(context))
    size = min(PAGE_TOKENS, context)
    rest = (Chunk(0, 0, min(size, left), False) for left in range(rows - 1, 0, -size))
    return (longest, *rest)


def _gather(matrix: Tensor, split: Split) -> None:
    """Takes the memory of a real gather. The other ranks may be waiting for the device's lock."""
    if len(split.shares) > 1:
        matrix.copy_(matrix.new_zeros(2, *matrix.shape)[0])
