"""The shapes in which products and attention work.

The plain tile defines the bits, so only the types and the width of a head decide it. A candidate
is used for a shape and a range of row counts once the device has shown that it gives those bits.
All fit the shared memory that a block may have: 99 KiB from sm_80 on, and 227 KiB on sm_90.
"""

import bisect
from typing import Any, NamedTuple, TypeVar

import torch
import triton

from shared.model.activations import Activation
from shared.model.quantization.matrix import W8A8, CodeFormat

SPLIT_KEYS = 512
ROW_LIMITS = 16, 64, 256  # the last row count of each range, but for the one that has no end


def row_range(rows: int) -> int:
    return bisect.bisect_left(ROW_LIMITS, rows)


class LinearTile(NamedTuple):
    rows: int
    columns: int  # of the gate and of the up projection each
    terms: int  # in one turn of the loop
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.terms} w{self.warps} s{self.stages}"


class AttentionTile(NamedTuple):
    queries: int
    keys: int  # the softmax is rescaled after each tile of them, so no candidate changes this
    warps: int
    stages: int
    programs: int  # a grid with fewer is filled up by dividing each row's splits

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} w{self.warps} s{self.stages} p{self.programs}"


# Each tile with the ranges of rows that it is for. Few rows are bound by reading the weights, which
# takes many narrow programs with long reads in flight. Many rows are bound by the tensor cores.
_TENSOR_CORE_TILES = {
    LinearTile(16, 32, 256, 4, 4): (0,),
    LinearTile(16, 64, 128, 4, 5): (0,),
    LinearTile(64, 32, 128, 4, 4): (0, 1),  # on sm_90, with the plain tile's instruction
    LinearTile(64, 64, 128, 4, 3): (1, 2),
    LinearTile(64, 128, 64, 4, 4): (2,),
    LinearTile(128, 128, 64, 8, 3): (2, 3),
    LinearTile(128, 256, 32, 8, 4): (3,),
}
# Each output has an integer sum beside its float one, for which the largest tile lacks registers.
_INTEGER_TILES = {
    tile: ranges for tile, ranges in _TENSOR_CORE_TILES.items() if tile.columns <= 128
}
_FLOAT32_TILES = {LinearTile(16, 32, 64, 4, 3): (0, 1)}


class LinearShape(NamedTuple):
    """All that a product's binary and its speed depend on, but for the rows."""

    dtype: torch.dtype
    columns: int
    depth: int
    gated: bool
    bias: bool
    residual: bool
    activation: Activation | None
    out_dtype: torch.dtype
    experts: int = 0  # if it is a grouped product
    chosen: int = 0  # of them, by each row
    encoding: CodeFormat | None = None  # if the weights are quantised

    def __str__(self) -> str:
        extras = [name for name in ("gated", "bias", "residual") if getattr(self, name)]
        extras += [f"{self.chosen} of {self.experts} experts"] if self.experts else []
        extras += [str(self.encoding)] if self.encoding else []
        return f"product {self.depth} to {self.columns}" + "".join(f", {x}" for x in extras)

    def plain(self) -> LinearTile:
        if self.dtype == torch.float32 and self.encoding != W8A8:  # it has no tensor cores
            return LinearTile(64, 64, 32, 4, 3)
        return LinearTile(64, 64, 64, 4, 4)

    def candidates(self, rows: int) -> list[LinearTile]:
        if self.experts:  # what a tile sees is one expert's share
            rows = rows * self.chosen // self.experts
        table = _FLOAT32_TILES if self.dtype == torch.float32 else _TENSOR_CORE_TILES
        table = _INTEGER_TILES if self.encoding == W8A8 else table
        tiles = [tile for tile, ranges in table.items() if row_range(rows) in ranges]
        if self.gated:  # two matrices share the registers and the shared memory
            tiles = [tile._replace(columns=tile.columns // 2) for tile in tiles]
        return [tile for tile in tiles if tile != self.plain()]


class AttentionShape(NamedTuple):
    """Likewise for attention."""

    dtype: torch.dtype
    head_dim: int
    heads: int
    kv_heads: int
    out_dtype: torch.dtype

    def __str__(self) -> str:
        return f"attention of {self.heads} heads on {self.kv_heads}, {self.head_dim} wide"

    @property
    def padded_dim(self) -> int:
        return max(16, int(triton.next_power_of_2(self.head_dim)))

    def plain(self) -> AttentionTile:
        if self.padded_dim > 256:  # the least that a product takes, and in float32 all that fits
            return AttentionTile(16, 16, 8, 1 if self.dtype == torch.float32 else 2, 512)
        keys = min(64, (16 << 10) // (self.padded_dim * self.dtype.itemsize))
        small = self.dtype == torch.float32 or self.padded_dim > 128
        return AttentionTile(16 if small else 64, keys, 4, 2, 512)

    def candidates(self, rows: int) -> list[AttentionTile]:
        """Most devices drop one of these: the queries decide how warps share a softmax's sum."""
        plain, few = self.plain(), rows <= ROW_LIMITS[-1]
        tiles = [plain]
        if plain.queries == 64:
            short, tall = plain._replace(queries=16, stages=3), plain._replace(queries=128, warps=8)
            # Keys are found through the page table, so it takes five stages to read a tile ahead.
            tiles += [short if few else tall, plain._replace(stages=5)]
        if few:  # a larger grid needs no other binary
            tiles += [tile._replace(programs=2048) for tile in tiles]
        return tiles[1:]


Shape = LinearShape | AttentionShape
Tile = LinearTile | AttentionTile
T = TypeVar("T", LinearTile, AttentionTile)


class TileTable:
    """The shapes that a backend has run on, and the tiles that its device has chosen for them."""

    def __init__(self) -> None:
        self.most_rows: dict[Shape, int] = {}
        self._chosen: dict[tuple[Shape, int], Any] = {}

    def pick(self, shape: Shape, rows: int, plain: T) -> T:
        self.most_rows[shape] = max(rows, self.most_rows.get(shape, 0))
        tile: T = self._chosen.get((shape, row_range(rows)), plain)
        return tile

    def choose(self, shape: Shape, rows: int, tile: Tile) -> None:
        """For the whole range that `rows` lies in."""
        self._chosen[shape, row_range(rows)] = tile
