"""Plans by hand, on a clock that the test sets."""

from types import SimpleNamespace

import pytest

from decoder_service.plan import Chunk, NewSequence, Plan, Sample, SamplerSpec
from decoder_service.scheduler.sequence import Sequence
from decoder_service.telemetry import steps
from decoder_service.telemetry.steps import Pace, StepMeter
from shared.telemetry.metrics import Metrics
from tests.support.telemetry import Scrape


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(steps, "time", clock)
    return clock


def plan(step, slot, start, count, opens=0):
    opened = (NewSequence(slot, (0,) * opens, opens, SamplerSpec()),) if opens else ()
    return Plan(step, opens=opened, chunks=(Chunk(slot, start, count, True),))


def test_steps_sent_ahead_lost_or_empty_and_prompts_in_the_steps_between(clock):
    meter = StepMeter(metrics := Metrics("tiny"))
    stream = Sequence((0,) * 4, 99, slot=0)

    def returns(step, at, *sampled):
        clock.now = at
        meter.returned(step, [(sequence, None) for sequence in sampled])

    meter.planned(plan(1, 0, 0, 4, opens=4))
    returns(1, 1.0, stream)
    pace = meter.follow(stream)
    meter.planned(plan(2, 1, 0, 30, opens=31))  # another's prompt, in another microbatch
    meter.planned(plan(3, 0, 4, 1))
    meter.planned(plan(4, 1, 30, 1))
    meter.planned(plan(5, 0, 5, 1))
    returns(2, 3.0)
    returns(3, 3.5, stream)
    returns(4, 4.0)
    clock.now = 10.0  # step 5 is lost, and the stream is computed again
    meter.planned(plan(6, 0, 0, 6, opens=6))
    meter.planned(Plan(7, closes=(1,)))
    returns(6, 11.0, stream)
    returns(7, 12.0)

    assert pace == Pace(steps=2, longest_gap_s=7.5, other_prompt_tokens=31)
    scrape = Scrape(metrics.render().decode())
    totals = {
        name: (scrape(f"splitserve_{name}_count"), scrape(f"splitserve_{name}_sum"))
        for name in (
            "step_duration_seconds",
            "iteration_tokens_total",
            "inter_token_latency_seconds",
        )
    }
    assert list(totals.values()) == [(5, 1 + 2 + 0.5 + 0.5 + 1), (5, 42), (2, 2.5 + 7.5)]
    meter.forget(stream)
    assert not meter._sampled_at and not meter._followed


def test_drafts_are_counted_for_the_server_and_for_a_stream(clock):
    meter = StepMeter(metrics := Metrics("tiny"))
    lucky, unlucky = Sequence((0,), 99), Sequence((0,), 99)
    meter.planned(Plan(1, opens=plan(1, 0, 0, 1, 1).opens, chunks=(Chunk(0, 0, 1, True),)))
    meter.returned(1, [(lucky, Sample(0, 5))])
    pace = meter.follow(lucky)
    chunks = [Chunk(slot, 1, 4, True, drafts=(5, 5, 5)) for slot in range(3)]  # one has ended
    opens = [NewSequence(slot, (0,), 1, SamplerSpec()) for slot in (1, 2)]
    meter.planned(Plan(2, opens=tuple(opens), chunks=tuple(chunks)))
    clock.now = 1.0
    meter.returned(2, [*[(lucky, Sample(0, 5))] * 3, (unlucky, Sample(1, 6))])

    assert pace == Pace(steps=1, longest_gap_s=1.0, draft_tokens=3, accepted_tokens=2)
    scrape = Scrape(metrics.render().decode())
    names = "drafts", "draft_tokens", "accepted_tokens"
    assert [scrape(f"splitserve_spec_decode_num_{name}_total") for name in names] == [2, 6, 2]
    assert scrape("splitserve_inter_token_latency_seconds_count") == 3
