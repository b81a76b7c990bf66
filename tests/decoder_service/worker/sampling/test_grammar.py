"""Constraints, compiled by the engine and followed by ranks."""

import json
import re
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs
from transformers import AutoTokenizer

from decoder_service.plan import TokenOptions
from decoder_service.tokenizer.grammar import GrammarError, GrammarTokenizer
from decoder_service.worker.messages import Registered
from decoder_service.worker.sampling import grammar as module
from decoder_service.worker.sampling.grammar import Grammar, MaskBudget, begin_grammar
from tests.support.grammars import grammar_of
from tests.support.ranks import Job, generate, prompt, ranks, with_guesses
from tests.support.token_options import WholeSpec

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
def rank(tiny):
    with ranks(tiny, async_scheduling=False) as running:
        yield running


@pytest.fixture
def answer_to(tokenizer, rank):
    def answer_to(steps, **constraint):
        spec = WholeSpec(grammar=grammar_of(**constraint))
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
    converted = GrammarTokenizer(tmp_path, 450, ends).converted
    start = begin_grammar(converted, grammar_of(regex="a"), nullcontext())
    bits = Grammar(start, MaskBudget(), ()).allowed(0)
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


def test_pipelining_and_resuming_change_no_bit(tiny, rank):
    grammar = grammar_of(regex="([a-z]{2}[0-9] the )+")
    spec, tokens = WholeSpec(grammar=grammar, temperature=1.0, digests=True), prompt(1, 3)
    free = structs.replace(spec, grammar=None)
    whole, unconstrained = generate(rank, [Job(tokens, 9, spec), Job(tokens, 1, free)])
    assert whole.samples[0] != unconstrained.samples[0]
    resumed = [Job(tokens + whole.tokens[:cut], 9 - cut, spec, len(tokens)) for cut in (0, 2, 5)]
    with ranks(tiny, pp=2) as running:
        answers = generate(running, resumed, chunk_size=4)
    assert [answer.samples for answer in answers] == [whole.samples[cut:] for cut in (0, 2, 5)]


def test_what_a_grammar_forces_is_reported_and_then_drawn(tokenizer, rank):
    spec = WholeSpec(grammar=grammar_of(regex="[0-9]{2}: 8 blue dogs and 17 red cats, [a-z]{9}"))
    [answer] = generate(rank, [Job(prompt(1, 3), 30, spec)])
    assert tokenizer.decode(answer.forced[2]).startswith(":")
    assert 1 not in answer.forced and len(answer.forced[2]) == 4 + 1  # of --speculate
    for length, forced in answer.forced.items():
        assert answer.tokens[length : length + len(forced)] == forced


def constrained(steps=24):
    spec = WholeSpec(grammar=grammar_of(regex="([a-z]{2}[0-9] the )+"), temperature=1, digests=True)
    return [Job(prompt(1, 3), steps, spec)]


def test_a_mask_that_fails_behind_a_draft_fails_no_answer(rank, monkeypatch):
    expected = generate(rank, constrained())
    allowed_after, next_mask = Grammar.allowed_after, module.next_mask

    def ruin(matcher):
        matcher.consume_token(10**6)
        return next_mask(matcher)

    def ruined(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(module, "next_mask", ruin)
            return allowed_after(*arguments)

    monkeypatch.setattr(Grammar, "allowed_after", ruined)
    [answer] = generate(rank, with_guesses(constrained(), expected, wrong=()))
    assert [answer] == expected and {accepted for _, accepted in answer.checks} == {0}


@pytest.mark.parametrize(("seconds", "most"), [(0.0, 4), (0.011, 2), (0.045, 1)])
def test_slow_masks_cut_drafts_short_and_fail_no_answer(rank, monkeypatch, seconds, most):
    jobs = constrained(60)
    expected, clock, next_mask = generate(rank, jobs), SimpleNamespace(now=0.0), module.next_mask

    def slow(matcher):
        clock.now += seconds
        return next_mask(matcher)

    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=lambda: clock.now))
    monkeypatch.setattr(module, "next_mask", slow)
    [answer] = generate(rank, with_guesses(jobs, expected, wrong=()))
    assert [answer] == expected and max(accepted for _, accepted in answer.checks) == most


def test_a_grammar_that_cannot_go_on_fails_its_own_sequence_alone(tokenizer, rank):
    grammar, end = grammar_of(choice=("a",)), (tokenizer.eos_token_id,)
    specs = [
        WholeSpec(grammar="start: ("),
        WholeSpec(grammar=grammar, min_tokens=5, end_tokens=end),
        WholeSpec(grammar=grammar),
    ]
    answers = generate(rank, [Job(prompt(1, 2), 4, spec) for spec in specs])
    broken, too_short, fine = ([error for *_, error in answer.samples] for answer in answers)
    assert "structured output cannot go on" in broken[0]
    assert too_short[0] is None and "forbid every token" in too_short[1]
    assert fine == [None] * 4


def test_steps_go_on_while_a_grammar_is_built(rank, monkeypatch):
    may_finish, new_matcher = threading.Event(), module.new_matcher
    monkeypatch.setattr(module, "new_matcher", lambda *a: may_finish.wait() and new_matcher(*a))
    rank.register(TokenOptions(key=b"slow", grammar=grammar_of(regex="a"), slow_to_build=True))
    try:
        assert len(generate(rank, [Job(prompt(1, 3), 4)])[0].tokens) == 4
    finally:
        may_finish.set()
    assert rank.collect() == [Registered(b"slow")]


def test_slow_masks_end_their_call_as_soon_as_its_reserve_is_spent(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=lambda: clock.now))

    def masks_allowed(seconds, choices):
        budget = MaskBudget()
        for count in range(1000):
            try:
                with budget.spending(count // choices):
                    clock.now += seconds
            except GrammarError as error:
                assert "50 ms a step and 5 ms a choice" in str(error)
                return count
        return None

    assert masks_allowed(0.05, choices=1) is masks_allowed(0.005, choices=256) is None
    assert masks_allowed(0.045, choices=256) == 13
    assert masks_allowed(0.2, choices=1) == 4
