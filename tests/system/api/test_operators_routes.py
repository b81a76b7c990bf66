"""What operators and evaluation harnesses call, over HTTP and over gRPC."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve import Image, InvalidRequestError, Request, Sampling, join_replies
from tests.support.calls import (
    CHAT,
    COMPLETIONS,
    chat_body,
    events,
    open_requests,
    question,
    refusal,
    wait_until_nothing_is_held,
)
from tests.support.pictures import picture
from tests.support.servers import wait_for

CHANGES = ["/sleep", "/wake_up", "/reset_prefix_cache", "/abort_requests"]
ENDLESS = {"max_tokens": None, "ignore_eos": True}


def test_sleep_and_wake_take_vllms_queries(http):
    before = http.post(CHAT, json=chat_body("Hi")).json()["choices"][0]["message"]
    try:
        assert http.post("/sleep?level=2").json()["state"] == "sleeping"
        assert http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert http.post("/wake_up?tags=weights").json()["state"] == "sleeping"
    finally:
        assert http.post("/wake_up", json={"tags": ["weights", "kv_cache"]}).status_code == 200
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert http.post(CHAT, json=chat_body("Hi")).json()["choices"][0]["message"] == before


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/sleep?level=3", "1 or 2"),
        ("/sleep?levle=2", "did you mean level"),
        ("/sleep?mode=abort", "mode"),
        ("/wake_up?tags=all", "no tag"),
        ("/abort_requests", "request_ids is required"),
    ],
)
def test_a_mistaken_change_is_refused_and_changes_nothing(http, path, cause):
    assert cause in refusal(http.post(path))
    assert http.get("/ready").status_code == 200


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_needs_the_admin_key(strict, path):
    assert "--admin-key" in refusal(strict.http.post(path), 403)
    assert strict.http.get("/is_sleeping").json() == {"is_sleeping": False}


@pytest.mark.parametrize("path", CHANGES)
def test_a_web_page_cannot_post_a_change_unasked(http, path):
    assert "web page" in refusal(http.post(path, headers={"origin": "http://localhost:1"}), 403)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_reset_forgets_prompts_and_changes_no_running_answer(http, client, protocol):
    request = question(f"{protocol} words " * 40, max_tokens=200, ignore_eos=True, logprobs=0)
    [first] = join_replies(client.generate(request))
    stream = client.generate(request)
    replies = [next(stream)]
    if protocol == "http":
        assert http.post("/reset_prefix_cache").json()["kv_cache"]["cached"] == 0
    else:
        assert client.reset_prefix_cache().kv_cache.cached == 0
    [second] = join_replies([*replies, *stream])
    [third] = join_replies(client.generate(request))
    assert first.logprobs == second.logprobs == third.logprobs
    assert (bool(second.usage.cached_tokens), third.usage.cached_tokens) == (True, 0)
    wait_until_nothing_is_held(client)


def test_an_aborted_request_keeps_its_tokens_and_its_neighbour_goes_on(client):
    request = question("Hi", n=2, logprobs=0, **ENDLESS)
    doomed, other = (client.generate(request, request_id=name) for name in ("doomed", "other"))
    replies, _ = [next(doomed)], next(other)
    assert client.abort(["doomed", "unknown"]) == ("doomed",)
    choices = join_replies([*replies, *doomed])
    assert [choice.finish_reason for choice in choices] == ["abort", "abort"]
    assert choices[0].usage.completion_tokens == sum(len(c.token_ids) for c in choices) > 0
    assert client.abort(["doomed"]) == ()
    assert client.abort("other") == ("other",)
    assert sum(len(reply.token_ids) for reply in other) > 0
    wait_until_nothing_is_held(client)


def test_a_stream_is_aborted_by_the_id_of_its_answer(http, client):
    body = {"prompt": ["a", "b"], "stream": True, **ENDLESS}
    with http.stream("POST", COMPLETIONS, json=body, headers={"x-request-id": "7"}) as answer:
        wait_for(lambda: open_requests(client) == 2)
        aborted = http.post("/abort_requests", json={"request_ids": ["cmpl-7"]})
        chunks = events(answer.read().decode())
    assert (aborted.json(), chunks[0]["id"]) == ({"request_ids": ["cmpl-7"]}, "cmpl-7")
    ends = {each["index"]: each["finish_reason"] for chunk in chunks for each in chunk["choices"]}
    assert ends == {0: "abort", 1: "abort"}


def test_a_request_is_aborted_while_it_waits_for_an_encoder_to_read_its_file(strict):
    admin = {"authorization": "Bearer admin-secret"}

    def abort():
        answer = strict.http.post("/abort_requests?request_ids=early", headers=admin)
        return answer.json()["request_ids"]

    request = question(Image(picture(4711)), "What is it?")
    with strict.long_encode(), ThreadPoolExecutor() as pool:
        replies = pool.submit(list, strict.client.generate(request, request_id="early"))
        wait_for(abort)
        [reply] = replies.result(60)
    assert (reply.finish_reason, reply.token_ids) == ("abort", ())


def test_tokens_are_spelled_as_they_were_read(http, client):
    info = http.get("/tokenizer_info").json()
    text = f"Zażółć 猫{info['eos_token']}"
    tokens = http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
    assert http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": text}
    assert client.detokenize(tokens["tokens"]) == text
    described = client.tokenizer_info()
    assert info == described.special_tokens | {"chat_template": described.chat_template}
    assert "messages" in described.chat_template


def test_an_id_past_the_vocabulary_cannot_be_spelled(http, client):
    size = client.model_info().vocab_size
    assert f"not {size}" in refusal(http.post("/detokenize", json={"tokens": [0, size]}))
    with pytest.raises(InvalidRequestError, match="not -1"):
        client.detokenize([-1])


def test_log_probabilities_name_tokens_by_id_if_asked(http):
    options = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 3}
    body = {"prompt": [5, 6], "echo": True, "logprobs": 1, "ignore_eos": True, **options}
    [choice] = http.post(COMPLETIONS, json=body).json()["choices"]
    labels = [f"token_id:{token}" for token in (5, 6, *choice["token_ids"])]
    assert choice["logprobs"]["tokens"] == labels
    assert labels[-1] in choice["logprobs"]["top_logprobs"][-1]
    [choice] = http.post(CHAT, json=chat_body("Hi", logprobs=True, **options)).json()["choices"]
    labels = [f"token_id:{token}" for token in choice["token_ids"]]
    assert [token["token"] for token in choice["logprobs"]["content"]] == labels


def test_only_allowed_tokens_are_chosen_and_scores_stay_the_models_own(client):
    def answer(**options):
        sampling = Sampling(max_tokens=40, seed=1, temperature=5, logprobs=2, **options)
        return join_replies(client.generate(Request(prompt="Hi", sampling=sampling)))[0]

    allowed = (31, 32, client.model_info().vocab_size - 1)
    held, free = answer(allowed_token_ids=allowed, ignore_eos=True), answer()
    assert set(held.token_ids) == set(allowed) != set(free.token_ids)
    assert held.logprobs[0].top == free.logprobs[0].top
    with pytest.raises(InvalidRequestError, match="allowed_token_ids"):
        answer(allowed_token_ids=(-1,))


def test_allowed_tokens_narrow_a_constraint(http):
    letters = [http.post("/tokenize", json={"prompt": c}).json()["tokens"][-1] for c in "aq"]
    body = chat_body("Hi", max_tokens=8, guided_regex="[a-c]+", allowed_token_ids=letters)
    assert http.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == "a" * 8
    assert "forbid every token" in refusal(http.post(CHAT, json=body | {"guided_regex": "z"}))
