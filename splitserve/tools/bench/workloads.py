"""What each workload sends, and the figures it takes from the replies."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from splitserve.tools.bench.endpoint import BenchError, Endpoint, ReportedUsage, TimedReply
from splitserve.tools.bench.inputs import Content, FreshInputs
from splitserve.tools.bench.processes import ProcessTree

OUTPUT_TOKENS = 128
SHORT_PROMPT_WORDS = 12
BATCH_STREAMS = 16
BATCH_PROMPT_TOKENS = 130
PREFILL_TOKENS = 1023
STALL_STREAMS = 4
STALL_PHOTOS = 2
STALL_STREAM_TOKENS = 8000  # must outlast the photos; the streams are then cut off
IDLE_SETTLE_S = 1.0
IDLE_WINDOW_S = 4.0


class Figure(msgspec.Struct, frozen=True):
    metric: str
    value: float
    work: ReportedUsage | None = None
    drafted: bool = False


@dataclass
class Turn:
    """One server's part in one round."""

    endpoint: Endpoint
    seed: str
    template_tokens: int
    """What the chat template adds to a prompt's words."""
    processes: ProcessTree | None = None
    is_subject: bool = False
    _photo_sent: bool = field(default=False, init=False)

    def inputs(self, purpose: str) -> FreshInputs:
        """Seeded by purpose, so that a server that skips a workload still gets the same inputs."""
        return FreshInputs(f"{self.seed}/{purpose}")

    async def ask_about_the_photo(self, purpose: str) -> TimedReply:
        """The round's one photo, behind text that is new for each `purpose`."""
        text = self.inputs(purpose).text(SHORT_PROMPT_WORDS)
        reply = await self.endpoint.complete(text + self.inputs("photo").photo(), 1)
        self._photo_sent = True
        return reply

    async def ensure_photo_is_seen(self) -> None:
        if not self._photo_sent:
            await self.ask_about_the_photo("new-photo")


Workload = Callable[[Turn], Awaitable[list[Figure]]]


async def count_template_tokens(endpoint: Endpoint, seed: str) -> int:
    """Also warms the server up, so that no round pays for its first request."""
    reply = await endpoint.complete(FreshInputs(seed).text(SHORT_PROMPT_WORDS), 8)
    return reply.usage.prompt_tokens - SHORT_PROMPT_WORDS


async def together(
    endpoint: Endpoint, prompts: Iterable[Content], tokens: int, ignore_eos: bool = True
) -> list[TimedReply]:
    """Sends all at once. If one fails, the others stop too and burden no later measurement."""
    calls = (endpoint.complete(prompt, tokens, ignore_eos=ignore_eos) for prompt in prompts)
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[TimedReply]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _work(replies: list[TimedReply]) -> ReportedUsage:
    return sum((reply.usage for reply in replies), ReportedUsage())


def output_rate(metric: str, replies: list[TimedReply]) -> Figure:
    """Output tokens/s of all, from the first request to the last token."""
    span_s = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    work = _work(replies)
    return Figure(metric, work.completion_tokens / span_s, work)


async def _rate_past_the_end(metric: str, endpoint: Endpoint, prompts: list[Content]) -> Figure:
    """Past its end token a model repeats itself, so that drafts hit as they would not in use."""
    figure = output_rate(metric, await together(endpoint, prompts, OUTPUT_TOKENS))
    return msgspec.structs.replace(figure, drafted=await endpoint.has_accepted_drafts())


async def single(turn: Turn) -> list[Figure]:
    prompt = turn.inputs("single").text(SHORT_PROMPT_WORDS)
    return [await _rate_past_the_end("single", turn.endpoint, [prompt])]


async def batch(turn: Turn) -> list[Figure]:
    inputs = turn.inputs("batch")
    words = BATCH_PROMPT_TOKENS - turn.template_tokens
    prompts = [inputs.text(words) for _ in range(BATCH_STREAMS)]
    return [await _rate_past_the_end("batch", turn.endpoint, prompts)]


