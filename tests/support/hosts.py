"""One decoder on several hosts, all of which are this machine's loopback."""

import socket
import ssl
from contextlib import ExitStack, contextmanager

import httpx
import psutil

from splitserve import Client
from tests.support.calls import make_certificate
from tests.support.faults import Stream, question, uncached
from tests.support.pictures import picture
from tests.support.servers import splitserve, start, wait_for

API_KEY, ADMIN_KEY = "api-secret", "admin-secret"
# Long enough to be under way when a fault lands.
LONG_ANSWERS = (
    question(picture(1), "What is it?", max_tokens=400),
    question("Count them.", n=2, seed=2, prompt_logprobs=1, max_tokens=400),
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def in_mid_stream(client, fault, requests=LONG_ANSWERS):
    """Streams, in the middle of which `fault()` has come."""
    running = [Stream(client, uncached(request)) for request in requests]
    wait_for(lambda: all(stream.replies for stream in running))
    fault()
    assert not any(stream.ended for stream in running)
    return running


def listening_addresses(pid):
    """Those of the TCP sockets of a process and its descendants."""
    root = psutil.Process(pid)
    sockets = [s for p in (root, *root.children(recursive=True)) for s in p.net_connections("tcp")]
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}


class Hosts:
    """Each is started by the same command, with both keys and TLS, but for its --node-rank."""

    def __init__(self, stack, folder, model, flags, env):
        self.followers = {}
        self._stack, self._model = stack, model
        self._certificate, key = make_certificate(folder)
        self._env = {"SPLITSERVE_API_KEY": API_KEY, "SPLITSERVE_ADMIN_KEY": ADMIN_KEY} | env
        self._flags = (
            *("--grpc-port=0", "--http-port=0", f"--master-port={free_port()}"),
            *(f"--ssl-certfile={self._certificate}", f"--ssl-keyfile={key}", *flags),
        )

    def start_leader(self):
        self.leader = self._start(None)
        self.leader.wait_until_listening()
        client = Client(self.leader.grpc_address, api_key=ADMIN_KEY, ca_file=self._certificate)
        self.client = self._stack.enter_context(client)
        trust = ssl.create_default_context(cafile=self._certificate)
        http = httpx.Client(
            base_url=self.leader.http_url, verify=trust, trust_env=False, timeout=60
        )
        self.http = self._stack.enter_context(http)

    def start_follower(self, node_rank=1, model=None):
        self.followers[node_rank] = self._start(model, f"--node-rank={node_rank}", "--headless")
        return self.followers[node_rank]

    def refusal(self, *flags, model=None, env=None):
        """What a follower that differs so says as it exits."""
        arguments = model or self._model, *self._flags, "--node-rank=1", *flags
        ended = splitserve("serve", *arguments, env=self._env | (env or {}))
        assert ended.returncode == 1 and "Traceback" not in ended.stderr
        return ended.stderr.splitlines()[-1]

    def ranks_of(self, node_rank):
        return psutil.Process(self.followers[node_rank].pid).children()

    def kill(self, node_rank=1):
        """All of its processes, as when it loses its power."""
        follower = self.followers[node_rank]
        for process in (*self.ranks_of(node_rank), follower.process):
            process.kill()
        follower.process.wait(60)

    def until_ready(self):
        self.leader.wait_until(self.leader.is_ready)

    def until_host_is(self, state):
        self.leader.wait_until(lambda: self.client.status().hosts[0].state == state)

    def _start(self, model, *flags):
        command = "serve", model or self._model, *self._flags, *flags
        return self._stack.enter_context(start(*command, env=self._env))


@contextmanager
def hosts_of(folder, model, *flags, env=None):
    with ExitStack() as stack:
        yield Hosts(stack, folder, model, flags, env or {})
