"""A gated MLP: down(activation(gate(x)) * up(x)). Ranks divide the columns of each product."""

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
    linear_shapes,
)

if TYPE_CHECKING:
    from torch import Tensor


class DenseMLP(Sublayer):
    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        names = spec.mlp_names
        outputs = spec.mlp_size * (2 if names.gate == names.up else 1)
        return {
            **linear_shapes(names.gate, outputs, spec.hidden_size, spec.mlp_bias),
            **linear_shapes(names.up, outputs, spec.hidden_size, spec.mlp_bias),
            **linear_shapes(names.down, spec.hidden_size, spec.mlp_size, spec.mlp_bias),
        }

    def __init__(self, reader: LayerReader) -> None:
        spec, shard, ops = reader.spec, reader.shard, reader.ops
        self._spec, self._columns = spec, shard.columns(spec.mlp_size)
        names, own = spec.mlp_names, self._columns.own
        first_up = spec.mlp_size if names.gate == names.up else 0
        gate, gate_bias = reader.linear((names.gate, own))
        up, up_bias = reader.linear((names.up, slice(first_up + own.start, first_up + own.stop)))
        self._gate_up = ops.pack_gated(gate, up, gate_bias, up_bias)
        self._down = ops.pack(*reader.linear((names.down, shard.columns(spec.hidden_size).own)))

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._gate_up.tensors, *self._down.tensors)

    def buffers(self) -> dict[str, BufferShape]:
        return {"gated": BufferShape(self._spec.mlp_size, operand=True)}

    def calls(
        self,
        batch: ForwardBatch,
        cache: None,
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        ops, gated = batch.ops, batch.buffers["gated"]
        own = gated[:, self._columns.own]
        yield partial(ops.linear, x, self._gate_up, own, activation=self._spec.activation)
        yield AllGather(gated, self._columns)
        yield partial(ops.linear, gated, self._down, out, residual)
