"""A real engine and a real encoder in this process, exporting to a real collector."""

import asyncio
from collections import Counter
from contextlib import aclosing, asynccontextmanager, nullcontext
from unittest import mock

import pytest
from msgspec.structs import replace

from decoder_service.executor import Pipeline
from splitserve.protocol.errors import InvalidRequestError
from tests.support.encoders import asynchronous, encoder, held_encoder, until
from tests.support.engines import answer, bits, chat, running_engine
from tests.support.pictures import picture
from tests.support.telemetry import Scrape, exported, named, new_trace

ROWS, ROW_BYTES = 80, 144 * 4  # of one picture
STORY = "Tell me a story about the sea, and about the cat in the garden. " * 3


@asynccontextmanager
async def engine_on(tiny, address=None, **settings):
    async with (
        nullcontext(address) if address else encoder() as address,
        running_engine(
            tiny, executor="inproc", dtype="float32", encoder=(address,), **settings
        ) as engine,
    ):
        yield engine


async def traced(engine, request, sampled=True):
    """Answers as an edge would, and returns the trace's id."""
    trace_id, headers = new_trace(sampled)
    with engine.observer.call("call", headers.items(), "test"):
        await answer(engine, request)
    return trace_id


def chat_span(collector, trace_id):
    [span] = [span for span in collector.trace(trace_id) if span.name.startswith("chat ")]
    return span


def pace_of(collector, trace_id):
    [decode] = named(collector.trace(trace_id), "decode")
    return {name.removeprefix("splitserve."): value for name, value in decode.attributes.items()}


def scrape_of(engine):
    return Scrape(engine.observer.metrics.render().decode())


@asynchronous
async def test_a_longer_answer_has_the_same_spans_and_only_traced_prompts_are_timed(tiny):
    short, long = (chat(STORY, max_tokens=n, ignore_eos=True, logprobs=0) for n in (1, 60))
    spy = mock.patch.object(Pipeline, "submit", autospec=True, side_effect=Pipeline.submit)
    async with engine_on(tiny, prefix_cache=False, max_num_batched_tokens=16) as engine:
        with spy as submit:
            plain = await answer(engine, long)
            with exported() as collector:
                await traced(engine, long, sampled=False)
                assert not any(call.args[1].timed for call in submit.call_args_list)
                traces = [await traced(engine, request) for request in (short, long)]
                timed = sum(call.args[1].timed for call in submit.call_args_list)
                with engine.observer.call("call", (), "test"):
                    assert bits(await answer(engine, long)) == bits(plain)

    first, second = (Counter(span.name for span in collector.trace(each)) for each in traces)
    assert first == second
    chunks = named(collector.trace(traces[1]), "prefill chunk")
    assert timed == 2 * len(chunks) > 2
    facts = chat_span(collector, traces[1]).attributes
    assert sum(c.attributes["splitserve.tokens"] for c in chunks) == len(plain.prompt_token_ids)
    assert facts["gen_ai.usage.input_tokens"] == len(plain.prompt_token_ids)
    assert facts["gen_ai.usage.output_tokens"] == facts["gen_ai.request.max_tokens"] == 60
    assert facts["gen_ai.response.finish_reasons"] == ["length"]


