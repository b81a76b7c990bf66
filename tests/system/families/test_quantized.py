"""Checkpoints that each format's own library made, through both services."""

import asyncio

import pytest
import torch
import transformers

from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import InvalidRequestError
from tests.support.encoders import asynchronous
from tests.support.engines import REAL_MODEL, answer, bits, chat, running_engine
from tests.support.families import FAMILIES
from tests.support.family_engines import VOCABULARY, both_services, logprobs_of, request_of
from tests.support.matrix import ALONE, INPROC
from tests.support.media_cases import Case, File
from tests.support.quantized import FORMATS, LAYERS, layer_bytes, quantize, quantized_checkpoint
from tests.support.quantizers import CompressedTensors
from tests.support.recipes import RECIPES
from tests.system.families.test_exactness import (
    DIVIDED,
    LONG,
    PREAMBLE,
    WORDS,
    assert_exact_in_a_crowd,
)

ci, long = pytest.mark.ci, pytest.mark.long
IN_CI = "fp8 blocks, stacked experts", "compressed int4, experts"
OTHER_CACHES = "fp8 blocks, recurrent layers", "compressed int4, stacked experts"
SPREAD = {"executor": "process", "pp": 2, "tp": 2}
TEXT = Case(("The small cat sits on the table. " * 8,))
PICTURE = Case((File("image", 1, ((200, 90),)), "What is it?"))


def replies(family, folder):
    async def ask():
        async with both_services(family, folder=folder, max_logprobs=VOCABULARY) as engine:
            cases = [TEXT, PICTURE] if FAMILIES[family] else [TEXT]
            requests = (request_of(case, max_tokens=4, logprobs=VOCABULARY) for case in cases)
            return [await answer(engine, request) for request in requests], engine.model_info()

    return asyncio.run(ask())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=ci if name in IN_CI else long) for name in FORMATS]
)
def test_it_answers_as_the_weights_that_its_library_dequantises(name):
    family, quantizer = FORMATS[name].family, FORMATS[name].quantizer
    quantized, dequantized = quantized_checkpoint(name)
    (ours, info), (floats, plain) = replies(family, quantized), replies(family, dequantized)
    assert (info.quantization, plain.quantization) == (quantizer.config["quant_method"], "")
    if not quantizer.config.get("desc_act"):  # which sums the same terms in another order
        assert list(map(bits, ours)) == list(map(bits, floats))

    def error(folder):
        model = getattr(transformers, RECIPES[family].model_class).from_pretrained(folder)
        ids = torch.tensor([ours[0].prompt_token_ids + ours[0].token_ids[:-1]])
        logits = model.requires_grad_(False)(ids).logits[0, -len(ours[0].token_ids) :]
        return (logprobs_of(ours[0]) - logits.log_softmax(-1)).abs().max()

    print(f"largest error {(found := error(dequantized)):.1e}")
    assert found < 1e-4 and error(quantized.with_name("published")) > 1e-2  # as before quantising


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        pytest.param(IN_CI[1], INPROC, marks=ci),
        *(pytest.param(name, DIVIDED, marks=long) for name in IN_CI),
        *(pytest.param(name, SPREAD, marks=long) for name in FORMATS if name not in OTHER_CACHES),
    ],
)
def test_chunks_preemption_and_prefix_hits_change_no_bit(name, placement):
    """Both prompts cross a split of attention. The cache holds them, and not both answers."""
    family, (folder, _) = FORMATS[name].family, quantized_checkpoint(name)
    sampling = {"max_tokens": 40, "temperature": 1.0, "seed": 1, "logprobs": 1}
    texts = (word + PREAMBLE + 2 * WORDS for word in ("A ", "B "))
    requests = [request_of(Case((text,)), **sampling) for text in texts]

    async def alone():
        async with both_services(family, folder=folder, **ALONE) as engine:
            return [await answer(engine, request) for request in requests]

    async def together(tokens):
        small = {"kv_cache_tokens": tokens, "max_model_len": tokens, "max_num_batched_tokens": 29}
        async with both_services(family, folder=folder, **small | placement) as engine:
            crowd = await asyncio.gather(*(answer(engine, request) for request in requests))
            return crowd, await answer(engine, requests[1]), engine.status()

    expected = asyncio.run(alone())
    lengths = [len(reply.prompt_token_ids) for reply in expected]
    crowd, again, status = asyncio.run(together(16 * sum(n // 16 + 2 for n in lengths)))
    assert list(map(bits, (*crowd, again))) == list(map(bits, (*expected, expected[1])))
    assert min(lengths) > 256 and status.preemptions > 0 and again.usage.cached_tokens > 0
    assert expected[0].logprobs != expected[1].logprobs


@long
@pytest.mark.parametrize("name", OTHER_CACHES)
def test_nor_do_they_with_windows_or_recurrent_states(name):
    assert_exact_in_a_crowd(FORMATS[name].family, SPREAD, LONG, quantized_checkpoint(name)[0])


@ci
@asynchronous
async def test_weights_are_not_updated_to_or_from_quantised_ones():
    folders = quantized_checkpoint(IN_CI[1])
    for served, new in folders, folders[::-1]:
        async with running_engine(served, **INPROC, kv_cache_tokens=4096) as engine:
            before = await answer(engine, chat("Hello", max_tokens=3))
            with pytest.raises(InvalidRequestError, match="quantised with compressed-tensors"):
                await engine.update_weights(str(new))
            assert bits(await answer(engine, chat("Hello", max_tokens=3))) == bits(before)


@long
def test_real_weights_in_four_bits_take_a_third_of_the_memory_and_still_answer(tmp_path):
    """In small groups with zero points, which is the largest of the 4-bit forms."""
    source = Checkpoint.resolve(REAL_MODEL).folder
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    quantizer = CompressedTensors("pack-quantized", **weights, symmetric=False)
    quantize(source, quantizer, LAYERS, tmp_path)
    share = layer_bytes(tmp_path / "quantized") / layer_bytes(source)

    async def ask():
        async with both_services(
            "smolvlm", folder=tmp_path / "quantized", dtype="bfloat16"
        ) as engine:
            return await answer(engine, chat("What is the capital of France?", max_tokens=30))

    reply = asyncio.run(ask())
    print(f"{share:.3f} of the memory: {reply.text}")
    assert share < 1 / 3 and "Paris" in reply.text
