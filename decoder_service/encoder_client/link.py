"""One encoder, as a decoder sees it: the channel, and the handshake that follows its state."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import grpc

from decoder_service.encoder_client.admin import EncoderAdminClient
from decoder_service.encoder_client.tower import (
    OTHER_WEIGHTS,
    EncoderIdentity,
    TowerIdentity,
    TowerPin,
    WantedTower,
)
from shared.serving import rpc
from splitserve.protocol.errors import SplitserveError, UnavailableError
from splitserve.protocol.records import EncoderStatus
from splitserve.settings import DecoderSettings
from splitserve.v1 import encoder_pb2 as pb
from splitserve.v1 import encoder_pb2_grpc

log = logging.getLogger(__name__)

READY = "ready"
SLEEPING = "sleeping"
CONNECTING = "connecting"
UNREACHABLE = "unreachable"
HUNG = "hung"
UPDATING = "updating"  # it has another tower, and is about to be given ours
_HANDSHAKE_INTERVAL_S = 1.0
_IDLE_INTERVALS = 3  # between handshakes with an encoder that has nothing to do
_HANDSHAKE_TIMEOUT_S = 5.0
_RECONNECT_INTERVAL_S = 0.1
_TOWER_RETRY_S = 5.0


@dataclass
class DecoderState:
    """This decoder, as its handshakes present it. An encoder is awake while an awake one calls."""

    decoder_id: str = field(default_factory=lambda: secrets.token_hex(16))
    sleep_level: int = 0
    options_json: str = ""  # its --mm-processor-kwargs, which only an encoder can check
    options_error: str | None = None


class _Offer(NamedTuple):
    """A tower that an encoder was asked to take."""

    tower: WantedTower
    objection: str  # if it still has another at the next handshake
    again_at: float


class EncoderLink:
    def __init__(
        self,
        address: str,
        name: str,
        settings: DecoderSettings,
        decoder: DecoderState,
        pin: TowerPin,
        on_change: Callable[[], None],
    ) -> None:
        self.address = address
        self.state = CONNECTING
        self.calls = 0  # this decoder's open ones
        self.pieces = 0  # that those have yet to get
        self.reserved = False  # for one call, which must run alone
        self.region_bytes = self.stream_bytes = 0
        self.timeout_s = settings.encoder_timeout
        self.metadata = rpc.call_metadata(settings)
        self._channel = rpc.open_channel(address, settings, name)
        self.stub = encoder_pb2_grpc.EncoderStub(self._channel)
        self.admin = EncoderAdminClient(address, self.stub, settings)
        self._decoder, self._pin, self._on_change = decoder, pin, on_change
        self._info = pb.EncoderInfo()  # from the last handshake that was answered
        self._accepted = False
        self._offer: _Offer | None = None  # until it has that tower, or has restarted
        self._others_pieces = 0
        self._doubt = asyncio.Event()
        self._turn = asyncio.Lock()  # of handshakes, so that an old one cannot undo a newer one
        self._watcher = asyncio.create_task(self._watch())

    @property
    def fingerprint(self) -> str:
        return self._info.fingerprint

    @property
    def draws_pages(self) -> bool:
        return self._info.draws_pages

    @property
    def ready(self) -> bool:
        return self.state == READY and self._channel.get_state() == grpc.ChannelConnectivity.READY

    @property
    def present(self) -> bool:
        """Whether it answered the last handshake and was accepted."""
        return self.state == READY or self.state.startswith(SLEEPING)

    @property
    def refused(self) -> bool:
        return self.state.startswith("refused")

    @property
    def lacks_tower(self) -> bool:
        """Whether only its tower keeps it out of use, so that an update may bring it back."""
        return self.state == UPDATING or (self.refused and self._offer is not None)

    @property
    def load(self) -> tuple[int, int]:
        return self._others_pieces + self.pieces, self.calls

    def status(self) -> EncoderStatus:
        return EncoderStatus(
            address=self.address,
            state=UNREACHABLE if self.state == READY and not self.ready else self.state,
            pid=self._info.pid,
            active_calls=self.calls,
            region_bytes=self.region_bytes,
            stream_bytes=self.stream_bytes,
            pending_pieces=self.pieces,
        )

    async def close(self) -> None:
        self._watcher.cancel()
        await asyncio.wait([self._watcher])
        await self._channel.close()

    def distrust(self, state: str) -> None:
        """Give it no work until a new handshake succeeds."""
        self._set_state(state)
        self._doubt.set()

    def review(self) -> None:
        """The pinned tower may have changed."""
        if self.lacks_tower or (self.present and self._pin.is_foreign(self._identity)):
            self.distrust(UPDATING)

    async def check_tower(self, wanted: WantedTower, none_in_use: bool) -> TowerIdentity | None:
        """Who it would be with that tower. Raises if it is needed here and could not take it."""
        await self._refresh_if_there()
        if not (self.present or (none_in_use and self.lacks_tower)):
            return None
        identity = await self.admin.identify(wanted)
        if identity.tower_digest != self._info.tower_digest:
            await self.admin.update(wanted, self._decoder.decoder_id, dry_run=True)
        return identity

    async def follow_into_sleep(self) -> None:
        """Put the encoder to sleep beside this decoder, unless another decoder uses it."""
        await self._refresh_if_there()
        if self.present and not self._info.users and (level := self._decoder.sleep_level):
            try:
                await self.admin.sleep(level)
            except UnavailableError:
                await self._refresh_if_there()
                if self.present:  # a dead one has no memory to free
                    raise
            await self._refresh_if_there()

    async def wake(self) -> None:
        """One that is away wakes at its next handshake."""
        await self._refresh_if_there()
        if self.state.startswith(SLEEPING):
            try:
                await self.admin.wake()
            except UnavailableError:
                if self._pin.wanted.from_update:  # the folder that it read may be gone
                    with suppress(SplitserveError):
                        await self.admin.update(self._pin.wanted, self._decoder.decoder_id)
                        await self.admin.wake()
                await self._refresh_if_there()
                if self.state.startswith(SLEEPING):
                    raise
            await self._refresh_if_there()

    @property
    def _identity(self) -> EncoderIdentity:
        info = self._info
        digests = info.model_digest, info.tower_digest
        return EncoderIdentity(*digests, info.dtype, info.quantization or None, info.fingerprint)

    def _set_state(self, state: str) -> None:
        if state != self.state:
            expected = state in (READY, SLEEPING, UPDATING) or CONNECTING in (state, self.state)
            level = logging.INFO if expected and "refused" not in state else logging.WARNING
            awaited = (self.state, state) == (CONNECTING, UNREACHABLE)  # as at every start
            log.log(
                level, "The encoder at %s is %s.", self.address, "not up yet" if awaited else state
            )
            self.state = state
        self._on_change()

    async def _watch(self) -> NoReturn:
        while True:
            await self._refresh()
            if self.state == UPDATING or (self._offer and time.monotonic() >= self._offer.again_at):
                await self._offer_tower()
                continue
            # It has restarted while we sleep, or its last other user has left.
            if not self._info.users and self._info.sleep_level < self._decoder.sleep_level:
                with suppress(UnavailableError):
                    await self.follow_into_sleep()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval_s()):
                    await self._doubt.wait()

    async def _offer_tower(self) -> None:
        """To one that has joined or restarted since an update, as to one that was there."""
        pin, wanted, objection = self._pin, self._pin.wanted, OTHER_WEIGHTS
        try:
            identity = await self.admin.identify(wanted)
            if pin.wanted is wanted and not pin.identity.tower_digest:
                pin.identity = TowerIdentity(identity.tower_digest, pin.identity.fingerprint)
            if pin.is_foreign(self._identity) and pin.may_replace(self._identity):
                await self.admin.update(wanted, self._decoder.decoder_id)
        except SplitserveError as error:
            objection = f"it has other weights. {str(error).rstrip('.')}"
        self._offer = _Offer(wanted, objection, time.monotonic() + _TOWER_RETRY_S)

    def _interval_s(self) -> float:
        if self.state == UNREACHABLE:
            return _RECONNECT_INTERVAL_S
        idle = self.state == READY and not self._info.backlog_pieces
        return _HANDSHAKE_INTERVAL_S * (_IDLE_INTERVALS if idle else 1)

    async def _refresh_if_there(self) -> None:
        if self.state not in (UNREACHABLE, HUNG):
            await self._refresh()
        while self.state == CONNECTING:  # a call was turned away meanwhile
            await self._refresh()

    async def _refresh(self) -> None:
        async with self._turn:
            self._doubt.clear()
            state = await self._handshake()
            if not self._doubt.is_set():  # else the answer may be from before a death
                self._set_state(state)

    async def _handshake(self) -> str:
        """Returns the encoder's state."""
        own_pieces, absent = self.pieces, self.state == UNREACHABLE
        in_use = self._accepted and not self._decoder.sleep_level
        request = pb.GetEncoderInfoRequest(
            decoder_id=self._decoder.decoder_id,
            in_use=in_use,
            options_json=self._decoder.options_json,
            sleeping=self._accepted and not in_use,
        )
        try:
            info = await self.stub.GetEncoderInfo(
                request,
                timeout=min(self.timeout_s, _HANDSHAKE_TIMEOUT_S),
                metadata=self.metadata,
                wait_for_ready=absent,  # gRPC then tells us at once when it is back
            )
        except grpc.aio.AioRpcError as failure:
            match failure.code():
                case grpc.StatusCode.UNAUTHENTICATED:
                    return "refused: it does not take this decoder's first --api-key"
                case grpc.StatusCode.UNIMPLEMENTED:
                    return "refused: what listens there is no encoder"
                case grpc.StatusCode.DEADLINE_EXCEEDED if self.present or self.state == HUNG:
                    return HUNG
            self._offer = None
            return UNREACHABLE
        self._info = info
        self._others_pieces = max(info.backlog_pieces - max(own_pieces, self.pieces), 0)
        objection = self._pin.objection(self._identity)
        known, self._accepted = self._accepted, not objection
        if objection == OTHER_WEIGHTS and info.tower_digest:
            if self._offer and self._offer.tower is self._pin.wanted:
                return f"refused: {self._offer.objection}"
            return UPDATING
        self._offer = None
        if objection:
            return f"refused: {objection}"
        if info.options_error and not self._decoder.options_error:
            self._decoder.options_error = error = (
                f"The server's --mm-processor-kwargs is wrong: {info.options_error}"
            )
            log.error("%s", error)
        if not known:
            return await self._handshake()  # which makes us one of its users
        if info.sleep_level:
            cause = info.wake_failure.rstrip(".")
            return f"{SLEEPING}, and cannot wake: {cause}" if cause else SLEEPING
        return HUNG if info.stalled_ms > self.timeout_s * 1000 else READY
