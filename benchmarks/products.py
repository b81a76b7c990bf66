"""Milliseconds for the linear layers of SmolVLM-256M's decoder, by kind of weight and by rows.

    python -m benchmarks.products [--layers 30] [--rounds 5] [--rows N ...]

SPLITSERVE_KERNELS selects the backend. The kinds take turns, and each figure is their best round.
"""

import time
from collections.abc import Callable

import torch
import typer

from shared import cores
from shared.model.quantization.matrix import W8A8, CodeFormat, Matrix, seeded
from shared.ops import Ops, Weight, load_ops

HIDDEN, QKV, MLP = 576, 960, 1536
KINDS = {
    "bfloat16": None,
    "int8 at load": W8A8,
    "FP8, groups of 128": CodeFormat("fp8", 128),
    "int8, channels": CodeFormat("int8", MLP),
    "int4, groups of 128": CodeFormat("int4", 128),
    "int4, groups of 32 with zero points": CodeFormat("int4", 32, symmetric=False),
}


def packed(ops: Ops, encoding: CodeFormat | None, layers: int) -> list[Weight]:
    def matrix(columns: int, depth: int) -> Matrix:
        if encoding:
            return seeded(columns, depth, encoding, torch.bfloat16)
        return (torch.randn(columns, depth) / depth**0.5).bfloat16()

    plain = [matrix(QKV, HIDDEN), matrix(HIDDEN, HIDDEN), matrix(HIDDEN, MLP)]
    gate = matrix(MLP, HIDDEN)
    return [w for _ in range(layers) for w in (*map(ops.pack, plain), ops.pack_gated(gate, gate))]


def timer(ops: Ops, weights: list[Weight], rows: int) -> Callable[[], float]:
    x, out = torch.randn(2, rows, MLP)

    def run() -> None:
        for weight in weights:
            inputs, results = x[:, : weight.in_features], out[:, : weight.out_features]
            ops.linear(inputs, weight, results, activation="silu" if weight.gated else None)

    step = ops.capture(run)

    def milliseconds() -> float:
        began = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - began)

    return milliseconds


def main(layers: int = 30, rounds: int = 5, rows: list[int] = [1, 4, 16, 128]) -> None:  # noqa: B006
    ops = load_ops(torch.device("cpu"))
    ops.set_threads(cores.allowed())
    torch.set_num_threads(1)
    kinds = [packed(ops, encoding, layers) for encoding in KINDS.values()]
    timers = [[timer(ops, weights, count) for count in rows] for weights in kinds]
    times = torch.tensor([[[each() for each in own] for own in timers] for _ in range(rounds)])
    print(f"{f'{ops.name}, {cores.allowed()} threads':36}", *(f"{count:7}" for count in rows))
    for name, best in zip(KINDS, times.amin(0).tolist(), strict=True):
        print(f"{name:36}", *(f"{each:7.1f}" for each in best))


if __name__ == "__main__":
    typer.run(main)
