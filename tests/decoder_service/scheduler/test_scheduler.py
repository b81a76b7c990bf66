import pytest

from decoder_service.plan import SamplerSpec
from decoder_service.scheduler.scheduler import TooLargeError
from decoder_service.scheduler.sequence import WaitReason
from tests.support.scheduler_rig import Rig, spans
from tests.support.simulation import alone, outcome


def test_a_long_prompt_is_chunked_and_a_later_stream_still_gets_a_token_each_step():
    rig = Rig(step_tokens=16)
    rig.add(text=99)
    rig.add(text=0)
    assert [spans(rig.step()) for _ in range(2)] == [[(0, 15), (0, 1)], [(15, 15), (1, 1)]]


@pytest.mark.parametrize(("mixed_prefill_tokens", "tokens"), [(8, 9), (None, 63)])
def test_a_prompt_takes_shorter_steps_only_while_a_stream_runs(mixed_prefill_tokens, tokens):
    rig = Rig(mixed_prefill_tokens=mixed_prefill_tokens)
    rig.add(text=0, answer=2)
    rig.add(text=299)
    assert [rig.step().chunks[-1].count for _ in range(3)] == [63, tokens, 64]


def test_prefill_runs_up_to_the_first_row_that_is_not_ready():
    rig = Rig()
    rig.add(text=4, picture=1)
    assert spans(rig.step()) == [(0, 4)]
    assert rig.step() is None
    assert rig.scheduler.waits() == {WaitReason.ENCODER: 1}
    rig.encode(rows=6)
    assert spans(rig.step()) == [(4, 6)]
    rig.encode()
    assert spans(rig.step()) == [(10, 11)]


def test_an_item_is_held_only_until_its_rows_are_in_kv_and_then_stays_cached():
    rig = Rig()
    sequence = rig.add(picture=1)
    rig.step()
    rig.encode()
    assert (rig.blocks.held, rig.blocks.cached) == (4, 0)
    loaded = rig.step().loads[0].item
    assert not sequence.finished
    assert (rig.blocks.held, rig.blocks.cached) == (0, 4)
    assert rig.step().drops == (loaded,)


def test_sequences_share_one_encode_which_stops_when_the_last_one_leaves():
    rig = Rig()
    first, second = rig.add(picture=1), rig.add(picture=1, text=9)
    rig.step()
    rig.scheduler.remove(first)
    assert (len(rig.blocks.encoding), rig.blocks.held) == (1, 4)
    rig.scheduler.remove(second)
    assert (len(rig.blocks.encoding), rig.blocks.free) == (0, 8)


def test_eviction_takes_the_item_that_was_used_longest_ago():
    rig = Rig(prefix_cache=False)
    encoded = []
    for picture in (1, 2, 1, 3, 1, 2):
        rig.add(picture=picture)
        rig.step()
        encoded.append(bool(rig.blocks.encoding))
        rig.drain()
    assert encoded == [True, True, False, True, False, True]


def test_a_locked_block_is_quarantined_until_its_writer_lets_go():
    rig = Rig()
    sequence = rig.add(picture=1, rows=32)
    rig.step()
    rig.region.locked.add(0)
    rig.scheduler.remove(sequence)
    rig.add(picture=2, rows=32)
    rig.step()
    assert (rig.blocks.quarantined, rig.scheduler.waits()) == (1, {WaitReason.REGION: 1})
    rig.region.locked.clear()
    rig.scheduler.retry_quarantined()
    assert spans(rig.step()) == [(0, 4)]


def test_text_passes_a_wait_for_blocks_but_a_smaller_picture_does_not():
    rig = Rig()
    first, large = rig.add(picture=1), rig.add(picture=2, rows=32)
    small, text = rig.add(picture=3, rows=4), rig.add()
    rig.step()
    assert rig.scheduler.running == [first, text]
    assert large.wait == small.wait == WaitReason.REGION
    assert not large.pages and not large.held_items


