from splitserve.protocol.records import StepDigest
from splitserve.tools.verify import Difference, Transcript, earliest, first_difference


def trace(logits="aaa", distributions="aaa", tokens=(1, 1, 1), prompt=(5,)):
    return Transcript(prompt, tokens, tuple(map(StepDigest, logits, distributions)))


def test_the_first_step_and_in_it_the_first_stage_is_the_cause():
    assert first_difference(trace(), trace()) is None
    assert first_difference(trace(), trace("aab", "aab", (1, 1, 2))) == Difference(3, "model")
    assert first_difference(trace(), trace("aab", "abb", (1, 2, 2))) == Difference(
        2, "logit processing"
    )
    assert first_difference(trace(), trace("aab", "aab", (1, 2, 2))) == Difference(2, "sampler")
    assert first_difference(trace(), trace("bbb", prompt=(6,))) == Difference(1, "prompt")


def test_of_several_runs_the_earliest_difference_counts():
    assert earliest(trace(), [trace(), trace("aab"), trace("abb")]) == Difference(2, "model")
