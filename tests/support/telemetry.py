"""A real OTLP receiver, for gRPC and for HTTP, and a reader of /metrics."""

import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from shared.telemetry import tracing
from tests.support.servers import wait_for

PROTOCOLS = ("grpc", "http/protobuf")
CALLER_SPAN = "00f067aa0ba902b7"


def new_trace(sampled=True):
    """A trace's id, and the headers of a caller that is in it."""
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER_SPAN}-{sampled:02x}"}


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict
    resource: dict
    events: dict  # attributes by name
    links: list  # of span ids


def named(spans, name):
    return [span for span in spans if span.name == name]


class Collector:
    def __init__(self):
        self.variables = {}  # that make a service export to it
        self.spans = []
        self.raw = b""
        self.answering = threading.Event()  # cleared, it takes exports and never answers
        self.answering.set()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]

    def Export(self, request, context=None):
        self.raw += request.SerializeToString()
        self.spans += [
            _span(span, _plain(group.resource.attributes))
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        self.answering.wait()
        return otlp.ExportTraceServiceResponse()


@contextmanager
def collecting(protocol="grpc"):
    collector = Collector()
    with (_over_grpc if protocol == "grpc" else _over_http)(collector) as port:
        collector.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield collector
        finally:
            collector.answering.set()


@contextmanager
def exported(protocol="grpc", **variables):
    """This process exports to a new collector, which has every span once the block is over."""
    with (
        collecting(protocol) as collector,
        mock.patch.dict(os.environ, collector.variables | variables),
        tracing.exporting("decoder"),
    ):
        yield collector
        last, headers = new_trace()
        with tracing.serving_span("last", headers.items()):
            pass
        wait_for(lambda: collector.trace(last))


class Scrape:
    """The body of /metrics. `scrape(name, **labels)` is the sum of the samples that match."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return sum(sample.value for sample in found)


@contextmanager
def _over_grpc(collector):
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(0).wait()


@contextmanager
def _over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _span(span, resource):
    return Span(
        span.name,
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.status.code == span.status.STATUS_CODE_ERROR,
        _plain(span.attributes),
        resource,
        {event.name: _plain(event.attributes) for event in span.events},
        [link.span_id.hex() for link in span.links],
    )


def _plain(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(each) for each in value.array_value.values]
    return getattr(value, kind)
