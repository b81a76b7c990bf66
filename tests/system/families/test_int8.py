"""`--quantization int8` through both services."""

import asyncio
import re
import shutil

import pytest
import torch
from transformers import AutoConfig

from shared.model.quantization.matrix import W8A8
from shared.ops import Ops
from splitserve import LLM
from splitserve.protocol.errors import InvalidRequestError, StartupError
from tests.support.adapters import load_encoder
from tests.support.encoders import asynchronous
from tests.support.engines import REAL_MODEL, answer, chat, running_engine
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.family_engines import VOCABULARY, both_services, logprobs_of, request_of
from tests.support.faults import uncached
from tests.support.media_cases import Case, File
from tests.support.pictures import receipt
from tests.support.servers import splitserve
from tests.support.updates import (
    QUESTIONS,
    edit_json,
    fresh,
    rewrite,
    served_by,
    trained,
    whole_server,
)
from tests.system.families.test_exactness import LONG, SHAPES, assert_exact_in_a_crowd

ci, long = pytest.mark.ci, pytest.mark.long
INT8 = {"quantization": "int8"}
IN_CI = ("qwen3_5_moe",)  # with a tower, experts and recurrent layers
STEP_ERROR = 0.0054  # of 32 normal numbers in int8, as a share of their size


def logprobs(family, **settings):
    """[a text and each kind of media; 12 positions of one fixed answer, the vocabulary]."""
    subjects = "The house is red. " * 6, *(File(kind, 1, SHAPES[kind]) for kind in FAMILIES[family])
    sampling = {"max_tokens": 12, "allowed_token_ids": (300,), "logprobs": VOCABULARY}
    requests = [request_of(Case((subject, "Why?")), **sampling) for subject in subjects]

    async def ask():
        async with both_services(family, max_logprobs=VOCABULARY, **settings) as engine:
            return torch.stack([logprobs_of(await answer(engine, each)) for each in requests])

    return asyncio.run(ask())


def disturb(weights):
    """By as much as rounding both a matrix and its inputs does."""
    random = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if weight.ndim > 1:
            noise = torch.randn(weight.shape, generator=random)
            weights[name] = weight + 2**0.5 * STEP_ERROR * weight.std() * noise


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=ci if f in IN_CI else long) for f in FAMILIES]
)
def test_each_family_errs_as_its_floats_do_under_noise_of_the_same_size(family, tmp_path):
    """Seeded models differ tenfold in how they amplify an error, so each is its own yardstick."""
    noisy = shutil.copytree(seeded_checkpoint(family), tmp_path / "noisy")
    for shard in noisy.glob("*.safetensors"):
        rewrite(shard, disturb)
    floats = logprobs(family)
    ours, yardstick = (
        (other - floats).square().mean((1, 2)).sqrt() / floats.std((1, 2))
        for other in (logprobs(family, **INT8), logprobs(family, folder=noisy))
    )
    print(f"int8: {ours}, noise: {yardstick}")
    assert (ours > yardstick / 10).all() and (ours < 2 * yardstick).all()
    assert yardstick.max() < 0.5  # or unrelated answers, at 1.4, would come close to passing


@ci
def test_only_routers_gates_and_convolutions_stay_floats(monkeypatch):
    floats, pack = set(), Ops._pack

    def watched(ops, experts):
        weight = pack(ops, experts)
        if weight.scaling is None or weight.scaling.encoding != W8A8:
            floats.add((weight.out_features, weight.in_features))
        return weight

    monkeypatch.setattr(Ops, "_pack", watched)
    logprobs("qwen3_5_moe", **INT8)
    config = AutoConfig.from_pretrained(seeded_checkpoint("qwen3_5_moe"))
    text, tower = config.text_config, config.vision_config
    small = text.num_experts, 1, 2 * text.linear_num_value_heads
    patches = tower.hidden_size, 3 * tower.temporal_patch_size * tower.patch_size**2
    assert floats == {patches, *((outputs, text.hidden_size) for outputs in small)}


