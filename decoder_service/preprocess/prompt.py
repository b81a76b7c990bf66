"""From a request's messages, and its media's layouts, to token ids."""

import re
import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from decoder_service.engine.request import MediaInput
from decoder_service.models.families import FAMILIES
from decoder_service.models.served import ServedModel
from decoder_service.preprocess.jobs import Job
from decoder_service.preprocess.placement import Prompt, place_rows
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError, StartupError
from splitserve.protocol.records import Message, Request

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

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

# A prompt within both takes a few milliseconds to build.
_SLICE_CHARACTERS = 2**14
_FEW_TURNS = 64
_BYTES_PER_TOKEN = 6  # more than in most text
_CUT_TOKENS = 128  # more than a cut adds, even through a control token or an escape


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


class PromptBuilder:
    def __init__(
        self,
        model: ServedModel,
        tokenizer: TextTokenizer,
        template: str | None,
        special_tokens: dict[str, Any],
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._special_tokens = special_tokens
        self._multimodal = bool(model.spec.media_kinds)
        self._max_model_len = model.max_length
        self._turn_tokens = self._measure_turn()

    def check_turns(self, request: Request, limit: int) -> None:
        """Refuses, in constant time, a conversation that would be too long even with no words."""
        turns = len(request.messages)
        if turns > _FEW_TURNS and turns * self._turn_tokens > limit:
            raise self._too_long(f"{turns} messages", limit)

    def build(
        self, request: Request, media_inputs: Sequence[MediaInput], limit: int
    ) -> Job[Prompt]:
        """It may refuse a prompt of over `limit` tokens, where that is cheaper than building it."""
        forms = [request.messages, request.prompt is not None, request.prompt_token_ids]
        if sum(map(bool, forms)) != 1:
            raise InvalidRequestError("Give exactly one of messages, prompt and prompt_token_ids.")
        if request.messages:
            return (yield from self._chat(request, media_inputs, limit))
        if request.prompt is None:
            return Prompt(request.prompt_token_ids)
        self._check_size(len(request.prompt))
        add_start = request.add_special_tokens is not False
        tokens = yield from self._encode(request.prompt, limit, add_special_tokens=add_start)
        return Prompt(tuple(tokens))

    def _chat(
        self, request: Request, media_inputs: Sequence[MediaInput], limit: int
    ) -> Job[Prompt]:
        parts = [part for message in request.messages for part in message.parts]
        size = sum(len(part) for part in parts if isinstance(part, str))
        self._check_size(size + len(request.messages))
        variables = request.chat_template_kwargs.values()
        size += sum(len(value) for value in variables if isinstance(value, str))
        count = max(len(parts), len(request.messages), len(variables))
        nested = any(isinstance(value, list | dict) for value in variables)
        if size > _SLICE_CHARACTERS or count > _FEW_TURNS or nested:
            yield

        # An item that the template does not know goes in as text that no user can guess.
        stand_in = str(secrets.randbits(128))
        media = (
            {"type": a.item.kind, a.item.kind: ""}
            if a.layout.placeholder
            else {"type": "text", "text": stand_in}
            for a in media_inputs
        )
        rest, text = self._render(request, media), ""
        for media_input in media_inputs:
            before, found, rest = rest.partition(media_input.layout.placeholder or stand_in)
            if not found:
                raise InvalidRequestError(f"The chat template leaves out {media_input.where}.")
            text += before + media_input.layout.text
        text += rest

        # As transformers does: a processor adds the start token unless the template wrote it.
        start = self._special_tokens.get("bos_token")
        add_start = self._multimodal and not (start and text.startswith(start))
        add_start |= bool(request.add_special_tokens)
        tokens = yield from self._encode(text, limit, add_special_tokens=add_start)
        return place_rows(tokens, media_inputs, self._tokenizer)

    def _encode(self, text: str, limit: int, *, add_special_tokens: bool) -> Job[list[int]]:
        """A text that looks too long is first counted in slices, and only up to the limit."""
        if len(text.encode(errors="replace")) > max(_SLICE_CHARACTERS, _BYTES_PER_TOKEN * limit):
            counted = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                yield
                piece = text[start : start + _SLICE_CHARACTERS]
                counted += max(len(self._tokenizer.encode(piece)) - _CUT_TOKENS, 0)
                if counted > limit:
                    raise self._too_long(f"{len(text)} characters", limit)
        if len(text) > _SLICE_CHARACTERS:
            yield
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _measure_turn(self) -> int:
        """The tokens that the template writes around a message, at least 1."""

        def length(*roles: str) -> int:
            request = Request(messages=tuple(Message(role, ("",)) for role in roles))
            return len(self._tokenizer.encode(self._render(request, iter(()))))

        try:
            return max((length("user", "assistant", "user") - length("user")) // 2 - 1, 1)
        except InvalidRequestError:
            return 1

    def _render(self, request: Request, media: Iterator[dict[str, str]]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._template is None:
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
        template, variables = self._template, dict(request.chat_template_kwargs)
        if _CLOCK in variables:
            template = _stop_clock(template, variables.pop(_CLOCK))
        conversation = [self._turn(*entry, media) for entry in enumerate(request.messages)]
        try:
            texts, _ = render_jinja_template(  # type: ignore[str-unpack]  # it returns a pair
                conversations=[conversation],
                chat_template=template,
                continue_final_message=continues,
                add_generation_prompt=not continues if starts is None else starts,
                **self._escape(variables) | self._special_tokens,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).partition("\n")[0][:300]
            raise InvalidRequestError(f"The chat template failed: {cause}") from error
        return str(texts[0])

    def _turn(
        self, index: int, message: Message, media: Iterator[dict[str, str]]
    ) -> dict[str, Any]:
        if message.role not in ROLES:
            raise InvalidRequestError(
                f"messages[{index}] has the role {message.role[:40]!r}; use {', '.join(ROLES)}."
            )
        parts = [
            {"type": "text", "text": self._tokenizer.escape(part)}
            if isinstance(part, str)
            else next(media)
            for part in message.parts or ("",)
        ]
        content = parts if self._multimodal else "\n".join(part["text"] for part in parts)
        return {"role": ROLES[message.role], "content": content}

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            self._check_size(len(value))
            return self._tokenizer.escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._escape(inner) for inner in value]
        return value

    def _check_size(self, characters: int) -> None:
        """Refuses, without the cost of tokenizing it, a text that no tokenization could fit."""
        if characters > self._max_model_len * self._tokenizer.longest_token:
            raise self._too_long(f"{characters} characters", self._max_model_len)

    def _too_long(self, size: str, limit: int) -> ContextLengthError:
        room = f"the context of {limit} tokens (--max-model-len)"
        if limit != self._max_model_len:
            room = f"the {limit} tokens that can be counted at once"
        return ContextLengthError(f"The prompt's {size} cannot fit in {room}; shorten it.")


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
