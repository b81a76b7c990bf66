"""Each family's encoder in this process, and the inputs that it gives its tower."""

import functools

import torch

from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from shared.model.layout import MediaItem
from splitserve.settings import EncoderSettings
from tests.support.families import seeded_checkpoint


def load_encoder(folder, dtype="float32", device="cpu", quantization=None):
    settings = EncoderSettings(dtype=dtype, device=device, quantization=quantization)
    return EncoderModel.load(Checkpoint(folder), settings)


@functools.cache
def seeded_encoder(family):
    return load_encoder(seeded_checkpoint(family))


def items_of(case):
    return [MediaItem(file.kind, file.data(), False, case.options) for file in case.files]


def rows(adapter, item, first_piece=0):
    pieces = adapter.prepare(item, first_piece)
    return torch.cat([adapter.compute(piece).clone() for piece in pieces])


def pixel_values(adapter, items):
    """Our pixels, under the names and in the shapes that transformers' models take."""
    if not hasattr(adapter, "patches"):
        tiles = [adapter.settings.normalised(tile) for i in items for tile in adapter.prepare(i)]
        return {"pixel_values": torch.stack(tiles)}
    patches = {}
    for item in items:
        key = "pixel_values_videos" if item.kind == "video" else "pixel_values"
        patches.setdefault(key, []).extend(map(adapter.patches, adapter.prepare(item)))
    return {key: torch.cat(pieces) for key, pieces in patches.items()}