def test_nobody_passes_a_wait_for_pages():
    rig = Rig(kv_pages=4)
    first = rig.add(text=20)
    rig.add(text=40, token=5)
    rig.add(text=1)
    rig.step()
    assert rig.scheduler.running == [first]
    assert rig.scheduler.waits() == {WaitReason.KV_CACHE: 2}


@pytest.mark.parametrize("scarce", [{"kv_pages": 2}, {"blocks": 4}, {"sequences": 1}], ids=str)
@pytest.mark.parametrize("priority", [-1, 0])
def test_only_a_higher_priority_takes_back_what_a_running_sequence_holds(scarce, priority):
    rig = Rig(**scarce)
    backlog = rig.add(picture=1)
    rig.step()
    chat = rig.add(picture=2, priority=priority)
    rig.step()
    assert rig.scheduler.running == [chat if priority < 0 else backlog]
    rig.drain()
    assert backlog.finished and chat.finished


def test_a_preempted_sequence_keeps_its_pages_and_its_token_while_a_step_is_in_flight():
    rig = Rig(kv_pages=1)
    backlog = rig.add()
    in_flight = rig.scheduler.plan()
    rig.add(priority=-1)
    assert rig.scheduler.plan() is None
    assert backlog.pages and rig.scheduler.preemptions == 1
    rig.complete(in_flight)
    assert not backlog.pages and backlog.generated == 1
    rig.drain()
    assert outcome(backlog) == alone(backlog)


def test_a_step_is_planned_before_its_input_is_known_and_a_stop_discards_its_token():
    rig = Rig()
    sequence = rig.add()
    first, second = rig.scheduler.plan(), rig.scheduler.plan()
    assert spans(second) == [(5, 1)] and second.chunks[0].token is None
    rig.complete(first)
    rig.scheduler.remove(sequence)
    assert rig.complete(second).samples == []
    assert sequence.length == 6


def test_running_sequences_are_spread_over_the_stages():
    rig = Rig(microbatches=2)
    for _ in range(4):
        rig.add()
    slots = [{chunk.slot for chunk in rig.scheduler.plan().chunks} for _ in range(3)]
    assert slots == [{0, 1}, {2, 3}, {0, 1}]


@pytest.mark.parametrize(
    ("second", "cached_tokens"),
    [
        ({}, 48),
        ({"picture": 2}, 16),
        ({"salt": b"other"}, 0),
        ({"sampler": SamplerSpec(prompt_logprobs=0)}, 0),
    ],
    ids=["same", "another picture", "another salt", "scored prompt"],
)
def test_a_prefix_hit_covers_only_what_is_the_same(second, cached_tokens):
    rig = Rig()
    prompt = {"text": 20, "picture": 1, "rows": 28}
    rig.add(**prompt)
    rig.drain()
    sequence = rig.add(**prompt | second)
    rig.drain()
    assert sequence.cached_tokens == cached_tokens


def test_a_prefix_hit_that_covers_an_evicted_item_needs_no_encoding():
    rig = Rig()
    for picture in (1, 2):
        rig.add(picture=picture, rows=28)
        rig.drain()
    rig.add(picture=1, rows=28)
    assert spans(rig.step()) == [(32, 1)]
    assert not rig.blocks.encoding


def test_a_sequence_that_keeps_crashing_runs_alone_until_it_makes_a_token():
    rig = Rig()
    rig.add()
    suspect = rig.add()
    suspect.crashes = 2
    assert [chunk.slot for chunk in rig.step().chunks] == [suspect.slot]
    assert len(rig.step().chunks) == 2


@pytest.mark.parametrize(
    ("fits", "too_large", "pool"),
    [
        ({"picture": 1, "rows": 32}, {"picture": 1, "rows": 33}, WaitReason.REGION),
        ({"answer": 508}, {"answer": 509}, WaitReason.KV_CACHE),
    ],
)
def test_what_could_never_fit_is_refused_at_once(fits, too_large, pool):
    rig = Rig()
    with pytest.raises(TooLargeError) as refusal:
        rig.add(**too_large)
    assert refusal.value.pool == pool
    sequence = rig.add(**fits)
    rig.drain()
    assert sequence.finished
