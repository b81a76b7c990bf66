"""What only CUDA itself can tell of a step."""

import pytest
import torch

from decoder_service.plan import SamplerSpec
from tests.support.ranks import Job, generate, prompt, ranks, with_guesses

pytestmark = pytest.mark.gpu


def test_no_operation_of_a_step_waits_for_the_device(tiny, device_name):
    if device_name == "cpu":
        pytest.skip("only CUDA reports its waits")
    spec = SamplerSpec(temperature=1, top_p=0.9, presence_penalty=1, logprobs=2, prompt_logprobs=1)
    with ranks(tiny, device=device_name) as running:
        torch.cuda.set_sync_debug_mode("error")  # which ends the rank; an event's wait is exempt
        try:
            answers = generate(running, [Job(prompt(1, 40), 20, spec), Job(prompt(2, 3), 20)])
            with pytest.raises(RuntimeError, match="synchroniz"):
                torch.ones(1, device=device_name).item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [len(answer.tokens) for answer in answers] == [20, 20]


def test_a_step_with_drafts_changes_no_bit_and_waits_for_nothing(tiny, device_name):
    sampled = SamplerSpec(temperature=1, top_p=0.9, frequency_penalty=-1, logprobs=2, digests=True)
    greedy = SamplerSpec(no_repeat_ngram_size=2, digests=True)
    jobs = [Job(prompt(1, 40), 20, sampled), Job(prompt(2, 3), 20, greedy)]
    set_mode = torch.cuda.set_sync_debug_mode if device_name != "cpu" else lambda _: None
    with ranks(tiny, device=device_name) as running:
        expected = generate(running, jobs)
        set_mode("error")
        try:
            answers = generate(running, with_guesses(jobs, expected))
        finally:
            set_mode("default")
    assert answers == expected
    assert all({(4, 0), (4, 3), (4, 4)} <= set(answer.checks) for answer in answers)
