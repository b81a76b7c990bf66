"""Runs transformers' own towers on our kernels.

A tower keeps its structure, and its modules are swapped for ones that call `shared.ops`.
Activations are float32 between modules. Each returns a view of a buffer that is used again: a
result lasts until the module's next call, and a layer's until the next layer runs.

torch may only move values, and add, multiply or divide them one by one, which has one right result.
Its sums and its functions follow the batch, the threads and the CPU's instruction set. A kernel's
result depends on its own row alone, so several pieces may pass through together.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from encoder_service.tower.attention import Lengths
from encoder_service.tower.grids import Rotary, axial_angles, cell_sums, sum_in_order
from encoder_service.tower.layers import LAYERS
from encoder_service.tower.modules import LEAVES, Buffers
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.matrix import quantize
from shared.model.quantization.stored import StoredWeights
from shared.model.tower_hash import TowerHash
from shared.ops import Ops, Weight
from splitserve.protocol.errors import StartupError

__all__ = [
    "Lengths",
    "Rotary",
    "axial_angles",
    "cell_sums",
    "load_weights",
    "release_buffers",
    "sum_in_order",
    "swap_in_kernels",
    "weights_of",
]


def load_weights(
    module: nn.Module,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    quantization: str | None,
    prefixes: tuple[str, ...],
    hashed: TowerHash,
) -> None:
    """Fill a module that was built on the meta device, and add its weights to `hashed`.

    Its weights lie under the first of `prefixes` that the checkpoint uses, with or without the
    "model." that transformers 5 puts in front. Quantised ones are widened. With `quantization`, a
    linear layer's `weight` becomes `Quantized` as soon as it is read, and the layer cannot run
    until `swap_in_kernels` has replaced it.
    """
    prefixes = tuple(lead + prefix for prefix in prefixes for lead in ("model.", ""))
    source = StoredWeights(checkpoint)
    stored = {name for name in source.names if name.startswith(prefixes)}
    prefix = next((p for p in prefixes if any(n.startswith(p) for n in stored)), prefixes[0])
    wanted = module.state_dict()
    derived = dict(module.named_buffers())  # which old checkpoints saved too
    if left_over := stored - source.spare_biases - {prefix + name for name in wanted | derived}:
        raise StartupError(
            f"The checkpoint has a weight, '{min(left_over)}', that its config does not "
            "call for; check that the two belong together."
        )
    linear: dict[str, Any] = {
        f"{path}.weight".lstrip("."): layer
        for path, layer in module.named_modules()
        if type(layer) is nn.Linear
    }
    weights = {}
    for name, blank in wanted.items():
        weight = source.floats(prefix + name)
        if weight.shape != blank.shape or not weight.is_floating_point() or weight.itemsize == 1:
            raise StartupError(
                f"The weight '{prefix}{name}' has shape {list(weight.shape)} in {weight.dtype}, "
                f"but the config calls for floats of shape {list(blank.shape)}; check that the two "
                "belong together."
            )
        weights[name] = weight.to(dtype)
        hashed.add(prefix + name, weights[name])
        if quantization and name in linear:
            del linear[name].weight  # a parameter can only be a tensor
            linear[name].weight = quantize(weights.pop(name))
    module.load_state_dict(weights, assign=True)
    for name, blank in derived.items():
        if name.endswith("position_ids"):
            owner = module.get_submodule(name.rpartition(".")[0])
            owner.position_ids = torch.arange(blank.numel()).view(blank.shape)
    module.requires_grad_(False).eval()


def swap_in_kernels(module: nn.Module, ops: Ops) -> None:
    """Replace every heavy module under `module`, and bring the rest to float32 on the device."""
    _swap_children(module, ops, Buffers())
    module.to(ops.device, torch.float32)


def _swap_children(module: nn.Module, ops: Ops, buffers: Buffers) -> None:
    for name in [name for name, _ in module.named_children()]:  # names only, so that each is freed
        child = getattr(module, name)
        parts = frozenset(part for part, _ in child.named_children())
        if parts in LAYERS:
            setattr(module, name, LAYERS[parts](child, ops, buffers))
        elif stand_in := LEAVES.get(type(child).__name__):
            setattr(module, name, stand_in(child, ops))
        else:
            _swap_children(child, ops, buffers)


def weights_of(module: nn.Module) -> Iterator[Tensor]:
    """Every tensor that a swapped tower keeps, other than scratch."""
    yield from module.parameters()
    yield from module.buffers()
    for held in _attributes(module):
        if isinstance(held, Weight):
            yield from held.tensors


def release_buffers(module: nn.Module) -> None:
    for held in _attributes(module):
        if isinstance(held, Buffers):
            held.clear()


def _attributes(module: nn.Module) -> Iterator[object]:
    return (held for part in module.modules() for held in vars(part).values())
