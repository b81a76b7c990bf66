"""How much of the machine's read bandwidth and matrix rate the server under test reaches."""

import statistics

import msgspec

from splitserve.tools.bench.results import Measurement, Results
from splitserve.tools.bench.workloads import BATCH_STREAMS


class Cost(msgspec.Struct, frozen=True):
    """The least that a model must read and compute, in bfloat16."""

    layer_weights: float
    head_weights: float
    attention_flop_per_pair: float
    photo_flop: float

    @property
    def step_bytes(self) -> float:
        return 2 * (self.layer_weights + self.head_weights)

    def flop(self, prompt_tokens: float, output_tokens: float) -> float:
        tokens = prompt_tokens + output_tokens - 1
        linear = 2 * (self.layer_weights * tokens + self.head_weights * output_tokens)
        return linear + self.attention_flop_per_pair * tokens**2 / 2


COSTS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": Cost(
        layer_weights=30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536),
        head_weights=49280 * 576,
        attention_flop_per_pair=30 * 4 * 576,
        photo_flop=17 * 213e9,  # tiles
    )
}


class Share(msgspec.Struct, frozen=True):
    metric: str
    limit: str
    fraction: float


def shares(results: Results) -> list[Share]:
    """Empty for a model whose cost is not known."""
    cost = COSTS.get(results.model)
    if not cost or not results.limits:
        return []
    read = statistics.median(each.read_bytes_per_s for each in results.limits)
    multiply = statistics.median(each.flop_per_s for each in results.limits)
    found = []
    for metric in ("single", "batch", "prefill", "new-photo", "seen-photo"):
        if not (samples := results.of(results.servers[0], metric)):
            continue
        if metric == "single":
            rate = statistics.median(each.value for each in samples) * cost.step_bytes
            found.append(Share(metric, "read bandwidth", rate / read))
        else:
            rate = statistics.median(_flop_per_s(cost, each) for each in samples)
            found.append(Share(metric, "matrix rate", rate / multiply))
    return found


def _flop_per_s(cost: Cost, sample: Measurement) -> float:
    assert sample.work
    prompt, output = sample.work.prompt_tokens, sample.work.completion_tokens
    match sample.metric:
        case "batch":
            each = cost.flop(prompt / BATCH_STREAMS, output / BATCH_STREAMS)
            return BATCH_STREAMS * each * sample.value / output
        case "prefill":
            return cost.flop(prompt, output) * sample.value / prompt
        case "new-photo":
            return (cost.flop(prompt, output) + cost.photo_flop) / sample.value
        case _:
            return cost.flop(prompt, output) / sample.value
