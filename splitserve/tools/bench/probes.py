"""Measurements that need torch. Each runs in a process of its own.

A benchmark that had torch loaded would share its pages, and so lower the servers' PSS.
"""

import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from splitserve.tools.bench.endpoint import BenchError


class HardwareLimits(msgspec.Struct, frozen=True):
    """The best that is reached on all cores."""

    read_bytes_per_s: float
    flop_per_s: float
    """By torch or splitserve's kernels, in float32 or bfloat16, whichever is fastest."""
    kernels: str = ""


# Leaves at once, since the interpreter's shutdown is no part of a start.
_LOAD_WITH_TRANSFORMERS = """
import os, sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype="bfloat16")
os._exit(0)
"""


def machine_limits(timeout_s: float) -> HardwareLimits:
    output = _python("the limits probe", ["-m", __name__], timeout_s)
    return msgspec.json.decode(output, type=HardwareLimits)


def transformers_start_s(model: str, timeout_s: float) -> float:
    began = time.perf_counter()
    _python("transformers' load", ["-c", _LOAD_WITH_TRANSFORMERS, model], timeout_s)
    return time.perf_counter() - began


def _python(what: str, arguments: list[str], timeout_s: float) -> str:
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise BenchError(f"{what} took over {timeout_s:g} s; raise --timeout") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise BenchError(f"{what} failed: {last_line!r}")
    return done.stdout


def _best_s(operation: Callable[..., object], *operands: object) -> float:
    """The shortest of the calls that fit in a quarter of a second, and of at least two."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.25:
        began = time.perf_counter()
        operation(*operands)
        times.append(time.perf_counter() - began)
    return min(times)


def _measure_limits() -> HardwareLimits:
    import torch

    from shared.ops import load_ops

    side = 1024
    large = torch.ones(128 * side, side)  # 512 MiB: past the caches
    read_s = min(_best_s(torch.sum, large), _best_s(torch.mv, large, torch.ones(side)))
    squares = [torch.randn(side, side).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    ops, out = load_ops(torch.device("cpu")), torch.empty(side, side)
    multiply_s = min(
        *(_best_s(torch.nn.functional.linear, square, square) for square in squares),
        *(_best_s(ops.linear, squares[0], ops.pack(square), out) for square in squares),
    )
    return HardwareLimits(large.nbytes / read_s, 2 * side**3 / multiply_s, ops.name)


if __name__ == "__main__":
    print(msgspec.json.encode(_measure_limits()).decode())
