"""`avx512` beside libraries that use all of this CPU, against `avx2` beside ones at their baseline.

`tests/encoder_service/media/test_instruction_sets.py` has more kinds of file, and shows that the
baseline holds NumPy, FFmpeg and libm.
"""

import asyncio
import functools
import re

import pytest
import skimage.data
from msgspec.structs import replace
from PIL.Image import fromarray

from shared.model.checkpoint import Checkpoint
from splitserve import Audio, Image, Message, Request, Sampling, Video
from tests.support.baseline import at_baseline, needs_avx2
from tests.support.clips import audio_file, clip, melody
from tests.support.encoders import until
from tests.support.engines import REAL_MODEL
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.fleet import fleet, outcome, outcomes
from tests.support.pictures import picture, saved

pytestmark = [needs_avx2, pytest.mark.timeout(3600)]

FLOAT32 = {"dtype": "float32"}
PRECISIONS = {
    "float32": FLOAT32,
    "bfloat16": {"dtype": "bfloat16"},
    "int8": FLOAT32 | {"quantization": "int8"},
}
SAMPLING = Sampling(
    max_tokens=6, ignore_eos=True, temperature=0.9, seed=1, min_p=0.01, top_p=0.95, logprobs=3
)


@functools.cache
def part(kind):
    """In the codecs that people send, which are the ones that follow the CPU."""
    if kind == "image":
        return Image(picture(1, (150, 100), "JPEG"))
    if kind == "video":
        return Video(clip(1, 4, 2, (64, 64)))
    return Audio(audio_file([melody(seed, 1.5, 44100) for seed in (1, 2)], 44100, "ipod", "aac"))


def asking(subject):
    message = Message("user", (subject, "What is it?"))
    return Request(
        messages=(message,), sampling=SAMPLING, return_digests=True, return_token_ids=True
    )


def job(family, precision=FLOAT32):
    subjects = [*map(part, FAMILIES[family])] or ["The small cat sits on the table. " * 9]
    return seeded_checkpoint(family), precision, [asking(subject) for subject in subjects]


def assert_one_answer(jobs):
    (wide, controls), (plain, held) = outcomes(jobs, "avx512"), at_baseline(outcomes, jobs, "avx2")
    assert [name for name in jobs if wide[name] != plain[name]] == []
    assert [name for name in controls if controls[name] == held[name]] == []
    assert len({fingerprint for fingerprint, _ in wide.values()}) == len(jobs)


@pytest.mark.ci
def test_a_picture_a_video_and_audio():
    assert_one_answer({family: job(family) for family in ("qwen3_vl", "qwen2_audio")})


@pytest.mark.long
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_family(precision):
    assert_one_answer({family: job(family, PRECISIONS[precision]) for family in FAMILIES})


@pytest.mark.long
def test_the_real_weights():
    photo = saved(fromarray(skimage.data.chelsea()), "JPEG")
    tiled = replace(asking(Image(photo)), mm_processor_kwargs={"size": {"longest_edge": 600}})
    folder = Checkpoint.resolve(REAL_MODEL).folder
    assert_one_answer({name: (folder, own, [tiled]) for name, own in PRECISIONS.items()})


@pytest.mark.ci
def test_portable_in_either_service_gives_other_bits_under_another_fingerprint():
    placements = ("avx2", "avx2"), ("portable", "avx2"), ("avx2", "portable")
    (fingerprint, answers), *others = (outcome(job("llava"), *each) for each in placements)
    for their_fingerprint, their_answers in others:
        assert their_fingerprint != fingerprint
        assert their_answers != answers


@pytest.mark.ci
def test_a_decoder_takes_encoders_on_either_and_refuses_a_portable_one():
    own = job("llava")

    async def ask(*encoders):
        async with fleet(own[0], "avx2", encoders, **FLOAT32) as engine:
            await until(lambda: all(verdicts(engine)))
            return sorted(verdicts(engine))

    def verdicts(engine):
        states = [encoder.state for encoder in engine.status().encoders] or [""]
        return [re.match("ready|refused|", state)[0] for state in states]

    assert outcome(own, "avx2", "avx512") == outcome(own, "avx512", "avx2")
    assert asyncio.run(ask("avx2", "avx512")) == ["ready", "ready"]
    assert asyncio.run(ask("avx2", "portable")) == ["ready", "refused"]
