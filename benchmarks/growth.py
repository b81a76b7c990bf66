"""Time and memory at ten times the usual size, against the usual size and the work done.

    python -m benchmarks.growth [streams] [prompt] [pictures] [requests]

Each case has a server to itself. Memory is the peak PSS of its services, KV pages in use included.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from benchmarks.shares import COSTS
from benchmarks.variants import settings_for
from splitserve.launcher import launch
from splitserve.settings import DEFAULT_MODEL, MIB
from splitserve.tools.bench.endpoint import Endpoint, TimedReply
from splitserve.tools.bench.inputs import FreshInputs
from splitserve.tools.bench.processes import ProcessTree
from splitserve.tools.bench.workloads import SHORT_PROMPT_WORDS, count_template_tokens, together
from tests.support.tiny_model import tiny_checkpoint

Load = Callable[[Endpoint, FreshInputs, int], Awaitable[float]]
"""Sends a load of the given size, and returns its work in a unit of its own."""


def flop(reply: TimedReply) -> float:
    return COSTS[DEFAULT_MODEL].flop(reply.usage.prompt_tokens, reply.usage.completion_tokens)


async def streams(endpoint: Endpoint, inputs: FreshInputs, size: int) -> float:
    prompts = [inputs.text(SHORT_PROMPT_WORDS) for _ in range(size)]
    return sum(map(flop, await together(endpoint, prompts, 32)))


async def prompt(endpoint: Endpoint, inputs: FreshInputs, size: int) -> float:
    """Its work grows faster than its length: each token attends to all before it."""
    return flop(await endpoint.complete(inputs.text(size), 1))


async def pictures(endpoint: Endpoint, inputs: FreshInputs, size: int) -> float:
    await endpoint.complete([part for _ in range(size) for part in inputs.photo("low")], 1)
    return size


async def requests(endpoint: Endpoint, inputs: FreshInputs, size: int) -> float:
    """Runs on a tiny model, whose arithmetic cannot hide a cost that grows with each request."""
    for _ in range(size):
        await endpoint.complete(inputs.text(SHORT_PROMPT_WORDS), 2)
    return size


CASES: dict[str, tuple[Load, int]] = {
    "streams": (streams, 160),
    "prompt": (prompt, 8000),
    "pictures": (pictures, 10),
    "requests": (requests, 10_000),
}


async def grow(name: str, size: int, url: str, model: str, pids: list[int]) -> None:
    load, inputs, processes = CASES[name][0], FreshInputs(name), ProcessTree(*pids, pools=True)
    figures = []
    async with Endpoint(url, model) as endpoint:
        await count_template_tokens(endpoint, "warm-up")
        await load(endpoint, inputs, 1)
        at_rest = processes.memory_bytes()
        for each in (max(size // 10, 1), size):

            async def timed(each: int = each) -> tuple[float, float]:
                began = time.perf_counter()
                return await load(endpoint, inputs, each), time.perf_counter() - began

            (work, seconds), peak = await processes.peak_memory_during(timed())
            figures.append((work, seconds, peak))
            print(
                f"{name}, {each}: {seconds:.2f} s, {peak / MIB:,.0f} MiB "
                f"({(peak - at_rest) / MIB:+,.0f} over rest)"
            )
    work, seconds, memory = (large / small for small, large in zip(*figures, strict=True))
    print(f"{name}: {work:.1f}x the work in {seconds:.1f}x the time and {memory:.2f}x the memory")


def main(
    cases: Annotated[list[str] | None, typer.Argument()] = None,
    scale: Annotated[float, typer.Option(help="Multiplies every size.")] = 1.0,
    model: str = DEFAULT_MODEL,
) -> None:
    if not set(cases or ()) <= set(CASES):
        raise typer.BadParameter(f"choose from {', '.join(CASES)}")
    for name in cases or CASES:
        served = str(tiny_checkpoint()) if name == "requests" else model
        with launch(settings_for(served)) as server:
            size = max(round(CASES[name][1] * scale), 1)
            asyncio.run(grow(name, size, server.http_url, served, server.pids))


if __name__ == "__main__":
    typer.run(main)
