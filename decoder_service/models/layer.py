"""A layer: a mixer and then a feed-forward, each between its norms and around a residual.

hidden += output_norm(sublayer(input_norm(hidden)))   most families have no output norms
"""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from decoder_service.models import feed_forwards, mixers
from decoder_service.models.cache.shapes import CacheShape
from decoder_service.models.feed_forwards.per_layer import PerLayerEmbedding, PerLayerGate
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
)

if TYPE_CHECKING:
    from torch import Tensor

# The input norm and the output norm of the mixer, and of the feed-forward.
_PRE_NORMS = ("input_layernorm",), ("post_attention_layernorm",)
_SANDWICH_NORMS = (
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_SCALE = "layer_scalar"


class _SublayerSpec(NamedTuple):
    kind: type[Sublayer]
    norms: tuple[str, ...]


def _specs(spec: ModelSpec, index: int) -> Iterator[_SublayerSpec]:
    kinds = mixers.KINDS[spec.mixers[index]], feed_forwards.KINDS[spec.feed_forwards[index]]
    for kind, norms in zip(
        kinds, _SANDWICH_NORMS if spec.output_norms else _PRE_NORMS, strict=True
    ):
        yield _SublayerSpec(kind, () if kind.own_norms else norms)
    if spec.per_layer:
        yield _SublayerSpec(PerLayerGate, ())


def weight_shapes(spec: ModelSpec) -> Shapes:
    """Every tensor that the decoder reads, by its name in the checkpoint."""
    prefix, table, vector = (
        spec.weight_prefix,
        (spec.vocab_size, spec.hidden_size),
        spec.hidden_size,
    )
    shapes: Shapes = {f"{prefix}embed_tokens.weight": table, f"{prefix}norm.weight": (vector,)}
    if spec.per_layer:
        shapes |= {prefix + name: s for name, s in PerLayerEmbedding.weight_shapes(spec).items()}
    for index in range(spec.layers):
        own: Shapes = {_SCALE: (1,)} if spec.layer_scales else {}
        for kind, norms in _specs(spec, index):
            own |= kind.weight_shapes(spec.of_layer(index))
            own |= {f"{name}.weight": (vector,) for name in norms}
        shapes |= {f"{prefix}layers.{index}.{name}": shape for name, shape in own.items()}
    return shapes | {spec.head_weight: table}


def cache_shapes(spec: ModelSpec, shard: Shard) -> dict[int, CacheShape]:
    """What each of a rank's layers caches, by its index."""
    return {
        i: mixers.KINDS[spec.mixers[i]].cache_shape(spec.of_layer(i), shard, i)
        for i in shard.layers(spec)
    }


class Layer:
    def __init__(self, reader: LayerReader) -> None:
        self.index, self._spec = reader.index, reader.spec
        self._columns = reader.shard.columns(reader.spec.hidden_size)
        specs = list(_specs(reader.spec, reader.index))
        self._sublayers = [kind(reader) for kind, _ in specs]
        self._norms = [list(map(reader.norm, names)) for _, names in specs]
        self._scale = reader.floats((_SCALE, slice(None))) if reader.spec.layer_scales else None

    def tensors(self) -> "Iterator[Tensor]":
        for sublayer, norms in zip(self._sublayers, self._norms, strict=True):
            yield from (*sublayer.tensors(), *norms)
        if self._scale is not None:
            yield self._scale

    def buffers(self) -> dict[str, BufferShape]:
        shapes = {"normed": BufferShape(self._spec.hidden_size, operand=True)}
        if self._spec.output_norms:
            shapes["projected"] = BufferShape(self._spec.hidden_size)
        for sublayer in self._sublayers:
            shapes |= sublayer.buffers()
        return shapes

    def calls(self, batch: ForwardBatch, mixer_cache: object, hidden: "Tensor") -> Iterator[Call]:
        """Update `hidden` in place."""
        ops, eps, own = batch.ops, self._spec.norm_eps, self._columns.own
        normed = batch.buffers["normed"]
        for sublayer, norms, cache in zip_longest(self._sublayers, self._norms, [mixer_cache]):
            if sublayer.own_norms:
                yield from sublayer.calls(batch, cache, hidden, hidden, hidden)
                continue
            yield partial(ops.norm, hidden, norms[0], normed, self._spec.hidden_eps)
            if self._spec.output_norms:
                projected = batch.buffers["projected"]
                yield from sublayer.calls(batch, cache, normed, projected[:, own], None)
                yield AllGather(projected, self._columns)
                yield partial(ops.norm, projected, norms[1], hidden, eps, residual=hidden)
            else:
                yield from sublayer.calls(batch, cache, normed, hidden[:, own], hidden[:, own])
                yield AllGather(hidden, self._columns)
        if self._scale is not None:
            yield partial(ops.weighted_sum, hidden, self._scale.expand(len(hidden), 1), hidden)
