"""SmolVLM-256M with its layers in each kind of code: their memory, and one stream's CPU time.

SPLITSERVE_NUM_THREADS=1 python -m benchmarks.quantized
"""

import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import typer

from shared.model.checkpoint import Checkpoint
from tests.support.engines import REAL_MODEL, answer, chat
from tests.support.family_engines import both_services
from tests.support.quantized import LAYERS, layer_bytes, quantize
from tests.support.quantizers import CompressedTensors

_INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
FORMATS = {
    "FP8": CompressedTensors("float-quantized", type="float", num_bits=8, strategy="channel"),
    "int8": CompressedTensors("int-quantized", type="int", num_bits=8, strategy="channel"),
    "int4, groups of 32 with zero points": CompressedTensors(
        "pack-quantized", **_INT4, group_size=32, symmetric=False
    ),
}


async def compare(folders: dict[str, Path], rounds: int, tokens: int) -> None:
    request = chat("Why is the sky blue?", max_tokens=tokens, ignore_eos=True)
    texts, times = {}, {name: [] for name in folders}
    async with AsyncExitStack() as stack:
        engines = {
            name: await stack.enter_async_context(
                both_services("smolvlm", folder=folder, dtype="bfloat16")
            )
            for name, folder in folders.items()
        }
        for _ in range(rounds):
            for name, engine in engines.items():
                began = time.process_time()
                texts[name] = (await answer(engine, request)).text
                times[name].append((time.process_time() - began) / tokens)
    for name, folder in folders.items():
        size, each = layer_bytes(folder) / 2**20, 1e3 * statistics.median(times[name])
        print(f"{name}: {size:.1f} MiB, {each:.1f} ms a token, {texts[name][:120]!r}")


def main(rounds: int = 5, tokens: int = 48) -> None:
    source = Checkpoint.resolve(REAL_MODEL).folder
    with tempfile.TemporaryDirectory() as temporary:
        for name, quantizer in FORMATS.items():
            quantize(source, quantizer, LAYERS, Path(temporary, name))
        folders = {name: Path(temporary, name, "quantized") for name in FORMATS}
        asyncio.run(compare({"bfloat16": source} | folders, rounds, tokens))


if __name__ == "__main__":
    typer.run(main)
