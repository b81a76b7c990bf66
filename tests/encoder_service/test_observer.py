"""What an operator sees of an encoder: spans, log lines, metrics and probes."""

import asyncio
import io
import json
import logging
from collections import Counter

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from encoder_service import main, regions
from shared.region import AttachError
from shared.telemetry import logs, tracing
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.settings import EncoderSettings
from tests.support.encoders import (
    asynchronous,
    decoder,
    encoder,
    held_encoder,
    item,
    tiny_encoder,
    until,
)
from tests.support.telemetry import Scrape, exported, named, new_trace


def traced(work):
    """The spans of `work(request)`, where `request()` opens the caller's span."""
    trace_id, headers = new_trace()
    with exported() as collector:
        asynchronous(work)(lambda: tracing.serving_span("caller", headers.items(), "r1"))
    return collector.trace(trace_id), collector.raw


@pytest.mark.parametrize("transport", ["region", "stream"])
def test_an_items_spans_join_the_callers_trace_with_counts_and_bytes(transport, monkeypatch):
    class Elsewhere:
        def attach(name):
            raise AttachError("it is on another host")

    async def work(request):
        async with encoder() as address, decoder(address) as ours:
            with request():
                sizes.append(len(await ours.encode(item(1))))
                with pytest.raises(InvalidRequestError, match="secret"):
                    await ours.encode(item(1, secret=1))

    if transport == "stream":
        monkeypatch.setattr(regions, "Mapping", Elsewhere)
    sizes = []
    spans, raw = traced(work)
    (caller,), (call,) = named(spans, "caller"), named(spans, "splitserve.v1.Encoder/Encode")
    described = named(spans, "splitserve.v1.Encoder/Describe")
    assert [span.parent for span in (call, *described)] == [caller.id] * 3
    assert [span.attributes.get("error.type") for span in described] == [None, "INVALID_ARGUMENT"]
    assert call.attributes["splitserve.request_id"] == "r1"
    handing_over = "write blocks" if transport == "region" else "send rows"
    parts = Counter(span.name for span in spans if span.parent == call.id)
    assert parts == {"encoder queue": 1, "decode media": 1, "tower": 5, handing_over: 5}
    assert named(spans, "encoder queue")[0].end <= named(spans, "tower")[0].start
    writes = [span.attributes for span in named(spans, "write blocks")]
    assert [write["splitserve.blocks"] for write in writes] == [2] * 5  # 16 rows in blocks of 12
    assert [sum(write["splitserve.bytes"] for write in writes)] == sizes
    assert {(w["splitserve.rows"], w["splitserve.transport"]) for w in writes} == {(16, transport)}
    assert b"secret" not in raw and item(1).data[-64:] not in raw


def test_a_retry_is_an_event_on_the_callers_span(monkeypatch):
    monkeypatch.setattr("decoder_service.encoder_client.link._HANDSHAKE_INTERVAL_S", 0.05)

    async def work(request):
        async with held_encoder() as (address, tower), decoder(address) as ours:
            with request():
                call = asyncio.create_task(ours.encode(item(1)))
                await until(lambda: tower.entered)
                (link,) = ours.encoders._pool._links.values()
                link.timeout_s = 0.05
                await until(lambda: link.calls == 0)
                link.timeout_s = 60
                tower.let()
                await call
        addresses.append(address)

    addresses = []
    (caller,) = named(traced(work)[0], "caller")
    assert caller.events == {
        "retry": {"splitserve.reason": "lost", "splitserve.encoder": addresses[0]}
    }


@asynchronous
async def test_the_encoders_log_lines_carry_the_callers_ids(caplog):
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(logs._Json())
    logger = logging.getLogger("encoder_service.api.servicer")
    caplog.set_level(logging.INFO, logger.name)
    trace_id, headers = new_trace()
    logger.addHandler(handler)
    try:
        async with held_encoder() as (address, tower), decoder(address) as ours:
            tower.let()
            with tracing.serving_span("caller", headers.items(), "good"):
                await ours.encode(item(1))
            tower.compute = lambda piece: 1 / 0
            with tracing.serving_span("caller", (), "bad"), pytest.raises(SplitserveError):
                await ours.encode(item(1))
    finally:
        logger.removeHandler(handler)
    good, bad = map(json.loads, handler.stream.getvalue().splitlines())
    assert (good["request_id"], good["trace_id"], good["pieces"]) == ("good", trace_id, 5)
    assert bad["request_id"] == "bad" and "ZeroDivisionError" in bad["exception"]


@asynchronous
async def test_metrics_and_probes_follow_the_work_and_the_sleep_and_take_no_key():
    async def probes():
        codes = [(await http.get(path)).status_code for path in ("/health", "/ready")]
        for service in ("", "splitserve.v1.Encoder"):
            reply = await health.Check(health_pb2.HealthCheckRequest(service=service))
            codes.append(reply.status == reply.SERVING)
        return codes

    settings = EncoderSettings(
        served_model_name=("tiny",), grpc_port=0, http_port=0, api_key=("k",)
    )
    progress = []
    async with (
        main.serving(tiny_encoder(), settings, progress.append, http=True) as (address, url),
        decoder(address, api_key=("k",)) as ours,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
        grpc.aio.insecure_channel(address) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        rows = await ours.encode(item(1))
        with pytest.raises(InvalidRequestError):
            await ours.encode(item(b"hello"))
        assert await probes() == [200, 200, True, True]
        await ours.encoders.sleep(1)
        assert await probes() == [200, 503, True, False]
        assert "sleeping" in (await http.get("/ready")).text
        scrape = Scrape((await http.get("/metrics")).text)
        await ours.encoders.wake(())
        assert await probes() == [200, 200, True, True]
    assert progress == [False, False, *[True] * 5, False]
    assert {sample.labels["model_name"] for sample in scrape.samples} == {"tiny"}
    assert scrape("splitserve_encoder_sleep_level") == 1
    assert scrape("splitserve_encoder_backlog_pieces") == 0
    assert scrape("splitserve_encoder_pieces_total") == 5
    assert scrape("splitserve_encoder_sent_bytes_total", transport="region") == len(rows)
    assert scrape("splitserve_encoder_sent_bytes_total", transport="stream") == 0
    assert scrape("splitserve_encoder_calls_total", method="Encode", outcome="OK") == 1
    assert scrape("splitserve_encoder_calls_total", outcome="INVALID_ARGUMENT") == 1
    for stage, count in {"decode": 1, "tower": 5, "write": 5}.items():
        assert scrape("splitserve_encoder_stage_duration_seconds_count", stage=stage) == count
