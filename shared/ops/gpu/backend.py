"""Checks tensors and launches the Triton kernels.

Every compile-time constant follows from the model's shape and dtype and from the tile, and only
the grid from the batch. No call waits for the device, so the caller must check the attention
metadata.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import torch
import triton
from torch import Tensor

from shared.model.activations import Activation
from shared.model.paging import PAGE_TOKENS
from shared.model.quantization.matrix import W8A8, CodeFormat, Matrix
from shared.ops.forms import checked, dense, head_count, rotary_head_dim
from shared.ops.gpu import attention, experts, integer, linear, recurrent, rowwise, sampler, tiles
from shared.ops.gpu.jit import Kernel
from shared.ops.interface import AttentionMetadata, KVCache, Ops, Weight
from shared.ops.routing import Routing
from shared.ops.sampling.launching import KernelSamplerOps
from shared.ops.states import DeltaHeads, StateCache, StateMetadata, conv_taps, state_fields

_MAX_HEAD_DIM = 512
_BLOCK = 1024
_NO_WINDOW = 2**30
_ROW_PROGRAMS = 131  # a prime, so that the first rows of a prefill's runs go to different programs
_CONV_COLUMNS = 128
_STATE_COLUMNS = 8  # of a head 128 deep, they take 32 registers in each thread of a warp
_PARTS_BYTES = 64 << 20
_OPERANDS = torch.bfloat16, torch.float16

Argument = Tensor | float | None


class TritonOps(Ops):
    name = "triton"

    # Unfused, an expression rounds alike in every kernel that holds it.
    OPTIONS = MappingProxyType({"enable_fp_fusion": False})

    def __init__(self, device: torch.device) -> None:
        """`device` is a GPU, or the CPU if Triton was imported with TRITON_INTERPRET=1."""
        self.device = torch.empty(0, device=device).device  # with its index
        self._checked = functools.partial(checked, self.device)
        self.sampler = KernelSamplerOps(self.device, self._launch_sampler)
        code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self.build = hashlib.sha256(code + triton.__version__.encode()).hexdigest()[:16]
        self._parts = torch.empty(_PARTS_BYTES // 4, dtype=torch.float32, device=self.device)
        self.tiles = tiles.TileTable()

    def set_threads(self, count: int | None) -> None:
        """The host computes nothing."""

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], *arguments: Argument, **constants: object
    ) -> None:
        if all(grid):
            # Triton launches on the thread's current device; -1 leaves that alone.
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                kernel[grid](*arguments, **constants, **self.OPTIONS)

    def _lay_out(self, experts: list[list[Tensor]]) -> Tensor:
        """With rows that can be read 16 bytes at a time."""
        (columns, depth), dtype = experts[0][0].shape, experts[0][0].dtype
        shape = len(experts), len(experts[0]), columns, depth + -depth % 8
        data = torch.zeros(shape, dtype=dtype, device=self.device)
        for own, parts in zip(data, experts, strict=True):
            for rows, matrix in zip(own, parts, strict=True):
                rows[:, :depth].copy_(matrix.detach())
        return data

    def _pack(self, experts: Sequence[Sequence[Matrix]]) -> Weight:
        """Tensor cores take signed codes, and a tile reads one group's scales at a time."""
        weight = super()._pack(experts)
        if weight.scaling is None or weight.scaling.encoding != W8A8:
            return weight
        scaling = replace(weight.scaling, scales=weight.scaling.scales.mT.contiguous())
        return replace(weight, data=weight.data.bitwise_xor_(128).view(torch.int8), scaling=scaling)

    def _inputs(self, x: Tensor, weight: Weight) -> tuple[Argument, ...]:
        """`x` as a product reads it, its row stride in eights, and its scales if it is codes."""
        if weight.scaling is None or weight.scaling.encoding != W8A8:
            x = _aligned(x, weight.dtype)
            return x, x.stride(0) // 8, None
        (count, depth), block = x.shape, _BLOCK // W8A8.group
        groups = triton.cdiv(depth, W8A8.group)
        codes = x.new_empty(count, groups * W8A8.group, dtype=torch.int8)
        scales = x.new_empty(count, groups, dtype=torch.float32)
        grid, fields = (count, triton.cdiv(groups, block)), (x, x.stride(0), codes, scales)
        self.launch(integer.quantize_rows, grid, *fields, DEPTH=depth, GROUPS=groups, BLOCK=block)
        return codes, codes.stride(0) // 8, scales

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
        tile: tiles.LinearTile | None = None,  # in place of the chosen one
    ) -> None:
        count, columns, depth = x.shape[0], weight.out_features, weight.in_features
        dtype, (encoding, order, *scaling) = weight.dtype, _scaling(weight)
        extras = weight.gated, weight.bias is not None, residual is not None, activation
        shape = tiles.LinearShape(dtype, columns, depth, *extras, out.dtype, encoding=encoding)
        tile = tile or self.tiles.pick(shape, count, shape.plain())
        self._operand(x, count, depth)
        inputs = self._inputs(x if order is None else x.index_select(1, order), weight)
        self.launch(
            linear.linear,
            (triton.cdiv(count, tile.rows) * triton.cdiv(columns, tile.columns),),
            *(*inputs, weight.data, *scaling, weight.bias),
            *self._matrix(residual, count, columns),
            *self._operand(out, count, columns),
            *(count, columns),
            **_product_constants(weight, activation, tile),
        )

    def route(
        self, logits: Tensor, routing: Routing, renormalize: bool, scales: Tensor | None = None
    ) -> None:
        (count, chosen), expert_count = routing.experts.shape, logits.shape[1]
        routing.check(self.device, expert_count)
        self.launch(
            experts.route,
            (count,),
            *(*self._matrix(logits, count, expert_count), expert_count),
            *(routing.experts, routing.weights),
            None if scales is None else self._checked(scales, torch.float32, expert_count),
            CHOSEN=chosen,
            RENORMALIZE=renormalize,
            EXPERTS=triton.next_power_of_2(expert_count),
            num_warps=1,
        )
        fields = routing.experts, count * chosen, routing.order, routing.counts
        self.launch(experts.group, (expert_count,), *fields, BLOCK=_BLOCK)

    def grouped_linear(
        self,
        x: Tensor,
        weight: Weight,
        routing: Routing,
        out: Tensor,
        activation: Activation | None = None,
        tile: tiles.LinearTile | None = None,  # in place of the chosen one
    ) -> None:
        (count, chosen), expert_count = routing.experts.shape, len(weight.data)
        routing.check(self.device, expert_count)
        pairs, sharing = count * chosen, routing.sharing(x)
        dtype, columns, depth = weight.dtype, weight.out_features, weight.in_features
        encoding, orders, *scaling = _scaling(weight)
        extras = weight.gated, False, False, activation, out.dtype
        shape = tiles.LinearShape(dtype, columns, depth, *extras, expert_count, chosen, encoding)
        tile = tile or self.tiles.pick(shape, count, shape.plain())
        self._operand(x, pairs // sharing, depth)
        if orders is not None:  # each pair gets a row of its own, in the order of its expert
            own = orders.index_select(0, routing.experts.flatten()).long()
            x, sharing = x.gather(1, own.view(len(x), sharing * depth)).view(pairs, depth), 1
        begun = min(pairs, expert_count)  # at worst, so many tiles hold only one pair
        self.launch(
            linear.grouped_linear,
            (triton.cdiv(columns, tile.columns), begun + (pairs - begun) // tile.rows),
            *(*self._inputs(x, weight), sharing, weight.data, *scaling),
            *(routing.order, routing.counts, expert_count),
            *(*self._operand(out, pairs, columns), columns),
            EXPERTS=triton.next_power_of_2(expert_count),
            **_product_constants(weight, activation, tile),
        )

    def weighted_sum(
        self, x: Tensor, weights: Tensor, out: Tensor, residual: Tensor | None = None
    ) -> None:
        (count, terms), width = weights.shape, x.shape[1]
        self.launch(
            experts.weighted_sum,
            (count, triton.cdiv(width, _BLOCK)),
            *(*self._matrix(x, count * terms, width), *self._matrix(weights, count, terms)),
            *(*self._matrix(out, count, width), *self._matrix(residual, count, width), width),
            TERMS=terms,
            BLOCK=_BLOCK,
        )

    def embed(
        self, table: Tensor, tokens: Tensor, rows: AttentionMetadata, out: Tensor, scale: float
    ) -> None:
        count, width = len(rows.slots), table.shape[1]
        self.launch(
            rowwise.embed,
            (count, triton.cdiv(width, _BLOCK)),
            *(dense(self.device, table, table.dtype, *table.shape), width),
            *(self._checked(tokens, torch.int32, *tokens.shape), tokens.stride(0)),
            *(self._checked(v, torch.int32, count) for v in (rows.slots, rows.positions)),
            *(*self._matrix(out, count, width), float(scale)),
            BLOCK=_BLOCK,
        )

    def rope_angles(
        self,
        positions: Tensor,
        axes: Tensor,
        frequencies: Tensor,
        gain: float,
        cos: Tensor,
        sin: Tensor,
    ) -> None:
        count, half = cos.shape
        self.launch(
            rowwise.rope_angles,
            (count,),
            *(self._checked(positions, torch.int32, len(positions), count), positions.stride(0)),
            self._checked(axes, torch.int32, half),
            *(self._checked(frequencies, torch.float32, half), half, float(gain)),
            *(*self._matrix(cos, count, half), *self._matrix(sin, count, half)),
            BLOCK=triton.next_power_of_2(half),
        )

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        eps: float,
        *,
        center: bool = False,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        width = weight.shape[0]
        block = triton.next_power_of_2(width)
        self.launch(
            rowwise.norm,
            (x.shape[0], head_count(x, width)),
            *self._matrix(x, *x.shape),
            *self._operand(out, *x.shape),
            *self._matrix(residual, *x.shape),
            *(v if v is None else self._checked(v, torch.float32, width) for v in (weight, bias)),
            float(eps),
            CENTER=center,
            WIDTH=width,
            BLOCK=block,
            num_warps=min(max(block // 256, 1), 8),
        )

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        count, width = x.shape
        fields = *self._operand(x, count, width), *self._matrix(gates, count, width), width
        grid = count, triton.cdiv(width, _BLOCK)
        self.launch(rowwise.gate, grid, *fields, ACTIVATION=activation, BLOCK=_BLOCK)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        count, width = x.shape
        fields = *self._matrix(x, count, width), width, float(cap)
        self.launch(rowwise.soft_cap, (count, triton.cdiv(width, _BLOCK)), *fields, BLOCK=_BLOCK)

    def causal_conv(
        self, x: Tensor, weight: Tensor, cache: StateCache, runs: StateMetadata
    ) -> None:
        count, width = x.shape
        self.launch(
            recurrent.causal_conv,
            (min(count, _ROW_PROGRAMS), triton.cdiv(width, _CONV_COLUMNS)),
            *(*self._matrix(x, count, width), width, weight),
            *(*state_fields(self.device, cache, runs, count), count),
            TAPS=conv_taps(self.device, weight, width, cache),
            BLOCK=_CONV_COLUMNS,
        )

    def delta_rule(
        self,
        qk: Tensor,
        v: Tensor,
        gates: Tensor,
        decay: Tensor,
        cache: StateCache,
        runs: StateMetadata,
        scale: float,
        key_head_of: Tensor,
    ) -> None:
        count, heads = len(v), DeltaHeads.of(qk, v, cache)
        self.launch(
            recurrent.delta_rule,
            (min(count, _ROW_PROGRAMS), heads.values, triton.cdiv(heads.value_dim, _STATE_COLUMNS)),
            *(*self._matrix(qk, count, qk.shape[1]), *self._matrix(v, *v.shape)),
            *self._matrix(gates, count, 2 * heads.values),
            dense(self.device, decay, torch.float32, 2, heads.values),
            *(self._checked(key_head_of, torch.int32, heads.values), heads.keys, float(scale)),
            *(*state_fields(self.device, cache, runs, count), count),
            KEY_DIM=heads.key_dim,
            VALUE_DIM=heads.value_dim,
            PADDED_KEY_DIM=triton.next_power_of_2(heads.key_dim),
            COLUMNS=_STATE_COLUMNS,
            num_warps=1,
        )

    def new_kv(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        if head_dim > _MAX_HEAD_DIM or head_dim % 2:
            raise ValueError(
                f"The kernels take heads of an even width up to {_MAX_HEAD_DIM}, not {head_dim}."
            )
        shape = pages, PAGE_TOKENS, kv_heads, 2, head_dim
        return KVCache(torch.empty(shape, dtype=dtype, device=self.device), kv_heads, head_dim)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int | None = None) -> None:
        head_dim = rotary_head_dim(cos, head_dim)
        fields = *self._rotation(x, cos, sin, head_dim), *[None] * 11
        self._rope_kv(x.shape, head_dim, cos.shape[1], *fields)

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata) -> None:
        self._rope_kv(k.shape, cache.head_dim, 0, *[None] * 7, *self._storing(k, v, cache, rows))

    def rope_kv(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache,
        rows: AttentionMetadata,
    ) -> None:
        head_dim = rotary_head_dim(cos, cache.head_dim)
        shape = k.shape[0], max(q.shape[1], k.shape[1])
        self._checked(q, torch.float32, k.shape[0], q.shape[1])
        fields = *self._rotation(q, cos, sin, head_dim), *self._storing(k, v, cache, rows)
        self._rope_kv(shape, head_dim, cos.shape[1], *fields)

    def _rope_kv(
        self, shape: tuple[int, ...], head_dim: int, turned: int, *fields: Argument
    ) -> None:
        grid, half = (shape[0], triton.cdiv(shape[1], _BLOCK)), head_dim // 2
        self.launch(rowwise.rope_kv, grid, *fields, HALF=half, TURNED=turned, BLOCK=_BLOCK // 2)

    def _rotation(self, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> tuple[Argument, ...]:
        shape = x.shape[0], cos.shape[1]
        angles = *self._matrix(cos, *shape), *self._matrix(sin, *shape)
        return *self._matrix(x, *x.shape), head_count(x, head_dim), *angles

    def _storing(
        self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata
    ) -> tuple[Argument, ...]:
        shape = k.shape[0], cache.kv_heads * cache.head_dim
        matrices = *self._matrix(k, *shape), *self._matrix(v, *shape)
        return *matrices, *self._paging(cache, rows, k.shape[0])

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        rows: AttentionMetadata,
        out: Tensor,
        scale: float,
        kv_head_of: Tensor,
        window: int | None = None,
        tile: tiles.AttentionTile | None = None,  # in place of the chosen one
    ) -> None:
        count, heads = q.shape[0], head_count(q, cache.head_dim)
        if heads > attention.MOST_HEADS.value:
            raise ValueError(f"The kernels take {attention.MOST_HEADS.value} heads, not {heads}.")
        shape = tiles.AttentionShape(
            cache.data.dtype, cache.head_dim, heads, cache.kv_heads, out.dtype
        )
        tile = tile or self.tiles.pick(shape, count, shape.plain())
        part_floats = max(1, count) * heads * (shape.padded_dim + attention.PART_TAIL.value)
        most_splits = triton.cdiv(rows.page_table.shape[1] * PAGE_TOKENS, tiles.SPLIT_KEYS)
        room = max(1, min(most_splits, len(self._parts) // part_floats))
        spread = min(room, triton.cdiv(tile.programs, max(1, count * cache.kv_heads)))
        parts = self._parts, room if spread > 1 else 1
        tiles_of_heads = triton.cdiv(heads - cache.kv_heads + 1, tile.queries)  # to a KV head
        q = _aligned(self._checked(q, torch.float32, *q.shape), torch.float32)
        result = _aligned(self._operand(out, *q.shape)[0], out.dtype)
        last_visible = self._checked(rows.last_visible, torch.int32, count)
        visible = last_visible, min(window or _NO_WINDOW, _NO_WINDOW)
        sizes = {"HEAD_DIM": cache.head_dim, "PADDED_DIM": shape.padded_dim}
        self.launch(
            attention.attention,
            (min(count, _ROW_PROGRAMS), cache.kv_heads * tiles_of_heads, spread),
            *(q, q.stride(0) // 8, result, result.stride(0) // 8),
            *(*self._paging(cache, rows, count), *visible, *parts),
            *(self._checked(kv_head_of, torch.int32, heads), heads, count, float(scale)),
            **sizes,
            SPLIT=tiles.SPLIT_KEYS,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if spread > 1:
            fields = result, result.stride(0) // 8, *parts
            self.launch(attention.merge, (count, heads), *fields, **sizes, num_warps=1)
        if result is not out:
            out.copy_(result)

    def _launch_sampler(self, name: str, count: int, *fields: Argument) -> None:
        self.launch(sampler.KERNELS[name], (count,), *fields, BLOCK=4 * _BLOCK, num_warps=16)

    def _matrix(self, x: Tensor | None, rows: int, columns: int) -> tuple[Argument, ...]:
        if x is None:
            return None, None
        return self._checked(x, torch.float32, rows, columns), x.stride(0)

    def _operand(self, x: Tensor, rows: int, columns: int) -> tuple[Tensor, int]:
        dtype = x.dtype if x.dtype in _OPERANDS else torch.float32
        return self._checked(x, dtype, rows, columns), x.stride(0)

    def _paging(self, cache: KVCache, rows: AttentionMetadata, count: int) -> tuple[Argument, ...]:
        table = self._checked(rows.page_table, torch.int32, *rows.page_table.shape)
        vectors = (self._checked(v, torch.int32, count) for v in (rows.slots, rows.positions))
        page_eights = cache.data.stride(0) // 8
        return cache.data, page_eights, cache.kv_heads, table, table.stride(0), *vectors


def _scaling(
    weight: Weight,
) -> tuple[CodeFormat | None, Tensor | None, Tensor | None, Tensor | None]:
    own = weight.scaling
    return (own.encoding, own.order, own.scales, own.zeros) if own else (None, None, None, None)


def _product_constants(
    weight: Weight, activation: Activation | None, tile: tiles.LinearTile
) -> dict[str, object]:
    kind, group = "floats", tile.terms
    if weight.scaling:
        kind, group, _ = weight.scaling.encoding
        if group >= weight.in_features:  # the only one may as well end with a turn of the loop
            group += -group % tile.terms
    return {
        "DEPTH": weight.in_features,
        "ROW_SIZE": weight.data.shape[-1],
        "CODES": kind,
        "GROUP": group,
        "SPAN": math.gcd(group, tile.terms),
        "GATED": weight.gated,
        "ACTIVATION": activation or "none",
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "TERMS": tile.terms,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def _aligned(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, or else a copy, in `dtype` and with rows that can be read 16 bytes at a time."""
    if x.dtype == dtype and not x.data_ptr() % 16 and not x.stride(0) % 8:
        return x
    count, width = x.shape
    return x.new_empty(count, width + -width % 8, dtype=dtype)[:, :width].copy_(x)
