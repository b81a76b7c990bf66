"""Starts the services, keeps the encoders alive, and stops everything in order."""

import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

from splitserve.launcher.crashes import Crashes, Reached
from splitserve.launcher.messages import Fetched, FetchModel, Listening, RunDecoder, RunEncoder
from splitserve.launcher.process import Child
from splitserve.protocol.errors import SplitserveError, StartupError, UnavailableError
from splitserve.settings import ServerSettings, require_linux

STOP_GRACE_S = 10.0  # between asking a service to stop at once and killing it
_SIGNAL_CHECK_S = 0.25
_MAX_TEMP_PATH = 60  # a unix socket's whole path must fit in 108 bytes

logger = logging.getLogger(__name__)


class Launcher:
    """A server that runs, watched by a thread, from entering the context until leaving it.

    A `private` one has no HTTP, and its gRPC socket lies in a folder that only its user may enter.
    """

    def __init__(self, settings: ServerSettings, *, private: bool = False) -> None:
        require_linux()
        self.grpc_address = ""
        self.http_url = ""
        self.error: SplitserveError | None = None  # why it ended, unless it was asked to
        self.on_error: Callable[[SplitserveError], None] = lambda error: None
        self._settings = settings
        self._private = private
        self._owner = os.getpid()
        self._changed = threading.Condition()  # reentrant: a signal handler may call `stop`
        self._thread = threading.Thread(target=self._run, name="launcher", daemon=True)
        self._fetcher: Child | None = None
        self._decoder: Child | None = None
        self._encoders: list[Child] = []
        self._stopping = self._hurrying = self._ended = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop, and wait. In a forked copy of the process it does nothing."""
        self.stop()
        while not self._ended and os.getpid() == self._owner:
            try:
                self.wait()
            except KeyboardInterrupt:  # the stop is bounded, and leaving now would strand files
                continue

    @property
    def pids(self) -> list[int]:
        """The services' processes. The decoder's ranks are its children."""
        return [child.pid for child in self._children() if child.alive]

    def stop(self, *, drain: bool = False) -> None:
        """Begin to stop. A first call with `drain` lets running requests finish."""
        if os.getpid() != self._owner:
            return
        with self._changed:
            self._hurrying = self._stopping or not drain
            self._stopping = True
            self._changed.notify_all()

    def wait(self) -> None:
        """Wait until nothing of the server is left."""
        self._wait_for(lambda: self._ended)

    def wait_for_model(self) -> None:
        """Wait until the model is on disk and is of a family that can be served."""
        self._wait_for(lambda: self._decoder or self._ended)
        self._check_running()

    def wait_until_listening(self) -> None:
        """Wait until every service listens. The decoder may still be loading."""
        self._wait_for(lambda: self.grpc_address or self._ended)
        self._check_running()

    def wait_until_ready(self) -> None:
        """Wait until a request would be answered. For a server without TLS."""
        from splitserve.client import Client

        self.wait_until_listening()
        key = next(iter(self._settings.api_key), None)
        with Client(self.grpc_address, api_key=key) as client:
            while True:
                try:
                    if client.status().state == "ready":
                        return
                except UnavailableError:  # it is on its way down, and will say why
                    pass
                time.sleep(0.05)
                self._check_running()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        # A signal that lands just before the main thread sleeps on a lock does not wake it, and
        # Python runs the handler only once it wakes.
        with self._changed:
            while not self._changed.wait_for(condition, _SIGNAL_CHECK_S):
                pass

    def _check_running(self) -> None:
        if self._ended:
            raise self.error or UnavailableError("The server was stopped.")

    def _children(self) -> list[Child]:
        return [child for child in (self._fetcher, self._decoder, *self._encoders) if child]

    def _run(self) -> None:
        # Children inherit this thread's mask, and lift it once Ctrl-C would print no traceback.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH else "/tmp"
        with self._changed:
            try:
                # No `TemporaryDirectory`, which a fork of this process would remove as it exits.
                folder = tempfile.mkdtemp(prefix="splitserve-", dir=parent)
                with ExitStack() as ending:
                    ending.callback(shutil.rmtree, folder, ignore_errors=True)
                    ending.callback(self._shut_down)
                    self._serve(folder)
            except SplitserveError as error:
                self.error = error
            except Exception as error:
                self.error = StartupError(f"Cannot run the services: {error}")
            finally:
                self._ended = True
                self._changed.notify_all()
        if self.error:
            self.on_error(self.error)

    def _serve(self, folder: str) -> None:
        settings = self._settings
        # One process downloads for all, and the launcher is spared the hub's libraries.
        order = FetchModel(folder, settings.for_decoder())
        fetcher = self._fetcher = Child("download", order, self._changed)
        self._changed.wait_for(lambda: fetcher.report or not fetcher.alive or self._stopping)
        if self._stopping:
            return
        if not isinstance(fetcher.report, Fetched):
            raise StartupError(fetcher.cause_of_death())

        count = settings.private_encoders if fetcher.report.media_kinds else 0
        sockets = tuple(f"unix:{folder}/encoder-{index}" for index in range(count))
        encoders = [RunEncoder(folder, settings.for_encoder(address)) for address in sockets]
        host = f"unix:{folder}/decoder" if self._private else settings.host
        run = RunDecoder(folder, replace(settings.for_decoder(sockets), host=host))
        decoder = self._decoder = Child("decoder", run, self._changed)
        for encoder in encoders:
            self._encoders.append(Child("encoder", encoder, self._changed))
        self._changed.notify_all()
        self._supervise(decoder)

    def _supervise(self, decoder: Child) -> None:
        crashes = [Crashes() for _ in self._encoders]
        drain_ends: float | None = None
        while not self._hurrying:
            if self._stopping and drain_ends is None:
                decoder.signal(signal.SIGTERM)
                drain_ends = time.monotonic() + self._settings.drain_timeout + STOP_GRACE_S
            if not decoder.alive:
                if self._stopping or decoder.exit_code == 0:  # someone asked it to
                    return
                raise SplitserveError(decoder.cause_of_death())
            for index, encoder in enumerate(self._encoders):
                if not encoder.alive:
                    self._encoders[index] = self._restart(encoder, crashes[index])
            self._note_addresses(decoder)
            if not self._changed.wait(drain_ends and drain_ends - time.monotonic()):
                return

    def _restart(self, encoder: Child, crashes: Crashes) -> Child:
        cause = encoder.cause_of_death()
        if encoder.reached == Reached.START and encoder.report and not self.grpc_address:
            raise StartupError(cause)  # it has said what is wrong, and would only say it again
        if loop := crashes.note(encoder.reached, time.monotonic()):
            raise SplitserveError(f"{loop} {cause}")
        logger.warning("%s Starting another.", cause)
        return Child(encoder.role, encoder.order, self._changed)

    def _note_addresses(self, decoder: Child) -> None:
        if self.grpc_address or self._stopping or not isinstance(decoder.report, Listening):
            return
        if all(encoder.reached >= Reached.LISTENING for encoder in self._encoders):
            self.grpc_address, self.http_url = decoder.report.grpc_address, decoder.report.http_url
            self._changed.notify_all()

    def _shut_down(self) -> None:
        children = self._children()
        for number in (signal.SIGINT, signal.SIGKILL):
            for child in children:
                child.signal(number)
            self._changed.wait_for(lambda: not any(c.alive for c in children), STOP_GRACE_S)
        if self._decoder and self._decoder.exit_code != 0:
            from shared.region import sweep

            sweep()  # a decoder that was killed could not release its segment


@contextmanager
def launch(settings: ServerSettings) -> Iterator[Launcher]:
    """A server that is ready to answer."""
    with Launcher(settings) as server:
        server.wait_until_ready()
        yield server
