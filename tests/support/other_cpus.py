"""The C kernels of CPUs that this one is not: AVX-512 and AMX as loops, and arm64 under QEMU."""

import mmap
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shared.ops.library import encode
from shared.ops.native import NativeOps
from tests.support.families import built_once

_HERE = Path(__file__).parent
_KERNELS = "../../shared/ops/csrc"
_EMULATION = "../shared/ops/avx512_emulation.h"
_SOURCES = "other_cpus.*", f"{_KERNELS}/*.[ch]", _EMULATION
_FLAGS = "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread"
_BACKEND_FILES = {"avx512bf16", "avx512", "avx2", "portable"}
_BASE, _BYTES = 1 << 36, 1 << 30  # where the arm64 process maps the memory that it shares


def emulated_kernels(backend="avx512"):
    """The path of a library with that one backend. `avx512bf16` brings `amx` with it."""

    def build(folder):
        folder.mkdir()
        compiler = ["cc", "-O1", "-fPIC", "-Wno-psabi", *_FLAGS]
        emulation = ["-DEMULATED", "-include", _HERE / _EMULATION]
        for path in (_HERE / _KERNELS).glob("*.c"):
            if path.stem not in _BACKEND_FILES - {backend}:
                flags = emulation if path.stem in (backend, "library") else []
                subprocess.run([*compiler, *flags, "-c", path], cwd=folder, check=True)
        link = ["-shared", *folder.glob("*.o"), "-lm", "-o", folder / "kernels.so"]
        subprocess.run([*compiler, *link], check=True)

    return built_once(f"emulated-{backend}", build, *_SOURCES) / "kernels.so"


def _build_for_arm64(folder):
    folder.mkdir()
    sources = _HERE / "other_cpus.c", *(_HERE / _KERNELS).glob("*.c")
    options = "-O2", "-static", f"-DBASE={_BASE}", f"-DBYTES={_BYTES}", "-I", _HERE / _KERNELS
    command = ["aarch64-linux-gnu-gcc", *_FLAGS, *options, *sources, "-lm", "-o", "kernels"]
    subprocess.run(command, cwd=folder, check=True)


class Arm64Ops(NativeOps):
    """Copies each call's tensors to the arm64 process, and back."""

    def __init__(self, process, memory):
        super().__init__(SimpleNamespace(attends_in_pairs=lambda _: False), "portable")
        self._process, self._memory = process, torch.frombuffer(memory, dtype=torch.uint8)

    def capture(self, run):
        return run

    def _call(self, op, *fields):
        copies, numbers, end = {}, [], 4096
        for field in fields:
            if isinstance(field, torch.Tensor):
                storage = field.untyped_storage()
                if storage.data_ptr() not in copies:
                    own = torch.empty(0, dtype=torch.uint8).set_(storage)
                    copies[storage.data_ptr()] = own, self._memory[end:][: len(own)].copy_(own)
                    end += len(own) + -len(own) % 64
                start = copies[storage.data_ptr()][1].storage_offset()
                numbers.append(_BASE + start + field.data_ptr() - storage.data_ptr())
            else:
                numbers.append(0 if field is None else field)
        self._process.stdin.write(encode(op, *numbers))
        assert self._process.stdout.read(1) == b"\0"
        for own, copy in copies.values():
            if not torch.equal(own, copy):  # a checkpoint's memory is read-only
                own.copy_(copy)


@contextmanager
def arm64_ops():
    if not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
    program = built_once("arm64", _build_for_arm64, *_SOURCES) / "kernels"
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(_BYTES)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(["qemu-aarch64", program, file.name], **pipes) as process:
            yield Arm64Ops(process, mmap.mmap(file.fileno(), _BYTES))
