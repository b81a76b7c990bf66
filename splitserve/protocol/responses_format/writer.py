"""Replies, written as a response or as its events."""

import re
import time
from itertools import count
from typing import Any

import msgspec

from splitserve.protocol.dialect.call import Call
from splitserve.protocol.dialect.sections import CUT_OFF, Section, SectionWriter
from splitserve.protocol.dialect.writer import Json, error_text
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.openai_format import error_body, logprobs
from splitserve.protocol.records import Reply

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseWriter(SectionWriter):
    def __init__(self, call: Call, **names: Any) -> None:
        super().__init__(call, **names)
        self._created = int(time.time())
        self._numbers = count()
        # Each is encoded once, since the last events repeat them all.
        self._logprobs: list[msgspec.Raw] = []  # of the text that is written
        self._waiting: list[msgspec.Raw] = []  # of tokens that have shown nothing yet

    @staticmethod
    def error_body(error: SplitserveError, request_id: str | None) -> Json:
        """The engine's advice names the length limit as the other dialects do."""
        message = re.sub(r"\bmax_tokens\b", "max_output_tokens", str(error))
        return error_body(type(error)(message), request_id)

    def chunks(self, prompt: int, reply: Reply) -> list[Json]:
        if reply.logprobs:
            entries = logprobs.for_chat(reply.logprobs, self._call.tokens_as_ids)["content"]
            self._waiting += (msgspec.Raw(msgspec.json.encode(entry)) for entry in entries)
        return super().chunks(prompt, reply)

    def last_chunks(self) -> list[Json]:
        response = self._body()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: SplitserveError) -> list[Json]:
        """The SDKs raise at the first event's `error`, and other clients wait for the second."""
        details = error_body(error, self._request_id)["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        code = _FAILURE_CODES.get(error.http_status, "server_error")
        if self._open:
            self._open.status = "incomplete"
        failed = self._response("failed", error={"code": code, "message": error_text(error)})
        return [
            {"type": "error", "sequence_number": next(self._numbers), **flat, "error": details},
            self._event("failed", response=failed),
        ]

    def _began(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def _opened(self, section: Section) -> list[Json]:
        item = self._item(section)
        events = [self._event("output_item.added", output_index=section.index, item=item)]
        if section.kind != "call":
            events.append(self._about(section, "content_part.added", part=self._part(section)))
        return events

    def _grew(self, section: Section, piece: str) -> Json:
        event = self._about(section, f"{_EVENT_NAMES[section.kind]}.delta", delta=piece)
        waiting, self._waiting = self._waiting, []
        if section.kind == "text":
            event["logprobs"] = waiting
            self._logprobs += waiting
        return event

    def _closed(self, section: Section) -> list[Json]:
        done, item = f"{_EVENT_NAMES[section.kind]}.done", self._item(section)
        if section.kind == "call":
            events = [self._about(section, done, arguments=item["arguments"])]
        else:
            [part] = item["content"]
            shown = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [
                self._about(section, done, **shown),
                self._about(section, "content_part.done", part=part),
            ]
        return [*events, self._event("output_item.done", output_index=section.index, item=item)]

    def _body(self) -> Json:
        usage, reason = self._usage, self._last.finish_reason
        return self._response(
            "incomplete" if reason in CUT_OFF else "completed",
            incomplete_details={"reason": "max_output_tokens"} if reason == "length" else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )

    def _response(self, status: str, **outcome: Any) -> Json:
        return {
            "id": f"resp_{self._request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [self._item(section) for section in self._sections],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **outcome,
            **self._call.repeated,
            **self._extra_fields(),
        }

    def _item(self, section: Section) -> Json:
        item = {"id": self._item_id(section), "status": section.status}
        if section.kind == "call":
            call = {"call_id": section.call.id, "name": section.call.name}
            return {"type": "function_call", **item, **call, "arguments": section.text}
        content = [] if section.status == "in_progress" else [self._part(section)]
        if section.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, section: Section) -> Json:
        if section.kind == "reasoning":
            return {"type": "reasoning_text", "text": section.text}
        scores = list(self._logprobs)
        return {"type": "output_text", "text": section.text, "annotations": [], "logprobs": scores}

    def _item_id(self, section: Section) -> str:
        return f"{_ID_PREFIXES[section.kind]}_{self._request_id}_{section.index}"

    def _about(self, section: Section, event: str, /, **fields: Any) -> Json:
        place = {"item_id": self._item_id(section), "output_index": section.index}
        if section.kind != "call":
            place["content_index"] = 0
        return self._event(event, **place, **fields)

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
