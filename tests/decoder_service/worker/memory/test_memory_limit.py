"""Both services at full load, in a cgroup that the test makes below its own."""

import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve import Client, Request, Sampling
from tests.support.pictures import picture
from tests.support.servers import start, wait_for

pytestmark = pytest.mark.long

LIMIT = 2 * 2**30
HEADS, HEAD_DIM, PROMPT_TOKENS = 9, 256, 128


@pytest.fixture
def cgroup():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controller: path for _, controller, path in lines}
    parent, limit = (
        (f"/sys/fs/cgroup/memory{own['memory']}", "memory.limit_in_bytes")
        if "memory" in own
        else (f"/sys/fs/cgroup{own['']}", "memory.max")
    )
    group = Path(parent, f"splitserve-test-{os.getpid()}")
    try:
        try:
            group.mkdir()
            (group / limit).write_text(str(LIMIT))
        except OSError as error:
            pytest.skip(f"this user cannot make a cgroup with a memory limit: {error}")
        yield group
    finally:
        if group.exists():
            wait_for(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()


@pytest.fixture
def wide_heads(tiny, tmp_path):
    """A token takes 72 KiB of KV cache, so that seconds of work fill a GiB."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"].update(head_dim=HEAD_DIM, num_key_value_heads=HEADS)
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if "text_model" in name and "self_attn" in name:
            shape = (144, HEADS * HEAD_DIM) if "o_proj" in name else (HEADS * HEAD_DIM, 144)
            weights[name] = torch.randn(shape) / 50
    save_file(weights, folder / "model.safetensors")
    return folder


def unreclaimable(cgroup):
    sizes = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    return sum(int(sizes.get(name, 0)) for name in ("anon", "rss", "shmem"))


@pytest.mark.parametrize("pp", [1, 2])
def test_a_server_with_a_full_cache_stays_inside_its_memory_limit(wide_heads, cgroup, pp):
    def work(seed):
        tokens = tuple(random.Random(seed).choices(range(400), k=PROMPT_TOKENS))
        sampling = Sampling(max_tokens=2, logprobs=1)
        list(client.generate(Request(prompt_token_ids=tokens, sampling=sampling)))
        if seed % 16 == 0:
            client.ask("What is this?", picture(seed), max_tokens=2)

    with start("serve", wide_heads, "--grpc-port=0", "--http-port=0", f"--pp={pp}") as server:
        (cgroup / "cgroup.procs").write_text(str(server.pid))  # before it has children
        server.wait_until_listening()
        server.wait_until(server.is_ready)
        children = {child.pid for child in psutil.Process(server.pid).children(recursive=True)}
        assert children <= set(map(int, (cgroup / "cgroup.procs").read_text().split()))

        with Client(server.grpc_address) as client, ThreadPoolExecutor(64) as pool:
            capacity = client.status().kv_cache.total * 16
            jobs = [pool.submit(work, seed) for seed in range(int(1.3 * capacity / PROMPT_TOKENS))]
            peak = 0
            while not all(job.done() for job in jobs):
                peak = max(peak, unreclaimable(cgroup))
                time.sleep(0.05)
            assert [job.exception() for job in jobs if job.exception()] == []
            status = client.status()
    print(f"peak {peak / LIMIT:.0%} of the limit; {status.workers[0].memory}")
    assert status.restarts == 0 and status.kv_cache.free < 0.05 * status.kv_cache.total
    assert 0.6 * LIMIT < peak < 0.95 * LIMIT
