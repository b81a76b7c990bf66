"""The C backend. It checks every tensor here, because the library sees only addresses."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shared import cores
from shared.model.activations import Activation
from shared.model.paging import PAGE_TOKENS
from shared.ops.forms import checked, dense, head_count, rotary_head_dim
from shared.ops.interface import AttentionMetadata, KVCache, Ops, Weight
from shared.ops.library import Library, Op, arithmetic_of, encode
from shared.ops.memory import Arena, untouched
from shared.ops.routing import Routing
from shared.ops.sampling.launching import KernelSamplerOps
from shared.ops.states import DeltaHeads, StateCache, StateMetadata, conv_taps, state_fields

_PANEL = 16
_MAX_HEAD_DIM = 512
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_BF16_PAIRS = 3
_CODES = {"int4": 1, "int8": 2, "fp8": 3, "w8a8": 4}
_ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 3, "quick_gelu": 4, "sigmoid": 5}

# A tensor stands for its address, and None for NULL.
Field = Tensor | float | None

_checked = functools.partial(checked, torch.device("cpu"))
_dense = functools.partial(dense, torch.device("cpu"))


def _matrix(x: Tensor | None, rows: int, columns: int) -> tuple[Field, ...]:
    return (None, 0) if x is None else (_checked(x, torch.float32, rows, columns), x.stride(0))


def _dtype_code(dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise ValueError(f"The kernels take float32, bfloat16 or float16, not {dtype}.")
    return _DTYPES[dtype]


def _weight(weight: Weight) -> tuple[Field, ...]:
    sizes = weight.out_features, weight.in_features
    widened = weight.scaling and weight.scaling.encoding.kind != "int4"
    dtype = torch.float32 if widened else weight.dtype
    return weight.data, weight.bias, _dtype_code(dtype), *sizes, weight.gated


def _product(weight: Weight, activation: Activation | None) -> tuple[Field, ...]:
    scaling: tuple[Field, ...] = 0, 0, None, None, None
    if own := weight.scaling:
        scaling = _CODES[own.encoding.kind], own.encoding.group, own.scales, own.zeros, own.order
    return *_weight(weight), _ACTIVATIONS[activation], *scaling


def _groups(routing: Routing, experts: int) -> tuple[Field, ...]:
    routing.check(torch.device("cpu"), experts)
    return routing.order, routing.counts, experts


def _panel_count(columns: int, parts: int) -> int:
    panels = -(-columns // _PANEL) * parts
    return panels + -panels % 4


def _cache(cache: KVCache, in_pairs: bool) -> tuple[Field, ...]:
    data = cache.data
    paired = in_pairs and data.dtype == torch.bfloat16 and cache.head_dim % 2 == 0
    dtype = _BF16_PAIRS if paired else _dtype_code(data.dtype)
    strides = (data.stride(axis) * data.itemsize for axis in (0, 1))
    return data, dtype, data.shape[0], cache.kv_heads, cache.head_dim, *strides


def _rows(rows: AttentionMetadata, count: int) -> tuple[Field, ...]:
    table = _checked(rows.page_table, torch.int32, *rows.page_table.shape)
    vectors = rows.slots, rows.positions, rows.last_visible
    return table, table.stride(0), *table.shape, *(_checked(v, torch.int32, count) for v in vectors)


def _states(cache: StateCache, runs: StateMetadata, count: int) -> tuple[Field, ...]:
    fields = state_fields(torch.device("cpu"), cache, runs, count)
    return len(cache.memory), len(cache.offsets), *fields


class _Recording:
    """Encoded calls, and the tensors whose addresses they hold."""

    def __init__(self) -> None:
        self.calls = bytearray()
        self.tensors: list[Tensor] = []


class _PerThread(threading.local):
    recording: _Recording | None = None


class NativeOps(Ops):
    def __init__(self, library: Library, instruction_set: str) -> None:
        self.name = instruction_set
        self.sampler = KernelSamplerOps(
            self.device, lambda name, *fields: self._call(Op[name.upper()], *fields)
        )
        self._library = library
        self._in_pairs = library.attends_in_pairs(instruction_set)
        self._arena = Arena()
        self._threads: int | None = None
        self._local = _PerThread()

    @property
    def arithmetic(self) -> str:
        return arithmetic_of(self.name)

    def set_threads(self, count: int | None) -> None:
        self._threads = count

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self._in_pairs and dtype == torch.bfloat16 else torch.float32

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        outer, recording = self._local.recording, _Recording()
        self._local.recording = recording
        try:
            run()
        finally:
            self._local.recording = outer
        calls = bytes(recording.calls)
        return lambda: self._submit(calls, recording.tensors)

    def _call(self, op: Op, *fields: Field) -> None:
        numbers = [f.data_ptr() if isinstance(f, Tensor) else 0 if f is None else f for f in fields]
        self._submit(encode(op, *numbers), [f for f in fields if isinstance(f, Tensor)])

    def _submit(self, calls: bytes, tensors: list[Tensor]) -> None:
        if (recording := self._local.recording) is not None:
            recording.calls += calls
            recording.tensors += tensors
        else:
            self._library.run(self.name, calls, self._threads or cores.threads())

    def _lay_out(self, experts: list[list[Tensor]]) -> Tensor:
        first, parts = experts[0][0], len(experts[0])
        (columns, depth), dtype = first.shape, first.dtype
        shape = len(experts), _panel_count(columns, parts), depth + depth % 2, _PANEL
        data = self._arena.zeros(shape, dtype)
        for own, matrices in zip(data, experts, strict=True):
            sources = [_checked(matrix.contiguous(), dtype, columns, depth) for matrix in matrices]
            weight = Weight(own, None, columns, depth, gated=parts == 2)
            self._call(Op.PACK, *_weight(weight), sources[0], sources[-1])
        return data

    def _lay_out_biases(self, biases: Tensor) -> Tensor:
        parts, columns = biases.shape
        width = _panel_count(columns, parts) * _PANEL // parts
        padded = functional.pad(biases, (0, width - columns))
        return padded.view(parts, -1, _PANEL).transpose(0, 1).contiguous()

    def _lay_out_words(self, experts: list[list[Tensor]], word_bytes: int) -> Tensor:
        first, parts = experts[0][0], len(experts[0])
        columns, row_bytes = len(first), first.shape[1] * first.itemsize
        word, words = torch.int32 if word_bytes == 4 else torch.int16, -(-row_bytes // word_bytes)
        data = self._arena.zeros((len(experts), _panel_count(columns, parts), words, _PANEL), word)
        padded = torch.zeros(columns + -columns % _PANEL, words, dtype=word)
        panels = padded.unflatten(0, (-1, _PANEL)).mT
        for own, matrices in zip(data, experts, strict=True):
            for part, matrix in enumerate(matrices):
                padded.view(first.dtype)[:columns, : first.shape[1]] = matrix
                own[part::parts][: len(panels)] = panels
        return data

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        count, columns = x.shape[0], weight.out_features
        results = *_matrix(out, count, columns), *_matrix(residual, count, columns)
        inputs = _matrix(x, count, weight.in_features)
        self._call(Op.LINEAR, count, *inputs, *results, *_product(weight, activation))

    def route(
        self, logits: Tensor, routing: Routing, renormalize: bool, scales: Tensor | None = None
    ) -> None:
        (count, chosen), experts = routing.experts.shape, logits.shape[1]
        results = routing.experts, routing.weights, *_groups(routing, experts)
        weighing = renormalize, None if scales is None else _checked(scales, torch.float32, experts)
        self._call(Op.ROUTE, count, chosen, *_matrix(logits, count, experts), *results, *weighing)

    def grouped_linear(
        self,
        x: Tensor,
        weight: Weight,
        routing: Routing,
        out: Tensor,
        activation: Activation | None = None,
    ) -> None:
        pairs, columns, sharing = len(routing.order), weight.out_features, routing.sharing(x)
        inputs = _matrix(x, pairs // sharing, weight.in_features)
        results = *_matrix(out, pairs, columns), *_matrix(None, pairs, columns)
        product = *inputs, *results, *_product(weight, activation)
        self._call(Op.LINEAR, pairs, *product, *_groups(routing, len(weight.data)), sharing)

    def weighted_sum(
        self, x: Tensor, weights: Tensor, out: Tensor, residual: Tensor | None = None
    ) -> None:
        (count, terms), width = weights.shape, x.shape[1]
        inputs = *_matrix(x, count * terms, width), *_matrix(weights, count, terms)
        results = *_matrix(out, count, width), *_matrix(residual, count, width)
        self._call(Op.WEIGHTED_SUM, count, terms, width, *inputs, *results)

    def embed(
        self, table: Tensor, tokens: Tensor, rows: AttentionMetadata, out: Tensor, scale: float
    ) -> None:
        count, (vocabulary, width) = len(rows.slots), table.shape
        source = _dense(table, table.dtype, *table.shape), _dtype_code(table.dtype), vocabulary
        ids = _dense(tokens, torch.int32, *tokens.shape), *tokens.shape
        places = (_checked(v, torch.int32, count) for v in (rows.slots, rows.positions))
        result = _matrix(out, count, width)
        self._call(Op.EMBED, count, width, *source, *ids, *places, *result, float(scale))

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
        places = _checked(positions, torch.int32, len(positions), count), positions.stride(0)
        turns = _checked(axes, torch.int32, half), _checked(frequencies, torch.float32, half)
        results = *_matrix(cos, count, half), *_matrix(sin, count, half)
        self._call(Op.ROPE_ANGLES, count, half, *places, *turns, *results, float(gain))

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
        sizes = x.shape[0], head_count(x, width), width
        matrices = (field for m in (x, out, residual) for field in _matrix(m, *x.shape))
        vectors = (v if v is None else _checked(v, torch.float32, width) for v in (weight, bias))
        self._call(Op.NORM, *sizes, *matrices, *vectors, float(eps), center)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        matrices = *_matrix(x, *x.shape), *_matrix(gates, *x.shape)
        self._call(Op.GATE, *x.shape, *matrices, _ACTIVATIONS[activation])

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._call(Op.SOFT_CAP, *x.shape, *_matrix(x, *x.shape), float(cap))

    def causal_conv(
        self, x: Tensor, weight: Tensor, cache: StateCache, runs: StateMetadata
    ) -> None:
        count, width = x.shape
        sizes = count, width, conv_taps(self.device, weight, width, cache)
        states = _states(cache, runs, count)
        self._call(Op.CAUSAL_CONV, *sizes, *_matrix(x, count, width), weight, *states)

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
        self._call(
            Op.DELTA_RULE,
            *(count, *heads),
            *(*_matrix(qk, count, qk.shape[1]), *_matrix(v, *v.shape)),
            *_matrix(gates, count, 2 * heads.values),
            _dense(decay, torch.float32, 2, heads.values),
            *(_checked(key_head_of, torch.int32, heads.values), float(scale)),
            *_states(cache, runs, count),
        )

    def new_kv(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        if head_dim > _MAX_HEAD_DIM:
            raise ValueError(f"The kernels take heads of up to {_MAX_HEAD_DIM}, not {head_dim}.")
        block = (2 * head_dim + -head_dim % _PANEL) * PAGE_TOKENS
        data = untouched((kv_heads, pages, block), dtype)
        return KVCache(data.transpose(0, 1), kv_heads, head_dim)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int | None = None) -> None:
        count, half, head_dim = x.shape[0], cos.shape[1], rotary_head_dim(cos, head_dim)
        angles = *_matrix(cos, count, half), *_matrix(sin, count, half)
        sizes = count, head_count(x, head_dim), head_dim, half
        self._call(Op.ROPE, *sizes, *_matrix(x, *x.shape), *angles)

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata) -> None:
        count, width = k.shape[0], cache.kv_heads * cache.head_dim
        matrices = *_matrix(k, count, width), *_matrix(v, count, width)
        places = *_cache(cache, self._in_pairs), *_rows(rows, count)
        self._call(Op.WRITE_KV, count, *matrices, *places)

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        rows: AttentionMetadata,
        out: Tensor,
        scale: float,
        kv_head_of: Tensor,
        window: int | None = None,
    ) -> None:
        count, heads = q.shape[0], head_count(q, cache.head_dim)
        matrices = *_matrix(q, *q.shape), *_matrix(out, *q.shape)
        view = _checked(kv_head_of, torch.int32, heads), float(scale), window or 0
        self._call(
            Op.ATTENTION,
            count,
            heads,
            *matrices,
            *_cache(cache, self._in_pairs),
            *_rows(rows, count),
            *view,
        )
