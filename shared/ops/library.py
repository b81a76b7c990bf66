"""Loads the C library and speaks its calling convention, which `csrc/calls.h` lays down."""

import ctypes
import enum
import hashlib
import platform
import struct
from collections.abc import Collection
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

INSTRUCTION_SETS = ("amx", "avx512bf16", "avx512", "avx2", "portable")  # best first
EXTENSIONS = ("avx512-vnni", "avx-vnni", "amx-int8", "neon-dot")  # see `csrc/extensions.h`

_CALL_BYTES = 192
_OUT_OF_MEMORY, _BAD_INDEX = 1, 2


class Op(enum.IntEnum):
    PACK = 0
    LINEAR = 1
    NORM = 2
    ROPE = 3
    WRITE_KV = 4
    ATTENTION = 5
    EMBED = 6
    ROPE_ANGLES = 7
    ADJUST = 8
    TRUNCATE = 9
    DRAW = 10
    SCORE = 11
    ROUTE = 12
    WEIGHTED_SUM = 13
    GATE = 14
    CAUSAL_CONV = 15
    DELTA_RULE = 16
    SOFT_CAP = 17


def arithmetic_of(instruction_set: str) -> str:
    """Instruction sets that fuse each multiply-add and round no input share their bits."""
    on_neon = instruction_set == "portable" and platform.machine() == "aarch64"
    return "fma" if on_neon or instruction_set in ("avx2", "avx512") else instruction_set


def source_digest(folder: Path) -> str:
    """setup.py builds it into the library, and so this module imports only Python's own."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.[ch]"))))).hexdigest()


def encode(op: Op, *fields: float) -> bytes:
    """One `struct call`."""
    layout = "q" + "".join("d" if isinstance(field, float) else "q" for field in fields)
    return struct.pack(layout, op, *fields).ljust(_CALL_BYTES, b"\0")


class Library:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self._run = library.splitserve_run
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
        self._use_extensions = library.splitserve_use_extensions
        self._assume_l2 = library.splitserve_assume_l2
        self._assume_l2.argtypes, self._assume_l2.restype = [ctypes.c_int64], ctypes.c_int64
        self._in_pairs = library.splitserve_attends_in_pairs
        self._in_pairs.argtypes, self._in_pairs.restype = [ctypes.c_void_p], ctypes.c_bool
        library.splitserve_backend.restype = ctypes.c_void_p
        found = {name: library.splitserve_backend(name.encode()) for name in INSTRUCTION_SETS}
        self._backends: dict[str, int] = {name: run for name, run in found.items() if run}
        self.extensions: list[str] = self.use_extensions()

    @classmethod
    def installed(cls, folder: Path = Path(__file__).parent) -> "Library | None":
        """The library that was built with the package, if there was a compiler.

        The fingerprint covers its source and not its code, so one from other source is refused.
        """
        paths = (folder / f"_kernels{suffix}" for suffix in EXTENSION_SUFFIXES)
        path = next(filter(Path.exists, paths), None)
        if path and source_digest(folder / "csrc").encode() not in path.read_bytes():
            raise ValueError(f"{path} was built from other source; install splitserve again.")
        return cls(path) if path else None

    @property
    def instruction_sets(self) -> list[str]:
        """Those that this CPU runs, best first."""
        return list(self._backends)

    def attends_in_pairs(self, instruction_set: str) -> bool:
        """Whether it wants a bfloat16 KV cache in pairs, and then rounds queries and shares."""
        return bool(self._in_pairs(self._backends[instruction_set]))

    def use_extensions(self, names: Collection[str] = EXTENSIONS) -> list[str]:
        """Let this process use only those, and return the ones that its CPU has. At first, all."""
        used = self._use_extensions(sum(1 << EXTENSIONS.index(name) for name in set(names)))
        self.extensions = [name for bit, name in enumerate(EXTENSIONS) if used >> bit & 1]
        return self.extensions

    def assume_l2(self, size: int = 0) -> int:
        """Size blocks for that many bytes of L2, or as at first for this CPU's, and return them."""
        return int(self._assume_l2(size))

    def run(self, instruction_set: str, calls: bytes, threads: int) -> None:
        """Run encoded calls in order, without the GIL."""
        backend = self._backends[instruction_set]
        status = self._run(backend, calls, len(calls) // _CALL_BYTES, threads)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("The kernels could not allocate their scratch memory.")
        if status == _BAD_INDEX:
            raise IndexError(
                "A row names a slot, position, page, token, head, pair or state that is not there."
            )
