"""Every family's seeded checkpoint, in float32 through both services, against transformers."""

import asyncio
import functools
import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from transformers import AutoProcessor, AutoTokenizer

from decoder_service.engine.request import MediaInput
from decoder_service.preprocess.placement import place_rows
from decoder_service.tokenizer.text import TextTokenizer
from tests.support.adapters import items_of, pixel_values, seeded_encoder
from tests.support.clips import melody
from tests.support.engines import answer, bits
from tests.support.families import FAMILIES, reference_model, seeded_checkpoint
from tests.support.family_engines import VOCABULARY, both_services, logprobs_of, request_of
from tests.support.media_cases import CASES, RECORDED, Case, File, in_full, processor_of, recorded

pytestmark = pytest.mark.ci

TOLERANCE = 1e-4
# Those that concern preprocessing alone are left to the encoder's tests.
SERVED = [
    (family, name)
    for family in FAMILIES
    for name in CASES[family]
    if name not in ("capped", "many frames")
]
LONG_AUDIO = Case((File("audio", 4, (31.5,)), "What is this?"))


@functools.cache
def tokenizer(family):
    return AutoTokenizer.from_pretrained(seeded_checkpoint(family))


def with_other_media(case):
    def other(part):
        return (
            part.upper() if isinstance(part, str) else File(part.kind, part.seed + 50, part.shape)
        )

    changes = File if case.files else str
    return Case(tuple(other(p) if isinstance(p, changes) else p for p in case.parts), case.options)


@functools.cache
def replies(family):
    """By case, and then with every log-probability."""
    cases = {name: CASES[family][name] for its_family, name in SERVED if its_family == family}
    cases |= {f"other {name}": with_other_media(case) for name, case in cases.items()}
    if family == "qwen2_audio":
        cases["long"] = LONG_AUDIO

    async def ask():
        async with both_services(family, max_logprobs=VOCABULARY) as engine:
            return {
                name: await answer(engine, request_of(case, max_tokens=3, logprobs=VOCABULARY))
                for name, case in cases.items()
            }

    return asyncio.run(ask())


def recorded_inputs(family, name):
    """The recorded prompt and grids, with our pixels, which are compared on their own."""
    entry, config = recorded(family, name), reference_model(family).config
    given = {key: torch.tensor(value) for key, value in entry.items() if "grid" in key}
    given |= pixel_values(seeded_encoder(family).adapter, items_of(CASES[family][name]))
    ids = given["input_ids"] = torch.tensor([tokenizer(family)(in_full(entry["text"])).input_ids])
    if family == "smolvlm":
        return given | {"pixel_values": given["pixel_values"][None]}
    if family.startswith("internvl"):
        return given
    kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    return given | {"mm_token_type_ids": kinds}


def pictures_of(case):
    return [PIL.Image.open(io.BytesIO(file.data())) for file in case.files]


def gemma4_inputs(family, case):
    """By the parts of its processor, which in transformers 5.17 itself needs torchvision."""
    words = tokenizer(family)
    cut = transformers.Gemma4ImageProcessorPil.from_pretrained(seeded_checkpoint(family))
    given = dict(cut(pictures_of(case), return_tensors="pt", **case.options))
    chat = words.apply_chat_template(
        case.conversation(), add_generation_prompt=True, tokenize=False
    )
    text, *rest = chat.split(words.image_token)
    for rows, after in zip(given.pop("num_soft_tokens_per_image"), rest, strict=True):
        text += words.boi_token + words.image_token * int(rows) + words.eoi_token + after
    ids = words(text, add_special_tokens=False, return_tensors="pt").input_ids
    return given | {"input_ids": ids, "mm_token_type_ids": (ids == words.image_token_id).long()}


def processed_inputs(family, case):
    if not case.files:
        chat = [{"role": "user", "content": case.parts[0]}]
        return tokenizer(family).apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    if family.startswith("gemma4"):
        return gemma4_inputs(family, case)
    processor = AutoProcessor.from_pretrained(seeded_checkpoint(family))
    text = processor.apply_chat_template(case.conversation(), add_generation_prompt=True)
    if family == "qwen2_audio":
        media = {"audio": [melody(f.seed, *f.shape) for f in case.files], "sampling_rate": 16000}
    else:
        media = {"images": [pictures_of(case)]}
    starts = not text.startswith(processor.tokenizer.bos_token or "\0")
    return processor(
        text=text, add_special_tokens=starts, return_tensors="pt", **media, **case.options
    )


