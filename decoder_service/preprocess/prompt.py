"""From a request's messages, and its media's layouts, to token ids."""

import secrets
from collections.abc import Sequence

from decoder_service.engine.request import MediaInput
from decoder_service.models.served import ServedModel
from decoder_service.preprocess.chat.template import ChatTemplate
from decoder_service.preprocess.chat.tools import tool_size
from decoder_service.preprocess.jobs import Job
from decoder_service.preprocess.placement import Prompt, place_rows
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.protocol.records import Message, Request

# A prompt within both takes a few milliseconds to build.
_SLICE_CHARACTERS = 2**14
_FEW_TURNS = 64
_BYTES_PER_TOKEN = 6  # more than in most text
_CUT_TOKENS = 128  # more than a cut adds, even through a control token or an escape


class PromptBuilder:
    def __init__(
        self, model: ServedModel, tokenizer: TextTokenizer, template: ChatTemplate
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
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
        calls = [call for message in request.messages for call in message.tool_calls]
        if len(calls) > limit:
            raise self._too_long(f"{len(calls)} tool calls", limit)
        size = sum(len(part) for part in parts if isinstance(part, str))
        size += sum(len(call.name) + len(call.arguments) for call in calls)
        self._check_size(size + len(request.messages))
        # A template may leave these out.
        size += sum(len(turn.reasoning) + len(turn.tool_call_id) for turn in request.messages)
        size += sum(len(call.id) for call in calls) + sum(map(tool_size, request.tools))
        variables = request.chat_template_kwargs.values()
        size += sum(len(value) for value in variables if isinstance(value, str))
        count = max(
            len(parts), len(request.messages), len(variables), len(calls), len(request.tools)
        )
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
        rest, text = self._template.render(request, media, self._check_size), ""
        for media_input in media_inputs:
            before, found, rest = rest.partition(media_input.layout.placeholder or stand_in)
            if not found:
                raise InvalidRequestError(f"The chat template leaves out {media_input.where}.")
            text += before + media_input.layout.text
        text += rest

        # As transformers does: a processor adds the start token unless the template wrote it.
        start = self._template.special_tokens.get("bos_token")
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
            return len(self._tokenizer.encode(self._template.probe(request)))

        return max((length("user", "assistant", "user") - length("user")) // 2 - 1, 1)

    def _check_size(self, characters: int) -> None:
        """Refuses, without the cost of tokenizing it, a text that no tokenization could fit."""
        if characters > self._max_model_len * self._tokenizer.longest_token:
            raise self._too_long(f"{characters} characters", self._max_model_len)

    def _too_long(self, size: str, limit: int) -> ContextLengthError:
        room = f"the context of {limit} tokens (--max-model-len)"
        if limit != self._max_model_len:
            room = f"the {limit} tokens that can be counted at once"
        return ContextLengthError(f"The prompt's {size} cannot fit in {room}; shorten it.")
