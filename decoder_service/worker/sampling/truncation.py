"""Temperature, min-p, top-k and top-p for all of a step's rows at once, on a GPU.

A row's bits depend on that row alone: each operation is elementwise, a maximum, a stable sort or a
sum of integers. On the CPU, where a sort is slow, `processing` does this row by row.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from decoder_service.plan import SamplerSpec
from decoder_service.worker.sampling.processing import held_temperature

_ONE = 2.0**40  # the likeliest token's weight, which leaves room to sum a vocabulary of 2 ** 22


def truncate(logits: Tensor, specs: Sequence[SamplerSpec]) -> None:
    """In place. Greedy rows stay as they are."""
    width = logits.shape[1]
    warm = [index for index, spec in enumerate(specs) if spec.temperature > 0]
    if not warm:
        return
    options = [_options(specs[index], width) for index in warm]
    table = torch.tensor(options, dtype=torch.float64, device=logits.device)
    temperature, floor, top_k, top_p = table.split(1, dim=1)
    at = slice(None) if len(warm) == len(specs) else torch.tensor(warm, device=logits.device)
    rows = logits[at]
    rows -= rows.amax(1, keepdim=True).nan_to_num(neginf=0.0)
    rows /= temperature.float()
    if any(cuts != [-math.inf, width, math.inf] for _, *cuts in options):
        ranked, order = rows.sort(dim=1, descending=True, stable=True)
        dropped = (ranked < floor.float()) | (torch.arange(width, device=rows.device) >= top_k)
        weights = (ranked.exp() * _ONE).long().masked_fill_(dropped, 0)
        running = weights.cumsum(1)
        dropped |= running - weights >= top_p * running[:, -1:]
        rows.scatter_(1, order, ranked.masked_fill_(dropped, -math.inf))
    logits[at] = rows


def _options(spec: SamplerSpec, width: int) -> tuple[float, float, int, float]:
    return (
        held_temperature(spec),
        math.log(spec.min_p) if spec.min_p > 0 else -math.inf,
        spec.top_k if 0 < spec.top_k < width else width,
        spec.top_p if spec.top_p < 1 else math.inf,
    )
