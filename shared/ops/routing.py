"""What `Ops.route` hands to the experts' products."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shared.ops.forms import dense


@dataclass(frozen=True, slots=True)
class Routing:
    """Which experts take each row of a step.

    A *pair* is a row with one of its experts, and its number is its place in `experts`.
    """

    experts: Tensor  # [rows, chosen], ascending in each row
    weights: Tensor  # [rows, chosen]
    order: Tensor  # [pairs]: the pairs of expert 0, ascending, then those of expert 1, and so on
    counts: Tensor  # [experts]: how many pairs each has

    @classmethod
    def empty(cls, rows: int, chosen: int, experts: int, device: torch.device) -> "Routing":
        ints = partial(torch.empty, dtype=torch.int32, device=device)
        weights = torch.empty(rows, chosen, dtype=torch.float32, device=device)
        return cls(ints(rows, chosen), weights, ints(rows * chosen), ints(experts))

    def first(self, rows: int) -> "Routing":
        """On the same memory, for a step of fewer rows."""
        experts = self.experts[:rows]
        return Routing(experts, self.weights[:rows], self.order[: experts.numel()], self.counts)

    def sharing(self, x: Tensor) -> int:
        """How many pairs read each row of `x`."""
        return 1 if len(x) == len(self.order) else self.experts.shape[1]

    def check(self, device: torch.device, experts: int) -> None:
        """For the backends whose kernels see only addresses."""
        rows, chosen = self.experts.shape
        if not 1 <= chosen <= experts:
            raise ValueError(f"A row cannot take {chosen} of {experts} experts.")
        dense(device, self.experts, torch.int32, rows, chosen)
        dense(device, self.weights, torch.float32, rows, chosen)
        dense(device, self.order, torch.int32, rows * chosen)
        dense(device, self.counts, torch.int32, experts)
