import json
import re
import shutil
import subprocess

import openai
import pytest

from tests.support.calls import CHAT, COMPLETIONS, chat_body, events, refusal, user
from tests.support.pictures import picture

# The SDK deprecates its method for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def model(sdk):
    return sdk.models.list().data[0].id


def test_a_stream_adds_up_to_the_whole_answer_and_ends_with_usage(sdk, model):
    options = {"model": model, "messages": [user(picture(1), "What?")], "n": 3, "seed": 7}
    options |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = {"ignore_eos": True}
    whole = sdk.chat.completions.create(**options)
    *chunks, last = sdk.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )

    type(whole).model_validate(whole.to_dict())
    type(last).model_validate(chunks[0].to_dict())
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [t for piece in pieces for t in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 36
    assert last.usage.total_tokens == whole.usage.prompt_tokens + 36


def test_the_reported_seed_repeats_an_answer(sdk, model):
    options = {"model": model, "messages": [user("Go on.")], "max_tokens": 16}
    options["extra_body"] = {"ignore_eos": True}
    [first] = sdk.chat.completions.create(**options).choices
    assert sdk.chat.completions.create(**options, seed=first.seed).choices == [first]
    [other] = sdk.chat.completions.create(**options, seed=first.seed + 1).choices
    assert other.message != first.message


def test_completions_take_strings_ids_and_lists_of_them(sdk, model, http):
    texts = ["The house is", "One, two,"]
    ids = [http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in texts]

    def complete(prompt):
        answer = sdk.completions.create(model=model, prompt=prompt, max_tokens=6, n=2, seed=1)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices]

    alone = complete(texts[0]) + complete(ids[1])
    assert complete(texts) == complete(ids) == alone
    assert len(set(alone)) == 4


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_it_was_scored_when_generated(http, max_tokens):
    body = {"temperature": 0, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    made = http.post(COMPLETIONS, json={**body, "prompt": "The cat", "max_tokens": 5}).json()
    [made] = made["choices"]
    ids = made["prompt_token_ids"] + made["token_ids"]

    body |= {"prompt": [ids], "echo": True, "max_tokens": max_tokens}
    answer = http.post(COMPLETIONS, json=body).json()

    [echoed] = answer["choices"]
    scores = echoed["logprobs"]["token_logprobs"]
    assert echoed["text"].startswith("The cat")
    assert len(scores) == len(ids) + max_tokens
    assert scores[0] is None
    assert scores[len(ids) - 5 : len(ids)] == made["logprobs"]["token_logprobs"]
    assert answer["usage"]["completion_tokens"] == max_tokens


def test_without_max_tokens_an_answer_may_fill_the_context(sdk, model):
    context = sdk.models.retrieve(model).max_model_len
    answer = sdk.completions.create(
        model=model, prompt=[5] * (context - 20), extra_body={"ignore_eos": True}
    )
    assert answer.usage.completion_tokens == 20
    assert answer.choices[0].finish_reason == "length"


def test_a_stop_string_ends_the_answer_and_is_reported(http):
    body = chat_body("Say it.", guided_choice=["one two three"], max_tokens=30, stop="two")
    [choice] = http.post(CHAT, json=body).json()["choices"]
    assert choice["message"]["content"] == "one "
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "two")


def test_the_sdk_parses_an_answer_that_follows_a_schema(sdk, model):
    class Verdict(openai.BaseModel):
        answer: bool

    answer = sdk.chat.completions.parse(
        model=model, messages=[user("Well?")], response_format=Verdict, seed=1, max_tokens=200
    )
    assert isinstance(answer.choices[0].message.parsed.answer, bool)


def test_a_regex_constrains_the_answer(http):
    body = chat_body("Number?", structured_outputs={"regex": r"[0-9]{3}-[a-f]{2}"}, max_tokens=20)
    [choice] = http.post(CHAT, json=body).json()["choices"]
    assert re.fullmatch(r"[0-9]{3}-[a-f]{2}", choice["message"]["content"])


