"""What the pipeline sends to the ranks about token options, and makes of their reports."""

import asyncio

import pytest

from decoder_service.executor import Pipeline
from decoder_service.executor.executor import Executor
from decoder_service.plan import NewSequence, Plan, Sample, SamplerSpec, StepResult, TokenOptions
from decoder_service.worker.messages import (
    Done,
    Failed,
    Ready,
    Register,
    Registered,
    Step,
    Unregister,
)
from shared.model.checkpoint import Checkpoint
from tests.support.ranks import starts

OPTIONS = TokenOptions(key=b"key", grammar="any")
SLOW = TokenOptions(key=b"slow", grammar="any", slow_to_build=True)
PLAN = Plan(0, opens=(NewSequence(0, (1,), 1, SamplerSpec(token_options=OPTIONS.key)),))


class ScriptedRanks(Executor):
    async def launch(self):
        self.commands, self.report = [], self._on_report
        for rank in range(len(self._configs)):
            self.report(rank, Ready(status=object(), kv_pages=1, build="any"))

    def broadcast(self, command):
        self.commands.append(command)

    async def halt(self):
        pass


@pytest.fixture
def play(tiny):
    """Runs a scenario with a started pipeline of two ranks, and the list of their lives."""

    async def start(scenario):
        lives = []

        def executor(*arguments):
            lives.append(ScriptedRanks(*arguments))
            return lives[-1]

        checkpoint = Checkpoint(tiny)
        checkpoint.digest()  # as the decoder's start does
        pipeline = Pipeline(tuple(starts(tiny, pp=2)), executor, checkpoint)
        await pipeline.start()
        await scenario(pipeline, lives)

    return lambda scenario: asyncio.run(start(scenario))


def test_options_go_once_to_each_life_of_the_ranks_and_leave_with_their_last_user(play):
    async def scenario(pipeline, lives):
        async with pipeline.registered(OPTIONS):
            async with pipeline.registered(OPTIONS):
                pipeline.submit(PLAN)
            await pipeline.start()
            pipeline.submit(PLAN)
        assert lives[0].commands == [Register(OPTIONS), Step(PLAN)]
        assert lives[1].commands == [Register(OPTIONS), Step(PLAN), Unregister(OPTIONS.key)]

    play(scenario)


@pytest.mark.parametrize("last_report", [Registered(SLOW.key), Failed("It died.")])
def test_a_request_waits_for_a_slow_grammar_until_every_rank_has_it_or_is_lost(play, last_report):
    async def scenario(pipeline, lives):
        context = pipeline.registered(SLOW)
        entering = asyncio.create_task(context.__aenter__())
        await asyncio.sleep(0)
        lives[0].report(0, Registered(SLOW.key))
        assert (await asyncio.wait([entering], timeout=0.05))[1] == {entering}
        lives[0].report(1, last_report)
        await asyncio.wait_for(entering, 30)
        await context.__aexit__(None, None, None)

    play(scenario)


def test_a_sequence_fails_if_any_rank_gave_up_on_it(play):
    async def scenario(pipeline, lives):
        pipeline.submit(Plan(0))
        failed, fine = Sample(0, 5, error="Too slow."), Sample(1, 7)
        lives[0].report(0, Done(StepResult(0, (failed, fine))))
        lives[0].report(1, Done(StepResult(0, (Sample(0, 6), fine))))
        assert (await pipeline.result()).samples == (failed, fine)

    play(scenario)


def test_a_restart_hashes_no_checkpoint_that_is_untouched(play, monkeypatch):
    async def scenario(pipeline, lives):
        monkeypatch.delattr("shared.model.checkpoint.blake3")
        await pipeline.start()
        assert len(lives) == 2

    play(scenario)
