"""Recurrent states for the kernels' tests, without a pool of pages."""

import torch

from shared.ops.states import StateCache


def state_cache(entries, pieces, floats):
    """Full of NaN, with the pieces in no order and with gaps between them."""
    room = floats + 16 + -floats % 16
    offsets = torch.randperm(entries * (pieces + 1)).view(entries, -1) * room
    return StateCache(torch.full((offsets.numel() * room,), torch.nan), offsets[:, 1:], floats)


def state_of(cache, entry):
    return cache.memory[cache.offsets[entry, :, None] + torch.arange(cache.floats)]
