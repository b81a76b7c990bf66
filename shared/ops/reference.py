"""The operations in plain torch: their definition, and the backend where no C compiler was found.

torch picks its order of summation by shape and thread count, and computes the tail of a vector
with other code than its body. So all here runs row by row, on one thread, on padded copies.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.model.activations import Activation
from shared.model.paging import PAGE_TOKENS
from shared.model.quantization.matrix import W8A8, Quantized
from shared.ops.forms import rotary_head_dim
from shared.ops.interface import AttentionMetadata, KVCache, Ops, Weight
from shared.ops.routing import Routing
from shared.ops.sampling.reference import ReferenceSamplerOps
from shared.ops.states import DeltaHeads, StateCache, StateMetadata

_BLOCK = 64  # a multiple of every unrolled vector loop in torch and its BLAS

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _padded(x: Tensor) -> Tensor:
    """A copy, filled up with zeros to whole blocks in every dimension."""
    padded = x.new_zeros([size + -size % _BLOCK for size in x.shape])
    padded[tuple(slice(size) for size in x.shape)] = x.detach()
    return padded


def _each(function: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
    return function(_padded(vector))[: len(vector)]


def _float32(weight: Weight) -> Tensor:
    """[gate and up, or just one; out; in], with the terms in the order in which they are stored."""
    if weight.scaling is None:
        return weight.data.float()
    scaling, depth = replace(weight.scaling, order=None), weight.in_features
    parts = (Quantized(codes, depth, scaling[part]) for part, codes in enumerate(weight.data))
    return torch.stack([_padded(part.widened()) for part in parts])


def integer_sums(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """x [rows, in] times W8A8 weights, as [rows, out]. Each step rounds to float32; none is fused.

    A row that holds a NaN or an infinity gives NaN in every column.
    """
    size = W8A8.group
    sums = x.new_zeros(len(x), len(codes))
    for group, terms in enumerate(functional.pad(x, (0, -x.shape[1] % size)).split(size, 1)):
        top = terms.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
        limit = torch.full_like(top, 127)  # torch would multiply a plain number by a reciprocal
        inputs, input_scale = (terms * (limit / top)).round(), top / limit + (top - top)
        weights = codes[:, group * size :][:, :size] - 128.0
        exact = inputs @ weights.T  # integers under 2 ** 20, in any order
        sums += exact * input_scale * scales[:, group].float()
    return sums


def _row_sums(x: Tensor, weight: Weight) -> Iterable[Tensor]:
    """For each row, [gate and up, or just one; out in whole blocks]."""
    scaling = weight.scaling
    if scaling and scaling.order is not None:
        x = x[:, scaling.order]
    if scaling and scaling.encoding == W8A8:
        parts = [integer_sums(x, *part) for part in zip(weight.data, scaling.scales, strict=True)]
        return functional.pad(torch.stack(parts, 1), (0, -weight.out_features % _BLOCK))
    matrices = _float32(weight)
    return (torch.mv(matrices.flatten(0, 1), _padded(row)).view(len(matrices), -1) for row in x)


def _with_states(cache: StateCache, runs: StateMetadata) -> Iterator[tuple[int, Tensor]]:
    """Each row of each run, and its state [pieces, floats], for the caller to update."""

    def places(entry: int) -> Tensor:
        return cache.offsets[entry, :, None] + torch.arange(cache.floats)

    reads, writes = runs.reads.tolist(), runs.writes.tolist()
    for first in runs.counts.nonzero().flatten().tolist():
        state = torch.zeros(cache.offsets.shape[1], cache.floats)
        if reads[first] >= 0:
            state = cache.memory[places(reads[first])]
        for row in range(first, first + int(runs.counts[first])):
            yield row, state
            if writes[row] >= 0:
                cache.memory[places(writes[row])] = state


class ReferenceOps(Ops):
    name = "reference"
    sampler = ReferenceSamplerOps()

    def __init__(self) -> None:
        torch_build = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
        code = Path(__file__).read_bytes() + torch_build.encode()
        self.build = hashlib.sha256(code).hexdigest()[:16]

    def set_threads(self, count: int | None) -> None:
        """One thread, whatever is asked: a second would change the bits."""

    def _lay_out(self, experts: list[list[Tensor]]) -> Tensor:
        return torch.stack([torch.stack(list(map(_padded, parts))) for parts in experts])

    def _lay_out_biases(self, biases: Tensor) -> Tensor:
        return torch.stack(list(map(_padded, biases)))

    @_one_thread()
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        for i, sums in enumerate(_row_sums(x, weight)):
            if weight.bias is not None:
                sums += weight.bias
            y = _ACTIVATIONS[activation](sums[0])
            y = (y * sums[1] if weight.gated else y)[: weight.out_features]
            out[i] = y if residual is None else y + residual[i]

    @_one_thread()
    def route(
        self, logits: Tensor, routing: Routing, renormalize: bool, scales: Tensor | None = None
    ) -> None:
        for i, row in enumerate(logits):
            ranked = row.where(~row.isnan(), torch.inf).argsort(descending=True, stable=True)
            chosen = ranked[: routing.experts.shape[1]].sort().values
            routing.experts[i] = chosen
            routing.weights[i] = row[chosen].softmax(0) if renormalize else row.softmax(0)[chosen]
        if scales is not None:
            routing.weights.mul_(scales[routing.experts])
        experts = routing.experts.flatten()
        routing.order.copy_(experts.argsort(stable=True))
        routing.counts.copy_(experts.bincount(minlength=len(routing.counts)))

    def grouped_linear(
        self,
        x: Tensor,
        weight: Weight,
        routing: Routing,
        out: Tensor,
        activation: Activation | None = None,
    ) -> None:
        for expert, pairs in enumerate(routing.order.split(routing.counts.tolist())):
            if len(pairs):
                own, result = weight.expert(expert), out[pairs]
                self.linear(x[pairs // (len(out) // len(x))], own, result, None, activation)
                out[pairs] = result

    def weighted_sum(
        self, x: Tensor, weights: Tensor, out: Tensor, residual: Tensor | None = None
    ) -> None:
        terms = x.unflatten(0, weights.shape) * weights[:, :, None]
        y = functools.reduce(torch.add, terms.unbind(1))
        out.copy_(y if residual is None else y + residual)

    def embed(
        self, table: Tensor, tokens: Tensor, rows: AttentionMetadata, out: Tensor, scale: float
    ) -> None:
        real = rows.slots >= 0
        out.zero_()
        out[real] = table[tokens[rows.slots[real], rows.positions[real]]].float() * scale

    def rope_angles(
        self,
        positions: Tensor,
        axes: Tensor,
        frequencies: Tensor,
        gain: float,
        cos: Tensor,
        sin: Tensor,
    ) -> None:
        angles = (positions[axes].T.float() * frequencies).double().numpy()
        for out, function in (cos, np.cos), (sin, np.sin):
            out.copy_(torch.from_numpy(function(angles)).float() * gain)

    @_one_thread()
    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        eps: float,
        *,
        center: bool = False,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        def normalise(head: Tensor) -> Tensor:
            head = head - head.mean() if center else head
            head = head * torch.rsqrt((head * head).mean() + eps) * weight
            return head if bias is None else head + bias

        for i, row in enumerate(x):
            y = torch.cat([normalise(head) for head in row.split(len(weight))])
            out[i] = y if residual is None else y + residual[i]

    @_one_thread()
    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        for row, own in zip(x, gates, strict=True):
            row *= _each(_ACTIVATIONS[activation], own)

    @_one_thread()
    def soft_cap(self, x: Tensor, cap: float) -> None:
        for row in x:
            row.copy_(_each(torch.tanh, row / cap) * cap)

    @_one_thread()
    def causal_conv(
        self, x: Tensor, weight: Tensor, cache: StateCache, runs: StateMetadata
    ) -> None:
        for i, state in _with_states(cache, runs):
            inputs = torch.cat([state, x[i, None]])
            x[i] = _each(functional.silu, functools.reduce(torch.add, inputs * weight))
            state.copy_(inputs[1:])

    @_one_thread()
    def delta_rule(
        self,
        qk: Tensor,
        v: Tensor,
        gates: Tensor,
        decay: Tensor,
        cache: StateCache,
        runs: StateMetadata,
        scale: float,
        key_head_of: Tensor,
    ) -> None:
        def read(state: Tensor, keys: Tensor) -> Tensor:
            return functools.reduce(torch.add, (keys[:, :, None] * state).unbind(1))

        heads, _, key_dim, value_dim = DeltaHeads.of(qk, v, cache)
        rates = _each(torch.exp, decay[0])
        for i, pieces in _with_states(cache, runs):
            (q, k), (b, a) = qk[i].view(2, -1, key_dim)[:, key_head_of], gates[i].chunk(2)
            state = pieces.view(heads, key_dim, value_dim)
            decays = _each(torch.exp, -rates * _each(functional.softplus, a + decay[1]))
            state *= decays[:, None, None]
            delta = (v[i].view(heads, -1) - read(state, k)) * _each(torch.sigmoid, b)[:, None]
            state += k[:, :, None] * delta[:, None]
            v[i] = read(state, q).flatten() * scale

    def new_kv(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        data = torch.empty(pages, PAGE_TOKENS, 2, kv_heads, head_dim, dtype=dtype)
        return KVCache(data, kv_heads, head_dim)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int | None = None) -> None:
        turned = x.unflatten(1, (-1, rotary_head_dim(cos, head_dim)))[:, :, : 2 * cos.shape[1]]
        (low, high), cos, sin = turned.chunk(2, 2), cos[:, None], sin[:, None]
        turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], 2))

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata) -> None:
        real = rows.slots >= 0
        positions = rows.positions[real]
        pages = rows.page_table[rows.slots[real], positions // PAGE_TOKENS]
        pairs = torch.stack([k[real], v[real]], 1).unflatten(2, (cache.kv_heads, cache.head_dim))
        cache.data[pages, positions % PAGE_TOKENS] = pairs.to(cache.data.dtype)

    @_one_thread()
    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        rows: AttentionMetadata,
        out: Tensor,
        scale: float,
        kv_head_of: Tensor,
        window: int | None = None,
    ) -> None:
        def fresh(x: Tensor) -> Tensor:  # BLAS also looks at strides and alignment
            return torch.empty(x.shape).copy_(x)

        for i, row in enumerate(q):
            if rows.slots[i] < 0:
                out[i] = 0
                continue
            first = 0 if window is None else max(0, int(rows.positions[i]) - window + 1)
            seen = torch.arange(first, int(rows.last_visible[i]) + 1)
            pages = rows.page_table[int(rows.slots[i]), seen // PAGE_TOKENS]
            keys, values = cache.data[pages, seen % PAGE_TOKENS].permute(1, 2, 0, 3)
            heads = []
            for query, head in zip(row.split(cache.head_dim), kv_head_of.tolist(), strict=True):
                shares = torch.softmax(torch.mv(fresh(keys[head]), query * scale), 0)
                heads.append(shares @ fresh(values[head]))
            out[i] = torch.cat(heads)
