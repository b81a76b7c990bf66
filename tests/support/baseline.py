"""Runs a function in a process whose libraries use only x86-64's baseline instructions."""

import ctypes
import hashlib
import io
import math
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import av._core
import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

needs_avx2 = pytest.mark.skipif(
    platform.machine() != "x86_64" or not __cpu_features__.get("AVX2"), reason="needs AVX2"
)

SWITCHES = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "NPY_DISABLE_CPU_FEATURES": " ".join(filter(__cpu_features__.get, __cpu_dispatch__)),
    "OPENBLAS_CORETYPE": "Nehalem",
    "JSIMD_FORCENONE": "1",  # libjpeg-turbo
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4,-AVX512F",  # libm
}


def at_baseline(function, *arguments, emulator=()):
    """`function` must be importable. An `emulator` is a command that takes the switches' place."""
    with tempfile.TemporaryDirectory() as folder:
        call = Path(folder, "call")
        call.write_bytes(pickle.dumps((function, arguments)))
        run = subprocess.run(
            [*emulator, sys.executable, "-m", __name__, call],
            env=os.environ | ({} if emulator else SWITCHES),
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr[-4000:]
        return pickle.loads(call.read_bytes())


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()[:16]


def left_to_themselves(video, audio):
    """What the libraries make of work that follows the instruction set: the controls."""
    numbers = np.arange(1, 65_537) / 7000
    square = numbers.reshape(256, 256)
    with av.open(io.BytesIO(video)) as clip, av.open(io.BytesIO(audio)) as sound:
        return {
            "FFmpeg's scaler": digest(next(clip.decode(video=0)).to_ndarray(format="rgb24")),
            "FFmpeg's audio": digest(*(frame.to_ndarray() for frame in sound.decode(audio=0))),
            "NumPy": digest(np.exp(numbers.astype(np.float32))),
            "OpenBLAS": digest(square @ square),
            "libm": digest([(math.sin(x), math.exp(x), math.log(x)) for x in numbers]),
        }


if __name__ == "__main__":
    if "ATEN_CPU_CAPABILITY" in os.environ:  # FFmpeg reads no variable
        ctypes.CDLL(av._core.__file__).av_force_cpu_flags(0)
    path = Path(sys.argv[1])
    called, given = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(called(*given)))
