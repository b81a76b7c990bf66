"""Which hosts have joined the leader, and why the others have not."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from decoder_service.executor.hosts.identity import HostIdentity
from decoder_service.executor.hosts.link import FollowerLink
from decoder_service.executor.hosts.messages import SILENCE_S, WeightUpdate
from decoder_service.executor.inbox import HostLostError
from splitserve.protocol.errors import InvalidRequestError, UnavailableError
from splitserve.protocol.records import HostStatus

log = logging.getLogger(__name__)

AWAITED, JOINED, LOST = "awaited", "joined", "lost"


class HostGroup:
    """A group of one host has no followers, and so is always complete."""

    def __init__(self, size: int) -> None:
        self.updates: tuple[WeightUpdate, ...] = ()  # the served one, and one that is under way
        self._updated = False
        self._links: dict[int, FollowerLink] = {}  # by node rank
        self._known = {rank: HostStatus(node_rank=rank, state=AWAITED) for rank in range(1, size)}
        self._joined = asyncio.Event()

    def status(self) -> tuple[HostStatus, ...]:
        return tuple(self._known.values())

    def missing(self) -> str | None:
        """Names each host that the ranks wait for."""
        return " ".join(_absence(host) for host in self.status() if host.state != JOINED) or None

    async def until_complete(self) -> None:
        while self.missing():
            self._joined.clear()
            await self._joined.wait()

    def followers(self) -> list[FollowerLink]:
        """All of them, in order."""
        if missing := self.missing():
            raise HostLostError(missing)
        return [self._links[rank] for rank in self._known]

    async def admit(self, link: FollowerLink, identity: HostIdentity) -> str | None:
        """Returns why the follower may not join. Once it has, `remove` must follow."""
        rank = link.hello.node_rank
        refusal = identity.objection(link.hello.facts, self._updated)
        if not refusal and rank not in self._known:
            refusal = f"Its --node-rank must be 1 to {len(self._known)}."
        if not refusal and (holder := self._links.get(rank)):
            with suppress(TimeoutError):  # a host that lost its power has not said goodbye
                await asyncio.wait_for(holder.closed.wait(), SILENCE_S + 2)
        held = None
        while not refusal and held is not self.updates:  # another update may begin meanwhile
            refusal = await link.confirm(held := self.updates)
        if not refusal and (holder := self._links.get(rank)):
            refusal = f"Host {holder} has that --node-rank; give each host its own."

        if refusal:
            log.warning("Refused host %s. %s", link, refusal)
            if rank in self._known and rank not in self._links:
                self._note(link, f"refused: {refusal}")
            return refusal
        log.info("Host %s has joined.", link)
        self._links[rank] = link
        self._note(link, JOINED)
        self._joined.set()
        return None

    def remove(self, link: FollowerLink) -> None:
        if self._links.get(link.hello.node_rank) is link:
            del self._links[link.hello.node_rank]
            self._note(link, LOST)
        link.close()

    @asynccontextmanager
    async def updating(self, update: WeightUpdate) -> AsyncIterator[None]:
        """Inside, every host has both sets of weights. The new stay unless the block raises."""
        kept = self.updates
        self.updates = (*kept, update)
        try:
            await self._confirm_updates()
            yield
            kept, self._updated = (update,), True
        finally:
            self.updates = kept
            for link in self._links.values():
                link.hold(kept)

    async def _confirm_updates(self) -> None:
        try:
            links = self.followers()
            refusals = await asyncio.gather(*(link.confirm(self.updates) for link in links))
        except HostLostError as error:
            raise UnavailableError(f"The weights cannot be updated now. {error}") from None
        for link, refusal in zip(links, refusals, strict=True):
            if refusal:
                raise InvalidRequestError(f"Host {link} cannot take the weights. {refusal}")

    def _note(self, link: FollowerLink, state: str) -> None:
        hello = link.hello
        self._known[hello.node_rank] = HostStatus(
            node_rank=hello.node_rank, state=state, hostname=hello.hostname, address=hello.address
        )


def _absence(host: HostStatus) -> str:
    if host.state == AWAITED:
        return f"Host {host.node_rank} has not joined; start it with --node-rank {host.node_rank}."
    name = f"Host {host.node_rank} ({host.hostname}, {host.address})"
    if host.state == LOST:
        return f"{name} was lost; start it again, or mend the network."
    return f"{name} was refused. {host.state.removeprefix('refused: ')}"
