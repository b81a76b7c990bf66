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
from shared.telemetry.variables import otlp_setting, setting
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
        context = f".{rank.context_rank}" if rank.context_rank else ""
        own: dict[str, str | int] = {
            "service.name": f"{decoder['service.name']!s}-stage-{rank.stage}",
            "service.instance.id": f"{instance!s}/{rank.stage}.{rank.tensor_rank}{context}",
            "splitserve.stage": rank.stage,
            "splitserve.tensor_rank": rank.tensor_rank,
            "splitserve.context_rank": rank.context_rank,
            "process.pid": rank.pid,
        }
        return self._tracer(self._resource.merge(Resource(own)))

    def _tracer(self, resource: Resource) -> Tracer:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("splitserve")


def _exporter() -> SpanExporter:
    if setting("TRACES_EXPORTER") == "console":
        return ConsoleSpanExporter()
    meant_for_http = otlp_setting("ENDPOINT").rstrip("/").endswith((":4318", "/v1/traces"))
    if (otlp_setting("PROTOCOL") or ("http/protobuf" if meant_for_http else "grpc")) == "grpc":
        from grpc import Compression
        from opentelemetry.exporter.otlp.proto.grpc import exporter, trace_exporter

        logging.getLogger(exporter.__name__).addFilter(_Seldom())
        # Left to read the variable, this exporter raises on all but gzip.
        kinds = {"gzip": Compression.Gzip, "deflate": Compression.Deflate}
        compression = kinds.get(otlp_setting("COMPRESSION"), Compression.NoCompression)
        return trace_exporter.OTLPSpanExporter(compression=compression)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

    logging.getLogger(http_exporter.__name__).addFilter(_Seldom())
    return http_exporter.OTLPSpanExporter()


class _Seldom(logging.Filter):
    """An exporter complains at every retry, which would bury the requests' lines."""

    _next_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() < self._next_at:
            return False
        self._next_at = time.monotonic() + _COMPLAINT_INTERVAL_S
        return True
