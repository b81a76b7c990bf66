import asyncio
import math
from types import SimpleNamespace

import pytest

from decoder_service.engine.pacer import BURST, REPLIES_PER_SECOND, ReplyPacer


def flushes(streams, steps_per_second, steps):
    """For each step, the streams that it flushed, on a clock that only the steps move."""

    async def run():
        pacer, done = ReplyPacer(), []
        request = SimpleNamespace(flush=lambda stream: done[-1].append(stream))
        for step in range(steps):
            asyncio.get_running_loop().time = lambda step=step: step / steps_per_second
            done.append([])
            for stream in range(streams):
                pacer.add(stream, request)
            pacer.release()
        return done

    return asyncio.run(run())


@pytest.mark.parametrize(("streams", "steps_per_second"), [(1, 2000), (16, 200), (256, 15)])
def test_below_the_rate_each_token_goes_out_with_its_step(streams, steps_per_second):
    assert flushes(streams, steps_per_second, 1000) == [list(range(streams))] * 1000


def test_above_the_rate_the_streams_take_turns():
    steps = flushes(256, 100, 101)
    assert sum(map(len, steps)) == pytest.approx(BURST + REPLIES_PER_SECOND, abs=1)
    round_steps = math.ceil(256 / REPLIES_PER_SECOND * 100)
    for start in range(len(steps) - round_steps):
        assert len(set().union(*steps[start : start + round_steps])) == 256


def test_what_waits_goes_out_though_no_step_follows():
    async def run():
        pacer, done = ReplyPacer(), asyncio.Queue()
        for stream in range(2 * BURST):
            pacer.add(stream, SimpleNamespace(flush=done.put_nowait))
        pacer.release()
        assert done.qsize() == BURST
        async with asyncio.timeout(60):
            return [await done.get() for _ in range(2 * BURST)]

    assert asyncio.run(run()) == list(range(2 * BURST))
