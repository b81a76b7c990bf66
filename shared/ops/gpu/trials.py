"""Seeded inputs on which a device proves tiles, and times them.

A tile has one binary for any batch. So it is proved on batches that are made to show a difference,
and timed on ones that are like those it is for.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shared.device import Device
from shared.model.paging import pages_for
from shared.model.quantization.matrix import Matrix, seeded
from shared.ops.autotune import PLAIN, Form, Trial, autotune
from shared.ops.gpu import tiles
from shared.ops.gpu.backend import TritonOps
from shared.ops.interface import AttentionMetadata, KVCache, Weight
from shared.ops.routing import Routing
from splitserve.protocol.records import AutotuneResult

_COLD_BYTES = 256 << 20  # more than any L2 cache holds, as a model's weights and KV are
_TIMED_CALLS = 16
_MOST_ROWS = 2048  # these two fill any GPU
_MOST_COLUMNS = 32768
_CHUNK_ROWS = 150  # more than any tile has, and a multiple of none
_ROUNDED_OUTPUTS = 1 << 22  # rounding to bfloat16 shows one in 2**16 of the changes in a last bit
_RANGE_ORDER = 0, 3, 1, 2  # the plain tiles are furthest from the best at the two ends

Call = partial[None]  # an operation with its `out` as a keyword, which lacks only its `tile`


class TileTrial(Trial, frozen=True):
    """Of one shape, for the range of row counts that `rows` lies in."""

    shape: tiles.Shape
    rows: int

    @property
    def subject(self) -> str:
        index = tiles.row_range(self.rows)
        first = (0, *tiles.ROW_LIMITS)[index] + 1
        last = f"to {tiles.ROW_LIMITS[index]}" if index < len(tiles.ROW_LIMITS) else "or more"
        return f"{self.shape}, {first} {last} rows"

    @property
    def candidates(self) -> tuple[str, ...]:
        return tuple(map(str, self.shape.candidates(self.rows)))

    def prepare(self, device: Device) -> Callable[[str], Form]:
        torch.manual_seed(0)
        ops = TritonOps(device.place)
        proofs, timed = self._calls(ops)
        proofs.append(timed[0])

        def form(name: str) -> Form:
            tile = self._tile(name)
            outputs = [call.keywords["out"].fill_(math.nan) for call in proofs]
            for call in proofs:
                call(tile=tile)
            # In a graph, or else the host's launches would be timed.
            return Form(outputs, device.capture_graph(lambda: [call(tile=tile) for call in timed]))

        return form

    def adopt(self, ops: TritonOps, name: str) -> None:
        """Also loads the tile's binary, or compiles it, so that no request waits for that."""
        ops.tiles.choose(self.shape, self.rows, self._tile(name))
        self._least_call(ops)(tile=self._tile(name))

    def _tile(self, name: str) -> tiles.Tile:
        if name == PLAIN:
            return self.shape.plain()
        return self.shape.candidates(self.rows)[self.candidates.index(name)]

    def _proof_rows(self, width: int) -> int:
        rounded = self.shape.out_dtype != torch.float32
        return _CHUNK_ROWS + (_ROUNDED_OUTPUTS // width if rounded else 0)

    def _calls(self, ops: TritonOps) -> tuple[list[Call], list[Call]]:
        """Those to compare, and those to time."""
        raise NotImplementedError

    def _least_call(self, ops: TritonOps) -> Call:
        raise NotImplementedError


class LinearTrial(TileTrial, frozen=True):
    shape: tiles.LinearShape

    def _calls(self, ops: TritonOps) -> tuple[list[Call], list[Call]]:
        columns = min(self.shape.columns, _MOST_COLUMNS)
        weight = self._weight(ops, columns)
        timed = self._call(ops, weight, self.rows)
        copies = min(math.ceil(_COLD_BYTES / weight.data.nbytes), _TIMED_CALLS)
        others = [partial(timed, weight=self._weight(ops, columns)) for _ in range(copies - 1)]
        return [self._call(ops, weight, self._proof_rows(columns))], [timed, *others]

    def _least_call(self, ops: TritonOps) -> Call:
        return self._call(ops, self._weight(ops, 1), 1)

    def _weight(self, ops: TritonOps, columns: int) -> Weight:
        shape = self.shape
        matrices = self._matrices(ops, 1 + shape.gated, columns)
        biases = _noise(ops, 2, columns) if shape.bias else (None, None)
        if shape.gated:
            return ops.pack_gated(matrices[0], matrices[1], biases[0], biases[1])
        return ops.pack(matrices[0], biases[0])

    def _matrices(self, ops: TritonOps, count: int, columns: int) -> Sequence[Matrix]:
        depth, encoding, dtype = self.shape.depth, self.shape.encoding, self.shape.dtype
        if encoding is None:
            return _noise(ops, count, columns, depth, dtype=dtype).mul_(depth**-0.5).unbind()
        with ops.device:
            return [seeded(columns, depth, encoding, dtype) for _ in range(count)]

    def _call(self, ops: TritonOps, weight: Weight, rows: int) -> Call:
        shape, columns = self.shape, weight.out_features
        x = _activations(ops, weight, rows)
        return partial(
            ops.linear,
            x,
            weight=weight,
            out=x.new_empty(rows, columns, dtype=shape.out_dtype),
            residual=_noise(ops, rows, columns) if shape.residual else None,
            activation=shape.activation,
        )


class GroupedLinearTrial(LinearTrial, frozen=True):
    def _weight(self, ops: TritonOps, columns: int) -> Weight:
        parts = range(1 + self.shape.gated)
        return ops.pack_experts(*(self._matrices(ops, self.shape.experts, columns) for _ in parts))

    def _call(self, ops: TritonOps, weight: Weight, rows: int) -> Call:
        shape, x = self.shape, _activations(ops, weight, rows)
        routing = Routing.empty(rows, shape.chosen, shape.experts, ops.device)
        # Some experts are far more popular than others, so groups of all sizes are tried.
        logits = _noise(ops, rows, shape.experts) + _noise(ops, shape.experts)
        ops.route(logits, routing, renormalize=True)
        out = x.new_empty(rows * shape.chosen, weight.out_features, dtype=shape.out_dtype)
        return partial(
            ops.grouped_linear,
            x,
            weight=weight,
            routing=routing,
            out=out,
            activation=shape.activation,
        )


class AttentionTrial(TileTrial, frozen=True):
    shape: tiles.AttentionShape

    def _calls(self, ops: TritonOps) -> tuple[list[Call], list[Call]]:
        shape, split = self.shape, tiles.SPLIT_KEYS
        cache = self._cache(ops, max(1, _COLD_BYTES // self._cache(ops, 1).data.nbytes))
        few = [_chunk(end, 1) for end in (1, split, split + 1, 3 * split + 5)]
        few.append(_chunk(2 * split + 2, 5))
        chunks = self._proof_rows(shape.heads * shape.head_dim) // _CHUNK_ROWS
        many = [_chunk(split + _CHUNK_ROWS // 2 + i % split, _CHUNK_ROWS) for i in range(chunks)]
        proofs = [
            self._call(ops, cache, batch, window)
            for batch in (few, many)
            for window in (None, split - 3)
        ]

        # Small steps decode, with contexts of half a split to eight. Large ones are a prefill.
        decoding = (self.rows, self.rows, self.rows // 2, 0)[tiles.row_range(self.rows)]
        step = [_chunk(8 * split >> i % 5, 1) for i in range(decoding)]
        if prefill := self.rows - decoding:
            step.append(_chunk(2 * split + prefill, prefill))
        timed = self._call(ops, cache, step)
        others = [partial(timed, rows=_metadata(cache, step)) for _ in range(_TIMED_CALLS - 1)]
        return proofs, [timed, *others]

    def _least_call(self, ops: TritonOps) -> Call:
        return self._call(ops, self._cache(ops, 1), [_chunk(tiles.SPLIT_KEYS + 1, 1)])  # it merges

    def _cache(self, ops: TritonOps, pages: int) -> KVCache:
        cache = ops.new_kv(pages, self.shape.kv_heads, self.shape.head_dim, self.shape.dtype)
        cache.data.normal_()
        return cache

    def _call(
        self, ops: TritonOps, cache: KVCache, chunks: list[range], window: int | None = None
    ) -> Call:
        shape = self.shape
        q = _noise(ops, sum(map(len, chunks)), shape.heads * shape.head_dim)
        kv_head_of = [head * shape.kv_heads // shape.heads for head in range(shape.heads)]
        return partial(
            ops.attention,
            q,
            cache,
            rows=_metadata(cache, chunks),
            out=torch.empty_like(q, dtype=shape.out_dtype),
            scale=shape.head_dim**-0.5,
            kv_head_of=q.new_tensor(kv_head_of, dtype=torch.int32),
            window=window,
        )


def tune(
    device: Device, ops: TritonOps, decoding: bool, budget_s: float
) -> tuple[AutotuneResult, ...]:
    trials = _trials_for(ops, decoding)
    results = autotune(device, ops, trials, budget_s)
    for trial, result in zip(trials, results, strict=True):
        trial.adopt(ops, result.kept)
    device.release()
    return results


def _trials_for(ops: TritonOps, decoding: bool) -> list[TileTrial]:
    """For what `ops` has run on, those that matter most first."""
    trials: list[TileTrial] = []
    for shape, most in ops.tiles.most_rows.items():
        fewer = [limit for limit in tiles.ROW_LIMITS if decoding and limit < most]
        for rows in *fewer, min(most, _MOST_ROWS):
            if isinstance(shape, tiles.LinearShape):
                trials.append((GroupedLinearTrial if shape.experts else LinearTrial)(shape, rows))
            else:
                trials.append(AttentionTrial(shape, rows))
    trials.sort(key=lambda trial: _RANGE_ORDER.index(tiles.row_range(trial.rows)))
    return [trial for trial in trials if trial.candidates]


def _noise(ops: TritonOps, *sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(sizes, dtype=dtype, device=ops.device)


def _activations(ops: TritonOps, weight: Weight, rows: int) -> Tensor:
    depth = weight.in_features
    x = _noise(ops, rows, depth + -depth % 8, dtype=weight.dtype)  # with aligned rows
    x *= torch.randn_like(x).exp_()  # outliers
    return x[:, :depth]


def _chunk(context: int, rows: int) -> range:
    """The last positions of a sequence."""
    return range(context - rows, context)


def _metadata(cache: KVCache, chunks: list[range]) -> AttentionMetadata:
    """Each chunk is of a sequence of its own, on pages drawn from the whole cache."""
    ints = partial(cache.data.new_tensor, dtype=torch.int32)
    sizes = len(chunks), pages_for(max(chunk.stop for chunk in chunks))
    table = torch.randint(len(cache.data), sizes, dtype=torch.int32, device=cache.data.device)
    slots = ints([slot for slot, chunk in enumerate(chunks) for _ in chunk])
    positions = ints([position for chunk in chunks for position in chunk])
    return AttentionMetadata(table, slots, positions, positions)
