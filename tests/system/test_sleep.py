"""Sleep and wake through a real server with two stages."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from msgspec.structs import replace

from shared.model.checkpoint import Checkpoint
from splitserve import Client, InvalidRequestError, UnavailableError, join_replies
from tests.support.engines import REAL_MODEL, bits, chat
from tests.support.pictures import picture
from tests.support.servers import serve, wait_for

pytestmark = pytest.mark.ci

FLAGS = ("--pp=2", "--drain-timeout=0.05")


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A copy, which tests may move."""
    return shutil.copytree(tiny, tmp_path_factory.mktemp("sleep") / "model")


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *FLAGS) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client
        client.wake()


def fresh(request):
    """Under a new salt, both services compute it again."""
    return replace(request, cache_salt=os.urandom(8).hex())


def whole(client, request):
    return join_replies(list(client.generate(request)))[0]


def probe(client, detail="auto"):
    request = chat(picture(5), "What is this?", detail=detail, max_tokens=12, logprobs=1)
    return bits(whole(client, fresh(request)))


def processes(client):
    status = client.status()
    return [psutil.Process(entry.pid) for entry in (*status.workers, *status.encoders)]


def resident(some):
    return sum(process.memory_info().rss for process in some)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("order", [("weights", "kv_cache"), ("kv_cache", "weights")], ids="-".join)
def test_a_server_serves_only_when_every_tag_is_awake_and_then_gives_the_same_bits(
    server, client, level, order
):
    before = probe(client)
    client.sleep(level=level)
    client.sleep(level=level)
    for tag in order:
        ready = httpx.get(f"{server.http_url}/ready")
        assert ready.status_code == 503 and tag in ready.text
        assert httpx.get(f"{server.http_url}/health").status_code == 200
        assert client.status().state == "sleeping"
        with pytest.raises(UnavailableError, match=f"sleeping.*{tag}"):
            probe(client)
        client.wake(tags=(tag,))
        client.wake(tags=(tag,))
    assert probe(client) == before


def test_sleep_forgets_the_prefix_cache(client):
    request = chat("A question that is long enough to fill a page or two. " * 2, max_tokens=2)
    whole(client, request)
    assert whole(client, request).usage.cached_tokens > 0
    client.sleep(level=1)
    client.wake()
    assert whole(client, request).usage.cached_tokens == 0


def test_an_unknown_level_or_tag_is_refused_and_changes_nothing(client):
    with pytest.raises(InvalidRequestError, match="level"):
        client.sleep(level=3)
    with pytest.raises(InvalidRequestError, match="cache"):
        client.wake(tags=("cache",))
    assert client.status().state == "ready"


def test_with_the_checkpoint_gone_level_1_wakes_and_level_2_says_why_not(client, folder):
    before, elsewhere = probe(client), folder.with_name("elsewhere")
    client.sleep(level=1)
    folder.rename(elsewhere)
    try:
        client.wake()
        assert probe(client) == before
        client.sleep(level=2)
        with pytest.raises(UnavailableError, match=str(folder)):
            client.wake()
        assert client.status().state == "sleeping"
    finally:
        elsewhere.rename(folder)
    client.wake()
    assert probe(client) == before


@pytest.mark.parametrize("level", [1, 2])
def test_a_stream_that_outlasts_the_drain_is_held_and_loses_no_token(client, level):
    request = chat(picture(6), "Go on.", temperature=1.0, seed=1, max_tokens=600, ignore_eos=True)
    undisturbed = whole(client, request)
    stream = client.generate(request)
    first = next(stream)
    with ThreadPoolExecutor() as reader:
        rest = reader.submit(list, stream)
        client.sleep(level=level)
        status = client.status()
        client.wake()
    assert (sum(status.waiting.values()), status.running, status.kv_cache.held) == (1, 0, 0)
    assert bits(join_replies([first, *rest.result()])[0]) == bits(undisturbed)


def test_fifty_cycles_leak_nothing(server, client, folder):
    def cycle(count):
        for number in range(count):
            client.sleep(level=1 + number % 2)
            client.wake()
            assert probe(client) == before
        return resident(watched), sum(p.num_fds() + p.num_threads() for p in watched)

    before = probe(client)
    watched = psutil.Process(server.pid).children(recursive=True)
    (memory, handles), (memory_after, handles_after) = cycle(6), cycle(50)
    weights = sum(file.stat().st_size for file in folder.iterdir())
    assert memory_after - memory < 5 * weights  # a tenth of one copy a cycle
    assert handles_after - handles < 10  # thread pools grow and shrink by a few


def test_a_rank_that_dies_in_its_sleep_is_replaced_at_the_wake(client):
    before, restarts = probe(client), client.status().restarts
    victim = processes(client)[0]
    client.sleep(level=1)
    victim.send_signal(signal.SIGKILL)
    wait_for(lambda: not victim.is_running())
    assert client.status().restarts == restarts
    client.wake()
    assert probe(client) == before
    assert client.status().restarts == restarts + 1


@pytest.mark.long
def test_level_2_returns_the_real_weights_to_the_system():
    weights = (Checkpoint.resolve(REAL_MODEL).folder / "model.safetensors").stat().st_size
    with serve(REAL_MODEL, *FLAGS) as server, Client(server.grpc_address) as client:
        before, watched = probe(client, "low"), processes(client)
        client.sleep(level=1)
        light = resident(watched)
        client.sleep(level=2)
        returned = light - resident(watched)
        print(f"returned {returned / weights:.1%} of the weights")
        assert returned >= 0.9 * weights
        client.wake()
        assert probe(client, "low") == before
