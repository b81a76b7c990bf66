"""Spans. Only `serving_span` begins a trace, and outside a sampled one the rest cost nothing.

A span holds counts and names of ours. An error leaves its status and never its message, which may
quote the request.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanKind, StatusCode
from opentelemetry.trace import Span as Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes as Attributes

from shared.telemetry import logs, variables
from shared.telemetry.rank_id import RankId
from splitserve.protocol.request_ids import REQUEST_ID

if TYPE_CHECKING:
    from shared.telemetry.export import Export

OK, CANCELLED = "OK", "CANCELLED"

_W3C = TraceContextTextMapPropagator()
_export: "Export | None" = None


@contextmanager
def exporting(service: str) -> Iterator[None]:
    """Exports this process's spans, if the OTEL_* variables ask for it."""
    global _export
    variables.drop_unsupported()
    if not variables.ask_for_traces():
        yield
        return
    from shared.telemetry.export import Export

    _export = export = Export(service)
    try:
        yield
    finally:
        _export = None
        export.close()


@contextmanager
def serving_span(
    name: str, headers: Iterable[tuple[str, object]], request_id: str | None = None
) -> Iterator[Span]:
    """The span of an incoming call, under the caller's `traceparent`.

    Lines that are logged inside carry its ids, even when nothing is exported.
    """
    carrier = {key: str(value) for key, value in headers if key in ("traceparent", "tracestate")}
    caller = _W3C.extract(carrier, Context())
    started = trace.get_current_span(caller)
    if _export is not None:
        attributes = {"splitserve.request_id": request_id} if request_id else {}
        started = _export.tracer.start_span(name, caller, SpanKind.SERVER, attributes)
    ids = {"request_id": request_id} if request_id else {}
    if (context := started.get_span_context()).is_valid:
        ids["trace_id"] = trace.format_trace_id(context.trace_id)
    with logs.tagged(ids), _running(started):
        yield started


@contextmanager
def span(name: str, attributes: Attributes = None, parent: Span | None = None) -> Iterator[Span]:
    """A span around the block, under `parent` or the current one. Do not `yield` inside it."""
    with _running(start(name, parent or current_span(), attributes)) as started:
        yield started


def start(
    name: str,
    parent: Span,
    attributes: Attributes = None,
    at_ns: int | None = None,
    rank: RankId | None = None,
) -> Span:
    """A span that the caller ends. With `rank`, it is reported as that process's."""
    context = parent.get_span_context()
    if _export is None or not context.trace_flags.sampled:
        return NonRecordingSpan(context)  # which passes the decision on to the encoder
    tracer = _export.tracer if rank is None else _export.tracer_of(rank)
    under = trace.set_span_in_context(parent, Context())
    return tracer.start_span(name, under, attributes=attributes, start_time=at_ns)


def end(started: Span, outcome: str = OK) -> None:
    if outcome == CANCELLED:
        started.set_attribute("splitserve.cancelled", True)
    elif outcome != OK:
        started.set_attribute("error.type", outcome)
        started.set_status(StatusCode.ERROR)
    started.end()


def current_span() -> Span:
    return trace.get_current_span()


def event(name: str, attributes: Attributes = None) -> None:
    """Marks a moment in the current span."""
    current_span().add_event(name, attributes)


def trace_metadata() -> tuple[tuple[str, str], ...]:
    """What an outgoing call needs to join the current trace, and the id of its request.

    It leaves out `tracestate`, which a caller can make larger than gRPC lets metadata be.
    """
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    onward = {"traceparent": carrier.get("traceparent"), REQUEST_ID: logs.ids().get("request_id")}
    return tuple((key, value) for key, value in onward.items() if value)


def outcome_of(error: BaseException | None) -> str:
    """The name of the gRPC status that stands for how something ended."""
    if error is None:
        return OK
    return getattr(error, "grpc_status", "INTERNAL") if isinstance(error, Exception) else CANCELLED


def current(started: Span) -> AbstractContextManager[Span]:
    """Makes a span the current one for a block, and leaves it open."""
    return trace.use_span(started, record_exception=False, set_status_on_exception=False)


@contextmanager
def _running(started: Span) -> Iterator[Span]:
    outcome = OK
    try:
        with current(started):
            yield started
    except BaseException as error:
        outcome = outcome_of(error)
        raise
    finally:
        end(started, outcome)
