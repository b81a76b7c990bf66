"""The closed set of operations that every model here is made of.

What all backends promise:

- Activations are float32 matrices with unit inner stride and any row stride, so a column slice
  of a buffer is as good as a buffer. Results go into `out`, which the caller owns.
- A *dtype* is that of weights and KV cache. A backend may round the inputs of a matrix product
  to it. Sums are float32.
- Quantised weights stay so, and a product widens them as it goes. It sums them as it would sum
  float32 weights, or else weights of the dtype, in the order of their codes. Or it sums a group's
  codes, and then scales that sum.
- With `W8A8` weights, a product quantises each row of its input in the weight's groups, and sums
  each group in integers. `reference.integer_sums` gives its bits on every CPU.
- An *operand* is a matrix that only products read. It may be kept in `operand_dtype`, as the `out`
  of `norm`, `attention` or a product.
- A result's bits depend on its own row alone: not on the other rows, the other columns of a
  weight, the other heads, or the number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shared.model.activations import Activation
from shared.model.quantization.matrix import W8A8, Matrix, Quantized, Scaling, alike, floats
from shared.ops.routing import Routing
from shared.ops.sampling.interface import SamplerOps
from shared.ops.states import StateCache, StateMetadata


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer, laid out as the backend that packed it likes.

    Or several of one shape, which are experts: then `data[expert]` is laid out so.
    """

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    gated: bool
    scaling: Scaling | None = None  # if `data` is codes; its tensors are laid out too

    @property
    def dtype(self) -> torch.dtype:
        return self.scaling.dtype if self.scaling else self.data.dtype

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All the memory that it holds."""
        plain = (self.data,) if self.bias is None else (self.data, self.bias)
        return plain + (self.scaling.tensors if self.scaling else ())

    def expert(self, index: int) -> "Weight":
        scaling = self.scaling and self.scaling[index]
        if scaling and scaling.order is not None:
            scaling = replace(scaling, order=scaling.order[index])
        return replace(self, data=self.data[index], scaling=scaling)


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values. `data[page]` is a page, in the backend's own layout."""

    data: Tensor
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where each row of a step stands in its sequence. All int32, with unit inner stride.

    The last rows may be *padding*, with slot -1 and position 0. They write nothing to the cache,
    and `embed` and `attention` give zeros for them.
    """

    page_table: Tensor  # [slots, pages]: the cache page of each 16 tokens of a sequence
    slots: Tensor  # [rows]: the row of `page_table`
    positions: Tensor  # [rows]: the token's index in its sequence
    last_visible: Tensor  # [rows]: the position itself, or the last of a bidirectional span


def _check_whole_groups(matrices: list[Quantized]) -> None:
    """The kernels for W8A8 read that form without asking."""
    for matrix in matrices:
        scaling, filled = matrix.scaling, matrix.depth + -matrix.depth % W8A8.group
        form = matrix.codes.shape[1], scaling.scales.dtype
        if form != (filled, torch.bfloat16) or len(scaling.tensors) > 1:
            raise ValueError("W8A8 weights are whole groups of codes, with only bfloat16 scales.")


class Ops(ABC):
    """One backend. `shared.ops.load_ops` picks it."""

    name: str
    """The instruction set, "triton" or "reference"."""

    device = torch.device("cpu")
    """Where every tensor of a call must be. Only what is packed may come from anywhere."""

    build: str = ""
    """A digest of what computes, or empty if that is only our source. Part of the fingerprint."""

    sampler: SamplerOps
    """The operations that follow the model."""

    @property
    def arithmetic(self) -> str:
        """The name of its roundings. Backends of one build that share it give the same bits."""
        return self.name

    @abstractmethod
    def set_threads(self, count: int | None) -> None:
        """Fix the number of threads, or with None (the default) follow `shared.cores`."""

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Beside weights of `dtype`: that itself if every product rounds to it, or else float32."""
        return torch.float32

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The same for attention, whose cache is then fastest in it."""
        return self.operand_dtype(dtype)

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """Return a function that does what `run` does, at less cost per call.

        `run` must only call this backend's operations, on buffers that stay in place. Capturing
        computes nothing, and every replay reads the tensors' contents anew, metadata included.
        """
        return run

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weight:
        """Copy `weight` [out, in], in its own dtype or codes, and `bias` [out] for `linear`."""
        return self._pack_layer([weight], [bias])

    def pack_gated(
        self,
        gate: Matrix,
        up: Matrix,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
    ) -> Weight:
        """Pack two layers of one shape, for which `linear` gives activation(gate) * up."""
        return self._pack_layer([gate, up], [gate_bias, up_bias])

    def pack_experts(
        self, weights: Sequence[Matrix], ups: Sequence[Matrix] | None = None
    ) -> Weight:
        """Copy each expert's [out, in] for `grouped_linear`. With `ups`, `weights` are gates."""
        return self._pack(list(zip(*([weights] if ups is None else [weights, ups]), strict=True)))

    def _pack_layer(self, parts: list[Matrix], biases: list[Tensor | None]) -> Weight:
        weight = self._pack([parts]).expert(0)
        if all(bias is None for bias in biases):
            return weight
        stacked = torch.zeros(len(parts), weight.out_features, device=self.device)
        for row, bias in zip(stacked, biases, strict=True):
            if bias is not None:
                row.copy_(bias.detach())
        return replace(weight, bias=self._lay_out_biases(stacked))

    def _pack(self, experts: Sequence[Sequence[Matrix]]) -> Weight:
        """Each has a gate and an up projection, or one matrix. Unless alike, all become floats."""
        (columns, depth), gated = experts[0][0].shape, len(experts[0]) == 2
        if (quantized := alike(experts)) is None:
            data = self._lay_out([list(map(floats, parts)) for parts in experts])
            return Weight(data, None, columns, depth, gated)

        def lay_out(field: Callable[[Quantized], Any], word_bytes: int = 4) -> Tensor:
            return self._lay_out_words([list(map(field, parts)) for parts in quantized], word_bytes)

        first, orders = quantized[0][0].scaling, [parts[0].scaling.order for parts in quantized]
        if first.encoding == W8A8:
            _check_whole_groups([matrix for parts in quantized for matrix in parts])
        order, in_turn = None, torch.arange(depth, dtype=torch.int32, device="cpu")
        if any(own is not None for own in orders):
            order = torch.stack([in_turn if own is None else own.cpu() for own in orders])
        scaling = replace(
            first,
            scales=lay_out(lambda matrix: matrix.scaling.scales),
            zeros=None if first.zeros is None else lay_out(lambda matrix: matrix.scaling.zeros),
            order=None if order is None else order.to(self.device),
        )
        codes = lay_out(lambda matrix: matrix.codes, 2 if first.encoding.kind == "fp8" else 4)
        return Weight(codes, None, columns, depth, gated, scaling)

    @abstractmethod
    def _lay_out(self, experts: list[list[Tensor]]) -> Tensor:
        """The `data` of weights that are floats."""

    def _lay_out_biases(self, biases: Tensor) -> Tensor:
        """From float32 [parts, out]."""
        return biases

    def _lay_out_words(self, experts: list[list[Tensor]], word_bytes: int) -> Tensor:
        """Codes, scales or zero points [out, n]. So many bytes of a row must stay together."""
        stacked = torch.stack([matrix for parts in experts for matrix in parts])
        return stacked.view(len(experts), -1, *stacked.shape[1:]).to(self.device)

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        """out = activation(x @ weight.T + bias) + residual.

        The residual comes last, as one float32 addition, and may be `out`. `x` may not.
        """

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, renormalize: bool, scales: Tensor | None = None
    ) -> None:
        """Fill `routing` with the experts of each row's largest `logits` [rows, experts].

        A tie goes to the lower id, and NaN counts as infinity. The weights are from the softmax
        over all experts, or with `renormalize` over the chosen ones. Each is then multiplied by its
        expert's entry in `scales`, which is float32.
        """

    @abstractmethod
    def grouped_linear(
        self,
        x: Tensor,
        weight: Weight,
        routing: Routing,
        out: Tensor,
        activation: Activation | None = None,
    ) -> None:
        """out[pair] = what `linear` gives with the pair's expert, bit for bit.

        `x` has a row for each pair, or one for each row of the step, which its pairs share. The
        weights of an expert that has no pair are not read.
        """

    @abstractmethod
    def weighted_sum(
        self, x: Tensor, weights: Tensor, out: Tensor, residual: Tensor | None = None
    ) -> None:
        """out[row] = the sum of weights[row, i] * x[row * n + i], for i from 0 to n - 1 in turn.

        The residual comes last, and may be `out`. So may `x`, if n is 1.
        """

    @abstractmethod
    def embed(
        self, table: Tensor, tokens: Tensor, rows: AttentionMetadata, out: Tensor, scale: float
    ) -> None:
        """out = table[tokens[slot, position]] * scale, for each of `rows`.

        `table` is contiguous and of the dtype. `tokens` is contiguous int32 [slots, positions].
        """

    @abstractmethod
    def rope_angles(
        self,
        positions: Tensor,
        axes: Tensor,
        frequencies: Tensor,
        gain: float,
        cos: Tensor,
        sin: Tensor,
    ) -> None:
        """cos[row, i] = cos(positions[axes[i], row] * frequencies[i]) * gain, and likewise `sin`.

        The angle is rounded to float32, as it was when models were trained. Its cosine is taken in
        float64 and rounded. `positions` [axes, rows] and `axes` are int32.
        """

    @abstractmethod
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
        """out = normalised(x) * weight + bias + residual: RMS norm, or LayerNorm with `center`.

        `weight` and `bias` are float32 [width]. A row of several widths is normalised head by
        head. `out` may be `x` or `residual`.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        """x *= activation(gates). `x` may be an operand."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap). NaN stays NaN."""

    @abstractmethod
    def causal_conv(
        self, x: Tensor, weight: Tensor, cache: StateCache, runs: StateMetadata
    ) -> None:
        """x = silu(the sum of weight[i] * the `x` of `taps - 1 - i` rows ago, by rising i).

        `weight` is contiguous float32 [taps, width]. A state's pieces are the last `taps - 1` rows
        of input. Padding stays as it is.
        """

    @abstractmethod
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
        """The gated delta rule. A head's state S [key_dim, value_dim] takes one row at a time:

            S *= exp(-exp(log_rate) * softplus(a + bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            v = q @ S * scale

        A row of `qk` is the queries and then the keys, and one of `gates` is each head's b and then
        each one's a. `decay` is contiguous float32 [log_rate and bias, heads], and `key_head_of` is
        int32 [heads]. A state has a piece for each head. Padding stays as it is.
        """

    @abstractmethod
    def new_kv(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        """Allocate a cache and touch none of it. What is never written never affects a result."""

    @abstractmethod
    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int | None = None) -> None:
        """Rotate the first 2 n numbers of each head of `x` in place, half against half.

        `cos` and `sin` are [rows, n]. By default a head has no more than those.
        """

    @abstractmethod
    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata) -> None:
        """Store `k` and `v` [rows, kv_heads * head_dim] at the rows' positions."""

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
        """Rotate `q` and `k` in place, then store `k` and `v`."""
        self.rope(q, cos, sin, cache.head_dim)
        self.rope(k, cos, sin, cache.head_dim)
        self.write_kv(k, v, cache, rows)

    @abstractmethod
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
        """Attend from `q` [rows, heads * head_dim] to the cache, into `out` of the same shape.

        A row sees the positions from 0, or from `position - window + 1`, to `last_visible`, and
        all of them must have been written. No other token changes its bits, not even one that is
        NaN. `kv_head_of` is int32 [heads], with equal values side by side.
        """
