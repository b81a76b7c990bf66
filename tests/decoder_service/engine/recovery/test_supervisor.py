"""When the supervisor gives up, on a clock that the faults move."""

import asyncio
from types import SimpleNamespace

import pytest

from decoder_service.engine.recovery import supervisor
from decoder_service.engine.recovery.supervisor import CRASHES_BEFORE_FAILURE
from decoder_service.executor import PipelineError
from decoder_service.executor.hosts.group import HostGroup
from splitserve.protocol.errors import SplitserveError, StartupError

HOUR = 3600


class OutlivedError(Exception):
    pass


def supervise(monkeypatch, crashes, apart_s, tokens=0, start_fails=False):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(supervisor, "time", clock)
    left = iter(range(crashes))

    def fail(error):
        clock.now += apart_s
        raise OutlivedError if next(left, None) is None else error

    async def run():
        loop.tokens_sampled += tokens
        fail(PipelineError("It died."))

    async def start():
        if start_fails:
            fail(StartupError("No memory."))

    scheduler = SimpleNamespace(pages=SimpleNamespace(total=1))
    loop = SimpleNamespace(run=run, forget_ranks=list, tokens_sampled=0, scheduler=scheduler)
    pipeline = SimpleNamespace(start=start, build="", kv_pages=1)
    asyncio.run(supervisor.Supervisor(loop, pipeline, HostGroup(1), 0).run())


@pytest.mark.parametrize("apart_s", [1, 24 * HOUR])
def test_failed_starts_end_the_server_however_long_each_takes(monkeypatch, apart_s):
    with pytest.raises(SplitserveError, match=r"failed 10 starts\. No memory"):
        supervise(monkeypatch, 100, apart_s, start_fails=True)


@pytest.mark.parametrize("apart_s", [1, 600])
def test_crashes_without_a_token_end_the_server(monkeypatch, apart_s):
    with pytest.raises(SplitserveError, match=r"crashed 40 times in a row\. It died"):
        supervise(monkeypatch, 100, apart_s)


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param((9 * CRASHES_BEFORE_FAILURE, 1), id="nine fatal requests"),
        pytest.param((100, 1, 1), id="with tokens between"),
        pytest.param((100, 24 * HOUR), id="idle, and seldom"),
    ],
)
def test_other_crashes_do_not(monkeypatch, faults):
    with pytest.raises(OutlivedError):
        supervise(monkeypatch, *faults)
