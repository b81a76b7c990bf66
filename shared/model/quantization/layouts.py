"""How each library lays out a quantised weight. Tensors that do not fit raise ValueError."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shared.model.quantization.matrix import (
    WORD_TERMS,
    CodeFormat,
    Quantized,
    Scaling,
    join_codes,
    split_codes,
)
from shared.model.quantization.scheme import Block, Scheme
from splitserve.protocol.errors import StartupError

Kind = Literal["int4", "int8", "fp8"]

_INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies


@dataclass(frozen=True, slots=True)
class QuantizedTensor:
    """A matrix, or a stack of them, with its scales as they are stored: one for each block."""

    kind: Kind
    shape: tuple[int, ...]
    codes: Tensor  # as in `Quantized`
    block: Block
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def matrices(self, dtype: torch.dtype, transposed: bool = False) -> list[Quantized]:
        """If `transposed`, each is stored as [in, out]."""
        turn = -1 if transposed else 1
        (outputs, depth), (height, group) = self.shape[-2:][::turn], self.block[::turn]
        encoding = CodeFormat(self.kind, group + -group % WORD_TERMS, self.zeros is None)

        def stack(part: Tensor) -> Tensor:
            part = part.reshape(-1, *part.shape[-2:])
            return part.mT if transposed else part

        def by_output(blocks: Tensor) -> Tensor:
            return stack(blocks).repeat_interleave(height, 1)[:, :outputs]

        if (group < depth and group % WORD_TERMS) or (transposed and self.order is not None):
            raise ValueError("its scales are not for groups of consecutive inputs")
        codes = self.codes
        if transposed:
            codes = split_codes(codes, encoding.bits)[..., :outputs]
            codes = join_codes(stack(codes), encoding.bits)
        zeros = None if self.zeros is None else by_output(self.zeros)
        scaling = Scaling(encoding, dtype, by_output(self.scales.float()), zeros, self.order)
        each = codes.reshape(-1, *codes.shape[-2:])
        return [Quantized(own, depth, scaling[index]) for index, own in enumerate(each)]

    def widened(self) -> Tensor:
        matrices = self.matrices(torch.float32)
        return torch.stack([matrix.widened() for matrix in matrices]).view(self.shape)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which weight it is that does not fit."""
    try:
        yield
    except (LookupError, ValueError) as error:
        cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise StartupError(
            f"The weight {name!r} is not quantised as the config says ({cause}); "
            "check that the two belong together."
        ) from error


def check_weight(name: str, weight: Tensor | QuantizedTensor, shape: tuple[int, ...]) -> None:
    """Floats of one byte do not count as floats: they mean nothing without their scales."""
    if isinstance(weight, Tensor):
        form, readable = str(weight.dtype), weight.is_floating_point() and weight.itemsize > 1
    else:
        form, readable = weight.kind, True
    if weight.shape != shape or not readable:
        raise StartupError(
            f"The weight {name!r} is {form} {tuple(weight.shape)}, but the config "
            f"implies floats of shape {shape}; check that the two belong together."
        )


def read(scheme: Scheme, parts: dict[str, Tensor]) -> QuantizedTensor:
    """`parts` are by the roles of `stored.py`."""
    if scheme.method == "awq":
        return _awq(scheme, parts)
    if scheme.method == "gptq":
        return _gptq(scheme, parts)
    return _packed(scheme, parts) if "words" in parts else _bytes(scheme, parts)


def _bytes(scheme: Scheme, parts: dict[str, Tensor]) -> QuantizedTensor:
    """FP8, and compressed-tensors' int8: the weight keeps its shape."""
    stored, zeros = parts["codes"], parts.get("zeros")
    if stored.dtype not in (torch.int8, torch.float8_e4m3fn) or stored.ndim < 2:
        raise ValueError(f"its codes are {_form(stored)}, and no matrix of int8 or float8_e4m3fn")
    codes, kind = stored.view(torch.uint8), _INTEGERS[8]
    if stored.dtype == torch.int8:
        codes, zeros = codes ^ 0x80, _unsigned(zeros, 8)
    elif (codes | 0x80).max() == 0xFF:  # which the kernels would take for 480
        raise ValueError("it holds NaN")
    elif zeros is not None and zeros.float().any():
        raise ValueError("it is FP8 with zero points")
    else:
        kind, zeros = "fp8", None
    return _checked(scheme, kind, stored.shape, join_codes(codes, 8), parts["scales"], zeros, parts)


