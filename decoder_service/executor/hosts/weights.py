"""The weights on a follower: those of its own MODEL, and those of the leader's updates."""

import asyncio
import logging
from collections.abc import AsyncIterable, Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from decoder_service.background import in_background
from decoder_service.executor.hosts.messages import UpdateFile, WeightUpdate
from shared.model.checkpoint import Checkpoint
from shared.model.snapshot import Files, Snapshot
from splitserve.protocol.errors import StartupError

log = logging.getLogger(__name__)

ReadFromLeader = Callable[[UpdateFile], AsyncIterable[bytes]]


class FollowerWeights:
    """It outlasts a link, so that a host that was cut off need not read an update again."""

    def __init__(self, own: Checkpoint) -> None:
        self._own = own
        self._held: dict[WeightUpdate, Snapshot] = {}

    def close(self) -> None:
        self._keep(())

    def in_place_of(self, folder: str) -> Checkpoint:
        """What is here for a folder of the leader's. Any but an update's is its own MODEL."""
        held = (snapshot for update, snapshot in self._held.items() if update.folder == folder)
        return next(held, self._own)

    async def hold(self, updates: tuple[WeightUpdate, ...], read: ReadFromLeader) -> None:
        """Raises StartupError or OSError for an update that cannot be had."""
        self._keep(updates)
        for update in updates:
            if update not in self._held:
                self._held[update] = await _find(update, read)

    def _keep(self, updates: tuple[WeightUpdate, ...]) -> None:
        for update in self._held.keys() - updates:
            self._held.pop(update).close()


async def _find(update: WeightUpdate, read: ReadFromLeader) -> Snapshot:
    """Under its name if it is there. A trainer may have saved over it, or share no disk with us."""
    with TemporaryDirectory(prefix="splitserve-copy-") as folder:  # a snapshot outlasts it

        async def copy(names: tuple[str, ...]) -> None:
            for name in names:
                with Path(folder, Path(name).name).open("wb") as file:
                    async for part in read(UpdateFile(update.folder, name)):
                        await asyncio.to_thread(file.write, part)

        await copy(update.small_files)
        copied = Checkpoint(folder, Path(update.model))
        files = copied.read_files(*update.small_files)
        try:
            named = await in_background(partial(Checkpoint.resolve, update.model, update.revision))
            return await _checked(named, files, update.digest)
        except StartupError as error:
            log.info("Copying the new weights from host 0. %s", error)
        await copy(update.weight_files)
        return await _checked(copied, files, update.digest)


async def _checked(source: Checkpoint, files: Files, digest: str) -> Snapshot:
    with ExitStack() as held:
        snapshot = held.enter_context(closing(Snapshot(source, files)))
        if await in_background(snapshot.digest) != digest:
            raise StartupError(f"Here, '{source.origin}' holds other weights.")
        held.pop_all()
    return snapshot
