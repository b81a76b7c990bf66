"""Checks a live server's exactness: the same probes in different company, step by step."""

import asyncio
import io
import random
import secrets
from collections.abc import Sequence
from typing import Literal

import msgspec
import PIL.Image
from msgspec import Struct

from splitserve.client import AsyncClient
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.records import Image, Message, ModelInfo, Request, Sampling, StepDigest

Stage = Literal["prompt", "model", "logit processing", "sampler"]

_LONG_PROMPT_TOKENS = 700  # more than one step takes by default


class Transcript(Struct, frozen=True):
    """How one answer came about."""

    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    digests: tuple[StepDigest, ...]


class Difference(Struct, frozen=True):
    step: int  # 1 chose the first token
    stage: Stage


def first_difference(a: Transcript, b: Transcript) -> Difference | None:
    """Each stage feeds the next, so the first one whose output differs is the cause."""
    if a.prompt != b.prompt:
        return Difference(1, "prompt")
    steps = zip(a.digests, b.digests, a.tokens, b.tokens, strict=True)
    for step, (digest_a, digest_b, token_a, token_b) in enumerate(steps, 1):
        if digest_a.logits != digest_b.logits:
            return Difference(step, "model")
        if digest_a.distribution != digest_b.distribution:
            return Difference(step, "logit processing")
        if token_a != token_b:
            return Difference(step, "sampler")
    return None


def earliest(reference: Transcript, others: Sequence[Transcript]) -> Difference | None:
    differences = filter(None, (first_difference(reference, other) for other in others))
    return min(differences, key=lambda difference: difference.step, default=None)


def probes(model: ModelInfo, steps: int) -> dict[str, Request]:
    """Requests that between them use every stage. Each runs for exactly `steps` tokens."""
    greedy = Sampling(max_tokens=steps, ignore_eos=True, temperature=0, seed=1)
    sampled = msgspec.structs.replace(greedy, temperature=1.0, top_p=0.95)
    penalized = msgspec.structs.replace(
        sampled, top_k=40, frequency_penalty=0.5, repetition_penalty=1.2, no_repeat_ngram_size=3
    )
    length = max(1, min(_LONG_PROMPT_TOKENS, model.max_model_len - steps))
    requests = {
        "greedy": Request(prompt="The tide comes in because", sampling=greedy),
        "sampled": Request(prompt="Once upon a time, far from any road,", sampling=sampled),
        "penalties": Request(prompt="One, two, three, one, two,", sampling=penalized),
        "long prompt": Request(
            prompt_token_ids=tuple(3 + index * index % 97 for index in range(length)),
            sampling=sampled,
        ),
    }
    if "image" in model.media_kinds:
        question = Message("user", (Image(_noise(), "low"), "Describe this picture."))
        requests["picture"] = Request(messages=(question,), sampling=sampled)
    return requests


async def run_alone(client: AsyncClient, requests: dict[str, Request]) -> dict[str, Transcript]:
    return {name: await _trace(client, request) for name, request in requests.items()}


async def run_in_crowd(
    client: AsyncClient, requests: dict[str, Request], size: int
) -> dict[str, list[Transcript]]:
    """`size` probes at once, each at least once. Half join while the others are generating."""
    names = [list(requests)[index % len(requests)] for index in range(max(size, len(requests)))]
    generating = asyncio.Event()

    async def run(index: int, name: str) -> Transcript:
        if index % 2:
            await generating.wait()
        return await _trace(client, requests[name], generating)

    traces: dict[str, list[Transcript]] = {name: [] for name in requests}
    for name, trace in zip(
        names, await asyncio.gather(*map(run, range(len(names)), names)), strict=True
    ):
        traces[name].append(trace)
    return traces


async def _trace(
    client: AsyncClient, probe: Request, started: asyncio.Event | None = None
) -> Transcript:
    # With a salt of its own, nothing comes from a cache: every run computes all it uses.
    request = msgspec.structs.replace(
        probe, cache_salt=secrets.token_hex(16), return_digests=True, return_token_ids=True
    )
    prompt: list[int] = []
    tokens: list[int] = []
    digests: list[StepDigest] = []
    async for reply in client.generate(request):
        prompt += reply.prompt_token_ids
        tokens += reply.token_ids
        digests += reply.digests
        if started:
            started.set()
    if not len(digests) == len(tokens) == probe.sampling.max_tokens:
        raise SplitserveError(
            f"The server sent {len(tokens)} tokens and {len(digests)} digests for "
            f"{probe.sampling.max_tokens} steps; lower --steps if its context is that short."
        )
    return Transcript(tuple(prompt), tuple(tokens), tuple(digests))


def _noise() -> bytes:
    saved = io.BytesIO()
    PIL.Image.frombytes("RGB", (96, 64), random.Random(0).randbytes(96 * 64 * 3)).save(saved, "PNG")
    return saved.getvalue()
