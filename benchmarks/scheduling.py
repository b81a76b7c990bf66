"""The scheduler's time for a step of 256 running requests: one plan and one result.

python -m benchmarks.scheduling
"""

import random
import statistics
import time

import typer

from decoder_service.plan import Sample, StepResult
from decoder_service.scheduler.blocks import BlockPool
from decoder_service.scheduler.drafts import DraftLimits
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.scheduler.sequence import Sequence
from decoder_service.startup import GPU_ROWS_AT_FULL_RATE
from shared.model.paging import pages_for
from shared.region import Geometry, Region
from splitserve.settings import DecoderSettings

VOCABULARY = 49_280


def step_times_ms(region: Region, running: int, steps: int) -> list[float]:
    """With one step always in flight, as under async scheduling. No token is worth a draft."""
    generator = random.Random(0)
    max_length = 2 * steps + 1024
    limits = SchedulerLimits(
        step_tokens=2 * running,
        sequences=running,
        kv_pages=running * pages_for(max_length),
        drafts=DraftLimits(tokens=DecoderSettings.speculate, full_rate_rows=GPU_ROWS_AT_FULL_RATE),
    )
    scheduler = Scheduler(limits, BlockPool(1, region.geometry.block_rows, region))
    for _ in range(running):
        prompt = [generator.randrange(VOCABULARY) for _ in range(generator.randrange(100, 160))]
        scheduler.add(Sequence(tuple(prompt), max_length))
    times: list[float] = []
    in_flight = scheduler.plan()
    while len(times) < steps:
        assert in_flight
        sampling = [chunk.slot for chunk in in_flight.chunks if chunk.samples]
        samples = tuple(Sample(slot, generator.randrange(VOCABULARY)) for slot in sampling)
        result = StepResult(in_flight.step, samples)
        began = time.perf_counter()
        in_flight = scheduler.plan()
        scheduler.complete(result)
        if len(samples) == running:  # until then, some are still in prefill
            times.append(1e3 * (time.perf_counter() - began))
    return times


def main(running: int = 256, steps: int = 1000) -> None:
    region = Region.create(Geometry(blocks=1, block_rows=1, row_bytes=1))
    try:
        times = step_times_ms(region, running, steps)
    finally:
        region.close()
    print(
        f"{running} running requests, ms a step: median {statistics.median(times):.3f}, "
        f"99th percentile {statistics.quantiles(times, n=100)[-1]:.3f}"
    )


if __name__ == "__main__":
    typer.run(main)
