"""Proves at the start that the encoder fits its share of the device."""

import logging
import math

import torch

from encoder_service.model import EncoderModel
from splitserve.protocol.errors import StartupError
from splitserve.settings import MIB

log = logging.getLogger(__name__)

# A piece takes seconds on the CPU, so it is tried only in a share below this many times the rest.
_TIGHT = 1.5


def check_memory_budget(model: EncoderModel) -> None:
    """Raises StartupError, with the sum, if the weights and the largest batch do not fit."""
    device = model.device
    total = device.memory().total_bytes
    share = int(model.settings.memory_fraction * total)
    usage = device.measure(lambda: None)
    piece = ""
    roomy = device.place.type == "cpu" and share >= _TIGHT * usage.held_bytes
    if usage.held_bytes <= share and not roomy:
        log.info("Trying the largest batch, to see that it fits the encoder's share of memory.")
        try:
            usage = device.measure(lambda: model.rows(*model.largest_batch()))
        except torch.OutOfMemoryError:
            raise StartupError(
                f"The encoder's largest batch does not fit what is free on {device.place}; stop "
                "what else runs there, or choose another --device (--encoder-device for serve)."
            ) from None
        piece = f" + {_mib(usage.peak_bytes - usage.held_bytes)} for its largest batch"
    needs = f"{_mib(usage.held_bytes)} for weights and libraries{piece}"
    if usage.peak_bytes > share:
        least = math.ceil(100 * usage.peak_bytes / total) / 100
        raise StartupError(
            f"The encoder needs {needs}, but its share of {device.place} is {_mib(share)} of "
            f"{_mib(total)}; raise --memory-fraction (--encoder-memory-fraction for serve) to "
            f"{least:g} or more for each encoder."
        )
    log.info("The encoder needs %s; its share of %s is %s.", needs, device.place, _mib(share))


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"
