"""The HTTP edge: each dialect's routes, the tokenizer's, the operators', probes and metrics."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from decoder_service.api.http_admin import AdminRoutes
from decoder_service.api.http_exchange import HttpExchange
from decoder_service.api.outcomes import CallerLeftError, logged
from decoder_service.api.request_reader import RequestReader
from decoder_service.telemetry import Observer
from shared.serving.access import Keys
from shared.telemetry.metrics import CONTENT_TYPE
from splitserve.protocol import openai_format
from splitserve.protocol.anthropic_format import MessageWriter, parse_messages
from splitserve.protocol.dialect.call import Call
from splitserve.protocol.dialect.parts import NO_FILES
from splitserve.protocol.dialect.writer import Writer
from splitserve.protocol.errors import (
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    SplitserveError,
    StartupError,
    UnavailableError,
)
from splitserve.protocol.openai_format import CompletionWriter
from splitserve.protocol.records import Reply, Request
from splitserve.protocol.responses_format import NO_HISTORY, ResponseWriter, parse_response
from splitserve.protocol.strict_json import shorten
from splitserve.settings import DecoderSettings

if TYPE_CHECKING:
    from decoder_service.async_engine import AsyncEngine

T = TypeVar("T")

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_STATEFUL_ROUTES = {  # of the dialects' makers, by how their paths begin
    ("/v1/responses/", "/v1/conversations"): NO_HISTORY,
    ("/v1/files", "/v1/uploads"): NO_FILES,
    ("/v1/batches", "/v1/messages/batches"): "the server stores no jobs, so use `splitserve batch`",
}


class _NoRouteError(InvalidRequestError):
    http_status = 404


class _WrongMethodError(InvalidRequestError):
    http_status = 405


def create_app(engine: "AsyncEngine", reader: RequestReader, settings: DecoderSettings) -> ASGIApp:
    edge, admin = _Edge(engine, reader, settings), AdminRoutes(engine, reader)
    keys, observer = Keys(settings), engine.observer
    responses = partial(_Endpoint, "POST", keys=keys, observer=observer, dialect=ResponseWriter)
    messages = partial(responses, dialect=MessageWriter)
    endpoints = (
        _Endpoint("POST", "/v1/chat/completions", edge.chat, keys, observer),
        _Endpoint("POST", "/v1/completions", edge.completions, keys, observer),
        responses("/v1/responses", edge.responses),
        responses("/v1/responses/input_tokens", edge.count_response_tokens),
        messages("/v1/messages", edge.messages),
        messages("/v1/messages/count_tokens", edge.count_message_tokens),
        _Endpoint("POST", "/tokenize", edge.tokenize, keys, observer),
        _Endpoint("POST", "/detokenize", edge.detokenize, keys),
        _Endpoint("GET", "/tokenizer_info", edge.tokenizer_info, keys),
        _Endpoint("GET", "/is_sleeping", admin.is_sleeping, keys),
        _Endpoint("POST", "/sleep", admin.sleep, keys, changes_state=True),
        _Endpoint("POST", "/wake_up", admin.wake_up, keys, changes_state=True),
        _Endpoint(
            "POST", "/reset_prefix_cache", admin.reset_prefix_cache, keys, changes_state=True
        ),
        _Endpoint("POST", "/abort_requests", admin.abort_requests, keys, changes_state=True),
        _Endpoint(
            "POST",
            "/update_weights",
            admin.update_weights,
            keys,
            changes_state=True,
            names_path=True,
        ),
        _Endpoint("GET", "/v1/models", edge.models, keys),
        _Endpoint("GET", "/v1/models/{name:path}", edge.model, keys),
        _Endpoint("GET", "/health", edge.health, None),
        _Endpoint("GET", "/ready", edge.ready, None),
        _Endpoint("GET", "/metrics", edge.metrics, None),
    )

    async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        paths = ", ".join(endpoint.path for endpoint in endpoints if "{" not in endpoint.path)
        instead = (way for start, way in _STATEFUL_ROUTES.items() if path.startswith(start))
        advice = next(instead, f"try {paths}")
        error = _NoRouteError(f"There is nothing at {shorten(path)}; {advice}.")
        dialect = MessageWriter if path.startswith("/v1/messages") else CompletionWriter
        await HttpExchange(scope, receive, send, dialect).refuse(error)

    router = Router([Route(endpoint.path, endpoint) for endpoint in endpoints], default=no_route)
    if not settings.allowed_origins:
        return router
    return CORSMiddleware(
        router,
        allow_origins=[_as_browsers_send(origin) for origin in settings.allowed_origins],
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # SDKs add their own
        allow_private_network=True,  # a public page may call a server on the user's machine
        expose_headers=(*MessageWriter.request_id_headers, "retry-after"),
    )


def _as_browsers_send(origin: str) -> str:
    plain = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(plain):
        raise StartupError(
            "--allowed-origins takes one origin each time, such as http://localhost:5173, "
            f"or '*' for all; not {origin!r}."
        )
    return plain.removesuffix(_DEFAULT_PORTS.get(plain.partition(":")[0], ""))


@dataclass(frozen=True)
class _Endpoint:
    method: str
    path: str
    handle: Callable[[HttpExchange], Awaitable[None]]
    keys: Keys | None  # None: open to all
    observer: Observer | None = None  # None: neither traced nor counted, and logged for debugging
    changes_state: bool = False
    names_path: bool = False
    dialect: type[Writer] = CompletionWriter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self.dialect)
        name, request_id = f"{self.method} {self.path}", exchange.request_id
        observed = self.observer and self.observer.call(name, exchange.headers.items(), request_id)
        level = logging.INFO if observed or self.changes_state else logging.DEBUG
        try:
            with (
                suppress(CallerLeftError),
                observed or nullcontext(),
                logged(self.path, request_id, level),
            ):
                self._check_access(exchange)
                if scope["method"].replace("HEAD", "GET") != self.method:
                    raise _WrongMethodError(f"{self.path} takes {self.method}.")
                await self.handle(exchange)
        except SplitserveError as error:
            await exchange.refuse(error)

    def _check_access(self, exchange: HttpExchange) -> None:
        authorization = exchange.headers.get("authorization")
        if authorization is None and (key := exchange.headers.get("x-api-key")):
            authorization = f"Bearer {key}"  # as Anthropic's clients send it
        if self.keys is not None:
            self.keys.check(
                authorization, changes_state=self.changes_state, names_path=self.names_path
            )
        # Any page may post a form to a server on its visitor's machine. With this header, the
        # browser asks first, and so --allowed-origins decides.
        if self.changes_state and authorization is None and "origin" in exchange.headers:
            raise PermissionDeniedError(
                "A web page may change the server's state only with an Authorization header."
            )


class _Edge:
    def __init__(
        self, engine: "AsyncEngine", reader: RequestReader, settings: DecoderSettings
    ) -> None:
        self._engine = engine
        self._reader = reader
        self._settings = settings
        self._started = int(time.time())

    async def health(self, exchange: HttpExchange) -> None:
        if (reason := self._engine.unhealthy()) is not None:
            raise UnavailableError(reason)
        await exchange.answer({"state": self._engine.state})

    async def ready(self, exchange: HttpExchange) -> None:
        if (reason := self._engine.not_ready()) is not None:
            raise UnavailableError(reason)
        await exchange.answer({"state": self._engine.state})

    async def metrics(self, exchange: HttpExchange) -> None:
        await exchange.send(self._engine.observer.metrics.render(), CONTENT_TYPE)

    async def models(self, exchange: HttpExchange) -> None:
        await exchange.answer(openai_format.models_body(self._engine.model_info(), self._started))

    async def model(self, exchange: HttpExchange) -> None:
        info, name = self._engine.model_info(), exchange.path_params["name"]
        if name not in info.names:
            raise NotFoundError(
                f"The model '{shorten(name)}' is not served here; use {', '.join(info.names)}."
            )
        models = openai_format.models_body(info, self._started)["data"]
        await exchange.answer(models[info.names.index(name)])

    async def tokenize(self, exchange: HttpExchange) -> None:
        ids = await self._count(exchange, await self._read(exchange, openai_format.parse_tokenize))
        limit = self._engine.model_info().max_model_len
        await exchange.answer({"count": len(ids), "max_model_len": limit, "tokens": ids})

    async def detokenize(self, exchange: HttpExchange) -> None:
        tokens = await exchange.read(self._reader, openai_format.parse_detokenize)
        await exchange.answer({"prompt": await asyncio.to_thread(self._engine.detokenize, tokens)})

    async def tokenizer_info(self, exchange: HttpExchange) -> None:
        info = self._engine.tokenizer_info()
        await exchange.answer({**info.special_tokens, "chat_template": info.chat_template})

    async def chat(self, exchange: HttpExchange) -> None:
        await self._generate(exchange, await self._read(exchange, openai_format.parse_chat))

    async def completions(self, exchange: HttpExchange) -> None:
        parser = openai_format.parse_completion
        call = await exchange.read(self._reader, parser, self._settings.max_queued_requests)
        await self._generate(exchange, call)

    async def responses(self, exchange: HttpExchange) -> None:
        await self._generate(exchange, await self._read(exchange, parse_response))

    async def count_response_tokens(self, exchange: HttpExchange) -> None:
        [request] = (await self._read(exchange, parse_response)).requests
        ids = await self._count(exchange, request)
        await exchange.answer({"object": "response.input_tokens", "input_tokens": len(ids)})

    async def messages(self, exchange: HttpExchange) -> None:
        await self._generate(exchange, await self._read(exchange, parse_messages))

    async def count_message_tokens(self, exchange: HttpExchange) -> None:
        [request] = (await self._read(exchange, parse_messages)).requests
        await exchange.answer({"input_tokens": len(await self._count(exchange, request))})

    async def _read(self, exchange: HttpExchange, parser: Callable[[bytes, bool], T]) -> T:
        return await exchange.read(self._reader, parser, self._settings.ignore_tools)

    async def _count(self, exchange: HttpExchange, request: Request) -> Sequence[int]:
        async def count() -> Sequence[int]:
            return await self._engine.count_tokens(await self._reader.with_media(request))

        return await exchange.unless_caller_leaves(count())

    async def _generate(self, exchange: HttpExchange, call: Call) -> None:
        writer: Writer | None = None
        replies: list[list[Reply]] = [[] for _ in call.requests]

        async def run(prompt: int, request: Request) -> None:
            nonlocal writer
            request = await self._reader.with_media(request)
            async with aclosing(self._engine.generate(request, exchange.request_id)) as stream:
                async for reply in stream:
                    writer = writer or self._writer(exchange, call, reply)
                    if reply.checkpoint_digest not in ("", writer.checkpoint_digest):
                        raise UnavailableError("The weights changed between prompts; try again.")
                    if call.stream:
                        await exchange.events(writer, writer.chunks(prompt, reply))
                    else:
                        replies[prompt].append(reply)

        async def run_all() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for prompt, request in enumerate(call.requests):
                        group.create_task(run(prompt, request))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        await exchange.unless_caller_leaves(run_all())
        assert writer is not None  # every choice ends with a reply
        sampling = call.requests[0].sampling
        if call.stream:
            await exchange.events(writer, writer.last_chunks())
            await exchange.end_events()
        elif sampling.logprobs is None and sampling.prompt_logprobs is None:
            await exchange.answer(writer.whole(replies))
        else:  # a long answer has a hundred thousand of them
            await exchange.answer(await asyncio.to_thread(writer.whole, replies))

    def _writer(self, exchange: HttpExchange, call: Call, first: Reply) -> Writer:
        """It is made at the first token, when the model is sure to be loaded."""
        info = self._engine.model_info()
        return exchange.dialect(
            call,
            request_id=exchange.request_id,
            model=info.names[0],
            fingerprint=info.fingerprint,
            checkpoint_digest=first.checkpoint_digest or info.checkpoint_digest,
            detokenize=self._engine.detokenize,
        )
