import pytest

from shared.model.paging import CacheKind, Paging, SlidingCache
from tests.support.scheduler_rig import Rig, spans
from tests.support.simulation import alone

WINDOW = Paging((SlidingCache(16, 2, lookback=20),), lookahead=64)
STATE = Paging((SlidingCache(64, 5, lookback=1, recurrent=True),), lookahead=64)


def finish(rig, *sequences):
    rig.drain()
    for sequence in sequences:
        answer, _ = alone(sequence)  # up to an end token, which the rig passes
        assert sequence.finished and sequence.output[: len(answer)] == answer
    return [s.cached_tokens for s in sequences]


@pytest.mark.parametrize(
    ("paging", "kind", "counts"),
    [(WINDOW, CacheKind.WINDOW, {4, 6}), (STATE, CacheKind.STATE, {5})],
    ids=["window", "state"],
)
def test_between_its_steps_a_stream_holds_only_its_window_or_its_state(paging, kind, counts):
    rig, held = Rig(paging=paging), set()
    sequence = rig.add(text=40, answer=200)
    while rig.step() and not sequence.finished:
        held.add(rig.scheduler.pages.held_by_kind[kind])
    assert held == counts and finish(rig, sequence) == [0]
    assert rig.scheduler.pages.held_by_kind.total() == 0


@pytest.mark.parametrize(("paging", "hit"), [(WINDOW, 112), (STATE, 64)], ids=["window", "state"])
def test_a_hit_ends_at_any_page_of_a_window_but_only_at_a_saved_state(paging, hit):
    rig = Rig(paging=paging, kv_pages=64)
    finish(rig, rig.add(text=200))
    assert finish(rig, rig.add(text=120)) == [hit]


@pytest.mark.parametrize("paging", [WINDOW, STATE], ids=["window", "state"])
def test_in_a_small_pool_only_the_end_of_a_long_prompt_stays_to_be_hit(paging):
    def hit(text):
        rig = Rig(paging=paging, kv_pages=paging.pages_to_run(400))
        finish(rig, rig.add(text=390))
        return finish(rig, rig.add(text=text))

    assert (hit(390), hit(140)) == ([384], [0])


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_start_from_a_shared_state_in_the_step_after_it_is_saved(prefix_cache):
    rig = Rig(paging=STATE, step_tokens=200, prefix_cache=prefix_cache)
    choices = rig.choices(3, text=70)
    assert spans(rig.step()) == [(0, 64)]
    assert spans(rig.step()) == [(64, 7)] * 3
    assert finish(rig, *choices) == [0, 64, 64]


@pytest.mark.parametrize("paging", [WINDOW, STATE], ids=["window", "state"])
def test_the_longest_sequence_for_a_pool_is_the_last_that_fits(paging):
    for pages in range(60):
        tokens = paging.longest(pages)
        assert paging.pages_to_run(tokens) <= pages < paging.pages_to_run(tokens + 1)


def test_counts_in_pages_of_all_layers_add_up_and_keep_their_zeros():
    assert WINDOW.in_whole_pages([4, 0, 4, 22]) == [2, 0, 1, 7]
    assert STATE.in_whole_pages([4, 0, 4, 22]) == [4, 0, 4, 22]
