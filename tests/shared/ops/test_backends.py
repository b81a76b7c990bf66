"""Choosing a backend, replaying, and what the C backend does with threads, memory and misuse."""

import gc
import os
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import shared.ops
from shared.ops import AttentionMetadata, Routing, backends, load_ops
from shared.ops.library import Library

CPU = torch.device("cpu")


@pytest.fixture
def native():
    ops = load_ops(CPU, backends()[0])
    ops.set_threads(3)
    return ops


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def workers():
    tasks = Path("/proc/self/task")
    return [task for task in tasks.iterdir() if name_of(task) == "splitserve-ops"]


def name_of(task):
    try:
        return (task / "comm").read_text().strip()
    except OSError:  # a thread of some other test has just ended
        return None


def test_the_c_kernels_were_built_and_are_the_default(monkeypatch):
    monkeypatch.delenv("SPLITSERVE_KERNELS", raising=False)
    assert backends()[-2:] == ["portable", "reference"]
    assert load_ops(CPU).name == backends()[0]


def test_the_environment_picks_the_backend(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_KERNELS", "portable")
    assert load_ops(CPU).name == "portable"
    monkeypatch.setenv("SPLITSERVE_KERNELS", "sse9")
    with pytest.raises(ValueError, match=r"'sse9'.*portable, reference"):
        load_ops(CPU)


def test_without_the_library_the_reference_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.delenv("SPLITSERVE_KERNELS", raising=False)
    monkeypatch.setattr(shared.ops, "_library", lambda: None)
    assert load_ops(CPU).name == "reference"
    assert "slower" in caplog.text


def test_a_replay_reads_inputs_and_positions_anew(ops):
    weight, cache = ops.pack(torch.randn(48, 16)), ops.new_kv(2, 1, 16, torch.float32)
    x, qkv, out = torch.zeros(1, 16), torch.empty(1, 48), torch.zeros(1, 16)
    position, heads = ints(0), ints(0)
    rows, (q, k, v) = AttentionMetadata(ints([1, 0]), ints(0), position, position), qkv.chunk(3, 1)

    def step():
        ops.linear(x, weight, qkv)
        ops.write_kv(k, v, cache, rows)
        ops.attention(q, cache, rows, out, 0.1, heads)

    def decode(run, tokens):
        outs = []
        for i, token in enumerate(tokens):
            x[0], position[0] = token, i
            run()
            outs.append(out.clone())
        return torch.cat(outs)

    out.fill_(5)
    replay, tokens = ops.capture(step), torch.randn(20, 16)
    assert out.eq(5).all()
    assert torch.equal(decode(replay, tokens), decode(step, tokens))
    assert not torch.equal(decode(replay, tokens.flip(0)), decode(step, tokens))


def test_a_replay_keeps_its_tensors_alive(native):
    inputs, out = [torch.ones(1, 4)], torch.empty(1, 4)
    alive = weakref.ref(inputs[0])
    replay = native.capture(lambda: native.norm(inputs.pop(), torch.ones(4), out, 1e-5))
    assert alive() is not None
    del replay
    assert alive() is None


@pytest.mark.parametrize(
    "x", [torch.ones(2, 7), torch.ones(3, 8), torch.ones(2, 8).double(), torch.ones(8, 2).T]
)
def test_a_tensor_of_the_wrong_form_is_refused(native, x):
    with pytest.raises(ValueError, match=r"Expected torch\.float32"):
        native.linear(x, native.pack(torch.ones(4, 8)), torch.empty(2, 4))


@pytest.mark.parametrize(
    ("slot", "position"), [(1, 0), (-2, 0), (0, -1), (0, 16), (0, 32), (0, 48)]
)
def test_an_index_outside_the_cache_is_refused(native, slot, position):
    """Slot -1 is no index: it marks padding."""
    cache, x = native.new_kv(2, 1, 8, torch.float32), torch.ones(1, 8)
    rows = AttentionMetadata(ints([0, 2, -1]), ints(slot), ints(position), ints(position))
    with pytest.raises(IndexError):
        native.write_kv(x, x, cache, rows)
    with pytest.raises(IndexError):
        native.attention(x, cache, rows, x.clone(), 1.0, ints(0))
    assert not cache.data.any()


@pytest.mark.parametrize(
    ("order", "counts"), [((0, 2), (1, 1)), ((-1, 0), (1, 1)), ((0, 1), (2, 1)), ((0, 1), (3, -1))]
)
def test_a_routing_that_names_other_pairs_than_there_are_is_refused(native, order, counts):
    routing = Routing(ints(0, 1)[None], torch.ones(1, 2), ints(*order), ints(*counts))
    weight = native.pack_experts(torch.ones(2, 4, 8))
    with pytest.raises(IndexError):
        native.grouped_linear(torch.ones(1, 8), weight, routing, torch.empty(2, 4))


def test_callers_on_several_threads_get_their_own_results(native):
    weight, inputs = native.pack(torch.randn(300, 64)), torch.randn(400, 3, 64)

    def multiply(x):
        out = torch.empty(3, 300)
        native.linear(x, weight, out)
        return out

    with ThreadPoolExecutor(4) as threads:
        together = torch.stack(list(threads.map(multiply, inputs)))
    assert torch.equal(together, torch.stack([multiply(x) for x in inputs]))
    assert not torch.equal(together[0], together[1])


def test_the_callers_float_mode_is_neither_used_nor_changed(native):
    x, out = torch.full((1, 1), 1e-20), torch.empty(1, 1)
    native.linear(x, native.pack(x), out)
    assert out == 0
    assert x * x > 0


def test_idle_workers_sleep(native):
    native.pack(torch.ones(256, 8))

    def all_asleep():
        states = [(task / "stat").read_text().split()[2] for task in workers()]
        return len(states) >= 2 and set(states) == {"S"}

    deadline = time.monotonic() + 30
    while not all_asleep():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_cache_takes_memory_only_when_written_and_weights_give_theirs_back(native):
    def resident_mib():
        return psutil.Process(os.getpid()).memory_info().rss / 2**20

    gc.collect()
    before = resident_mib()
    cache = native.new_kv(1 << 16, 4, 64, torch.bfloat16)  # 1 GiB
    cache.data[5000] = 1
    assert resident_mib() < before + 8
    source = torch.ones(512, 512)
    weights = [native.pack(source) for _ in range(40)]
    assert resident_mib() > before + 32
    del weights
    assert resident_mib() < before + 8


def test_a_library_that_was_built_from_other_source_is_refused(tmp_path):
    folder = shutil.copytree(Path(shared.ops.__file__).parent, tmp_path / "ops")
    assert Library.installed(folder).instruction_sets == Library.installed().instruction_sets
    with (folder / "csrc" / "tile.h").open("a") as file:
        file.write("\n")
    with pytest.raises(ValueError, match="built from other source; install splitserve again"):
        Library.installed(folder)
