"""Runs the Python work of preparing on threads, so that a long job delays no short one."""

import asyncio
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

Job = Generator[None, None, T]
"""It yields before any work that is not short, and between the slices of such work."""


class JobRunner:
    """A job's first slice runs at once. The later slices of all jobs take turns on one thread.

    More threads would be no faster, and each would keep the event loop from the GIL.
    """

    def __init__(self) -> None:
        self._long_jobs = ThreadPoolExecutor(1, thread_name_prefix="prepare")

    async def run(self, job: Job[T]) -> T:
        """Cancelling this ends the job with its current slice."""
        loop, threads = asyncio.get_running_loop(), None
        while not (result := await loop.run_in_executor(threads, _advance, job)):
            threads = self._long_jobs
        return result[0]


def _advance(job: Job[T]) -> list[T]:
    """The job's result, if it has one by the end of the next slice."""
    try:
        next(job)
    except StopIteration as end:
        return [end.value]
    return []
