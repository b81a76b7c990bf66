"""Containers without an engine: mount, PID and network namespaces on a bridge of their own.

The bridge and the shared tmpfs lie in namespaces too. None has a name or a route out, and all go
with their last process, so the machine's own network, mounts and /etc stay as they are.
"""

import ctypes
import os
import shlex
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.support.servers import Service, wait_for

_SUBNET = "10.77.0"
_CLONE_NEWNET = 0x40000000
_PROGRAMS = ("ip", "unshare", "nsenter", "setpriv", "mount")


class Container(Service):
    def __init__(self, process, log_path, address):
        super().__init__(process, log_path)
        self.address = address

    def stop(self):
        """As `docker stop` does. Returns the exit status."""
        self._first_process().terminate()
        return self.process.wait(60)

    def kill(self):
        """The kernel ends a PID namespace with its first process."""
        if self.process.poll() is None:
            self._first_process().kill()
            self.process.wait(60)

    def execute(self, command, env):
        enter = ["nsenter", f"--target={self._first_process().pid}", "--net", "--mount", "--pid"]
        return subprocess.run([*enter, *command], env=env, capture_output=True, timeout=120)

    def _first_process(self):
        [first] = psutil.Process(self.pid).children()
        return first


class Network:
    def __init__(self, folder, hub, stack):
        self._folder, self._hub, self._stack = folder, hub, stack
        self._numbers = count(2)
        self._names = {"127.0.0.1": "localhost"}
        # Names come from this network's hosts file, and from no name server.
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        self.name(f"{_SUBNET}.1", "hub")
        self._in_hub(f"ip link add br0 type bridge; ip address add {_SUBNET}.1/24 dev br0")
        self._in_hub("ip link set br0 up; ip link set lo up")

    def name(self, address, name):
        """Gives an address its name, or with None takes it away."""
        self._names[address] = name
        lines = [f"{address} {name}\n" for address, name in self._names.items() if name]
        (self._folder / "hosts").write_text("".join(lines))

    def tmpfs(self, options):
        """A volume that containers may share. `files` looks into it."""
        volume = self._folder / f"volume-{next(self._numbers)}"
        volume.mkdir()
        self._in_hub(shlex.join(["mount", "-t", "tmpfs", "-o", options, "tmpfs", str(volume)]))
        return volume

    def files(self, volume):
        return sorted(Path(f"/proc/{self._hub.pid}/root{volume}").iterdir())

    def run(self, name, command, env, user, shm):
        """Starts a container at a new address, with `shm` as its /dev/shm."""
        number, home = next(self._numbers), env["HOME"]
        address, (uid, gid) = f"{_SUBNET}.{number}", user.split(":")
        (self._folder / "passwd").write_text(f"service:x:{uid}:{gid}::{home}:/bin/sh\n")
        files = ("hosts", "resolv.conf", "nsswitch.conf", "passwd")
        # It may read what the tests' interpreter needs, wherever that lies, and has no other power.
        powers = "-all,+dac_read_search"
        unprivileged = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        unprivileged += [f"--inh-caps={powers}", f"--ambient-caps={powers}"]
        steps = [
            ["read", "connected"],
            ["ip", "address", "add", f"{address}/24", "dev", "eth0"],
            *(["ip", "link", "set", device, "up"] for device in ("lo", "eth0")),
            *(["mount", "--bind", self._folder / file, f"/etc/{file}"] for file in files),
            ["mount", "--bind", shm, "/dev/shm"],
            *(["mount", "-t", "tmpfs", "tmpfs", own] for own in (Path(home).parent, "/var/tmp")),
            ["install", "-d", "-o", uid, "-g", gid, home],
            ["exec", *unprivileged, *command],
        ]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        isolated = ["nsenter", f"--target={self._hub.pid}", "--mount", "unshare", "--mount"]
        isolated += ["--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        log = self._folder / f"{name}-{number}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*isolated, "sh", "-ec", script],
                env=env | {"TMPDIR": "/var/tmp", "RESOLV_MULTI": "on"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        container = Container(process, log, address)
        self._stack.callback(container.kill)
        with process.stdin:
            container.wait_until(psutil.Process(process.pid).children)
            self._in_hub(
                f"ip link add v{number} type veth peer name eth0 netns {process.pid};"
                f"ip link set v{number} master br0 up"
            )
            process.stdin.write(b"\n")
        self.name(address, name)
        return container

    def cut_off(self, container):
        """Its packets vanish, and no end is told."""
        self._in_hub(f"ip link set {_port_of(container)} nomaster")

    def reconnect(self, container):
        self._in_hub(f"ip link set {_port_of(container)} master br0")

    def publish(self, container, port):
        """An address on this machine's loopback that leads to the container's port."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
        _in_thread(self._forward, listener, (container.address, port))
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def _forward(self, listener, target):
        with Path(f"/proc/{self._hub.pid}/ns/net").open() as namespace:  # for this thread alone
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        with suppress(OSError):
            while True:
                _in_thread(_relay, listener.accept()[0], target)

    def _in_hub(self, script):
        enter = ["nsenter", f"--target={self._hub.pid}", "--net", "--mount"]
        subprocess.run([*enter, "sh", "-ec", script], check=True)


def _port_of(container):
    """On the bridge."""
    return "v" + container.address.rpartition(".")[2]


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _relay(near, target):
    with near, suppress(OSError), socket.create_connection(target) as far:
        back = _in_thread(_copy, far, near)
        _copy(near, far)
        back.join()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def network(folder):
    """Skips the test where namespaces cannot be made."""
    if os.geteuid() != 0 or not all(map(shutil.which, _PROGRAMS)):
        pytest.skip(f"needs root and {', '.join(_PROGRAMS)}")
    private = ["unshare", "--net", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    with subprocess.Popen([*private, "cat"], stdin=subprocess.PIPE) as hub, ExitStack() as stack:
        wait_for(lambda: psutil.Process(hub.pid).name() == "cat")  # only now is it in its own
        yield Network(folder, hub, stack)