def assert_agrees(family, reply, given):
    assert list(reply.prompt_token_ids) == given["input_ids"][0].tolist()
    said = torch.tensor([reply.token_ids[:-1]])
    given = {key: value for key, value in given.items() if key != "attention_mask"}
    for key in given.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        given[key] = torch.cat([given[key], said * (key == "input_ids")], dim=1)
    logits = reference_model(family)(**given, use_cache=False).logits[0, -len(reply.token_ids) :]
    error = (logprobs_of(reply) - logits.log_softmax(-1)).abs().max()
    print(f"largest error {error:.1e}")
    assert error < TOLERANCE


@pytest.mark.parametrize(("family", "name"), SERVED)
def test_token_ids_are_equal_and_logits_agree(family, name):
    if family in RECORDED:
        given = recorded_inputs(family, name)
    else:
        given = processed_inputs(family, CASES[family][name])
    ours, control = replies(family)[name], replies(family)[f"other {name}"]
    assert_agrees(family, ours, given)
    assert (logprobs_of(ours) - logprobs_of(control))[0].abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "name"), [(f, name) for f, name in SERVED if processor_of(f).endswith("_vl")]
)
def test_rotary_positions_are_equal(family, name):
    given = recorded_inputs(family, name)
    positions, shift = reference_model(family).model.get_rope_index(**given)
    describe = seeded_encoder(family).adapter.describe
    attachments = [MediaInput(b"", i, describe(i), "") for i in items_of(CASES[family][name])]
    tokens = list(replies(family)[name].prompt_token_ids)
    prompt = place_rows(tokens, attachments, TextTokenizer(tokenizer(family)))
    assert list(prompt.rotary) == positions[:, 0].T.flatten().tolist()
    assert prompt.rotary_shift == shift.item()
    assert (positions != positions[0]).any()


def test_gemma_4s_inputs_are_those_of_its_whole_processor():
    class WithoutVideo(transformers.Gemma4Processor):
        def check_argument_for_proper_class(self, *_):
            pass

    words, case = tokenizer("gemma4"), CASES["gemma4"]["two images"]
    cut = transformers.Gemma4ImageProcessorPil.from_pretrained(seeded_checkpoint("gemma4"))
    processor = WithoutVideo(transformers.Gemma4AudioFeatureExtractor(), cut, words, None)
    text = words.apply_chat_template(
        case.conversation(), add_generation_prompt=True, tokenize=False
    )
    theirs = processor([pictures_of(case)], text, add_special_tokens=False, return_tensors="pt")
    ours = gemma4_inputs("gemma4", case)
    assert theirs.keys() - ours.keys() == {"attention_mask"}
    assert all(torch.equal(value, theirs[key]) for key, value in ours.items())


def test_audio_beyond_the_first_window_is_heard():
    """transformers is given the two windows as two clips, whose rows follow each other."""
    processor = AutoProcessor.from_pretrained(seeded_checkpoint("qwen2_audio"))
    text = processor.apply_chat_template(LONG_AUDIO.conversation(), add_generation_prompt=True)
    given = processor(
        text=text.replace("<|AUDIO|>", "<|AUDIO|>" * 2),
        audio=np.split(melody(4, 31.5), [30 * 16000]),
        sampling_rate=16000,
        return_tensors="pt",
    )
    assert (given["input_ids"] == processor.audio_token_id).sum() == 750 + 37
    assert_agrees("qwen2_audio", replies("qwen2_audio")["long"], given)


@pytest.mark.parametrize("family", FAMILIES)
def test_newer_names_and_configs_give_the_same_bits(family):
    name = "video and image" if family in RECORDED else next(iter(CASES[family]))

    async def ask():
        async with both_services(family, resaved=True, max_logprobs=VOCABULARY) as engine:
            request = request_of(CASES[family][name], max_tokens=3, logprobs=VOCABULARY)
            return await answer(engine, request)

    assert bits(asyncio.run(ask())) == bits(replies(family)[name])
    assert bits(replies(family)[name]) != bits(replies(family)[f"other {name}"])


def test_a_user_who_types_the_placeholder_for_video_gets_text():
    case = Case(("<video>", *CASES["smolvlm"]["video"].parts))

    async def ask():
        async with both_services("smolvlm") as engine:
            return await answer(engine, request_of(case, max_tokens=1))

    text = tokenizer("smolvlm").decode(asyncio.run(ask()).prompt_token_ids)
    assert "User: <video>You are provided" in text
