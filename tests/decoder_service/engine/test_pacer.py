import asyncio
import math
from types import SimpleNamespace

import httpx
import pytest

from decoder_service.api import serving
from decoder_service.engine.pacer import BURST, REPLIES_PER_SECOND, ReplyPacer
from splitserve import AsyncClient, join_replies
from splitserve.settings import DecoderSettings
from tests.support.calls import CHAT, chat_body, events, question
from tests.support.engines import running_engine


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


@pytest.mark.parametrize(("streams", "steps_per_second"), [(1, 2000), (16, 180), (256, 11)])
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


@pytest.mark.ci
def test_merging_changes_only_the_number_of_messages_in_both_protocols(tiny, monkeypatch):
    options = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 40, "ignore_eos": True}

    async def run():
        async with (
            running_engine(tiny, executor="inproc", prefix_cache=False) as engine,
            serving(engine, DecoderSettings(grpc_port=0, http_port=0)) as (address, url),
            httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http,
            AsyncClient(address) as client,
        ):

            async def ask():
                replies = [reply async for reply in client.generate(question("Hi", **options))]
                stream = await http.post(CHAT, json=chat_body("Hi", stream=True, **options))
                chunks = [event["choices"][0] for event in events(stream.text)]
                texts = ["", ""]
                for chunk in chunks:
                    texts[chunk["index"]] += chunk["delta"]["content"]
                return (join_replies(replies), texts), (len(replies), len(chunks))

            single = await ask()
            monkeypatch.setattr("decoder_service.engine.pacer.BURST", 0)
            return single, await ask()

    (single, single_counts), (merged, merged_counts) = asyncio.run(run())
    assert merged == single
    assert (single_counts, merged_counts) == ((80, 80), (4, 4))
