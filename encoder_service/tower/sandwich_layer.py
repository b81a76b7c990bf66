"""Gemma 4's layer, which has norms after its attention and its MLP too, and on each head."""

from typing import Any

import torch
from torch import Tensor, nn

from encoder_service import progress
from encoder_service.tower.attention import Lengths, PackedAttention
from encoder_service.tower.modules import Buffers
from shared.model.activations import BY_CONFIG_NAME
from shared.ops import Ops

NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class ClippedLinear(nn.Module):
    """The smaller models keep each product's input and output within the bounds of training."""

    def __init__(
        self, layer: Any, ops: Ops, buffers: Buffers, order: Tensor | slice = slice(None)
    ) -> None:
        super().__init__()
        self._ops, self._shared = ops, buffers
        self._packed = ops.pack(layer.linear.weight[order])
        self._bounds = {
            side: [float(getattr(layer, f"{side}_{end}")) for end in ("min", "max")]
            for side in ("input", "output")
            if layer.use_clipped_linears
        }

    def forward(self, x: Tensor, buffer: str) -> Tensor:
        out = self._shared.get(buffer, x, len(x), self._packed.out_features)
        if self._bounds:
            clipped = self._shared.get("clipped", x, *x.shape)
            x = torch.clamp(x, *self._bounds["input"], out=clipped)
        self._ops.linear(x, self._packed, out)
        return out.clamp_(*self._bounds["output"]) if self._bounds else out


class SandwichLayer(nn.Module):
    norms: Tensor  # [NORMS, width]
    head_norms: Tensor  # [q, k and v; head_dim]

    def __init__(self, layer: Any, ops: Ops, buffers: Buffers) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.config
        self._ops, self._shared, self._eps = ops, buffers, config.rms_norm_eps
        self._heads, self._head_dim = config.num_attention_heads, config.head_dim
        self._dtype = attention.o_proj.linear.weight.dtype
        self._operand = ops.operand_dtype(self._dtype)
        self._activation = BY_CONFIG_NAME[config.hidden_activation]

        # Each half of a head is rotated on its own, with x and with y. With the middle quarters
        # of q and k swapped, that is one rotation of half against half, and no score changes.
        order = torch.arange(self._heads * self._head_dim).view(self._heads, 2, 2, -1)
        order = order.transpose(1, 2).flatten()
        self.q, self.k = (
            ClippedLinear(part, ops, buffers, order)
            for part in (attention.q_proj, attention.k_proj)
        )
        self.v, self.out, self.gate, self.up, self.down = (
            ClippedLinear(part, ops, buffers)
            for part in (
                attention.v_proj,
                attention.o_proj,
                mlp.gate_proj,
                mlp.up_proj,
                mlp.down_proj,
            )
        )
        q, k = (
            norm.weight[order[: self._head_dim]] for norm in (attention.q_norm, attention.k_norm)
        )
        self.register_buffer("head_norms", torch.stack([q, k, torch.ones_like(k)]))
        self.register_buffer("norms", torch.stack([getattr(layer, name).weight for name in NORMS]))

    def forward(self, x: Tensor, lengths: Lengths, cos: Tensor, sin: Tensor) -> None:
        """Update `x` [rows, width] in place. A row sees only those of its own sequence."""
        ops, buffers, eps = self._ops, self._shared, self._eps
        if buffers.attention is None:
            buffers.attention = PackedAttention(
                self._heads, self._head_dim, self._dtype, ops, scale=1.0
            )
        normed = buffers.get("normed", x, *x.shape)
        ops.norm(x, self.norms[0], normed, eps)
        q, k, v = self.q(normed, "wide"), self.k(normed, "gates"), self.v(normed, "narrow")
        for heads, weight in zip((q, k, v), self.head_norms, strict=True):
            ops.norm(heads, weight, heads, eps)
        ops.rope(q, cos, sin)
        ops.rope(k, cos, sin)
        attended = buffers.get("normed", x, *q.shape)
        buffers.attention(q, k, v, attended, lengths)
        ops.norm(self.out(attended, "narrow"), self.norms[1], x, eps, residual=x)

        ops.norm(x, self.norms[2], normed, eps)
        up = self.up(normed, "wide")
        ops.gate(up, self.gate(normed, "gates"), self._activation)
        ops.norm(self.down(up, "narrow"), self.norms[3], x, eps, residual=x)
        progress.report()
