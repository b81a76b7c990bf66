"""Per-layer embeddings: each layer has an input of its own for each token, as in Gemma 4 E2B.

inputs = (table[token] + norm(projection(embedding))) / sqrt(2)        for all layers at once
hidden += norm(down(activation(gate(hidden)) * inputs[layer]))        after a layer's feed-forward
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from decoder_service.models.spec import ModelSpec
from decoder_service.models.sublayer import (
    AllGather,
    BufferShape,
    Call,
    ForwardBatch,
    LayerReader,
    Shapes,
    Sublayer,
)

if TYPE_CHECKING:
    from torch import Tensor

_TABLE = "embed_tokens_per_layer.weight"
_PROJECTION, _PROJECTION_NORM = "per_layer_model_projection", "per_layer_projection_norm"
_GATE, _DOWN, _NORM = "per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"


def _width(spec: ModelSpec) -> int:
    assert spec.per_layer is not None
    return spec.per_layer.width


class PerLayerEmbedding:
    """Fills the buffer "layer inputs". Ranks divide the layers, so each norm has a whole input."""

    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        """By their names within the language model."""
        assert spec.per_layer is not None
        width = spec.layers * _width(spec)
        return {
            _TABLE: (spec.per_layer.vocab_size, width),
            f"{_PROJECTION}.weight": (width, spec.hidden_size),
            f"{_PROJECTION_NORM}.weight": (_width(spec),),
        }

    def __init__(self, reader: LayerReader, table: "Tensor | None" = None) -> None:
        """It reads into `table`, if given one: that may be half of the model, and not fit twice."""
        spec, ops = reader.spec, reader.ops
        assert spec.per_layer is not None
        self._spec, self._columns = spec, reader.shard.columns(spec.layers, _width(spec))
        stored = reader.tensor(_TABLE)[:, self._columns.own]
        self.table = stored.new_empty(stored.shape, device=ops.device) if table is None else table
        self.table.copy_(stored)
        if spec.per_layer.media_token is not None:
            self.table[spec.per_layer.media_token] = self.table[spec.per_layer.pad_token]
        # The first factor is rounded to the dtype, as it was in training.
        self._scale = stored.new_tensor(math.sqrt(_width(spec))).item() * math.sqrt(0.5)
        self._projection = ops.pack(*reader.linear((_PROJECTION, self._columns.own)))
        self._norm = reader.norm(_PROJECTION_NORM) * math.sqrt(0.5)

    def tensors(self) -> "Iterator[Tensor]":
        yield from (self.table, *self._projection.tensors, self._norm)

    def buffers(self) -> dict[str, BufferShape]:
        return {
            "layer inputs": BufferShape(self._spec.layers * _width(self._spec)),
            "layer projections": BufferShape(self._projection.out_features),
        }

    def calls(self, batch: ForwardBatch, tokens: "Tensor", embedded: "Tensor") -> Iterator[Call]:
        """`embedded` is the hidden state before the first layer, with the rows of any media."""
        ops, spec, inputs = batch.ops, self._spec, batch.buffers["layer inputs"]
        own, projected = inputs[:, self._columns.own], batch.buffers["layer projections"]
        eps = spec.norm_eps * spec.hidden_size  # as if `projected` were divided by that one's root
        yield partial(ops.embed, self.table, tokens, batch.metadata, own, self._scale)
        yield partial(ops.linear, embedded, self._projection, projected)
        yield partial(ops.norm, projected, self._norm, own, eps, residual=own)
        yield AllGather(inputs, self._columns)


class PerLayerGate(Sublayer):
    """Its gate is so narrow that every rank computes all of it, which saves a gather."""

    own_norms = True

    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        return {
            f"{_GATE}.weight": (_width(spec), spec.hidden_size),
            f"{_DOWN}.weight": (spec.hidden_size, _width(spec)),
            f"{_NORM}.weight": (spec.hidden_size,),
        }

    def __init__(self, reader: LayerReader) -> None:
        spec, ops, width = reader.spec, reader.ops, _width(reader.spec)
        self._spec, self._columns = spec, reader.shard.columns(spec.hidden_size)
        self._input = slice(reader.index * width, (reader.index + 1) * width)
        self._gate = ops.pack(*reader.linear((_GATE, slice(0, width))))
        self._down = ops.pack(*reader.linear((_DOWN, self._columns.own)))
        self._norm = reader.norm(_NORM)

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._gate.tensors, *self._down.tensors, self._norm)

    def buffers(self) -> dict[str, BufferShape]:
        return {
            "layer inputs": BufferShape(self._input.stop),
            "layer gates": BufferShape(_width(self._spec)),
        }

    def calls(
        self,
        batch: ForwardBatch,
        cache: None,
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        ops, inputs = batch.ops, batch.buffers["layer inputs"][:, self._input]
        gates, projected = batch.buffers["layer gates"], batch.buffers["projected"]
        yield partial(ops.linear, x, self._gate, gates)
        yield partial(ops.gate, inputs, gates, self._spec.activation)
        yield partial(ops.linear, inputs, self._down, projected[:, self._columns.own])
        yield AllGather(projected, self._columns)
        yield partial(ops.norm, projected, self._norm, out, self._spec.norm_eps, residual=residual)
