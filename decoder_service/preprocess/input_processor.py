"""Everything that happens to a request before the scheduler sees it."""

import asyncio
import json
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from decoder_service.engine.request import MediaInput
from decoder_service.models.served import ServedModel
from decoder_service.output.generation import Generation
from decoder_service.output.rescoring import Rescoring
from decoder_service.plan import TokenOptions
from decoder_service.preprocess.chat.planner import AnswerPlanner
from decoder_service.preprocess.chat.template import ChatTemplate, find_chat_template
from decoder_service.preprocess.choices import for_rescoring, sequences_of
from decoder_service.preprocess.constraints.answers import AnswerRules
from decoder_service.preprocess.constraints.compiler import GrammarCompiler
from decoder_service.preprocess.constraints.helper import Compiled
from decoder_service.preprocess.jobs import Job, JobRunner
from decoder_service.preprocess.media import MediaProcessor
from decoder_service.preprocess.options import OptionResolver
from decoder_service.preprocess.placement import Prompt, placeholder_ids, refuse_placeholders
from decoder_service.preprocess.prompt import PromptBuilder
from decoder_service.preprocess.ranges import check_token_ids
from decoder_service.preprocess.shared_options import SharedOptionBuilder, SharedOptions
from decoder_service.tokenizer.text import TextTokenizer, load_tokenizer
from shared.model.fingerprint import fingerprint
from splitserve.protocol.records import Request, TokenizerInfo
from splitserve.settings import DecoderSettings

_MOST_TOKENS_COUNTED = 2**20  # or the context, if that is longer


class Prepared(NamedTuple):
    generation: Generation
    token_options: TokenOptions | None  # the ranks need these before its sequences


class _Call:
    """The prompts of one list. They take turns, and so weigh on others as one request does."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.options: SharedOptions | None = None


class InputProcessor:
    """Rendering, tokenizing and compiling run aside, so that no stream waits for them."""

    def __init__(
        self, settings: DecoderSettings, model: ServedModel, media_inputs: MediaProcessor
    ) -> None:
        """Blocks for seconds, most of them spent importing transformers."""
        loaded = load_tokenizer(model.checkpoint.folder)
        template = find_chat_template(settings.chat_template, model, loaded)
        self.tokenizer = TextTokenizer(loaded, template or "")
        facts = template, loaded.special_tokens_map, model.generation_config, model.eos_tokens
        flags = settings.ignore_tools, settings.reasoning_parser
        # Of all that shapes an answer, beside the weights and the code.
        self.digest = fingerprint(self.tokenizer.digest, json.dumps(facts + flags, sort_keys=True))
        self.tokenizer_info = TokenizerInfo(
            special_tokens={
                k: v for k, v in loaded.special_tokens_map.items() if isinstance(v, str)
            },
            chat_template=template,
        )
        self._settings, self._media = settings, media_inputs
        self._jobs, self._grammars = JobRunner(), GrammarCompiler()
        multimodal = bool(model.spec.media_kinds)
        chat = ChatTemplate(template, self.tokenizer, loaded.special_tokens_map, multimodal)
        self._prompts = PromptBuilder(model, self.tokenizer, chat)
        self._answers = AnswerPlanner(settings, chat, self.tokenizer, model.eos_tokens)
        self._shared = SharedOptionBuilder(settings, model, self.tokenizer)
        self._resolver = OptionResolver(settings, model, self.tokenizer.skips_controls)
        self._calls: WeakValueDictionary[tuple[str, int], _Call] = WeakValueDictionary()
        self._context, self._vocab_size = model.max_length, model.spec.vocab_size
        self._placeholders = placeholder_ids(model)
        self._max_unread = settings.max_unread_tokens

    def with_model(self, model: ServedModel) -> "InputProcessor":
        """Blocks. The two share their threads and their helper, so close only this one."""
        new = InputProcessor(self._settings, model, self._media)
        new._jobs, new._grammars = self._jobs, self._grammars
        return new

    async def aclose(self) -> None:
        await self._grammars.close()

    async def prompt(self, request: Request) -> Prompt:
        """It may be longer than the context, so that a caller can see by how much."""
        limit = max(self._context, _MOST_TOKENS_COUNTED)
        self._prompts.check_turns(request, limit)
        request = self._answers.admit(request)
        media_inputs = await self._media.of(request)
        return await self._jobs.run(self._prompts.build(request, media_inputs, limit))

    def check(self, request: Request) -> None:
        """What can be refused without reading the request through."""
        self._prompts.check_turns(request, self._context)

    async def prepare(self, request: Request, request_id: str) -> Prepared:
        """Cancelling this ends the work. A list's prompts have one id and one `Sampling` object."""
        call = _Call()
        if not request.messages:
            call = self._calls.setdefault((request_id, id(request.sampling)), call)
        request = self._answers.admit(request)
        if request.score_token_ids:
            request = for_rescoring(request)
        media_inputs = await self._media.of(request)
        constraint, compiled = request.sampling.structured_outputs, None
        rules = self._answers.rules(request)
        async with call.turn:
            if constraint is not None and call.options is None:
                self._shared.check_constraint(constraint)
            if (constraint is not None or (rules and rules.tools)) and call.options is None:
                compiled = await self._grammars.compile(constraint, rules)
            job = self._generation(request, media_inputs, call, rules, compiled)
            return await self._jobs.run(job)

    def _generation(
        self,
        request: Request,
        media: list[MediaInput],
        call: _Call,
        rules: AnswerRules | None,
        compiled: Compiled | None,
    ) -> Job[Prepared]:
        prompt = yield from self._prompts.build(request, media, self._context)
        # A tokenizer may know more tokens than its model, as Gemma 3's does.
        check_token_ids("the prompt", prompt.tokens, self._vocab_size)
        if not request.messages:
            refuse_placeholders(prompt.tokens, self._placeholders, self.tokenizer)
        parser = None
        if rules is not None:
            parser, compiled = self._answers.after_prompt(rules.format, compiled, prompt.tokens)
        call.options = call.options or (yield from self._shared.build(request.sampling, compiled))
        options = self._resolver.resolve(request, len(prompt.tokens), call.options)
        sequences = yield from sequences_of(request, prompt, options, self._vocab_size)
        generation = (Rescoring if request.score_token_ids else Generation)(
            sequences,
            media,
            replace(options.output, parser=parser),
            self.tokenizer,
            self._max_unread,
        )
        return Prepared(generation, call.options.tokens)
