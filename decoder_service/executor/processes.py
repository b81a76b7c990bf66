"""Runs each rank as a process, which calls back on a Unix socket for its stream of commands."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc
from msgspec import msgpack, structs

from decoder_service.executor.executor import Executor, OnReport
from decoder_service.worker.messages import (
    CHANNEL_OPTIONS,
    METHOD,
    RANK_HEADER,
    SERVICE,
    Command,
    Failed,
    RankConfig,
    Report,
)
from splitserve.protocol.errors import StartupError

_HALT_TIMEOUT_S = 10.0
_MAX_TEMP_PATH = 60  # a socket's whole path must fit in 107 bytes

_SECRETS = ("SPLITSERVE_API_KEY", "SPLITSERVE_ADMIN_KEY", "HF_TOKEN")

Stream = grpc.aio.ServicerContext[Report, bytes]


class ProcessExecutor(Executor):
    def __init__(self, configs: tuple[RankConfig, ...], on_report: OnReport) -> None:
        super().__init__(configs, on_report)
        # The pipeline's depth bounds these.
        self._outboxes: list[asyncio.Queue[bytes]] = [asyncio.Queue() for _ in configs]
        self._starting = set(range(len(configs)))
        self._directory: Path | None = None
        self._server: grpc.aio.Server | None = None
        self._processes: list[asyncio.subprocess.Process] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def launch(self) -> None:
        try:
            short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
            # Only its owner may enter it, which is all the access control that the socket has.
            directory = tempfile.mkdtemp(prefix="splitserve-ranks-", dir=None if short else "/tmp")
            self._directory = Path(directory)
            socket = self._directory / "engine"
            await self._listen(socket)
            for rank, config in enumerate(self._configs):
                config = structs.replace(config, rendezvous=str(self._directory / "rendezvous"))
                self._outboxes[rank].put_nowait(msgpack.encode(config))
                await self._spawn(socket, rank)
        except OSError as error:
            raise StartupError(
                f"The workers cannot start ({error}); check TMPDIR and the limits on processes."
            ) from error

    def broadcast(self, command: Command) -> None:
        encoded = msgpack.encode(command)
        for outbox in self._outboxes:
            outbox.put_nowait(encoded)

    async def halt(self) -> None:
        # A rank holds nothing worth a graceful end, and one that hangs would not take it.
        for process in self._processes:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        self._remove_directory()
        if self._watchers:
            await asyncio.wait(self._watchers, timeout=_HALT_TIMEOUT_S)
        if self._server is not None:
            await self._server.stop(None)

    async def _listen(self, socket: Path) -> None:
        attach: grpc.RpcMethodHandler[Report, bytes] = grpc.stream_stream_rpc_method_handler(
            self._attach, msgpack.Decoder(Report).decode
        )
        handler = grpc.method_handlers_generic_handler(SERVICE, {METHOD: attach})
        self._server = grpc.aio.server(handlers=[handler], options=CHANNEL_OPTIONS)
        self._server.add_insecure_port(f"unix:{socket}")
        await self._server.start()

    async def _spawn(self, socket: Path, rank: int) -> None:
        store_fd = self._configs[rank].store_fd
        process = await asyncio.create_subprocess_exec(
            # -P, or a folder named `shared` where the user stands would be imported as ours.
            *(sys.executable, "-P", "-m", "decoder_service.worker", str(socket), str(rank)),
            stdin=subprocess.DEVNULL,
            pass_fds=() if store_fd is None else (store_fd,),
            env=child_environment(),
            process_group=0,  # Ctrl-C is for the engine, which drains first
        )
        self._processes.append(process)
        self._watchers.append(asyncio.create_task(self._watch(rank, process)))

    async def _watch(self, rank: int, process: asyncio.subprocess.Process) -> None:
        status = await process.wait()
        end = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        hint = "; check that memory did not run out" if status == -signal.SIGKILL else ""
        shard = self._configs[rank].shard
        self._on_report(rank, Failed(f"The worker of {shard} (pid {process.pid}) {end}{hint}."))

    async def _attach(self, _: object, stream: Stream) -> None:
        """One rank's stream. If it breaks the rank exits, and `_watch` reports that."""
        rank = int(dict(stream.invocation_metadata() or ())[RANK_HEADER])
        writer = asyncio.create_task(self._write(rank, stream))
        try:
            while (report := await stream.read()) is not grpc.aio.EOF:  # type: ignore[comparison-overlap]
                if self._starting:
                    self._note_started(rank)
                self._on_report(rank, report)
        finally:
            writer.cancel()

    async def _write(self, rank: int, stream: Stream) -> None:
        with suppress(grpc.aio.BaseError):
            while True:
                await stream.write(await self._outboxes[rank].get())

    def _note_started(self, rank: int) -> None:
        """Once all are connected the files have served, and a killed engine should leave none."""
        self._starting.discard(rank)
        if not self._starting:
            self._remove_directory()

    def _remove_directory(self) -> None:
        if self._directory is not None:
            shutil.rmtree(self._directory, ignore_errors=True)
            self._directory = None


def child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    return inherited | {"OPENBLAS_NUM_THREADS": "1"}  # numpy's pool would only spin
