"""Replies and errors, written as OpenAI's JSON. A whole answer is a stream of one chunk."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from splitserve.protocol.dialect.call import Call
from splitserve.protocol.dialect.writer import Json, Writer, error_text
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.openai_format import logprobs
from splitserve.protocol.records import ModelInfo, Reply, ToolCall, Usage, join_replies

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: SplitserveError, request_id: str | None) -> Json:
    status = error.http_status
    general = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {
            "message": error_text(error),
            "type": _ERROR_TYPES.get(status, general),
            "param": None,
            "code": error.code,
            "request_id": request_id,
        }
    }


class CompletionWriter(Writer):
    """Prompt `p`'s choice `i` has the index `p * n + i`."""

    names_events = False
    error_body = staticmethod(error_body)

    def __init__(self, call: Call, **names: Any) -> None:
        super().__init__(call, **names)
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{self._request_id}",
            "object": "chat.completion.chunk" if call.chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
            **self._origin,
        }
        self._openings: dict[int, Reply] = {}  # by prompt: the reply that describes it
        self._early: dict[int, list[Reply]] = {}  # by prompt: replies that came before that one
        self._offsets: dict[int, int] = {}  # by choice that has begun: its characters so far
        self._usages: dict[int, Usage] = {}  # by prompt

    def chunks(self, prompt: int, reply: Reply) -> list[Json]:
        if prompt not in self._openings and reply.index != 0:
            self._early.setdefault(prompt, []).append(reply)
            return []
        chunks = []
        for piece in (reply, *self._early.pop(prompt, ())):
            chunk: Json = {**self._head}
            chunk["choices"] = [self._choice(prompt, piece, "delta", chunk)]
            if self._call.include_usage:
                chunk["usage"] = None
            chunks.append(chunk)
        return chunks

    def last_chunks(self) -> list[Json]:
        if not self._call.include_usage:
            return []
        return [{**self._head, "choices": [], "usage": self._usage()}]

    def whole(self, replies: Sequence[Sequence[Reply]]) -> Json:
        body: Json = {**self._head}
        if self._call.chat:
            body["object"] = "chat.completion"
        body["choices"] = [
            self._choice(prompt, reply, "message", body)
            for prompt, stream in enumerate(replies)
            for reply in join_replies(stream)
        ]
        body["usage"] = self._usage()
        return body

    def _choice(self, prompt: int, reply: Reply, message_field: str, body: Json) -> Json:
        call = self._call
        opening = self._openings.setdefault(prompt, reply)
        if reply.usage is not None:
            self._usages[prompt] = reply.usage
        if call.prompt_only:
            reply = Reply(index=reply.index, seed=reply.seed, finish_reason="length")
        index = prompt * call.requests[prompt].choices + reply.index
        first = index not in self._offsets
        self._offsets.setdefault(index, 0)

        choice: Json = {"index": index, "logprobs": None, "finish_reason": reply.finish_reason}
        if call.chat:
            role = {"role": "assistant"} if first else {}
            choice[message_field] = {**role, "content": reply.text}
            if reply.reasoning or reply.tool_calls:
                self._add_reasoning_and_calls(choice[message_field], reply, message_field)
            if call.functions and reply.finish_reason == "tool_calls":
                choice["finish_reason"] = "function_call"
            if self._sampling.logprobs is not None:
                choice["logprobs"] = logprobs.for_chat(reply.logprobs, call.tokens_as_ids)
        else:
            self._complete(choice, prompt, reply, echo=first and call.echo)

        if reply.finish_reason:
            choice["stop_reason"] = reply.stop_reason
        if call.token_ids:
            choice["token_ids"] = reply.token_ids
        if reply.digests:
            choice["digests"] = msgspec.to_builtins(reply.digests)
        if first:
            choice["seed"] = reply.seed
            holder = body if call.chat else choice  # where vLLM puts them
            if call.token_ids:
                holder["prompt_token_ids"] = opening.prompt_token_ids
            if call.prompt_logprobs:
                holder["prompt_logprobs"] = logprobs.for_prompt(opening.prompt_logprobs)
        return choice

    def _add_reasoning_and_calls(self, message: Json, reply: Reply, message_field: str) -> None:
        is_delta = message_field == "delta"
        if not reply.text and (is_delta or reply.tool_calls):
            message["content"] = None
        if reply.reasoning:
            message["reasoning"] = reply.reasoning
        if not reply.tool_calls:
            return
        # Some clients read only one delta of each call from a chunk.
        calls = join_replies([reply])[0].tool_calls
        if self._call.functions:
            message["function_call"] = _function(calls[0])
        else:
            message["tool_calls"] = [_tool_call(call, is_delta) for call in calls]

    def _complete(self, choice: Json, prompt: int, reply: Reply, *, echo: bool) -> None:
        opening = self._openings[prompt]
        choice["text"] = reply.text
        if echo:
            text = self._call.requests[prompt].prompt or self._spell(opening.prompt_token_ids)
            choice["text"] = text + reply.text
        if self._sampling.logprobs is None:
            return
        tokens = opening.prompt_logprobs + reply.logprobs if echo else reply.logprobs
        head = opening.prompt_token_ids[:1] if echo else ()  # an abort may come before the prompt
        first_token = self._spell(head) if head else ""
        first = (head[0], first_token) if head else None
        index, as_ids = choice["index"], self._call.tokens_as_ids
        choice["logprobs"] = logprobs.for_completion(tokens, self._offsets[index], first, as_ids)
        self._offsets[index] += len(first_token) + sum(map(logprobs.characters, tokens))

    def _spell(self, token_ids: Sequence[int]) -> str:
        if self._detokenize is None:
            raise InvalidRequestError(
                "echo of token ids or with logprobs works over HTTP only; use prompt_logprobs."
            )
        return self._detokenize(token_ids)

    def _usage(self) -> Json:
        usages = self._usages.values()
        prompt = sum(usage.prompt_tokens for usage in usages)
        generated = 0 if self._call.prompt_only else sum(u.completion_tokens for u in usages)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
        }
        if reasoning := sum(usage.reasoning_tokens for usage in usages):
            counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return counts


def _tool_call(call: ToolCall, is_delta: bool) -> Json:
    index = {"index": call.index} if is_delta else {}
    opening = {"id": call.id, "type": "function"} if call.name else {}
    return {**index, **opening, "function": _function(call)}


def _function(call: ToolCall) -> Json:
    return {**({"name": call.name} if call.name else {}), "arguments": call.arguments}


def models_body(info: ModelInfo, created: int) -> Json:
    model = {"object": "model", "created": created, "owned_by": "splitserve"}
    return {
        "object": "list",
        "data": [{"id": name, **model, "max_model_len": info.max_model_len} for name in info.names],
    }
