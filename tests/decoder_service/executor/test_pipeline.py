import asyncio
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from msgspec import structs

from decoder_service.executor import PipelineError, create_pipeline
from decoder_service.models import describe_model
from decoder_service.plan import Chunk, NewSequence, Plan, SamplerSpec
from shared.device import Memory
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import InvalidRequestError, StartupError, UnavailableError
from splitserve.settings import DecoderSettings
from tests.support.ranks import MAX_MODEL_LEN, Job, generate, pages_of, prompt

JOBS = [
    Job(prompt(1, 9), 4, SamplerSpec(digests=True, logprobs=2, prompt_logprobs=1)),
    Job(prompt(2, 3), 6, SamplerSpec(temperature=1.0, seed=-(2**63), digests=True)),
]
STEP = Plan(
    0,
    opens=(NewSequence(0, (1, 2), 2, SamplerSpec()),),
    chunks=(Chunk(0, 0, 2, True, None, pages_of(0)),),
)


class Blocking:
    """A pipeline whose coroutines are run to their end, each on the same loop."""

    def __init__(self, pipeline, run):
        self.pipeline, self.run = pipeline, run
        self.depth, self.paging, self.submit = pipeline.depth, pipeline.paging, pipeline.submit

    def result(self):
        return self.run(self.pipeline.result())


@contextmanager
def pipeline_of(folder, spec=None, **flags):
    checkpoint = Checkpoint(folder)
    pipeline = create_pipeline(
        DecoderSettings(**flags),
        checkpoint,
        spec or describe_model(checkpoint),
        dtype="float32",
        max_model_len=MAX_MODEL_LEN,
        segment=None,
        eos_tokens=(),
    )
    with asyncio.Runner() as runner:
        try:
            runner.run(pipeline.start())
            yield pipeline, Blocking(pipeline, runner.run)
        finally:
            runner.run(pipeline.stop())


@pytest.fixture(scope="module")
def expected(tiny):
    with pipeline_of(tiny, executor="inproc", async_scheduling=False) as (pipeline, blocking):
        assert pipeline.depth == 1
        assert [worker.pid for worker in pipeline.workers] == [os.getpid()]
        return generate(blocking, JOBS)


