"""Shares the cores between processes: all of them for whoever works alone, else a fair part.

Threads that wait for each other stall for whole time slices when they have to queue for a core,
so each process says when it is busy and sizes its thread pool by how many others are.

The busy flag is a read lock on one byte of the /dev/shm directory itself. It needs no file, goes
when its process dies, and is seen by every container that shares the region's file system.
"""

import fcntl
import functools
import math
import os
import secrets
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_ZONE_BYTES = 1 << 30
_LOOK_INTERVAL_S = 0.002
_MEMORY_S = 0.2


def cpu_quota(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest cgroup limit on this process, in cores; infinite if there is none."""
    limits = [math.inf]
    with suppress(OSError, ValueError):  # version 1 writes -1 for no limit
        quota = int((cgroups / "cpu/cpu.cfs_quota_us").read_text())
        if quota > 0:
            limits.append(quota / int((cgroups / "cpu/cpu.cfs_period_us").read_text()))
    own = Path()
    with suppress(OSError):
        own = Path(membership.read_text().partition("0::/")[2].partition("\n")[0])
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # version 2 writes "max"
            quota, period = map(int, (cgroups / group / "cpu.max").read_text().split())
            limits.append(quota / period)
    return min(limits)


def allowed() -> int:
    """How many cores this process can keep busy, by its affinity and its cgroup."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))


class CoreShare:
    """One party's claim on `cores` cores, among all that name the same directory."""

    def __init__(self, cores: int, directory: Path = Path("/dev/shm")) -> None:
        self._cores = cores
        self._fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        # Processes pinned to other cores are no rivals: each affinity has its own zone of bytes.
        self._zone = zlib.crc32(repr(sorted(os.sched_getaffinity(0))).encode()) * _ZONE_BYTES
        self._flag = self._zone + secrets.randbelow(_ZONE_BYTES)
        self._mutex = threading.Lock()
        self._depth = 0
        self._looked_at = -math.inf
        self._rivals_seen = 0
        self._threads = cores

    def close(self) -> None:
        os.close(self._fd)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count as busy for the duration. May be nested, and entered by several threads."""
        self._nest(+1)
        try:
            yield
        finally:
            self._nest(-1)

    def threads(self) -> int:
        """The fair number of threads right now. Cheap enough to ask before every operation."""
        now = time.monotonic()
        age = now - self._looked_at
        if age >= _LOOK_INTERVAL_S:
            rivals = self._count_flags(self._zone, self._zone + _ZONE_BYTES)
            # A rival has left once two looks in a row miss it: one may fall between its steps.
            recent = max(rivals, self._rivals_seen) if age < _MEMORY_S else rivals
            self._looked_at, self._rivals_seen = now, rivals
            self._threads = max(1, self._cores // (1 + recent))
        return self._threads

    def _nest(self, change: int) -> None:
        with self._mutex:
            self._depth += change
            kind = fcntl.F_RDLCK if self._depth else fcntl.F_UNLCK
            self._lock(fcntl.F_OFD_SETLK, kind, self._flag, self._flag + 1)

    def _count_flags(self, start: int, end: int) -> int:
        """The kernel names any one lock in a range, never our own, so look on both sides of it."""
        found = self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end) if start < end else None
        if found is None or found < start:
            return 0
        return 1 + self._count_flags(start, found) + self._count_flags(found + 1, end)

    def _lock(self, command: int, kind: int, start: int, end: int) -> int | None:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0)
        try:
            kind, _, found, _, _ = _FLOCK.unpack(fcntl.fcntl(self._fd, command, request))
        except OSError:  # a sandbox without these locks: everyone seems to work alone
            return None
        return None if kind == fcntl.F_UNLCK else int(found)


@functools.cache
def _share() -> CoreShare:
    return CoreShare(allowed())


def _fixed_threads() -> int | None:
    text = os.environ.get("SPLITSERVE_NUM_THREADS")
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"SPLITSERVE_NUM_THREADS is {text!r}; set it to 1 or more, or unset it.")
    return int(text) if text else None


def working() -> AbstractContextManager[None]:
    """Mark this process as busy. Wrap computing in it, and leave waiting outside."""
    return _share().working()


def threads() -> int:
    """How many threads this process should compute on right now. The kernels ask by themselves."""
    return _fixed_threads() or _share().threads()
