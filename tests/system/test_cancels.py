import asyncio

import pytest
from msgspec.structs import replace

from splitserve import AsyncClient, join_replies
from tests.support.engines import bits, chat
from tests.support.pictures import picture

ALBUM = [picture(seed) for seed in range(700, 720)]
PICTURE_BYTES = 80 * 144 * 4  # the tiny model's rows for one picture
BYSTANDER = chat(ALBUM[1], "What is this?", max_tokens=12, logprobs=0)


async def whole(client, request, salt):
    replies = [reply async for reply in client.generate(replace(request, cache_salt=salt))]
    return bits(join_replies(replies)[0])


async def until(client, condition):
    async with asyncio.timeout(60):
        while not condition(status := await client.status()):
            await asyncio.sleep(0.001)
    return status


def handed_over(status):
    return status.encoders[0].region_bytes


def at_rest(status):
    pools = status.kv_cache, status.region
    return not status.encoders[0].active_calls and not any(p.held or p.quarantined for p in pools)


async def cancel_an_album(client, salt, expected):
    """Returns whether the encoder had begun the album, and not finished it."""
    before = handed_over(await client.status())
    doomed = asyncio.create_task(whole(client, chat(*ALBUM), salt))
    await until(client, lambda status: handed_over(status) > before)
    # It shares one of the album's items, and later ones get the blocks that the album leaves.
    bystander = asyncio.create_task(whole(client, BYSTANDER, salt))
    doomed.cancel()
    assert await bystander == expected
    return handed_over(await until(client, at_rest)) - before < len(ALBUM) * PICTURE_BYTES


@pytest.mark.ci
def test_a_hundred_cancels_in_mid_encode_leave_nothing_held_and_change_no_answer(server):
    async def scenario():
        async with AsyncClient(server.grpc_address) as client:
            start = await until(client, at_rest)
            expected = await whole(client, BYSTANDER, "undisturbed")
            assert handed_over(await client.status()) - handed_over(start) == PICTURE_BYTES
            in_mid_encode = 0
            for attempt in range(150):
                in_mid_encode += await cancel_an_album(client, f"cancel {attempt}", expected)
                if in_mid_encode == 100:
                    break
            assert in_mid_encode == 100
            end = await client.status()
            assert end.encoders[0].pid == start.encoders[0].pid
            assert end.region.free + end.region.cached == end.region.total

    asyncio.run(scenario())
