"""The gated delta rule, behind a short causal convolution. Ranks divide its value heads.

    q, k, v = silu(conv(qkv(x)))
    read = delta_rule(q / |q|, k / |k|, v, b(x), a(x))
    out = output(norm(read) * silu(z(x)))

It keeps no KV. Its state is the convolution's last inputs, and a matrix for each value head.
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from decoder_service.models.cache.shapes import StateShape
from decoder_service.models.shard import Shard
from decoder_service.models.spec import DeltaSpec, ModelSpec
from decoder_service.models.sublayer import (
    AllGather,
    BufferShape,
    Call,
    ForwardBatch,
    LayerReader,
    Shapes,
    Sublayer,
)
from shared.model.elementary import inverse_root

if TYPE_CHECKING:
    from torch import Tensor

    from shared.ops.states import StateCache

_QKV, _Z, _B, _A = (f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
_OUTPUT = "linear_attn.out_proj"
_CONV, _NORM = "linear_attn.conv1d.weight", "linear_attn.norm.weight"
_LOG_RATE, _BIAS = "linear_attn.A_log", "linear_attn.dt_bias"

_LENGTH_EPS = 1e-6  # added to a query's or key's squared length, whatever the config says


class _Share(NamedTuple):
    """A rank's value heads, and the key heads that they read, which a neighbour may hold too."""

    delta: DeltaSpec
    values: range
    keys: range

    @classmethod
    def of(cls, spec: ModelSpec, shard: Shard) -> "_Share":
        delta = spec.delta
        assert delta is not None
        values = shard.columns(delta.value_heads).shares[shard.tensor_rank]
        return cls(delta, values, range(values[0] // delta.group, values[-1] // delta.group + 1))

    @property
    def channels(self) -> tuple[slice, slice, slice]:
        """Its queries, keys and values, among the whole convolution's."""
        delta, keys = self.delta, self.delta.key_heads * self.delta.key_dim
        return (
            _columns(self.keys, delta.key_dim),
            _columns(self.keys, delta.key_dim, keys),
            _columns(self.values, delta.value_dim, 2 * keys),
        )

    @property
    def qk_width(self) -> int:
        return 2 * len(self.keys) * self.delta.key_dim

    @property
    def v_width(self) -> int:
        return len(self.values) * self.delta.value_dim


def _columns(heads: range, width: int, first: int = 0) -> slice:
    return slice(first + heads.start * width, first + heads.stop * width)


class GatedDelta(Sublayer):
    @staticmethod
    def weight_shapes(spec: ModelSpec) -> Shapes:
        whole, hidden = _Share.of(spec, Shard()), spec.hidden_size
        channels, heads = whole.qk_width + whole.v_width, len(whole.values)
        return {
            f"{_QKV}.weight": (channels, hidden),
            f"{_Z}.weight": (whole.v_width, hidden),
            f"{_B}.weight": (heads, hidden),
            f"{_A}.weight": (heads, hidden),
            f"{_OUTPUT}.weight": (hidden, whole.v_width),
            _CONV: (channels, 1, whole.delta.taps),
            _LOG_RATE: (heads,),
            _BIAS: (heads,),
            _NORM: (whole.delta.value_dim,),
        }

    @staticmethod
    def cache_shape(spec: ModelSpec, shard: Shard, index: int) -> StateShape:
        share = _Share.of(spec, shard)
        inputs = share.delta.taps - 1, share.qk_width + share.v_width
        matrices = len(share.values), share.delta.key_dim * share.delta.value_dim
        return StateShape((inputs, matrices))

    def __init__(self, reader: LayerReader) -> None:
        spec, shard, ops = reader.spec, reader.shard, reader.ops
        self._spec, self._share = spec, _Share.of(spec, shard)
        delta, values, keys = self._share
        self._columns = shard.columns(delta.value_heads, delta.value_dim)
        channels, heads = self._share.channels, _columns(values, 1)

        qkv = ((_QKV, part) for part in channels)
        self._qkvz = ops.pack(*reader.linear(*qkv, (_Z, self._columns.own)))
        # A product of their own, since they stay floats beside quantised weights.
        self._gates = ops.pack(*reader.linear((_B, heads), (_A, heads), as_stored=True))
        self._output = ops.pack(*reader.linear((_OUTPUT, shard.columns(spec.hidden_size).own)))

        self._conv = reader.floats(*((_CONV, part) for part in channels))[:, 0].T.contiguous()
        self._decay = reader.floats((_LOG_RATE, heads), (_BIAS, heads)).view(2, -1)
        self._norm = reader.floats((_NORM, slice(None)))  # without the other norms' offset
        # With this weight, an RMS norm leaves a head with a length of 1.
        self._unit_norm = self._norm.new_full((delta.key_dim,), inverse_root(delta.key_dim))
        self._key_head_of = reader.indices([head // delta.group - keys.start for head in values])

    def tensors(self) -> "Iterator[Tensor]":
        yield from (*self._qkvz.tensors, *self._gates.tensors, *self._output.tensors)
        yield from (self._conv, self._decay, self._norm, self._unit_norm, self._key_head_of)

    def buffers(self) -> dict[str, BufferShape]:
        return {
            "delta qkvz": BufferShape(self._qkvz.out_features),
            "delta gates": BufferShape(self._gates.out_features),
            "delta read": BufferShape(self._output.in_features, operand=True),
        }

    def calls(
        self,
        batch: ForwardBatch,
        cache: "tuple[StateCache, StateCache]",
        x: "Tensor",
        out: "Tensor",
        residual: "Tensor | None",
    ) -> Iterator[Call]:
        ops, runs, share = batch.ops, batch.states, self._share
        assert runs is not None
        qkvz, gates, read = (batch.buffers[f"delta {name}"] for name in ("qkvz", "gates", "read"))
        qk, v, z = qkvz.split([share.qk_width, share.v_width, share.v_width], dim=1)
        (inputs, matrices), key_dim, own = cache, share.delta.key_dim, read[:, self._columns.own]

        yield partial(ops.linear, x, self._qkvz, qkvz)
        yield partial(ops.linear, x, self._gates, gates)
        yield partial(ops.causal_conv, qkvz[:, : -share.v_width], self._conv, inputs, runs)
        yield partial(ops.norm, qk, self._unit_norm, qk, _LENGTH_EPS / key_dim)
        rule = partial(ops.delta_rule, qk, v, gates, self._decay, matrices, runs)
        yield partial(rule, inverse_root(key_dim), self._key_head_of)
        yield partial(ops.norm, v, self._norm, own, self._spec.norm_eps)
        yield partial(ops.gate, own, z, "silu")
        yield AllGather(read, self._columns)
        yield partial(ops.linear, read, self._output, out, residual)
