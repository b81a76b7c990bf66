"""The operations in plain torch: their definition, and the backend where no C compiler was found.

torch picks its order of summation by shape and thread count, and computes the tail of a vector
with other code than its body. So all here runs row by row, on one thread, on padded copies.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shared.model.activations import Activation
from shared.model.paging import PAGE_TOKENS
from shared.ops.interface import AttentionMetadata, KVCache, Ops, Weight

_BLOCK = 64  # a multiple of every unrolled vector loop in torch and its BLAS

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _padded(x: Tensor) -> Tensor:
    """A copy, filled up with zeros to whole blocks in every dimension."""
    padded = x.new_zeros([size + -size % _BLOCK for size in x.shape])
    padded[tuple(slice(size) for size in x.shape)] = x.detach()
    return padded


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _gumbel_noise(seed: int, choice: int, position: int, count: int) -> Tensor:
    step = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(np.array([seed % 2**64], np.uint64) + step)
    key = _mix(key ^ np.uint64(choice % 2**32 << 32 | position % 2**32))
    bits = _mix(key + step * np.arange(1, count + 1, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _best(scores: Tensor) -> int:
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    best = int(scores.argmax())
    return best if scores[best] > -torch.inf else -1


class ReferenceOps(Ops):
    name = "reference"

    def __init__(self) -> None:
        super().__init__()
        torch_build = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
        code = Path(__file__).read_bytes() + torch_build.encode()
        self.build = hashlib.sha256(code).hexdigest()[:16]

    def set_threads(self, count: int | None) -> None:
        """One thread, whatever is asked: a second would change the bits."""

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        biases = None if bias is None else _padded(bias.float())[None]
        return Weight(_padded(weight)[None], biases, weight.shape[0], weight.shape[1], gated=False)

    def pack_gated(
        self,
        gate: Tensor,
        up: Tensor,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
    ) -> Weight:
        data = torch.stack([_padded(gate), _padded(up)])
        zeros = torch.zeros(len(gate))
        biases = [_padded(zeros if b is None else b.float()) for b in (gate_bias, up_bias)]
        return Weight(data, torch.stack(biases), gate.shape[0], gate.shape[1], gated=True)

    @_one_thread()
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        residual: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        matrices = weight.data.float()  # [gate and up, or just one; out; in]
        for i, row in enumerate(x):
            sums = torch.mv(matrices.flatten(0, 1), _padded(row)).view(len(matrices), -1)
            if weight.bias is not None:
                sums += weight.bias
            y = _ACTIVATIONS[activation](sums[0])
            y = (y * sums[1] if weight.gated else y)[: weight.out_features]
            out[i] = y if residual is None else y + residual[i]

    @_one_thread()
    def activate(self, x: Tensor, out: Tensor, activation: Activation) -> None:
        for i, row in enumerate(x):
            out[i] = _ACTIVATIONS[activation](_padded(row))[: len(row)]

    @_one_thread()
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
        def normalise(head: Tensor) -> Tensor:
            head = head - head.mean() if center else head
            head = head * torch.rsqrt((head * head).mean() + eps) * weight
            return head if bias is None else head + bias

        for i, row in enumerate(x):
            y = torch.cat([normalise(head) for head in row.split(len(weight))])
            out[i] = y if residual is None else y + residual[i]

    def new_kv(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        data = torch.empty(pages, PAGE_TOKENS, 2, kv_heads, head_dim, dtype=dtype)
        return KVCache(data, kv_heads, head_dim)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        low, high = x.unflatten(1, (-1, 2, cos.shape[1])).unbind(2)
        cos, sin = cos[:, None], sin[:, None]
        x.copy_(torch.stack([low * cos - high * sin, high * cos + low * sin], 2).flatten(1))

    def write_kv(self, k: Tensor, v: Tensor, cache: KVCache, rows: AttentionMetadata) -> None:
        pages = rows.page_table[rows.slots, rows.positions // PAGE_TOKENS]
        pairs = torch.stack([k, v], 1).unflatten(2, (cache.kv_heads, cache.head_dim))
        cache.data[pages, rows.positions % PAGE_TOKENS] = pairs.to(cache.data.dtype)

    @_one_thread()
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
        def fresh(x: Tensor) -> Tensor:  # BLAS also looks at strides and alignment
            return torch.empty(x.shape).copy_(x)

        for i, row in enumerate(q):
            first = 0 if window is None else max(0, int(rows.positions[i]) - window + 1)
            seen = torch.arange(first, int(rows.last_visible[i]) + 1)
            pages = rows.page_table[int(rows.slots[i]), seen // PAGE_TOKENS]
            keys, values = cache.data[pages, seen % PAGE_TOKENS].permute(1, 2, 0, 3)
            heads = []
            for query, head in zip(row.split(cache.head_dim), kv_head_of.tolist(), strict=True):
                shares = torch.softmax(torch.mv(fresh(keys[head]), query * scale), 0)
                heads.append(shares @ fresh(values[head]))
            out[i] = torch.cat(heads)

    @_one_thread()
    def log_softmax(self, logits: Tensor, out: Tensor) -> None:
        for i, row in enumerate(logits):
            out[i] = -torch.inf if row.max() == -torch.inf else torch.log_softmax(row, 0)

    def argmax(self, logits: Tensor, out: Tensor) -> None:
        for i, row in enumerate(logits):
            out[i] = _best(row)

    def sample(
        self,
        logits: Tensor,
        temperatures: Tensor,
        seeds: Tensor,
        choices: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        for i, row in enumerate(logits):
            if temperatures[i] > 0:
                noise = _gumbel_noise(int(seeds[i]), int(choices[i]), int(positions[i]), len(row))
                row = row.double() + float(temperatures[i]) * noise
            out[i] = _best(row)
