"""The encoder's spans and metrics. They hold counts and sizes, and nothing of a file."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from shared.model.layout import MediaItem
from shared.serving import rpc
from shared.telemetry import tracing
from shared.telemetry.metrics import Metrics
from shared.telemetry.tracing import Span

METHODS = ("Describe", "Encode", "DrawPages")


class EncoderObserver:
    def __init__(
        self, model_name: str, backlog_pieces: Callable[[], int], sleep_level: Callable[[], int]
    ) -> None:
        metrics = self.metrics = Metrics(model_name)
        metrics.reading(
            "splitserve_encoder_backlog_pieces", "Pieces still to compute.", backlog_pieces
        )
        metrics.reading("splitserve_encoder_sleep_level", "0 when awake.", sleep_level)
        self._calls = metrics.counter(
            "splitserve_encoder_calls_total", "Calls that have ended.", "method", "outcome"
        )
        self._pieces = metrics.counter("splitserve_encoder_pieces_total", "Pieces computed.")
        self._sent = metrics.counter(
            "splitserve_encoder_sent_bytes_total", "Bytes of rows handed over.", "transport"
        )
        self._durations = metrics.histogram(
            "splitserve_encoder_stage_duration_seconds",
            "Time to decode a picture or a part of a clip, to compute a piece, or to write it.",
            "stage",
        )
        # A rate needs the series from before its first event.
        for method in METHODS:
            self._calls.labels(method, tracing.outcome_of(None))
        for transport in ("region", "stream"):
            self._sent.labels(transport)
        for stage in ("decode", "tower", "write"):
            self._durations.labels(stage)

    @contextmanager
    def call(self, method: str, context: rpc.Context) -> Iterator[Span]:
        """Lines that are logged inside, or in a job made inside, carry the request's id."""
        name, headers = f"splitserve.v1.Encoder/{method}", context.invocation_metadata() or ()
        outcome = tracing.outcome_of(None)
        try:
            with tracing.serving_span(name, headers, rpc.request_id_of(context)) as span:
                yield span
        except BaseException as error:
            outcome = tracing.outcome_of(error)
            raise
        finally:
            self._calls.labels(method, outcome).inc()

    @contextmanager
    def queueing(self) -> Iterator[Callable[[], None]]:
        """A span that ends with the block, or at the first call of the function that it yields."""
        with ExitStack() as stack:
            stack.callback(tracing.start("encoder queue", tracing.current_span()).end)
            yield stack.close

    def decoding(self, call: Span, item: MediaItem) -> AbstractContextManager[Span]:
        attributes: dict[str, str | int] = {
            "splitserve.media.kind": item.kind,
            "splitserve.bytes": len(item.data),
        }
        return self._stage(call, "decode", "decode media", attributes)

    @contextmanager
    def tower(self, call: Span, piece: int, rows: int) -> Iterator[None]:
        """It lasts as long as the piece's batch."""
        attributes = {"splitserve.piece": piece, "splitserve.rows": rows}
        with self._stage(call, "tower", "tower", attributes):
            yield
        self._pieces.inc()

    @contextmanager
    def handing_over(self, call: Span, transport: str, rows: int, size: int) -> Iterator[Span]:
        name = "write blocks" if transport == "region" else "send rows"
        attributes: dict[str, str | int] = {
            "splitserve.rows": rows,
            "splitserve.bytes": size,
            "splitserve.transport": transport,
        }
        with self._stage(call, "write", name, attributes) as span:
            yield span
        self._sent.labels(transport).inc(size)

    @contextmanager
    def _stage(
        self, call: Span, stage: str, name: str, attributes: Mapping[str, str | int]
    ) -> Iterator[Span]:
        began = time.monotonic()
        with tracing.span(name, attributes, call) as span:
            yield span
        self._durations.labels(stage).observe(time.monotonic() - began)
