"""Backends with one `arithmetic` give the same bits in every operation."""

import platform

import pytest
import torch

from shared.model.quantization.matrix import W8A8, seeded
from shared.ops import Routing, backends, load_ops
from shared.ops.library import Library, arithmetic_of
from shared.ops.native import NativeOps
from shared.ops.reference import integer_sums
from shared.ops.states import StateMetadata
from tests.shared.ops import test_same_bits as same_bits
from tests.shared.ops.test_inputs import rows_at
from tests.shared.ops.test_quantized import ENCODINGS
from tests.shared.ops.test_same_bits import ROWS, into
from tests.shared.ops.test_sampler import SPECS, cases
from tests.support.other_cpus import arm64_ops, emulated_kernels
from tests.support.sampling import SamplerRig
from tests.support.states import state_cache

CPU = torch.device("cpu")
WIDTH = 334  # several vectors and chunks, and a tail at every width of a vector
HAS_AVX512 = "avx512" in backends()

pytestmark = pytest.mark.skipif("avx2" not in backends(), reason="the others are held to avx2")


@pytest.fixture(
    scope="module",
    params=[
        "avx512" if HAS_AVX512 else pytest.param("emulated", marks=pytest.mark.ci),
        *[pytest.param("emulated", marks=pytest.mark.long)] * HAS_AVX512,
        pytest.param("arm64", marks=pytest.mark.long),
    ],
)
def other(request):
    if request.param == "arm64":
        with arm64_ops() as ops:
            yield ops
    elif request.param == "emulated":
        yield NativeOps(Library(emulated_kernels()), "avx512")
    else:
        yield load_ops(CPU, "avx512")


def activations(ops, dtype, width):
    names = "silu", "gelu_tanh", "gelu", "quick_gelu", "sigmoid"
    return lambda x, at: torch.cat(
        [into(x, lambda out, name=name: ops.gate(out, 20 * x, name)) for name in names]
    )


def router(ops, dtype, width):
    def compute(x, at):
        routings = [Routing.empty(len(x), 21, width, CPU) for _ in range(2)]
        for renormalize, routing in enumerate(routings):
            ops.route(x, routing, bool(renormalize))
        return torch.cat([field for r in routings for field in (r.weights, r.experts)])

    return compute


def codes(ops, dtype, width):
    weights = [ops.pack(seeded(width, width, encoding, dtype)) for encoding in ENCODINGS]
    return lambda x, at: torch.cat(
        [into(x, lambda out, weight=weight: ops.linear(x, weight, out)) for weight in weights]
    )


def inputs(ops, dtype, width):
    """Embeddings, and rotary angles."""

    def compute(x, at):
        rows, (embedded, cos, sin) = torch.arange(len(x)).int(), torch.empty(3, *x.shape)
        ops.embed(x.to(dtype), rows[None], rows_at([0] * len(x), rows.tolist()), embedded, 1.7)
        axes, frequencies = torch.zeros(width).int(), torch.rand(width)
        ops.rope_angles(977 * rows[None], axes, frequencies, 1.1, cos, sin)
        return torch.cat([embedded, cos, sin])

    return compute


def attention(ops, dtype, width):
    """Over what `write_kv` wrote, since each backend lays out the cache in its own way."""
    table, heads, (k, v) = [range(38)], torch.tensor([0, 0, 1]).int(), torch.randn(2, 600, 2 * 72)
    cache = ops.new_kv(38, 2, 72, dtype)
    ops.write_kv(k, v * torch.logspace(-40, 2, 144), cache, rows_at([0] * 600, range(600), table))

    def compute(x, at):
        q, rows = x[:, :216], rows_at([0] * len(x), [599 - 8 * i for i in range(len(x))], table)
        return torch.cat(
            [
                into(q, lambda out, w=window: ops.attention(q, cache, rows, out, 0.7, heads, w))
                for window in (None, 100)
            ]
        )

    return compute


def recurrent(ops, dtype, width):
    """Runs of five rows from no state, with values wider than any backend's strip of it."""
    history, states = state_cache(ROWS, 3, width), state_cache(ROWS, 2, 20 * 70)
    weight, decay, heads = torch.randn(4, width), torch.randn(2, 2), torch.zeros(2).int()

    def compute(x, at):
        rows = torch.arange(len(x)).int()
        counts = (len(x) - rows).clamp(max=5) * (rows % 5 == 0)
        runs = StateMetadata(counts, torch.full_like(rows, -1), rows)
        mixed = into(x, lambda out: ops.causal_conv(out, weight, history, runs))
        ops.delta_rule(mixed[:, :40], mixed[:, 40:180], x[:, :4], decay, states, runs, 1.0, heads)
        return mixed

    return compute


