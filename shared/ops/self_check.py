"""Compares a C backend with the reference before it serves.

Some kernels have only run emulated, and any may meet a compiler or a CPU that they have not seen.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from shared.model.quantization.matrix import W8A8, CodeFormat, Quantized, seeded
from shared.ops.interface import AttentionMetadata, Ops, Weight
from shared.ops.library import Library
from shared.ops.native import NativeOps
from shared.ops.reference import ReferenceOps
from shared.ops.routing import Routing
from shared.ops.states import StateCache, StateMetadata

log = logging.getLogger(__name__)

_ROWS, _COLUMNS, _DEPTH = 33, 70, 75  # several tiles of each backend, and a tail on every side


class _Noise:
    """From a generator of its own, since other threads may be drawing from torch's."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        """Exact in bfloat16, so that it does not matter whether a backend rounds its inputs."""
        return torch.randn(shape, generator=self._generator).bfloat16().float()

    def codes(self, encoding: CodeFormat) -> Quantized:
        return seeded(_COLUMNS, _DEPTH, encoding, torch.bfloat16, self._generator)


Probe = Callable[[Ops, _Noise], Tensor]


def _products(ops: Ops, noise: _Noise, weight: Weight, activation: bool = False) -> Tensor:
    """One row, and many, which take other kernels."""
    x, out = noise(1 + _ROWS, _DEPTH), torch.zeros(1 + _ROWS, _COLUMNS)
    for rows in slice(1), slice(1, None):
        ops.linear(x[rows], weight, out[rows], activation="silu" if activation else None)
    return out


def _float32_products(ops: Ops, noise: _Noise) -> Tensor:
    return _products(ops, noise, ops.pack_gated(*noise(2, _COLUMNS, _DEPTH) / 8), activation=True)


def _bfloat16_products(ops: Ops, noise: _Noise) -> Tensor:
    return _products(ops, noise, ops.pack(noise(_COLUMNS, _DEPTH).bfloat16() / 8, noise(_COLUMNS)))


def _4_bit_products(ops: Ops, noise: _Noise) -> Tensor:
    return _products(ops, noise, ops.pack(noise.codes(CodeFormat("int4", 32, symmetric=False))))


def _int8_products(ops: Ops, noise: _Noise) -> Tensor:
    return _products(ops, noise, ops.pack(noise.codes(W8A8)))


def _attention(ops: Ops, noise: _Noise) -> Tensor:
    """The last rows of a sequence that has two splits."""
    tokens, width, last = 270, 24, slice(-7, None)
    (q, k, v), positions = noise(3, tokens, width), torch.arange(tokens).int()
    table, slots = positions[None, :17], torch.zeros_like(positions)
    cache, out = ops.new_kv(17, 1, width, torch.bfloat16), torch.zeros_like(q[last])
    ops.write_kv(k, v, cache, AttentionMetadata(table, slots, positions, positions))
    rows = AttentionMetadata(table, slots[last], positions[last], positions[last])
    ops.attention(q[last], cache, rows, out, 0.5, slots[:1])
    return out


def _norms_and_rope(ops: Ops, noise: _Noise) -> Tensor:
    x, (weight, bias), (cos, sin) = noise(2, _COLUMNS), noise(2, _COLUMNS), noise(2, 2, 35)
    ops.norm(x, weight, x, 1e-5, center=True, bias=bias)
    ops.rope(x, cos, sin)
    return x


def _experts(ops: Ops, noise: _Noise) -> Tensor:
    x, each, routing = noise(2, 20), torch.zeros(4, 20), Routing.empty(2, 2, 3, ops.device)
    ops.route(x[:, :3], routing, renormalize=False)
    ops.grouped_linear(x, ops.pack_experts([*noise(3, 20, 20)]), routing, each)
    ops.weighted_sum(each, routing.weights, x)
    return x


def _recurrent_layers(ops: Ops, noise: _Noise) -> Tensor:
    x, (counts, reads, writes) = noise(2, 30), torch.tensor([[2, 0], [-1, -1], [-1, 0]]).int()
    runs = StateMetadata(counts, reads, writes)
    history = StateCache(torch.zeros(96), torch.tensor([[0, 32, 64]]), 30)
    state = StateCache(torch.zeros(100), torch.tensor([[0]]), 5 * 20)
    ops.causal_conv(x, noise(4, 30), history, runs)
    ops.delta_rule(x[:, :10], x[:, 10:], noise(2, 2), noise(2, 1), state, runs, 1.0, counts[1:])
    return x


def _log_probabilities(ops: Ops, noise: _Noise) -> Tensor:
    out, few = torch.zeros(1, 10, dtype=torch.int32), torch.tensor([3], dtype=torch.int32)
    ops.sampler.score(noise(1, 300), few, few, out)
    return out.view(torch.float32)


# With the error that each may have, beside results of about 1.
_PROBES: dict[Probe, float] = {
    _float32_products: 1e-4,
    _bfloat16_products: 1e-4,
    _4_bit_products: 1e-4,
    _int8_products: 0,
    _attention: 3e-2,  # a backend may round the scaled queries and the shares to bfloat16
    _norms_and_rope: 1e-4,
    _experts: 1e-4,
    _recurrent_layers: 1e-4,
    _log_probabilities: 1e-4,
}


def _seeded_result(probe: Probe, ops: Ops) -> Tensor:
    elsewhere = torch.get_default_device() != ops.device  # a device's context slows every call
    with ops.device if elsewhere else nullcontext():
        return probe(ops, _Noise())


def _agrees(probe: Probe, ops: Ops) -> bool:
    ours, expected = (_seeded_result(probe, each) for each in (ops, ReferenceOps()))
    return torch.allclose(ours, expected, atol=_PROBES[probe], rtol=_PROBES[probe])


def _mended(library: Library, ops: Ops) -> bool:
    """Drop wrong extensions, and say if int8 products, which alone use them, are then right."""

    def agrees_with(*extensions: str) -> bool:
        library.use_extensions(extensions)
        return _agrees(_int8_products, ops)

    present = library.extensions
    # If it is wrong without any, the fault is the backend's, and the next one may use them all.
    wrong = [name for name in present if not agrees_with(name)] if agrees_with() else []
    for name in wrong:
        log.warning("Dropped the %s kernel: its products differ from the reference.", name)
    return agrees_with(*set(present) - set(wrong))


def passes_self_check(library: Library, instruction_set: str) -> bool:
    """Whether the backend agrees with the reference, after wrong extensions are dropped."""
    ops = NativeOps(library, instruction_set)
    ops.set_threads(1)
    for probe in _PROBES:
        if not (_agrees(probe, ops) or (probe is _int8_products and _mended(library, ops))):
            what = probe.__name__.replace("_", " ").strip()
            log.warning(
                "Dropped the %s kernels: they differ from the reference in %s.", ops.name, what
            )
            return False
    return True
