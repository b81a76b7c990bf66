"""Divides one choice's tokens into its reasoning, its text and its tool calls."""

from collections.abc import Iterable

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from decoder_service.output.calls import QUOTE, CallReader
from decoder_service.output.detokenizer import Detokenizer
from decoder_service.tokenizer.formats import AnswerFormat, JsonValues
from splitserve.protocol.records import ToolCall


class ParserOptions(Struct, frozen=True):
    format: AnswerFormat
    json_values: JsonValues = {}
    prompt_digest: bytes = b""  # so that the calls of each turn have ids of their own


class AnswerParser:
    """Only the text reaches the choice's detokenizer, and so its stop strings."""

    def __init__(self, options: ParserOptions, text: Detokenizer, seed: int, choice: int) -> None:
        self.reasoning_tokens = 0  # its two markers included
        self._call_count = 0
        self._options, self._format = options, options.format
        self._markers = {token: marker for marker, token in self._format.ids.items()}
        self._identity = options.prompt_digest + f"{seed} {choice}".encode()
        self._may_reason = self._format.reasoning is not None
        self._gap, self._lead = _Prefix(""), _Prefix(self._format.lead)
        self._text = _Passage(text)
        self._reasoning = _Passage(Detokenizer()) if self._format.in_reasoning else None
        self._call: CallReader | None = None
        self._call_decoder = Detokenizer()
        self._gained_reasoning = ""
        self._gained_calls: list[ToolCall] = []

    @property
    def has_called(self) -> bool:
        """Whether the answer has calls, all of them whole."""
        return self._call is not None and self._call.complete

    def push(self, token: int, data: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain. The other parts wait for `take`."""
        marker, form = self._markers.get(token), self._format
        if self._reasoning is not None:
            self.reasoning_tokens += 1
            if marker == "reasoning_close" and form.reasoning:
                self._gained_reasoning += self._reasoning.close()
                self._reasoning, self._may_reason = None, False
                self._gap = _Prefix(form.reasoning.gap)
            elif marker is None:
                self._gained_reasoning += self._reasoning.push(self._gap.push(data))
        elif marker == "reasoning_open" and form.reasoning and self._may_reason:
            self.reasoning_tokens += 1
            self._text.close()  # only whitespace
            self._reasoning, self._gap = _Passage(Detokenizer()), _Prefix(form.reasoning.head)
        elif marker == "call_open" and form.calls:
            return self._open_call()
        elif self._call is not None and marker in (None, "quote"):
            self._read_call([QUOTE] if marker else self._call_decoder.push(data))
        elif marker is None:
            return self._read_text(data, may_stop)
        return ""

    def flush(self) -> str:
        """The rest, for an answer that ends without a stop string."""
        if self._reasoning is not None:
            self._gained_reasoning += self._reasoning.flush()
            return ""
        if self._call is not None or self._format.forced:
            return ""
        return self._text.push(self._held(), may_stop=False) + self._text.flush()

    def take(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The reasoning and the deltas of calls since the last time."""
        gained = self._gained_reasoning, tuple(self._gained_calls)
        self._gained_reasoning, self._gained_calls = "", []
        return gained

    def _read_text(self, data: bytes, may_stop: bool) -> str:
        self._may_reason &= not data.strip()
        data = self._lead.push(self._gap.push(data))
        if not self._lead.found:
            return self._text.push(data, may_stop=may_stop)
        self._open_call()
        self._read_call(self._format.lead + self._call_decoder.push(data))
        return ""

    def _held(self) -> bytes:
        return self._lead.flush() + self._gap.flush()

    def _open_call(self) -> str:
        """Returns the end of the text."""
        assert self._format.calls is not None
        self._call = CallReader(self._format.calls, self._options.json_values)
        self._may_reason = False
        return self._text.push(self._held(), may_stop=False) + self._text.close()

    def _read_call(self, characters: Iterable[str]) -> None:
        call, gained = self._call, self._gained_calls
        if call is None or call.complete:
            return
        is_new, arguments = not call.name, call.push(characters)
        if is_new and call.name:
            digest = blake3(self._identity + b" %d" % self._call_count).hexdigest(12)
            gained.append(ToolCall(f"call_{digest}", call.name, index=self._call_count))
            self._call_count += 1
        if arguments:
            index = self._call_count - 1
            delta = gained.pop() if gained and gained[-1].index == index else ToolCall(index=index)
            arguments = delta.arguments + arguments
            gained.append(replace(delta, arguments=arguments, complete=call.complete))


class _Prefix:
    """Takes a known beginning off a stream, if the stream has it."""

    def __init__(self, prefix: str) -> None:
        self.found = False
        self._prefix, self._held = prefix.encode(), b""

    def push(self, data: bytes) -> bytes:
        if not self._prefix:
            return data
        self._held += data
        if self._held.startswith(self._prefix):
            self.found, self._held = True, self._held.removeprefix(self._prefix)
        elif self._prefix.startswith(self._held):
            return b""
        return self.flush()

    def flush(self) -> bytes:
        held, self._prefix, self._held = self._held, b"", b""
        return held


class _Passage:
    """Holds whitespace back, since that before a marker belongs to the format."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer, self._space = detokenizer, ""

    def push(self, data: bytes, *, may_stop: bool = True) -> str:
        new = self._detokenizer.push(data, may_stop=may_stop)
        words = new if self._detokenizer.stopped_at is not None else new.rstrip()
        if not words and self._detokenizer.stopped_at is None:
            self._space += new
            return ""
        text, self._space = self._space + words, new[len(words) :]
        return text

    def flush(self) -> str:
        space, self._space = self._space, ""
        return space + self._detokenizer.flush()

    def close(self) -> str:
        """The rest, before a marker."""
        return self.flush().rstrip()
