"""Describes and encodes items, whichever encoders come and go meanwhile."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial

from decoder_service.encoder_client import calls
from decoder_service.encoder_client.calls import EncoderLostError, EncoderRefusedError
from decoder_service.encoder_client.link import EncoderLink
from decoder_service.encoder_client.pool import EncoderPool
from decoder_service.encoder_client.priority import Priority
from decoder_service.encoder_client.tower import TowerIdentity, TowerPin, WantedTower
from shared.model.layout import DrawnPage, Layout, MediaItem
from shared.region import Grant, Mapping, Region, RowWrite
from shared.telemetry import tracing
from splitserve.protocol.errors import (
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.protocol.records import EncoderStatus, ProfileKind, Trace
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

_MOST_LOSSES = 3
_PAUSE_S = 0.2


class EncoderClient:
    def __init__(
        self, settings: DecoderSettings, tower: WantedTower, dtype: str, region: Region
    ) -> None:
        self._pool = EncoderPool(settings, TowerPin(tower, dtype, settings.quantization))
        self._timeout_s = settings.encoder_timeout
        self._region = region
        self._mapping: Mapping | None = None  # for rows that come in the stream
        self._profiled: list[EncoderLink] = []

    @property
    def fingerprint(self) -> str | None:
        """That of all encoders in use; None until the first has been accepted."""
        return self._pool.pin.identity.fingerprint or None

    @property
    def sleep_level(self) -> int:
        """The deepest that has been asked for since the last wake that worked, or else 0."""
        return self._pool.decoder.sleep_level

    @property
    def options_error(self) -> str | None:
        """What an encoder in use has found wrong with --mm-processor-kwargs."""
        return self._pool.decoder.options_error

    async def start(self) -> None:
        """Begin to look for encoders, without waiting for one."""
        await self._pool.start()

    async def stop(self) -> None:
        await self._pool.stop()
        if self._mapping is not None:
            self._mapping.close()

    def status(self) -> tuple[EncoderStatus, ...]:
        return self._pool.status()

    def not_ready(self) -> str | None:
        """Why no encoder takes work; None if one does."""
        return self._pool.not_ready()

    async def wait_for_fingerprint(self) -> str:
        await self._pool.wait_until(lambda: self.fingerprint)
        assert self.fingerprint is not None
        return self.fingerprint

    async def describe(self, item: MediaItem) -> Layout:
        tries = _Retries(self._pool, self._timeout_s)
        while True:
            async with tries.attempt() as link:
                with self._blaming_options():
                    return await calls.describe(link, item)

    async def draw_pages(self, item: MediaItem) -> AsyncGenerator[DrawnPage, None]:
        """Each page of a document, once. A retry draws them all again, in the same order."""
        tries, done = _Retries(self._pool, self._timeout_s), 0
        while True:
            async with tries.attempt() as link, aclosing(calls.draw_pages(link, item)) as pages:
                number = 0
                with self._blaming_options():
                    async for page in pages:
                        if (number := number + 1) > done:
                            done = number
                            yield page
                return

    async def encode(
        self, item: MediaItem, layout: Layout, grant: Grant, priority: Priority
    ) -> AsyncGenerator[int, None]:
        """Yields the number of rows that have landed in the grant's blocks, after each piece.

        Raises BlocksBusyError if a stuck writer holds their lock: grant other blocks then.
        """
        tries = _Retries(self._pool, self._timeout_s)
        done = landed = 0
        while done < len(layout.pieces):
            async with tries.attempt() as link:
                # One piece clears an item that runs alone, and the others may come back.
                pieces = range(done, done + 1 if tries.suspect else len(layout.pieces))
                link.pieces += len(pieces)
                stream = calls.encode(link, item, layout, grant, pieces, priority)
                try:
                    async with aclosing(stream):
                        async for rows in stream:
                            await self._land(
                                link, RowWrite(grant, landed, rows), layout.pieces[done]
                            )
                            landed += layout.pieces[done]
                            done += 1
                            link.pieces -= 1
                            tries.progressed()
                            yield landed
                finally:
                    link.pieces -= pieces.stop - done

    async def sleep(self, level: int) -> None:
        """Put to sleep the encoders that no other decoder uses, now and until `wake`."""
        decoder = self._pool.decoder
        decoder.sleep_level = max(decoder.sleep_level, level)
        await self._pool.on_each(EncoderLink.follow_into_sleep)

    async def wake(self, tags: tuple[str, ...]) -> None:
        """If an encoder cannot wake, raises UnavailableError, and all go on sleeping."""
        if tags and "weights" not in tags:
            return
        decoder = self._pool.decoder
        level, decoder.sleep_level = decoder.sleep_level, 0
        try:
            await self._pool.on_each(EncoderLink.wake)
        except UnavailableError:
            decoder.sleep_level = level
            raise

    async def check_tower(self, wanted: WantedTower) -> TowerIdentity:
        """Who the encoders would be with that tower. Raises unless all in use could take it."""
        pin = self._pool.pin
        if not self.fingerprint:  # the first to come is asked
            return TowerIdentity()
        if (wanted.weights_digest, wanted.files) == (pin.wanted.weights_digest, pin.wanted.files):
            return pin.identity
        await self._pool.until_settled(
            lambda link: link.present or link.lacks_tower, "No encoder can check the tower"
        )
        for none_in_use in (False, True):
            check = partial(EncoderLink.check_tower, wanted=wanted, none_in_use=none_in_use)
            if identity := next(filter(None, await self._pool.on_each(check)), None):
                return identity
        raise UnavailableError("The encoders were lost while they checked the tower; try again.")

    def use_tower(self, wanted: WantedTower, identity: TowerIdentity) -> None:
        """From now on no call goes to an encoder with another tower. Each is given this one."""
        self._pool.repin(wanted, identity)

    async def until_towers_follow(self) -> None:
        if self.fingerprint:
            await self._pool.until_settled(
                lambda link: link.present if self.sleep_level else link.ready,
                "The weights are replaced, but no encoder has loaded the tower",
            )

    async def start_profile(self, kind: ProfileKind) -> None:
        """An encoder that cannot join is logged and left out: its device may be another kind."""

        async def start(link: EncoderLink) -> None:
            if link.present:
                with _left_out_on_failure():
                    await link.admin.start_profile(kind)
                    self._profiled.append(link)

        await self._pool.on_each(start)

    async def stop_profile(self) -> tuple[Trace, ...]:
        """The traces are numbered like the encoders in `status`."""
        profiled, self._profiled = self._profiled, []

        async def stop(link: EncoderLink) -> bytes:
            if link in profiled:
                with _left_out_on_failure():
                    return await link.admin.stop_profile()
            return b""

        traces = enumerate(await self._pool.on_each(stop))
        return tuple(Trace(f"encoder-{index}.json.gz", data) for index, data in traces if data)

    @contextmanager
    def _blaming_options(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError:
            if self.options_error:  # the operator's mistake, and not the caller's
                raise UnavailableError(self.options_error) from None
            raise

    async def _land(self, link: EncoderLink, piece: RowWrite, rows: int) -> None:
        size = rows * self._region.geometry.row_bytes
        if not piece.data:
            link.region_bytes += size
            return
        if len(piece.data) != size:
            raise SplitserveError(f"The encoder at {link.address} sent rows of another size.")
        if not link.stream_bytes:
            log.warning(
                "The encoder at %s cannot attach to the region, so its rows come over gRPC. "
                "If it runs on this host, give it the same /dev/shm and user.",
                link.address,
            )
        link.stream_bytes += size
        self._mapping = self._mapping or Mapping.attach(self._region.name)
        block_rows = self._region.geometry.block_rows
        blocks = -(-(piece.first_row % block_rows + rows) // block_rows)
        attributes: dict[str, str | int] = {
            "splitserve.rows": rows,
            "splitserve.blocks": blocks,
            "splitserve.bytes": size,
            "splitserve.transport": "stream",
        }
        with tracing.span("write blocks", attributes):
            await asyncio.to_thread(self._mapping.write, piece)


@contextmanager
def _left_out_on_failure() -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        log.warning("%s", error)


class _Retries:
    """Decides, for one item, whether a failed call is made again.

    All of an encoder's calls are lost with it, whichever was the cause. So the last try runs
    alone, and only an item that loses its encoder even then is blamed.
    """

    def __init__(self, pool: EncoderPool, timeout_s: float) -> None:
        self._pool, self._timeout_s = pool, timeout_s
        self._losses = 0
        self._give_up_at: float | None = None

    @property
    def suspect(self) -> bool:
        return self._losses == _MOST_LOSSES - 1

    def progressed(self) -> None:
        self._losses, self._give_up_at = 0, None

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[EncoderLink]:
        """Lends an encoder, and swallows the failures that call for another attempt."""
        try:
            async with self._pool.lease(alone=self.suspect) as link:
                yield link
        except EncoderLostError:
            self._losses += 1
            if self._losses == _MOST_LOSSES:
                raise InvalidRequestError(
                    f"An encoder died or hung on this file {_MOST_LOSSES} times in a row; save it "
                    "again, smaller or in another format."
                ) from None
            log.info("Lost the encoder at %s with an item, which is tried again.", link.address)
            _note_retry("lost", link)
        except (OverloadedError, EncoderRefusedError):
            first = self._give_up_at is None
            self._give_up_at = self._give_up_at or time.monotonic() + self._timeout_s
            if time.monotonic() >= self._give_up_at:
                raise OverloadedError(
                    "No encoder has room for this file; try later or add encoders."
                ) from None
            if first:  # they come five times a second, and would crowd out the span's other events
                _note_retry("busy", link)
            await asyncio.sleep(_PAUSE_S)


def _note_retry(reason: str, link: EncoderLink) -> None:
    tracing.event("retry", {"splitserve.reason": reason, "splitserve.encoder": link.address})
