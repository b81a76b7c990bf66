"""Which device the tests marked `gpu` run on, and whether Triton only interprets its kernels."""

import os

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter gets bfloat16 wrong.
DTYPES = ("float32", "float16") if INTERPRETED else ("float32", "bfloat16", "float16")


def device_under_test():
    """Its name. TEST_DEVICE=cpu checks the tests themselves. Without the device the run ends."""
    from shared.device import resolve
    from splitserve.protocol.errors import StartupError

    name = os.environ.get("TEST_DEVICE", "cuda:0")
    try:
        resolve(name)
    except StartupError as error:
        pytest.exit(f"The GPU tests need a GPU. {error}", returncode=1)
    return name


def rounded(ops, x, dtype):
    """`x` as a Triton kernel multiplies it with weights or a cache of `dtype`."""
    return x.to(dtype) if ops.name == "triton" else x
