"""Updates of real servers, whose answers must be those of fresh ones with one rank."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import traps
from tests.support.engines import encoder_service
from tests.support.faults import subject
from tests.support.servers import splitserve
from tests.support.updates import fresh_steps, served_to, trained


@pytest.fixture(scope="module")
def split(tiny):
    """Four ranks, and an encoder that is a service of its own."""
    with (
        encoder_service(tiny) as address,
        subject(tiny, "--pp=2", "--tp=2", f"--encoder={address}") as server,
    ):
        yield server


@pytest.fixture(scope="module")
def whole(tiny):
    with subject(tiny, "--pp=2", encoders=1) as server:
        yield server


def update_with_a_death(server, folder, place, after=0):
    server.arm(place, after)
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(server.client.update_weights, folder)
        server.caught(place).kill()
        update.result()


@pytest.mark.ci
def test_over_http_with_the_same_tower(split, tmp_path):
    body = {"model": str(trained(tmp_path, "text"))}
    url, expected = split.service.http_url, fresh_steps()["text"]
    assert served_to(split.client) != expected
    info = httpx.post(f"{url}/update_weights", json=body, timeout=300, trust_env=False).json()
    assert info["checkpoint_digest"] == expected.checkpoint_digest
    assert served_to(split.client) == expected


@pytest.mark.ci
def test_by_the_command_with_another_tower_and_after_a_rank_is_killed(split, tmp_path):
    folder, expected = trained(tmp_path / "step-2", "both"), fresh_steps()["both"]
    server = f"--server={split.service.grpc_address}"
    done = splitserve("update-weights", "step-2", server, cwd=tmp_path)
    assert done.stdout.split() == [expected.checkpoint_digest], done.stderr
    trained(folder, "later")  # the trainer goes on
    assert served_to(split.client) == expected

    restarts = split.client.status().restarts
    split.ranks()[1].kill()
    assert served_to(split.client) == expected
    assert split.client.status().restarts > restarts


@pytest.mark.long
def test_a_rank_that_dies_halfway_comes_back_on_the_new_weights(split, tmp_path):
    restarts = split.client.status().restarts
    update_with_a_death(split, trained(tmp_path / "model", "later"), traps.MID_UPDATE, after=10)
    shutil.rmtree(tmp_path / "model")
    assert split.client.status().restarts > restarts
    assert served_to(split.client) == fresh_steps()["later"]


@pytest.mark.long
def test_an_encoder_that_dies_during_or_after_an_update_comes_back_on_the_new_tower(
    whole, tmp_path
):
    update_with_a_death(whole, trained(tmp_path / "model", "both"), traps.TOWER_DROPPED)
    shutil.rmtree(tmp_path / "model")
    assert served_to(whole.client) == fresh_steps()["both"]
    whole.encoders()[0].kill()
    assert served_to(whole.client) == fresh_steps()["both"]


@pytest.mark.long
def test_a_rank_that_died_in_its_sleep_wakes_on_the_new_weights(whole, tmp_path):
    rank = whole.ranks()[0]
    whole.client.sleep(level=1)
    rank.kill()
    whole.client.update_weights(trained(tmp_path, "later"))
    whole.client.wake()
    assert served_to(whole.client) == fresh_steps()["later"]


@pytest.mark.long
def test_fifty_updates_leak_nothing(whole, tmp_path):
    """Each has other weights and a new config.json, and two of three have another tower."""

    def update(count):
        for number in range(count):
            step = ("start", "text", "both")[number % 3]
            trained(tmp_path, step)
            with (tmp_path / "config.json").open("a") as config:
                config.write(" " * number)
            if asleep := number % 5 == 4:
                whole.client.sleep(level=1 + number % 2)
            whole.client.update_weights(tmp_path)
            if asleep:
                whole.client.wake()
            assert served_to(whole.client) == fresh_steps()[step]
        return {
            "bytes": sum(process.memory_info().rss for process in watched),
            "descriptors": sum(process.num_fds() for process in watched),
            "threads": sum(process.num_threads() for process in watched),
            "files": len(list(whole.temp.rglob("*"))),
        }

    whole.settle()
    watched = whole.family()
    before, after = update(14), update(50)
    grown = {name: after[name] - before[name] for name in before}
    print(before, grown)
    assert grown["bytes"] < 5 * (tmp_path / "model.safetensors").stat().st_size  # a tenth each time
    assert grown["descriptors"] < 5 and grown["threads"] < 10  # pools grow and shrink by a few
    assert grown["files"] == 0
