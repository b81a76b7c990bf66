import json
import math

import pytest

from splitserve import InvalidRequestError, Reply, TokenLogprob, Usage
from splitserve.protocol.errors import ContextLengthError
from splitserve.protocol.openai_format import (
    CompletionWriter,
    error_body,
    parse_chat,
    parse_completion,
)
from tests.support.calls import chat_body


def response(call, replies):
    return CompletionWriter(call, request_id="", model="").whole(replies)


def token(token_id, data, logprob=-1.0, top=()):
    return TokenLogprob(token_id, logprob, 1, data.decode(errors="replace"), data, top)


def completion(**fields):
    return parse_completion(json.dumps({"prompt": "ab", **fields}).encode())


@pytest.mark.parametrize(
    "call",
    [
        parse_chat(json.dumps(chat_body("Hi", logprobs=True, prompt_logprobs=1)).encode()),
        completion(logprobs=1, prompt_logprobs=1),
    ],
    ids=["chat", "completion"],
)
def test_minus_infinity_is_a_number_in_json(call):
    scores = (token(1, b"a", -math.inf, top=(token(2, b"b", -math.inf),)),)
    body = response(call, [[Reply(logprobs=scores, prompt_logprobs=scores)]])
    assert json.dumps(body, allow_nan=False).count("-9999.0") >= 4


def test_parts_of_characters_stay_apart_and_offsets_count_characters():
    first = token(1, b"\xc3", top=(token(3, b"\xe2"), token(1, b"\xc3")))
    reply = Reply(text="é!?", logprobs=(first, token(2, b"\xa9!"), token(4, b"?")))
    [choice] = response(completion(logprobs=2), [[reply]])["choices"]
    assert list(choice["logprobs"]["top_logprobs"][0]) == ["bytes:\\xe2", "bytes:\\xc3"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2]


def test_each_choice_of_a_stream_gets_its_echo_once_whichever_comes_first():
    call = completion(n=2, echo=True, logprobs=0)
    writer = CompletionWriter(
        call, request_id="", model="", detokenize=lambda ids: bytes(ids).decode()
    )
    opening = {"prompt_token_ids": tuple(b"ab"), "prompt_logprobs": (token(98, b"b"),)}
    replies = [
        Reply(index=1, text="x", logprobs=(token(120, b"x"),)),
        Reply(index=0, text="y", logprobs=(token(121, b"y"),), **opening),
        Reply(index=1, text="z", logprobs=(token(122, b"z"),)),
    ]
    choices = [chunk["choices"][0] for reply in replies for chunk in writer.chunks(0, reply)]
    assert [(c["index"], c["text"], c["logprobs"]["text_offset"]) for c in choices] == [
        (0, "aby", [0, 1, 2]),
        (1, "abx", [0, 1, 2]),
        (1, "z", [3]),
    ]
    assert writer.last_chunks() == []


def test_only_a_prompt_past_the_context_has_openais_code_for_that():
    errors = (ContextLengthError("Long."), InvalidRequestError("Bad."))
    codes = [error_body(error, None)["error"]["code"] for error in errors]
    assert codes == ["context_length_exceeded", None]


def test_usage_adds_up_over_prompts():
    replies = [[Reply(usage=Usage(10, 1, 4))], [Reply(), Reply(usage=Usage(20, 2, 0))]]
    body = response(completion(prompt=["a", "b"]), replies)
    assert body["usage"] == {
        "prompt_tokens": 30,
        "completion_tokens": 3,
        "total_tokens": 33,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
