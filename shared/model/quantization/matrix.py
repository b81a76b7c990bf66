"""The one form into which every quantised format is read, and from which the kernels pack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

WORD_TERMS = 8  # rows of codes, and groups, are whole multiples of so many terms
_BLOCK_WEIGHTS = 1 << 18  # so many are quantised at once, so their float32 copies stay in cache


class CodeFormat(NamedTuple):
    """weight = (code - zero point) * scale, in float32.

    Integer codes are unsigned, and if `symmetric` their zero point is the middle of their range.
    FP8 codes are E4M3, and have none. For "w8a8", see `W8A8`.
    """

    kind: Literal["int4", "int8", "fp8", "w8a8"]
    group: int  # consecutive terms of a row that share a scale and a zero point
    symmetric: bool = True

    def __str__(self) -> str:
        return f"{self.kind} in groups of {self.group}"

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8


W8A8 = CodeFormat("w8a8", 32)
"""Symmetric int8 whose products quantise their inputs too, and sum each group in integers.

Its rows of codes are filled up to whole groups, and its scales are bfloat16: 8.5 bits a weight.
"""


@dataclass(frozen=True, slots=True)
class Scaling:
    """All that gives codes their values."""

    encoding: CodeFormat
    dtype: torch.dtype  # to which a backend may round the weights, and the inputs of their product
    scales: Tensor  # [out, groups]: float32, or for W8A8 bfloat16
    zeros: Tensor | None = None  # uint8 [out, groups], unless symmetric
    order: Tensor | None = None  # int32 [in]: the input of each term, if they are not in turn

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(part for part in (self.scales, self.zeros, self.order) if part is not None)

    def __getitem__(self, index: int | slice | Tensor) -> "Scaling":
        """Along the first dimension of the scales and zero points."""
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, scales=self.scales[index], zeros=zeros)


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix [out, in]. Like a tensor, it has a `shape` and a `dtype`, and rows to index."""

    codes: Tensor  # uint8 [out, bytes]; of two codes in a byte, the first is in the low half
    depth: int
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.depth

    @property
    def dtype(self) -> torch.dtype:
        return self.scaling.dtype

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return Quantized(self.codes[rows], self.depth, self.scaling[rows])

    def widened(self) -> Tensor:
        """Its weights in float32. This is their definition."""
        scaling, encoding = self.scaling, self.scaling.encoding

        def by_term(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(encoding.group, 1)[:, : self.depth]

        if encoding.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn)[:, : self.depth].float()
        else:
            values = split_codes(self.codes, encoding.bits)[:, : self.depth].float()
            values -= 1 << encoding.bits - 1 if scaling.zeros is None else by_term(scaling.zeros)
        values *= by_term(scaling.scales)
        return values if scaling.order is None else values[:, scaling.order.argsort()]


Matrix = Tensor | Quantized


def split_codes(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code of the last dimension, from words that hold the first code lowest."""
    octets = packed.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def join_codes(codes: Tensor, bits: int) -> Tensor:
    """The reverse, filled up to whole words."""
    if lacking := -codes.shape[-1] % WORD_TERMS:
        codes = functional.pad(codes, (0, lacking))
    return codes.contiguous() if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def quantize(weight: Tensor) -> Quantized:
    """To W8A8. A group's largest weight gets the code ±127, and each of the others its nearest.

    Every step is one correctly rounded operation on normal numbers, within one group. So the codes
    depend neither on the CPU nor on the other rows. A NaN or an infinity stays in the scale.
    """
    (columns, depth), size = weight.shape, W8A8.group
    groups = -(-depth // size)
    codes = weight.new_empty(columns, groups, size, dtype=torch.uint8)
    scales = weight.new_empty(columns, groups, 1, dtype=torch.bfloat16)
    step = max(1, _BLOCK_WEIGHTS // depth)
    for rows in (slice(first, first + step) for first in range(0, columns, step)):
        block = weight[rows].to(torch.float32, memory_format=torch.contiguous_format)
        block = functional.pad(block, (0, -depth % size)).view(-1, groups, size)
        # Rounded to bfloat16, it is at most 1/257 smaller, which takes no code past 127.
        scales[rows] = block.abs().amax(2, keepdim=True).clamp_(min=2.0**-100).mul_(1 / 127)
        codes[rows] = (block / scales[rows].float()).round_().nan_to_num_().add_(128)
    return Quantized(codes.flatten(1), depth, Scaling(W8A8, weight.dtype, scales.squeeze(2)))


def floats(matrix: Matrix) -> Tensor:
    """In its dtype."""
    return matrix if isinstance(matrix, Tensor) else matrix.widened().to(matrix.scaling.dtype)


def alike(groups: Sequence[Sequence[Matrix]]) -> list[Sequence[Quantized]] | None:
    """`groups`, if all have one encoding, and those of a group take their inputs in one order."""
    quantized: list[Sequence[Quantized]] = []
    for group in groups:
        own = [matrix for matrix in group if isinstance(matrix, Quantized)]
        if len(own) < len(group) or not all(_same_order(own[0], other) for other in own[1:]):
            return None
        quantized.append(own)
    encodings = {matrix.scaling.encoding for group in quantized for matrix in group}
    return quantized if len(encodings) == 1 else None


def concatenate(parts: Sequence[Matrix]) -> Matrix:
    """Their rows. Parts that are not alike can share a product only as floats."""
    if (groups := alike([parts])) is None:
        return torch.cat(list(map(floats, parts)))
    first, scalings = groups[0][0], [part.scaling for part in groups[0]]
    zeros = [scaling.zeros for scaling in scalings if scaling.zeros is not None]
    scaling = replace(
        first.scaling,
        scales=torch.cat([scaling.scales for scaling in scalings]),
        zeros=torch.cat(zeros) if zeros else None,
    )
    return Quantized(torch.cat([part.codes for part in groups[0]]), first.depth, scaling)


def _same_order(first: Quantized, second: Quantized) -> bool:
    one, other = first.scaling.order, second.scaling.order
    return one is other or (one is not None and other is not None and torch.equal(one, other))


def seeded(
    columns: int,
    depth: int,
    encoding: CodeFormat,
    dtype: torch.dtype,
    generator: torch.Generator | None = None,
) -> Quantized:
    """Noise from that generator or torch's, about as large as a trained layer's weights."""
    levels, groups = 1 << encoding.bits, (columns, -(-depth // encoding.group))
    filled = depth + -depth % (encoding.group if encoding == W8A8 else WORD_TERMS)
    size = columns, filled * encoding.bits // 8
    codes = torch.randint(256, size, dtype=torch.uint8, generator=generator)
    if encoding.kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    scales = (torch.rand(groups, generator=generator) + 0.5) * (3 / levels / depth**0.5)
    if encoding == W8A8:
        scales = scales.bfloat16()
    zeros = None
    if not encoding.symmetric:
        zeros = torch.randint(levels, groups, dtype=torch.uint8, generator=generator)
    return Quantized(codes, depth, Scaling(encoding, dtype, scales, zeros))
