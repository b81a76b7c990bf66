"""The host runs ahead of the device, on a device that computes only when it is waited for."""

import dataclasses
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch
from llguidance import LLMatcher
from msgspec import structs

from decoder_service.models.transformer import Transformer
from decoder_service.worker import rank
from decoder_service.worker.messages import MemoryState
from decoder_service.worker.sampling.sampler import Sampler
from decoder_service.worker.step import LaunchedStep
from shared.region import Geometry, Region
from tests.support.families import seeded_checkpoint
from tests.support.late_gpu import LateGpu, trust_graphs
from tests.support.ranks import Job, generate, prompt, ranks, with_guesses, write
from tests.support.token_options import WholeSpec

SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 20, "kv_cache_tokens": 20 * 256}
STEPS = 7  # three of the longest prompt, and four more
OPTIONS = [
    {},
    {"temperature": 0.8, "seed": 3},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": -1.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"logit_bias": ((7, 9.0), (8, 8.5)), "bad_words": ((7, 7), (8,))},
    {"logit_bias": ((7, 30.0),), "no_repeat_ngram_size": 2},
    {"logit_bias": ((7, 30.0),), "min_tokens": 3, "end_tokens": (7,)},
    {"logprobs": 5, "temperature": 1.0},
    {"prompt_logprobs": 2},
]
JOBS = [
    Job(prompt(index, 1 + index), 5, WholeSpec(digests=True, **options))
    for index, options in enumerate(OPTIONS)
]
GRAMMAR = Job(prompt(1, 9), 5, WholeSpec(grammar=LLMatcher.grammar_from_regex("(ab|c[0-9]){9}")))


class Paced:
    """Keeps two steps in flight, and lets the device finish the last by itself."""

    depth = 2

    def __init__(self, running, device, timed):
        self._running, self._device, self._timed, self._in_flight = running, device, timed, 0
        self.register, self.paging = running.register, running.paging

    def submit(self, plan):
        self._in_flight += 1
        self._running.submit(structs.replace(plan, timed=self._timed))

    def result(self):
        if self._in_flight == 1:
            self._device.left_alone.set()
        result = self._running.result()
        self._device.left_alone.clear()
        self._in_flight -= 1
        return result


@pytest.fixture
def on_late_gpu(tiny, monkeypatch):
    @contextmanager
    def start(timed=False, folder=tiny, **options):
        device, launch = LateGpu(), rank.Rank.launch

        def log(kind, name, entry):
            real = getattr(kind, name)

            def logged(*arguments, **options):
                result = real(*arguments, **options)
                if device.queueing:
                    device.log.append(f"{entry} {device.step}")
                return result

            patch.setattr(kind, name, logged)

        def launching(self, plan, collect):
            return device.launching(partial(launch, self, plan, collect), plan)

        with monkeypatch.context() as patch:
            trust_graphs(patch)
            patch.setattr(rank, "open_device", lambda _: device)
            patch.setattr(rank, "load_ops", lambda _: device.ops)
            patch.setattr(rank.Rank, "launch", launching)
            log(Transformer, "forward", "forward")
            log(Sampler, "launch", "sample")
            with ranks(folder, **SMALL, **options) as running:
                yield Paced(running, device, timed), device

    return start


def on_cpu(tiny, jobs, **options):
    with ranks(tiny, **SMALL, **options) as running:
        return generate(running, jobs, chunk_size=4)


def overlapped(*order, steps=STEPS):
    """The log of a rank that does these in each step but the first."""
    later = [entry.format(n=n, before=n - 1) for n in range(1, steps) for entry in order]
    return ["forward 0", "sample 0", *later]


AHEAD = overlapped("forward {n}", "sample {n}", "wait for {before}")


