"""The chat template: renders a conversation, and shows how the model reasons and calls tools."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from decoder_service.models.families import FAMILIES
from decoder_service.models.served import ServedModel
from decoder_service.preprocess.chat.scans import check_scans, has_scans
from decoder_service.preprocess.chat.tools import (
    arguments_of,
    declaration,
    tools_as_text,
    with_one_system,
)
from decoder_service.tokenizer.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
)
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError, StartupError
from splitserve.protocol.records import Message, Request, Tool, ToolCall

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}

# Names that mean something to the renderer itself, and so cannot be template variables.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "documents",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}
_CLOCK = "strftime_now"
_CLOCK_CALL = re.compile(rf"""{_CLOCK}\(\s*(["'])(.*?)\1\s*\)""")

_QUESTION = Message("user", ("?",))
_RULE = "rule_of_the_system"
_SYSTEM_PROBE = Request(messages=(Message("system", (_RULE,)), _QUESTION))
_LATE_SYSTEM_PROBE = Request(
    messages=(_QUESTION, Message("assistant", ("!",)), *_SYSTEM_PROBE.messages)
)
_THINKING_PROBE = Request(messages=(_QUESTION,), chat_template_kwargs={"enable_thinking": True})
_OFFERED, _CALLED = "tool_that_is_offered", "tool_that_was_called"
_TOOL_PROBE = Request(
    messages=(
        _QUESTION,
        Message("assistant", ("",), (ToolCall("call_1", _CALLED, "{}"),)),
        Message("tool", ("!",), tool_call_id="call_1"),
    ),
    tools=(Tool(_OFFERED, "Does a thing.", '{"type": "object", "properties": {}}'),),
)


def find_chat_template(choice: str | None, model: ServedModel, tokenizer: Any) -> str | None:
    """The template that --chat-template gives, else the processor's, else the tokenizer's."""
    if choice is None:
        found = model.checkpoint.read_json("chat_template.json").get("chat_template")
        if not (model.checkpoint.folder / "chat_template.jinja").exists():  # the tokenizer reads it
            found = found or FAMILIES[model.spec.family].chat_template
        found = found or tokenizer.chat_template
        return found.get("default") if isinstance(found, dict) else found
    if "{" in choice:
        return choice
    try:
        return Path(choice).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is no template and no text file: {error}") from error


class ChatTemplate:
    """It learns the model's formats by rendering small conversations."""

    def __init__(
        self,
        source: str | None,
        tokenizer: TextTokenizer,
        special_tokens: dict[str, Any],
        multimodal: bool,
    ) -> None:
        self.special_tokens = special_tokens
        self._source, self._tokenizer, self._multimodal = source, tokenizer, multimodal
        self._scans = has_scans(source or "")
        # These hold while it is probed.
        self._has_tools, self._opens_reasoning, self._has_one_system = True, False, False
        self._string_roles = {"tool"}  # whose content it may print as it is, even a list of parts
        self.reasoning = next(filter(self._reasons_in, REASONING_FORMATS.values()), None)
        system = self.probe(_SYSTEM_PROBE)
        if f"'text': '{_RULE}'" in system:  # as Gemma 4's did at first
            self._string_roles.add("system")
        self._has_one_system = _RULE in system and _RULE not in self.probe(_LATE_SYSTEM_PROBE)
        thinking = self.probe(_THINKING_PROBE)
        self._opens_reasoning = self._ends_in_reasoning(thinking)
        with_tools = self.probe(_TOOL_PROBE)
        self._has_tools = _OFFERED in with_tools and _CALLED in with_tools
        formats = (form for form in CALL_FORMATS.values() if self._calls_in(form, with_tools))
        self.calls = next(formats, None) if self._has_tools else None

    def probe(self, request: Request) -> str:
        """Empty if the template fails."""
        try:
            return self.render(request, iter(()), lambda _: None)
        except InvalidRequestError:
            return ""

    def render(
        self, request: Request, media: Iterator[dict[str, str]], check_size: Callable[[int], None]
    ) -> str:
        """Only what the template itself writes can become a control token."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._source is None:
            raise InvalidRequestError(
                "This model has no chat template; send a prompt, or serve it with --chat-template."
            )
        if reserved := sorted(_RESERVED & request.chat_template_kwargs.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {reserved[0]}.")
        continues, starts = request.continue_final_message, request.add_generation_prompt
        if continues and starts:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true."
            )
        for index, message in enumerate(request.messages):
            _check_message(message, f"messages[{index}]")
        if self._scans:
            check_scans(request.messages)
        if self._has_one_system:
            request = with_one_system(request)
        if not self._has_tools:
            request = tools_as_text(request)

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                check_size(len(value))
                return self._tokenizer.escape(value)
            if isinstance(value, dict):
                return {escape(key): escape(inner) for key, inner in value.items()}
            return list(map(escape, value)) if isinstance(value, list) else value

        source, variables = self._source, _variables(request)
        if _CLOCK in variables:
            source = _stop_clock(source, variables.pop(_CLOCK))
        names: dict[str, str] = {}
        conversation = []
        for count, message in enumerate(request.messages, 1):
            content = self._content(message, media, continues and count == len(request.messages))
            conversation.append(escape(_beside_content(message, names)) | {"content": content})
        tools, variables = escape(list(map(declaration, request.tools))), escape(variables)
        try:
            texts, _ = render_jinja_template(  # type: ignore[str-unpack]  # it returns a pair
                conversations=[conversation],
                tools=tools or None,
                chat_template=source,
                continue_final_message=continues,
                add_generation_prompt=not continues if starts is None else starts,
                **variables | self.special_tokens,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).partition("\n")[0][:300]
            raise InvalidRequestError(f"The chat template failed: {cause}") from error
        text = str(texts[0])
        # Some templates have no switch, and always open the reasoning.
        if self.reasoning and request.reasoning_effort == "none" and self._ends_in_reasoning(text):
            text += f"\n{self.reasoning.markers['reasoning_close']}{self.reasoning.gap}"
        return text

    def _content(
        self, message: Message, media: Iterator[dict[str, str]], is_continued: bool
    ) -> str | list[dict[str, str]]:
        if message.tool_calls and not any(message.parts):
            return ""  # Qwen3-VL's template writes a line break after any list, even of one ""
        parts = [
            {"type": "text", "text": self._tokenizer.escape(part)}
            if isinstance(part, str)
            else next(media)
            for part in message.parts or ("",)
        ]
        first = next(iter(message.parts), None)
        if message.role == "assistant" and isinstance(first, str) and not message.reasoning:
            parts[0]["text"] = self._keep_reasoning(first, is_continued) or parts[0]["text"]
        is_text = all(part["type"] == "text" for part in parts)
        if self._multimodal and not (is_text and ROLES[message.role] in self._string_roles):
            return parts
        return "\n".join(part["text"] for part in parts)

    def _keep_reasoning(self, text: str, is_continued: bool) -> str | None:
        """An answer that begins with its reasoning, with all but those two markers escaped."""
        if self.reasoning is None:
            return None
        open_, close = self.reasoning.markers.values()
        before, opened, rest = text.partition(open_)
        if not opened or before.strip():
            before, opened, rest = "", "", text
        reasoning, closed, answer = rest.partition(close)
        if not ((opened or self._opens_reasoning) and closed) and not (opened and is_continued):
            return None
        escape = self._tokenizer.escape
        return before + opened + escape(reasoning) + closed + escape(answer)

    def _reasons_in(self, form: ReasoningFormat) -> bool:
        """Granite's tokenizer has the markers, though neither its template nor it uses them."""
        texts = form.markers.values()
        is_used = any(text in (self._source or "") for text in texts)
        return is_used and self._tokenizer.controls.keys() >= set(texts)

    def _ends_in_reasoning(self, text: str) -> bool:
        if self.reasoning is None:
            return False
        opening = self.reasoning.markers["reasoning_open"] + self.reasoning.head
        return text.rstrip().endswith(opening.rstrip())

    def _calls_in(self, form: CallFormat, probed: str) -> bool:
        if form.lead:
            return form.head + _CALLED + form.middle in probed
        needed = {form.markers.get(marker) for marker in ("call_open", "call_close", "quote")}
        opening = form.markers["call_open"] + form.head + _CALLED + form.middle
        return opening in probed and self._tokenizer.controls.keys() >= needed - {None}


def _check_message(message: Message, where: str) -> None:
    if message.role not in ROLES:
        raise InvalidRequestError(
            f"{where} has the role {message.role[:40]!r}; use {', '.join(ROLES)}."
        )
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"{where} has tool_calls, which only an assistant can make.")


def _beside_content(message: Message, names: dict[str, str]) -> dict[str, Any]:
    """`names` gathers the calls' names by id. Templates test for a key, so none is empty."""
    turn: dict[str, Any] = {"role": ROLES[message.role]}
    if message.reasoning:
        turn |= dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning)
    for call in message.tool_calls:
        names[call.id] = call.name
        function = {"name": call.name, "arguments": arguments_of(call)}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
        if message.tool_call_id in names:
            turn["name"] = names[message.tool_call_id]
    return turn


def _variables(request: Request) -> dict[str, Any]:
    effort = request.reasoning_effort
    implied = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
    return implied | request.chat_template_kwargs


def _stop_clock(template: str, moment: Any) -> str:
    """The template, with what it would read from the clock at `moment` written in."""
    try:
        now = datetime.fromisoformat(moment)
    except (TypeError, ValueError):
        raise InvalidRequestError(
            f"chat_template_kwargs.{_CLOCK} must be a date or time such as '2025-01-31T09:30'."
        ) from None
    stopped = _CLOCK_CALL.sub(lambda call: call[1] + now.strftime(call[2]) + call[1], template)
    if f"{_CLOCK}(" in stopped:
        raise InvalidRequestError(
            f"chat_template_kwargs.{_CLOCK} cannot fix a date whose format the template computes."
        )
    return stopped
