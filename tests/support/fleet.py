"""One decoder and its encoders in this process, each on the kernels of another machine."""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from unittest import mock

import torch

import shared.ops
from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from shared.ops.library import Library
from splitserve.settings import EncoderSettings
from tests.support.encoders import encoder
from tests.support.engines import answer, bits, running_engine
from tests.support.other_cpus import emulated_kernels


@contextmanager
def kernels(name):
    """Whatever is loaded meanwhile gets them: emulated ones, where this CPU lacks them."""
    library = shared.ops._library()
    if name not in library.instruction_sets:
        library = Library(emulated_kernels(name))
    with (
        mock.patch.dict(os.environ, SPLITSERVE_KERNELS=name),
        mock.patch.object(shared.ops, "_library", lambda: library),
    ):
        yield


@asynccontextmanager
async def fleet(folder, decoder, encoders, **precision):
    """Yields the engine. `decoder` and each of `encoders` name kernels."""
    async with AsyncExitStack() as stack:
        addresses, settings = [], {"executor": "inproc", "kv_cache_tokens": 4096, "device": "cpu"}
        for name in encoders:
            with kernels(name):
                model = EncoderModel.load(
                    Checkpoint(folder), EncoderSettings(device="cpu", **precision)
                )
            assert model.ops.name == name
            addresses.append(await stack.enter_async_context(encoder(model)))
        settings |= {"encoder": tuple(addresses), "max_model_len": 2048, **precision}
        with kernels(decoder):
            engine = await stack.enter_async_context(running_engine(folder, **settings))
        assert engine.status().workers[0].kernels == decoder
        yield engine


def outcome(job, decoder, encoder):
    """The fingerprint and all bits of the answers."""
    folder, precision, requests = job
    has_media = any(not isinstance(p, str) for r in requests for p in r.messages[0].parts)

    async def ask():
        async with fleet(folder, decoder, [encoder] * has_media, **precision) as engine:
            answers = [bits(await answer(engine, request)) for request in requests]
            return engine.model_info().fingerprint, answers

    return asyncio.run(ask())


def outcomes(jobs, name):
    """With both services on those kernels. Also what torch makes of work that follows the CPU."""
    torch.set_num_threads(1)
    x = (torch.arange(65_536) / 7000).view(256, 256)
    controls = {
        "ATen": torch.softmax(x, 1),
        "MKL": x @ x,
        "oneDNN": torch.nn.functional.gelu(x - 4),
    }
    results = {key: outcome(job, name, name) for key, job in jobs.items()}
    return results, {key: value.numpy().tobytes() for key, value in controls.items()}
