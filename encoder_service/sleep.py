"""Lets the encoder sleep while no decoder uses it, and wakes it when one does."""

import asyncio
import logging
import time
from typing import NamedTuple, NoReturn

import torch

from encoder_service.model import EncoderModel
from encoder_service.work_queue import WorkQueue
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import InvalidRequestError, SplitserveError, UnavailableError

log = logging.getLogger(__name__)

_USE_LASTS_S = 10.0  # after a handshake, which a decoder repeats every few seconds
_RETRY_S = 5.0


class AsleepError(Exception):
    """The call came too late; the caller's next handshake sorts it out."""

    grpc_status = "FAILED_PRECONDITION"

    def __init__(self) -> None:
        super().__init__("This encoder is sleeping; repeat the handshake.")


class _Caller(NamedTuple):
    heard_at: float
    awake: bool


class EncoderSleep:
    """`sleep`, `wake` and `replace_weights` take turns, and must not be cancelled halfway."""

    def __init__(self, model: EncoderModel, work: WorkQueue) -> None:
        self.level = 0  # from the moment that a sleep begins until a wake has ended
        self.failure = ""  # of the last wake
        self._model, self._work = model, work
        self._decoders: dict[str, _Caller] = {}  # by id
        self._needed = asyncio.Event()
        self._turn = asyncio.Lock()

    @property
    def users(self) -> int:
        return sum(caller.awake for caller in self._callers().values())

    def hear_from(self, decoder_id: str, in_use: bool, sleeping: bool) -> None:
        self._decoders.pop(decoder_id, None)
        if in_use or sleeping:
            self._decoders[decoder_id] = _Caller(time.monotonic(), in_use)
        if in_use and self.level:
            self._needed.set()

    def require_only(self, decoder_id: str) -> None:
        """Another decoder needs the tower as it is, even one that sleeps."""
        if self._callers().keys() - {decoder_id}:
            raise InvalidRequestError(
                f"It has served another decoder in the last {_USE_LASTS_S:g} s; keep the tower as "
                "it is, or give this decoder an encoder of its own."
            )

    def require_awake(self) -> None:
        if self.level:
            raise AsleepError

    async def sleep(self, level: int) -> None:
        async with self._turn:
            if self.users:
                log.info("Staying awake, since a decoder uses this encoder.")
                return
            before = self.level
            await self._release(max(before, level))
            if self.level != before:
                log.info("Asleep at level %d.", self.level)

    async def replace_weights(self, checkpoint: Checkpoint, digest: str, decoder_id: str) -> bool:
        """Drops other weights, for `wake` to read these. Returns whether that ended its work."""
        async with self._turn:
            was_awake = not self.level
            if changed := digest != self._model.weights_digest:
                self.require_only(decoder_id)
                await self._release(2)
            self._model.use(checkpoint, digest)
            return changed and was_awake

    async def wake(self) -> None:
        async with self._turn:
            if not self.level:
                return
            before, self.failure = self.failure, await self._work.between_pieces(self._try_to_wake)
            if self.failure:
                await self._work.between_pieces(self._model.device.release)  # of half a load
                if self.failure != before:
                    log.warning("Cannot wake: %s", self.failure)
                raise UnavailableError(self.failure)
            self.level = 0
            log.info("Awake.")

    async def run(self) -> NoReturn:
        """Until cancelled, wake for each decoder that arrives. It need not have the admin key."""
        while True:
            await self._needed.wait()
            self._needed.clear()
            try:
                if self.users:
                    await self.wake()
            except UnavailableError:
                await asyncio.sleep(_RETRY_S)

    def _callers(self) -> dict[str, _Caller]:
        since = time.monotonic() - _USE_LASTS_S
        self._decoders = {
            who: last for who, last in self._decoders.items() if last.heard_at > since
        }
        return self._decoders

    async def _release(self, level: int) -> None:
        self.level = level
        # What is left has lost its caller. If not, it is a call like any other to make again.
        await self._work.clear(AsleepError())
        await self._work.between_pieces(lambda: self._model.sleep(level))

    def _try_to_wake(self) -> str:
        """Returns what is wrong. An error's traceback would keep the weights that were read."""
        try:
            self._model.wake()
        except SplitserveError as error:
            folder = self._model.checkpoint.origin
            return f"{error} Put the same checkpoint back in '{folder}' and wake again."
        except (torch.OutOfMemoryError, MemoryError):
            return f"{self._model.device.place} has no room for it; free memory and wake again."
        except Exception:
            log.exception("A wake failed.")
            return "Its log has the cause."
        return ""
