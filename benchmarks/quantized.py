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


def formats(group_size: int) -> dict[str, CompressedTensors]:
    groups = {"strategy": "group", "group_size": group_size, "symmetric": False}
    return {
        "FP8": CompressedTensors("float-quantized", type="float", num_bits=8, strategy="channel"),
        "int8": CompressedTensors("int-quantized", type="int", num_bits=8, strategy="channel"),
        f"int4, groups of {group_size} with zero points": CompressedTensors(
            "pack-quantized", type="int", num_bits=4, **groups
        ),
    }


async def compare(folders: dict[str, Path], rounds: int, tokens: int) -> None:
    request = chat("Why is the sky blue?", max_tokens=tokens, ignore_eos=True)
    texts, times = {}, {name: [] for name in folders}
    async with AsyncExitStack() as stack:
        engines = {
            name: await stack.enter_async_context(
                both_services("smolvlm", folder=folder, dtype="bfloat16", speculate=0)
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


def main(model: str = REAL_MODEL, rounds: int = 5, tokens: int = 48, group_size: int = 32) -> None:
    source, quantizers = Checkpoint.resolve(model).folder, formats(group_size)
    with tempfile.TemporaryDirectory() as temporary:
        for name, quantizer in quantizers.items():
            quantize(source, quantizer, LAYERS, Path(temporary, name))
        folders = {name: Path(temporary, name, "quantized") for name in quantizers}
        asyncio.run(compare({"bfloat16": source} | folders, rounds, tokens))


if __name__ == "__main__":
    typer.run(main)
