"""A backend that disagrees with the reference is dropped at start."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import shared.ops
from shared.model.quantization.matrix import W8A8, seeded
from shared.ops import backends, load_ops
from shared.ops.library import Library
from shared.ops.self_check import passes_self_check
from tests.shared.ops.test_linear import linear

CPU = torch.device("cpu")
PACKAGE = Path(shared.ops.__file__).parent

# The installed library, and above its backends an `amx` that is `portable` with a fault.
WRONG_LIBRARY = """
#include <dlfcn.h>
#include <string.h>
#include "calls.h"
#include "extensions.h"

static unsigned in_use;
unsigned splitserve_use_extensions(unsigned wanted) {
    return in_use = wanted & (AVX512_VNNI | AMX_INT8);
}

static backend *installed(const char *name) {
    return ((backend *(*)(const char *))dlsym(dlopen(PATH, RTLD_NOW), "splitserve_backend"))(name);
}

static enum status wrong(const struct call *given, int threads) {
    struct call call = *given;
    FAULT;
    return installed("portable")(&call, threads);
}

backend *splitserve_backend(const char *name) {
    return strcmp(name, "amx") ? installed(name) : wrong;
}
"""
LOSES_A_ROW = "if (call.op == LINEAR && call.linear.count > 16 && {}) call.linear.count--"
FAULTS = {
    "float32 products": "if (call.op == LINEAR && call.linear.activation) call.linear.activation++",
    "bfloat16 products": LOSES_A_ROW.format("call.linear.weight.dtype == BF16"),
    "4 bit products": "if (call.op == LINEAR) call.linear.scaling.zeros = 0",
    "int8 products": LOSES_A_ROW.format("call.linear.scaling.kind == W8A8"),
    "attention": "if (call.op == ATTENTION) call.attention.window = 256",
    "norms and rope": "if (call.op == NORM) call.norm.center = 0",
    "experts": "if (call.op == ROUTE) call.route.renormalize = 1",
    "recurrent layers": "if (call.op == DELTA_RULE) call.delta_rule.scale *= 1.01",
    "log probabilities": "if (call.op == SCORE) call.score.logits.width -= 12",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def with_fault(fault):
        [real], path = PACKAGE.glob("_kernels*.so"), tmp_path / "wrong.so"
        options = f'-DPATH="{real}"', f"-DFAULT={fault}", "-I", PACKAGE / "csrc", "-o", path
        link = "-Wl,--no-as-needed", real, "-ldl"
        command = "cc", "-shared", "-fPIC", *options, "-xc", "-", "-xnone", *link
        subprocess.run(command, input=WRONG_LIBRARY, text=True, check=True)
        library = Library(path)
        monkeypatch.setattr(shared.ops, "_library", lambda: library)
        return library

    monkeypatch.delenv("SPLITSERVE_KERNELS", raising=False)
    return with_fault


def test_every_real_backend_passes_while_another_thread_draws_random_numbers(caplog):
    """As in a trainer that starts an engine with `executor="inproc"`."""
    library, drawn = Library.installed(), []
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        checks = [pool.submit(passes_self_check, library, n) for n in library.instruction_sets]
        while not checks[-1].done():
            drawn.append(torch.rand(1))
            time.sleep(1e-4)
    assert all(check.result() for check in checks) and not caplog.text
    torch.manual_seed(1)
    assert drawn == [torch.rand(1) for _ in drawn]


def test_without_a_fault_the_backend_is_kept(install, caplog):
    install("")
    assert load_ops(CPU).name == "amx"
    assert not caplog.text


@pytest.mark.parametrize("operation", FAULTS)
def test_a_wrong_backend_gives_way_to_the_next_and_says_so_once(install, caplog, operation):
    install(FAULTS[operation])
    assert load_ops(CPU).name == load_ops(CPU).name == backends()[1]
    assert caplog.messages == [
        f"Dropped the amx kernels: they differ from the reference in {operation}."
    ]


def test_a_wrong_backend_that_was_asked_for_is_refused(install):
    """Another would give other bits than the rest of the fleet."""
    install(FAULTS["attention"])
    with pytest.raises(ValueError, match=r"'amx' kernels differ from the reference"):
        load_ops(CPU, "amx")


def test_a_wrong_extension_is_dropped_and_its_backend_kept(install, caplog):
    library = install(LOSES_A_ROW.format("call.linear.scaling.kind == W8A8 && in_use & AMX_INT8"))
    ops, reference = load_ops(CPU), load_ops(CPU, "reference")
    assert (ops.name, library.extensions) == ("amx", ["avx512-vnni"])
    assert len(caplog.messages) == 1 and "amx-int8" in caplog.text

    x, matrix = torch.randn(20, 64), seeded(30, 64, W8A8, torch.float32)
    expected = linear(reference, x, reference.pack(matrix))
    assert torch.equal(linear(ops, x, ops.pack(matrix)), expected)
    library.use_extensions()
    assert not torch.equal(linear(ops, x, ops.pack(matrix)), expected)
