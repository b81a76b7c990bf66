import asyncio
import itertools

from decoder_service.preprocess.jobs import JobRunner


def counting(log, name, slices):
    for _ in slices:
        log.append(name)
        yield
    return name


def test_long_jobs_take_turns_and_end_with_their_callers():
    log, runner = [], JobRunner()

    async def scenario():
        endless = asyncio.create_task(runner.run(counting(log, "endless", itertools.count())))
        assert await runner.run(counting(log, "short", range(5))) == "short"
        endless.cancel()
        await runner.run(counting([], "after its last slice", range(2)))
        before = len(log)
        await runner.run(counting([], "later", range(20)))
        assert "endless" in log and len(log) == before

    asyncio.run(scenario())
