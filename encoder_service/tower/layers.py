"""Stand-ins for whole transformer layers, each fused into about seven calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from encoder_service import progress
from encoder_service.tower.attention import Lengths, PackedAttention
from encoder_service.tower.grids import Rotary
from encoder_service.tower.modules import Buffers, Norm, as_rows
from encoder_service.tower.sandwich_layer import NORMS, SandwichLayer
from shared.model.activations import BY_CONFIG_NAME
from shared.model.quantization.matrix import concatenate
from shared.ops import Ops, Weight
from splitserve.protocol.errors import StartupError


class _Layer(nn.Module):
    """Norm, attention, norm and MLP. Each tower names the parts its own way."""

    def __init__(
        self,
        ops: Ops,
        buffers: Buffers,
        *,
        norms: tuple[nn.Module, nn.Module],
        qkv: Sequence[nn.Linear],
        out: nn.Linear,
        heads: int,
        mlp: Sequence[nn.Linear],  # the gate if there is one, up and down
        activation: str,
        qk_norms: Sequence[nn.Module] = (),  # of queries and of keys
        scales: Sequence[Tensor] = (),  # by column, of what attention and then the MLP add
    ) -> None:
        super().__init__()
        if activation not in BY_CONFIG_NAME:
            raise StartupError(f"The tower's activation {activation!r} is not supported.")
        self._ops, self._shared, self._activation = ops, buffers, BY_CONFIG_NAME[activation]
        self._dtype, self._operand = out.weight.dtype, ops.operand_dtype(out.weight.dtype)
        self._heads, self._head_dim = heads, out.in_features // heads
        self.attention_norm, self.mlp_norm = (Norm(norm, ops) for norm in norms)
        self.qk_norms = nn.ModuleList(Norm(norm, ops) for norm in qk_norms)
        self.scales = nn.ParameterList(scales)
        biases = [torch.zeros(p.out_features) if p.bias is None else p.bias.float() for p in qkv]
        self._qkv = ops.pack(concatenate([p.weight for p in qkv]), torch.cat(biases))
        self._out = ops.pack(out.weight, out.bias)
        *gates, up, down = mlp
        if gates:
            self._up = ops.pack_gated(gates[0].weight, up.weight, gates[0].bias, up.bias)
        else:
            self._up = ops.pack(up.weight, up.bias)
        self._down = ops.pack(down.weight, down.bias)

    def _run(self, x: Tensor, lengths: Lengths, rotary: Rotary | None = None) -> Tensor:
        """`x` is [rows, width]. A row sees only those of its own sequence."""
        ops, buffers, scales = self._ops, self._shared, [*self.scales]
        if buffers.attention is None:
            buffers.attention = PackedAttention(self._heads, self._head_dim, self._dtype, ops)
        hidden = buffers.get("hidden", x, *x.shape)  # from the second layer on, this is `x`
        narrow = buffers.get("narrow", x, *x.shape, dtype=self._operand)
        qkv = buffers.get("wide", x, len(x), self._qkv.out_features)
        ops.linear(self.attention_norm(x, narrow), self._qkv, qkv)
        q, k, v = qkv.chunk(3, dim=1)
        for norm, part in zip(self.qk_norms, (q, k), strict=False):
            norm(part, part)
        if rotary is not None:
            ops.rope(q, *rotary)
            ops.rope(k, *rotary)
        buffers.attention(q, k, v, narrow, lengths)
        self._add(narrow, self._out, x, hidden, *scales[:1])
        up = buffers.get("wide", x, len(x), self._up.out_features, dtype=self._operand)
        ops.linear(self.mlp_norm(hidden, narrow), self._up, up, activation=self._activation)
        self._add(up, self._down, hidden, hidden, *scales[1:])
        progress.report()
        return hidden

    def _add(
        self, x: Tensor, weight: Weight, residual: Tensor, out: Tensor, scale: Tensor | None = None
    ) -> None:
        if scale is None:
            self._ops.linear(x, weight, out, residual=residual)
            return
        # Folding the scale into the weight would round that a second time.
        product = self._shared.get("unscaled", out, *out.shape)
        self._ops.linear(x, weight, product)
        torch.add(residual, product.mul_(scale), out=out)

    def _run_pieces(self, states: Tensor) -> Tensor:
        """On [piece, row, width]."""
        pieces, length, _width = states.shape
        return self._run(as_rows(states), (length,) * pieces).view(states.shape)


class ClipLayer(_Layer):
    """Of CLIP, SigLIP and their copies."""

    def __init__(self, layer: Any, ops: Ops, buffers: Buffers) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        super().__init__(
            ops,
            buffers,
            norms=(layer.layer_norm1, layer.layer_norm2),
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            out=attention.out_proj,
            heads=attention.num_heads,
            mlp=(mlp.fc1, mlp.fc2),
            activation=mlp.config.hidden_act,
        )

    def forward(self, states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Tensor:
        """As transformers' own encoder calls it."""
        if attention_mask is not None:
            raise ValueError("A piece has no padding.")
        return self._run_pieces(states)


