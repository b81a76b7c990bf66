"""Attention within each of many short stretches of rows, in one call."""

import torch
from torch import Tensor

from shared.model.paging import PAGE_TOKENS
from shared.ops import AttentionMetadata, Ops


class Windows:
    """A scratch cache in which each window is a sequence of its own."""

    def __init__(
        self, bounds: Tensor, heads: int, head_dim: int, dtype: torch.dtype, ops: Ops
    ) -> None:
        """`bounds` holds the row that each window begins at, and then the number of rows."""
        self.bounds, self._ops = bounds, ops
        edges = bounds.cpu().long()
        lengths = edges.diff()
        pages = -(-int(lengths.max()) // PAGE_TOKENS)
        table = torch.arange(len(lengths) * pages).view(-1, pages)
        slots = torch.repeat_interleave(lengths)
        positions = torch.arange(len(slots)) - edges[slots]
        fields = table, slots, positions, lengths[slots] - 1
        self._rows = AttentionMetadata(*(field.to(ops.device, torch.int32) for field in fields))
        self._heads = torch.arange(heads, dtype=torch.int32, device=ops.device)
        self._cache = ops.new_kv(table.numel(), heads, head_dim, dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
        self._ops.write_kv(k, v, self._cache, self._rows)
        self._ops.attention(q, self._cache, self._rows, out, scale, self._heads)