def test_a_corrupt_picture_in_a_stream_is_a_400_with_its_position(sdk, model):
    messages = [user(picture(1), "and", picture(2)[:-2000])]
    with pytest.raises(openai.BadRequestError, match="item 2") as caught:
        sdk.chat.completions.create(model=model, messages=messages, stream=True)
    assert caught.value.request_id == caught.value.body["request_id"]


def test_any_served_name_or_none_is_accepted_and_others_get_the_list(strict):
    listed = strict.http.get("/v1/models").json()["data"]
    assert [entry["id"] for entry in listed] == ["first", "org/second"]
    assert strict.http.get("/v1/models/org/second").json() == listed[1]
    for name in ("first", "org/second", None):
        assert strict.http.post(CHAT, json=chat_body("Hi", model=name)).json()["model"] == "first"
    message = refusal(strict.http.post(CHAT, json=chat_body("Hi", model="gpt")), 404)
    assert "first" in message and "org/second" in message


def test_tools_are_refused_unless_the_server_ignores_them(http, strict):
    body = chat_body("Hi", tools=[{"type": "function", "function": {"name": "now"}}])
    assert "--ignore-tools" in refusal(http.post(CHAT, json=body))
    assert strict.http.post(CHAT, json=body).status_code == 200


def test_tokenize_counts_what_a_chat_uses(http):
    messages = [user(picture(1), "What?")]
    counted = http.post("/tokenize", json={"messages": messages}).json()
    answer = http.post(CHAT, json=chat_body(messages=messages, return_token_ids=True)).json()
    assert counted["tokens"] == answer["prompt_token_ids"]
    assert counted["count"] == answer["usage"]["prompt_tokens"] > 80


def test_a_stream_has_no_raw_character_that_clients_split_lines_at(http):
    text = "a\u2028b\x85c"
    body = chat_body("Hi", guided_choice=[text], max_tokens=20, stream=True)
    stream = http.post(CHAT, json=body).text
    assert stream.splitlines() == stream.split("\n")[:-1]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events(stream)) == text


def test_a_request_id_is_taken_or_made_and_reaches_reply_error_and_log(http, server):
    answer = http.post(CHAT, json=chat_body("Hi"), headers={"x-request-id": "mine-1"})
    assert (answer.headers["x-request-id"], answer.json()["id"]) == ("mine-1", "chatcmpl-mine-1")
    failed = http.post(CHAT, content=b"{", headers={"x-request-id": "no spaces allowed"})
    made = failed.headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", made)
    assert failed.json()["error"]["request_id"] == made
    server.wait_until(lambda: "mine-1" in server.log() and made in server.log())


JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Ask {
    public static void main(String[] args) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString(args[1]);
        var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
        var answer = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(answer.body());
    }
}
"""


@pytest.mark.parametrize("program", ["curl", pytest.param("java", marks=pytest.mark.ci)])
def test_clients_that_offer_http2_get_the_same_answer(program, server, http, tmp_path):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    (tmp_path / "Ask.java").write_text(JAVA_CLIENT)
    url, body = server.http_url + CHAT, json.dumps(chat_body("Hi", return_token_ids=True))
    arguments = {"curl": ["--http2", "--noproxy", "*", url, "-d"], "java": ["Ask.java", url]}
    printed = subprocess.check_output([program, *arguments[program], body], cwd=tmp_path)
    [theirs], [ours] = (
        json.loads(printed)["choices"],
        http.post(CHAT, content=body).json()["choices"],
    )
    assert theirs["token_ids"] == ours["token_ids"]


def test_a_wrong_path_or_method_gets_an_error_in_the_same_shape(http):
    assert CHAT in refusal(http.post("/chat/completions", json={}), 404)
    assert "POST" in refusal(http.get(CHAT), 405)
    assert "temperature" in refusal(http.post(CHAT, content=json.dumps({"temperature": 1e999})))
