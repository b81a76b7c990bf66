"""A server seen from the operating system: its launch, its memory and its CPU time."""

import asyncio
import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from splitserve.tools.bench.endpoint import BenchError, Endpoint

T = TypeVar("T")

_REGION_PREFIX = b"/dev/shm/splitserve-region-"
_MAPPING = re.compile(
    rb"(?P<heading>.*)\n(?:.*\n)*?Pss: *(?P<kib>\d+).*\n(?:.*\n)*?VmFlags:(?P<flags>.*)\n"
)
_STOP_TIMEOUT_S = 30
_QUIET_WINDOW_S = 0.2
_QUIET_CORES = 0.3


async def until_quiet(timeout_s: float) -> bool:
    """A server may spin for seconds after its last request, at the cost of the next one measured.

    If the machine stays busy, all servers bear that alike.
    """
    for _ in range(round(timeout_s / _QUIET_WINDOW_S)):
        psutil.cpu_percent(percpu=True)
        await asyncio.sleep(_QUIET_WINDOW_S)
        if sum(psutil.cpu_percent(percpu=True)) < 100 * _QUIET_CORES:
            return True
    return False


class ProcessTree:
    """Some processes and all their descendants.

    Their memory includes splitserve's KV cache and region only with `pools`.
    """

    def __init__(self, *pids: int, pools: bool = False):
        self._pools = pools
        self._roots = [_readable_process(pid) for pid in pids]

    def _members(self) -> Iterator[psutil.Process]:
        for root in self._roots:
            if not root.is_running():
                raise BenchError(f"process {root.pid} has ended")
            yield root
            yield from root.children(recursive=True)

    def memory_bytes(self) -> int:
        """The sum of PSS."""
        total = 0
        for process in self._members():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                total += sum(size for size, pool in _pss(process.pid) if self._pools or not pool)
        return total

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._members():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                ended = process.cpu_times()
                total += _own_cpu_seconds(process.pid) + ended.children_user + ended.children_system
        return total

    async def peak_memory_during(self, work: Awaitable[T]) -> tuple[T, int]:
        """Samples each second, or less often if that would take over 2% of a core from `work`."""
        task = asyncio.ensure_future(work)
        peak, pause_s = 0, 1.0
        try:
            while not task.done():
                await asyncio.wait([task], timeout=pause_s)
                began = time.process_time()
                peak = max(peak, await asyncio.to_thread(self.memory_bytes))
                pause_s = max(1.0, 50 * (time.process_time() - began))
        finally:
            task.cancel()
        return task.result(), peak


def _readable_process(pid: int) -> psutil.Process:
    try:
        next(_pss(pid), None)
        return psutil.Process(pid)
    except (psutil.Error, OSError):
        raise BenchError(f"cannot read /proc/{pid}; give a running server of yours") from None


def _own_cpu_seconds(pid: int) -> float:
    """To the nanosecond. /proc counts ticks of 10 ms, more than an idle process uses in seconds."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for it, as clock_getcpuclockid makes it


def _pss(pid: int) -> Iterator[tuple[int, bool]]:
    """Each mapping's bytes, and whether it is splitserve's region or KV cache.

    The KV cache is all that splitserve keeps off huge pages (flag `nh`). Linux does the same with
    threads' stacks, which add some kilobytes each. psutil does not report these flags.
    """
    for mapping in _MAPPING.finditer(Path(f"/proc/{pid}/smaps").read_bytes()):
        is_pool = _REGION_PREFIX in mapping["heading"] or b"nh" in mapping["flags"].split()
        yield 1024 * int(mapping["kib"]), is_pool


class Launch:
    """A server that the benchmark starts, and therefore stops. Its output goes to `log`."""

    def __init__(self, command: str, log: Path):
        self._command = command
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self, endpoint: Endpoint) -> tuple[float, ProcessTree]:
        """Starts the server anew, and returns the seconds until it was ready."""
        self.stop()
        if await endpoint.is_ready():
            raise BenchError(f"{endpoint.url} answers already; stop that server or drop --launch")
        began = time.perf_counter()
        try:
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    shlex.split(self._command),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
        except (OSError, ValueError) as error:
            raise BenchError(f"cannot run {self._command!r}: {error}") from None
        while not await endpoint.is_ready():
            if (status := self._process.poll()) is not None:
                raise BenchError(f"the server exited with status {status}; see {self._log}")
            if time.perf_counter() - began > endpoint.timeout_s:
                raise BenchError(f"not ready after {endpoint.timeout_s:g} s; see {self._log}")
            await asyncio.sleep(0.1)
        return time.perf_counter() - began, ProcessTree(self._process.pid)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
