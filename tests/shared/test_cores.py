import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest

from shared import cores


@pytest.fixture
def party(tmp_path):
    """Makes parties to twelve cores, which see nobody outside the test."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(cores.CoreShare(12, tmp_path)))


@pytest.fixture
def look(monkeypatch):
    """Asks a party for its threads, some seconds after the last time."""
    now = time.monotonic()

    def threads(share, after=1.0):
        nonlocal now
        now += after
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now)
            return share.threads()

    return threads


def test_whoever_works_alone_gets_every_core(party, look):
    me, _idle = party(), party()
    with me.working():
        assert look(me) == 12


def test_busy_parties_get_equal_parts_and_never_none(party, look):
    me, parts = party(), []
    with ExitStack() as stack:
        for _ in range(13):
            stack.enter_context(party().working())
            parts.append(look(me))
    assert parts == [6, 4, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1]
    assert look(me) == 12


def test_a_party_is_busy_until_its_outermost_block_ends(party, look):
    me, other = party(), party()
    with other.working():
        with pytest.raises(KeyError), other.working():
            raise KeyError
        assert look(me) == 6
    assert look(me) == 12


def test_one_look_into_the_gap_between_a_rivals_steps_changes_nothing(party, look):
    me, other = party(), party()
    with other.working():
        assert look(me) == 6
    assert look(me, after=0.01) == 6
    assert look(me, after=0.01) == 12


def test_a_party_pinned_to_other_cores_is_no_rival(party, look, monkeypatch):
    me = party()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1000})
    with party().working():
        assert look(me) == 12


def test_a_killed_process_gives_its_part_back(party, look, tmp_path):
    script = (
        "import sys; from shared import cores\n"
        "with cores.CoreShare(12, sys.argv[1]).working(): print(flush=True); sys.stdin.read()"
    )
    me, pipe = party(), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=pipe, stdout=pipe
    ) as rival:
        rival.stdout.readline()
        assert look(me) == 6
        rival.kill()
    assert look(me) == 12


def test_the_environment_fixes_the_count(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_NUM_THREADS", "37")
    assert cores.threads() == 37
    for wrong in "0", "-2", "many":
        monkeypatch.setenv("SPLITSERVE_NUM_THREADS", wrong)
        with pytest.raises(ValueError, match="SPLITSERVE_NUM_THREADS"):
            cores.threads()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups_above(tmp_path, files, expected):
    for name, text in {"membership": "0::/a/b", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path, tmp_path / "membership") == expected
