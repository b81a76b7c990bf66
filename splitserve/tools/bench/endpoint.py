"""Streamed chat completions against one server, with the time at which each token arrived."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from typing import Self

import httpx
import msgspec

from splitserve.protocol.errors import SplitserveError
from splitserve.tools.bench.inputs import Content


class BenchError(SplitserveError):
    """A measurement could not be taken. The message is one line for the user."""


class ReportedUsage(msgspec.Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "ReportedUsage") -> "ReportedUsage":
        return ReportedUsage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
        )


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None


class _StreamedChoice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None

    @property
    def follows_a_token(self) -> bool:
        """False for the opening chunk, which some servers send before they compute anything."""
        return bool(self.delta.content or self.finish_reason or not self.delta.role)


class _Chunk(msgspec.Struct):
    choices: list[_StreamedChoice] = []
    usage: ReportedUsage | None = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
# A count above 0, under splitserve's prefix or vLLM's.
_ACCEPTED_DRAFTS = re.compile(r"^\S*spec_decode_num_accepted_tokens_total(\{.*\})? [1-9]", re.M)


@dataclass
class TimedReply:
    """One stream, filled in as it arrives. Times are `time.perf_counter` seconds."""

    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    usage: ReportedUsage = field(default_factory=ReportedUsage)
    text: str = ""

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def total_s(self) -> float:
        return self.arrivals[-1] - self.sent


class Endpoint:
    """An OpenAI-compatible server. `url` may end in `/v1` or not."""

    def __init__(self, url: str, model: str, timeout_s: float = 600, key: str | None = None):
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self.timeout_s = timeout_s
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=timeout_s,
            # A pool would queue streams here, and a kept connection may be closed as it is reused.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy's time is not the server's
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def is_ready(self) -> bool:
        """Asks `/ready`, or where the server has none, `/v1/models`."""
        try:
            response = await self._http.get("/ready", timeout=5)
            if response.status_code == httpx.codes.NOT_FOUND:
                response = await self._http.get("/v1/models", timeout=5)
        except httpx.TransportError:
            return False
        # A refused key is left for the first request, whose error says so.
        return not response.is_server_error

    async def has_accepted_drafts(self) -> bool:
        """Since its start, by its `/metrics`. False where they do not say."""
        try:
            response = await self._http.get("/metrics", timeout=5)
        except httpx.TransportError:
            return False
        return bool(_ACCEPTED_DRAFTS.search(response.text))

    async def complete(
        self,
        content: Content,
        tokens: int,
        reply: TimedReply | None = None,
        ignore_eos: bool = True,
    ) -> TimedReply:
        """Generates `tokens` greedy tokens, or without `ignore_eos` at most that many.

        Pass a `reply` to watch it fill.
        """
        reply = reply or TimedReply()
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": ignore_eos,
            "skip_special_tokens": False,  # a token without text could look like a stall
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply.sent = time.perf_counter()
        try:
            async with (
                asyncio.timeout(self.timeout_s),
                self._http.stream("POST", "/v1/chat/completions", json=body) as response,
            ):
                await _read(response, reply)
        except (TimeoutError, httpx.TimeoutException):
            raise BenchError(f"no full answer in {self.timeout_s:g} s; raise --timeout") from None
        except httpx.HTTPError as error:
            raise BenchError(f"request to {self.url} failed: {error!r}") from None
        except msgspec.DecodeError as error:
            raise BenchError(f"the stream is not in OpenAI's format: {error}") from None
        if not reply.arrivals or not reply.usage.prompt_tokens:
            raise BenchError("the stream held no tokens or no `usage`, so its work is unknown")
        if ignore_eos and reply.usage.completion_tokens != tokens:
            raise BenchError(
                f"{reply.usage.completion_tokens} tokens came instead of {tokens}; "
                "the server must support `ignore_eos`"
            )
        return reply


async def _read(response: httpx.Response, reply: TimedReply) -> None:
    if not response.is_success:
        await response.aread()
        raise BenchError(f"HTTP {response.status_code}: {response.text[:300]!r}")
    async for line in response.aiter_lines():
        now = time.perf_counter()
        if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
            continue
        chunk = _decode_chunk(data)
        if chunk.error:
            raise BenchError(f"the stream ended in an error: {chunk.error!r:.300}")
        if any(choice.follows_a_token for choice in chunk.choices):
            reply.arrivals.append(now)
        reply.text += "".join(choice.delta.content or "" for choice in chunk.choices)
        reply.usage = chunk.usage or reply.usage
