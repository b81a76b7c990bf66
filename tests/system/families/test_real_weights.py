"""Published models through `splitserve serve`, and a long clip's cost in memory."""

import json
import re
import urllib.request
from base64 import b64encode
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import skimage.data
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitserve import Client, Image, Message, Request, Sampling, Video, join_replies
from tests.support.clips import looped, video_file
from tests.support.families import seeded_checkpoint
from tests.support.family_engines import request_of
from tests.support.media_cases import REAL_VIDEO_CASE, REAL_VIDEO_MODEL, in_full, recorded
from tests.support.pictures import saved
from tests.support.servers import serve, splitserve

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

CAT = PIL.Image.fromarray(skimage.data.chelsea())


def ask(client, *parts, **fields):
    sampling = Sampling(temperature=0, max_tokens=40)
    request = Request(messages=(Message("user", parts),), sampling=sampling, **fields)
    [reply] = join_replies(client.generate(request))
    print(reply.text)
    return reply.text.lower()


def test_smolvlm2_describes_a_video_over_grpc_http_and_the_command_line(tmp_path):
    video = video_file([CAT.crop((4 * x, 0, 4 * x + 400, 300)) for x in range(10)], fps=5)
    (tmp_path / "cat.mp4").write_bytes(video)
    question = "Describe this video."
    url = f"data:video/mp4;base64,{b64encode(video).decode()}"
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 40}

    with serve(REAL_VIDEO_MODEL) as server, Client(server.grpc_address) as client:
        text = ask(client, Video(video), question)
        assert "cat" in text
        post = urllib.request.Request(
            f"{server.http_url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post) as response:
            assert json.load(response)["choices"][0]["message"]["content"].lower() == text
        flags = "--server", server.grpc_address, "--temperature=0", "--max-tokens=40"
        assert "cat" in splitserve("ask", question, tmp_path / "cat.mp4", *flags).stdout.lower()
        [reply] = join_replies(client.generate(request_of(REAL_VIDEO_CASE, max_tokens=1)))

    expected = in_full(recorded("real", "video")["text"])
    tokenizer = AutoTokenizer.from_pretrained(REAL_VIDEO_MODEL)
    assert list(reply.prompt_token_ids) == tokenizer(expected).input_ids


def test_smolvlm_500m_describes_a_picture():
    with (
        serve("HuggingFaceTB/SmolVLM-500M-Instruct") as server,
        Client(server.grpc_address) as client,
    ):
        assert "cat" in ask(client, Image(saved(CAT), "low"), "Describe this picture.")


def test_smollm2_answers_a_question_with_no_encoder_or_region():
    with (
        serve("HuggingFaceTB/SmolLM2-135M-Instruct") as server,
        Client(server.grpc_address) as client,
    ):
        assert "paris" in ask(client, "What is the capital of France?")
        status = client.status()
    assert (status.encoders, status.region.total) == ((), 0)


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_granite_has_the_ids_and_log_probabilities_of_transformers(name):
    question, count = "Explain, in 3 steps, why the sky is blue.", 24
    sampling = Sampling(temperature=0, max_tokens=count, logprobs=5)
    request = Request(
        messages=(Message("user", (question,)),), sampling=sampling, return_token_ids=True
    )
    with (
        serve(name, "--dtype=float32", "--max-model-len=512") as server,
        Client(server.grpc_address) as client,
    ):
        [reply] = join_replies(client.generate(request))

    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    assert list(reply.prompt_token_ids) == prompt.input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
    logits = model(torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])).logits
    theirs = logits[0, -count:].log_softmax(-1)
    assert list(reply.token_ids) == theirs.argmax(-1).tolist()
    error = max(
        abs(entry.logprob - row[entry.token_id].item())
        for row, chosen in zip(theirs, reply.logprobs, strict=True)
        for entry in chosen.top
    )
    print(f"{reply.text!r}: largest error {error:.1e}")
    assert error <= 2e-3


def test_ten_minutes_of_1080p_take_little_more_memory_than_one():
    """On the small model, whose weights hide nothing. A key frame comes every two seconds.

    The bit rate is about the highest at which ten minutes fit the default --max-request-size.
    """
    scene = np.asarray(CAT.resize((1920 + 2 * 48, 1080)))
    pan = [PIL.Image.fromarray(scene[:, 2 * x : 2 * x + 1920]) for x in range(48)]
    stretch = video_file(pan, fps=24, g="48", maxrate="3700k", bufsize="1M")
    peaks = []
    with serve(seeded_checkpoint("smolvlm")) as server, Client(server.grpc_address) as client:
        [encoder] = client.status().encoders
        for minutes in (1, 10):
            video = looped(stretch, 30 * minutes)
            ask(client, Video(video), "What is this?", mm_processor_kwargs={"num_frames": 64})
            status = Path(f"/proc/{encoder.pid}/status").read_text()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
            print(f"{minutes} minutes, {len(video) >> 20} MiB: peak {peaks[-1] >> 10} MiB")
    assert len(video) >> 20 > 200
    assert peaks[1] <= 1.5 * peaks[0]
