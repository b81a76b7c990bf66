"""A dense MLP beside a mixture of experts, each between norms of its own, as in Gemma 4.

hidden += norm(norm(dense(norm(hidden))) + norm(experts(norm(hidden))))
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from decoder_service.models.feed_forwards.dense import DenseMLP
from decoder_service.models.feed_forwards.experts import Experts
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
from shared.model.elementary import inverse_root

if TYPE_CHECKING:
    from torch import Tensor

# Around the dense MLP, around the experts, and of their sum.
_NORMS = (
    *("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
    *("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
    "post_feedforward_layernorm",
)
_ROUTER_NORM = "router.scale"


class DenseAndExperts(Sublayer):
    own_norms = True

    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        vectors = _ROUTER_NORM, *(f"{name}.weight" for name in _NORMS)
        shapes = DenseMLP.weight_shapes(spec) | Experts.weight_shapes(spec)
        return shapes | dict.fromkeys(vectors, (spec.hidden_size,))

    def __init__(self, reader: LayerReader) -> None:
        hidden = reader.spec.hidden_size
        self._spec, self._columns = reader.spec, reader.shard.columns(hidden)
        self._dense, self._experts = DenseMLP(reader), Experts(reader)
        self._norms = list(map(reader.norm, _NORMS))
        self._router_norm = reader.floats((_ROUTER_NORM, slice(None))) * inverse_root(hidden)

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._dense.tensors(), *self._experts.tensors())
        yield from (*self._norms, self._router_norm)

    def buffers(self) -> dict[str, BufferShape]:
        own = {"mixed": BufferShape(self._spec.hidden_size)}
        return self._dense.buffers() | self._experts.buffers() | own

    def calls(
        self,
        batch: ForwardBatch,
        cache: None,
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        norm, own = partial(batch.ops.norm, eps=self._spec.norm_eps), self._columns.own
        normed, dense, mixed = (batch.buffers[name] for name in ("normed", "projected", "mixed"))
        before_dense, after_dense, before_experts, after_experts, after_both = self._norms

        yield partial(norm, x, before_dense, normed)
        yield from self._dense.calls(batch, None, normed, dense[:, own], None)
        yield AllGather(dense, self._columns)
        yield partial(norm, dense, after_dense, dense)

        yield partial(norm, x, self._router_norm, normed)
        yield from self._experts.routing_calls(batch, normed)
        yield partial(norm, x, before_experts, normed)
        yield from self._experts.routed_calls(batch, normed, mixed[:, own], None)
        yield AllGather(mixed, self._columns)
        yield partial(norm, mixed, after_experts, mixed, residual=dense)
        yield partial(norm, mixed, after_both, out, residual=residual)
