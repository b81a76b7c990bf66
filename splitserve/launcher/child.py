"""The program of the launcher's children: `python -P -m splitserve.launcher.child ROLE FD`."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time

import msgspec

from shared.telemetry import logs
from splitserve.launcher import messages
from splitserve.launcher.messages import AnyOrder, ChildFailed, Fetched, Listening, Working
from splitserve.protocol.errors import SplitserveError

ORPHAN_GRACE_S = 5.0


def main() -> int:
    # Until a service sets its own handlers it holds nothing, and may die where it stands.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})

    line = socket.socket(fileno=int(sys.argv[2]))
    line.set_inheritable(False)
    with line.makefile("rb") as reader:
        text = reader.readline()
    if not text:
        return 1
    order: AnyOrder = msgspec.json.decode(text, type=AnyOrder)
    threading.Thread(target=_end_with_launcher, args=(line, order.folder), daemon=True).start()
    logs.configure(order.settings.log_level, order.settings.log_format)
    try:
        _carry_out(order, line)
    except SplitserveError as error:
        messages.send(line, ChildFailed(str(error)))
        return 1
    except KeyboardInterrupt:  # asyncio puts Python's own handler back as its loop closes
        pass
    return 0


def _carry_out(order: AnyOrder, line: socket.socket) -> None:
    def on_listening(grpc_address: str, http_url: str = "") -> None:
        messages.send(line, Listening(grpc_address, http_url))

    @functools.cache  # each is news only once
    def on_work(finished: bool) -> None:
        messages.send(line, Working(finished))

    tempfile.tempdir = order.folder  # so that a service's files go even if it is killed
    match order:
        case messages.FetchModel(settings=settings):
            from decoder_service.models.description import describe_model, open_checkpoint

            checkpoint = open_checkpoint(settings)
            messages.send(line, Fetched(tuple(describe_model(checkpoint).media_kinds)))
        case messages.RunEncoder():
            from encoder_service.main import run as run_encoder

            run_encoder(order.settings, on_listening, on_work)
        case messages.RunDecoder():
            from decoder_service.main import run as run_decoder

            run_decoder(order.settings, on_listening)


def _end_with_launcher(line: socket.socket, folder: str) -> None:
    """The socket closes only if the launcher is killed. Then stop as it would have had us stop."""
    with contextlib.suppress(ConnectionError):
        line.recv(1)
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(ORPHAN_GRACE_S)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
