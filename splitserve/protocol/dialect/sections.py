"""An answer as a list of sections, each of which opens, grows and closes before the next.

Responses calls them output items, and Messages content blocks.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from splitserve.protocol.dialect.call import Call
from splitserve.protocol.dialect.writer import Json, Writer
from splitserve.protocol.records import Reply, StepDigest, ToolCall, Usage, join_replies

SectionKind = Literal["reasoning", "text", "call"]

CUT_OFF = ("length", "abort")

_NO_CALL = ToolCall()


class Section(msgspec.Struct):
    kind: SectionKind
    index: int
    call: ToolCall  # a call's first delta
    pieces: list[str] = []
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class SectionWriter(Writer):
    """Writes a call's one answer. A whole answer is what its stream would have added up to."""

    names_events = True

    def __init__(self, call: Call, **names: Any) -> None:
        super().__init__(call, **names)
        self._sections: list[Section] = []
        self._open: Section | None = None
        self._first = self._last = Reply()
        self._begun = False
        self._token_ids: list[int] = []
        self._digests: list[StepDigest] = []

    def chunks(self, prompt: int, reply: Reply) -> list[Json]:
        events = []
        if not self._begun:
            self._begun, self._first = True, reply
            events += self._began()
        self._last = reply
        self._token_ids += reply.token_ids
        self._digests += reply.digests
        if reply.reasoning:
            events += self._add("reasoning", reply.reasoning)
        if reply.text:
            events += self._add("text", reply.text)
        for delta in reply.tool_calls:
            events += self._add("call", delta.arguments, delta)
            if delta.complete:
                events += self._close(complete=True)
        if reply.finish_reason:
            if not self._sections:  # clients read the first without looking
                events += self._add("text", "")
            events += self._close(cut_off=reply.finish_reason in CUT_OFF)
        return events

    def whole(self, replies: Sequence[Sequence[Reply]]) -> Json:
        [stream] = replies
        # Only single replies tell which section a token's log-probability belongs to.
        for reply in join_replies(stream) if self._sampling.logprobs is None else stream:
            self.chunks(0, reply)
        return self._body()

    @abstractmethod
    def _began(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, section: Section) -> list[Json]: ...

    @abstractmethod
    def _grew(self, section: Section, piece: str) -> Json: ...

    @abstractmethod
    def _closed(self, section: Section) -> list[Json]: ...

    @abstractmethod
    def _body(self) -> Json: ...

    @property
    def _usage(self) -> Usage:
        return self._last.usage or Usage(0, 0, 0)

    def _extra_fields(self) -> Json:
        """What chat completions report too, and neither dialect has a field for."""
        fields: Json = {"seed": self._first.seed, **self._origin}
        if self._call.token_ids:
            fields["prompt_token_ids"] = self._first.prompt_token_ids
            if self._token_ids:  # an SDK would keep the first event's empty list
                fields["token_ids"] = self._token_ids
        if self._digests:
            fields["digests"] = msgspec.to_builtins(self._digests)
        return fields

    def _add(self, kind: SectionKind, piece: str, call: ToolCall = _NO_CALL) -> list[Json]:
        events, section = [], self._open
        if section is None or (section.kind, section.call.index) != (kind, call.index):
            events += self._close()
            self._open = section = Section(kind, len(self._sections), call)
            self._sections.append(section)
            events += self._opened(section)
        if piece:
            section.pieces.append(piece)
            events.append(self._grew(section, piece))
        return events

    def _close(self, *, complete: bool = False, cut_off: bool = False) -> list[Json]:
        """A call is whole only if it says so, and any other section unless it is cut off."""
        section, self._open = self._open, None
        if section is None:
            return []
        whole = complete if section.kind == "call" else not cut_off
        section.status = "completed" if whole else "incomplete"
        return self._closed(section)
