"""Updates of an engine and an encoder that run in this process."""

import asyncio

import pytest

from tests.support.encoders import asynchronous
from tests.support.updates import QUESTIONS, fresh, replies_to, served_by, trained, whole_server


@pytest.fixture(scope="module")
def steps(tiny, tmp_path_factory):
    """Folders that no test changes, with what a fresh server on each answers."""
    root = tmp_path_factory.mktemp("steps")
    folders = {
        "start": tiny,
        "text": trained(root / "text", 1),
        "both": trained(root / "both", 2, 2),
    }
    found = {name: (folder, asyncio.run(fresh(folder))) for name, folder in folders.items()}
    assert len({repr(answer) for _, (answers, *_) in found.values() for answer in answers}) == 6
    return found


@asynchronous
async def test_an_update_gives_a_fresh_servers_bits_and_touches_only_a_changed_tower(tiny, steps):
    async with whole_server(tiny) as (engine, tower):
        await served_by(engine)
        adapter, handed_over = tower.adapter, engine.status().encoders[0].region_bytes
        assert (await replies_to(engine, QUESTIONS[1]))[-1].usage.cached_tokens > 0

        folder, expected = steps["text"]
        info = await engine.update_weights(str(folder))
        assert (info.checkpoint_digest, info.fingerprint) == expected[1:]
        assert engine.status().kv_cache.cached == 0
        assert await served_by(engine) == expected
        assert tower.adapter is adapter and engine.status().encoders[0].region_bytes == handed_over

        for name in ("both", "start"):
            await engine.update_weights(str(steps[name][0]))
            assert await served_by(engine) == steps[name][1]
        status = engine.status()
        assert (status.weight_updates, status.updating, status.restarts) == (3, False, 0)
        assert status.checkpoint_digest == steps["start"][1][1]
