"""Grouped-query attention with rotary positions, over a paged KV cache. Ranks divide its heads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from decoder_service.models.cache.shapes import KVShape, SharedKV
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from decoder_service.models.sublayer import (
    AllGather,
    BufferShape,
    Call,
    ForwardBatch,
    LayerReader,
    Shapes,
    Sublayer,
    linear_shapes,
)

if TYPE_CHECKING:
    from torch import Tensor

    from shared.ops import KVCache

_Q, _K, _V, _OUTPUT = (f"self_attn.{name}_proj" for name in "qkvo")
_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"


def _kv_projections(spec: ModelSpec) -> tuple[str, ...]:
    if spec.kv_layer is not None:
        return ()
    return (_K,) if spec.keys_are_values else (_K, _V)


def _head_norms(spec: ModelSpec) -> tuple[str, ...]:
    return _HEAD_NORMS[: 1 + (spec.kv_layer is None)] if spec.head_norms else ()


class Attention(Sublayer):
    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        hidden = spec.hidden_size
        shapes = linear_shapes(_Q, queries * (1 + spec.attention_gate), hidden, spec.qkv_bias)
        for name in _kv_projections(spec):
            shapes |= linear_shapes(name, keys, hidden, spec.qkv_bias)
        shapes |= linear_shapes(_OUTPUT, hidden, queries, spec.output_bias)
        return shapes | {f"{name}.weight": (spec.head_dim,) for name in _head_norms(spec)}

    def __init__(self, reader: LayerReader) -> None:
        spec, shard, ops = reader.spec, reader.shard, reader.ops
        heads, kv_heads = shard.heads(spec), shard.kv_heads(spec)
        gates = heads if spec.attention_gate else range(0)
        self._spec, self._window = spec, spec.windows[reader.index]
        self._columns = shard.columns(spec.heads, spec.head_dim)
        written = kv_heads if spec.kv_layer is None else range(0)
        self._widths = [len(part) * spec.head_dim for part in (heads, written, written, gates)]
        group = spec.heads // spec.kv_heads
        self._kv_head_of = reader.indices([head // group - kv_heads.start for head in heads])

        keys = slice(kv_heads.start * spec.head_dim, kv_heads.stop * spec.head_dim)
        parts = [(_Q, self._columns.own), *((name, keys) for name in _kv_projections(spec))]
        if gates:  # each head's query is followed by its gate
            dim = spec.head_dim
            both = [
                (_Q, slice(i * dim, (i + 1) * dim)) for i in range(2 * heads.start, 2 * heads.stop)
            ]
            parts = [*both[::2], *parts[1:], *both[1::2]]
        self._qkv = ops.pack(*reader.linear(*parts))
        self._output = ops.pack(*reader.linear((_OUTPUT, shard.columns(spec.hidden_size).own)))
        self._head_norms = list(map(reader.norm, _head_norms(spec)))
        if spec.value_norm and written:
            self._head_norms.append(self._head_norms[0].new_ones(spec.head_dim))

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._qkv.tensors, *self._output.tensors, *self._head_norms, self._kv_head_of)

    def buffers(self) -> dict[str, BufferShape]:
        return {
            "qkv": BufferShape(sum(self._widths)),
            "attended": BufferShape(self._spec.heads * self._spec.head_dim, operand=True),
        }

    @staticmethod
    def cache_shape(spec: ModelSpec, shard: Shard, index: int) -> KVShape | SharedKV:
        if spec.kv_layer is not None:
            return SharedKV(spec.kv_layer)
        return KVShape(len(shard.kv_heads(spec)), spec.head_dim, spec.windows[index])

    def calls(
        self,
        batch: ForwardBatch,
        cache: "KVCache",
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        spec, ops, rows = self._spec, batch.ops, batch.metadata
        qkv, attended = batch.buffers["qkv"], batch.buffers["attended"]
        q, k, v, gates = qkv.split(self._widths, dim=1)
        cos, sin = batch.angles[-1 if self._window else 0]
        own, scale = attended[:, self._columns.own], spec.attention_scale
        if spec.spans_need_window and not self._window:
            rows = replace(rows, last_visible=rows.positions)

        yield partial(ops.linear, x, self._qkv, qkv[:, : self._qkv.out_features])
        sources = q, k, k if spec.keys_are_values else v
        norms = list(zip(sources, self._head_norms, (q, k, v), strict=False))
        for source, weight, heads in reversed(norms):  # the values first, while k is as it came
            yield partial(ops.norm, source, weight, heads, spec.norm_eps)
        if spec.kv_layer is None:
            yield partial(ops.rope_kv, q, k, v, cos, sin, cache, rows)
            if batch.gather_kv:
                kv = qkv[:, q.shape[1] : sum(self._widths[:3])]
                yield from batch.gather_kv(kv, cache, rows.page_table)
        else:
            yield partial(ops.rope, q, cos, sin, spec.head_dim)
        yield partial(ops.attention, q, cache, rows, own, scale, self._kv_head_of, self._window)
        if spec.attention_gate:
            yield partial(ops.gate, own, gates, "sigmoid")
        yield AllGather(attended, self._columns)
        yield partial(ops.linear, attended, self._output, out, residual)
