"""Everything that happens to a request before the scheduler sees it."""

import asyncio

from msgspec.structs import replace

from decoder_service.models.served import ServedModel
from decoder_service.output.generation import Generation
from decoder_service.preprocess.grammar import GrammarCompiler
from decoder_service.preprocess.media import MediaProcessor
from decoder_service.preprocess.options import OptionResolver, ResolvedOptions
from decoder_service.preprocess.placement import Prompt
from decoder_service.preprocess.prompt import PromptBuilder, find_chat_template
from decoder_service.scheduler.sequence import Sequence
from decoder_service.tokenizer.text import TextTokenizer, load_tokenizer
from splitserve.protocol.records import Request
from splitserve.settings import DecoderSettings


class InputProcessor:
    """Rendering, tokenizing and compiling run on threads, so that no stream waits for them."""

    def __init__(
        self, settings: DecoderSettings, model: ServedModel, media_inputs: MediaProcessor
    ) -> None:
        """Blocks for seconds, most of them spent importing transformers."""
        loaded = load_tokenizer(model.checkpoint.folder)
        template = find_chat_template(settings.chat_template, model, loaded)
        grammars = GrammarCompiler(loaded, model.spec.vocab_size, model.eos_tokens)
        self.tokenizer = TextTokenizer(loaded)
        self._media = media_inputs
        self._prompts = PromptBuilder(model, self.tokenizer, template, loaded.special_tokens_map)
        self._rules = OptionResolver(settings, model, self.tokenizer, grammars)
        self._max_unread = settings.max_unread_tokens
        self._digest = model.checkpoint.digest()

    async def prompt(self, request: Request) -> Prompt:
        media_inputs = await self._media.of(request)
        return await asyncio.to_thread(self._prompts.build, request, media_inputs)

    async def prepare(self, request: Request) -> Generation:
        media_inputs = await self._media.of(request)

        def build() -> Generation:
            prompt = self._prompts.build(request, media_inputs)
            options = self._rules.resolve(request, len(prompt.tokens))
            sequences = _sequences(request, prompt, options)
            return Generation(
                sequences,
                media_inputs,
                options.output,
                self.tokenizer,
                self._max_unread,
                self._digest,
            )

        return await asyncio.to_thread(build)


def _sequences(request: Request, prompt: Prompt, options: ResolvedOptions) -> list[Sequence]:
    first = options.sampler
    return [
        Sequence(
            list(prompt.tokens),
            max_length=len(prompt.tokens) + options.output.max_tokens,
            sampler=replace(first, choice=choice, prompt_logprobs=None) if choice else first,
            media=prompt.media,
            rotary=prompt.rotary,
            rotary_shift=prompt.rotary_shift,
            priority=request.priority,
            salt=request.cache_salt.encode(),
        )
        for choice in range(options.choices)
    ]
