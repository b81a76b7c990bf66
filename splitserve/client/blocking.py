"""The client for ordinary code."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, Self

import grpc

from splitserve.client.connection import DEFAULT_ADDRESS, Connection, update_request
from splitserve.client.questions import Source, question_request
from splitserve.protocol import wire
from splitserve.protocol.records import (
    Detail,
    ModelInfo,
    ProfileKind,
    Reply,
    Request,
    Status,
    TokenizerInfo,
    Trace,
    WakeTag,
)
from splitserve.v1 import admin_pb2 as admin
from splitserve.v1 import inference_pb2 as pb


class Client:
    """A connection to a server's gRPC port. Threads may share it.

    `tls` trusts the system's authorities; `ca_file` turns TLS on and trusts that PEM file instead.
    Each `timeout` is in seconds, for the whole call. Failures raise `SplitserveError`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection = Connection(grpc, address, api_key, tls, ca_file)

    def generate(
        self, request: Request, *, timeout: float | None = None, request_id: str | None = None
    ) -> Generator[Reply, None, None]:
        """Streams the replies. Closing or dropping the stream cancels the request."""
        with self._connection.call(timeout, request_id) as options:
            call = self._connection.inference.Generate(wire.request_to_proto(request), **options)
            try:
                for message in call:
                    yield wire.reply_from_proto(message)
            finally:
                call.cancel()

    def stream(
        self,
        question: str,
        *media: Source,
        detail: Detail = "auto",
        system: str | None = None,
        timeout: float | None = None,
        **sampling: Any,
    ) -> Generator[str, None, None]:
        """Streams the text of an answer. Other keywords are fields of `Sampling`."""
        request = question_request(question, media, detail, system, sampling)
        with closing(self.generate(request, timeout=timeout)) as replies:
            yield from (reply.text for reply in replies if reply.text)

    def ask(
        self,
        question: str,
        *media: Source,
        detail: Detail = "auto",
        system: str | None = None,
        timeout: float | None = None,
        **sampling: Any,
    ) -> str:
        """The whole text of an answer. Other keywords are fields of `Sampling`."""
        request = question_request(question, media, detail, system, sampling)
        return "".join(reply.text for reply in self.generate(request, timeout=timeout))

    def count_tokens(self, request: Request, *, timeout: float | None = None) -> tuple[int, ...]:
        """The ids of the prompt's tokens, those of media included."""
        message = wire.request_to_proto(request)
        with self._connection.call(timeout) as options:
            return tuple(self._connection.inference.CountTokens(message, **options).token_ids)

    def model_info(self, *, timeout: float | None = 30) -> ModelInfo:
        with self._connection.call(timeout) as options:
            message = self._connection.inference.GetModelInfo(pb.GetModelInfoRequest(), **options)
        return wire.from_proto(message, ModelInfo)

    def detokenize(self, token_ids: Iterable[int], *, timeout: float | None = 30) -> str:
        """What the tokens spell, control tokens included."""
        request = wire.message_of(pb.TokenIds, token_ids=token_ids)
        with self._connection.call(timeout) as options:
            message = self._connection.inference.Detokenize(request, **options)
        return str(message.text)

    def tokenizer_info(self, *, timeout: float | None = 30) -> TokenizerInfo:
        request = pb.GetTokenizerInfoRequest()
        with self._connection.call(timeout) as options:
            message = self._connection.inference.GetTokenizerInfo(request, **options)
        return wire.from_proto(message, TokenizerInfo)

    def status(self, *, timeout: float | None = 30) -> Status:
        with self._connection.call(timeout) as options:
            message = self._connection.admin.GetStatus(admin.GetStatusRequest(), **options)
        return wire.from_proto(message, Status)

    def sleep(self, level: int = 1, *, timeout: float | None = None) -> Status:
        """Frees the KV cache, and moves the weights to host memory (1) or drops them (2)."""
        request = wire.message_of(admin.SleepRequest, level=level)
        with self._connection.call(timeout) as options:
            message = self._connection.admin.Sleep(request, **options)
        return wire.from_proto(message, Status)

    def wake(self, tags: Iterable[WakeTag] = (), *, timeout: float | None = None) -> Status:
        """Brings back what the tags name, or with none, all that `sleep` freed."""
        request = wire.message_of(admin.WakeRequest, tags=tags)
        with self._connection.call(timeout) as options:
            message = self._connection.admin.Wake(request, **options)
        return wire.from_proto(message, Status)

    def update_weights(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        timeout: float | None = None,
    ) -> ModelInfo:
        """Serves the weights of a folder on the server's host, or of a hub name, from now on."""
        request = update_request(model, revision)
        with self._connection.call(timeout) as options:
            message = self._connection.admin.UpdateWeights(request, **options)
        return wire.from_proto(message, ModelInfo)

    def reset_prefix_cache(self, *, timeout: float | None = 30) -> Status:
        """Forgets the prompts seen so far. No answer changes."""
        request = admin.ResetPrefixCacheRequest()
        with self._connection.call(timeout) as options:
            message = self._connection.admin.ResetPrefixCache(request, **options)
        return wire.from_proto(message, Status)

    def abort(self, request_ids: Iterable[str], *, timeout: float | None = 30) -> tuple[str, ...]:
        """Ends these requests with the finish reason `abort`. Returns those that were open."""
        request = wire.message_of(admin.RequestIds, request_ids=request_ids)
        with self._connection.call(timeout) as options:
            message = self._connection.admin.AbortRequests(request, **options)
        return tuple(message.request_ids)

    def start_profile(self, kind: ProfileKind = "torch", *, timeout: float | None = None) -> None:
        """Starts a profiler in every rank and encoder."""
        request = wire.message_of(admin.StartProfileRequest, kind=kind)
        with self._connection.call(timeout) as options:
            self._connection.admin.StartProfile(request, **options)

    def stop_profile(self, *, timeout: float | None = None) -> tuple[Trace, ...]:
        """Stops the profilers, and returns each process's trace."""
        with self._connection.call(timeout) as options:
            chunks = list(self._connection.admin.StopProfile(admin.StopProfileRequest(), **options))
        return wire.traces_from_proto(chunks)

    def close(self) -> None:
        """Closes the connection, which cancels its open requests."""
        self._connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
