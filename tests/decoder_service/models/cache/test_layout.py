from itertools import pairwise

import pytest
import torch
from msgspec import structs

from decoder_service.models.cache.layout import lay_out
from decoder_service.models.cache.shapes import KVShape, SharedKV, StateShape
from decoder_service.models.cache.storage import Caches
from decoder_service.models.config.reader import read_spec
from decoder_service.plan import Sample, StepResult
from decoder_service.scheduler.blocks import BlockPool, NoRegion
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.scheduler.sequence import Sequence
from shared.ops import load_ops
from tests.support.ranks import starts

# google/gemma-3-4b-it, whose config leaves its 4 KV heads of 256 to the defaults.
GEMMA_4B = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}
FULL, WINDOW = KVShape(2, 16), KVShape(3, 24, window=40)
STATE = StateShape(((3, 70), (5, 600)))


def most_pages_held(config, prompt, tokens):
    """By the real scheduler, with room to spare and as many steps in flight as it may have."""
    limits = SchedulerLimits(
        step_tokens=config.settings.max_num_batched_tokens,
        sequences=1,
        kv_pages=tokens,
        paging=config.paging(),
    )
    scheduler = Scheduler(limits, BlockPool(0, 16, NoRegion()))
    scheduler.add(sequence := Sequence((1,) * prompt, tokens))
    plans, most = [], 0
    while sequence.length < tokens:
        while len(plans) < config.depth and (plan := scheduler.plan()):
            plans.append(plan)
        most, plan = max(most, scheduler.pages.held), plans.pop(0)
        samples = tuple(Sample(chunk.slot, 1) for chunk in plan.chunks if chunk.samples)
        scheduler.complete(StepResult(plan.step, samples))
    return most


@pytest.mark.parametrize("flags", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_at_32000_tokens_gemma_3_takes_under_a_quarter_of_a_whole_cache(tiny, flags):
    spec = read_spec(GEMMA_4B)
    whole = 32_000 * 34 * 2 * 4 * 256 * 2  # tokens, layers, K and V, heads, their size, bfloat16

    def taken(spec):
        ranks = [
            structs.replace(config, spec=spec, dtype="bfloat16", max_model_len=32_000)
            for config in starts(tiny, **flags)
        ]
        pages = most_pages_held(ranks[0], prompt=31_900, tokens=32_000)
        assert pages <= ranks[0].paging().pages_to_run(32_000)  # which the budget counts on
        return pages * sum(config.cache_layout().page_bytes for config in ranks)

    assert whole * 5 / 34 < taken(spec) < whole / 4
    assert taken(structs.replace(spec, windows=(None,) * 34)) == whole


def test_every_rank_has_the_same_units_and_no_two_layers_share_a_byte():
    ranks = [{0: WINDOW, 1: WINDOW, 2: STATE}, {3: FULL, 4: WINDOW, 5: FULL, 6: STATE, 7: STATE}]
    layouts = [lay_out(ranks, rank, itemsize=2, context=100) for rank in (0, 1)]
    window, state = layouts[0].sliding
    assert layouts[1].sliding == (window, state)
    assert (window.lookback, window.unit_pages, state.unit_pages) == (39, 2, 6)
    for layout in layouts:
        kinds = (layout.full.values(), 1), (layout.window.values(), 2), (layout.state, 6)
        for places, pages in kinds:
            assert all(p.page < pages and not p.start % 64 for p in places)
            assert all(a.page < b.page or a.stop <= b.start for a, b in pairwise(places))
    assert [place.stop - place.start for place in layouts[0].state] == [320] * 3 + [2432] * 5


@pytest.mark.parametrize(
    ("shapes", "context", "slides"),
    [
        ((WINDOW, FULL), 41, True),
        ((WINDOW,), 41, True),
        ((WINDOW, FULL), 40, False),
        ((WINDOW, FULL, FULL, FULL), 41, False),
        ((FULL,), 41, False),
    ],
)
def test_a_window_slides_only_where_that_saves_memory(shapes, context, slides):
    layout = lay_out([dict(enumerate(shapes))], 0, itemsize=4, context=context)
    assert bool(layout.sliding) == bool(layout.window) == slides
    assert len(layout.full) + len(layout.window) == len(shapes)


def test_each_mixer_gets_its_part_of_the_pool_and_its_page_table():
    shapes = {0: WINDOW, 1: STATE, 2: FULL, 3: WINDOW, 4: SharedKV(3), 5: STATE, 6: None}
    layout, offsets = lay_out([shapes], 0, itemsize=4, context=100), torch.arange(16)[None]
    given = Caches(layout, load_ops(torch.device("cpu")), 3, torch.float32).of_layers(offsets)
    assert [given[layer][1] for layer in (0, 2, 3, 4)] == [1, 0, 2, 2]
    assert given[4][0] is given[3][0] and given[6][0] is None
    convolution, heads = given[5][0]
    assert (convolution.offsets.tolist(), convolution.floats) == ([[8, 9, 10]], 70)
    assert (heads.offsets.tolist(), heads.floats) == ([[11, 12, 13, 14, 15]], 600)
    given[2][0].data[1] = 1
    assert heads.memory.view(3, -1).any(1).tolist() == [False, True, False]