@asynchronous
async def test_a_shared_encode_is_a_link_and_cache_hits_are_events(tiny):
    def about_it(*before):
        return chat(*before, picture(1), "What is it?", max_tokens=2)

    with exported() as collector:
        async with held_encoder() as (address, tower), engine_on(tiny, address) as engine:
            owner = asyncio.create_task(traced(engine, about_it()))
            await until(lambda: tower.entered)
            guest = asyncio.create_task(traced(engine, about_it("Look.")))
            await until(lambda: scrape_of(engine)("splitserve_media_items_total") == 2)
            assert scrape_of(engine)("splitserve_encodes_pending") == 1
            tower.let()
            owner, guest = await owner, await guest
            other_words = await traced(engine, about_it("Here is a picture."))
            await traced(engine, chat(picture(1), STORY, max_tokens=2))
            repeat = await traced(engine, chat(picture(1), STORY, max_tokens=2))
            scrape = scrape_of(engine)

    [encode] = named(collector.spans, "encode")
    assert encode.trace_id == owner
    assert [chat_span(collector, each).links for each in (owner, guest)] == [[], [encode.id]]
    assert not chat_span(collector, owner).events
    assert set(chat_span(collector, other_words).events) == {"region cache hit"}
    assert chat_span(collector, repeat).events["prefix cache hit"]["splitserve.tokens"] > ROWS
    for source in ("encoder", "shared_encode"):
        assert scrape("splitserve_media_items_total", source=source) == 1
    assert scrape("splitserve_media_items_total") == 5
    assert scrape("splitserve_embedding_bytes_total", transport="region") == ROWS * ROW_BYTES
    assert scrape("splitserve_encodes_pending") == 0


