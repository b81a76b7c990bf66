"""Checkpoints as a trainer leaves them, and engines to give them to."""

import asyncio
import functools
import json
import shutil
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from splitserve.settings import EncoderSettings
from tests.support.encoders import encoder, until
from tests.support.engines import running_engine
from tests.support.faults import bits, question, uncached
from tests.support.pictures import picture
from tests.support.tiny_model import tiny_checkpoint

QUESTIONS = (
    question("Tell me a story about the sea, and then count to three.", max_tokens=6),
    question(picture(1), "What is this?", max_tokens=6),
)
# By name: the seeds of the noise on the language model, and on the tower. 0 is none.
STEPS = {"start": (0, 0), "text": (1, 0), "both": (2, 2), "later": (3, 3)}


class Served(NamedTuple):
    """Answers, and how the server names what made them."""

    answers: list
    checkpoint_digest: str
    fingerprint: str

    @classmethod
    def of(cls, answers, info):
        digests = {reply.checkpoint_digest for replies in answers for reply in replies}
        assert digests == {info.checkpoint_digest}
        return cls(list(map(bits, answers)), info.checkpoint_digest, info.fingerprint)


def trained(folder, step):
    """The tiny model after one of STEPS, saved over whatever is there."""

    def train(weights):
        for name, weight in weights.items():
            if seed := STEPS[step]["vision_model" in name or "connector" in name]:
                weights[name] = weight + noise_for(weight, seed)

    source = tiny_checkpoint()
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    rewrite(source / "model.safetensors", train, folder / "model.safetensors")
    return folder


def noise_for(weight, seed):
    return 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))


def rewrite(file, change, target=None):
    """Calls `change` on the file's weights, and saves them."""
    weights = load_file(file)
    change(weights)
    save_file(weights, target or file, metadata={"format": "pt"})


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def load_tower(folder, dtype="float32", **flags):
    settings = EncoderSettings(model=str(folder), dtype=dtype, device="cpu", **flags)
    return EncoderModel.load(Checkpoint(folder), settings)


@asynccontextmanager
async def engine_at(folder, *addresses, **flags):
    """One rank in this process. It has met its encoders."""
    small = {"dtype": "float32", "max_model_len": 1024, "max_num_seqs": 4, "executor": "inproc"}
    async with running_engine(folder, encoder=addresses, **small | flags) as engine:
        await until(lambda: all(each.state == "ready" for each in engine.status().encoders))
        yield engine


@asynccontextmanager
async def whole_server(folder, dtype="float32", media=True, **flags):
    """An engine, and with `media` its encoder."""
    async with AsyncExitStack() as stack:
        towers = (
            [load_tower(folder, dtype, quantization=flags.get("quantization"))] if media else []
        )
        addresses = [await stack.enter_async_context(encoder(tower)) for tower in towers]
        yield await stack.enter_async_context(engine_at(folder, *addresses, dtype=dtype, **flags))


async def replies_to(engine, request):
    return [reply async for reply in engine.generate(request, "test")]


async def served_by(engine, questions=QUESTIONS):
    answers = [await replies_to(engine, request) for request in questions]
    return Served.of(answers, engine.model_info())


def served_to(client):
    """Under a new salt, so that both services compute it all."""
    answers = [list(client.generate(uncached(request))) for request in QUESTIONS]
    return Served.of(answers, client.model_info())


async def fresh(folder, questions=QUESTIONS, **flags):
    async with whole_server(folder, **flags) as engine:
        return await served_by(engine, questions)


@functools.cache
def fresh_steps():
    """What a fresh server gives after each of STEPS. No two of its answers are the same."""
    with tempfile.TemporaryDirectory() as folder:
        found = {step: asyncio.run(fresh(trained(Path(folder), step))) for step in STEPS}
    answers = [repr(answer) for served in found.values() for answer in served.answers]
    assert len(set(answers)) == len(answers)
    return found
