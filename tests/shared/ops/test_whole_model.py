"""The tiny model, tower and decoder, through the Triton kernels and through the reference."""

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
