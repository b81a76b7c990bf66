"""The angles of rotary position embeddings.

A kernel computes them for each step. A table for a long context would take hundreds of MiB, and a
video's time axis can run past any table.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from decoder_service.models.spec import ModelSpec, Rope
from decoder_service.models.sublayer import Call
from shared.model.elementary import log, rotary_frequencies
from shared.ops import Ops


class Rotary:
    """The cosines and sines of up to `rows` rows, for each of a model's ropes."""

    def __init__(self, spec: ModelSpec, ops: Ops, rows: int) -> None:
        self._ops = ops
        self._ropes = [
            (
                torch.tensor(spec.rotary_axes or (0,) * (width // 2)).int().to(ops.device),
                frequencies(rope, width).to(ops.device),
                rope.gain,
            )
            for rope, width in spec.ropes
        ]
        self._angles = [torch.empty(2, rows, w // 2, device=ops.device) for _, w in spec.ropes]

    def angles(self, count: int) -> list[tuple[Tensor, Tensor]]:
        return [(cos[:count], sin[:count]) for cos, sin in self._angles]

    def calls(self, positions: Tensor) -> Iterator[Call]:
        """Those that fill `angles` from `positions` [axes, rows]."""
        for rope, angles in zip(self._ropes, self.angles(positions.shape[1]), strict=True):
            yield partial(self._ops.rope_angles, positions, *rope, *angles)


def frequencies(rope: Rope, width: int) -> Tensor:
    """float32 [width / 2], in radians for each position."""
    plain = torch.from_numpy(rotary_frequencies(rope.theta, width))
    few, many = rope.turns
    match rope.scaling:
        case "default":
            return plain
        case "linear":
            return plain / rope.factor
        case "proportional":
            return plain / rope.factor * (torch.arange(width // 2) < rope.fraction * width // 2)
        case "llama3":
            turns = plain * rope.trained_positions / math.tau
            kept = ((turns - few) / max(many - few, 1e-9)).clamp(0, 1)
        case "yarn":  # it blends by a frequency's index, not by its turns
            first, last = (
                width / 2 * log(rope.trained_positions / (math.tau * count)) / log(rope.theta)
                for count in (many, few)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            kept = 1 - ((torch.arange(width // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
    return (1 - kept) * plain / rope.factor + kept * plain
