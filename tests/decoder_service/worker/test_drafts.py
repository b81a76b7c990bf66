"""Ranks check drafts, right and wrong, and answer with the bits that they have without any."""

import dataclasses
import json
import random
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from decoder_service.plan import Chunk, NewSequence, Plan, SamplerSpec
from decoder_service.worker.sampling.grammar import MaskBudget
from decoder_service.worker.sampling.state import SamplerSlots
from tests.support.families import seeded_checkpoint
from tests.support.grammars import grammar_of
from tests.support.ranks import (
    Job,
    RankFailedError,
    generate,
    pages_of,
    prompt,
    ranks,
    with_guesses,
)
from tests.support.token_options import WholeSpec

FEW = ((7, 30.0), (8, 29.5), (9, 29.0))  # so that tokens repeat, and the bans and penalties bite
SCHEMA = {"type": "object", "properties": {"a long key": {"type": "integer"}}}
OPTIONS = [
    {"logprobs": 3},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3, "logprobs": 0},
    {"logit_bias": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.02, "temperature": 1.0},
    {"logit_bias": FEW, "bad_words": ((7, 7), (8, 7, 9)), "temperature": 1.0},
    {"logit_bias": FEW, "no_repeat_ngram_size": 3},
    {"logit_bias": FEW, "min_tokens": 3, "end_tokens": (7,)},
]
GRAMMARS = [
    {"grammar": grammar_of(regex="([a-z]{2}[0-9] the )+"), "temperature": 1.0},
    {"grammar": grammar_of(json_schema=json.dumps(SCHEMA | {"required": ["a long key"]}))},
    {"grammar": grammar_of(choice=("red", "blue"))},  # drafts go on after its end
]


def jobs_of(options, length=3, count=22):
    return [
        Job(prompt(index, length + index), count, WholeSpec(digests=True, **each))
        for index, each in enumerate(options)
    ]


JOBS = jobs_of(OPTIONS + GRAMMARS)


@pytest.fixture(scope="module")
def expected(tiny):
    with ranks(tiny, speculate=0) as running:
        answers = generate(running, JOBS)
    assert not any(answer.forced or any(s[-1] for s in answer.samples) for answer in answers)
    return answers


def assert_accepted_none_some_and_all(answers):
    for answer in answers:
        assert {(4, 0), (4, 3), (4, 4)} <= set(answer.checks)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"async_scheduling": False},
        {"pp": 2, "async_scheduling": False},
        {"pp": 2},
        pytest.param({"pp": 3, "tp": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_drafts_change_no_bit(tiny, expected, flags):
    rng = random.Random(0)
    anyhow = [
        dataclasses.replace(
            job,
            guesses=tuple(t if rng.random() < 0.7 else rng.randrange(450) for t in answer.tokens),
            most_drafts=rng.randint(0, 4),
        )
        for job, answer in zip(JOBS, expected, strict=True)
    ]
    with ranks(tiny, **flags) as running:
        answers = generate(running, with_guesses(JOBS, expected), chunk_size=4)
        assert generate(running, anyhow, chunk_size=4) == expected
    assert answers == expected
    assert_accepted_none_some_and_all(answers)


def test_control_accepted_drafts_that_are_not_counted_change_the_bits(tiny, expected, monkeypatch):
    monkeypatch.setattr(SamplerSlots, "count", lambda *_: None)
    with ranks(tiny) as running:
        answers = generate(running, with_guesses(JOBS, expected))
    assert [index for index, answer in enumerate(answers) if answer != expected[index]] == [2]


@pytest.mark.parametrize("late_rank", [0, 1])
@pytest.mark.parametrize("flag", ["tp", "pcp"])
def test_ranks_agree_when_one_has_no_time_for_drafts(tiny, expected, monkeypatch, flag, late_rank):
    def has_time(_):
        return not threading.current_thread().name.endswith(str(late_rank))

    monkeypatch.setattr(MaskBudget, "has_time_for_drafts", has_time)
    with ranks(tiny, **{flag: 2}) as running:
        answers = generate(running, with_guesses(JOBS, expected))
    assert answers == expected
    assert any(accepted for _, accepted in answers[-3].checks) == (late_rank == 0)


@pytest.mark.ci
@pytest.mark.parametrize("family", ["gemma3", "gemma4_text", "qwen2_vl"])
def test_drafts_pass_windows_per_layer_embeddings_and_rotary_shifts(family):
    jobs = jobs_of(OPTIONS[:3], length=40, count=50)
    for job in jobs if family == "qwen2_vl" else ():
        axes = tuple(position // 2 for position in range(len(job.tokens)) for _ in range(3))
        job.opening = {"rotary": axes, "rotary_shift": -19}
    with ranks(seeded_checkpoint(family)) as running:
        expected = generate(running, jobs)
        answers = generate(running, with_guesses(jobs, expected, wrong=(4, 5, 8, 23, 24, 38)))
    assert answers == expected and expected[0] != expected[1]
    assert_accepted_none_some_and_all(answers)


def test_a_rejected_draft_whose_row_is_nan_harms_no_other_row(tiny, expected, tmp_path):
    [job], [plain] = JOBS[:1], expected[:1]
    poison = min(set(range(450)) - {*job.tokens, *plain.tokens})
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights[next(name for name in weights if "embed_tokens" in name)][poison] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    guesses = tuple(poison if i % 3 == 0 else token for i, token in enumerate(plain.tokens))
    with ranks(tmp_path) as running:
        drafted, fed = generate(
            running, [dataclasses.replace(job, guesses=guesses), Job((poison,), 1)]
        )
    assert drafted == plain and (4, 2) in drafted.checks
    assert "NaN" in fed.samples[0][-1]


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([Chunk(0, 3, 2, True, drafts=(450,))], "a draft that is no token"),
        ([Chunk(0, 3, 1, True, drafts=(5,))], "not one token and its drafts"),
        ([Chunk(0, 3, 2, True, drafts=(5,)), Chunk(0, 4, 1, True)], "does not go on from"),
        ([Chunk(0, 3, 2, True, drafts=(5,)), Chunk(0, 6, 1, True, 5)], "does not go on from"),
    ],
)
def test_chunks_that_break_the_rules_for_drafts_are_refused(tiny, chunks, message):
    opens = (NewSequence(0, prompt(1, 3), 3, SamplerSpec()),)
    with ranks(tiny) as running:
        running.submit(Plan(0, opens=opens, chunks=(Chunk(0, 0, 3, True, None, pages_of(0)),)))
        for step, chunk in enumerate(chunks, 1):
            running.result()
            running.submit(Plan(step, chunks=(chunk,)))
        with pytest.raises(RankFailedError, match=message):
            running.result()