@pytest.mark.parametrize("timed", [False, True], ids=["", "traced"])
def test_the_only_wait_is_for_a_step_after_the_next_one_is_launched(tiny, on_late_gpu, timed):
    with closing(Region.create(Geometry(8, 4, 144 * 4))) as region:
        item = write(region, 1, (6, 1), torch.randn(6, 144))
        jobs = [*JOBS, Job(prompt(3, 9), 5, item=item, item_at=2)]
        with on_late_gpu(timed, segment=region.name) as (running, device):
            answers = generate(running, jobs, chunk_size=4)
        assert answers == on_cpu(tiny, jobs, segment=region.name)
    assert device.log == AHEAD
    assert device.replays == STEPS


@pytest.mark.ci
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_text"])
def test_windows_and_states_replay_as_graphs_and_add_no_wait(on_late_gpu, family):
    folder = seeded_checkpoint(family)
    with on_late_gpu(folder=folder) as (running, device):
        assert running.paging.sliding
        answers = generate(running, JOBS, chunk_size=4)
    assert answers == on_cpu(folder, JOBS) and answers[0] != answers[1]
    assert (device.log, device.replays) == (AHEAD, STEPS)


def test_a_grammars_sampling_follows_that_wait(tiny, on_late_gpu):
    with on_late_gpu() as (running, device):
        answers = generate(running, [*JOBS, GRAMMAR], chunk_size=4)
    assert answers == on_cpu(tiny, [*JOBS, GRAMMAR])
    assert not any(error for *_, error in answers[-1].samples)
    # Its prompt ends in step 2.
    assert (
        device.log == AHEAD[:5] + overlapped("forward {n}", "wait for {before}", "sample {n}")[5:]
    )


def test_steps_with_drafts_replay_as_graphs_and_add_no_wait(tiny, on_late_gpu):
    jobs = [dataclasses.replace(job, count=12) for job in JOBS[:7]]
    expected = on_cpu(tiny, jobs)
    # The last drafts nothing and outlasts the others, so there is always a step to launch ahead.
    jobs = [*with_guesses(jobs, expected), Job(prompt(1, 1), 16)]
    with on_late_gpu() as (running, device):
        *answers, _ = generate(running, jobs, chunk_size=4)
    assert answers == expected
    assert all({(4, 3), (4, 0), (2, 2)} <= set(answer.checks) for answer in answers)
    assert device.log == overlapped("forward {n}", "sample {n}", "wait for {before}", steps=16)
    assert device.replays == 16


def test_a_read_of_the_device_in_a_launch_shows_as_a_wait(on_late_gpu, monkeypatch):
    logits = Transformer.logits
    monkeypatch.setattr(Transformer, "logits", lambda self, rows: logits(self, rows + 0))
    with on_late_gpu() as (running, device):
        generate(running, JOBS, chunk_size=4)
    assert device.log[:2] == ["forward 0", "wait for aten.add.Tensor"]


def test_a_collection_that_does_not_wait_gets_no_tokens(on_late_gpu, monkeypatch):
    seal = LaunchedStep.seal

    def seal_with_an_earlier_event(step):
        seal(step)
        step.event.synchronize = lambda: None

    monkeypatch.setattr(LaunchedStep, "seal", seal_with_an_earlier_event)
    with on_late_gpu() as (running, _):
        [answer] = generate(running, [Job(prompt(1, 3), 3)])
    assert answer.tokens[:2] == (-9, -9)


@pytest.mark.parametrize("weights", ["host", "disk"])
def test_graphs_are_captured_again_after_a_wake(tiny, on_late_gpu, weights):
    with on_late_gpu() as (paced, device):
        paced._running.ask(MemoryState(weights, kv_cache=False))
        paced._running.ask(MemoryState())
        answers = generate(paced, JOBS, chunk_size=4)
    assert answers == on_cpu(tiny, JOBS) and device.replays == STEPS


def test_enforce_eager_pads_and_captures_nothing(tiny, on_late_gpu):
    with on_late_gpu(enforce_eager=True) as (running, device):
        answers = generate(running, JOBS, chunk_size=4)
    assert answers == on_cpu(tiny, JOBS) and (device.replays, device.log) == (0, AHEAD)
