"""Checks a tensor's form for the backends whose kernels see only addresses."""

import torch
from torch import Tensor


def checked(device: torch.device, x: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    if (
        x.dtype != dtype
        or x.shape != shape
        or x.device != device
        or (shape[-1] > 1 and x.stride(-1) != 1)
    ):
        raise ValueError(
            f"Expected {dtype} {list(shape)} on {device} with unit inner stride, but got "
            f"{x.dtype} {list(x.shape)} on {x.device} with strides {list(x.stride())}."
        )
    return x


def dense(device: torch.device, x: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `checked`, for a kernel that takes no row stride."""
    if not x.is_contiguous():
        raise ValueError(f"Expected a contiguous tensor, but got strides {list(x.stride())}.")
    return checked(device, x, dtype, *shape)


def head_count(x: Tensor, head_dim: int) -> int:
    heads, rest = divmod(x.shape[1], head_dim)
    if rest:
        raise ValueError(f"A row of {x.shape[1]} is not made of whole heads of {head_dim}.")
    return heads


def rotary_head_dim(cos: Tensor, head_dim: int | None) -> int:
    turned = 2 * cos.shape[1]
    if head_dim is not None and turned > head_dim:
        raise ValueError(f"A head of {head_dim} does not have {turned} numbers to rotate.")
    return head_dim or turned
