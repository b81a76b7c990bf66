"""Seeded searches for a request that gets anything but an answer or a named refusal."""

import copy
import json
import math
import random

import grpc
import pytest

from splitserve import Image, StructuredOutputs
from splitserve.protocol import wire
from splitserve.v1.inference_pb2 import GenerateRequest
from tests.support.calls import (
    CHAT,
    COMPLETIONS,
    chat_body,
    events,
    question,
    user,
    wait_until_nothing_is_held,
)
from tests.support.pictures import picture

ROUNDS = [1, pytest.param(20, marks=pytest.mark.long)]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400),
    *(0.5, 1e-45, 5e-324, 1e39, 1.7e308, math.nan, math.inf, -math.inf),
    *("", " ", "\0", "\ud800", "<image>", "{{ 1 }}", "(", "日本🙂", "data:,", "a" * 5000),
    *([], [[]], [None], [""], [-1], ["a", 1], {}, {"": ""}, {"1": 1e308}, {"type": "x"}),
    *(json.loads("[" * 70 + "]" * 70), {"$ref": "#"}, {"size": {"longest_edge": -1}}),
]
SAMPLING = {
    "n": 2,
    "min_tokens": 1,
    "temperature": 0.8,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "logit_bias": {7: 1.0},
    "bad_words": ["cat"],
    "stop": ["dog"],
    "stop_token_ids": [9],
    "ignore_eos": False,
    "prompt_logprobs": 1,
}
SHARED = SAMPLING | {"priority": 1, "cache_salt": "s", "stream": False, "model": None}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}}
BODIES = [
    (CHAT, chat_body(picture(1), "Hi", **SHARED, logprobs=True, top_logprobs=1)),
    (CHAT, chat_body("Hi", stream=True, stream_options={"include_usage": True}, guided_regex="a+")),
    (CHAT, chat_body(picture(1), chat_template_kwargs={"a": 1}, mm_processor_kwargs={})),
    (CHAT, chat_body("Hi", continue_final_message=True, structured_outputs={"json": SCHEMA})),
    (COMPLETIONS, {"prompt": ["Hi", [5, 6]], "echo": True, "logprobs": 1, **SHARED}),
    ("/tokenize", {"messages": [user(picture(1), "Hi")], "add_generation_prompt": False}),
]


@pytest.fixture(autouse=True)
def no_fault_and_no_leak(server, client):
    logged, restarts = len(server.log()), client.status().restarts
    yield
    wait_until_nothing_is_held(client)
    assert "Traceback" not in server.log()[logged:]
    assert client.status().restarts == restarts


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(len(data), chance.choice([64, len(data)])) or 1)
        action = chance.choice(["change", "change", "change", "insert", "cut"])
        if action == "cut":
            del data[at:]
        else:
            data[at : at + (action == "change")] = chance.randbytes(1)
    return bytes(data)


def outcome(answer, case):
    """Whether it was answered. A refusal must be one line, for the caller to act on."""
    assert answer.status_code in (200, 400, 404), (case, answer.text)
    streamed = answer.headers["content-type"].startswith("text/event-stream")
    for body in events(answer.text) if streamed else [answer.json()]:
        if "error" in body:
            assert body["error"]["type"] == "invalid_request_error", (case, body)
            assert len(body["error"]["message"].splitlines()) == 1, (case, body)
    return answer.status_code == 200


@pytest.mark.parametrize("rounds", ROUNDS)
def test_odd_values_anywhere_in_a_body(http, rounds):
    outcomes = set()
    for seed in range(500 * rounds):
        chance = random.Random(seed)
        path, body = copy.deepcopy(chance.choice(BODIES))
        for _ in range(chance.randint(1, 2)):
            container, key = chance.choice(list(places(body)))
            container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
        if path != "/tokenize" and body.get("max_tokens") is None:
            body["max_tokens"] = 3
        outcomes.add(outcome(http.post(path, content=json.dumps(body)), seed))
    assert outcomes == {True, False}


@pytest.mark.parametrize("rounds", ROUNDS)
def test_damaged_pictures(http, rounds):
    formats = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF")
    files = [picture(1, (40, 24), format) for format in formats]
    outcomes = set()
    for seed in range(100 * rounds):
        chance = random.Random(seed)
        body = chat_body(damaged(chance.choice(files), chance), max_tokens=1, stream=seed % 2 == 0)
        answer = http.post(CHAT, json=body)
        outcomes.add(answered := outcome(answer, seed))
        assert answered or "item 1" in answer.text, (seed, answer.text)
    assert outcomes == {True, False}


@pytest.mark.parametrize("rounds", ROUNDS)
def test_damaged_grpc_messages(server, rounds):
    request = question(Image(picture(1, (2, 2))), "Hi", **SAMPLING, logprobs=1)
    constrained = question("Hi", structured_outputs=StructuredOutputs(regex="[ab]+c"), seed=1)
    messages = [wire.request_to_proto(r).SerializeToString() for r in (request, constrained)]
    # On both sides, since a field's last value wins, unless the damage swallows what follows it.
    short = GenerateRequest(sampling={"max_tokens": 2, "n": 1}).SerializeToString()
    codes = set()
    with grpc.insecure_channel(server.grpc_address) as channel:
        generate = channel.unary_stream("/splitserve.v1.Inference/Generate")
        for seed in range(300 * rounds):
            chance = random.Random(seed)
            call = generate(short + damaged(chance.choice(messages), chance) + short, timeout=120)
            try:
                list(call)
            except grpc.RpcError:
                assert call.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (seed, call.details())
            codes.add(call.code().name)
    assert {"OK", "INVALID_ARGUMENT"} <= codes
