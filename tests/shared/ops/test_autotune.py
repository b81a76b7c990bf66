"""Candidates are proved in a child process, and whatever they do there, the caller goes on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from shared.device import open_device
from shared.device.lock import DeviceLock
from shared.ops import load_ops
from shared.ops.autotune import PLAIN, autotune, tuner
from tests.support.planted_candidates import REASONS, PlantedTrial

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SPLITSERVE_CACHE_DIR", str(tmp_path))
    return tmp_path / "autotune"


@pytest.fixture
def children(monkeypatch):
    """The ids of those that have been started. None may outlive the test."""
    pids = []

    class Counted(tuner.TrialProcess):
        def __init__(self, place):
            super().__init__(place)
            pids.append(self._process.pid)

    monkeypatch.setattr(tuner, "TrialProcess", Counted)
    yield pids
    assert not any(map(psutil.pid_exists, pids))


def tune(*trials, budget_s=300, kind=None, **limits):
    device = open_device(CPU)
    device.kind = kind or device.kind
    return autotune(device, load_ops(CPU), trials, budget_s, **limits)


def answer_in_process(monkeypatch, answer):
    child = SimpleNamespace(measure=lambda _, *form: answer(*form), close=lambda: None)
    monkeypatch.setattr(tuner, "TrialProcess", lambda _: child)


def reasons(result):
    return {candidate.name: candidate.reason for candidate in result.dropped}


@pytest.mark.ci
def test_each_planted_candidate_is_dropped_and_the_rest_go_on(children, caplog):
    first, second = tune(
        PlantedTrial((*REASONS, "faster")), PlantedTrial(("ends", "hangs", "faster")), candidate_s=3
    )
    assert first.kept == second.kept == "faster" and first.speedup > 1
    assert list(reasons(first)) == list(REASONS) and list(reasons(second)) == ["ends", "hangs"]
    for name, reason in REASONS.items():
        assert reasons(first)[name].startswith(reason)
        assert f"Dropped {name} for a planted sum: it {reason}" in caplog.text
    assert len(children) == 3  # what has cost a child gets no second one


def test_ranks_that_start_at_once_share_one_child_and_a_later_start_has_none(children):
    trials = PlantedTrial(("other bits", "faster")), PlantedTrial(("slower",), plain="faster")
    with ThreadPoolExecutor(3) as ranks:
        results = set(ranks.map(lambda _: tune(*trials), range(3)))
    assert results == {tune(*trials)} and len(children) == 1
    faster, slower = results.pop()
    assert (faster.kept, reasons(faster)) == ("faster", {"other bits": REASONS["other bits"]})
    assert (slower.kept, slower.speedup, slower.dropped) == (PLAIN, 1, ())


def test_the_budget_bounds_a_start_and_a_child_that_never_began_is_not_cached(children, cache):
    began = time.monotonic()
    (result,) = tune(PlantedTrial(("faster",), plain="hangs"), budget_s=0.5)
    assert time.monotonic() - began < 20  # a candidate alone may take 30 s
    assert (result.kept, reasons(result)) == (PLAIN, {"faster": "was not tried in time"})
    assert not list(cache.glob("*.json"))


def test_a_later_start_does_not_pay_for_what_the_first_had_no_time_for(monkeypatch, cache):
    now, asked = [0.0], []

    def answer(name, timeout_s):
        asked.append(name)
        now[0] += timeout_s if name == "slow" else 0
        return 1.0

    answer_in_process(monkeypatch, answer)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=float))
    trials = PlantedTrial(("slow",)), PlantedTrial(("faster",))
    results = tune(*trials, budget_s=10)
    assert reasons(results[1]) == {"faster": "was not tried in time"}
    assert tune(*trials) == results and asked == [PLAIN, "slow"]

    # Another device, another trial or a damaged file is no hit.
    tune(trials[1], kind="another")
    tune(PlantedTrial(("slower",)))
    for path in cache.glob("*.json"):
        path.write_text('{"subject": ')
    tune(trials[1])
    assert asked[2:] == [PLAIN, "faster", PLAIN, "slower", PLAIN, "faster"]


@pytest.mark.ci
def test_a_plain_form_that_fails_keeps_no_candidate_and_is_not_cached(children, cache):
    trials = [PlantedTrial(("faster",), plain) for plain in ("raises", "ends", "slower")]
    raised, ended, later = tune(*trials)
    assert raised.kept == ended.kept == later.kept == PLAIN
    assert REASONS["raises"] in reasons(raised)["faster"]
    assert REASONS["ends"] in reasons(ended)["faster"]
    assert len(children) == 1 and not list(cache.glob("*.json"))


def test_a_cache_that_cannot_be_written_is_done_without(cache, caplog):
    cache.write_text("a file where the folder should be")
    assert tune(PlantedTrial(), budget_s=0.1)[0].kept == PLAIN
    assert "set SPLITSERVE_CACHE_DIR" in caplog.text


def test_a_process_that_measures_its_memory_need_not_wait_for_all_the_trials(monkeypatch, tmp_path):
    """Or the encoder's minute and the decoder's would come one after the other."""
    device, lock = open_device(CPU), DeviceLock("test", tmp_path)
    begun, measured, seen = threading.Event(), threading.Event(), []

    def answer(name, timeout_s):
        begun.set()
        seen.append(measured.wait(0.1))
        return 1.0

    def measure():
        begun.wait(60)
        with lock.exclusive():
            measured.set()

    answer_in_process(monkeypatch, answer)
    device.loading = lock.shared
    with ThreadPoolExecutor(1) as other:
        other.submit(measure)
        autotune(device, load_ops(CPU), [PlantedTrial((str(i),)) for i in range(20)], 60)
    assert not seen[0] and seen[-1]
