"""Attention within each of several sequences that are packed end to end, in one call."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from shared.model.elementary import inverse_root
from shared.model.paging import PAGE_TOKENS
from shared.ops import AttentionMetadata, KVCache, Ops

Lengths = tuple[int, ...]  # of the sequences: a batch's pieces, or the windows of those


class PackedAttention:
    """Keys and values go to a scratch cache that only grows. `dtype` is the tower's."""

    def __init__(
        self, heads: int, head_dim: int, dtype: torch.dtype, ops: Ops, scale: float | None = None
    ) -> None:
        self._ops, self._scale = ops, scale or inverse_root(head_dim)
        self._heads = torch.arange(heads, dtype=torch.int32, device=ops.device)
        dtype = ops.attention_dtype(dtype)
        self._new_cache = partial(ops.new_kv, kv_heads=heads, head_dim=head_dim, dtype=dtype)
        self._cache: KVCache | None = None
        # A tower's layers attend within whole pieces or within windows.
        self._paged = lru_cache(2)(partial(_paged, ops.device))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lengths: Lengths) -> None:
        rows, pages = self._paged(lengths)
        if self._cache is None or len(self._cache.data) < pages:
            self._cache = self._new_cache(pages)
        self._ops.write_kv(k, v, self._cache, rows)
        self._ops.attention(q, self._cache, rows, out, self._scale, self._heads)


def _paged(device: torch.device, lengths: Lengths) -> tuple[AttentionMetadata, int]:
    """Gives each sequence a slot and the pages that it needs. Also returns their total."""
    tokens = torch.tensor(lengths)
    pages = -(-tokens // PAGE_TOKENS)
    total = int(pages.sum())
    table = (pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()))
    slots = torch.repeat_interleave(tokens)
    positions = torch.arange(len(slots)) - (tokens.cumsum(0) - tokens)[slots]
    fields = table.clamp(max=total - 1), slots, positions, tokens[slots] - 1
    return AttentionMetadata(*(field.int().to(device) for field in fields)), total
