"""Names the weights of a tower and its projector, whichever way a checkpoint stores them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from blake3 import blake3
from msgspec import msgpack

from shared.model.checkpoint import Checkpoint
from shared.model.quantization.stored import StoredWeights

if TYPE_CHECKING:
    from torch import Tensor


class TowerHash:
    """Of the values in the served dtype. Neither their order nor the form of their names counts."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # by plain name
        self._hashes: dict[str, bytes] = {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, names: Iterable[str], dtype: str) -> Self:
        import torch

        hashed, weights = cls(), StoredWeights(checkpoint)
        for name in names:
            hashed.add(name, weights.floats(name).to(getattr(torch, dtype)))
        return hashed

    def add(self, name: str, weight: "Tensor") -> None:
        import torch

        name = plain_name(name)
        self.shapes[name] = tuple(weight.shape)
        self._hashes[name] = blake3(weight.flatten().view(torch.uint8).numpy().data).digest()

    def hexdigest(self) -> str:
        return blake3(msgpack.encode([self.shapes, self._hashes], order="sorted")).hexdigest()


def plain_name(name: str) -> str:
    """Without the parts that transformers has added and dropped over time."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.", 1)
