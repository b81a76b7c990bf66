"""Packs the layers' caches into equal pages, so that any page can serve any of them.

A page is as large as 16 tokens of the layers with full attention. The same tokens of the layers
with a window fill several pages, and so does a recurrent state. Gemma 3 4B, for one:

    full attention   [ 5 11 17 23 29]
    window           [ 0  1  2  3  4] [ 6  7  8  9 10] ... [30 31 32 33   ]

The scheduler hands every rank the same pages, so the rank that needs the most decides how many.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decoder_service.models.cache.shapes import CacheShape, KVShape, StateShape
from shared.model.paging import PAGE_TOKENS, STATE_TOKENS, Paging, SlidingCache

LayerShapes = Mapping[int, CacheShape]  # one rank's, by layer

_ALIGNMENT = 64  # bytes
_VALUE_PANEL = 16  # a backend may pad a head's values to a multiple of this


class Place(NamedTuple):
    page: int  # among those of a unit
    start: int  # bytes
    stop: int


@dataclass(frozen=True)
class CacheLayout:
    """One rank's. The KV of a layer is in table 0, or with a window in table 1 + its page."""

    shapes: LayerShapes
    full: dict[int, Place]  # these two by layer
    window: dict[int, Place]
    state: list[Place]  # every piece, layer by layer
    sliding: tuple[SlidingCache, ...]  # the same on all ranks

    @property
    def page_bytes(self) -> int:
        return max(each.stop for each in (*self.full.values(), *self.window.values(), *self.state))

    @property
    def tables(self) -> int:
        return Paging(self.sliding).kv_parts


def lay_out(ranks: Sequence[LayerShapes], rank: int, itemsize: int, context: int) -> CacheLayout:
    """`context` is the most tokens of a sequence."""
    window = _window(ranks, itemsize, context)
    sizes = [_sizes(shapes, itemsize, window) for shapes in ranks]
    capacity = max(max([sum(s.full.values()), *s.window.values(), *s.state]) for s in sizes)

    def pages(pieces: Iterable[Iterable[int]]) -> int:
        return max((place.page + 1 for own in pieces for place in _pack(own, capacity)), default=0)

    sliding = (
        SlidingCache(PAGE_TOKENS, pages(s.window.values() for s in sizes), window - 1),
        SlidingCache(STATE_TOKENS, pages(s.state for s in sizes), 1, recurrent=True),
    )
    own = sizes[rank]
    return CacheLayout(
        ranks[rank],
        dict(zip(own.full, _pack(own.full.values(), capacity), strict=True)),
        dict(zip(own.window, _pack(own.window.values(), capacity), strict=True)),
        _pack(own.state, capacity),
        tuple(cache for cache in sliding if cache.unit_pages),
    )


class _Sizes(NamedTuple):
    full: dict[int, int]
    window: dict[int, int]
    state: list[int]


def _window(ranks: Sequence[LayerShapes], itemsize: int, context: int) -> int:
    """How far back the layers with a window keep their KV, or 0 if they keep it all.

    If they are the smaller part, the page that they half fill costs more than sliding would save.
    """
    shapes = [shape for own in ranks for shape in own.values() if isinstance(shape, KVShape)]
    surplus = sum(_kv_bytes(shape, itemsize) * (1 if shape.window else -1) for shape in shapes)
    window = max((shape.window or 0 for shape in shapes), default=0)
    return window if surplus >= 0 and window < context else 0


def _sizes(shapes: LayerShapes, itemsize: int, window: int) -> _Sizes:
    sizes = _Sizes({}, {}, [])
    for layer, shape in shapes.items():
        if isinstance(shape, KVShape):
            kind = sizes.window if window and shape.window else sizes.full
            kind[layer] = _kv_bytes(shape, itemsize)
        elif isinstance(shape, StateShape):
            for count, floats in shape.pieces:
                sizes.state.extend([_rounded(4 * floats, _ALIGNMENT)] * count)
    return sizes


def _kv_bytes(shape: KVShape, itemsize: int) -> int:
    width = shape.head_dim + _rounded(shape.head_dim, _VALUE_PANEL)
    return PAGE_TOKENS * shape.kv_heads * width * itemsize


def _pack(sizes: Iterable[int], capacity: int) -> list[Place]:
    """End to end, with a new page wherever the next one would not fit."""
    places, last = [], Place(0, 0, 0)
    for size in sizes:
        fits = last.stop + size <= capacity
        last = (
            Place(last.page, last.stop, last.stop + size) if fits else Place(last.page + 1, 0, size)
        )
        places.append(last)
    return places


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit
