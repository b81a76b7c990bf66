"""Runs the first stages here, and the later ones on the followers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from msgspec import structs

from decoder_service.executor.executor import Executor, NewExecutor, OnReport
from decoder_service.executor.hosts.group import HostGroup
from decoder_service.executor.hosts.identity import HostIdentity, ranks_of
from decoder_service.executor.hosts.link import FollowerLink
from decoder_service.executor.hosts.server import serving_followers
from decoder_service.executor.processes import ProcessExecutor
from decoder_service.models.served import ServedModel
from decoder_service.worker.messages import Command, HostConfig, RankConfig
from shared.serving.listening import bind, own_address
from splitserve.settings import DecoderSettings


@asynccontextmanager
async def leading(
    settings: DecoderSettings, model: ServedModel, group: HostGroup
) -> AsyncIterator[NewExecutor]:
    """Lets followers join `group`, and yields what runs ranks on all of its hosts."""
    address = own_address(settings.master_addr, "--master-addr")
    identity = await HostIdentity.of(settings, model)
    async with serving_followers(settings, address, group, identity):
        yield partial(MultiHostExecutor, settings, group, address, identity.shares_gpu)


class MultiHostExecutor(Executor):
    """Its `launch` raises HostLostError while a host is missing."""

    def __init__(
        self,
        settings: DecoderSettings,
        group: HostGroup,
        address: str,
        shares_gpu: bool,
        configs: tuple[RankConfig, ...],
        on_report: OnReport,
    ) -> None:
        super().__init__(configs, on_report)
        self._settings, self._group = settings, group
        self._address, self._shares_gpu = address, shares_gpu
        self._local: ProcessExecutor | None = None
        self._links: list[FollowerLink] = []

    async def launch(self) -> None:
        links = self._links = self._group.followers()
        shared_gpu = self._shares_gpu or any(link.hello.shares_gpu for link in links)
        # A new store for each life, so that no rank meets one of the life before.
        with bind(self._address, 0, "--master-port", "--master-addr") as listener:
            store = self._address, listener.getsockname()[1]

            def configs_of(node_rank: int, address: str) -> tuple[RankConfig, ...]:
                ranks = ranks_of(self._settings, node_rank)
                host = HostConfig(ranks.start, len(ranks), shared_gpu, address, store)
                return tuple(structs.replace(self._configs[rank], host=host) for rank in ranks)

            for link in links:
                link.launch(configs_of(link.hello.node_rank, link.hello.address), self._on_report)
            first, *others = configs_of(0, self._address)
            first = structs.replace(first, store_fd=listener.fileno())
            self._local = ProcessExecutor((first, *others), self._on_report)
            await self._local.launch()

    def broadcast(self, command: Command) -> None:
        if self._local is not None:
            self._local.broadcast(command)
        for link in self._links:
            link.send(command)

    async def halt(self) -> None:
        links, self._links = self._links, []
        for link in links:
            link.halt()
        if self._local is not None:
            await self._local.halt()
