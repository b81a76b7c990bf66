import asyncio

from msgspec.structs import replace

from encoder_service.work_queue import WorkQueue
from tests.support.encoders import asynchronous, held_encoder, until
from tests.support.engines import answer, chat, running_engine
from tests.support.pictures import picture


@asynchronous
async def test_a_shared_encode_has_the_priority_of_its_most_urgent_holder(tiny, monkeypatch):
    def ask(priority):
        request = replace(chat(picture(1), max_tokens=1), priority=priority)
        return asyncio.create_task(answer(engine, request))

    jobs, queued = [], WorkQueue.queued
    monkeypatch.setattr(
        WorkQueue, "queued", lambda self, job: jobs.append(job) or queued(self, job)
    )
    async with (
        held_encoder() as (address, tower),
        running_engine(tiny, encoder=(address,), executor="inproc") as engine,
    ):
        patient = ask(5)
        await until(lambda: tower.entered)
        assert jobs[0].priority == 5
        urgent = ask(-5)
        await until(lambda: jobs[0].priority == -5)
        middling = ask(0)
        urgent.cancel()
        await until(lambda: jobs[0].priority == 0)
        tower.let()
        assert (await patient).token_ids == (await middling).token_ids
    assert len(jobs) == 1
