"""The OpenTelemetry SDK, set up from the OTEL_* variables. Imported only if they ask for it."""

import logging
import os
import threading
import time
from functools import lru_cache
from importlib.metadata import version

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Tracer

from shared.telemetry.rank_id import RankId
from splitserve.protocol.errors import StartupError

_FLUSH_S = 1.0  # all that a dead collector adds to a shutdown
_COMPLAINT_INTERVAL_S = 60.0
_RANKS_KEPT = 256  # each restart brings new pids


class Export:
    """Spans wait in a bounded queue, and a thread sends them. When it is full, the oldest go."""

    def __init__(self, service: str) -> None:
        ours: dict[str, str | int] = {
            "service.name": f"splitserve-{service}",
            "service.version": version("splitserve"),
            "splitserve.service": service,
            "process.pid": os.getpid(),
        }
        self._resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        try:
            self._processor = BatchSpanProcessor(_exporter())
            self.tracer = self._tracer(self._resource)
        except (ValueError, OSError) as error:
            raise StartupError(
                f"Cannot export traces ({error}); check the OTEL_* variables."
            ) from None
        self.tracer_of = lru_cache(_RANKS_KEPT)(self._rank_tracer)

    def close(self) -> None:
        # The SDK's own shutdown would wait for 30 s.
        flush = threading.Thread(target=self._processor.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_S)

    def _rank_tracer(self, rank: RankId) -> Tracer:
        decoder = self._resource.attributes
        instance = decoder.get("service.instance.id", os.getpid())
        own: dict[str, str | int] = {
            "service.name": f"{decoder['service.name']!s}-stage-{rank.stage}",
            "service.instance.id": f"{instance!s}/{rank.stage}.{rank.tensor_rank}",
            "splitserve.stage": rank.stage,
            "splitserve.tensor_rank": rank.tensor_rank,
            "process.pid": rank.pid,
        }
        return self._tracer(self._resource.merge(Resource(own)))

    def _tracer(self, resource: Resource) -> Tracer:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("splitserve")


def _exporter() -> SpanExporter:
    kind = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
    if kind == "console":
        return ConsoleSpanExporter()
    if kind != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER is {kind!r}, not otlp, console or none")
    meant_for_http = _otlp_variable("ENDPOINT").rstrip("/").endswith((":4318", "/v1/traces"))
    match _otlp_variable("PROTOCOL") or ("http/protobuf" if meant_for_http else "grpc"):
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import exporter, trace_exporter

            logging.getLogger(exporter.__name__).addFilter(_Seldom())
            return trace_exporter.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

            logging.getLogger(http_exporter.__name__).addFilter(_Seldom())
            return http_exporter.OTLPSpanExporter()
        case other:
            raise ValueError(f"the OTLP protocol is {other!r}, not grpc or http/protobuf")


def _otlp_variable(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()


class _Seldom(logging.Filter):
    """An exporter complains at every retry, which would bury the requests' lines."""

    _next_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() < self._next_at:
            return False
        self._next_at = time.monotonic() + _COMPLAINT_INTERVAL_S
        return True
