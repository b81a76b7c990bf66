"""Runs the helper processes, a few at a time and within limits."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from encoder_service.media.documents import helper
from shared import cores
from splitserve.protocol.errors import InvalidRequestError, OverloadedError
from splitserve.settings import MIB

FILES_AT_ONCE = 4
PAGE_CPU_SECONDS = 20.0
FILE_SECONDS = 300.0
MEMORY_BYTES = 2048 * MIB
_TURN_WAIT_S = 60.0
# Where PDFium looks for a font that a file names and does not hold.
_FONT_FOLDERS = ("/usr/share/fonts", "/usr/share/X11/fonts", "/usr/local/share/fonts")


class Drawing(NamedTuple):
    picture: bytes
    page_count: int  # of the whole file


Drawings = asyncio.Queue[Drawing | Exception]


def drawing_versions() -> str:
    """Of all that a drawn page depends on beside Pillow, for the fingerprint."""
    files = (path for folder in _FONT_FOLDERS for path in Path(folder).rglob("*.[tToO][tT][fFcC]"))
    fonts = sorted((str(path), path.stat().st_size) for path in files if path.is_file())
    return repr([version("pypdfium2"), fonts])


class PageDrawer:
    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._turns = asyncio.Semaphore(FILES_AT_ONCE)

    @asynccontextmanager
    async def drawing(self, data: bytes) -> AsyncIterator[Drawings]:
        """Each page in order, or the error that ended the file. Leaving ends the work."""
        results = Drawings(1)
        async with AsyncExitStack() as held:  # outside the task, whose cancelling must not cut it
            task = asyncio.create_task(self._run(data, results, held))
            try:
                yield results
            finally:
                task.cancel()
                await asyncio.wait([task])

    async def _run(self, data: bytes, results: Drawings, held: AsyncExitStack) -> None:
        try:
            process = await self._start_helper(held)
            async with asyncio.timeout(FILE_SECONDS):
                await _exchange(process, data, results)
        except TimeoutError:
            slow = f"Drawing its pages takes over {FILE_SECONDS:g} s; send fewer at a time."
            await results.put(InvalidRequestError(slow))
        except Exception as error:
            await results.put(error)

    async def _start_helper(self, held: AsyncExitStack) -> asyncio.subprocess.Process:
        try:
            async with asyncio.timeout(_TURN_WAIT_S):
                await self._turns.acquire()
        except TimeoutError:
            raise OverloadedError("The encoder is busy with other documents.") from None
        held.callback(self._turns.release)
        held.enter_context(cores.working())
        limits = map(str, (self._max_pixels, PAGE_CPU_SECONDS, MEMORY_BYTES))
        process = await asyncio.create_subprocess_exec(
            # -P, or a folder named `shared` where the user stands would be imported as ours.
            *(sys.executable, "-P", "-m", helper.__name__, *limits),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # libtiff's warnings may quote the caller's file
            limit=MIB,
            # It parses strangers' files, so it gets what Python needs and no key.
            env={k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_", "HOME"))},
            process_group=0,  # Ctrl-C is for the encoder, which drains first
        )
        held.push_async_callback(_stop, process)
        return process


async def _exchange(process: asyncio.subprocess.Process, data: bytes, results: Drawings) -> None:
    assert process.stdin and process.stdout
    drawn, page_count = 0, 1
    try:
        for start in range(0, len(data), MIB):
            process.stdin.write(data[start : start + MIB])
            await process.stdin.drain()
        process.stdin.close()
        while drawn < page_count:
            header = await process.stdout.readexactly(helper.FRAME.size)
            page_count, size = helper.FRAME.unpack(header)
            payload = await process.stdout.readexactly(size)
            if not page_count:
                raise InvalidRequestError(payload.decode())
            await results.put(Drawing(payload, page_count))
            drawn += 1
    except (ConnectionError, asyncio.IncompleteReadError):
        raise _cause_of_death(await process.wait()) from None


def _cause_of_death(status: int) -> Exception:
    if status == -signal.SIGPROF:
        return InvalidRequestError(
            f"Drawing it takes over {PAGE_CPU_SECONDS:g} s of CPU time; send it as a picture."
        )
    if status in (-signal.SIGKILL, -signal.SIGTERM):  # not the file's doing, so it is tried again
        return OverloadedError("The process that draws pages was killed.")
    if status < 0:
        return InvalidRequestError(
            f"Drawing it crashes, or takes over {MEMORY_BYTES // MIB} MiB; send it as a picture."
        )
    return RuntimeError(f"The process that draws pages ended with status {status}.")


async def _stop(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    if process.returncode is None:
        with suppress(ProcessLookupError):  # `process.kill` would race asyncio to reap it
            os.kill(process.pid, signal.SIGKILL)
    process.stdin.close()
    await process.communicate()  # `wait` would not return while a pipe is full
