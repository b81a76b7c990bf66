"""One decoder on hosts that share a network and nothing else: each has its own namespaces."""

import time
from contextlib import ExitStack

import httpx
import pytest

from splitserve import Client
from tests.support.compose import Image
from tests.support.containers import network
from tests.support.faults import answer, uncached
from tests.support.hosts import LONG_ANSWERS, in_mid_stream
from tests.support.updates import trained

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

KEY = "secret"
PARTITION_S = 30


class Cluster:
    def __init__(self, net, clients, model, flags):
        self.net, self._clients, self._model, self._flags = net, clients, model, flags

    def start(self, node_rank, model=None, key=KEY):
        image, shm = Image(), self.net.tmpfs("size=64m,mode=1777")
        command = [*image.entrypoint, "serve", model or self._model, *self._flags]
        command += ["--master-addr=leader", f"--node-rank={node_rank}", "--node-timeout=600"]
        name, env = "follower" if node_rank else "leader", {"SPLITSERVE_API_KEY": key}
        host = self.net.run(name, command, image.env | env, image.user, shm)
        host.shm = shm
        return host

    def connect(self, leader):
        leader.wait_until(lambda: "Listening for gRPC" in leader.log())
        self._ready_url = f"http://{self.net.publish(leader, 8000)}/ready"
        address = self.net.publish(leader, 50051)
        return self._clients.enter_context(Client(address, api_key=KEY))

    def ready(self):
        return httpx.get(self._ready_url, trust_env=False, timeout=60)


@pytest.fixture
def cluster_of(tmp_path, tiny):
    with network(tmp_path) as net, ExitStack() as clients:
        yield lambda *flags: Cluster(net, clients, tiny, flags)


@pytest.fixture(scope="module")
def one_host(server):
    with Client(server.grpc_address) as client:
        expected = [answer(client, uncached(request)) for request in LONG_ANSWERS]
    assert expected[1][0] != expected[1][1]
    return expected


def answers(running):
    return [stream.answer() for stream in running]


def listeners(host):
    lines = host.execute(["ss", "-Hltn"], Image().env).stdout.decode().splitlines()
    found = (line.split()[3].rpartition(":") for line in lines)
    return {(address.strip("[]").removeprefix("::ffff:"), port) for address, _, port in found}


def test_two_hosts_give_the_bits_of_one_through_a_kill_and_a_partition(cluster_of, one_host):
    cluster = cluster_of("--pp=2", "--nnodes=2")
    follower = cluster.start(1)  # before the leader's name resolves
    follower.wait_until(lambda: "Waiting for host 0" in follower.log())
    leader = cluster.start(0)
    client = cluster.connect(leader)
    leader.wait_until(lambda: cluster.ready().is_success)
    assert answers(in_mid_stream(client, lambda: None)) == one_host
    assert cluster.net.files(leader.shm) and not cluster.net.files(follower.shm)
    assert {address for address, _ in listeners(follower)} == {follower.address}
    beyond = {port for address, port in listeners(leader) if address != leader.address}
    assert beyond == {"8000", "50051"}  # the edges, on the image's --host

    running = in_mid_stream(client, follower.kill)
    leader.wait_until(lambda: f"{follower.address}) was lost" in cluster.ready().text)
    follower = cluster.start(1)  # at another address
    assert answers(running) == one_host

    running = in_mid_stream(client, lambda: cluster.net.cut_off(follower))
    time.sleep(PARTITION_S)
    assert f"{follower.address}) was lost" in cluster.ready().text
    assert not any(stream.ended for stream in running)
    cluster.net.reconnect(follower)
    assert answers(running) == one_host

    restarts = client.status().restarts
    running = in_mid_stream(client, lambda: cluster.net.cut_off(follower))
    time.sleep(2)  # which TCP mends by itself
    cluster.net.reconnect(follower)
    assert answers(running) == one_host and client.status().restarts == restarts

    # A host that loses its power closes no connection, and may be back before it is missed.
    running = in_mid_stream(client, lambda: (cluster.net.cut_off(follower), follower.kill()))
    follower = cluster.start(1)
    assert answers(running) == one_host

    assert (leader.stop(), follower.stop()) == (0, 0)
    assert "Traceback" not in leader.log() + follower.log()


def test_a_host_with_a_wrong_key_or_other_weights_is_refused_with_the_reason(cluster_of, tmp_path):
    cluster = cluster_of("--pp=2", "--nnodes=2", "--num-encoders=0")
    leader = cluster.start(0)
    cluster.connect(leader)
    for difference, reason in (
        ({"key": "guess"}, "The key is not valid"),
        ({"model": trained(tmp_path / "other", "text")}, "Its digest of weights is"),
    ):
        follower = cluster.start(1, **difference)
        assert follower.process.wait(400) == 1
        assert f"Host 0 refused this host. {reason}" in follower.log()
    assert f"{follower.address}) was refused. {reason}" in cluster.ready().text
    cluster.start(1)
    leader.wait_until(lambda: cluster.ready().is_success)


@pytest.mark.parametrize(
    ("flags", "hosts_of_ranks"),
    [
        (("--pp=3", "--nnodes=3"), [0, 1, 2]),
        (("--pp=3", "--nnodes=2", "--no-async-scheduling"), [0, 0, 1]),
        (("--pp=2", "--tp=2", "--nnodes=2"), [0, 0, 1, 1]),
        (("--pp=2", "--pcp=2", "--nnodes=2"), [0, 0, 1, 1]),
    ],
)
def test_other_splits_give_the_bits_of_one_host(cluster_of, one_host, flags, hosts_of_ranks):
    cluster = cluster_of(*flags)
    leader, *_ = map(cluster.start, sorted(set(hosts_of_ranks)))
    client = cluster.connect(leader)
    leader.wait_until(lambda: cluster.ready().is_success)
    assert [worker.node_rank for worker in client.status().workers] == hosts_of_ranks
    assert answers(in_mid_stream(client, lambda: None)) == one_host
