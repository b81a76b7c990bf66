"""Reads one rank's share of a checkpoint, and packs it for the kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from decoder_service.models.feed_forwards.per_layer import PerLayerEmbedding
from decoder_service.models.layer import Layer, weight_shapes
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from shared import heap
from shared.model.quantization.layouts import QuantizedTensor, check_weight, naming
from shared.model.quantization.matrix import Matrix, concatenate, quantize
from shared.ops import Ops, Weight

Source = Callable[[str], Tensor | QuantizedTensor]  # by the weight's name in the checkpoint


@dataclass(frozen=True, slots=True)
class Head:
    norm: Tensor
    output: Weight

    def tensors(self) -> tuple[Tensor, ...]:
        return self.norm, *self.output.tensors


@dataclass(frozen=True, slots=True)
class Weights:
    """Every matrix holds only the output columns that are this rank's."""

    dtype: torch.dtype
    quantization: str | None  # what was done to the checkpoint's floats
    embedding: Tensor | None  # on the first stage
    layers: tuple[Layer, ...]
    head: Head | None  # on the last
    per_layer: PerLayerEmbedding | None = None

    def tensors(self) -> Iterator[Tensor]:
        """All the memory that they hold."""
        if self.embedding is not None:
            yield self.embedding
        for layer in self.layers:
            yield from layer.tensors()
        if self.head is not None:
            yield from self.head.tensors()
        if self.per_layer is not None:
            yield from self.per_layer.tensors()


@dataclass
class _Reader:
    """A `LayerReader`, for the tensors whose names begin with `prefix`."""

    read: Callable[[str], Tensor | QuantizedTensor | None]  # None: the model has no such tensor
    dtype: torch.dtype
    quantization: str | None
    spec: ModelSpec
    shard: Shard
    ops: Ops
    prefix: str = ""
    index: int = -1

    def tensor(self, name: str) -> Tensor:
        return self._stored(name).to(self.dtype)

    def matrices(self, name: str, transposed: bool = False) -> Sequence[Matrix]:
        tensor = self.read(self.prefix + name)
        assert tensor is not None, name
        if isinstance(tensor, Tensor):
            tensor = tensor.to(self.dtype)
            return (tensor.mT if transposed else tensor).unbind() if tensor.ndim > 2 else [tensor]
        with naming(self.prefix + name):
            return tensor.matrices(self.dtype, transposed)

    def served(self, matrix: Matrix) -> Matrix:
        return quantize(matrix) if self.quantization and isinstance(matrix, Tensor) else matrix

    def floats(self, *parts: tuple[str, slice]) -> Tensor:
        joined = torch.cat([self._stored(name)[rows].float() for name, rows in parts])
        return joined.to(self.ops.device)

    def norm(self, name: str) -> Tensor:
        return (self.tensor(f"{name}.weight").float() + self.spec.norm_offset).to(self.ops.device)

    def linear(
        self, *parts: tuple[str, slice], as_stored: bool = False
    ) -> tuple[Matrix, Tensor | None]:
        whole = {name: self.matrices(f"{name}.weight")[0] for name in dict(parts)}
        weight = concatenate([whole[name][outputs] for name, outputs in parts])
        biases = [
            bias[outputs].to(self.dtype)
            for name, outputs in parts
            if isinstance(bias := self.read(f"{self.prefix}{name}.bias"), Tensor)
        ]
        return weight if as_stored else self.served(weight), torch.cat(biases) if biases else None

    def indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)

    def _stored(self, name: str) -> Tensor:
        tensor = self.read(self.prefix + name)
        assert tensor is not None, name
        return tensor if isinstance(tensor, Tensor) else tensor.widened()


def load_weights(
    source: Source,
    spec: ModelSpec,
    shard: Shard,
    dtype: torch.dtype,
    ops: Ops,
    quantization: str | None = None,
) -> Weights:
    reader = _reader(source, spec, shard, dtype, ops, quantization)
    # The largest go first, so that their temporary copies do not come on top of the layers.
    per_layer = _per_layer(reader) if spec.per_layer else None
    head = _head(reader) if shard.last else None
    embedding = _embedding(reader).contiguous().to(ops.device) if shard.first else None
    layers = tuple(_layer(reader, index) for index in shard.layers(spec))
    heap.trim()
    return Weights(dtype, quantization, embedding, layers, head, per_layer)


def overwrite_weights(
    weights: Weights, source: Source, spec: ModelSpec, shard: Shard, ops: Ops
) -> None:
    """No tensor moves, so graphs stay valid. Only the head or one layer is on the device twice."""

    def overwrite(held: Iterable[Tensor], new: Iterable[Tensor]) -> None:
        for target, tensor in zip(held, new, strict=True):
            target.copy_(tensor)

    reader = _reader(source, spec, shard, weights.dtype, ops, weights.quantization)
    if weights.head is not None:
        overwrite(weights.head.tensors(), _head(reader).tensors())
    if weights.embedding is not None:
        weights.embedding.copy_(_embedding(reader))
    if weights.per_layer is not None:
        new = _per_layer(reader, table=weights.per_layer.table)
        overwrite(weights.per_layer.tensors(), new.tensors())
    for layer in weights.layers:
        overwrite(layer.tensors(), _layer(reader, layer.index).tensors())


def _reader(
    source: Source,
    spec: ModelSpec,
    shard: Shard,
    dtype: torch.dtype,
    ops: Ops,
    quantization: str | None,
) -> _Reader:
    shapes = weight_shapes(spec)

    def read(name: str) -> Tensor | QuantizedTensor | None:
        if name not in shapes:
            return None
        tensor = source(name)
        check_weight(name, tensor, shapes[name])
        return tensor

    return _Reader(read, dtype, quantization, spec, shard, ops)


def _head(reader: _Reader) -> Head:
    spec = reader.spec
    norm = (
        reader.norm(f"{spec.weight_prefix}norm") * spec.logit_scale
    )  # float32, unlike the product's
    own = reader.shard.columns(spec.vocab_size).own
    return Head(norm, reader.ops.pack(reader.served(reader.matrices(spec.head_weight)[0][own])))


def _embedding(reader: _Reader) -> Tensor:
    table = reader.tensor(f"{reader.spec.weight_prefix}embed_tokens.weight")
    own = reader.shard.columns(reader.spec.hidden_size).own
    return table[:, own]


def _per_layer(reader: _Reader, table: Tensor | None = None) -> PerLayerEmbedding:
    return PerLayerEmbedding(replace(reader, prefix=reader.spec.weight_prefix), table)


def _layer(reader: _Reader, index: int) -> Layer:
    spec, prefix = reader.spec.of_layer(index), f"{reader.spec.weight_prefix}layers.{index}."
    return Layer(replace(reader, spec=spec, prefix=prefix, index=index))
