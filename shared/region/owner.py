"""The decoder's side of the region: it creates the segment, grants and revokes, and cleans up."""

import errno
import logging
import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import posix_ipc

from shared.region import segment
from shared.region.segment import Geometry
from splitserve.protocol.errors import StartupError

log = logging.getLogger(__name__)

_SHM = Path("/dev/shm")


class Region:
    """One decoder's segment. For use by one thread."""

    def __init__(self, name: str, geometry: Geometry, fd: int) -> None:
        self.name = name
        self.geometry = geometry
        self._fd = fd

    @classmethod
    def create(cls, geometry: Geometry) -> Self:
        """Sweep the segments of dead owners, then make a new one with all its pages reserved."""
        name = segment.PREFIX + secrets.token_hex(16)
        try:
            sweep()
            region = cls(name, geometry, _create_locked(name))
        except (OSError, posix_ipc.Error) as error:
            raise StartupError(
                f"Cannot create shared memory ({error}); mount a writable tmpfs at {_SHM}."
            ) from error
        try:
            region._reserve()
        except BaseException:
            region.close()
            raise
        return region

    def grant(self, number: int, blocks: Sequence[int]) -> None:
        """Let the holder of `number` write `blocks`, which must be new or revoked."""
        self.geometry.check(blocks)
        if number < 1:
            raise ValueError("Grant numbers start at 1.")
        if any(segment.read_number(self._fd, block) for block in blocks):
            raise ValueError("A block is still granted: its last writer is not fenced off.")
        for block in blocks:
            segment.write_number(self._fd, block, number)

    def revoke(self, blocks: Sequence[int]) -> list[int]:
        """Fence off all writers, without waiting. The rows stay.

        Returns the blocks whose lock was busy. They may still change, so try them again later.
        """
        self.geometry.check(blocks)
        busy = []
        for block in blocks:
            if segment.try_lock_blocks(self._fd, [block]):
                segment.write_number(self._fd, block, 0)
                segment.unlock_blocks(self._fd)
            else:
                busy.append(block)
        return busy

    def close(self) -> None:
        """Give the memory back, whoever still maps it. Never raises, and may be repeated."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            _destroy(self.name, fd)
            with suppress(OSError):
                os.close(fd)

    def _reserve(self) -> None:
        geometry = self.geometry
        try:
            os.posix_fallocate(self._fd, 0, geometry.size)
        except OSError as error:
            room = os.fstatvfs(self._fd)
            cause = (
                f"{_SHM} has {room.f_bavail * room.f_frsize / 2**20:,.1f} MiB free"
                if error.errno == errno.ENOSPC
                else f"{_SHM} cannot reserve that ({error.strerror})"
            )
            raise StartupError(
                f"The region needs {geometry.size / 2**20:,.1f} MiB but {cause}; enlarge it "
                "(Docker: --shm-size), or lower --region-size or --max-model-len."
            ) from error
        shape = geometry.blocks, geometry.block_rows, geometry.row_bytes
        os.pwrite(self._fd, segment.HEADER.pack(segment.MAGIC, segment.VERSION, *shape), 0)


def _create_locked(name: str) -> int:
    """Lock first and name second, so that no sweep can take a new segment for a dead one."""
    draft = f".{name}"
    fd: int = posix_ipc.SharedMemory(f"/{draft}", posix_ipc.O_CREX, mode=0o600).fd
    try:
        if not segment.try_lock_as_owner(fd):
            raise OSError("its lock is refused")
        (_SHM / draft).rename(_SHM / name)
    except BaseException:
        os.close(fd)
        (_SHM / draft).unlink(missing_ok=True)
        raise
    return fd


def sweep() -> None:
    """Remove the segments whose owner is dead."""
    for name in filter(segment.NAME.fullmatch, (path.name for path in _SHM.iterdir())):
        try:
            fd = posix_ipc.SharedMemory(f"/{name}").fd
        except (OSError, posix_ipc.Error):  # another user's, or just swept by another start
            continue
        try:
            if not segment.has_owner(fd):
                _destroy(name, fd)
                log.info("Removed %s, whose owner is dead.", name)
        finally:
            os.close(fd)


def _destroy(name: str, fd: int) -> None:
    # Unlinking alone would leave the pages allocated for as long as an encoder maps them.
    with suppress(OSError, ValueError), mmap.mmap(fd, 0) as pages:  # ValueError: it is empty
        pages.madvise(mmap.MADV_REMOVE)
    with suppress(OSError, posix_ipc.Error):
        posix_ipc.unlink_shared_memory(f"/{name}")
