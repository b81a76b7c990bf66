"""The real weights, through both services, against transformers."""

import functools
import io

import PIL.Image
import pytest
import skimage.data
import torch
from msgspec.structs import replace
from transformers import AutoModelForImageTextToText, AutoProcessor

from splitserve import Client, Message, Sampling, join_replies
from tests.support.engines import REAL_MODEL, chat
from tests.support.servers import serve

pytestmark = [pytest.mark.ci, pytest.mark.timeout(1800)]

TOKENS = 32


def png(pixels):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


CAT = png(skimage.data.chelsea()[40:260])  # 2 by 4 tiles
ROCKET = png(skimage.data.rocket()[:, 270:370])  # 4 by 1
ONE = (CAT, "Describe this picture in detail.")
TWO = ("Here is one:", CAT, "and another:", ROCKET, "How do they differ?")
CASES = {
    "text": chat("Explain, in 3 steps, why the sky is blue."),
    "one picture": chat(*ONE),
    "one picture, low": chat(*ONE, detail="low"),
    "two pictures": chat(*TWO),
    "two pictures, low": chat(*TWO, detail="low"),
}


@functools.cache
def model(dtype):
    return AutoModelForImageTextToText.from_pretrained(REAL_MODEL, dtype=dtype)


@functools.cache
def processor():
    return AutoProcessor.from_pretrained(REAL_MODEL)


def inputs(case):
    [message] = CASES[case].messages
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    text = processor().apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [PIL.Image.open(io.BytesIO(p.data)) for p in message.parts if not isinstance(p, str)]
    options = {"images": [images], "do_image_splitting": "low" not in case} if images else {}
    return processor()(text=text, return_tensors="pt", **options)


@functools.cache
def reference(case):
    """transformers' prompt ids, greedy tokens and log-probabilities [TOKENS, vocabulary]."""
    given = inputs(case)
    output = model(torch.float32).generate(
        **given,
        do_sample=False,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(output.logits).log_softmax(-1)
    return given["input_ids"][0].tolist(), output.sequences[0, -TOKENS:].tolist(), logprobs


@pytest.fixture(scope="module", autouse=True)
def all_cores():
    """An engine that ran in this process has left torch on one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(torch.multiprocessing.cpu_count())
    yield
    torch.set_num_threads(before)
    model.cache_clear()


def serving(dtype):
    with serve(REAL_MODEL, "--dtype", dtype) as server, Client(server.grpc_address) as client:
        yield lambda request: join_replies(list(client.generate(request)))[0]


class TestFloat32:
    @pytest.fixture(scope="class")
    @classmethod
    def ask(cls):
        yield from serving("float32")

    @pytest.mark.parametrize(
        "case",
        [pytest.param(it, marks=pytest.mark.long if it == "two pictures" else ()) for it in CASES],
    )
    def test_ids_and_greedy_tokens_equal_those_of_transformers(self, ask, case):
        prompt, tokens, logprobs = reference(case)
        sampling = Sampling(temperature=0, min_tokens=TOKENS, max_tokens=TOKENS, logprobs=5)
        reply = ask(replace(CASES[case], sampling=sampling))
        assert list(reply.prompt_token_ids) == prompt
        assert list(reply.token_ids) == tokens
        error = max(
            abs(entry.logprob - logprobs[step, entry.token_id].item())
            for step, chosen in enumerate(reply.logprobs)
            for entry in (chosen, *chosen.top)
        )
        print(f"{case}: largest error {error:.1e}")
        assert error <= 2e-3

    def test_the_tolerance_tells_low_detail_from_default(self):
        default, low = (reference(case)[2][0] for case in ("one picture", "one picture, low"))
        assert (default - low)[default.topk(5).indices].abs().max() > 10 * 2e-3


class TestBfloat16:
    @pytest.fixture(scope="class")
    @classmethod
    def ask(cls):
        yield from serving("bfloat16")

    # Without bfloat16 instructions, transformers takes about 10 seconds a tile.
    @pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                case, marks=() if case in ("text", "one picture, low") else pytest.mark.long
            )
            for case in CASES
        ],
    )
    def test_the_error_is_within_one_and_a_half_times_that_of_transformers(self, ask, case):
        """Both score the float32 reference's answer."""
        prompt, tokens, logprobs = reference(case)
        exact = logprobs[range(TOKENS), tokens]

        given = inputs(case)
        given["input_ids"] = torch.tensor([prompt + tokens])
        given["attention_mask"] = torch.ones_like(given["input_ids"])
        with torch.no_grad():
            logits = model(torch.bfloat16)(**given.to(torch.bfloat16)).logits[0, -TOKENS - 1 : -1]
        theirs = logits.float().log_softmax(-1)[range(TOKENS), tokens]

        said = Message("assistant", (processor().decode(tokens).removeprefix(" "),))
        request = replace(
            CASES[case],
            messages=(*CASES[case].messages, said),
            continue_final_message=True,
            sampling=Sampling(max_tokens=1, prompt_logprobs=0),
        )
        reply = ask(request)
        assert list(reply.prompt_token_ids) == prompt + tokens
        ours = torch.tensor([entry.logprob for entry in reply.prompt_logprobs[-TOKENS:]])

        our_error, their_error = ((scores - exact).abs().mean() for scores in (ours, theirs))
        print(f"{case}: mean error {our_error:.1e}, transformers' {their_error:.1e}")
        assert 0 < our_error <= 1.5 * their_error
