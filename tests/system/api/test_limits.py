import gzip
import json
from contextlib import ExitStack

import grpc
import PIL.Image
import pytest

from splitserve import (
    ContextLengthError,
    DeadlineExceededError,
    Image,
    InvalidRequestError,
    OverloadedError,
    Request,
)
from splitserve.protocol import wire
from splitserve.v1.inference_pb2_grpc import InferenceStub
from tests.support.calls import (
    CHAT,
    COMPLETIONS,
    bits,
    chat_body,
    image_part,
    open_requests,
    post_unread,
    question,
    refusal,
    wait_until_nothing_is_held,
)
from tests.support.pictures import drawing, picture, saved
from tests.support.servers import wait_for

MIB = 2**20


def unread(strict, body, **headers):
    url = strict.decoder.http_url
    return post_unread(url, body, key=strict.key, ca_file=strict.ca_file, headers=headers)


def described(strict, seed):
    """A new picture whose layout is known, so that a request for it waits in the scheduler."""
    strict.client.count_tokens(question(Image(picture(seed))))
    return picture(seed)


@pytest.mark.parametrize(
    ("flag", "body"),
    [
        ("--max-media-items", lambda past: chat_body(*[picture(1)] * (3 + past))),
        ("--max-stop-strings", lambda past: chat_body("Hi", stop=["a", "b", "c"][: 2 + past])),
        ("--max-schema-size", lambda past: chat_body("Hi", guided_regex="a" * (1024 + past))),
        ("--max-logprobs", lambda past: chat_body("Hi", logprobs=True, top_logprobs=100 + past)),
        ("--max-queued-requests", lambda past: chat_body("Hi", n=8 + past)),
        (
            "--max-image-pixels",
            lambda past: chat_body(saved(PIL.Image.new("1", (1000, 1000 + past)))),
        ),
    ],
)
def test_a_request_at_a_limit_is_answered_and_one_past_it_is_told_the_flag(strict, flag, body):
    assert strict.http.post(CHAT, json=body(0)).status_code == 200
    assert flag in refusal(strict.http.post(CHAT, json=body(1)))


def test_the_default_limits_admit_64_pictures_and_1024_answers(http):
    low = image_part(picture(1), detail="low")
    assert http.post(CHAT, json=chat_body(*[low] * 64)).json()["usage"]["prompt_tokens"] > 1024
    answer = http.post(COMPLETIONS, json={"prompt": [[5]] * 1024, "max_tokens": 1})
    assert len(answer.json()["choices"]) == 1024


@pytest.mark.ci
def test_the_default_limits_admit_a_photo_of_100_megapixels(http):
    small = drawing(1, (120, 90))
    photo = saved(small.resize((12_000, 9_000), PIL.Image.Resampling.NEAREST), "JPEG")
    assert bits(http, chat_body(photo)) != bits(http, chat_body(picture(2, small.size)))


def test_ten_gigapixels_in_a_small_file_are_told_the_flag(http):
    data = bytearray(picture(1, format="BMP")[:200])
    data[18:26] = (100_000).to_bytes(4, "little") * 2  # the header's width and height
    assert "--max-image-pixels" in refusal(http.post(CHAT, json=chat_body(bytes(data))))


def test_a_list_of_prompts_that_could_never_fit_the_queue_is_not_told_to_retry(strict):
    body = {"prompt": ["a"] * 4, "n": 2, "max_tokens": 1}
    assert len(strict.http.post(COMPLETIONS, json=body).json()["choices"]) == 8
    assert "--max-queued-requests" in refusal(strict.http.post(COMPLETIONS, json=body | {"n": 3}))


@pytest.mark.parametrize("body", [{"prompt": [5] * 5000}, {"prompt": "Hi", "max_tokens": 5000}])
def test_a_request_past_the_context_is_told_the_flag_and_openais_code(http, body):
    answer = http.post(COMPLETIONS, json=body)
    assert "--max-model-len" in refusal(answer)
    assert answer.json()["error"]["code"] == "context_length_exceeded"


def test_the_code_crosses_grpc(client):
    with pytest.raises(ContextLengthError):
        list(client.generate(Request(prompt_token_ids=(5,) * 5000)))


def test_pixels_are_counted_before_decoding(strict):
    header_only = saved(PIL.Image.new("1", (2000, 2000)))[:60]
    assert "--max-image-pixels" in refusal(strict.http.post(CHAT, json=chat_body(header_only)))


def test_a_body_is_bounded_whether_or_not_it_declares_its_size(strict):
    fits = json.dumps(chat_body("Hi")).encode().ljust(MIB)
    assert strict.http.post(CHAT, content=fits).status_code == 200
    for content in (fits + b" ", iter([fits, b" "])):
        assert "--max-request-size" in refusal(strict.http.post(CHAT, content=content), 413)
    with unread(strict, {}, **{"content-length": 2**40}) as connection:
        assert b" 413 " in connection.recv(100)


