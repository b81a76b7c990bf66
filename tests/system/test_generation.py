"""What the engine does with a request's options, seen through a real server."""

import math

import pytest
from msgspec.structs import replace

from splitserve import Client, InvalidRequestError, Request, Sampling, join_replies
from tests.support.engines import bits, chat
from tests.support.pictures import picture

QUESTION = "Tell me about the river."


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def choices(client, request):
    return join_replies(list(client.generate(request)))


def ask(client, *parts, **sampling):
    return choices(client, chat(*parts or [QUESTION], **{"max_tokens": 24} | sampling))[0]


def test_scoring_an_answer_returns_the_bits_that_generating_it_reported(client):
    options = {"temperature": 1.0, "seed": 1, "presence_penalty": 1.0, "ignore_eos": True}
    # A prompt of token ids may hold no placeholder.
    generated = ask(client, max_tokens=600, logprobs=3, bad_words=("<image>",), **options)
    tokens = generated.prompt_token_ids + generated.token_ids
    scoring = Request(prompt_token_ids=tokens, sampling=Sampling(max_tokens=1, prompt_logprobs=3))
    [scored] = choices(client, scoring)
    assert len(scored.prompt_logprobs) == len(tokens) - 1
    assert scored.prompt_logprobs[-600:] == generated.logprobs
    assert scored.usage.cached_tokens == 0

    [altered] = choices(client, replace(scoring, prompt_token_ids=(tokens[1], *tokens[1:])))
    assert altered.prompt_logprobs[-1] != generated.logprobs[-1]


def test_a_request_without_a_seed_is_given_one_that_repeats_it(client):
    first, second = ask(client, temperature=1.0), ask(client, temperature=1.0)
    assert first.token_ids != second.token_ids
    assert ask(client, temperature=1.0, seed=first.seed).token_ids == first.token_ids


def test_choices_differ_and_do_not_depend_on_how_many_there_are(client):
    def tokens(n):
        request = chat(QUESTION, n=n, temperature=1.0, seed=5, max_tokens=8)
        return [choice.token_ids for choice in choices(client, request)]

    assert len(set(tokens(3))) == 3
    assert tokens(3)[:2] == tokens(2)


def test_a_stop_string_ends_the_text_before_it_or_after_it(client):
    text = ask(client, max_tokens=60, ignore_eos=True).text
    stop = text[10:16]
    before = text[: text.index(stop)]
    reply = ask(client, max_tokens=60, ignore_eos=True, stop=("never said", stop))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == (before, "stop", stop)
    included = ask(client, ignore_eos=True, stop=(stop,), include_stop_str_in_output=True)
    assert included.text == before + stop


def test_a_stop_id_is_the_last_token_and_adds_no_text(client):
    whole = ask(client)
    stop = whole.token_ids[4]
    count = whole.token_ids.index(stop)
    reply = ask(client, stop_token_ids=(stop,))
    assert (reply.token_ids, reply.stop_reason) == (whole.token_ids[: count + 1], stop)
    assert reply.text == ask(client, max_tokens=count).text


def test_the_end_token_ends_an_answer_unless_it_is_ignored_or_too_early(client):
    [eos] = client.count_tokens(Request(prompt="<end_of_utterance>"))
    eager = {"logit_bias": {eos: 100.0}, "max_tokens": 5}
    ended = ask(client, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ((eos,), "", "stop")
    assert ask(client, min_tokens=3, **eager).token_ids.index(eos) == 3
    ignored = ask(client, ignore_eos=True, skip_special_tokens=False, **eager)
    assert (ignored.text, ignored.finish_reason) == ("<end_of_utterance>" * 5, "length")


def test_a_bad_word_of_several_tokens_is_avoided_with_and_without_a_space(client):
    for form in ("qz", " qz"):
        tokens = client.count_tokens(Request(prompt=form))
        spelling = {
            "logit_bias": {token: 100.0 - 20 * n for n, token in enumerate(tokens)},
            "no_repeat_ngram_size": 1,  # so each is used once, the most favoured first
            "max_tokens": len(tokens),
        }
        prompt = Request(prompt="A", sampling=Sampling(temperature=0, **spelling))
        assert choices(client, prompt)[0].text == form
        banned = replace(prompt, sampling=replace(prompt.sampling, bad_words=("qz",)))
        [reply] = choices(client, banned)
        assert reply.token_ids[:-1] == tuple(tokens[:-1]) and reply.text != form


def test_options_that_forbid_every_token_fail_that_request_alone(client):
    alone = ask(client, max_tokens=200, ignore_eos=True)
    neighbour = client.generate(chat(QUESTION, max_tokens=200, ignore_eos=True))
    first = next(neighbour)
    with pytest.raises(InvalidRequestError, match="every token"):
        ask(client, min_tokens=2, stop_token_ids=tuple(range(client.model_info().vocab_size)))
    assert bits(join_replies([first, *neighbour])[0]) == bits(alone)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1.0},
        {"temperature": math.nan},
        {"top_p": 1.5},
        {"top_k": -2},
        {"min_p": 2.0},
        {"presence_penalty": 3.0},
        {"repetition_penalty": 0.0},
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 5000},
        {"min_tokens": 25},
        {"logprobs": 21},
        {"logit_bias": {10**6: 1.0}},
        {"stop_token_ids": (10**6,)},
        {"bad_words": (" ",)},
    ],
    ids=str,
)
def test_an_option_out_of_range_is_refused_by_name(client, option):
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        ask(client, **option)


def test_the_prefix_cache_reports_its_hits_and_keeps_pictures_and_salts_apart(client):
    opening = "A long opening, which fills more than one page of the cache before the picture. "
    first, again = (ask(client, opening, picture(901), logprobs=0) for _ in range(2))
    assert again.usage.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16
    assert bits(again) == bits(first)

    other = chat(opening, picture(902), max_tokens=24, logprobs=0)
    [after_first], [salted] = (
        choices(client, other),
        choices(client, replace(other, cache_salt="x")),
    )
    assert after_first.prompt_token_ids == first.prompt_token_ids
    assert salted.usage.cached_tokens == 0 < after_first.usage.cached_tokens
    assert after_first.usage.cached_tokens < again.usage.cached_tokens
    assert bits(after_first) == bits(salted) != bits(first)
