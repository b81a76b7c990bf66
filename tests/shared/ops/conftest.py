from contextlib import nullcontext

import pytest
import torch

from shared.device import resolve
from shared.ops import backends, load_ops
from shared.ops.library import Library
from shared.ops.native import NativeOps
from tests.support.devices import DTYPES, INTERPRETED, device_under_test
from tests.support.other_cpus import emulated_kernels

EMULATED = [
    pytest.param(f"emulated-{name}", marks=pytest.mark.long)
    for name in ("amx", "avx512bf16", "avx512")
]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    """Beside any other dtype than bfloat16, `amx` is `avx512bf16`."""

    def repeats(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return str(given.get("ops")).endswith("amx") and "bfloat16" not in str(given.get("dtype"))

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture(params=["triton"] if INTERPRETED else [*backends(), *EMULATED, GPU])
def ops(request):
    """Each backend. With TRITON_INTERPRET=1, only Triton's."""
    torch.manual_seed(0)
    if request.param == "gpu":
        ops = load_ops(resolve(device_under_test()))
    elif request.param in backends():
        ops = load_ops(torch.device("cpu"), request.param)
    else:
        name = request.param.removeprefix("emulated-")
        ops = NativeOps(Library(emulated_kernels(name.replace("amx", "avx512bf16"))), name)
    ops.set_threads(2)
    with ops.device if request.param == "gpu" else nullcontext():  # where tests make their tensors
        yield ops


@pytest.fixture(autouse=True)
def torch_on_one_thread():
    """OpenMP's spinning threads would only fight the kernels' for the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=DTYPES)
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="session", autouse=INTERPRETED)
def tuned_interpreter():
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    from shared.ops.gpu import linear, tiles

    tiles.SPLIT_KEYS = 64  # so that short sequences have several splits

    def dot(a, b, sums, *_):
        """Sixteen terms at a time into the sums, as a tensor core does.

        Its own is the host's BLAS, whose order of summation changes across a tile.
        """
        left, right = (np.ascontiguousarray(x.data, sums.data.dtype) for x in (a, b))
        total = sums.data
        for start in range(0, len(right), 16):
            total = total + np.einsum("ik,kj", left[:, start:][:, :16], right[start:][:16])
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    builder = interpreter.interpreter_builder
    builder.create_dot = dot
    # For speed: it would check for overflows and ignore them, and patch the language at each call.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for function in linear.linear, tl.sum:
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
