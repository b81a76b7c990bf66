"""What towers compute from the grid of their patches: rotary angles, and sums of neighbours."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from shared.model.elementary import rotary_frequencies
from shared.ops import Ops

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [rows, head_dim / 2]


def axial_angles(ops: Ops, positions: Tensor, head_dim: int, theta: float) -> Rotary:
    """From int32 [2, rows]. Half of a head's angles turn with the first axis, then the second."""
    half = head_dim // 2
    frequencies = torch.from_numpy(rotary_frequencies(theta, half)).repeat(2).to(ops.device)
    axes = torch.arange(2, dtype=torch.int32).repeat_interleave(half // 2).to(ops.device)
    cos, sin = torch.empty(2, positions.shape[1], half, device=ops.device)
    ops.rope_angles(positions, axes, frequencies, 1.0, cos, sin)
    return cos, sin


def sum_in_order(terms: Iterable[Tensor]) -> Tensor:
    """The order of torch's own sums follows the width of the CPU's vectors."""
    return functools.reduce(torch.add, terms)


def cell_sums(states: Tensor, side: int) -> Tensor:
    """From [..., y, x, width] to [cell, width], for the whole squares of `side` patches."""
    cells = states.unfold(-3, side, side).unfold(-3, side, side).flatten(0, -4)
    return sum_in_order(cells[..., y, x] for y in range(side) for x in range(side))
