import asyncio
from types import SimpleNamespace

import pytest

from decoder_service.output.generation import Generation, OutputOptions
from decoder_service.plan import Sample, Score
from decoder_service.scheduler.sequence import Sequence
from splitserve import OverloadedError, UnavailableError, join_replies

BYTES = SimpleNamespace(control_ids=frozenset(), token_bytes=lambda token: bytes([token]))


def generate(text, flush_every, *, max_tokens=99, max_unread=99, stop=(), score=None, a_step=1):
    """A generation that has been given the bytes of `text` as its tokens."""
    sequence = Sequence((0,), max_length=1 + max_tokens)
    options = OutputOptions(
        max_tokens=max_tokens,
        eos_tokens=frozenset(),
        stop_tokens=frozenset(),
        stop_strings=stop,
        include_stop=False,
        skip_special_tokens=True,
        return_prompt=False,
    )
    generation = Generation([sequence], [], options, BYTES, max_unread)
    for count, token in enumerate(text.encode(), 1):
        for drawn in text.encode()[count - 1 :][:a_step] if count > sequence.generated else ():
            sequence.append(drawn)
        if generation.add_sample(sequence, Sample(0, token, score)):
            break
        if count % flush_every == 0:
            generation.flush(sequence)
    return generation


def read(generation):
    return list(iter(lambda: asyncio.run(generation.next_reply()), None))


@pytest.mark.parametrize("ending", [{"max_tokens": 9}, {"stop": ("two",)}])
def test_merged_replies_add_up_to_the_single_ones(ending):
    single, merged = (read(generate("né 日 two three", every, **ending)) for every in (1, 3))
    assert {len(reply.token_ids) for reply in single} == {1}
    assert [len(reply.token_ids) for reply in merged[:3]] == [1, 2, 3]
    assert join_replies(merged) == join_replies(single)


@pytest.mark.parametrize("score", [None, Score(-1.0, 1, ())])
@pytest.mark.parametrize("ending", [{"max_tokens": 9}, {"stop": ("two",)}])
def test_an_answer_may_end_among_the_tokens_of_one_step(ending, score):
    single, several = (
        read(generate("né 日 two three", 1, a_step=count, score=score, **ending))
        for count in (1, 7)
    )
    assert several == single and several[-1].usage.completion_tokens % 7


def test_tokens_with_scores_are_never_merged():
    replies = read(generate("abcd", 3, max_tokens=4, score=Score(-1.0, 1, ())))
    assert [[token.text for token in reply.logprobs] for reply in replies] == [*map(list, "abcd")]


def test_a_failure_follows_the_tokens_that_still_waited():
    generation = generate("abcd", 99)
    generation.fail(UnavailableError("Stopped."))
    assert [asyncio.run(generation.next_reply()).text for _ in range(2)] == ["a", "bcd"]
    with pytest.raises(UnavailableError):
        read(generation)


def test_a_reader_is_not_behind_by_the_step_that_is_being_delivered():
    scored = {"score": Score(-1.0, 1, ()), "max_unread": 4, "a_step": 16}
    assert len(read(generate("a" * 16, 1, max_tokens=16, **scored))) == 16
    with pytest.raises(OverloadedError, match="--max-unread-tokens"):
        generate("a" * 17, 1, **scored)


def test_a_reader_is_behind_by_tokens_and_not_by_replies():
    generate("a" * 8, 4, max_unread=8)
    with pytest.raises(OverloadedError, match="--max-unread-tokens"):
        generate("a" * 9, 4, max_unread=8)
