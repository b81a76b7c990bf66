"""The gRPC edge: its server, and the `Inference` service."""

import asyncio
import logging
from contextlib import aclosing
from typing import TYPE_CHECKING

import grpc

from decoder_service.api.grpc_admin import Admin
from decoder_service.api.grpc_call import answering, parsed
from decoder_service.api.request_reader import RequestReader
from decoder_service.api.value_count import count_values
from shared.serving import rpc
from splitserve.protocol import wire
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.records import Reply, Request
from splitserve.protocol.strict_json import FEW_VALUES
from splitserve.settings import DecoderSettings
from splitserve.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from decoder_service.async_engine import AsyncEngine

INFERENCE = "splitserve.v1.Inference"
ADMIN = "splitserve.v1.Admin"

_GENERATE, _COUNT_TOKENS = f"{INFERENCE}/Generate", f"{INFERENCE}/CountTokens"


def create_grpc_server(
    engine: "AsyncEngine", reader: RequestReader, settings: DecoderSettings
) -> grpc.aio.Server:
    def is_serving(service: str) -> bool:
        return (engine.not_ready() if service == INFERENCE else engine.unhealthy()) is None

    async def refuse(call: str, context: rpc.Context, error: SplitserveError) -> None:
        observer = engine.observer if call in (_GENERATE, _COUNT_TOKENS) else None
        async with answering(call, context, observer, logging.INFO if observer else logging.DEBUG):
            raise error

    # Handlers take and give bytes, so that a request is measured before it is parsed.
    edge, admin = _Inference(engine, reader), Admin(engine)
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
    services: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {
        INFERENCE: {
            "Generate": stream(edge.generate),
            "CountTokens": unary(edge.count_tokens),
            "GetModelInfo": unary(edge.get_model_info),
            "Detokenize": unary(edge.detokenize),
            "GetTokenizerInfo": unary(edge.get_tokenizer_info),
        },
        ADMIN: {
            "GetStatus": unary(admin.get_status),
            "Sleep": unary(admin.sleep),
            "Wake": unary(admin.wake),
            "StartProfile": unary(admin.start_profile),
            "StopProfile": stream(admin.stop_profile),
            "ResetPrefixCache": unary(admin.reset_prefix_cache),
            "AbortRequests": unary(admin.abort_requests),
            "UpdateWeights": unary(admin.update_weights),
        },
    }
    server = rpc.create_server(settings, list(services), is_serving, refuse)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, calls) for name, calls in services.items()]
    )
    return server


class _Inference:
    def __init__(self, engine: "AsyncEngine", reader: RequestReader) -> None:
        self._engine = engine
        self._reader = reader

    async def generate(self, payload: bytes, context: rpc.Context) -> None:
        async with answering(_GENERATE, context, self._engine.observer) as request_id:
            request = await self._receive(payload)
            async with aclosing(self._engine.generate(request, request_id)) as replies:
                async for reply in replies:
                    if reply.prompt_logprobs:
                        await context.write(await asyncio.to_thread(_serialize, reply))
                    else:
                        await context.write(_serialize(reply))

    async def count_tokens(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering(_COUNT_TOKENS, context, self._engine.observer):
            ids = await self._engine.count_tokens(await self._receive(payload))
            return pb.CountTokensReply(count=len(ids), token_ids=ids).SerializeToString()

    async def get_model_info(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("GetModelInfo", context, level=logging.DEBUG):
            return wire.to_proto(self._engine.model_info(), pb.ModelInfo).SerializeToString()

    async def detokenize(self, payload: bytes, context: rpc.Context) -> bytes:
        def spell() -> str:
            self._reader.check_size(0, count_values(payload, pb.TokenIds, self._reader.most_values))
            return self._engine.detokenize(parsed(payload, pb.TokenIds).token_ids)

        async with answering("Detokenize", context, level=logging.DEBUG):
            self._reader.check_size(len(payload))
            return pb.DetokenizeReply(text=await asyncio.to_thread(spell)).SerializeToString()

    async def get_tokenizer_info(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("GetTokenizerInfo", context, level=logging.DEBUG):
            info = self._engine.tokenizer_info()
            return wire.to_proto(info, pb.TokenizerInfo).SerializeToString()

    async def _receive(self, payload: bytes) -> Request:
        self._reader.check_size(len(payload))
        values = count_values(payload, pb.GenerateRequest, FEW_VALUES)
        return await self._reader.with_media(await self._reader.parse(self._parse, payload, values))

    def _parse(self, payload: bytes) -> Request:
        most, values = self._reader.most_values, 0
        if len(payload) > most:  # a value takes at least one byte
            values = count_values(payload, pb.GenerateRequest, most)
            self._reader.check_size(0, values)
        message = parsed(payload, pb.GenerateRequest)
        # These are JSON text, so a character counts as a value.
        values += len(message.chat_template_kwargs) + len(message.mm_processor_kwargs)
        self._reader.check_size(0, values)
        return wire.request_from_proto(message)


def _serialize(reply: Reply) -> bytes:
    return wire.reply_to_proto(reply).SerializeToString()