@long
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe", "gemma4", "gemma4-small"])
def test_experts_states_and_windows_have_the_same_bits_in_a_crowd_on_four_ranks(family):
    assert_exact_in_a_crowd(family, {"executor": "process", "pp": 2, "tp": 2}, LONG, **INT8)


@asynchronous
async def test_it_has_its_own_bits_and_fingerprints_and_smaller_weights(tiny):
    async def facts(**flags):
        async with whole_server(tiny, **flags) as engine:
            memory = engine.status().workers[0].memory
            return await served_by(engine), engine.model_info(), memory.weights_bytes

    (floats, _, float_bytes), (ours, info, our_bytes) = await facts(), await facts(**INT8)
    assert (info.quantization, info.dtype) == ("int8", "float32")
    assert ours.checkpoint_digest == floats.checkpoint_digest
    assert ours.fingerprint != floats.fingerprint
    assert all(map(list.__ne__, ours.answers, floats.answers))
    assert our_bytes < float_bytes / 2

    plain, quantized = load_encoder(tiny), load_encoder(tiny, **INT8)
    assert plain.fingerprint != quantized.fingerprint
    sizes = [sum(each.nbytes for each in model.adapter.weights()) for model in (plain, quantized)]
    assert sizes[1] < 0.75 * sizes[0]


@asynchronous
async def test_a_wake_and_an_update_quantise_as_a_start_does(tiny, tmp_path):
    new = trained(tmp_path, "both")
    async with whole_server(tiny, **INT8) as engine:
        before = await served_by(engine)
        for level in 1, 2:
            await engine.sleep(level)
            await engine.wake(())
            assert await served_by(engine, map(uncached, QUESTIONS)) == before
        await engine.update_weights(str(new))
        after = await served_by(engine)
    assert after == await fresh(new, **INT8)
    assert all(map(list.__ne__, before.answers, after.answers))


@pytest.fixture
def called_fp8(tiny, tmp_path):
    """Its config says that it is quantised, which is all that is read before a refusal."""
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    scheme = {"quantization_config": {"quant_method": "fp8"}}
    edit_json(tmp_path / "config.json", lambda config: config.update(scheme))
    return tmp_path


@asynchronous
async def test_a_quantised_checkpoint_is_refused_at_a_start_and_in_an_update(tiny, called_fp8):
    refusal = "already quantised, with fp8; drop --quantization int8"
    with pytest.raises(StartupError, match=refusal):
        load_encoder(called_fp8, **INT8)
    with pytest.raises(StartupError, match=refusal):
        async with running_engine(called_fp8, **INT8):
            pass
    async with whole_server(tiny, media=False, **INT8) as engine:
        with pytest.raises(InvalidRequestError, match="They are quantised with fp8"):
            await engine.update_weights(str(called_fp8))


@long
def test_a_command_says_so_in_one_line(called_fp8):
    done = splitserve("ask", "Hello", f"--model={called_fp8}", "--quantization=int8", input="")
    assert done.returncode and "already quantised" in done.stderr and "Traceback" not in done.stderr


@long
def test_smolvlm_still_reads_the_numbers_on_a_receipt():
    prices = {"Coffee": "3.75", "Sandwich": "8.40", "Juice": "4.29", "TOTAL": "16.44"}
    others = {"Coffee": "2.95", "Sandwich": "7.60", "Juice": "5.13", "TOTAL": "15.68"}
    with LLM(REAL_MODEL, max_model_len=2048, **INT8) as llm:
        assert llm.model_info().quantization == "int8"
        for drawn, detail in (prices, "auto"), (others, "low"):
            for item, price in drawn.items():
                question = f"What is the price of {item} on this receipt?"
                request = chat(receipt(drawn), question, detail=detail, max_tokens=20)
                text = "".join(reply.text for reply in llm.generate(request))
                assert re.findall(r"\d+\.\d+", text) == [price], text