def scores(ops, dtype, width):
    def compute(x, at):
        out, tokens = torch.zeros(len(x), 14).int(), torch.arange(len(x)).int()
        ops.sampler.score(x, tokens, torch.full_like(tokens, 5), out)
        return out.view(torch.float32)

    return compute


def draws(ops, dtype, width):
    """But for options with token rules, whose address only this process can follow."""
    specs = [spec for spec in SPECS if not (spec.logit_bias or spec.bad_words or spec.min_tokens)]

    def compute(x, at):
        rig = SamplerRig(ops, width, cases((specs * len(x))[::-1][: len(x)]))
        tokens = torch.tensor([[sample.token] for sample in rig.step(x)])
        return torch.cat([rig.processed, tokens], dim=1)

    return compute


CASES = [
    *(case for case in same_bits.CASES if case[0] is not same_bits.attention),
    *((attention, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
    *((kernel, torch.float16) for kernel in (same_bits.linear, inputs)),
    *((kernel, torch.float32) for kernel in (codes, inputs)),
    *((kernel, None) for kernel in (activations, recurrent, router, scores, draws)),
]
each_kernel = pytest.mark.parametrize(
    ("kernel", "dtype"), CASES, ids=lambda v: getattr(v, "__name__", str(v))
)


def awkward_rows():
    x = torch.randn(ROWS, WIDTH)
    x[40:52] *= torch.logspace(-42, -31, 12)[:, None]  # subnormal inputs, and then products
    x[52:55] *= torch.tensor([[1e-19], [1e19], [1e38]])  # whose squares underflow or overflow
    x[55:58] = -x[55:58].abs().round() * x[55:58].gt(0) + torch.tensor([[0.0], [-0.0], [-0.0]])
    x[57, 21::9] = 0.0  # the highest is zero, in either sign
    x[58:61, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return x


def bits(ops, kernel, dtype):
    """Of a batch, and of a few rows, which take other tiles. A NaN's own bits mean nothing."""
    torch.manual_seed(0)
    compute, x = kernel(ops, dtype, WIDTH), awkward_rows()
    results = [compute(x[:rows], slice(rows)).flatten() for rows in (ROWS, 1, 4, 9)]
    result = torch.cat(results)
    assert result.isfinite().float().mean() > 0.3
    return result.masked_fill(result.isnan(), torch.nan).view(torch.int32)


@each_kernel
def test_an_operation_has_the_bits_of_avx2(other, kernel, dtype):
    assert torch.equal(bits(other, kernel, dtype), bits(load_ops(CPU, "avx2"), kernel, dtype))


@pytest.mark.parametrize(
    "kernel", [same_bits.linear, same_bits.layer_norm, attention, router, scores]
)
def test_without_fused_multiply_adds_the_bits_differ(kernel):
    """The control."""
    fused, unfused = (bits(load_ops(CPU, n), kernel, torch.float32) for n in ("avx2", "portable"))
    assert not torch.equal(fused, unfused)


def test_only_the_backends_that_agree_share_the_name_of_their_arithmetic(monkeypatch):
    names = {name: load_ops(CPU, name).arithmetic for name in backends()}
    sharing = {name for name in names if names[name] == names["avx2"]}
    assert sharing == {"avx2", "avx512"} & set(names)
    assert len(set(names.values())) == len(names) - len(sharing) + 1
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert arithmetic_of("portable") == names["avx2"]


@pytest.mark.long
@pytest.mark.parametrize("core", ["cortex-a53", "neoverse-n1"])  # only the second has dot products
def test_arm64_gives_the_defined_integer_products(core, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", core)
    x, matrix = torch.randn(13, WIDTH), seeded(70, WIDTH, W8A8, torch.float32)
    x[0], x[1, 40], matrix.codes[0], matrix.codes[1] = -1, torch.inf, 0, 255
    expected = integer_sums(x, matrix.codes, matrix.scaling.scales)
    with arm64_ops() as ops:

        def product(x):
            weight = ops.pack(matrix)
            return into(expected[: len(x)] + 1, lambda out: ops.linear(x, weight, out))

        for rows in 1, 2, 3, 6, 13:
            got = product(x[:rows])
            torch.testing.assert_close(got, expected[:rows], atol=0, rtol=0, equal_nan=True)
        assert not torch.equal(product(same_bits.nudged(x[:1])), expected[:1])
