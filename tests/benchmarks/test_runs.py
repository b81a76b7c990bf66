"""Every benchmark runs to its end at a tiny size, by the command that a person would type."""

import asyncio
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import growth
from splitserve.tools.bench.endpoint import Endpoint
from splitserve.tools.bench.inputs import FreshInputs
from tests.splitserve.tools.bench.peer import running_peer
from tests.support.bench_results import results_of
from tests.support.families import seeded_checkpoint

FOLDER = Path(__file__).parents[2] / "benchmarks"
BENCHMARKS = sorted(path.stem for path in FOLDER.glob("*.py") if "__main__" in path.read_text())

_TINY = "--model {tiny} --rounds 1"
_TEXT = "--model {text} --rounds 1"  # needs no encoder
# The arguments, and a pattern for the last figures that it prints.
TINY_RUNS = {
    "async_scheduling": (f"single {_TEXT} --settle 0", r"single, --no-async.*: [\d.]+x"),
    "choices": (f"{_TEXT} --tokens 40 --choices 2", r"ratio: \d"),
    "divergence": ("--model {text} --tokens 80", r"int8, with \w+: KL 0\.0"),
    "engine": ("--streams 2 --seconds 0.2", r"gRPC, 2 streams: [\d.]+ µs a token"),
    "generate": (f"{_TINY} --tokens 2", r"float32: .* splitserve is [\d.]+x"),
    "gpu": ("--size tiny --device cpu --rounds 1", r"(?s)(: [\d.]+, target .*){5}"),
    "growth": ("streams --model {text} --scale 0.02", r"streams: [\d.]+x the work in \d"),
    "handover": ("--rounds 1", r"100 MB, gRPC message: \d"),
    "heavy_requests": ("--rounds 1 --scale 0.0001", r"died: none.\nWithin 3x"),
    "int8": (f"{_TINY} --settle 0 --peer {{peer}}", r"single: [\d.]+x Q8_0.*\n.*x bfloat16"),
    "kernels": ("--rounds 1 --threads 1", r"torch-read +\d"),
    "products": ("--layers 1 --rounds 1 --rows 2", r"zero points +\d"),
    "quantized": (f"{_TINY} --tokens 2 --group-size 16", r"zero points: [\d.]+ MiB"),
    "rank": ("--streams 2 --rounds 1", r"2 streams, top-p.*\d ms a step"),
    "scheduling": ("--running 4 --steps 10", r"99th percentile \d"),
    # Seeded weights copy nothing, and it must say so.
    "speculation": (f"{_TEXT} --settle 0 --tokens 4", r"(?s)did not copy.*prose, batch: [\d.]+x"),
    "splits": (f"prefill {_TEXT} --settle 0 --tokens 200", r"prefill, --pcp 2: [\d.]+x"),
    "targets": ("{results}", r"peers, single: 1.3x fast, target at least 1.25: met"),
    "updates": (_TEXT, r"ratio: \d"),
}


def test_every_benchmark_in_the_folder_has_a_tiny_run():
    assert sorted(TINY_RUNS) == BENCHMARKS


@pytest.fixture
def run(monkeypatch, capsys):
    """As `python -m` would, but in this process: the imports would take longer than the run."""

    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        monkeypatch.delitem(sys.modules, f"benchmarks.{name}", raising=False)
        try:
            runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
        except SystemExit as end:
            assert end.code in (0, 1), capsys.readouterr()  # 1: a target that this size misses
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.mark.ci
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_runs_at_a_tiny_size(name, run, tiny, tmp_path):
    arguments, figures = TINY_RUNS[name]
    results_of(("ours", "single", 65), ("fast", "single", 50)).save(tmp_path / "results.json")
    with running_peer() as peer:
        places = {"tiny": tiny, "text": seeded_checkpoint("llama"), "peer": peer.url}
        words = [word.format(**places, results=tmp_path) for word in arguments.split()]
        assert re.search(figures, printed := run(name, words)), printed


@pytest.mark.ci
@pytest.mark.parametrize("case", growth.CASES)
def test_every_load_of_growth_is_served(case, server, tiny):
    """On the shared server: the command would start one for each."""

    async def work(size):
        async with Endpoint(server.http_url, str(tiny)) as endpoint:
            return await growth.CASES[case][0](endpoint, FreshInputs(case), size)

    assert asyncio.run(work(3)) > asyncio.run(work(1))
