"""Stand-ins for torch's single modules: linear layers, norms, activations and convolutions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from encoder_service.tower.attention import PackedAttention
from shared.model.activations import Activation
from shared.ops import Ops
from shared.ops.memory import flat_buffer
from splitserve.protocol.errors import StartupError


class Buffers:
    """Named buffers that only grow, since fresh ones would fault in every page again."""

    def __init__(self) -> None:
        self._flat: dict[tuple[str, torch.dtype], Tensor] = {}
        self.attention: PackedAttention | None = None

    def get(
        self, name: str, beside: Tensor, *shape: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        key, size = (name, dtype), math.prod(shape)
        if key not in self._flat or len(self._flat[key]) < size:
            self._flat[key] = flat_buffer(size, dtype, beside.device)
        return self._flat[key][:size].view(shape)

    def clear(self) -> None:
        self._flat.clear()
        self.attention = None


class Linear(nn.Module):
    def __init__(self, layer: Any, ops: Ops) -> None:
        super().__init__()
        self._ops, self._own = ops, Buffers()
        matrix = layer.weight if isinstance(layer, nn.Linear) else layer.weight.flatten(1)
        self._packed = ops.pack(matrix, layer.bias)
        # Towers convert their input to the dtype and device of this.
        self.weight = torch.empty(0, dtype=torch.float32, device=ops.device)

    def forward(self, x: Tensor) -> Tensor:
        out = self._own.get("out", x, *x.shape[:-1], self._packed.out_features)
        self._ops.linear(as_rows(x), self._packed, as_rows(out))
        return out


class Norm(nn.Module):
    """A LayerNorm, or an RMS norm: torch's, or one that transformers defines for a model."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, norm: Any, ops: Ops) -> None:
        super().__init__()
        self._ops, self._own, self._center = ops, Buffers(), isinstance(norm, nn.LayerNorm)
        self._eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        self.weight, self.bias = norm.weight, getattr(norm, "bias", None)

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._own.get("out", x, *x.shape) if out is None else out
        self._ops.norm(
            as_rows(x), self.weight, as_rows(out), self._eps, center=self._center, bias=self.bias
        )
        return out


class Nonlinearity(nn.Module):
    """An activation outside a layer, as in a projector. It gates a matrix of ones."""

    def __init__(self, activation: Activation, _module: Any, ops: Ops) -> None:
        super().__init__()
        self._ops, self._own, self._activation = ops, Buffers(), activation

    def forward(self, x: Tensor) -> Tensor:
        out = self._own.get("out", x, *x.shape).fill_(1)
        self._ops.gate(as_rows(out), as_rows(x), self._activation)
        return out


class PatchEmbedding(Linear):
    """A convolution whose patches do not overlap is a linear layer over each patch."""

    def __init__(self, conv: nn.Conv2d, ops: Ops) -> None:
        if conv.stride != conv.kernel_size or conv.padding not in ("valid", (0, 0)):
            raise StartupError("Towers with overlapping or padded patches are not supported.")
        super().__init__(conv, ops)
        self._patch = conv.kernel_size

    def forward(self, x: Tensor) -> Tensor:
        height, width = self._patch
        # [batch, channel, y, x] -> [batch, row, column, channel, y in patch, x in patch]
        cut = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        patches = self._own.get("patches", x, *cut.shape).copy_(cut)
        return super().forward(patches.flatten(3)).permute(0, 3, 1, 2)


class CutPatchEmbedding(Linear):
    """A convolution over a batch of patches that are each the size of its kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1))


class TimeConvolution(Linear):
    """A convolution along one axis is a linear layer over each stretch that it sees."""

    def __init__(self, conv: nn.Conv1d, ops: Ops) -> None:
        super().__init__(conv, ops)
        self.stride, self._size, self._padding = conv.stride, conv.kernel_size[0], conv.padding[0]

    def forward(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(x, (int(self._padding),) * 2)
        # [batch, channel, time] -> [batch, step, channel, time in step]
        cut = padded.unfold(2, self._size, self.stride[0]).transpose(1, 2)
        return super().forward(cut.flatten(2)).transpose(1, 2)


# By the name of a module's class, so that no family's part of transformers need be imported.
LEAVES: dict[str, Callable[[Any, Ops], nn.Module]] = {
    "Linear": Linear,
    **dict.fromkeys(("LayerNorm", "RMSNorm", "Qwen2_5_VLRMSNorm"), Norm),
    **dict.fromkeys(("GELU", "GELUActivation"), partial(Nonlinearity, "gelu")),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), partial(Nonlinearity, "gelu_tanh")),
    **dict.fromkeys(("SiLU", "SiLUActivation"), partial(Nonlinearity, "silu")),
    "QuickGELUActivation": partial(Nonlinearity, "quick_gelu"),
    "Conv1d": TimeConvolution,
    "Conv2d": PatchEmbedding,
    "Conv3d": CutPatchEmbedding,
}


def as_rows(x: Tensor) -> Tensor:
    """A matrix that the kernels can read in place stays as it is, even a slice of columns."""
    return x if x.ndim == 2 and x.stride(1) == 1 else x.contiguous().view(-1, x.shape[-1])
