from collections import Counter

import pytest

from decoder_service.scheduler.admission import Admission
from decoder_service.scheduler.prefixes import SharedPrefills
from decoder_service.scheduler.sequence import Sequence
from tests.support.simulation import Simulation

EVENTS = [
    "answers",
    "cancels",
    "crashes",
    "failed encodes",
    "followers",
    "joins",
    "leaders cancelled",
    "leaders preempted",
    "overdrafts",
    "preemptions",
    "prefix hits",
    "quarantines",
    "scores from a cache",
    "scores from a leader",
    "shared items",
]


def simulate(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"to repeat: tests.support.simulation.Simulation(seed={seed}).run()")
            raise
    return seen


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.long)], ids=str
)
def test_every_sequence_ends_with_the_answer_it_has_alone(seeds):
    seen = simulate(seeds)
    assert all(seen[event] >= 10 for event in EVENTS), seen


def test_the_simulation_catches_pages_freed_in_flight_and_prints_its_seed(monkeypatch):
    monkeypatch.setattr(Admission, "_release_when_idle", Admission._release)
    with pytest.raises(AssertionError, match=r"(?s)freed in flight.*seed=\d+"):
        simulate(range(20))


def test_the_simulation_catches_a_prefix_key_that_leaves_out_the_media(monkeypatch):
    hash_pages = Sequence._hash_pages

    def hash_text(sequence, keys, count):
        media, sequence.media = sequence.media, ()
        hash_pages(sequence, keys, count)
        sequence.media = media

    monkeypatch.setattr(Sequence, "_hash_pages", hash_text)
    with pytest.raises(AssertionError):
        simulate(range(100))


def test_the_simulation_catches_a_chunk_that_cuts_a_span(monkeypatch):
    monkeypatch.setattr(Sequence, "uncut", lambda _, count: count)
    with pytest.raises(AssertionError, match="a span was cut"):
        simulate(range(20))


def test_the_simulation_catches_a_follower_that_starts_before_its_pages_are_filled(monkeypatch):
    resume = SharedPrefills.resume
    monkeypatch.setattr(
        SharedPrefills, "resume", lambda self, shares: resume(self, dict.fromkeys(shares, 999))
    )
    with pytest.raises((AssertionError, KeyError)):  # it reads stale KV, or none
        simulate(range(20))


def test_the_simulation_catches_a_follower_that_outlives_its_leader(monkeypatch):
    monkeypatch.setattr(Admission, "_release", Admission._release_one)
    with pytest.raises(AssertionError):
        simulate(range(20))


def test_the_simulation_catches_scores_from_a_leader_that_has_others(monkeypatch):
    monkeypatch.setattr(SharedPrefills, "_may_follow", lambda _, s, other, n: other.order < s.order)
    with pytest.raises(AssertionError):
        simulate(range(50))


def test_the_simulation_catches_a_scheduler_that_never_preempts(monkeypatch):
    monkeypatch.setattr(Admission, "_preempt_for", lambda *_: False)
    with pytest.raises(AssertionError, match="never ended"):
        simulate(range(20))
