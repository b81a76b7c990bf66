"""The device: one interface, and an implementation for it chosen at run time."""

import logging
import re

import torch

from shared.device import nvidia
from shared.device.cpu import CpuDevice
from shared.device.cuda import CudaDevice
from shared.device.interface import Copy, Device, Event, Memory, MemoryUsage
from shared.device.profiler import TRACE_SUFFIX, ProfileKind
from splitserve.protocol.errors import StartupError

__all__ = [
    "TRACE_SUFFIX",
    "Copy",
    "Device",
    "Event",
    "Memory",
    "MemoryUsage",
    "ProfileKind",
    "open_device",
    "resolve",
]

log = logging.getLogger(__name__)


def resolve(name: str, rank: int = 0) -> torch.device:
    """Where `--device name` puts a rank: on the GPUs from the named one on, and round again."""
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]+))?", name)):
        raise StartupError(f"{name!r} is not a device; use auto, cpu or cuda:N.")
    first, gpus = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if first < gpus:
        return torch.device("cuda", first + rank % (gpus - first))
    if name == "auto":
        if rank == 0 and nvidia.gpu_expected():
            log.warning(
                "Running on the CPU. The GPU cannot be used, because %s. "
                "To run on the CPU without this warning, pass --device cpu.",
                nvidia.why_no_gpu(),
            )
        return torch.device("cpu")
    if gpus:
        raise StartupError(f"There is no device {name}; the last GPU here is cuda:{gpus - 1}.")
    raise StartupError(f"Cannot use {name}, because {nvidia.why_no_gpu()}. Or use the device cpu.")


def open_device(place: torch.device) -> Device:
    """On a GPU this creates the context and the copy stream, and makes it the thread's device."""
    return CudaDevice(place) if place.type == "cuda" else CpuDevice()
