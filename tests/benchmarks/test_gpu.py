"""The GPU benchmark, on the CPU: its yardsticks do the model's work."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from benchmarks import gpu
from benchmarks.gpu_limits import LibraryStep
from tests.support.sized_models import TINY, sized_config

pytestmark = pytest.mark.ci


def model_of(size, device):
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(sized_config(size), dtype=torch.bfloat16)
    return model.requires_grad_(False)


def flop(work):
    """Of products and attention, which the plain backend spells as products."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("size", "parameters", "step_gb"), [("2B", 2.13e9, 3.44), ("8B", 8.77e9, 15.14)]
)
def test_the_sizes_are_the_published_ones(size, parameters, step_gb):
    model = model_of(size, "meta")
    assert model.num_parameters() == pytest.approx(parameters, abs=5e6)
    assert LibraryStep(model).bytes_read(context=0) / 1e9 == pytest.approx(step_gb, abs=0.005)


def test_the_library_step_does_the_work_of_transformers_and_leaves_its_answers_alone():
    model, prompt = model_of(TINY, "cpu"), torch.arange(60).view(3, 20)
    before = model(prompt)
    step = LibraryStep(model)
    assert torch.equal(model(prompt).logits, before.logits)
    prefill = flop(lambda: model(prompt[:1], logits_to_keep=1))
    decode = flop(lambda: model(prompt[:, :1], past_key_values=before.past_key_values))
    # transformers also finds its rotary angles with a product.
    assert flop(step.prefill(20)) == pytest.approx(prefill, rel=1e-3)
    assert flop(step.decode(3, context=21)) == pytest.approx(decode, rel=1e-3)
    assert flop(step.decode(3, context=20)) != pytest.approx(decode, rel=1e-3)


@pytest.mark.parametrize(
    ("unit", "line"), [("tokens/s", "2.00, target 1.50: met"), ("ms", "0.50, target 1.50: missed")]
)
def test_a_ratio_above_one_is_our_lead(capsys, unit, line):
    gpu.compare("Work", unit, 1.5, 5, ours=lambda n: 20 if n else 0, theirs=lambda _: 10)
    assert (
        capsys.readouterr().out
        == f"Work: {line}\n    {unit}: ours 20 (20 to 20), theirs 10 (10 to 10)\n"
    )
