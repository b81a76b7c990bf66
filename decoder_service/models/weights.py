"""Reads one rank's share of a checkpoint, and packs it for the kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from shared import heap
from shared.model.checkpoint import Checkpoint
from shared.ops import Ops, Weight
from splitserve.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class Layer:
    index: int  # in the whole model
    norms: dict[str, Tensor]  # by their roles in `ModelSpec.layer_norms`
    qkv: Weight
    output: Weight
    gate_up: Weight
    down: Weight


@dataclass(frozen=True, slots=True)
class Head:
    norm: Tensor
    output: Weight


@dataclass(frozen=True, slots=True)
class Weights:
    """Every matrix holds only the output columns that are this rank's."""

    embedding: Tensor | None  # on the first stage
    layers: tuple[Layer, ...]
    head: Head | None  # on the last

    def tensors(self) -> Iterator[Tensor]:
        """All the memory that they hold."""
        if self.embedding is not None:
            yield self.embedding
        for layer in self.layers:
            yield from layer.norms.values()
            for weight in (layer.qkv, layer.output, layer.gate_up, layer.down):
                yield from weight.tensors
        if self.head is not None:
            yield from (self.head.norm, *self.head.output.tensors)


def load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, shard: Shard, dtype: torch.dtype, ops: Ops
) -> Weights:
    shapes, prefix = spec.weight_shapes(), spec.weight_prefix
    hidden = shard.columns(spec.hidden_size).own
    mlp = shard.columns(spec.mlp_size).own
    queries = shard.columns(spec.heads, spec.head_dim).own
    kv_heads = shard.kv_heads(spec)
    keys = slice(kv_heads.start * spec.head_dim, kv_heads.stop * spec.head_dim)

    def read(name: str) -> Tensor:
        tensor = checkpoint.tensor(name)
        # Floats of one byte are quantised, and mean nothing without their scales.
        if tensor.shape != shapes[name] or not tensor.is_floating_point() or tensor.itemsize == 1:
            raise StartupError(
                f"The weight {name!r} is {tensor.dtype} {tuple(tensor.shape)}, but the config "
                f"implies floats of shape {shapes[name]}; check that the two belong together."
            )
        return tensor.to(dtype)

    def norm(name: str) -> Tensor:
        return (read(f"{name}.weight").float() + spec.norm_offset).to(ops.device)

    def linear(*parts: tuple[str, slice]) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias of these layers' outputs, side by side."""
        weight = torch.cat([read(f"{name}.weight")[outputs] for name, outputs in parts])
        if f"{parts[0][0]}.bias" not in shapes:
            return weight, None
        return weight, torch.cat([read(f"{name}.bias")[outputs] for name, outputs in parts])

    def layer(index: int) -> Layer:
        name = f"{prefix}layers.{index}"
        qkv, qkv_bias = linear(
            (f"{name}.self_attn.q_proj", queries),
            (f"{name}.self_attn.k_proj", keys),
            (f"{name}.self_attn.v_proj", keys),
        )
        gate, gate_bias = linear((f"{name}.mlp.gate_proj", mlp))
        up, up_bias = linear((f"{name}.mlp.up_proj", mlp))
        return Layer(
            index=index,
            norms={role: norm(f"{name}.{part}") for role, part in spec.layer_norms().items()},
            qkv=ops.pack(qkv, qkv_bias),
            output=ops.pack(*linear((f"{name}.self_attn.o_proj", hidden))),
            gate_up=ops.pack_gated(gate, up, gate_bias, up_bias),
            down=ops.pack(*linear((f"{name}.mlp.down_proj", hidden))),
        )

    # The two largest go first, so that their temporary copies do not come on top of the layers.
    embedding, head = None, None
    if shard.last:
        vocabulary = shard.columns(spec.vocab_size).own
        head = Head(norm(f"{prefix}norm"), ops.pack(read(spec.head_weight)[vocabulary]))
    if shard.first:
        embedding = read(f"{prefix}embed_tokens.weight")[:, hidden].contiguous().to(ops.device)
    layers = tuple(layer(index) for index in shard.layers(spec))
    heap.trim()
    return Weights(embedding, layers, head)
