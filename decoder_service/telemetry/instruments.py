"""The decoder's metrics. docs/observability.md lists them, so their names are public."""

from collections.abc import Callable
from typing import get_args

from decoder_service.scheduler.sequence import WaitReason
from decoder_service.telemetry.timeline import PROVIDER, Source, Timeline
from shared.telemetry.metrics import Metrics, Reading
from shared.telemetry.tracing import CANCELLED, OK
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.records import FinishReason, PoolStatus, State, Status

# The boundaries that the gen_ai conventions advise, and more: below for a GPU, above for a CPU.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160),
)
_PER_TOKEN_S = (
    *(0.001, 0.0025, 0.005),
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
_GEN_AI = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")
_OUTCOMES = (OK, CANCELLED, *(kind.grpc_status for kind in SplitserveError.__subclasses__()))


class Instruments:
    """What is counted as it happens."""

    def __init__(self, metrics: Metrics, model_name: str) -> None:
        self._model_name = model_name
        self._first_token = metrics.histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            *_GEN_AI,
            buckets=_FIRST_TOKEN_S,
        )
        self._per_token = metrics.histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "A successful request's mean time for each token after the first.",
            *_GEN_AI,
            buckets=_PER_TOKEN_S,
        )
        self._duration = metrics.histogram(
            "gen_ai_server_request_duration_seconds",
            "From a request's arrival to its end.",
            *_GEN_AI,
            "error_type",
        )
        self._queue = metrics.histogram(
            "splitserve_queue_duration_seconds", "From joining the queue to the first admission."
        )
        self._prefill = metrics.histogram(
            "splitserve_prefill_duration_seconds", "From the first admission to the first token."
        )
        self.encode = metrics.histogram(
            "splitserve_encode_duration_seconds", "From an item's grant to its last row."
        )
        self._prompt_tokens = metrics.counter(
            "splitserve_prompt_tokens_total", "Prompt tokens, embedding rows included."
        )
        self._cached_tokens = metrics.counter(
            "splitserve_cached_prompt_tokens_total", "Prompt tokens that the prefix cache supplied."
        )
        self.calls = metrics.counter(
            "splitserve_requests_total", "Inference calls, by how they ended.", "outcome"
        )
        self._choices = metrics.counter(
            "splitserve_finished_choices_total", "Choices, by their finish reason.", "reason"
        )
        self.items = metrics.counter(
            "splitserve_media_items_total", "Media items, by where their rows came from.", "source"
        )
        # A rate misses the first increase of a series that did not exist before it.
        for counter, values in (
            (self.calls, _OUTCOMES),
            (self._choices, get_args(FinishReason)),
            (self.items, get_args(Source)),
        ):
            for value in values:
                counter.labels(value)
        labels = ("chat", PROVIDER, model_name)
        self._first_token.labels(*labels)
        self._per_token.labels(*labels)
        self._duration.labels(*labels, "")

    def count_first_token(self, timeline: Timeline, prompt_tokens: int, cached_tokens: int) -> None:
        began = timeline.began
        self._first_token.labels(*self._labels(timeline)).observe(
            began["decode"] - began["prepare"]
        )
        self._queue.observe(began["prefill"] - began["queue"])
        self._prefill.observe(began["decode"] - began["prefill"])
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(cached_tokens)

    def count_end(self, timeline: Timeline, outcome: str) -> None:
        labels, began = self._labels(timeline), timeline.began
        duration = self._duration.labels(*labels, "" if outcome == OK else outcome)
        duration.observe(timeline.ended - began["prepare"])
        if (generation := timeline.generation) is None:
            return
        for reason in generation.finish_reasons.values():
            self._choices.labels(reason).inc()
        longest = max(sequence.generated for sequence in generation.sequences)
        if outcome == OK and longest > 1:
            decoding = timeline.ended - began["decode"]
            self._per_token.labels(*labels).observe(decoding / (longest - 1))

    def _labels(self, timeline: Timeline) -> tuple[str, ...]:
        return timeline.operation, PROVIDER, self._model_name


def report_status(metrics: Metrics, status: Callable[[], Status]) -> None:
    """What is read from the engine's status, and only when somebody asks."""

    def add(name: str, meaning: str, read: Callable[[Status], Reading], *labels: str) -> None:
        metrics.reading(f"splitserve_{name}", meaning, lambda: read(status()), *labels)

    add(
        "state",
        "1 for the state that the server is in.",
        lambda now: {(state,): state == now.state for state in get_args(State)},
        "state",
    )
    add("requests_running", "Choices that are being computed.", lambda now: now.running)
    add(
        "requests_waiting",
        "Choices that wait, by what for.",
        lambda now: {(wait.value,): now.waiting.get(wait.value, 0) for wait in WaitReason},
        "reason",
    )
    add("kv_cache_pages", "KV pages by state.", lambda now: _states(now.kv_cache), "state")
    add(
        "region_blocks",
        "The region's blocks by state.",
        lambda now: _states(now.region) | {("quarantined",): now.region.quarantined},
        "state",
    )
    add("preemptions_total", "Choices sent back to the queue.", lambda now: now.preemptions)
    add("worker_restarts_total", "Restarts of the pipeline.", lambda now: now.restarts)
    add("encoders", "Known encoders, by whether they take work.", _encoders, "state")
    add(
        "host_joined",
        "1 for each other host that has joined, and 0 for one that is missing.",
        lambda now: {(str(host.node_rank),): host.state == "joined" for host in now.hosts},
        "node_rank",
    )
    add("embedding_bytes_total", "Bytes of rows handed over.", _bytes, "encoder", "transport")


def _states(pool: PoolStatus) -> dict[tuple[str, ...], float]:
    return {("free",): pool.free, ("cached",): pool.cached, ("held",): pool.held}


def _encoders(status: Status) -> Reading:
    ready = sum(encoder.state == "ready" for encoder in status.encoders)
    return {("ready",): ready, ("unavailable",): len(status.encoders) - ready}


def _bytes(status: Status) -> Reading:
    return {
        (encoder.address, transport): size
        for encoder in status.encoders
        for transport, size in (("region", encoder.region_bytes), ("stream", encoder.stream_bytes))
    }