async def prefill(turn: Turn, tokens: int = PREFILL_TOKENS) -> list[Figure]:
    prompt = turn.inputs("prefill").text(tokens - turn.template_tokens)
    reply = await turn.endpoint.complete(prompt, 1)
    return [Figure("prefill", reply.usage.prompt_tokens / reply.first_token_s, reply.usage)]


async def new_photo(turn: Turn) -> list[Figure]:
    asking = turn.ask_about_the_photo("new-photo")
    if turn.processes is None:
        reply, memory = await asking, []
    else:
        reply, peak_bytes = await turn.processes.peak_memory_during(asking)
        memory = [Figure("memory", peak_bytes / 2**30)]
    return [Figure("new-photo", reply.first_token_s, reply.usage), *memory]


async def seen_photo(turn: Turn) -> list[Figure]:
    await turn.ensure_photo_is_seen()
    reply = await turn.ask_about_the_photo("seen-photo")
    return [Figure("seen-photo", reply.first_token_s, reply.usage)]


async def _two_photos(turn: Turn, metric: str) -> Figure:
    """Seconds until the later photo's first token. Photos of one size are the same work."""
    inputs = turn.inputs(metric)
    prompts = [inputs.text(SHORT_PROMPT_WORDS) + inputs.photo() for _ in range(STALL_PHOTOS)]
    replies = await together(turn.endpoint, prompts, 1)
    return Figure(metric, max(reply.first_token_s for reply in replies), _work(replies))


async def stall(turn: Turn) -> list[Figure]:
    # Only the server under test has to show that it does not starve its encoder.
    idle = [await _two_photos(turn, "photos-idle")] if turn.is_subject else []
    inputs = turn.inputs("stall")
    streams = [TimedReply() for _ in range(STALL_STREAMS)]
    tasks = [
        asyncio.create_task(
            turn.endpoint.complete(inputs.text(SHORT_PROMPT_WORDS), STALL_STREAM_TOKENS, stream)
        )
        for stream in streams
    ]

    async def until_each_stream(condition: Callable[[list[float]], bool]) -> None:
        while not all(condition(stream.arrivals) for stream in streams):
            ended, _ = await asyncio.wait(tasks, timeout=0.02, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
                raise BenchError("a stream ended before the photos were answered")

    try:
        await until_each_stream(lambda arrivals: len(arrivals) >= 8)
        began = time.perf_counter()
        photos = await _two_photos(turn, "photos-busy")
        ended = time.perf_counter()
        # A gap that is still open counts in full.
        await until_each_stream(lambda arrivals: arrivals[-1] > ended)
    finally:
        await _cancel(tasks)
    gap_s = max(longest_gap_s(stream.arrivals, began, ended) for stream in streams)
    return [Figure("stall", gap_s, photos.work), photos, *idle]


def longest_gap_s(arrivals: list[float], began: float, ended: float) -> float:
    """The longest wait between two tokens, among the waits that overlap the given time."""
    pairs = itertools.pairwise(arrivals)
    return max(after - before for before, after in pairs if after > began and before <= ended)


async def idle(turn: Turn) -> list[Figure]:
    if turn.processes is None:
        return []
    await asyncio.sleep(IDLE_SETTLE_S)
    before = turn.processes.cpu_seconds()
    await asyncio.sleep(IDLE_WINDOW_S)
    return [Figure("idle", 100 * (turn.processes.cpu_seconds() - before) / IDLE_WINDOW_S)]


# In the order of a round. `idle` follows `stall`, so cut-off streams end before anything is timed.
WORKLOADS: dict[str, Workload] = {
    "single": single,
    "batch": batch,
    "prefill": prefill,
    "new-photo": new_photo,
    "seen-photo": seen_photo,
    "stall": stall,
    "idle": idle,
}
START = "start"
NAMES = (START, *WORKLOADS)
