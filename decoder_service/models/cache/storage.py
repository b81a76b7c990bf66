"""A rank's pool of pages, and each layer's view of it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from decoder_service.models.cache.layout import CacheLayout
from decoder_service.models.cache.shapes import KVShape, SharedKV, StateShape
from shared.ops import KVCache, Ops
from shared.ops.memory import untouched
from shared.ops.states import StateCache


class Caches:
    """Layers of different kinds see the same bytes. A page serves only one kind at a time."""

    def __init__(self, layout: CacheLayout, ops: Ops, pages: int, dtype: torch.dtype) -> None:
        self.layout = layout
        shapes = {i: shape for i, shape in layout.shapes.items() if isinstance(shape, KVShape)}
        if not layout.sliding:  # then the backend is free to keep a layer's pages side by side
            self._kv = {
                i: ops.new_kv(pages, s.kv_heads, s.head_dim, dtype) for i, s in shapes.items()
            }
            return
        size = pages, layout.page_bytes
        if ops.device.type == "cpu":
            self._memory = untouched(size, torch.uint8)
        else:
            self._memory = torch.empty(size, dtype=torch.uint8, device=ops.device)
        self._kv = {
            layer: _kv_within(self._memory[:, start:stop].view(dtype), shapes[layer], ops)
            for layer, (_, start, stop) in (layout.full | layout.window).items()
        }

    def of_layers(self, state_offsets: Tensor) -> dict[int, tuple[object, int]]:
        """What each layer's mixer is given, and which page table goes with it."""
        found: dict[int, tuple[object, int]] = {}
        for layer, shape in self.layout.shapes.items():
            if isinstance(shape, SharedKV):
                found[layer] = found[shape.layer]
            elif isinstance(shape, StateShape):
                memory, parts = self._memory.view(-1).view(torch.float32), []
                for count, floats in shape.pieces:
                    parts.append(StateCache(memory, state_offsets[:, :count], floats))
                    state_offsets = state_offsets[:, count:]
                found[layer] = tuple(parts), 0
            else:
                place = self.layout.window.get(layer)
                found[layer] = self._kv.get(layer), 1 + place.page if place else 0
        return found


def _kv_within(memory: Tensor, shape: KVShape, ops: Ops) -> KVCache:
    """A cache whose pages are the rows of `memory`."""
    sample = ops.new_kv(1, shape.kv_heads, shape.head_dim, memory.dtype)
    page = sample.data.shape[1:]
    return replace(sample, data=memory[:, : math.prod(page)].unflatten(1, page))