def test_a_compressed_body_is_bounded_both_as_sent_and_once_inflated(strict):
    def post(content):
        return strict.http.post(CHAT, content=content, headers={"content-encoding": "GZIP"})

    fits = json.dumps(chat_body("Hi")).encode().ljust(MIB)
    assert post(gzip.compress(fits)).status_code == 200
    for content in (gzip.compress(fits + b" "), iter([gzip.compress(fits, compresslevel=0)])):
        assert "--max-request-size" in refusal(post(content), 413)
    assert "values" in refusal(post(gzip.compress(b"[" + b"[]," * 100_000)), 413)


def test_a_small_body_of_very_many_values_is_refused_before_it_is_parsed(strict):
    assert "values" in refusal(strict.http.post(CHAT, content=b"[" + b"[]," * 100_000), 413)
    with pytest.raises(InvalidRequestError, match="values"):
        strict.client.ask("Hi", stop_token_ids=[1] * 100_000)


@pytest.mark.parametrize("size", [MIB, 4 * MIB])
def test_a_large_grpc_message_is_told_the_flag(strict, size):
    with pytest.raises(InvalidRequestError, match="--max-request-size"):
        strict.client.ask("Hi", bytes(size))


def test_unfinished_uploads_share_one_bound(strict):
    body = chat_body("Hi", user="x" * 600_000)
    with unread(strict, body, **{"content-length": MIB}):
        # If the other upload is the one to be refused, it is because this one came in between.
        assert wait_for(
            lambda: (
                "Too many bytes" in strict.http.post(CHAT, json=body).text + strict.decoder.log()
            )
        )
    wait_for(lambda: strict.http.post(CHAT, json=body).status_code == 200)


def test_a_full_queue_refuses_in_both_protocols_until_there_is_room(strict):
    body = chat_body(described(strict, 101), n=8)
    with strict.long_encode(), unread(strict, body):
        wait_for(lambda: open_requests(strict.client))
        answer = strict.http.post(CHAT, json=chat_body("Hi"))
        assert "--max-queued-requests" in refusal(answer, 429)
        assert int(answer.headers["retry-after"]) > 0
        with pytest.raises(OverloadedError, match="--max-queued-requests"):
            strict.client.ask("Hi")
    wait_until_nothing_is_held(strict.client)
    assert strict.http.post(CHAT, json=chat_body("Hi")).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_before_the_first_token_frees_its_request(strict, stream):
    body = chat_body(described(strict, 102 + stream), stream=stream)
    with strict.long_encode():
        with unread(strict, body) as connection:
            wait_for(lambda: strict.client.status().region.held)
            connection.settimeout(0.1)
            with pytest.raises(TimeoutError):
                connection.recv(1)  # not even the status comes before the first token
        wait_until_nothing_is_held(strict.client)


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_in_mid_answer_cancels_it(server, client, stream):
    body = chat_body("Hi", max_tokens=4000, n=8, ignore_eos=True, stream=stream)
    name = f"leaver-{stream}"
    with post_unread(server.http_url, body, headers={"x-request-id": name}):
        wait_for(lambda: client.status().running)
    wait_until_nothing_is_held(client)
    lines = wait_for(lambda: [line for line in server.log().splitlines() if name in line])
    assert all("cancelled" in line for line in lines)


def test_a_deadline_ends_the_call_and_frees_the_request(strict):
    data = described(strict, 104)
    with strict.long_encode():
        with pytest.raises(DeadlineExceededError):
            strict.client.ask("What?", data, timeout=0.3)
        wait_until_nothing_is_held(strict.client)


def test_a_reader_that_falls_behind_is_cut_off_and_others_go_on(strict):
    body = chat_body("Hi", max_tokens=4000, n=6, ignore_eos=True, stream=True)
    with unread(strict, body | {"logprobs": True, "top_logprobs": 100}) as connection:
        wait_for(lambda: strict.client.status().running)
        assert strict.http.post(CHAT, json=chat_body("Hi")).status_code == 200
        wait_until_nothing_is_held(strict.client)
        with connection.makefile("rb") as stream:
            received = stream.read()
    assert b"--max-unread-tokens" in received[-1000:]
    assert received.count(b"data: ") < 6 * 4000 / 4


@pytest.mark.ci
def test_so_is_one_over_grpc(strict):
    request = question("Hi", max_tokens=4000, n=6, ignore_eos=True, logprobs=100)
    replies = strict.client.generate(request)
    next(replies)
    assert strict.http.post(CHAT, json=chat_body("Hi")).status_code == 200
    wait_until_nothing_is_held(strict.client)
    with pytest.raises(OverloadedError, match="--max-unread-tokens"):
        list(replies)


def test_keepalive_pings_survive_a_long_encode(strict):
    request = wire.request_to_proto(question(Image(described(strict, 105))))
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    trust = grpc.ssl_channel_credentials(strict.ca_file.read_bytes())
    with ExitStack() as stack:
        channel = stack.enter_context(
            grpc.secure_channel(strict.decoder.grpc_address, trust, pings)
        )
        with strict.long_encode():
            metadata = [("authorization", f"Bearer {strict.key}")]
            stream = InferenceStub(channel).Generate(request, metadata=metadata)
            with pytest.raises(grpc.FutureTimeoutError):
                stream.exception(timeout=4)  # a default server hangs up after 3 s of these
        assert list(stream)[-1].finish_reason
