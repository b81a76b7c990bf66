"""A rank's host time for a step: its thread's CPU time, less what it spends inside the kernels.

    python -m benchmarks.rank

It is what a GPU would wait for if nothing overlapped, but for the cost of each launch. To measure
another version, copy this file into that checkout.
"""

import os
import statistics
import time
from unittest import mock

import typer

from shared.ops.library import Library
from tests.support.ranks import Job, SamplerSpec, generate, prompt, ranks
from tests.support.tiny_model import tiny_checkpoint

STEPS = 48
SAMPLING = {
    "greedy": {},
    "top-p, penalties, 5 log-probabilities": {
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.1,
        "logprobs": 5,
    },
}


def main(streams: int = 256, rounds: int = 5) -> None:
    in_kernels, run = [0.0], Library.run

    def timed(library: Library, instruction_set: str, calls: bytes, threads: int) -> None:
        began = time.thread_time()
        run(library, instruction_set, calls, threads)
        in_kernels[0] += time.thread_time() - began

    with (
        mock.patch.dict(os.environ, SPLITSERVE_NUM_THREADS="1"),
        mock.patch.object(Library, "run", timed),
        ranks(tiny_checkpoint(), max_num_seqs=streams) as running,
    ):
        clock = time.pthread_getcpuclockid(running.threads[0].ident)

        def host_seconds(jobs: list[Job]) -> float:
            began = time.clock_gettime(clock) - in_kernels[0]
            generate(running, jobs)
            return time.clock_gettime(clock) - in_kernels[0] - began

        for count in 1, streams:
            for name, options in SAMPLING.items():
                spec = SamplerSpec(**options)
                short, long = (
                    [Job(prompt(index, 2), steps, spec) for index in range(count)]
                    for steps in (1, 1 + STEPS)
                )
                # The difference leaves out opening and closing the slots.
                each = [(host_seconds(long) - host_seconds(short)) / STEPS for _ in range(rounds)]
                print(f"{count} streams, {name}: {1e3 * statistics.median(each):.3f} ms a step")


if __name__ == "__main__":
    typer.run(main)
