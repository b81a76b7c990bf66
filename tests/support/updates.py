"""Checkpoints as a trainer leaves them, and engines to give them to."""

import shutil
from contextlib import asynccontextmanager

import torch
from safetensors.torch import load_file, save_file

from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from splitserve.settings import EncoderSettings
from tests.support.encoders import encoder, until
from tests.support.engines import running_engine
from tests.support.faults import bits, question
from tests.support.pictures import picture
from tests.support.tiny_model import tiny_checkpoint

QUESTIONS = (
    question("Tell me a story about the sea, and then count to three.", max_tokens=6),
    question(picture(1), "What is this?", max_tokens=6),
)


def trained(folder, step, tower_step=0):
    """The tiny model with other weights, saved over whatever is there. Step 0 changes nothing."""
    source = tiny_checkpoint()
    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        seed = tower_step if "vision_model" in name or "connector" in name else step
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weights[name] = weight + 0.01 * noise * bool(seed)
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    save_file(weights, folder / "model.safetensors")
    return folder


def rewrite(folder, change):
    """Calls `change` on the folder's weights."""
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def load_tower(folder, dtype="float32"):
    settings = EncoderSettings(model=str(folder), dtype=dtype, device="cpu")
    return EncoderModel.load(Checkpoint(folder), settings)


@asynccontextmanager
async def engine_at(folder, *addresses, **flags):
    """One rank in this process. It has met its encoders."""
    small = {"dtype": "float32", "max_model_len": 1024, "max_num_seqs": 4, "executor": "inproc"}
    async with running_engine(folder, encoder=addresses, **small | flags) as engine:
        await until(lambda: all(each.state == "ready" for each in engine.status().encoders))
        yield engine


@asynccontextmanager
async def whole_server(folder, dtype="float32", **flags):
    """An engine and its encoder. Yields the engine and the encoder's model."""
    tower = load_tower(folder, dtype)
    async with (
        encoder(tower) as address,
        engine_at(folder, address, dtype=dtype, **flags) as engine,
    ):
        yield engine, tower


async def replies_to(engine, request):
    return [reply async for reply in engine.generate(request, "test")]


async def served_by(engine, questions=QUESTIONS):
    """Answers, and how the engine names what made them."""
    answers = [await replies_to(engine, request) for request in questions]
    info = engine.model_info()
    assert {reply.checkpoint_digest for each in answers for reply in each} == {
        info.checkpoint_digest
    }
    return list(map(bits, answers)), info.checkpoint_digest, info.fingerprint


async def fresh(folder, questions=QUESTIONS, dtype="float32"):
    async with whole_server(folder, dtype) as (engine, _):
        return await served_by(engine, questions)
