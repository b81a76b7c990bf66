"""The tiny model, tower and decoder, through the Triton kernels and through the reference."""

import os
import subprocess
import sys

import pytest
import torch

from decoder_service.models.transformer import Transformer
from decoder_service.plan import SamplerSpec
from encoder_service.model import EncoderModel
from shared.device.cpu import CpuDevice
from shared.model.checkpoint import Checkpoint
from shared.model.layout import MediaItem
from splitserve.settings import EncoderSettings
from tests.support.devices import INTERPRETED, device_under_test
from tests.support.families import seeded_checkpoint
from tests.support.late_gpu import trust_graphs
from tests.support.pictures import picture
from tests.support.ranks import Job, generate, prompt, ranks

VOCABULARY = 450
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "kv_cache_tokens": 768}
JOBS = [
    Job(prompt(1, 18), 2, SamplerSpec(logprobs=VOCABULARY)),
    Job(prompt(2, 2), 2, SamplerSpec(logprobs=VOCABULARY, temperature=0.8, seed=5)),
]


@pytest.fixture(params=["triton" if INTERPRETED else pytest.param("gpu", marks=pytest.mark.gpu)])
def both(request, monkeypatch):
    """Calls `compute(device)` on Triton and on the reference."""

    def results(compute):
        if INTERPRETED:
            monkeypatch.setenv("SPLITSERVE_KERNELS", "triton")
        ours = compute("cpu" if INTERPRETED else device_under_test())
        monkeypatch.setenv("SPLITSERVE_KERNELS", "reference")
        return ours, compute("cpu")

    return results


def assert_close_but_not_the_same(ours, reference):
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=0)
    assert not torch.equal(ours, reference)  # or both came from one backend
    assert (ours[1:] - reference[:-1]).abs().max() > 0.1


def test_the_decoder_gives_the_references_tokens_and_log_probabilities(tiny, both):
    def samples(device):
        with ranks(tiny, device=device, **SMALL) as running:
            answers = generate(running, JOBS, chunk_size=14)
        scores = [sorted(score.top) for answer in answers for _, score, _, _ in answer.samples]
        return [answer.tokens for answer in answers], torch.tensor(scores)[:, :, 1]

    (tokens, logprobs), (expected_tokens, expected_logprobs) = both(samples)
    assert tokens == expected_tokens
    assert_close_but_not_the_same(logprobs, expected_logprobs)


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[pytest.mark.long] * INTERPRETED) for f in ("gemma3", "qwen3_5_text")],
)
def test_so_it_does_with_windows_and_states_in_one_pool(both, monkeypatch, family):
    for module in "models.cache.layout", "worker.states":  # so that a short prompt saves a state
        monkeypatch.setattr(f"decoder_service.{module}.STATE_TOKENS", 16)
    job = Job(prompt(1, 18), 2, SamplerSpec(logprobs=0, prompt_logprobs=0))

    def logprobs(device):
        with ranks(seeded_checkpoint(family), device=device, **SMALL) as running:
            assert running.paging.sliding
            [answer] = generate(running, [job], chunk_size=14)
        scores = answer.prompt_scores + [score for _, score, _, _ in answer.samples]
        return torch.tensor([score.logprob for score in scores])

    assert_close_but_not_the_same(*both(logprobs))


@pytest.mark.long
@pytest.mark.skipif(INTERPRETED, reason="it starts the interpreter")
def test_the_interpreter_runs_that_too():
    command = sys.executable, "-m", "pytest", "-m", "long", "-k", "one_pool", __file__
    env = os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0 and "2 passed" in run.stdout, run.stdout[-6000:]


@pytest.mark.parametrize(
    "placement", [{}] if INTERPRETED else [{}, {"pp": 2, "tp": 2}], ids=lambda p: str(p or "")
)
def test_padded_steps_equal_unpadded_ones_bit_for_bit(tiny, monkeypatch, placement):
    if INTERPRETED:
        monkeypatch.setenv("SPLITSERVE_KERNELS", "triton")
    jobs = [Job(prompt(n, 1 + 2 * n), 2, SamplerSpec(digests=True)) for n in range(3)]
    trust_graphs(monkeypatch)
    sizes, forward = [], Transformer.forward
    monkeypatch.setattr(
        Transformer, "forward", lambda *a, **k: sizes.append(a[1]) or forward(*a, **k)
    )

    def answers(padded):
        monkeypatch.setattr(CpuDevice, "captures_graphs", padded)
        with ranks(tiny, **SMALL, **placement) as running:
            sizes.clear()
            return generate(running, jobs), set(sizes)

    (padded, padded_sizes), (plain, plain_sizes) = answers(True), answers(False)
    assert (padded_sizes, plain_sizes) == ({16, 4}, {9, 3})
    assert padded == plain and padded[0] != plain[1]


def test_the_tower_gives_the_references_rows(tiny, both):
    def rows(device):
        model = EncoderModel.load(Checkpoint(tiny), EncoderSettings(device=device, dtype="float32"))
        [tile] = model.adapter.prepare(MediaItem("image", picture(0), True, {}))
        return model.adapter.compute(tile).cpu()

    assert_close_but_not_the_same(*both(rows))
