import gc
import tracemalloc

import pytest

from decoder_service.plan import SamplerSpec, Score
from decoder_service.scheduler import scores
from decoder_service.scheduler.sequence import PlaceholderRange, Placement, Sequence, WaitReason
from tests.support.scheduler_rig import Rig, spans
from tests.support.simulation import ROW_TOKEN, alone, outcome


def right(*sequences):
    return all(s.finished and outcome(s) == alone(s) for s in sequences)


def scored(alternatives=0):
    return SamplerSpec(prompt_logprobs=alternatives)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_hold_one_prompt_and_join_the_step_that_ends_it(prefix_cache):
    rig = Rig(prefix_cache=prefix_cache)
    choices = rig.choices(3, text=99, answer=1)
    assert spans(rig.step()) == [(0, 64)]
    assert rig.scheduler.pages.held == 6 + 3
    assert spans(rig.step()) == [(64, 36), (96, 4), (96, 4)]
    assert right(*choices)
    assert [choice.cached_tokens for choice in choices] == [0, 96, 96]
    assert choices[2].prompt is choices[0].prompt


@pytest.mark.parametrize(
    ("limits", "second", "rows"),
    [({}, {}, 54), ({}, {"salt": b"other"}, 102), ({"prefix_cache": False}, {}, 102)],
    ids=["alike", "another salt", "no prefix cache"],
)
def test_requests_that_arrive_together_share_what_the_cache_would_give_them(limits, second, rows):
    rig = Rig(**limits)
    both = rig.add(text=50, answer=1), rig.add(text=50, answer=1, **second)
    rig.drain()
    assert right(*both) and rig.rows == rows


def test_an_urgent_request_never_waits_for_a_less_urgent_one():
    rig = Rig()
    rig.add(text=199)
    rig.step()
    urgent, later = rig.add(text=199, priority=-1), rig.add(text=199)
    assert spans(rig.step()) == [(64, 63), (64, 1)]
    assert later.leader is urgent


def test_followers_hold_no_blocks_for_a_shared_picture_and_count_as_waiting_for_it():
    rig = Rig()
    first, *others = rig.choices(3, picture=1, rows=28)
    rig.step()
    assert first.held_items and not any(other.held_items for other in others)
    assert rig.scheduler.waits() == {WaitReason.ENCODER: 3}


@pytest.mark.parametrize("in_flight", [False, True])
def test_when_the_first_choice_is_cancelled_the_next_leads_from_where_it_got(in_flight):
    rig = Rig()
    first, *others = rig.choices(3, text=199, answer=1)
    rig.step()
    plan = rig.scheduler.plan() if in_flight else None
    rig.scheduler.remove(first)
    if plan:
        rig.complete(plan)
    assert spans(rig.step()) == [(64, 64)]
    assert others[1].leader is others[0]
    rig.drain()
    assert right(*others) and not rig.scheduler.preemptions


def test_a_leader_that_loses_its_blocks_takes_its_followers_back_to_the_queue():
    rig = Rig()
    choices = rig.choices(3, picture=1, rows=28, answer=1)
    rig.step()
    urgent = rig.add(picture=2, rows=28, token=5, priority=-1)
    rig.step()
    assert rig.scheduler.running == [urgent] and rig.scheduler.preemptions == 1
    rig.drain()
    assert right(*choices)


def test_a_long_chain_of_followers_survives_its_head():
    rig = Rig(sequences=1100, kv_pages=2300, step_tokens=1)
    chain = [rig.add(text=16 * pages) for pages in range(1, 1101)]
    rig.step()
    assert chain[-1].leader is chain[-2]
    rig.scheduler.remove(chain[0])
    assert not rig.scheduler.running


def test_a_follower_starts_before_a_two_way_span_that_crosses_the_last_shared_page():
    rig = Rig()
    media = (Placement(b"1", (PlaceholderRange(20, 0, 16, whole=True),)),)
    first = Sequence((*[2] * 20, *[ROW_TOKEN] * 16, 3), 38, media=media)
    second = first.fork(SamplerSpec(choice=1), 38)
    rig.scheduler.add(first), rig.scheduler.add(second)
    rig.drain()
    assert right(first, second) and second.cached_tokens == 16


def test_no_follower_joins_the_step_of_a_sequence_that_keeps_crashing():
    rig = Rig()
    first, _ = rig.choices(2, text=20)
    first.crashes = 2
    assert spans(rig.step()) == [(0, 21)]


def test_answers_to_score_cost_one_prefill_and_keep_the_row_that_predicts_their_first_token():
    rig = Rig()
    prompt = Sequence((2,) * 64, 65)
    scorer = SamplerSpec(prompt_logprobs=1, scored_from=64)
    answers = [prompt.fork(scorer, 68, [token] * 3) for token in (5, 6, 7)]
    for answer in answers:
        rig.scheduler.add(answer)
    rig.drain()
    assert right(*answers) and rig.rows == 67 + 2 * (16 + 3)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("alternatives", "cached_tokens"), [(1, 48), (2, 48), (3, 0)])
def test_a_scored_prompt_takes_the_scores_of_a_prefix_that_has_enough_alternatives(
    together, alternatives, cached_tokens
):
    rig = Rig()
    first = rig.add(text=64, answer=1, sampler=scored(2))  # the token after page 3 differs
    if not together:
        rig.drain()
    second = rig.add(text=70, answer=1, sampler=scored(alternatives))
    rig.drain()
    assert right(first, second)
    assert second.cached_tokens == cached_tokens


@pytest.mark.parametrize("how", ["evicted", "forgotten", "reset"])
def test_scores_go_with_their_pages(how):
    rig = Rig(kv_pages=4)
    rig.add(text=50, answer=1, sampler=scored())
    rig.drain()
    assert len(rig.scheduler.pages.scores) == 3
    if how == "evicted":
        rig.add(text=50, answer=1, token=5)
        rig.drain()
    else:
        (rig.scheduler.pages.forget if how == "forgotten" else rig.scheduler.reset)()
    assert len(rig.scheduler.pages.scores) == 0


def test_the_score_cache_stays_within_its_bytes(monkeypatch):
    def fill():
        cache = scores.ScoreCache()
        for page in range(200):
            own = [
                Score(n / 3, 1000 + n, tuple((1000 + n + i, n / (i + 7)) for i in range(20)))
                for n in range(32)
            ]
            cache.store(b"%d" % page, 1, scores.ScoreSheet(range(1, 33), 20, own))
        return cache

    monkeypatch.setattr(scores, "SCORE_CACHE_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        cache = fill()
        gc.collect()  # which empties the free lists
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(cache) < 200 and 1 << 19 < held < 1 << 20
