"""Takes another tower of the same shapes and settings, at its decoder's word."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from encoder_service.families import check_config
from encoder_service.families.configs import tower_settings
from encoder_service.model import EncoderModel
from encoder_service.sleep import EncoderSleep
from shared.model.checkpoint import Checkpoint
from shared.model.snapshot import TOWER_FILES, Files, Snapshot, completed, only, write_files
from shared.model.tower_hash import TowerHash, plain_name
from splitserve.protocol.errors import InvalidRequestError, StartupError

log = logging.getLogger(__name__)

Source = tuple[str, str | None]  # a folder or a hub name, and its revision


class TowerUpdater:
    """The old weights are dropped before the new ones are read, so memory does not double.

    An encoder has no graphs, so nothing else holds their addresses.
    """

    def __init__(self, model: EncoderModel, sleep: EncoderSleep) -> None:
        self._model, self._sleep = model, sleep
        self._held = ExitStack()  # the snapshot in use
        self._turn = asyncio.Lock()

    def close(self) -> None:
        self._held.close()

    async def check_settings(self, files: Files) -> None:
        """Raises InvalidRequestError, naming one, if these files give the tower other settings."""
        ours = self._model.tower.settings
        try:
            theirs = await asyncio.to_thread(self._settings_in, files)
        except StartupError as error:
            raise InvalidRequestError(str(error)) from None
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise InvalidRequestError(
                    f"The checkpoint sets {name} to {theirs.get(name)!r:.200}, and its own to "
                    f"{ours.get(name)!r:.200}; restart both services to change that."
                )

    async def update(
        self, weights_digest: str, sources: Sequence[Source], decoder_id: str, dry_run: bool
    ) -> None:
        """Must not be cancelled halfway. After an InvalidRequestError nothing has changed."""
        async with self._turn:
            changed = weights_digest != self._model.weights_digest
            if changed:
                self._sleep.require_only(decoder_id)
            with ExitStack() as found:
                snapshot = await asyncio.to_thread(self._find, weights_digest, sources)
                found.callback(snapshot.close)
                if dry_run:
                    return
                was_awake = await self._sleep.replace_weights(snapshot, weights_digest, decoder_id)
                self._held.close()
                self._held = found.pop_all()
            if changed:
                log.info("The tower is now that of %s.", sources[0][0])
            if was_awake:
                await self._sleep.wake()

    def _settings_in(self, files: Files) -> dict[str, object]:
        tower = self._model.tower
        with TemporaryDirectory(prefix="splitserve-settings-") as folder:
            write_files(Path(folder), completed(only(files, *TOWER_FILES), tower.files))
            check_config((checkpoint := Checkpoint(folder)).config)
            return tower_settings(checkpoint, tower.processors)

    def _find(self, weights_digest: str, sources: Sequence[Source]) -> Snapshot:
        """In the first source that has these weights, or else in the encoder's own --model."""
        settings, causes = self._model.settings, []
        for source in (*sources, (settings.model, settings.revision)):
            try:
                return self._open(source, weights_digest)
            except StartupError as error:
                causes.append(error)
        raise InvalidRequestError(
            f"It cannot read the new tower, which must be at the same path on its host. {causes[0]}"
        )

    def _open(self, source: Source, weights_digest: str) -> Snapshot:
        model = self._model
        with ExitStack() as held:
            checkpoint = Checkpoint.resolve(*source, check_config)
            snapshot = held.enter_context(closing(Snapshot(checkpoint, model.tower.files)))
            names = (n for n in snapshot.names() if plain_name(n) in model.tower.weight_names)
            if TowerHash.of(snapshot, names, model.dtype).hexdigest() != weights_digest:
                raise StartupError(f"There, {source[0]!r} holds another.")
            held.pop_all()
        return snapshot