@asynchronous
async def test_the_wait_for_blocks_lasts_until_their_holder_lets_go(tiny):
    with exported() as collector:
        async with (
            held_encoder() as (address, tower),
            engine_on(tiny, address, region_size=3 * ROWS * ROW_BYTES // 2) as engine,
        ):
            first = asyncio.create_task(traced(engine, chat(picture(1), max_tokens=1)))
            await until(lambda: tower.entered)
            second = asyncio.create_task(traced(engine, chat(picture(2), max_tokens=1)))
            await until(lambda: scrape_of(engine)("splitserve_requests_waiting", reason="region"))
            tower.let()
            traces = await asyncio.gather(first, second)

    holder, waiter = map(collector.trace, traces)
    [encode], [wait] = named(holder, "encode"), named(waiter, "wait for blocks")
    assert wait.start < encode.end < wait.end
    assert named(waiter, "queue")[0].attributes == {"splitserve.waited_for": "region"}
    assert named(holder, "queue")[0].attributes == {}


@asynchronous
async def test_a_preemption_is_an_event_and_its_recomputation_adds_no_span(tiny):
    request = chat("Hello.", max_tokens=90, ignore_eos=True)
    small = {"kv_cache_tokens": 128, "max_model_len": 128, "prefix_cache": False}
    with exported() as collector:
        async with engine_on(tiny, **small) as engine:
            await engine._components.loop.pause()  # so that they start together
            both = asyncio.gather(
                traced(engine, request), traced(engine, replace(request, priority=1))
            )
            await until(lambda: sum(engine.status().waiting.values()) == 2)
            engine._components.loop.resume()
            urgent, patient = await both
            assert scrape_of(engine)("splitserve_preemptions_total") >= 1

    assert not chat_span(collector, urgent).events
    assert set(chat_span(collector, patient).events) == {"preempted", "resumed"}
    assert len(collector.trace(patient)) == len(collector.trace(urgent))
    stalled = pace_of(collector, patient)
    assert stalled["other_prompt_tokens"] == 0  # what it computed again was its own


@pytest.mark.parametrize("overlapped", [True, False])
@asynchronous
async def test_a_stream_beside_a_long_prefill_differs_from_one_alone(tiny, overlapped):
    stream, long = chat("Hello.", max_tokens=100, ignore_eos=True), chat(STORY * 10, max_tokens=1)
    with exported() as collector:
        settings = {"async_scheduling": overlapped, "prefix_cache": False, "speculate": 0}
        async with engine_on(tiny, **settings) as engine:
            alone, first = await traced(engine, stream), scrape_of(engine)
            beside, headers = new_trace()
            with engine.observer.call("call", headers.items(), "test"):
                replies = engine.generate(stream, "test")
                await anext(replies)
            loop = engine._components.loop
            with mock.patch.object(loop.scheduler, "plan", return_value=None):
                prefill = asyncio.create_task(answer(engine, long))
                await until(lambda: sum(engine.status().waiting.values()))
                await asyncio.sleep(0.2)
            loop.resume()
            usage = [reply async for reply in replies][-1].usage
            prompt, last = (await prefill).usage.prompt_tokens, scrape_of(engine)

    alone, beside = pace_of(collector, alone), pace_of(collector, beside)
    assert alone["steps"] == beside["steps"] == 99 and not alone["draft_tokens"]
    assert (alone["other_prompt_tokens"], beside["other_prompt_tokens"]) == (0, prompt)
    assert alone["longest_gap_s"] > 0 and beside["longest_gap_s"] > 0.1

    assert first("splitserve_step_duration_seconds_count") == 100
    assert first("splitserve_iteration_tokens_total_bucket", le="1.0") == 99
    assert last("splitserve_iteration_tokens_total_sum") == 2 * (usage.prompt_tokens + 99) + prompt
    assert last("splitserve_inter_token_latency_seconds_count") == 2 * 99
    assert last("splitserve_inter_token_latency_seconds_sum") > beside["longest_gap_s"]


@asynchronous
async def test_drafts_are_counted_and_the_tokens_after_a_stop_are_not(tiny):
    with exported() as collector:
        async with engine_on(tiny) as engine:
            same = chat("Hello.", max_tokens=60, ignore_eos=True, allowed_token_ids=(300,))
            whole = await traced(engine, same)
            counts = scrape_of(engine)
            text = (await answer(engine, same)).text
            stop = text[: len(text) // 60 * 25]
            stopped = await answer(
                engine, replace(same, sampling=replace(same.sampling, stop=(stop,)))
            )
            generated = scrape_of(engine)("splitserve_generated_tokens_total")

    pace = pace_of(collector, whole)
    assert pace["steps"] + pace["accepted_tokens"] == 59 and pace["steps"] < 20
    assert counts("splitserve_spec_decode_num_accepted_tokens_total") == pace["accepted_tokens"]
    assert counts("splitserve_spec_decode_num_draft_tokens_total") == pace["draft_tokens"]
    assert counts("splitserve_inter_token_latency_seconds_count") == 59
    assert stopped.usage.completion_tokens == len(stopped.token_ids) == 25
    assert generated == 60 + 60 + 25


@asynchronous
async def test_metrics_count_each_way_to_end_with_nothing_exported(tiny):
    async with engine_on(tiny) as engine:
        await traced(engine, chat(STORY, max_tokens=5, ignore_eos=True))
        prompt = len(await engine.count_tokens(chat(STORY)))
        await traced(engine, chat(STORY, max_tokens=3, ignore_eos=True, n=2))
        with pytest.raises(InvalidRequestError):
            await traced(engine, chat("Hello.", temperature=-1.0))
        scrape = scrape_of(engine)

        with pytest.raises(asyncio.CancelledError), engine.observer.call("call", (), "test"):
            async with aclosing(engine.generate(chat("Hello.", ignore_eos=True), "test")) as stream:
                await anext(stream)
                assert scrape_of(engine)("splitserve_kv_cache_pages", state="held") > 0
                raise asyncio.CancelledError
        last = scrape_of(engine)
        assert last("splitserve_kv_cache_pages") == engine.status().kv_cache.total

    assert scrape("splitserve_generated_tokens_total") == 5 + 2 * 3
    assert scrape("splitserve_prompt_tokens_total") == 2 * prompt
    assert scrape("splitserve_cached_prompt_tokens_total") == (prompt - 1) // 16 * 16
    assert scrape("splitserve_finished_choices_total", reason="length") == 3
    assert scrape("splitserve_state", state="ready") == scrape("splitserve_state") == 1
    assert last("gen_ai_server_time_to_first_token_seconds_count") == 3
    assert last("gen_ai_server_time_per_output_token_seconds_count") == 2
    for outcome, count in {"OK": 2, "INVALID_ARGUMENT": 1, "CANCELLED": 1}.items():
        assert last("splitserve_requests_total", outcome=outcome) == count
        error_type = outcome.removeprefix("OK")
        assert last("gen_ai_server_request_duration_seconds_count", error_type=error_type) == count
