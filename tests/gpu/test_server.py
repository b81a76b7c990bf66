"""Placement, sleep, wake, profiling and crashes, with both services on the device."""

import gzip
import os

import pytest
import torch
from msgspec.structs import replace

from shared.device import resolve
from splitserve import Client, UnavailableError, join_replies
from tests.support import traps
from tests.support.engines import bits, chat
from tests.support.faults import Stream, answer, question, subject, uncached
from tests.support.pictures import picture
from tests.support.servers import serve

pytestmark = pytest.mark.gpu

KV_BYTES = 256 << 20


@pytest.fixture(scope="module")
def client(tiny, device_name):
    flags = "--pp=2", f"--device={device_name}", f"--kv-cache-size={KV_BYTES}"
    with serve(tiny, *flags) as server, Client(server.grpc_address) as client:
        yield client


def probe(client, seed=5):
    """Under a new salt, both services compute it again."""
    request = chat(picture(seed), "What is this?", max_tokens=12, logprobs=1)
    request = replace(request, cache_salt=os.urandom(8).hex())
    return bits(join_replies(list(client.generate(request)))[0])


def test_each_rank_is_where_it_was_put(client, device_name):
    places = [str(resolve(device_name, rank)) for rank in range(2)]
    assert [worker.device for worker in client.status().workers] == places


def test_each_rank_runs_on_graphs_and_has_tried_tiles(client, device_name):
    for worker in client.status().workers:
        kept = {result.subject: result.kept for result in worker.autotune}
        assert (kept.get("steps") == "graphs" and len(kept) > 1) == (device_name != "cpu"), kept


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_device_and_the_wake_brings_the_same_bits(client, device_name, level):
    place, before = resolve(device_name), probe(client)
    free = torch.cuda.mem_get_info(place)[0] if place.type == "cuda" else None
    client.sleep(level=level)
    if free is not None:
        assert torch.cuda.mem_get_info(place)[0] - free > 0.9 * KV_BYTES
    for tag in "weights", "kv_cache":
        with pytest.raises(UnavailableError, match=tag):
            probe(client)
        client.wake(tags=(tag,))
    assert probe(client) == before != probe(client, seed=6)


def test_a_profile_shows_the_kernels_of_every_process(client, device_name):
    client.start_profile("torch")
    probe(client)
    traces = client.stop_profile()
    wanted = b"aten::" if device_name == "cpu" else b'"kernel"'  # the category of work on a GPU
    assert [wanted in gzip.decompress(trace.data) for trace in traces] == [True] * 3


@pytest.mark.parametrize("place", ["step", "write"])
def test_a_killed_rank_or_encoder_comes_back_into_its_share(tiny, device_name, place):
    request = question(picture(1), "What is it?", top_p=0.9)
    with subject(tiny, f"--device={device_name}", "--memory-fraction=0.1", encoders=1) as server:
        expected = answer(server.client, uncached(request))
        [before] = server.client.status().workers
        assert 0.5 < before.memory.kv_cache_bytes / before.memory.share_bytes < 1
        trap = traps.step_of(before.pid) if place == "step" else traps.MID_WRITE
        server.arm(trap, after=2)
        stream = Stream(server.client, uncached(request))
        server.caught(trap).kill()
        assert stream.answer() == expected
        server.settle()
