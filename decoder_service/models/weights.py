"""Reads one rank's share of a checkpoint, and packs it for the kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from decoder_service.models.layer import Layer, weight_shapes
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from shared import heap
from shared.ops import Ops, Weight
from splitserve.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class Head:
    norm: Tensor
    output: Weight


@dataclass(frozen=True, slots=True)
class Weights:
    """Every matrix holds only the output columns that are this rank's."""

    dtype: torch.dtype
    embedding: Tensor | None  # on the first stage
    layers: tuple[Layer, ...]
    head: Head | None  # on the last

    def tensors(self) -> Iterator[Tensor]:
        """All the memory that they hold."""
        if self.embedding is not None:
            yield self.embedding
        for layer in self.layers:
            yield from layer.tensors()
        if self.head is not None:
            yield from (self.head.norm, *self.head.output.tensors)


@dataclass
class _Reader:
    """A `LayerReader`, for the tensors whose names begin with `prefix`."""

    read: Callable[[str], Tensor | None]  # None: the model has no such tensor
    spec: ModelSpec
    shard: Shard
    ops: Ops
    prefix: str = ""
    index: int = -1

    def tensor(self, name: str) -> Tensor:
        tensor = self.read(self.prefix + name)
        assert tensor is not None, name
        return tensor

    def norm(self, name: str) -> Tensor:
        return (self.tensor(f"{name}.weight").float() + self.spec.norm_offset).to(self.ops.device)

    def linear(self, *parts: tuple[str, slice]) -> tuple[Tensor, Tensor | None]:
        weight = torch.cat([self.tensor(f"{name}.weight")[outputs] for name, outputs in parts])
        biases = [
            bias[outputs]
            for name, outputs in parts
            if (bias := self.read(f"{self.prefix}{name}.bias")) is not None
        ]
        return weight, torch.cat(biases) if biases else None

    def indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)


def load_weights(
    source: Callable[[str], Tensor], spec: ModelSpec, shard: Shard, dtype: torch.dtype, ops: Ops
) -> Weights:
    """`source` gives a tensor by its name in the checkpoint."""
    shapes, prefix = weight_shapes(spec), spec.weight_prefix

    def read(name: str) -> Tensor | None:
        if name not in shapes:
            return None
        tensor = source(name)
        # Floats of one byte are quantised, and mean nothing without their scales.
        if tensor.shape != shapes[name] or not tensor.is_floating_point() or tensor.itemsize == 1:
            raise StartupError(
                f"The weight {name!r} is {tensor.dtype} {tuple(tensor.shape)}, but the config "
                f"implies floats of shape {shapes[name]}; check that the two belong together."
            )
        return tensor.to(dtype)

    reader = partial(_Reader, read, spec, shard, ops)
    # The two largest go first, so that their temporary copies do not come on top of the layers.
    embedding, head = None, None
    if shard.last:
        own = shard.columns(spec.vocab_size).own
        norm = reader(prefix).norm("norm") * spec.logit_scale  # float32, unlike the product's
        head = Head(norm, ops.pack(reader().tensor(spec.head_weight)[own]))
    if shard.first:
        own = shard.columns(spec.hidden_size).own
        embedding = reader(prefix).tensor("embed_tokens.weight")[:, own].contiguous().to(ops.device)
    layers = tuple(Layer(reader(f"{prefix}layers.{index}.", index)) for index in shard.layers(spec))
    heap.trim()
    return Weights(dtype, embedding, layers, head)
