"""How a recurrent operation finds the states that it reads and writes."""

from dataclasses import dataclass

from torch import Tensor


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