@pytest.fixture
def temp(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield directory


def test_two_stages_outlast_an_idle_spell_and_report_a_death(tiny, expected, temp):
    with pipeline_of(tiny, pp=2, step_timeout=3, kv_cache_tokens=1000) as (pipeline, blocking):
        assert (pipeline.depth, pipeline.kv_pages) == (3, 63)
        assert [worker.stage for worker in pipeline.workers] == [0, 1]
        first, last = (psutil.Process(worker.pid) for worker in pipeline.workers)
        assert os.getpgid(first.pid) != os.getpgid(0)
        assert {each.laddr.ip for each in first.net_connections()} == {"127.0.0.1"}
        assert generate(blocking, JOBS, chunk_size=4) == expected
        assert expected[0] != expected[1]

        pipeline.submit(structs.replace(STEP, timed=True))
        early, late = blocking.result().timings
        assert [(early.stage, early.pid), (late.stage, late.pid)] == [(0, first.pid), (1, last.pid)]
        assert early.compute[0] < early.compute[1] < late.compute[0] < late.compute[1]

        with pytest.raises(TimeoutError):  # longer than every deadline, with a receive posted
            blocking.run(asyncio.wait_for(pipeline.failure(), 3.5))
        pipeline.submit(Plan(1, closes=(0,)))
        blocking.result()
        assert generate(blocking, JOBS) == expected

        last.kill()
        assert f"stage 1, tensor rank 0 (pid {last.pid})" in str(blocking.run(pipeline.failure()))
        pipeline.submit(STEP)
        with pytest.raises(PipelineError, match="signal 9"):
            blocking.result()
        blocking.run(pipeline.stop())
        assert not first.is_running()
        assert not list(Path(temp).iterdir())


@pytest.mark.ci
def test_a_hung_rank_overruns_the_step_timeout_and_a_restart_gives_the_same_bits(tiny, expected):
    with pipeline_of(tiny, step_timeout=2) as (pipeline, blocking):
        hung = psutil.Process(pipeline.workers[0].pid)
        hung.suspend()
        pipeline.submit(STEP)
        with pytest.raises(PipelineError, match="--step-timeout"):
            blocking.result()
        blocking.run(pipeline.stop())
        assert not hung.is_running()
        blocking.run(pipeline.start())
        assert generate(blocking, JOBS) == expected


def test_a_restart_keeps_the_page_count_though_less_memory_is_free(tiny, monkeypatch):
    with pipeline_of(tiny, executor="inproc") as (pipeline, blocking):
        pages = pipeline.kv_pages
        monkeypatch.setattr("shared.device.cpu.host_memory", lambda: Memory(2**40, 2**26))
        blocking.run(pipeline.start())
        assert pipeline.kv_pages == pages
    with pipeline_of(tiny, executor="inproc") as (pipeline, _):
        assert pipeline.kv_pages < pages


@pytest.mark.ci
def test_each_sleep_and_wake_may_be_repeated_and_gives_the_same_bits(tiny, expected):
    with pipeline_of(tiny, executor="inproc") as (pipeline, blocking):
        for levels, tags in (([1, 1], [()]), ([1, 2, 1], [("kv_cache",), ("weights",)] * 2)):
            pipeline.submit(STEP)  # it leaves a slot open
            assert blocking.result().timings == ()
            for level in levels:
                blocking.run(pipeline.sleep(level))
            for some in tags:
                blocking.run(pipeline.wake(some))
            assert generate(blocking, JOBS) == expected

        blocking.run(pipeline.sleep(1))
        blocking.run(pipeline.wake(("weights",)))
        pipeline.submit(STEP)
        with pytest.raises(PipelineError, match="a rank that sleeps"):
            blocking.result()


def test_a_checkpoint_that_has_changed_is_refused_until_it_is_restored(tiny, expected, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    original = weights.read_bytes()
    with pipeline_of(weights.parent, executor="inproc") as (pipeline, blocking):
        blocking.run(pipeline.sleep(2))
        blocking.run(pipeline.wake(("kv_cache",)))
        one_bit = original[:-4] + bytes([original[-4] ^ 1]) + original[-3:]
        for content, cause in ((original[:1000], "Cannot read"), (one_bit, "has changed")):
            weights.write_bytes(content)
            with pytest.raises(UnavailableError, match=cause):
                blocking.run(pipeline.wake())
        weights.write_bytes(original)
        blocking.run(pipeline.wake(("weights",)))
        assert generate(blocking, JOBS) == expected

        weights.write_bytes(one_bit)
        with pytest.raises(StartupError, match="has changed"):
            blocking.run(pipeline.start())


@pytest.mark.ci
def test_a_profile_taken_among_steps_in_flight_names_them(tiny):
    with pipeline_of(tiny, executor="inproc") as (pipeline, blocking):
        with pytest.raises(InvalidRequestError, match="needs a CUDA device"):
            blocking.run(pipeline.start_profile("cuda"))
        pipeline.submit(STEP)
        blocking.run(pipeline.start_profile("torch"))
        pipeline.submit(Plan(1, chunks=(Chunk(0, 2, 1, True),)))
        [trace] = blocking.run(pipeline.stop_profile())
        assert [blocking.result().step for _ in range(2)] == [0, 1]
        assert blocking.run(pipeline.stop_profile()) == ()
    names = {event["name"] for event in json.loads(gzip.decompress(trace.data))["traceEvents"]}
    assert trace.name == "rank-0-0.json.gz"
    assert {"step 1", "layers", "sample"} <= names and "step 0" not in names


def test_a_cancelled_wait_loses_no_result(tiny):
    async def wait_twice(pipeline):
        pipeline.submit(STEP)
        waiting = asyncio.create_task(pipeline.result())
        await asyncio.sleep(0)
        waiting.cancel()
        return await (waiting if waiting.done() else pipeline.result())

    with pipeline_of(tiny, executor="inproc") as (pipeline, blocking):
        assert len(blocking.run(wait_twice(pipeline)).samples) == 1


def test_a_broken_plan_fails_the_pipeline_before_it_writes_outside_its_pages(tiny):
    with pipeline_of(tiny, executor="inproc") as (pipeline, blocking):
        pipeline.submit(structs.replace(STEP, chunks=(Chunk(0, 0, 2, True),)))
        with pytest.raises(PipelineError, match="past its slot's pages"):
            blocking.result()


def test_a_rank_that_cannot_load_stops_the_start_with_its_reason(tiny):
    spec = structs.replace(describe_model(Checkpoint(tiny)), mlp_size=8)
    with (
        pytest.raises(StartupError, match=r"^The weight .*gate_proj.* \(8, 144\)"),
        pipeline_of(tiny, spec, executor="inproc"),
    ):
        pass


ENGINE = """
import asyncio, sys
from decoder_service.executor import create_pipeline
from decoder_service.models import describe_model
from shared.model.checkpoint import Checkpoint
from splitserve.settings import DecoderSettings

async def main():
    checkpoint = Checkpoint(sys.argv[1])
    pipeline = create_pipeline(
        DecoderSettings(pp=int(sys.argv[2])), checkpoint, describe_model(checkpoint),
        dtype="float32", max_model_len=64, segment=None, eos_tokens=(),
    )
    await pipeline.start()
    print(sorted({"torch", "transformers"} & sys.modules.keys()), flush=True)
    await pipeline.failure()

asyncio.run(main())
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def engine_process(folder, stages, temp):
    command = [sys.executable, "-P", "-c", ENGINE, str(folder), str(stages)]
    env = {**os.environ, "TMPDIR": temp}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as engine:
        try:
            eventually(lambda: len(engine.children()) == stages)
            yield engine, engine.children()
        finally:
            engine.kill()


def test_a_killed_engine_leaves_no_rank_and_no_file(tiny, temp):
    with engine_process(tiny, 1, temp) as (engine, [rank]):
        assert engine.stdout.readline() == "[]\n"  # the engine has not needed the heavy imports
        assert not any("/tokenizers/" in area.path for area in rank.memory_maps())
    eventually(lambda: gone(rank))
    assert not list(Path(temp).iterdir())


def test_a_rank_that_waits_in_gloo_ends_with_a_killed_engine(tiny, temp):
    with engine_process(tiny, 2, temp) as (_, [waiting, late]):
        eventually(lambda: "decoder_service.worker" in late.cmdline())
        late.suspend()
        eventually(lambda: list(Path(temp).glob("*/rendezvous")))
        assert not gone(waiting)
    try:
        eventually(lambda: gone(waiting))
    finally:
        if not gone(late):
            late.send_signal(signal.SIGCONT)
    eventually(lambda: gone(late))
