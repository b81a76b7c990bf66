"""Checks the sampler's tensors, and lists them in the order that C and Triton both take."""

from collections.abc import Callable

import torch
from torch import Tensor

from shared.ops.forms import checked, dense
from shared.ops.sampling.interface import OPTION_COUNT, GrammarMasks, SamplerOps, SamplerRows

Field = Tensor | int | None


class KernelSamplerOps(SamplerOps):
    def __init__(self, device: torch.device, launch: Callable[..., None]) -> None:
        """`launch` takes an operation's name, its number of rows, and then its fields."""
        self._device, self._launch = device, launch

    def adjust(self, logits: Tensor, rows: SamplerRows, masks: GrammarMasks) -> None:
        bits = self._dense(masks.bits, len(masks.bits), -(-logits.shape[1] // 32))
        grammar = bits, self._dense(masks.of_row, len(logits))
        self._launch("adjust", *self._logits(logits), *self._rows(rows, logits), *grammar)

    def truncate(self, logits: Tensor, rows: SamplerRows) -> None:
        self._launch("truncate", *self._logits(logits), *self._rows(rows, logits))

    def draw(self, logits: Tensor, rows: SamplerRows, tokens: Tensor, outcomes: Tensor) -> None:
        results = (self._dense(vector, len(logits)) for vector in (tokens, outcomes))
        self._launch("draw", *self._logits(logits), *self._rows(rows, logits), *results)

    def score(self, logits: Tensor, tokens: Tensor, alternatives: Tensor, out: Tensor) -> None:
        vectors = (self._dense(vector, len(logits)) for vector in (tokens, alternatives))
        results = self._dense(out, len(logits), out.shape[1]), out.shape[1]
        self._launch("score", *self._logits(logits), *vectors, *results)

    def _logits(self, logits: Tensor) -> tuple[Field, ...]:
        count, width = logits.shape
        return (
            count,
            width,
            checked(self._device, logits, torch.float32, count, width),
            logits.stride(0),
        )

    def _rows(self, rows: SamplerRows, logits: Tensor) -> tuple[Field, ...]:
        (count, width), (slots, positions) = logits.shape, rows.tokens.shape
        return (
            self._dense(rows.options, slots, OPTION_COUNT, dtype=torch.int64),
            self._dense(rows.tokens, slots, positions),
            positions,
            self._dense(rows.counts, slots, width),
            self._dense(rows.slots, count),
            self._dense(rows.lengths, count),
            self._dense(rows.drafts, count),
        )

    def _dense(self, x: Tensor, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return dense(self._device, x, dtype, *shape)