class InternLayer(_Layer):
    """Of InternViT. Its larger size norms queries and keys, across all heads at once."""

    def __init__(self, layer: Any, ops: Ops, buffers: Buffers) -> None:
        attention, mlp = layer.attention, layer.mlp
        super().__init__(
            ops,
            buffers,
            norms=(layer.layernorm_before, layer.layernorm_after),
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            out=attention.projection_layer,
            heads=attention.num_heads,
            mlp=(mlp.fc1, mlp.fc2),
            activation=mlp.config.hidden_act,
            qk_norms=(attention.q_norm, attention.k_norm) if mlp.config.use_qk_norm else (),
            scales=(layer.lambda_1, layer.lambda_2),
        )

    def forward(self, states: Tensor) -> Tensor:
        return self._run_pieces(states)


class WhisperLayer(_Layer):
    def __init__(self, layer: Any, ops: Ops, buffers: Buffers) -> None:
        attention = layer.self_attn
        super().__init__(
            ops,
            buffers,
            norms=(layer.self_attn_layer_norm, layer.final_layer_norm),
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            out=attention.out_proj,
            heads=attention.num_heads,
            mlp=(layer.fc1, layer.fc2),
            activation=attention.config.activation_function,
        )

    def forward(self, states: Tensor, lengths: Lengths) -> Tensor:
        return self._run(states, lengths)


class QwenLayer(_Layer):
    """Of the Qwen-VL models."""

    def __init__(self, layer: Any, ops: Ops, buffers: Buffers) -> None:
        attention = layer.attn
        super().__init__(
            ops,
            buffers,
            norms=(layer.norm1, layer.norm2),
            qkv=(attention.qkv,),
            out=attention.proj,
            heads=attention.num_heads,
            mlp=[part for part in layer.mlp.children() if isinstance(part, nn.Linear)],
            activation=attention.config.hidden_act,
        )

    def forward(self, states: Tensor, lengths: Lengths, rotary: Rotary) -> Tensor:
        return self._run(states, lengths, rotary)


_WHISPER = ("self_attn", "self_attn_layer_norm", "activation_fn", "fc1", "fc2", "final_layer_norm")

# By the names of the parts of transformers' layer.
LAYERS: dict[frozenset[str], Callable[[Any, Ops, Buffers], nn.Module]] = {
    frozenset(("layer_norm1", "self_attn", "layer_norm2", "mlp")): ClipLayer,
    frozenset(("norm1", "attn", "norm2", "mlp")): QwenLayer,
    frozenset(("layernorm_before", "attention", "layernorm_after", "mlp", "dropout")): InternLayer,
    frozenset(_WHISPER): WhisperLayer,
    frozenset(("self_attn", "mlp", *NORMS)): SandwichLayer,
}
