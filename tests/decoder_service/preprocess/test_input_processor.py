import asyncio
import json
import shutil

import pytest
from msgspec.structs import replace

from decoder_service.models.served import ServedModel
from decoder_service.plan import Sample
from decoder_service.preprocess.input_processor import InputProcessor
from decoder_service.preprocess.media import MediaProcessor
from splitserve import Message, Request, Sampling
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.settings import DecoderSettings
from tests.support.engines import chat
from tests.support.heavy_requests import terms


def processor_of(folder, **flags):
    settings = DecoderSettings(model=str(folder), **flags)
    media = MediaProcessor(settings, (), "", None)
    return InputProcessor(settings, ServedModel.open(settings), media)


def prepare(processor, *requests):
    async def together():
        for request in requests:
            processor.check(request)
        prepared = await asyncio.gather(*(processor.prepare(each, "id") for each in requests))
        return [each.generation for each in prepared]

    return asyncio.run(together())


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture(scope="module")
def processor(tiny):
    return processor_of(tiny)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def tokenized(processor, monkeypatch):
    """Every text that goes through the tokenizer."""
    texts, encode_all = [], processor.tokenizer.encode_all

    def watched(more, **options):
        texts.extend(more)
        return encode_all(more, **options)

    monkeypatch.setattr(processor.tokenizer, "encode_all", watched)
    return texts


def test_control_tokens_show_by_default_only_where_they_are_doctags(processor, folder):
    def shown(processor, token, **options):
        request = Request(prompt="a", sampling=Sampling(max_tokens=1, **options))
        [generation] = prepare(processor, request)
        [sequence] = generation.sequences
        sequence.append(processor.tokenizer.control_id(token))
        generation.add_sample(sequence, Sample(0, sequence.output[-1]))
        return asyncio.run(generation.next_reply()).text

    described = folder / "tokenizer.json"
    described.write_text(described.read_text().replace("<row_4_col_4>", "<doctag>"))
    docling = processor_of(folder)
    assert shown(docling, "<doctag>") == "<doctag>"
    assert shown(docling, "<doctag>", skip_special_tokens=True) == ""
    assert shown(docling, "<end_of_utterance>") == shown(processor, "<row_4_col_4>") == ""


def test_a_list_s_prompts_share_their_options_and_not_their_seed(processor, tokenized):
    first = Request(prompt="a", sampling=Sampling(n=2, bad_words=tuple(terms(300))))
    generations = prepare(processor, first, replace(first, prompt="b"), replace(first, prompt="c"))
    assert len(tokenized) == 3 + 2 * 300
    assert len({generation.sequences[0].sampler.seed for generation in generations}) == 3


@pytest.mark.parametrize(
    "request_",
    [
        Request(messages=(Message("user", ("",)),) * 3000),
        Request(prompt="7" * 90_000),
        Request(prompt="😀" * 24_000),
        Request(prompt_token_ids=(1,) * 4096),
        Request(prompt="a", sampling=Sampling(max_tokens=4096)),
    ],
    ids=["turns", "text", "emoji", "ids", "max_tokens"],
)
def test_a_prompt_past_the_context_is_refused_unread(processor, tokenized, request_):
    with pytest.raises(ContextLengthError, match="--max-model-len"):
        prepare(processor, request_)
    assert sum(map(len, tokenized)) < 20_000


def test_a_prompt_that_only_looks_too_long_is_taken(processor):
    [generation] = prepare(processor, Request(prompt="<fake_token_around_image>" * 4095))
    assert generation.sequences[0].prompt_length == 4095


def test_a_prompt_past_the_context_can_still_be_counted(processor):
    assert len(asyncio.run(processor.prompt(Request(prompt="7" * 30_000))).tokens) == 30_000


def test_a_token_that_only_the_tokenizer_has_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    edit(folder / "config.json", text_config=config["text_config"] | {"vocab_size": 430})
    processor = processor_of(folder)
    for request, where in (
        (Request(prompt="a<image>"), "the prompt"),
        (Request(prompt="a", sampling=Sampling(bad_words=("<image>",))), "bad_words"),
    ):
        with pytest.raises(InvalidRequestError, match=f"id in {where} must be from 0 to 429, not"):
            prepare(processor, request)


def test_the_tokenizer_s_end_token_stops_beside_the_config_s(folder, processor):
    edit(folder / "generation_config.json", eos_token_id=[7, 9999])
    model = ServedModel.open(DecoderSettings(model=str(folder)))
    assert model.eos_tokens == (7, processor.tokenizer.control_id("<end_of_utterance>"))


def test_the_digest_follows_all_that_shapes_a_prompt_or_a_default(folder, processor):
    digests = [processor_of(folder).digest, processor_of(folder, chat_template="{{ 1 }}").digest]
    edit(folder / "generation_config.json", temperature=0.5)
    digests.append(processor_of(folder).digest)
    edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    digests.append(processor_of(folder).digest)
    assert digests[0] == processor.digest and len(set(digests)) == 4


def test_a_request_can_fix_the_date_that_a_template_writes(tiny):
    template = '{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}'
    processor = processor_of(tiny, chat_template=template)

    def text(**variables):
        request = replace(chat("When?"), chat_template_kwargs=variables)
        return processor.tokenizer.decode(asyncio.run(processor.prompt(request)).tokens)

    assert text(strftime_now="2001-02-03") == "03 Feb 2001" != text()
    with pytest.raises(InvalidRequestError, match="must be a date"):
        text(strftime_now="yesterday")
