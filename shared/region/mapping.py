"""Another process's view of a region: fenced writes, and reads."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import posix_ipc
from msgspec import Struct

from shared.region import segment
from shared.region.segment import Geometry, Grant

_LOCK_POLL_S = 0.002

View = tuple[memoryview, slice]  # bytes of one block, and their place in the caller's buffer
_Span = tuple[int, slice, slice]


class AttachError(Exception):
    """The segment is not on this host, or is not one that this process can use."""


class RevokedError(Exception):
    """The blocks are not, or no longer, granted under that number."""

    grpc_status = "OUT_OF_RANGE"


class BlocksBusyError(Exception):
    """Another writer holds the blocks' lock, and does not let go."""

    grpc_status = "ABORTED"


class RowWrite(Struct, frozen=True):
    """Whole rows of one item, from its row `first_row` on. They need not align with blocks."""

    grant: Grant
    first_row: int
    data: bytes | memoryview  # contiguous


class Mapping:
    def __init__(self, name: str, geometry: Geometry, fd: int, access: int) -> None:
        self.name = name
        self.geometry = geometry
        self._fd = fd
        self._pages = mmap.mmap(fd, geometry.size, access=access)
        # All of this mapping's threads are one party to the kernel's locks.
        self._mutex = threading.Lock()
        self._unpin: Callable[[], None] | None = None

    @classmethod
    def attach(cls, name: str, *, read_only: bool = False) -> Self:
        if not segment.NAME.fullmatch(name):
            raise AttachError(f"{name[:64]!r} is not the name of a region")
        try:
            fd = posix_ipc.SharedMemory(f"/{name}", read_only=read_only).fd
        except (OSError, posix_ipc.Error) as error:
            raise AttachError(f"cannot open {name}: {error}") from error
        try:
            access = mmap.ACCESS_READ if read_only else mmap.ACCESS_WRITE
            return cls(name, _read_header(name, fd), fd, access)
        except BaseException:
            os.close(fd)
            raise

    @property
    def owner_alive(self) -> bool:
        with self._mutex:
            return self._fd >= 0 and segment.has_owner(self._fd)

    def pin(self, pin: Callable[[memoryview], Callable[[], None]]) -> None:
        """Have a device pin the pages, once. `pin` returns what `close` calls before it unmaps."""
        with self._mutex:
            if self._unpin is None and self._fd >= 0:
                with memoryview(self._pages) as pages:
                    self._unpin = pin(pages)

    def write(self, *pieces: RowWrite, wait_s: float = 1.0) -> None:
        """Write all of the pieces, or raise and write nothing.

        Raises ValueError if one does not fit, RevokedError, or BlocksBusyError after `wait_s`.
        """
        copies = []
        claims: list[tuple[Grant, int]] = []
        for piece in pieces:
            data = memoryview(piece.data).cast("B")
            for block, there, here in self._spans(piece.grant.blocks, piece.first_row, len(data)):
                copies.append((there, data[here]))
                claims.append((piece.grant, block))
        with self._fenced(claims, wait_s):
            for there, rows in copies:
                self._pages[there] = rows

    @contextmanager
    def writing(
        self, grant: Grant, first_row: int, size: int, wait_s: float = 1.0
    ) -> Iterator[list[View]]:
        """Like `write`, for a caller that copies by itself. Its copies must land inside."""
        blocks = [block for block, _, _ in self._spans(grant.blocks, first_row, size)]
        with self._fenced([(grant, block) for block in blocks], wait_s):
            yield list(self.views(grant.blocks, first_row, size))

    def views(self, blocks: Sequence[int], first_row: int, size: int) -> Iterator[View]:
        """`size` bytes (whole rows) from row `first_row` of the item in `blocks`."""
        with memoryview(self._pages) as pages:
            for _, there, here in self._spans(blocks, first_row, size):
                yield pages[there], here

    def read(self, blocks: Sequence[int], first_row: int, out: bytearray | memoryview) -> None:
        """Fill `out` (contiguous, whole rows) from row `first_row` of the item in `blocks`."""
        target = memoryview(out).cast("B")
        for rows, here in self.views(blocks, first_row, len(target)):
            target[here] = rows

    def close(self) -> None:
        """Never raises, and may be repeated. A later write is refused as revoked."""
        with self._mutex:
            fd, self._fd = self._fd, -1
            if fd >= 0:
                if self._unpin is not None:
                    self._unpin()
                os.close(fd)
                with suppress(BufferError):  # a read is under way; the pages go when it ends
                    self._pages.close()

    def _spans(self, blocks: Sequence[int], first_row: int, size: int) -> Iterator[_Span]:
        """For each block touched: its id, the bytes in the segment, and those in the buffer."""
        geometry = self.geometry
        geometry.check(blocks)
        data_offset, block_bytes = geometry.data_offset, geometry.block_rows * geometry.row_bytes
        start = first_row * geometry.row_bytes
        if size % geometry.row_bytes:
            raise ValueError(f"{size} bytes are not whole rows of {geometry.row_bytes}.")
        if start < 0 or start + size > len(blocks) * block_bytes:
            raise ValueError(
                f"{size // geometry.row_bytes} rows from row {first_row} on do not fit "
                f"{len(blocks)} blocks of {geometry.block_rows}."
            )
        done = 0
        while done < size:
            index, within = divmod(start + done, block_bytes)
            length = min(block_bytes - within, size - done)
            offset = data_offset + blocks[index] * block_bytes + within
            yield blocks[index], slice(offset, offset + length), slice(done, done + length)
            done += length

    @contextmanager
    def _fenced(self, claims: Sequence[tuple[Grant, int]], wait_s: float) -> Iterator[None]:
        """Hold the lock of each block, once it is seen to carry the number of its grant."""
        if any(grant.segment != self.name or grant.number < 1 for grant, _ in claims):
            raise RevokedError("The grant is not one of this region.")
        with self._locked([block for _, block in claims], wait_s):
            if any(segment.read_number(self._fd, block) != grant.number for grant, block in claims):
                raise RevokedError("The grant was revoked.")
            yield

    @contextmanager
    def _locked(self, blocks: Sequence[int], wait_s: float) -> Iterator[None]:
        deadline = time.monotonic() + wait_s
        while True:
            with self._mutex:
                if self._fd < 0:
                    raise RevokedError("The region is closed.")
                if segment.try_lock_blocks(self._fd, blocks):
                    try:
                        yield
                    finally:
                        segment.unlock_blocks(self._fd)
                    return
            if time.monotonic() >= deadline:
                raise BlocksBusyError("Another writer holds the blocks' lock.")
            time.sleep(_LOCK_POLL_S)


def _read_header(name: str, fd: int) -> Geometry:
    header = os.pread(fd, segment.HEADER.size, 0).ljust(segment.HEADER.size, b"\0")
    magic, version, *shape = segment.HEADER.unpack(header)
    geometry = Geometry(*shape)
    if magic != segment.MAGIC:
        raise AttachError(f"{name} has no region's header")
    if version != segment.VERSION:
        raise AttachError(f"{name} has layout version {version}, not {segment.VERSION}")
    if geometry.size != os.fstat(fd).st_size:
        raise AttachError(f"{name} is not of the size that its header gives")
    return geometry
