"""A whole server with two stages, as its collector and its log see it."""

import json
import os
import signal
from contextlib import contextmanager

import grpc
import httpx
import pytest

from splitserve import Client
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1 import inference_pb2_grpc
from tests.support.calls import CHAT, chat_body
from tests.support.examples import examples, page, run_example
from tests.support.pictures import picture
from tests.support.servers import serve, wait_for
from tests.support.telemetry import CALLER_SPAN, PROTOCOLS, Scrape, collecting, named, new_trace

pytestmark = pytest.mark.ci

QUESTION = "What is in this confidential picture?"
PIECES, PICTURE_BYTES = 5, 80 * 144 * 4
SPANS = {
    "splitserve-decoder": {
        *("chat tiny", "prepare", "queue", "wait for blocks", "encode", "prefill", "decode")
    },
    "splitserve-encoder": {
        *("splitserve.v1.Encoder/Describe", "splitserve.v1.Encoder/Encode"),
        *("decode media", "tower", "write blocks"),
    },
    "splitserve-decoder-stage-0": {"load blocks", "prefill chunk"},
    "splitserve-decoder-stage-1": {"prefill chunk"},
}


@pytest.fixture(scope="module", params=PROTOCOLS)
def observed(request, tiny):
    flags = "--pp=2", "--dtype=float32", "--log-format=json", "--served-model-name=tiny"
    with (
        collecting(request.param) as collector,
        serve(tiny, *flags, env=collector.variables) as server,
    ):
        yield server, collector


@contextmanager
def http_to(server):
    with httpx.Client(base_url=server.http_url, trust_env=False, timeout=300) as http:
        yield http


def over_http(server, headers):
    with http_to(server) as http:
        http.post(CHAT, json=chat_body(picture(1), QUESTION), headers=headers).raise_for_status()
    return f"POST {CHAT}"


def over_grpc(server, headers):
    parts = [{"image": {"data": picture(2)}}, {"text": QUESTION}]
    request = pb.GenerateRequest(
        messages=[{"role": "user", "parts": parts}], sampling={"max_tokens": 4}
    )
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        list(inference_pb2_grpc.InferenceStub(channel).Generate(request, metadata=headers.items()))
    return "splitserve.v1.Inference/Generate"


def whole_trace(collector, trace_id, *last):
    """Each process exports in order, so the span that it ends last comes last."""
    wait_for(lambda: all(named(collector.trace(trace_id), name) for name in last))
    return collector.trace(trace_id)


def lines_of(server, request_id):
    records = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
    return [record for record in records if record.get("request_id") == request_id]


@pytest.mark.parametrize("ask", [over_http, over_grpc])
def test_a_request_is_one_trace_through_both_services_and_both_ranks(observed, ask):
    server, collector = observed
    trace_id, headers = new_trace()
    call = ask(server, headers | {"x-request-id": ask.__name__})
    spans = whole_trace(collector, trace_id, call, "splitserve.v1.Encoder/Encode")

    ids = {span.id for span in spans}
    [root] = [span for span in spans if span.parent not in ids]
    assert (root.name, root.parent) == (call, CALLER_SPAN)
    assert root.attributes["splitserve.request_id"] == ask.__name__
    for service, names in SPANS.items():
        assert {s.name for s in spans if s.resource["service.name"] == service} >= names
    assert not any(span.failed for span in spans)

    with Client(server.grpc_address) as client:
        ranks = {(worker.stage, worker.pid) for worker in client.status().workers}
    [prefill], chunks = named(spans, "prefill"), named(spans, "prefill chunk")
    assert {(c.resource["splitserve.stage"], c.resource["process.pid"]) for c in chunks} == ranks
    assert all(prefill.start < chunk.start < chunk.end < prefill.end for chunk in chunks)
    assert len(named(spans, "tower")) == PIECES
    for copy in ("write blocks", "load blocks"):
        assert sum(s.attributes["splitserve.bytes"] for s in named(spans, copy)) == PICTURE_BYTES

    [line] = wait_for(lambda: lines_of(server, ask.__name__))
    facts = named(spans, "chat tiny")[0].attributes
    assert line["trace_id"] == trace_id
    assert line["completion_tokens"] == facts["gen_ai.usage.output_tokens"]
    assert b"confidential" not in collector.raw
    assert "confidential" not in server.log()


def test_a_call_that_the_edge_refuses_is_traced_and_counted_and_a_probe_is_not(observed):
    server, collector = observed
    probe, probe_headers = new_trace()
    refused, headers = new_trace()
    with http_to(server) as http:
        http.get("/health", headers=probe_headers).raise_for_status()
        assert http.post(CHAT, content="{", headers=headers).status_code == 400
        scrape = Scrape(http.get("/metrics").text)
    [span] = whole_trace(collector, refused, f"POST {CHAT}")
    assert (span.failed, span.attributes["error.type"]) == (True, "INVALID_ARGUMENT")
    assert not collector.trace(probe)
    assert scrape("splitserve_requests_total", outcome="INVALID_ARGUMENT", model_name="tiny") == 1


def test_a_streams_trace_shows_the_long_prompt_that_it_ran_beside(observed, tmp_path):
    server, collector = observed

    def stream_while(other_body):
        """Its `decode` span, and the prompt tokens that were computed for the other request."""
        trace_id, headers = new_trace()
        body = chat_body("Hello.", max_tokens=4000, ignore_eos=True, stream=True)
        with http_to(server) as http, http.stream("POST", CHAT, json=body, headers=headers) as sse:
            lines = sse.iter_lines()
            next(lines)
            usage = http.post(CHAT, json=other_body).json()["usage"]
        spans = whole_trace(collector, trace_id, f"POST {CHAT}")
        [decode], [chat] = named(spans, "decode"), named(spans, "chat tiny")
        pace = decode.attributes
        gained = pace["splitserve.steps"] + pace["splitserve.accepted_tokens"]
        assert gained == chat.attributes["gen_ai.usage.output_tokens"] - 1
        assert 0 < pace["splitserve.longest_gap_s"] < (decode.end - decode.start) / 1e9
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        assert pace["splitserve.other_prompt_tokens"] == computed
        return computed

    long = chat_body("Once upon a time there was a long prompt. " * 30, max_tokens=8)
    assert stream_while(long) > 250
    assert stream_while(long) <= 16  # now the prefix cache has it

    [totals] = [code for _, code in examples(page("observability.md")) if "/metrics" in code]
    samples = Scrape(run_example("sh", totals, server, tmp_path)).samples
    assert len(samples) == 6 and all(sample.value > 0 for sample in samples)


@pytest.mark.long
def test_a_ranks_death_is_an_event_in_the_requests_that_it_interrupts(observed):
    server, collector = observed
    trace_id, headers = new_trace()
    body = chat_body("Hello.", max_tokens=1500, ignore_eos=True, stream=True)
    with Client(server.grpc_address) as client, http_to(server) as http:
        last_rank = client.status().workers[-1].pid
        with http.stream("POST", CHAT, json=body, headers=headers) as response:
            lines = response.iter_lines()
            next(lines)
            os.kill(last_rank, signal.SIGKILL)
            assert "data: [DONE]" in lines
        assert Scrape(http.get("/metrics").text)("splitserve_worker_restarts_total") == 1
    [span] = named(whole_trace(collector, trace_id, f"POST {CHAT}"), "chat tiny")
    assert (span.failed, set(span.events)) == (False, {"interrupted", "resumed"})
