"""A mixture of experts: a router picks a few gated MLPs for each row, and weighs their outputs.

Every tensor rank routes for itself and holds a share of each expert's columns, so the ranks' loads
are equal under any routing, and nothing is summed across them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from decoder_service.models.feed_forwards.dense import DenseMLP
from decoder_service.models.spec import ExpertNames, ModelSpec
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

    from shared.model.quantization.matrix import Matrix


_SHARED_GATE = "mlp.shared_expert_gate.weight"


def _stacked(router: str, gate_up: str, down: str, transposed: bool = False) -> ExpertNames:
    return ExpertNames(router, gate_up, gate_up, down, transposed)


_LAYOUTS = (
    # As Qwen3, Qwen3-VL and Granite were published.
    ExpertNames(
        "mlp.gate.weight",
        "mlp.experts.{}.gate_proj.weight",
        "mlp.experts.{}.up_proj.weight",
        "mlp.experts.{}.down_proj.weight",
    ),
    _stacked("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj", True),
    _stacked(
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
    ),
    # As transformers 5 holds them.
    _stacked("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    _stacked(
        "block_sparse_moe.router.weight",
        "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.experts.down_proj",
    ),
    # Gemma 4, as published and as the tools that quantise it write it.
    *(
        ExpertNames("router.proj.weight", gate, up, down, scales="router.per_expert_scale")
        for gate, up, down in (
            ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
            (f"experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")),
        )
    ),
)


def find_layout(spec: ModelSpec, shape_of: Callable[[str], tuple[int, ...] | None]) -> ExpertNames:
    """The one that best fits a layer, for whose tensors `shape_of` gives a shape.

    One of an expert's two matrices may be square, but never both: so together they tell whether
    they are transposed.
    """

    def fit(names: ExpertNames) -> int:
        shapes = _routed_shapes(spec, names)
        found = {name.format(0): shape_of(name.format(0)) for name in (names.gate, names.down)}
        # The last dimension may be packed.
        return sum(1 + (own[:-1] == shapes[name][:-1]) for name, own in found.items() if own)

    return max(_LAYOUTS, key=fit)


def _routed_shapes(spec: ModelSpec, names: ExpertNames) -> Shapes:
    assert spec.experts is not None
    count, size, hidden = spec.experts.count, spec.experts.size, spec.hidden_size
    outputs = size * (2 if names.gate == names.up else 1)
    shapes: Shapes = {names.router: (count, hidden)}
    if names.scales:
        shapes[names.scales] = (count,)
    for name, shape in {
        names.gate: (outputs, hidden),
        names.up: (outputs, hidden),
        names.down: (hidden, size),
    }.items():
        if names.stacked:
            shapes[name] = count, *(shape[::-1] if names.transposed else shape)
        else:
            shapes |= {name.format(expert): shape for expert in range(count)}
    return shapes


class Experts(Sublayer):
    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        assert spec.experts is not None and spec.expert_names is not None
        shared = DenseMLP.weight_shapes(spec) if spec.experts.shared else {}
        if spec.experts.shared_gate:
            shared[_SHARED_GATE] = 1, spec.hidden_size
        return _routed_shapes(spec, spec.expert_names) | shared

    def __init__(self, reader: LayerReader) -> None:
        spec, shard, ops, names = reader.spec, reader.shard, reader.ops, reader.spec.expert_names
        assert spec.experts is not None and names is not None
        self._spec, self._experts = spec, spec.experts
        self._columns = shard.columns(spec.experts.size)

        def matrices(name: str, *parts: slice) -> "list[Sequence[Matrix]]":
            """For each of `parts`, those rows of each expert's [out, in]."""
            one_by_one = (reader.matrices(name.format(i))[0] for i in range(self._experts.count))
            experts = reader.matrices(name, names.transposed) if names.stacked else one_by_one
            cut = [[reader.served(expert[rows]) for rows in parts] for expert in experts]
            return list(zip(*cut, strict=True))

        own, size = self._columns.own, self._experts.size
        if names.gate == names.up:
            gates, ups = matrices(names.gate, own, slice(size + own.start, size + own.stop))
        else:
            [gates], [ups] = matrices(names.gate, own), matrices(names.up, own)
        self._gate_up = ops.pack_experts(gates, ups)
        del gates, ups  # or they would come on top of the next
        self._down = ops.pack_experts(*matrices(names.down, shard.columns(spec.hidden_size).own))
        self._router = ops.pack(reader.tensor(names.router))
        self._scales = reader.floats((names.scales, slice(None))) if names.scales else None
        self._shared = DenseMLP(reader) if spec.experts.shared else None
        self._gate = ops.pack(reader.tensor(_SHARED_GATE)) if spec.experts.shared_gate else None

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._router.tensors, *self._gate_up.tensors, *self._down.tensors)
        if self._scales is not None:
            yield self._scales
        if self._shared:
            yield from self._shared.tensors()
        if self._gate:
            yield from self._gate.tensors

    def buffers(self) -> dict[str, BufferShape]:
        experts = self._experts
        return {
            "router logits": BufferShape(experts.count),
            "experts gated": BufferShape(experts.chosen * experts.size, operand=True),
            "experts down": BufferShape(experts.chosen * self._down.out_features),
            **(self._shared.buffers() if self._shared else {}),
        }

    def calls(
        self,
        batch: ForwardBatch,
        cache: None,
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        ops, buffers = batch.ops, batch.buffers
        if self._shared and self._gate:  # in buffers that the routed ones need only later
            weight = buffers["router logits"][:, :1]
            shared = buffers["experts down"][:, : self._down.out_features]
            yield partial(ops.linear, x, self._gate, weight, activation="sigmoid")
            yield from self._shared.calls(batch, None, x, shared, None)
            yield partial(ops.weighted_sum, shared, weight, out, residual)
            residual = out
        elif self._shared:
            yield from self._shared.calls(batch, None, x, out, residual)
            residual = out
        yield from self.routing_calls(batch, x)
        yield from self.routed_calls(batch, x, out, residual)

    def routing_calls(self, batch: ForwardBatch, x: "Tensor") -> Iterator[Call]:
        ops, routing, logits = batch.ops, batch.routing, batch.buffers["router logits"]
        assert routing is not None
        yield partial(ops.linear, x, self._router, logits)
        yield partial(ops.route, logits, routing, self._experts.renormalize, self._scales)

    def routed_calls(
        self, batch: ForwardBatch, x: "Tensor", out: "Tensor", residual: "Tensor | None"
    ) -> Iterator[Call]:
        ops, routing = batch.ops, batch.routing
        assert routing is not None
        # These two have a row for each pair of a row and an expert.
        gated = batch.buffers["experts gated"].view(-1, self._experts.size)
        down = batch.buffers["experts down"].view(-1, self._down.out_features)
        own = gated[:, self._columns.own]
        yield partial(ops.grouped_linear, x, self._gate_up, routing, own, self._spec.activation)
        yield AllGather(gated, self._columns)
        yield partial(ops.grouped_linear, gated, self._down, routing, down)
        yield partial(ops.weighted_sum, down, routing.weights, out, residual)