def _packed(scheme: Scheme, parts: dict[str, Tensor]) -> QuantizedTensor:
    """compressed-tensors: words [out, in / n], and those of the zero points [out / n, groups]."""
    words, zeros = _words(parts["words"]), parts.get("zeros")
    shapes = [(*words.shape[:-1], words.shape[-1] * 32 // bits) for bits in _INTEGERS]
    shapes = [shape for shape in shapes if _blocks(scheme, shape, parts["scales"])]
    if "shape" in parts or len(shapes) != 1:  # stacked experts go without
        shapes = [(*words.shape[:-1], int(parts["shape"].flatten()[-1]))]
    [shape] = shapes
    bits, codes = _bits(shape[-1], words.shape[-1]), words.view(torch.uint8)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = split_codes(_words(zeros).mT, bits)[..., : shape[-2]].mT
    else:
        zeros = _unsigned(zeros, bits)
    codes = join_codes(codes, 8) if bits == 8 else codes
    return _checked(scheme, _INTEGERS[bits], shape, codes, parts["scales"], zeros, parts)


def _gptq(scheme: Scheme, parts: dict[str, Tensor]) -> QuantizedTensor:
    """Words [in / n, out], those of the zero points [groups, out / n], and scales [groups, out]."""
    words, zeros, scales = _transposed_parts(parts)
    bits = _bits(words.shape[1], zeros.shape[1])
    shape = words.shape[1], len(words) * 32 // bits
    if scheme.zeros_less_one:  # to the whole word, since a zero point of 0 borrowed from the next
        zeros = zeros + 0xFFFFFFFF // (2**bits - 1)
    zeros = split_codes(zeros, bits)[:, : shape[0]].T
    codes = words.T.contiguous().view(torch.uint8)
    codes = join_codes(codes, 8) if bits == 8 else codes
    return _checked(scheme, _INTEGERS[bits], shape, codes, scales.T, zeros, parts)


def _awq(scheme: Scheme, parts: dict[str, Tensor]) -> QuantizedTensor:
    """Words [in, out / 8], those of the zero points [groups, out / 8], and scales [groups, out]."""

    def by_output(codes: Tensor) -> Tensor:
        return codes.T.contiguous().view(-1, 8, len(codes))[:, _AWQ_PLACES].flatten(0, 1)

    words, zeros, scales = _transposed_parts(parts)
    if len(words) % WORD_TERMS:
        raise ValueError(f"it has {len(words)} inputs, which is no multiple of {WORD_TERMS}")
    codes, shape = split_codes(words, 4), (8 * words.shape[1], len(words))
    codes, zeros = by_output(codes[::2] | codes[1::2] << 4), by_output(split_codes(zeros, 4))
    return _checked(scheme, "int4", shape, codes, scales.T, zeros, parts)


def _checked(
    scheme: Scheme,
    kind: Kind,
    shape: tuple[int, ...],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    parts: dict[str, Tensor],
) -> QuantizedTensor:
    """Finds the block that the scales are for, and sorts the terms by group."""
    if len(blocks := _blocks(scheme, shape, scales)) != 1 or not scales.is_floating_point():
        raise ValueError(f"its scales are {_form(scales)}, for weights of shape {list(shape)}")
    scales = scales.reshape(_grid(scales, shape))
    if zeros is not None and zeros.numel() != scales.numel():
        raise ValueError(f"it has {zeros.numel()} zero points for {scales.numel()} scales")
    zeros = None if zeros is None else zeros.reshape(scales.shape)
    block, bits = blocks.pop(), CodeFormat(kind, 0).bits
    if (order := _order(parts.get("groups"), shape[-1], block[1])) is not None:
        codes = join_codes(split_codes(codes, bits).index_select(-1, order), bits)
    return QuantizedTensor(kind, tuple(shape), codes, block, scales, zeros, order)


def _blocks(scheme: Scheme, shape: tuple[int, ...], scales: Tensor) -> set[Block]:
    """Those of the scheme's for which weights of that shape have that many scales."""
    *stack, outputs, depth = shape
    return {
        (min(height, outputs), min(group, depth))
        for height, group in scheme.blocks
        if _grid(scales, shape) == (*stack, -(-outputs // height), -(-depth // group))
    }


def _grid(scales: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Their shape, with the last dimensions of 1 that may have been left out."""
    return *scales.shape, *[1] * (len(shape) - scales.ndim)


def _order(groups: Tensor | None, depth: int, size: int) -> Tensor | None:
    """From `g_idx`, each input's group. compressed-tensors leaves it at -1 if there is no order."""
    if groups is None or (groups == -1).all():
        return None
    in_turn, order = groups.sort(stable=True)
    if in_turn.shape != (depth,) or (in_turn != torch.arange(depth) // size).any():
        raise ValueError(f"its g_idx does not put {depth} inputs into groups of {size}")
    return None if torch.equal(in_turn, groups) else order.int()


def _transposed_parts(parts: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    tensors = _words(parts["words"]), _words(parts["zeros"]), parts["scales"]
    if any(tensor.ndim != 2 for tensor in tensors):
        raise ValueError(f"its parts are {', '.join(map(_form, tensors))}, and not all matrices")
    return tensors


def _words(stored: Tensor) -> Tensor:
    if stored.dtype != torch.int32 or stored.ndim < 2 or not stored.numel():
        raise ValueError(f"it has {_form(stored)} for a matrix of int32")
    return stored


def _bits(codes: int, words: int) -> int:
    for bits in _INTEGERS:
        if -(-codes * bits // 32) == words:
            return bits
    raise ValueError(f"it has {codes} codes in {words} words, so they have neither 4 nor 8 bits")


def _unsigned(zeros: Tensor | None, bits: int) -> Tensor | None:
    return None if zeros is None else (zeros.int() + (1 << bits - 1)).to(torch.uint8)


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
