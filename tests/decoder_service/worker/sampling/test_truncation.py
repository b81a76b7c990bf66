"""The GPU's temperature and truncation, against the host's, which has the definitions' tests."""

import pytest
import torch

from decoder_service.plan import NewSequence, SamplerSpec
from decoder_service.worker.sampling.processing import process_logits
from decoder_service.worker.sampling.state import SamplerState
from decoder_service.worker.sampling.truncation import truncate
from decoder_service.worker.sequence import SequenceState
from shared.device import resolve
from tests.support.devices import device_under_test

SPECS = [
    SamplerSpec(**{"temperature": 1.0} | options)
    for options in (
        {"temperature": 0.0, "top_k": 3},
        {"temperature": 0.6},
        {"temperature": 1e-40},
        {"temperature": 1e40},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 10**9},
        {"top_p": 0.71},
        {"top_p": 1e-30},
        {"min_p": 0.2},
        {"min_p": 1.0},
        {"temperature": 1.7, "top_k": 12, "top_p": 0.83, "min_p": 0.05},
    )
]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return resolve(device_under_test() if request.param == "gpu" else "cpu")


@pytest.fixture(params=[24, 50001])
def logits(request):
    """In quarters, so that many are equal."""
    random = torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(len(SPECS), request.param, generator=random)).round() / 4
    logits[:, 3] = -torch.inf
    return logits


def shaped(logits, specs, place):
    logits = logits.to(place, copy=True)
    truncate(logits, specs)
    return logits.cpu()


def test_rows_come_out_as_on_the_host(logits, place):
    expected = logits.clone()
    for row, spec in zip(expected.numpy(), SPECS, strict=True):
        process_logits(
            row, SamplerState(SequenceState(NewSequence(0, (1,), 1, spec), 2), spec, None)
        )
    assert torch.equal(shaped(logits, SPECS, place), expected)
    assert (expected != logits).any(1).tolist() == [spec.temperature > 0 for spec in SPECS]


def test_a_row_has_the_same_bits_alone_and_among_others(logits, place):
    logits += torch.rand(logits.shape)
    together = shaped(logits, SPECS, place)
    for index, spec in enumerate(SPECS):
        assert torch.equal(shaped(logits[index, None], [spec], place)[0], together[index])
    assert not torch.equal(shaped(logits, SPECS[::-1], place), together)


def test_a_row_that_forbids_every_token_stays_so(place):
    logits = torch.full((len(SPECS), 24), -torch.inf)
    assert torch.equal(shaped(logits, SPECS, place), logits)
