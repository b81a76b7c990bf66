import os
import re
import subprocess
import sys

import pytest

from shared.telemetry import tracing
from splitserve.protocol.errors import InvalidRequestError
from tests.support.servers import wait_for
from tests.support.telemetry import CALLER_SPAN, PROTOCOLS, collecting, exported, new_trace

PROGRAM = """
import sys
from shared.telemetry import tracing

with tracing.exporting("encoder"), tracing.serving_span("call", ()):
    print("opentelemetry.sdk.trace" in sys.modules)
"""


def call(headers):
    with tracing.serving_span("call", headers.items(), "r1"), tracing.span("part", {"n": 3}):
        return dict(tracing.trace_metadata())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_spans_reach_a_collector_under_the_callers_span(protocol):
    trace_id, headers = new_trace()
    with exported(protocol) as collector:
        onward = call(headers)
    part, root = collector.trace(trace_id)
    assert (root.parent, part.parent) == (CALLER_SPAN, root.id)
    assert (root.attributes, part.attributes) == ({"splitserve.request_id": "r1"}, {"n": 3})
    assert root.resource["service.name"] == "splitserve-decoder"
    assert onward == {"traceparent": f"00-{trace_id}-{part.id}-01", "x-request-id": "r1"}


def test_the_standard_variables_name_the_service_and_choose_the_sampler():
    trace_id, headers = new_trace()
    variables = {"OTEL_SERVICE_NAME": "mine", "OTEL_TRACES_SAMPLER": "parentbased_always_off"}
    with exported(**variables, OTEL_RESOURCE_ATTRIBUTES="zone=b") as collector:
        call({})
        call(headers)
    part, root, _ = collector.spans
    assert part.trace_id == root.trace_id == trace_id
    assert (root.resource["service.name"], root.resource["zone"]) == ("mine", "b")


def test_a_trace_that_is_not_sampled_leaves_nothing_and_says_so_onward():
    trace_id, headers = new_trace(sampled=False)
    with exported() as collector:
        onward = call(headers)["traceparent"].split("-")
    assert not collector.trace(trace_id)
    assert (onward[1], onward[3]) == (trace_id, "00")


def test_a_malformed_traceparent_begins_a_new_trace():
    with exported() as collector:
        call({"traceparent": "00-zz-\x00-01", "tracestate": "=" * 9000})
    assert [span.parent for span in collector.spans if span.name == "call"] == [""]


def test_an_error_leaves_its_status_and_not_its_message():
    trace_id, headers = new_trace()
    with (
        exported() as collector,
        pytest.raises(InvalidRequestError),
        tracing.serving_span("call", headers.items()),
    ):
        raise InvalidRequestError("It quotes the prompt.")
    [span] = collector.trace(trace_id)
    assert (span.failed, span.attributes) == (True, {"error.type": "INVALID_ARGUMENT"})
    assert b"INVALID_ARGUMENT" in collector.raw
    assert b"quotes" not in collector.raw


@pytest.mark.timeout(25)  # the SDK alone would wait for 30 s
def test_a_collector_that_hangs_holds_up_neither_calls_nor_the_end(monkeypatch):
    with collecting() as collector:
        collector.answering.clear()
        for name, value in (collector.variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "512")
        with tracing.exporting("decoder"):
            call({})
            wait_for(lambda: collector.spans)
            stuck_with = len(collector.spans)
            for _ in range(300):  # more spans than the queue takes
                call({})
        assert len(collector.spans) == stuck_with


@pytest.mark.parametrize(
    ("variables", "loaded"),
    [
        ({}, False),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "true"}, False),
    ],
)
def test_the_sdk_is_loaded_only_when_asked_for(variables, loaded):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-c", PROGRAM]
    run = subprocess.run(command, env=clean | variables, capture_output=True, text=True, check=True)
    assert run.stdout.startswith(str(loaded))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_unsupported_values_are_warned_of_and_spans_still_arrive(protocol, caplog):
    unsupported = {
        "OTEL_TRACES_EXPORTER": "zipkin",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
        "OTEL_TRACES_SAMPLER_ARG": "5",
        "OTEL_BSP_MAX_QUEUE_SIZE": "0",
        "OTEL_SPAN_EVENT_COUNT_LIMIT": "-1",
        "OTEL_PROPAGATORS": "b3",
    }
    supported = {
        "OTEL_TRACES_SAMPLER": "traceidratio",
        "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "None",
        "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "",
    }
    with exported(protocol, **unsupported, **supported) as collector:
        call({})
    assert "call" in [span.name for span in collector.spans]
    assert sorted(re.findall(r"Ignoring (\w+)", caplog.text)) == sorted(unsupported)
