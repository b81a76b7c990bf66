"""What can be known of the Triton kernels without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shared.model.quantization.matrix import W8A8, CodeFormat, seeded
from shared.ops import AttentionMetadata, Routing
from shared.ops.sampling.interface import OPTION_COUNT, GrammarMasks, SamplerRows
from shared.ops.states import StateMetadata
from tests.support.devices import INTERPRETED
from tests.support.states import state_cache

pytestmark = pytest.mark.skipif(INTERPRETED, reason="these need the compiler")

KERNELS = {
    *("embed", "rope_angles", "linear", "norm", "rope_kv", "attention", "merge"),
    *("route", "group", "grouped_linear", "weighted_sum", "quantize_rows"),
    *("gate", "soft_cap", "causal_conv", "delta_rule"),
    *("adjust", "truncate", "draw", "score"),
}
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10}  # of a block; sm_86 has less than sm_80 itself


@pytest.mark.timeout(1800)
@pytest.mark.ci
def test_the_kernel_suite_and_a_whole_model_pass_in_the_interpreter():
    """In a process of its own: Triton chooses between interpreter and compiler on import."""
    names = (
        "linear",
        "experts",
        "quantized",
        "integer",
        "rowwise",
        "attention",
        "recurrent",
        "inputs",
        "sampler",
        "same_bits",
        "tiles",
        "whole_model",
    )
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-x", "-n2", "--dist=worksteal", *files],
        env=os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    passed = re.findall(r"PASSED .*[\[-]triton[\]-]", run.stdout)
    assert all(any(file.name in line for line in passed) for file in files)


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """For an architecture, the backend with each launch stopped just before it reaches the GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    from shared.ops.gpu.backend import TritonOps

    class Compiling(TritonOps):
        def launch(self, kernel, grid, *arguments, **constants):
            self.binaries.append(
                kernel.run(*arguments, grid=grid, warmup=True, **constants, **self.OPTIONS)
            )

    def for_architecture(architecture):
        driver = SimpleNamespace(
            get_current_device=object,  # a new one each time, so that Triton remembers nothing
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        ops = Compiling(torch.device("cpu"))
        ops.binaries = []
        return ops

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return for_architecture


def products(ops, dtype, head_dim, rows=3, shift=0, heads=2):
    """The calls that depend on the dtype. `shift` moves every tensor off its alignment."""
    width, matrix, ints = heads * head_dim, *makers(rows, shift)
    weight, bias = torch.zeros(width, 576, dtype=dtype), torch.zeros(width)
    ops.linear(matrix(576), ops.pack(weight, bias), matrix(width), matrix(width), "gelu_tanh")
    operand = matrix(width, dtype)
    ops.linear(matrix(576), ops.pack_gated(weight, weight), operand, None, "silu")
    for gated in False, True:
        deep = [torch.zeros(width, 4096, dtype=dtype)] * (1 + gated)
        ops.linear(matrix(4096, dtype), (ops.pack_gated if gated else ops.pack)(*deep), operand)
    stacked, routing = weight.expand(20, -1, -1), Routing.empty(rows, 4, 20, ops.device)
    each = makers(4 * rows, shift)[0](width, dtype)
    ops.grouped_linear(matrix(576), ops.pack_experts(stacked, stacked), routing, each, "silu")
    cache = ops.new_kv(2, heads, head_dim, dtype)
    where = AttentionMetadata(torch.zeros(1, 100 + rows, dtype=torch.int32), ints(), ints(), ints())
    q, angles = matrix(width), matrix(head_dim // 2)
    ops.rope_kv(q, q, q, angles, angles, cache, where)
    ops.attention(q, cache, where, operand, 1.0, torch.zeros(heads, dtype=torch.int32))
    return cache, where


def everything(ops, dtype, head_dim, rows=3, shift=0, heads=2):
    cache, where = products(ops, dtype, head_dim, rows, shift, heads)
    matrix, ints = makers(rows, shift)
    x, angles, weight = matrix(heads * head_dim), matrix(head_dim // 2), torch.zeros(head_dim)
    ops.write_kv(x, x, cache, where)
    ops.rope(x, angles[:, :8], angles[:, :8], head_dim)
    for activation in "gelu", "quick_gelu":
        ops.linear(
            matrix(64), ops.pack(torch.zeros(x.shape[1], 64, dtype=dtype)), x, None, activation
        )
    routing, each = Routing.empty(rows, 8, 128, ops.device), makers(8 * rows, shift)[0](x.shape[1])
    ops.route(matrix(128), routing, renormalize=True)
    ops.route(matrix(128), routing, renormalize=True, scales=torch.zeros(128))
    ops.soft_cap(x, 30.0)
    codes = seeded(x.shape[1], 4304, W8A8, dtype)  # whose last group is half full
    ops.linear(matrix(4304, dtype), ops.pack(codes), x, x)
    ops.weighted_sum(each, routing.weights, x, x)
    ops.gate(matrix(x.shape[1], dtype), x, "sigmoid")
    runs, key_heads = StateMetadata(ints(), ints(), ints()), torch.zeros(heads, dtype=torch.int32)
    ops.causal_conv(x, torch.zeros(4, x.shape[1]), state_cache(1, 3, x.shape[1]), runs)
    inputs = matrix(2 * 128), matrix(heads * 128), matrix(2 * heads), torch.zeros(2, heads)
    ops.delta_rule(*inputs, state_cache(1, heads, 128 * 128), runs, 1.0, key_heads)
    ops.norm(x, weight, x, 1e-5)
    ops.norm(x, weight, x, 1e-5, center=True, bias=weight, residual=x)
    table = torch.zeros(2, x.shape[1], dtype=torch.int32)
    ops.embed(table.to(dtype), table, where, x, 1.0)
    axes = torch.zeros(head_dim // 2, dtype=torch.int32)
    ops.rope_angles(ints()[None], axes, axes.float(), 1.0, angles, angles)
    slots = SamplerRows(
        torch.zeros(2, OPTION_COUNT, dtype=torch.int64), table, table, ints(), ints(), ints()
    )
    masks = GrammarMasks(torch.zeros(1, x.shape[1] // 32, dtype=torch.int32), ints())
    ops.sampler.adjust(x, slots, masks)
    ops.sampler.truncate(x, slots)
    ops.sampler.draw(x, slots, ints(), ints())
    ops.sampler.score(x, ints(), ints(), torch.zeros(rows, 6, dtype=torch.int32))


def quantized(ops, dtype, _):
    matrix, routing = makers(3, 0)[0], Routing.empty(3, 1, 2, ops.device)
    shifted = seeded(128, 4096, CodeFormat("int4", 32, symmetric=False), dtype)
    ops.linear(matrix(4096), ops.pack_gated(shifted, shifted), matrix(128), None, "silu")
    ops.linear(matrix(200), ops.pack(seeded(128, 200, CodeFormat("int8", 200), dtype)), matrix(128))
    experts = [seeded(128, 768, CodeFormat("fp8", 128), dtype)] * 2
    ops.grouped_linear(matrix(768), ops.pack_experts(experts), routing, matrix(128))
    experts = [seeded(128, 768, W8A8, dtype)] * 2
    ops.grouped_linear(matrix(768), ops.pack_experts(experts, experts), routing, matrix(128))
    assert ".s32.s8.s8" in ops.binaries[-1].asm["ptx"]


def makers(rows, shift):
    def matrix(width, dtype=torch.float32):
        return torch.zeros(rows, shift + width, dtype=dtype)[:, shift:]

    def vector(dtype=torch.int32):
        return torch.zeros(shift + rows, dtype=dtype)[shift:]

    return matrix, vector


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("calls", "dtype", "head_dim"),
    [
        pytest.param(everything, "bfloat16", 64, marks=pytest.mark.ci),
        pytest.param(products, "float32", 72, marks=pytest.mark.ci),
        pytest.param(quantized, "bfloat16", None, marks=pytest.mark.ci),
        pytest.param(quantized, "float16", None, marks=pytest.mark.long),
        pytest.param(quantized, "float32", None, marks=pytest.mark.long),
        *(
            pytest.param(products, dtype, head_dim, marks=pytest.mark.long)
            for dtype in ("float32", "bfloat16", "float16")
            for head_dim in (16, 128, 256, 512)
        ),
    ],
)
def test_each_kernel_compiles_and_fits(compiler, architecture, calls, dtype, head_dim):
    ops = compiler(architecture)
    calls(ops, getattr(torch, dtype), head_dim)
    assert calls is not everything or {binary.name for binary in ops.binaries} == KERNELS
    for binary in ops.binaries:
        check_binary(binary, architecture, dtype)


@pytest.mark.long
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("dtype", "head_dims"), [("bfloat16", (64, 128)), ("float32", ())])
def test_each_candidate_compiles_and_fits(compiler, architecture, dtype, head_dims):
    """In float32, and for wider heads, attention's candidates share the plain tile's binary."""
    from shared.ops.gpu import tiles, trials

    ops, kind = compiler(architecture), getattr(torch, dtype)
    int4, fp8 = CodeFormat("int4", 128, symmetric=False), CodeFormat("fp8", 128)
    shapes = [
        tiles.LinearShape(kind, 256, 4096, False, True, True, None, torch.float32),
        tiles.LinearShape(kind, 256, 4304, True, False, False, "silu", kind),
        tiles.LinearShape(kind, 256, 2048, True, False, False, "silu", kind, 4, 2),
        tiles.LinearShape(kind, 256, 768, False, False, False, None, torch.float32, 4, 2),
        tiles.LinearShape(kind, 256, 4096, True, False, False, "silu", kind, encoding=int4),
        tiles.LinearShape(kind, 256, 768, False, False, False, None, kind, 4, 2, fp8),
        tiles.LinearShape(kind, 256, 4304, False, True, True, None, torch.float32, encoding=W8A8),
        tiles.LinearShape(kind, 256, 2048, True, False, False, "silu", kind, 4, 2, W8A8),
        *(tiles.AttentionShape(kind, head_dim, 8, 2, kind) for head_dim in head_dims),
    ]
    ops.tiles.most_rows = dict.fromkeys(shapes, 1000)
    for trial in trials._trials_for(ops, decoding=True):
        for name in trial.candidates:
            trial.adopt(ops, name)
    names = {binary.name for binary in ops.binaries}
    attention = {"attention", "merge"} if head_dims else set()
    assert names == {"linear", "route", "group", "grouped_linear", "quantize_rows"} | attention
    for binary in ops.binaries:
        check_binary(binary, architecture, dtype)


def check_binary(binary, architecture, dtype):
    ptx = binary.asm["ptx"]
    assert binary.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{architecture}" in ptx
    assert binary.metadata.shared <= SHARED_MEMORY_BYTES[architecture], binary.name
    assert "atom." not in ptx and ".tf32" not in ptx  # an order by chance; 10 bits for 23
    if binary.name in ("linear", "grouped_linear", "attention"):
        tensor_cores = "mma.sync" in ptx or "wgmma.mma_async" in ptx
        assert tensor_cores == (dtype != "float32" or ".s32.s8.s8" in ptx)


@pytest.mark.ci
def test_a_kernels_constants_are_the_same_for_every_batch_and_share_of_the_heads(
    compiler, monkeypatch
):
    import triton

    from shared.ops.gpu import linear

    def variants(**batch):
        """Triton's own key for each launch: constants, specialisations and options."""
        keys = []
        hook = lambda *, key, fn, **_: keys.append((fn.name, key)) or True  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)  # True: do not compile
        everything(compiler(80), torch.bfloat16, 64, **batch)
        return keys

    expected = variants()
    assert {name for name, _ in expected} == KERNELS
    unmerged = [variant for variant in expected if variant[0] != "merge"]
    for rows in 1, 2, 15, 16, 17, 64, 65, 256, 2048:
        for shift, heads in (0, 1), (1, 16), (4, 3):
            # Many rows need no launch to merge their splits.
            assert variants(rows=rows, shift=shift, heads=heads) in (expected, unmerged)

    # The control: declared in the usual way, a kernel has a variant for each of these.
    monkeypatch.setattr(linear, "linear", triton.jit(linear.linear.fn))
    batches = {"rows": 1}, {"rows": 2}, {"rows": 16}, {"rows": 2, "shift": 1}
    assert len({tuple(variants(**batch)) for batch in batches}) == len(batches)
