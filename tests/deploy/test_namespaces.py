"""The compose services, by their own commands, environment and user, in namespaces."""

from contextlib import ExitStack

import pytest

from splitserve import Client
from tests.support.compose import Image, load_compose
from tests.support.containers import network
from tests.support.faults import Stream, answer, question, uncached
from tests.support.pictures import picture
from tests.support.updates import fresh_steps, served_to, trained

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

QUESTIONS = [question(picture(seed), "What is it?", max_tokens=8) for seed in range(8)]


class Stack:
    def __init__(self, net, model, clients, key=""):
        self.net, self.image, self._clients = net, Image(), clients
        self._key = key or None
        shell = {"SPLITSERVE_MODEL": str(model), "SPLITSERVE_API_KEY": key, "SHM_SIZE": "48m"}
        self._project = load_compose(shell)
        net.name("127.0.0.2", "jaeger")  # a collector that is down

    def region_volume(self):
        return self.net.tmpfs(self._project["volumes"]["region"]["driver_opts"]["o"])

    def up(self, name, shm):
        service, image = self._project["services"][name], self.image
        assert {"region": "/dev/shm"}.items() <= {
            (volume["source"], volume["target"]) for volume in service["volumes"]
        }
        command, env = image.entrypoint + service["command"], image.env | service["environment"]
        return self.net.run(name, command, env, image.user, shm)

    def is_healthy(self, container):
        return container.execute(self.image.healthcheck, self.image.env).returncode == 0

    def connect(self, decoder):
        """A client on the published gRPC port, once the decoder is ready."""
        port = int(self._project["services"]["decoder"]["ports"][-1].rpartition(":")[2])
        decoder.wait_until(lambda: "Ready" in decoder.log())
        assert self.is_healthy(decoder)
        address = self.net.publish(decoder, port)
        return self._clients.enter_context(Client(address, api_key=self._key))


@pytest.fixture
def stack(tmp_path, tiny):
    with network(tmp_path) as net, ExitStack() as clients:
        yield Stack(net, tiny, clients)


@pytest.fixture(scope="module")
def one_host(server):
    with Client(server.grpc_address) as client:
        expected = [answer(client, request) for request in QUESTIONS]
    assert expected[0] != expected[1]
    return expected


def answers(client):
    running = [Stream(client, uncached(request)) for request in QUESTIONS]
    return [stream.answer() for stream in running]


def ready_encoders(client):
    return [encoder for encoder in client.status().encoders if encoder.state == "ready"]


def test_the_services_share_the_region_and_each_can_restart_alone(stack, one_host):
    volume = stack.region_volume()
    encoder, decoder = stack.up("encoder", volume), stack.up("decoder", volume)
    assert not stack.is_healthy(encoder)  # it is still loading
    client = stack.connect(decoder)

    def answers_through_the_region():
        encoder.wait_until(lambda: ready_encoders(client))
        assert answers(client) == one_host
        [used] = ready_encoders(client)
        assert used.region_bytes > 0 == used.stream_bytes

    answers_through_the_region()
    assert stack.is_healthy(encoder)

    encoder.kill()
    stack.net.name(encoder.address, None)
    encoder = stack.up("encoder", volume)
    answers_through_the_region()

    [segment] = stack.net.files(volume)
    assert 2 * segment.stat().st_size > 48 * 2**20
    decoder.kill()
    assert segment.exists()
    decoder = stack.up("decoder", volume)
    client = stack.connect(decoder)
    answers_through_the_region()
    assert not segment.exists()

    assert (decoder.stop(), encoder.stop()) == (0, 0)
    assert stack.net.files(volume) == []


def test_two_encoders_under_one_name_on_other_hosts_both_work(stack, one_host):
    decoder = stack.up("decoder", stack.region_volume())
    client = stack.connect(decoder)
    assert answer(client, question("Text needs no encoder.", max_tokens=2))

    first = stack.up("encoder", stack.region_volume())
    first.wait_until(lambda: ready_encoders(client))
    assert answers(client) == one_host
    stack.up("encoder", stack.region_volume())
    decoder.wait_until(lambda: len(ready_encoders(client)) == 2)
    before = {encoder.address: encoder.stream_bytes for encoder in ready_encoders(client)}
    assert answers(client) == one_host
    for encoder in ready_encoders(client):
        assert encoder.stream_bytes > before.pop(encoder.address) and encoder.region_bytes == 0
    assert not before and "over gRPC" in decoder.log()

    first.kill()
    assert answers(client) == one_host


def test_an_update_reaches_an_encoder_on_another_host(tmp_path, tiny):
    folder = tmp_path / "model"
    with network(tmp_path) as net, ExitStack() as clients:
        stack = Stack(net, tiny, clients, key="secret")
        _, decoder = (stack.up(name, stack.region_volume()) for name in ("encoder", "decoder"))
        client = stack.connect(decoder)
        decoder.wait_until(lambda: ready_encoders(client))
        for step in ("text", "both"):
            client.update_weights(trained(folder, step))
            assert served_to(client) == fresh_steps()[step]
        [encoder] = ready_encoders(client)
        assert encoder.stream_bytes > 0 == encoder.region_bytes
