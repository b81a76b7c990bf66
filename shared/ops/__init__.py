"""The kernels: one interface, and a backend for it chosen at run time."""

import functools
import logging
import os
from importlib.util import find_spec

import torch

from shared.ops.interface import AttentionMetadata, KVCache, Ops, Weight
from shared.ops.library import Library
from shared.ops.native import NativeOps
from shared.ops.reference import ReferenceOps
from shared.ops.routing import Routing
from shared.ops.self_check import passes_self_check

__all__ = ["AttentionMetadata", "KVCache", "Ops", "Routing", "Weight", "backends", "load_ops"]

log = logging.getLogger(__name__)

_TRITON = "triton"

_library = functools.cache(Library.installed)
_passes = functools.cache(passes_self_check)


def backends() -> list[str]:
    """The names of the backends that run on this CPU, fastest first."""
    library = _library()
    interpreted = [_TRITON] if os.environ.get("TRITON_INTERPRET") == "1" else []
    return [*(library.instruction_sets if library else []), ReferenceOps.name, *interpreted]


def load_ops(device: torch.device, name: str | None = None) -> Ops:
    """Triton on a GPU. On the CPU, what `name` or SPLITSERVE_KERNELS asks for, or the fastest.

    A C backend must first agree with the reference.
    """
    if device.type == "cuda":
        return _triton(device)
    if device.type != "cpu":
        raise ValueError(f"There are no kernels for device '{device}'; use cpu or cuda:N.")
    library, names = _library(), backends()
    name = name or os.environ.get("SPLITSERVE_KERNELS")
    if name and name not in names:
        raise ValueError(
            f"The {name!r} kernels are not available here; "
            f"unset SPLITSERVE_KERNELS or set it to one of: {', '.join(names)}."
        )
    if name == _TRITON:
        return _triton(device)
    if library is None and not name:
        log.warning(
            "The C kernels were not built, so this runs on the far slower torch reference; "
            "install a C compiler and reinstall splitserve."
        )
    if library is None or name == ReferenceOps.name:
        return ReferenceOps()
    for candidate in [name] if name else library.instruction_sets:
        if _passes(library, candidate):
            return NativeOps(library, candidate)
    if name:
        raise ValueError(
            f"The {name!r} kernels differ from the reference on this machine; "
            "unset SPLITSERVE_KERNELS or set it to another backend."
        )
    return ReferenceOps()


def _triton(device: torch.device) -> Ops:
    if find_spec("triton") is None:
        raise ValueError(
            "The GPU kernels need Triton; install a CUDA build of torch, which has it."
        )
    from shared.ops.gpu.backend import TritonOps

    return TritonOps(device)
