import asyncio
import gc
import os
import shlex
import socket
import subprocess
import sys

import pytest
import torch

from shared.ops.memory import untouched
from shared.region import Geometry, Mapping, Region
from splitserve.settings import MIB
from splitserve.tools.bench.endpoint import BenchError, Endpoint
from splitserve.tools.bench.processes import Launch, ProcessTree, until_quiet
from tests.splitserve.tools.bench import peer

BUSY_CHILD = """
import sys, time
held = b"x" * 100 * 2**20
while time.process_time() < 0.3: pass
print(flush=True)
sys.stdin.read()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def start(launch, port):
    async with Endpoint(f"http://127.0.0.1:{port}", "model", timeout_s=60) as endpoint:
        return await launch.start(endpoint)


def test_memory_and_cpu_time_include_descendants():
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", BUSY_CHILD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        tree = ProcessTree(shell.pid)
        assert 100 * MIB < tree.memory_bytes() < 150 * MIB
        assert tree.cpu_seconds() >= 0.25


def test_memory_leaves_out_the_region_and_the_kv_cache():
    region = Region.create(Geometry(blocks=1, block_rows=32, row_bytes=MIB))
    mapping = Mapping.attach(region.name)
    trees = [ProcessTree(os.getpid(), pools=pools) for pools in (False, True)]
    try:
        rows = bytearray(b"x") * 32 * MIB
        gc.collect()
        before = [tree.memory_bytes() for tree in trees]
        mapping.read([0], 0, rows)
        kv_cache = untouched((32, MIB), torch.uint8).fill_(1)
        without, within = (t.memory_bytes() - b for t, b in zip(trees, before, strict=True))
        assert without < 16 * MIB
        assert within - without == pytest.approx(len(rows) + kv_cache.nbytes, abs=4 * MIB)
    finally:
        mapping.close()
        region.close()


def test_a_launched_server_can_be_started_again_and_is_stopped(tmp_path):
    port = free_port()
    launch = Launch(shlex.join([sys.executable, peer.__file__, str(port)]), tmp_path / "log")
    try:
        trees = [asyncio.run(start(launch, port))[1] for _ in range(2)]
        assert trees[1].memory_bytes() > 0
    finally:
        launch.stop()
    for tree in trees:
        with pytest.raises(BenchError, match="has ended"):
            tree.memory_bytes()


def test_a_server_that_dies_or_a_port_that_answers_already_gives_no_start_time(tmp_path):
    launch = Launch("sh -c 'exit 3'", tmp_path / "log")
    with pytest.raises(BenchError, match="exited with status 3"):
        asyncio.run(start(launch, free_port()))
    with peer.running_peer() as other, pytest.raises(BenchError, match="answers already"):
        asyncio.run(start(launch, other.server_port))


def test_a_measurement_waits_for_a_spinning_server_but_not_for_ever(monkeypatch):
    loads = iter([[0, 0], [100, 2], [0, 0], [100, 2], [0, 0], [3, 2]])  # read before and after
    monkeypatch.setattr("psutil.cpu_percent", lambda percpu: next(loads))
    assert not asyncio.run(until_quiet(timeout_s=0.2))
    assert asyncio.run(until_quiet(timeout_s=5))
    assert next(loads, None) is None
