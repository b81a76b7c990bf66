import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import shared.ops
from shared.device import resolve
from shared.ops import backends, load_ops
from shared.ops.library import Library
from shared.ops.native import NativeOps
from tests.support.devices import DTYPES, INTERPRETED, device_under_test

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


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """The library with its AVX-512 and AMX instructions replaced by loops."""
    source = Path(shared.ops.__file__).with_name("csrc")
    folder = tmp_path_factory.mktemp("emulated")
    compiler = ["cc", "-O1", "-fPIC", "-ffp-contract=off", "-Wno-psabi", "-pthread"]
    emulation = ["-DEMULATED", "-include", Path(__file__).with_name("avx512_emulation.h")]
    for path in source.glob("*.c"):
        flags = emulation if path.stem in ("avx512", "avx512bf16", "library") else []
        subprocess.run([*compiler, *flags, "-c", path], cwd=folder, check=True)
    link = ["-shared", *folder.glob("*.o"), "-lm", "-o", folder / "kernels.so"]
    subprocess.run([*compiler, *link], check=True)
    return Library(folder / "kernels.so")


@pytest.fixture(params=["triton"] if INTERPRETED else [*backends(), *EMULATED, GPU])
def ops(request):
    """Each backend. With TRITON_INTERPRET=1, only Triton's."""
    torch.manual_seed(0)
    if request.param == "gpu":
        ops = load_ops(resolve(device_under_test()))
    elif request.param in backends():
        ops = load_ops(torch.device("cpu"), request.param)
    else:
        library = request.getfixturevalue("emulated_library")
        ops = NativeOps(library, request.param.removeprefix("emulated-"))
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
        left, right = (np.ascontiguousarray(x.data, np.float32) for x in (a, b))
        total = sums.data
        for start in range(0, len(right), 16):
            total = total + np.einsum("ik,kj", left[:, start:][:, :16], right[start:][:16])
        return interpreter.TensorHandle(total, tl.float32)

    builder = interpreter.interpreter_builder
    builder.create_dot = dot
    # For speed: it would check for overflows and ignore them, and patch the language at each call.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for function in linear.linear, tl.sum:
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
