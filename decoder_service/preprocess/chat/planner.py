"""Decides what parts a request's answers may have: reasoning, text and tool calls."""

from array import array

from blake3 import blake3
from msgspec.structs import replace

from decoder_service.output.parser import ParserOptions
from decoder_service.preprocess.chat.template import ChatTemplate
from decoder_service.preprocess.chat.tools import callable_tools, tool_size
from decoder_service.preprocess.constraints.answers import AnswerRules, opening
from decoder_service.preprocess.constraints.helper import Compiled
from decoder_service.preprocess.ranges import within
from decoder_service.tokenizer.formats import PLAIN_JSON, TOOL_NAME, AnswerFormat, Marker
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Request
from splitserve.protocol.strict_json import shorten
from splitserve.settings import DecoderSettings

MOST_TOOLS = 1024


class AnswerPlanner:
    def __init__(
        self,
        settings: DecoderSettings,
        template: ChatTemplate,
        tokenizer: TextTokenizer,
        eos_tokens: tuple[int, ...],
    ) -> None:
        self._settings, self._template, self._eos = settings, template, eos_tokens
        self._controls = tokenizer.controls
        self._control_ids = frozenset(tokenizer.controls.values())

    def admit(self, request: Request) -> Request:
        """Checks its tools, but not their schemas. It drops those that the model will not see."""
        if request.tool_choice == "required" and not request.tools:
            raise InvalidRequestError("tool_choice demands a call, but the request has no tools.")
        if not request.tools:
            return request
        is_ignored = self._settings.ignore_tools and request.tool_choice == "auto"
        if is_ignored or request.tool_choice == "none":
            return replace(request, tools=())
        if not request.messages:
            raise InvalidRequestError("tools need messages; a raw prompt has no chat template.")
        self._check_tools(request)
        if request.tool_choice == "auto":
            self._check_can_choose(request)
        return request

    def rules(self, request: Request) -> AnswerRules | None:
        """None for a request whose answer is nothing but text."""
        template = self._template
        asks = request.tools or request.parse_reasoning or request.reasoning_effort
        reasoning = (
            template.reasoning if asks or self._settings.reasoning_parser == "auto" else None
        )
        markers: dict[Marker, str] = dict(reasoning.markers) if reasoning else {}
        markers |= template.calls.markers if template.calls and request.tools else {}
        tools = callable_tools(request)
        if not request.messages or request.score_token_ids or not (markers or tools):
            return None
        ids = {role: self._controls[it] for role, it in markers.items() if it in self._controls}
        form = AnswerFormat(
            ids={role: token for role, token in ids.items() if token not in self._eos},
            reasoning=reasoning,
            calls=(template.calls or PLAIN_JSON) if tools else None,
            forced=request.tool_choice == "required",
            parallel=request.parallel_tool_calls is not False,
            constrained=request.sampling.structured_outputs is not None,
        )
        return AnswerRules(form, tuple(replace(tool, description=None) for tool in tools))

    def after_prompt(
        self, form: AnswerFormat, compiled: Compiled | None, prompt: tuple[int, ...]
    ) -> tuple[ParserOptions, Compiled | None]:
        """The prompt may have opened the reasoning, or have closed it."""
        last = next(filter(self._control_ids.__contains__, reversed(prompt)), -1)
        if last == form.ids.get("reasoning_close"):
            form = replace(form, reasoning=None)
        form = replace(form, in_reasoning=last == form.ids.get("reasoning_open"))
        if compiled is None:
            return ParserOptions(form), None
        digest = blake3(array("i", prompt).tobytes()).digest()
        grammar = opening(form, self._eos) + compiled.grammar
        return ParserOptions(form, compiled.json_values, digest), replace(compiled, grammar=grammar)

    def _check_tools(self, request: Request) -> None:
        within("The number of tools", len(request.tools), 0, MOST_TOOLS)
        size, limit = sum(map(tool_size, request.tools)), self._settings.max_schema_size
        within("The size of tools", size, 0, limit, " (--max-schema-size)")
        names: set[str] = set()
        for index, tool in enumerate(request.tools):
            if not TOOL_NAME.fullmatch(tool.name):
                raise InvalidRequestError(
                    f"tools[{index}] is named '{shorten(tool.name)}'; "
                    "use 1 to 128 letters, digits and characters of _-.:/"
                )
            if tool.name in names:
                raise InvalidRequestError(f"Two tools are named {tool.name}; rename one.")
            names.add(tool.name)
        within("The number of allowed tools", len(request.allowed_tools), 0, MOST_TOOLS)
        for name in request.allowed_tools:
            if name not in names:
                raise InvalidRequestError(
                    f"tool_choice names '{shorten(name)}', which is not one of the tools."
                )

    def _check_can_choose(self, request: Request) -> None:
        calls = self._template.calls
        if calls is None:
            raise InvalidRequestError(
                "This model's chat template has no tools in a known format, so the model cannot "
                "choose whether to call one. Send tool_choice 'required' or name a tool to force "
                "a call, send 'none', or start the server with --ignore-tools."
            )
        has_marker = calls.markers["call_open"] in self._controls
        if request.sampling.structured_outputs is not None and not has_marker:
            raise InvalidRequestError(
                "This model has no token that opens a call, so one could not be told from a "
                "structured output. Send tool_choice 'required' or 'none'."
            )
