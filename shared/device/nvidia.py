"""Says why torch finds no GPU on a machine that has one of NVIDIA's, and what to do about it."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import torch

# By CUDA's major version. Within one, a program runs on the first driver that had it.
_LEAST_DRIVER = {12: 525, 13: 580}
_PCI = Path("/sys/bus/pci/devices")
_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def driver_cuda() -> tuple[int, int] | None:
    """The latest CUDA that the driver runs, or None without a driver. It starts no context."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def gpu_expected() -> bool:
    """Whether there are signs of a GPU, and the user has not hidden it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (driver_cuda() is not None or any(map(_is_gpu, _PCI.glob("*"))))


def why_no_gpu() -> str:
    """The cause and its remedy, as a clause."""
    if torch.version.cuda is None:
        return (
            f"this build of torch ({torch.__version__}) has no CUDA; install one that has, "
            "with `pip install --force-reinstall torch`"
        )
    built, driver = torch.version.cuda, driver_cuda()
    major = int(built.partition(".")[0])
    least = f"{_LEAST_DRIVER[major]} or later" if major in _LEAST_DRIVER else f"for CUDA {major}"
    if driver is None:
        return (
            f"there is no NVIDIA driver; install version {least}, "
            "and start a container with `--gpus all`"
        )
    if driver[0] < major:
        return (
            f"torch is built for CUDA {built} and the NVIDIA driver stops at {driver[0]}."
            f"{driver[1]}; update it to version {least}, or install a build of torch for its CUDA"
        )
    return "the NVIDIA driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _is_gpu(device: Path) -> bool:
    with suppress(OSError):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.strip() == _VENDOR and kind.startswith(_DISPLAY_CLASS)
    return False
