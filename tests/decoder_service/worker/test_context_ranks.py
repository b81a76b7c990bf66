"""Context ranks divide a step's prompt rows, and answer with the bits of one rank."""

import threading
from collections import defaultdict
from functools import partial

import pytest

from decoder_service.models.transformer import Transformer
from decoder_service.plan import SamplerSpec
from decoder_service.worker import rank
from decoder_service.worker.distributed.transport import Transport
from decoder_service.worker.messages import LoadWeights, MemoryState
from tests.support.late_gpu import LateGpu, trust_graphs
from tests.support.ranks import Job, generate, prompt, ranks, starts
from tests.support.updates import trained

SCORED = SamplerSpec(temperature=1.0, logprobs=2, prompt_logprobs=1, digests=True)
JOBS = [Job(prompt(length, length), 4, SCORED) for length in (1, 5, 38, 131)]
CHUNK = 53


@pytest.fixture(scope="module")
def expected(tiny):
    with ranks(tiny) as running:
        return generate(running, JOBS)


@pytest.mark.parametrize(
    "flags",
    [
        {"pcp": 2},
        {"pcp": 3, "async_scheduling": False},
        pytest.param({"pcp": 2, "pp": 2, "tp": 2}, marks=pytest.mark.ci),
    ],
    ids=str,
)
def test_they_change_no_bit(tiny, expected, flags):
    with ranks(tiny, **flags) as running:
        assert generate(running, JOBS, CHUNK) == expected


def test_control_without_the_others_keys_only_undivided_prompts_keep_their_bits(
    tiny, expected, monkeypatch
):
    monkeypatch.setattr(Transport, "gather_rows", lambda _, parts, own: parts.zero_())
    with ranks(tiny, pcp=2) as running:
        answers = [generate(running, [job])[0] for job in JOBS]
    assert [a == b for a, b in zip(answers, expected, strict=True)] == [True, True, False, False]


def test_each_computes_its_share_and_only_divided_steps_gather(tiny, monkeypatch):
    log, forward, gather = defaultdict(list), Transformer.forward, Transport.gather_rows

    def note(entry):
        log[threading.current_thread().name].append(entry)

    with ranks(tiny, pcp=2) as running:
        monkeypatch.setattr(Transformer, "forward", lambda *a, **k: note(a[1]) or forward(*a, **k))
        monkeypatch.setattr(Transport, "gather_rows", lambda *a: note("gather") or gather(*a))
        generate(running, [Job(prompt(1, 103), 3)], chunk_size=64)
    layers = ["gather"] * 4
    assert list(log.values()) == [[32, *layers, 18 + 3, *layers, 1, 1]] * 2


def test_they_wake_and_take_new_weights(tiny, expected, tmp_path):
    folder = trained(tmp_path, "text")
    with ranks(folder) as running:
        updated = generate(running, JOBS)
    [config] = starts(folder)
    with ranks(tiny, pcp=2) as running:
        running.ask(MemoryState("disk", kv_cache=False))
        running.ask(MemoryState())
        assert generate(running, JOBS) == expected
        running.ask(LoadWeights(str(folder), config.spec, config.eos_tokens, new_tokenizer=False))
        assert generate(running, JOBS) == updated != expected


@pytest.mark.ci
def test_divided_steps_replay_as_graphs_on_devices_that_run_late(tiny, expected, monkeypatch):
    """A gather waits for the device, as the copy to a staging buffer would."""
    own, devices = threading.local(), []
    launch, gather = rank.Rank.launch, Transport.gather_rows

    def open_device(_):
        own.device = LateGpu()
        own.device.left_alone.set()
        devices.append(own.device)
        return own.device

    def gather_late(*arguments):
        own.device.synchronize()
        own.device.queueing = False
        gather(*arguments)
        own.device.queueing = True

    trust_graphs(monkeypatch)
    monkeypatch.setattr(rank, "open_device", open_device)
    monkeypatch.setattr(rank, "load_ops", lambda _: own.device.ops)
    monkeypatch.setattr(Transport, "gather_rows", gather_late)
    monkeypatch.setattr(
        rank.Rank, "launch", lambda *a: own.device.launching(partial(launch, *a), a[1])
    )
    with ranks(tiny, pcp=2, max_num_batched_tokens=100, max_num_seqs=4) as running:
        assert generate(running, JOBS, CHUNK) == expected
    # The four layers' gathers cut each of three divided steps into five graphs. Three only decode.
    assert [device.replays for device in devices] == [3 * 5 + 3] * 2
