"""What a mixer may declare that it caches, on one rank."""

from typing import NamedTuple


class KVShape(NamedTuple):
    """Keys and values. The mixer is given a `KVCache`."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # it reads no further back


class SharedKV(NamedTuple):
    """It is given the `KVCache` of an earlier layer of its stage, and only reads it."""

    layer: int


class StateShape(NamedTuple):
    """A float32 state. The mixer is given a tuple, with a `StateCache` for each entry of `pieces`.

    A state is far larger than a page, so it is cut into pieces, such as one for each head.
    """

    pieces: tuple[tuple[int, int], ...]  # how many, and the floats in each


CacheShape = KVShape | SharedKV | StateShape | None
