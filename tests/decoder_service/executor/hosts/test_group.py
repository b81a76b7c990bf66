"""Who may join, and what each host holds around an update. The test plays the followers."""

import asyncio

import pytest
from msgspec import msgpack

from decoder_service.executor.hosts.group import HostGroup
from decoder_service.executor.hosts.identity import _ADVICE, HostIdentity, ranks_of
from decoder_service.executor.hosts.link import FollowerLink
from decoder_service.executor.hosts.messages import (
    FromLeader,
    Hello,
    Holding,
    RankReport,
    WeightUpdate,
)
from decoder_service.worker.messages import Failed
from splitserve import InvalidRequestError, UnavailableError
from splitserve.settings import DecoderSettings

pytestmark = pytest.mark.anyio

FACTS = dict.fromkeys(_ADVICE, "ours")
LEADER = HostIdentity(FACTS, shares_gpu=False)
UPDATE = WeightUpdate(
    folder="snapshot", digest="new", model="m", revision=None, small_files=(), weight_files=()
)


def link_of(node_rank, differences=()):
    facts = FACTS | dict.fromkeys(differences, "theirs")
    return FollowerLink(Hello(node_rank, "b", "10.0.0.2", facts, shares_gpu=False))


async def answer_hold(link, refusal=None):
    """Returns the updates that the leader next asks it to hold."""
    asked = msgpack.decode(await asyncio.wait_for(link.outbox.get(), 60), type=FromLeader)
    link.receive(Holding(asked.number, refusal))
    return asked.updates


async def joined(group, node_rank, differences=()):
    link = link_of(node_rank, differences)
    refusal, held = await asyncio.gather(group.admit(link, LEADER), answer_hold(link))
    assert refusal is None and held == group.updates
    return link


async def update(group):
    async with group.updating(UPDATE):
        pass


def test_hosts_take_whole_stages_and_the_earlier_ones_more():
    settings = DecoderSettings(pp=5, tp=2, pcp=3, nnodes=3)
    assert [ranks_of(settings, n) for n in range(3)] == [range(12), range(12, 24), range(24, 30)]


@pytest.mark.parametrize("fact", FACTS)
async def test_a_host_that_differs_is_refused_with_both_values(fact):
    group = HostGroup(2)
    refusal = await group.admit(link_of(1, [fact]), LEADER)
    assert refusal.startswith(f"Its {fact} is theirs, and that of host 0 is ours; ")
    assert group.missing() == f"Host 1 (b, 10.0.0.2) was refused. {refusal}"


async def test_a_refused_host_does_not_unseat_the_one_that_has_joined():
    group = HostGroup(2)
    first, second = await joined(group, 1), link_of(1, ["build"])
    assert await group.admit(second, LEADER)
    group.remove(second)
    assert group.followers() == [first]


async def test_a_host_that_joins_during_its_predecessors_silence_takes_its_place():
    group = HostGroup(2)
    first = await joined(group, 1)
    joining = asyncio.create_task(joined(group, 1))
    asyncio.get_running_loop().call_later(0.01, group.remove, first)
    assert [await joining] == group.followers()


async def test_after_an_update_a_host_needs_those_weights_and_none_of_its_own():
    group = HostGroup(2)
    first = await joined(group, 1)
    await asyncio.gather(update(group), answer_hold(first))
    group.remove(first)
    assert "Its --dtype" in await group.admit(link_of(1, ["--dtype"]), LEADER)
    await joined(group, 1, ["digest of weights"])
    assert group.updates == (UPDATE,)


async def test_an_update_that_one_host_refuses_is_dropped_on_all():
    group = HostGroup(3)
    links = await joined(group, 1), await joined(group, 2)
    updating = asyncio.create_task(update(group))
    assert await answer_hold(links[0]) == await answer_hold(links[1], "No room.") == (UPDATE,)
    with pytest.raises(InvalidRequestError, match=r"Host 2 .* cannot take the weights. No room."):
        await updating
    assert [await answer_hold(link) for link in links] == [(), ()]


async def test_an_update_does_not_wait_for_a_host_that_is_lost_meanwhile():
    group = HostGroup(2)
    link = await joined(group, 1)
    asyncio.get_running_loop().call_later(0.01, group.remove, link)
    with pytest.raises(UnavailableError, match=r"Host 1 \(b, 10.0.0.2\) was lost"):
        await update(group)
    assert group.updates == ()


def test_a_report_of_ranks_that_were_halted_does_not_reach_the_next():
    link, reports = link_of(1), []
    for _ in range(2):
        link.launch((), lambda rank, report: reports.append(report.reason))
    for life in (1, 2):
        link.receive(RankReport(life, 1, Failed(f"Life {life} ended.")))
    assert reports == ["On host 1 (b, 10.0.0.2): Life 2 ended."]
