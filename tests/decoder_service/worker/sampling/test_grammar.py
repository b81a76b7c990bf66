"""Constraints, compiled by the engine and followed by ranks."""

import json
import re

import numpy as np
import pytest
from msgspec import structs
from transformers import AutoTokenizer

from decoder_service.plan import SamplerSpec
from decoder_service.preprocess.grammar import GrammarCompiler
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.sampling.grammar import Grammar
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import StructuredOutputs
from tests.support.ranks import Job, generate, prompt, ranks

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "answer": {"type": "boolean"}},
    "required": ["name", "answer"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return GrammarCompiler(tokenizer, 450, (tokenizer.eos_token_id,))


@pytest.fixture(scope="module")
def rank(tiny):
    with ranks(tiny, async_scheduling=False) as running:
        yield running


@pytest.fixture
def answer_to(grammars, tokenizer, rank):
    def answer_to(steps, **constraint):
        spec = SamplerSpec(grammar=grammars.compile(StructuredOutputs(**constraint)))
        [answer] = generate(rank, [Job(prompt(1, 3), steps, spec)])
        assert not any(error for *_, error in answer.samples)
        end = answer.tokens.index(tokenizer.eos_token_id)
        assert answer.tokens[end:] == (tokenizer.eos_token_id,) * (steps - end)
        assert end < steps - 2  # steps went on after the end
        return tokenizer.decode(answer.tokens[:end], skip_special_tokens=True)

    return answer_to


def test_an_answer_follows_its_schema(answer_to):
    value = json.loads(answer_to(45, json_schema=json.dumps(SCHEMA)))
    assert {key: type(item) for key, item in value.items()} == {"name": str, "answer": bool}


def test_a_tokenizer_may_know_more_tokens_than_its_model(tiny, tmp_path):
    larger = AutoTokenizer.from_pretrained(tiny)
    larger.add_tokens([f"<extra {index}>" for index in range(451 - len(larger))])
    larger.save_pretrained(tmp_path)
    ends = (larger.eos_token_id,)
    source = GrammarCompiler(larger, 450, ends).compile(StructuredOutputs(regex="a"))
    bits = Grammar(source, GrammarTokenizer(tmp_path, 450, ends), ()).allowed()
    allowed = np.unpackbits(bits.view(np.uint8), count=450, bitorder="little")
    assert larger.decode(np.flatnonzero(allowed).tolist()) == "a"


def test_an_answer_matches_its_regex(answer_to):
    assert re.fullmatch(r"\d{3}/[a-c]é", answer_to(12, regex=r"[0-9]{3}/[a-c]é"))


@pytest.mark.parametrize(
    "choice",
    [
        ("red", "blue"),
        ('a"\\|.*\n',),
        ("🙂\x7f\0",),
        ("<image>",),
        ("",),
        tuple(map(str, range(5000))),
    ],
    ids=lambda choice: ascii(choice[0]),
)
def test_an_answer_is_one_of_its_choices_as_plain_text(answer_to, choice):
    assert answer_to(14, choice=choice) in choice


def test_pipelining_and_resuming_change_no_bit(tiny, grammars, rank):
    grammar = grammars.compile(StructuredOutputs(regex="([a-z]{2}[0-9] the )+"))
    spec, tokens = SamplerSpec(grammar=grammar, temperature=1.0, digests=True), prompt(1, 3)
    free = structs.replace(spec, grammar=None)
    whole, unconstrained = generate(rank, [Job(tokens, 9, spec), Job(tokens, 1, free)])
    assert whole.samples[0] != unconstrained.samples[0]
    resumed = [Job(tokens + whole.tokens[:cut], 9 - cut, spec, len(tokens)) for cut in (0, 2, 5)]
    with ranks(tiny, pp=2) as running:
        answers = generate(running, resumed, chunk_size=4)
    assert [answer.samples for answer in answers] == [whole.samples[cut:] for cut in (0, 2, 5)]


def test_a_grammar_that_cannot_go_on_fails_its_own_sequence_alone(grammars, tokenizer, rank):
    grammar, end = grammars.compile(StructuredOutputs(choice=("a",))), (tokenizer.eos_token_id,)
    specs = [
        SamplerSpec(grammar="start: ("),
        SamplerSpec(grammar=grammar, min_tokens=5, end_tokens=end),
        SamplerSpec(grammar=grammar),
    ]
    answers = generate(rank, [Job(prompt(1, 2), 4, spec) for spec in specs])
    broken, too_short, fine = ([error for *_, error in answer.samples] for answer in answers)
    assert "structured output cannot go on" in broken[0]
    assert too_short[0] is None and "forbid every token" in too_short[1]
    assert fine == [None] * 4


@pytest.mark.parametrize(
    "constraint",
    [
        {},
        {"regex": "a", "choice": ("a",)},
        {"regex": "("},
        {"regex": r"(a)\1"},
        {"regex": r"[^\s\S]"},
        {"regex": "\ud800"},
        {"json_schema": "{"},
        {"json_schema": "3"},
        {"json_schema": "false"},
        {"json_schema": '{"type": "colour"}'},
        {"json_schema": '{"$ref": "#/$defs/missing"}'},
        {"json_schema": '{"type": "array", "uniqueItems": true}'},
        {"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000},
    ],
    ids=lambda constraint: ascii(constraint)[:40],
)
def test_a_bad_constraint_is_refused_in_one_line(grammars, constraint):
    with pytest.raises(InvalidRequestError, match=r"^structured_outputs\S* cannot be used: .+\Z"):
        grammars.compile(StructuredOutputs(**constraint))
