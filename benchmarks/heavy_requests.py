"""What a costly request does to other callers, against a plain request with as many choices.

    python -m benchmarks.heavy_requests [--rounds 3]

It runs on a tiny model, whose short steps hide no stall. Plain and costly requests take turns, are
watched for equally long, and each figure is a median over the rounds.
"""

import asyncio
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import httpx
import psutil
import typer

from benchmarks.variants import settings_for
from splitserve.launcher import launch
from splitserve.settings import MIB
from tests.support.heavy_requests import linked_definitions, terms, wide_object
from tests.support.tiny_model import tiny_checkpoint

MOST_RATIO, MOST_GROWTH = 3.0, 256 * MIB
SIZES = 1000, 10_000
_LEAST_WINDOW_S = 0.2
_PROBE_PAUSE_S = 0.02

Body = dict[str, Any]


def chat(**fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 4} | fields


def prompts(**fields: Any) -> Body:
    return {"prompt": terms(64), "max_tokens": 1} | fields


# A plain body, and what makes it costly at a size. `salt` keeps each round from any cache.
CASES: dict[str, tuple[Body, Callable[[int, str], Body]]] = {
    "chain of references": (
        chat(),
        lambda size, salt: {"guided_json": linked_definitions(size) | {"title": salt}},
    ),
    "bad words, 64 choices": (
        chat(n=64),
        # 115,000 fill --max-schema-size.
        lambda size, salt: {"bad_words": [salt, *terms(min(20 * size, 115_000))]},
    ),
    "list of answers, 64 choices": (
        chat(n=64),
        lambda size, salt: {"guided_choice": [salt, *terms(10 * size)]},
    ),
    "bad words, 64 prompts": (
        prompts(),
        lambda size, salt: {"bad_words": [salt, *terms(2 * size)]},
    ),
    "empty turns": (
        chat(),
        lambda size, _: {"messages": [{"role": "user", "content": ""}] * 50 * size},
    ),
    "optional properties": (
        chat(),
        lambda size, salt: {"guided_json": wide_object(2 * size) | {"title": salt}},
    ),
}


class Observed(NamedTuple):
    gap_s: float  # the longest in another stream
    wait_s: float  # the longest of a new request
    took_s: float
    status: int


async def post(http: httpx.AsyncClient, body: bytes) -> int:
    path = "/v1/completions" if body.startswith(b'{"prompt"') else "/v1/chat/completions"
    response = await http.post(path, content=body)
    if response.is_server_error:
        response.raise_for_status()
    return response.status_code


async def stream(http: httpx.AsyncClient, arrivals: list[float]) -> None:
    body = chat(max_tokens=4000, ignore_eos=True, stream=True, logprobs=True)
    while True:
        async with http.stream("POST", "/v1/chat/completions", json=body) as response:
            async for _ in response.raise_for_status().aiter_raw():
                arrivals.append(time.perf_counter())


async def observe(http: httpx.AsyncClient, body: Body, least_s: float) -> Observed:
    content, probe = json.dumps(body).encode(), json.dumps(chat(max_tokens=1)).encode()
    arrivals: list[float] = []
    waits: list[float] = []

    async def timed(content: bytes) -> tuple[float, int]:
        began = time.perf_counter()
        status = await post(http, content)
        return time.perf_counter() - began, status

    async with asyncio.TaskGroup() as group:
        streaming = group.create_task(stream(http, arrivals))
        while len(arrivals) < 5:
            await asyncio.sleep(0.005)
        del arrivals[:-1]
        request, end = group.create_task(timed(content)), time.perf_counter() + least_s
        while not request.done() or time.perf_counter() < end:
            waits.append((await timed(probe))[0])
            await asyncio.sleep(_PROBE_PAUSE_S)
        streaming.cancel()
    gap = max(later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()]))
    return Observed(gap, max(waits), *request.result())


def memory(roots: list[psutil.Process], field: str) -> dict[int, int]:
    """Bytes by pid, for the server's processes and all that they started."""
    sizes = {}
    for process in (each for root in roots for each in (root, *root.children(recursive=True))):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(rf"{field}:\s*(\d+) kB", status):
                sizes[process.pid] = 1024 * int(found[1])
    return sizes


async def growth(http: httpx.AsyncClient, body: Body, roots: list[psutil.Process]) -> int:
    """The most that one process rises above its size before. A new process starts from nothing."""
    before, most = memory(roots, "VmRSS"), 0
    for pid in before:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
    request = asyncio.create_task(post(http, json.dumps(body).encode()))
    while not request.done():
        await asyncio.wait([request], timeout=0.02)
        peaks = memory(roots, "VmHWM")
        most = max(most, *(peak - before.get(pid, 0) for pid, peak in peaks.items()))
    request.result()
    return most


async def measure(url: str, pids: list[int], rounds: int, scale: float) -> bool:
    roots, met = [psutil.Process(pid) for pid in pids], True
    headers = {"content-type": "application/json"}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=300, trust_env=False
    ) as http:
        await observe(http, chat(n=64), _LEAST_WINDOW_S)
        lasting = memory(roots, "VmRSS").keys()
        print("| Request | Size | Status | Seconds | Longest gap | Longest wait | Growth, MiB |")
        print("|---|---|---|---|---|---|---|")
        for name, (plain, costly) in CASES.items():
            for size in sorted({max(round(each * scale), 1) for each in SIZES}):
                grown = await growth(http, plain | costly(size, "memory"), roots)
                heavy, light = [], []
                for salt in map(str, range(rounds)):
                    heavy.append(await observe(http, plain | costly(size, salt), _LEAST_WINDOW_S))
                    light.append(await observe(http, plain, max(heavy[-1].took_s, _LEAST_WINDOW_S)))
                gap, wait, took, _ = map(median, zip(*heavy, strict=True))
                plain_gap, plain_wait, *_ = map(median, zip(*light, strict=True))
                met &= max(gap / plain_gap, wait / plain_wait) <= MOST_RATIO
                met &= grown <= MOST_GROWTH
                print(
                    f"| {name} | {size:,} | {heavy[-1].status} | {took:.2f} "
                    f"| {gap / plain_gap:.1f}x ({1000 * gap:.0f} ms) "
                    f"| {wait / plain_wait:.1f}x ({1000 * wait:.0f} ms) | {grown / MIB:.0f} |",
                    flush=True,
                )
    died = sorted(lasting - memory(roots, "VmRSS").keys())
    print(f"Processes that died: {died or 'none'}.")
    return met and not died


def main(
    rounds: int = 3,
    scale: Annotated[float, typer.Option(help="Multiplies every size.")] = 1.0,
) -> None:
    # The cache's pages count as growth when first written.
    settings = settings_for(str(tiny_checkpoint()), num_encoders=0, kv_cache_tokens=2**14)
    with launch(settings) as server:
        met = asyncio.run(measure(server.http_url, server.pids, rounds, scale))
    print(f"Within {MOST_RATIO:g}x and {MOST_GROWTH // MIB} MiB: {'yes' if met else 'no'}.")
    raise typer.Exit(0 if met else 1)


if __name__ == "__main__":
    typer.run(main)
