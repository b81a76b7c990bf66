"""Keeps every context rank's KV cache whole, though each computes only a share of a step's rows."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from decoder_service.models.cache.shapes import KVShape
from decoder_service.models.cache.storage import Caches
from decoder_service.models.shard import Shard
from decoder_service.models.sublayer import Call, GatherRows
from shared.ops import AttentionMetadata, KVCache, Ops


class KVGather:
    def __init__(self, shard: Shard, caches: Caches, shares: Tensor, ops: Ops) -> None:
        """`shares` is `ModelInputs.shares`."""
        self._rank, self._shares, self._ops = shard.context_rank, shares, ops
        shapes = (shape for shape in caches.layout.shapes.values() if isinstance(shape, KVShape))
        widest = max(2 * shape.kv_heads * shape.head_dim for shape in shapes)
        ranks, _, most_rows = shares.shape
        self._buffer = torch.empty(ranks * most_rows * widest, device=ops.device)

    def calls(self, kv: Tensor, cache: KVCache, page_table: Tensor) -> Iterator[Call]:
        """Cache the other ranks' rows. Each row of `kv` has rotated keys, and then values.

        All rows that could be in a share travel, so that the calls depend on their count alone.
        """
        ranks, _, most_rows = self._shares.shape
        own = kv[:most_rows]
        parts = self._buffer[: ranks * own.numel()].view(ranks, *own.shape)
        yield GatherRows(parts, own)
        for rank, (slots, positions) in enumerate(self._shares[:, :, : len(own)]):
            if rank != self._rank:
                keys, values = parts[rank].chunk(2, dim=1)
                rows = AttentionMetadata(page_table, slots, positions, positions)
                yield partial(self._ops.write_kv, keys, values, cache, rows)
