"""Two hosts of one decoder, with keys and TLS. `tests/deploy` puts a network between them."""

import gzip
import json
import shutil
import signal

import pytest

from splitserve import Client
from tests.support.calls import CHAT, chat_body
from tests.support.faults import answer, is_gone, question, uncached
from tests.support.hosts import (
    API_KEY,
    LONG_ANSWERS,
    hosts_of,
    in_mid_stream,
    listening_addresses,
)
from tests.support.servers import wait_for
from tests.support.telemetry import Scrape, collecting, named, new_trace
from tests.support.updates import fresh_steps, served_to, trained

pytestmark = pytest.mark.ci

FLAGS = "--pp=2", "--nnodes=2", "--node-timeout=600", "--drain-timeout=600"
SHORT = question("Hello.", max_tokens=4)


@pytest.fixture(scope="module")
def one_host(server):
    with Client(server.grpc_address) as client:
        expected = [answer(client, uncached(request)) for request in LONG_ANSWERS]
    assert expected[1][0] != expected[1][1]
    return expected


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def shared_hosts(tmp_path_factory, tiny, collector):
    with hosts_of(tmp_path_factory.mktemp("hosts"), tiny, *FLAGS, env=collector.variables) as hosts:
        follower = hosts.start_follower()
        follower.wait_until(lambda: "Waiting for host 0" in follower.log())
        hosts.start_leader()
        yield hosts


@pytest.fixture
def hosts(shared_hosts):
    """Both are ready, and the follower was the first to start."""
    if shared_hosts.followers[1].process.poll() is not None:
        shared_hosts.start_follower()
    shared_hosts.until_ready()
    yield shared_hosts
    assert "Traceback" not in shared_hosts.leader.log() + shared_hosts.followers[1].log()


def answers(running):
    return [stream.answer() for stream in running]


def test_two_hosts_give_the_bits_and_the_fingerprint_of_one(hosts, server, one_host):
    assert answers(in_mid_stream(hosts.client, lambda: None)) == one_host
    with Client(server.grpc_address) as client:
        assert hosts.client.model_info().fingerprint == client.model_info().fingerprint


def test_the_second_stage_runs_on_the_second_host_which_maps_no_region(hosts):
    status, [rank] = hosts.client.status(), hosts.ranks_of(1)
    assert [(each.stage, each.node_rank) for each in status.workers] == [(0, 0), (1, 1)]
    assert status.workers[1].pid == rank.pid
    assert not any("splitserve-region" in each.path for each in rank.memory_maps())
    [host] = status.hosts
    assert (host.node_rank, host.state, host.address) == (1, "joined", "127.0.0.1")
    assert Scrape(hosts.http.get("/metrics").text)("splitserve_host_joined", node_rank="1") == 1


def test_nothing_listens_beyond_the_address_that_was_given(hosts):
    for host in (hosts.leader, hosts.followers[1]):
        assert listening_addresses(host.pid) == {"127.0.0.1"}


def test_a_trace_has_the_second_hosts_stage(hosts, collector):
    trace_id, headers = new_trace()
    headers["authorization"] = f"Bearer {API_KEY}"
    hosts.http.post(CHAT, json=chat_body("Hello."), headers=headers).raise_for_status()
    wait_for(lambda: len(named(collector.trace(trace_id), "prefill chunk")) == 2)
    pids = {
        span.resource["process.pid"] for span in named(collector.trace(trace_id), "prefill chunk")
    }
    assert hosts.ranks_of(1)[0].pid in pids


def test_a_profile_has_the_second_hosts_rank(hosts):
    hosts.client.start_profile()
    answer(hosts.client, SHORT)
    [trace] = [each for each in hosts.client.stop_profile() if each.name.startswith("rank-1-")]
    events = json.loads(gzip.decompress(trace.data))["traceEvents"]
    assert hosts.ranks_of(1)[0].pid in {each["pid"] for each in events if each["name"] == "sample"}


def test_a_sleep_reaches_the_second_host(hosts):
    expected, [rank] = answer(hosts.client, SHORT), hosts.ranks_of(1)
    awake = rank.memory_info().vms
    hosts.client.sleep(2)
    cache_bytes = hosts.client.status().workers[1].memory.kv_cache_bytes
    assert awake - rank.memory_info().vms > 0.9 * cache_bytes > 0
    hosts.client.wake()
    assert answer(hosts.client, SHORT) == expected and hosts.ranks_of(1) == [rank]


def test_a_rank_killed_on_the_second_host_changes_nothing(hosts, one_host):
    [rank] = hosts.ranks_of(1)
    assert answers(in_mid_stream(hosts.client, rank.kill)) == one_host
    assert "On host 1" in hosts.leader.log() and f"pid {rank.pid}" in hosts.leader.log()


def test_a_host_killed_in_mid_stream_and_started_again_changes_nothing(hosts, one_host):
    running = in_mid_stream(hosts.client, hosts.kill)
    hosts.until_host_is("lost")
    assert not any(stream.ended for stream in running)
    hosts.start_follower()
    assert answers(running) == one_host


def test_a_follower_serves_on_after_sigterm_since_the_leader_may_be_draining(hosts):
    follower, [rank] = hosts.followers[1], hosts.ranks_of(1)
    follower.process.send_signal(signal.SIGTERM)
    answer(hosts.client, SHORT)
    assert hosts.ranks_of(1) == [rank]
    follower.process.send_signal(signal.SIGTERM)
    assert follower.process.wait(60) == 0 and is_gone(rank)


def test_updates_reach_the_second_host_also_once_their_folder_is_gone(hosts, tmp_path):
    """It comes last, since the hosts keep the new weights."""
    folder = tmp_path / "model"
    for step in ("both", "later"):
        hosts.client.update_weights(trained(folder, step))
        assert served_to(hosts.client) == fresh_steps()[step]
    assert "Copying" not in hosts.followers[1].log()

    shutil.rmtree(folder)
    hosts.kill()
    follower = hosts.start_follower()
    follower.wait_until(lambda: "Copying the new weights from host 0" in follower.log())
    hosts.until_ready()
    assert served_to(hosts.client) == fresh_steps()["later"]
