"""No schema or option ends a process, or gets an answer that blames the server."""

import itertools
import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import wait_until_nothing_is_held
from tests.support.random_requests import RandomRequests

CALLERS = 3
LONG_S = float(os.environ.get("RANDOM_REQUESTS_SECONDS", "600"))


def send(http, seed, vocab_size):
    body = RandomRequests(seed, vocab_size).body()
    response = http.post(
        "/v1/completions" if "prompt" in body else "/v1/chat/completions", json=body
    )
    assert response.status_code in (200, 400), f"seed {seed}: {response.text}"
    if response.is_success and "guided_json" in body and not {"stop", "stop_token_ids"} & set(body):
        for choice in response.json()["choices"]:
            if choice["finish_reason"] == "stop":
                json.loads(choice["text"] if "prompt" in body else choice["message"]["content"])
    return response.status_code


def run(http, client, seeds):
    """`seeds` is an iterator, which the callers share."""
    before, vocab_size = client.status(), client.model_info().vocab_size
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [
            pool.submit(lambda: [send(http, seed, vocab_size) for seed in seeds])
            for _ in range(CALLERS)
        ]
    statuses = Counter(status for caller in callers for status in caller.result())
    print(statuses)
    assert min(statuses[200], statuses[400]) > statuses.total() / 10
    wait_until_nothing_is_held(client)
    assert client.status().restarts == before.restarts


@pytest.mark.ci
def test_some_random_requests_harm_nothing(http, client):
    run(http, client, iter(range(60)))


@pytest.mark.long
@pytest.mark.timeout(LONG_S + 600)
def test_ten_minutes_of_random_requests_harm_nothing(http, client):
    end = time.monotonic() + LONG_S
    run(http, client, itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(60)))
