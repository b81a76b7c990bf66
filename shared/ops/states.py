"""How a recurrent operation finds the states that it reads and writes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shared.ops.forms import checked, dense, head_count

_MAX_TAPS = 8


@dataclass(frozen=True, slots=True)
class StateCache:
    """Equal pieces of one layer's states. Each state that a step can name has an *entry*.

    Piece p of entry e is `memory[offsets[e, p] :][:floats]`. It begins at a multiple of 64 bytes,
    and its layout is the backend's own. Until it is written, it may hold anything.
    """

    memory: Tensor  # float32, flat
    offsets: Tensor  # int64 [entries, pieces], with unit inner stride
    floats: int


@dataclass(frozen=True, slots=True)
class StateMetadata:
    """int32 [rows]. A *run* is one sequence's consecutive rows, and carries its state along.

    A run may write the entry that it reads, and several may read the same one. None writes an
    entry that another run of the step reads or writes. A padding row has 0, -1 and -1.
    """

    counts: Tensor  # at a run's first row, how many it has; 0 at the others
    reads: Tensor  # the entry with the state before the row's run; -1 if that is all zeros
    writes: Tensor  # the entry for the state after the row, or -1; a run's last row has one

    def first(self, count: int) -> "StateMetadata":
        return StateMetadata(self.counts[:count], self.reads[:count], self.writes[:count])


def state_fields(
    device: torch.device, cache: StateCache, runs: StateMetadata, rows: int
) -> tuple[Tensor | int, ...]:
    memory = dense(device, cache.memory, torch.float32, len(cache.memory))
    offsets = checked(device, cache.offsets, torch.int64, *cache.offsets.shape)
    vectors = (
        checked(device, v, torch.int32, rows) for v in (runs.counts, runs.reads, runs.writes)
    )
    return memory, offsets, offsets.stride(0), *vectors


def conv_taps(device: torch.device, weight: Tensor, width: int, cache: StateCache) -> int:
    taps = len(dense(device, weight, torch.float32, cache.offsets.shape[1] + 1, width))
    if taps > _MAX_TAPS or cache.floats != width:
        raise ValueError(
            f"Expected up to {_MAX_TAPS} taps and pieces of {width}, not {taps} and {cache.floats}."
        )
    return taps


class DeltaHeads(NamedTuple):
    """The heads of a call to `delta_rule`, which follow from the shapes of its tensors."""

    values: int
    keys: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, qk: Tensor, v: Tensor, cache: StateCache) -> "DeltaHeads":
        heads = cache.offsets.shape[1]
        value_dim = head_count(v, heads)
        key_dim = cache.floats // value_dim
        return cls(heads, head_count(qk, 2 * key_dim), key_dim, value_dim)
