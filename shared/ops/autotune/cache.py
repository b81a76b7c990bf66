"""Keeps each trial's result in a file of its own. A folder that cannot be used costs only time."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from shared.model.fingerprint import fingerprint
from shared.ops.autotune.trial import Trial
from splitserve.protocol.records import AutotuneResult

log = logging.getLogger(__name__)


class ResultCache:
    def __init__(self, *build: str) -> None:
        """`build` names the device and its kernels. The source and libraries are added here."""
        root = os.environ.get("SPLITSERVE_CACHE_DIR") or "~/.cache/splitserve"
        # Not Path.expanduser, which raises for a user without a home.
        self.folder = Path(os.path.expanduser(root), "autotune")  # noqa: PTH111
        self._build = build

    def read(self, trial: Trial) -> AutotuneResult | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(
                self._path([trial], "json").read_bytes(), type=AutotuneResult
            )
        return None

    def write(self, trial: Trial, result: AutotuneResult) -> None:
        draft = self._path([trial], secrets.token_hex(8))
        with suppress(OSError):  # `locked` has warned
            draft.write_bytes(msgspec.json.encode(result))
            draft.replace(self._path([trial], "json"))

    @contextmanager
    def locked(self, trials: Sequence[Trial], timeout_s: float) -> Iterator[None]:
        """Of the processes that have the same trials, let one run them while the others wait."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._path(trials, "lock"), timeout=timeout_s))
            except TimeoutError:
                log.warning("Another process is still autotuning; going on with what it has.")
            except OSError as error:
                log.warning(
                    "Every start will autotune anew, since its results cannot be kept (%s); "
                    "set SPLITSERVE_CACHE_DIR to a folder that can be written.",
                    error,
                )
            yield

    def _path(self, trials: Sequence[Trial], suffix: str) -> Path:
        keys = (f"{trial!r} {trial.candidates}" for trial in trials)
        return self.folder / f"{fingerprint(*self._build, *keys)}.{suffix}"
