from collections import Counter

import pytest

from decoder_service.scheduler.admission import Admission
from decoder_service.scheduler.prefixes import SharedPrefills
from decoder_service.scheduler.sequence import Sequence
from decoder_service.scheduler.sliding import SlidingTable
from tests.support.simulation import Simulation

EVENTS = [
    "answers",
    "cancels",
    "crashes",
    "drafts after a prefix hit",
    "drafts cancelled",
    "drafts past a token in flight",
    "drafts preempted",
    "failed encodes",
    "followers",
    "hints accepted",
    "hints rejected",
    "joins",
    "leaders cancelled",
    "leaders preempted",
    "n-grams accepted",
    "n-grams rejected",
    "overdrafts",
    "preemptions",
    "prefix hits",
    "quarantines",
    "scores from a cache",
    "scores from a leader",
    "shared items",
    "tokens after a stop",
]


def simulate(seeds, *kinds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed, kinds).run()
        except Exception as error:
            error.add_note(
                f"to repeat: tests.support.simulation.Simulation({seed=}, {kinds=}).run()"
            )
            raise
    return seen


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.long)], ids=str
)
def test_every_sequence_ends_with_the_answer_it_has_alone(seeds):
    seen = simulate(seeds)
    assert all(seen[event] >= 10 for event in EVENTS), seen


@pytest.mark.parametrize(
    ("kinds", "seeds"),
    [
        ("window state", range(20)),
        ("window", range(500, 515)),
        *(pytest.param(kinds, range(40), marks=pytest.mark.ci) for kinds in ("window", "state")),
        *(
            pytest.param(kinds, range(40, 500), marks=pytest.mark.long)
            for kinds in ("window", "state", "window state")
        ),
    ],
    ids=str,
)
def test_so_it_does_with_windows_and_saved_states(seeds, kinds):
    seen = simulate(seeds, *kinds.split())
    events = "answers", "crashes", "followers", "preemptions", "prefix hits", "slides"
    assert all(seen[event] >= 5 for event in events), seen
    assert (seen["drafts in a window"] >= 5) == (kinds == "window"), seen


def test_the_simulation_catches_drafts_without_their_pages(monkeypatch):
    monkeypatch.setattr(Admission, "make_room", lambda self, sequence, drafts: drafts)
    with pytest.raises(IndexError):
        simulate(range(20))


@pytest.mark.parametrize("kind", ["window", "state"])
def test_the_simulation_catches_pages_that_slide_out_in_flight(monkeypatch, kind):
    release_unused = Admission.release_unused

    def early(self, sequence):
        for table in sequence.sliding:
            self.pages.release(table.slide(sequence.planned), table.cache.kind)
        sliding, sequence.sliding = sequence.sliding, sequence.sliding * (not sequence.in_flight)
        release_unused(self, sequence)
        sequence.sliding = sliding

    monkeypatch.setattr(Admission, "release_unused", early)
    with pytest.raises(AssertionError, match="freed in flight"):
        simulate(range(20), kind)


@pytest.mark.parametrize("kind", ["window", "state"])
def test_the_simulation_catches_pages_that_never_slide_out(monkeypatch, kind):
    monkeypatch.setattr(SlidingTable, "slide", lambda *_: [])
    with pytest.raises(AssertionError, match="more pages than"):
        simulate(range(20), kind)


@pytest.mark.parametrize("kind", ["window", "state"])
def test_the_simulation_catches_a_hit_without_the_units_before_it(monkeypatch, kind):
    monkeypatch.setattr(SlidingTable, "longest_hit", lambda self, pool, keys, count: count)
    with pytest.raises((AssertionError, LookupError, ValueError)):  # stale pages, or none
        simulate(range(20), kind)


def test_the_simulation_catches_a_state_that_is_read_in_the_step_that_saves_it(monkeypatch):
    resume = SharedPrefills.resume

    def all_join(self, shares, pool):
        waiting = list(self.followers)
        assert not list(resume(self, shares, pool))
        return [follower for follower in waiting if follower.leader is None]

    monkeypatch.setattr(SharedPrefills, "resume", all_join)
    with pytest.raises(AssertionError, match="a stale window or state"):
        simulate(range(20), "state")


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
        SharedPrefills,
        "resume",
        lambda self, shares, pool: resume(self, dict.fromkeys(shares, 999), pool),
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
