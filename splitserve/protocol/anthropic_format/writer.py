"""Replies and errors, written as a message or as its events."""

import msgspec

from splitserve.protocol.anthropic_format.requests import ThreadRefusedError
from splitserve.protocol.dialect.sections import Section, SectionWriter
from splitserve.protocol.dialect.writer import ABORTED, Json, error_text
from splitserve.protocol.errors import ContextLengthError, SplitserveError, UnavailableError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one


class MessageWriter(SectionWriter):
    request_id_headers = (*SectionWriter.request_id_headers, "request-id")

    @staticmethod
    def error_body(error: SplitserveError, request_id: str | None) -> Json:
        status, message = error.http_status, error_text(error)
        if isinstance(error, ContextLengthError):
            message = f"prompt is too long: {message}"  # at these words, agents shorten a history
        general = "invalid_request_error" if status < 500 else "api_error"
        body: Json = {"type": _ERROR_TYPES.get(status, general), "message": message}
        if isinstance(error, ThreadRefusedError):
            body["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": body, "request_id": request_id}

    def last_chunks(self) -> list[Json]:
        ending = {"delta": self._stop(), "usage": self._counts(), **self._extra_fields()}
        return [{"type": "message_delta", **ending}, {"type": "message_stop"}]

    def _began(self) -> list[Json]:
        usage = {"input_tokens": len(self._first.prompt_token_ids), "output_tokens": 0}
        stop = {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self._message(stop, usage)}]

    def _opened(self, section: Section) -> list[Json]:
        block = _block(section)
        return [{"type": "content_block_start", "index": section.index, "content_block": block}]

    def _grew(self, section: Section, piece: str) -> Json:
        kind, name = _DELTAS[section.kind]
        return _delta(section, {"type": kind, name: piece})

    def _closed(self, section: Section) -> list[Json]:
        stop = {"type": "content_block_stop", "index": section.index}
        if section.kind != "reasoning":
            return [stop]
        return [_delta(section, {"type": "signature_delta", "signature": _SIGNATURE}), stop]

    def _body(self) -> Json:
        return self._message(self._stop(), self._counts())

    def _message(self, stop: Json, usage: Json) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [_block(section) for section in self._sections],
            **stop,
            "usage": usage,
            **self._extra_fields(),
        }

    def _stop(self) -> Json:
        finish, stop = self._last.finish_reason, self._last.stop_reason
        if finish == "abort":  # no stop reason would be true
            raise UnavailableError(ABORTED)
        if finish == "length":
            at_limit = self._usage.completion_tokens == self._sampling.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif finish == "tool_calls":
            reason = "tool_use"
        elif isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # here the two add up
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block(section: Section) -> Json:
    if section.kind == "text":
        return {"type": "text", "text": section.text}
    if section.kind == "reasoning":
        signature = "" if section.status == "in_progress" else _SIGNATURE
        return {"type": "thinking", "thinking": section.text, "signature": signature}
    # Half a call is no object. A whole one goes out as it was written, with every digit.
    arguments = msgspec.Raw(section.text) if section.status == "completed" else {}
    call = section.call
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _delta(section: Section, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": section.index, "delta": delta}
