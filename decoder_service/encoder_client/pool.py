"""The encoders that a decoder knows: which exist, which it accepts, and which gets a call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypeVar

from msgspec import json

from decoder_service.encoder_client import addresses
from decoder_service.encoder_client.link import UPDATING, DecoderState, EncoderLink
from decoder_service.encoder_client.tower import TowerIdentity, TowerPin, WantedTower
from shared.serving import rpc
from splitserve.protocol.errors import UnavailableError
from splitserve.protocol.records import EncoderStatus
from splitserve.settings import DecoderSettings

T = TypeVar("T")

_RESOLVE_INTERVAL_S = 3.0


class EncoderPool:
    def __init__(self, settings: DecoderSettings, pin: TowerPin) -> None:
        for name in settings.encoder:
            addresses.check_name(name)
        self.pin = pin
        options = settings.mm_processor_kwargs
        self.decoder = DecoderState(options_json=json.encode(options).decode() if options else "")
        self._settings = settings
        self._addresses: dict[str, set[str]] = {name: set() for name in settings.encoder}
        self._links: dict[str, EncoderLink] = {}
        self._resolvers: list[asyncio.Task[NoReturn]] = []
        self._changed = asyncio.Event()
        self._rounds = 0  # of `on_each`, during which no link may close

    async def start(self) -> None:
        for name in self._addresses:  # connects to nothing, but finds a bad --encoder-ca-file now
            await rpc.open_channel(name, self._settings).close()
        self._resolvers = [asyncio.create_task(self._follow(name)) for name in self._addresses]

    async def stop(self) -> None:
        resolvers, self._resolvers = self._resolvers, []
        for task in resolvers:
            task.cancel()
        await asyncio.gather(*resolvers, return_exceptions=True)
        while self._links:
            await self._links.popitem()[1].close()
        self._notify()

    async def on_each(self, call: Callable[[EncoderLink], Awaitable[T]]) -> list[T]:
        """In the order of `status`. Lets every call end, and only then raises a failure."""
        tasks = [asyncio.ensure_future(call(link)) for link in self._links.values()]
        self._rounds += 1
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            self._rounds -= 1
        return [task.result() for task in tasks]

    def status(self) -> tuple[EncoderStatus, ...]:
        unresolved = [name for name, found in self._addresses.items() if not found]
        return (
            *(link.status() for link in self._links.values()),
            *(EncoderStatus(address=name, state="unresolved") for name in unresolved),
        )

    def not_ready(self) -> str | None:
        if any(link.ready for link in self._links.values()):
            return None
        states = "; ".join(f"{one.address} is {one.state}" for one in self.status())
        return f"No encoder is ready ({states or 'none is named'})"

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition that takes an encoder. Only time awake without any is too long."""
        deadline = None
        while not condition():
            timeout_s = self._settings.encoder_timeout
            if (reason := self.not_ready()) is None or (
                self.decoder.sleep_level and self._resolvers
            ):
                deadline = None
            elif not self._resolvers or time.monotonic() >= (
                deadline := deadline or time.monotonic() + timeout_s
            ):
                raise UnavailableError(f"{reason}; start one, or check --encoder.")
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic() if deadline else timeout_s):
                    await self._changed.wait()

    def repin(self, wanted: WantedTower, identity: TowerIdentity) -> None:
        self.pin.wanted, self.pin.identity = wanted, identity
        for link in self._links.values():
            link.review()

    async def until_settled(self, usable: Callable[[EncoderLink], bool], failure: str) -> None:
        """Wait until no encoder is taking a tower, and then a bounded time for a usable one."""
        links = self._links.values()
        while any(link.state == UPDATING for link in links):  # their calls have deadlines
            await self._changed.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.encoder_timeout):
                while not any(map(usable, links)):
                    if links and all(link.refused for link in links):
                        break
                    await self._changed.wait()
        if not any(map(usable, links)):
            raise UnavailableError(f"{failure}. {self.not_ready()}.")

    @asynccontextmanager
    async def lease(self, *, alone: bool) -> AsyncIterator[EncoderLink]:
        """The least loaded encoder, for one call. `alone` keeps our other calls off it."""
        while True:
            await self.wait_until(self._choose)
            if (link := self._choose()) is not None and (not alone or await self._reserve(link)):
                break
        link.calls += 1
        try:
            yield link
        finally:
            link.calls -= 1
            if alone:
                link.reserved = False
            if link.calls == 0:
                self._notify()

    def _choose(self) -> EncoderLink | None:
        named = set().union(*self._addresses.values())
        links = (self._links[address] for address in sorted(named & self._links.keys()))
        free = [link for link in links if link.ready and not link.reserved]
        return min(free, key=lambda link: link.load, default=None)

    async def _reserve(self, link: EncoderLink) -> bool:
        """Wait for the link's open calls to end. False if the encoder is gone by then."""
        link.reserved, won = True, False
        try:
            await self.wait_until(lambda: link.calls == 0)
            won = link.ready
            return won
        finally:
            link.reserved = won
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _follow(self, name: str) -> NoReturn:
        while True:
            # An outage of the name service must not cost us the encoders that we know.
            self._addresses[name] = await addresses.resolve(name) or self._addresses[name]
            for address in sorted(self._addresses[name] - self._links.keys()):
                self._links[address] = EncoderLink(
                    address, name, self._settings, self.decoder, self.pin, self._notify
                )
            named = set().union(*self._addresses.values())
            gone = [
                self._links.pop(address)
                for address, link in list(self._links.items())
                if address not in named and not (link.calls or link.reserved or self._rounds)
            ]
            await asyncio.gather(*(link.close() for link in gone))
            await asyncio.sleep(_RESOLVE_INTERVAL_S)
