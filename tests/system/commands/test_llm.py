"""`splitserve.LLM`, as scripts and notebooks use it."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from splitserve import (
    LLM,
    Client,
    Image,
    InvalidRequestError,
    Request,
    StartupError,
    UnavailableError,
    join_replies,
)
from splitserve.launcher.llm import _settings
from tests.support.calls import open_requests, question, wait_until_nothing_is_held
from tests.support.pictures import picture
from tests.support.processes import Traces, is_gone
from tests.support.servers import environment, wait_for

# It has no `__main__` guard, and forks as a data loader does.
SCRIPT = """
import os, sys, time
from splitserve import LLM

llm = LLM(sys.argv[1], executor="inproc", num_encoders=0)
if not (pid := os.fork()):
    sys.exit()
os.waitpid(pid, 0)
print(repr(llm.ask("Hi", max_tokens=2, ignore_eos=True)), flush=True)
if sys.stdin.readline() == "fork\\n":
    if pid := os.fork():
        print(pid, flush=True)
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def llm(tiny):
    async def in_a_notebook():  # whose cells run inside an event loop
        return LLM(Path(tiny), max_num_seqs=4, max_queued_requests=6)

    before = set(psutil.Process().children())
    with asyncio.run(in_a_notebook()) as llm:
        processes = [p for p in psutil.Process().children() if p not in before]
        folder = Path(llm.address.removeprefix("unix:")).parent
        assert folder.stat().st_mode & 0o077 == 0
        assert not [p for p in processes if p.net_connections("inet")]
        yield llm
    assert processes and all(map(is_gone, processes)) and not folder.exists()


def test_answers_come_in_order_and_a_failure_loses_no_other(llm, server, capsys):
    # Together they ask for more choices than the queue holds, and the early ones take longest.
    requests = [
        question(Image(picture(i)), "What?", n=3, max_tokens=40 - 3 * i, seed=i, temperature=1)
        for i in range(12)
    ]
    with Client(server.grpc_address) as client:
        expected = [[c.token_ids for c in join_replies(client.generate(r))] for r in requests]
    bad = question(Image(b"no picture")), "text", Request(prompt="Hi", sampling={"n": 2})
    outcomes = llm.generate_all([*bad, *requests])
    assert [type(outcome) for outcome in outcomes[:3]] == [InvalidRequestError] * 3
    assert [[choice.token_ids for choice in outcome] for outcome in outcomes[3:]] == expected
    assert len(set(map(tuple, expected))) == len(expected)
    assert "15/15" in capsys.readouterr().err


def test_an_interruption_cancels_what_is_open(llm):
    def requests():
        yield from [question("Hi")] * 6
        wait_for(lambda: open_requests(llm) == 6)
        raise KeyboardInterrupt

    rank = psutil.Process(llm.status().workers[0].pid)
    rank.suspend()  # so that none can end by itself
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate_all(requests(), progress=False)
        wait_for(lambda: open_requests(llm) < 6)
        assert llm.status().restarts == 0
    finally:
        rank.resume()
    wait_until_nothing_is_held(llm)
    assert llm.generate_all([], progress=False) == []


def test_it_sleeps_and_wakes(llm):
    [before] = llm.generate_all([question("Hi")], progress=False)
    llm.sleep(2)
    [asleep] = llm.generate_all([question("Hi")], progress=False)
    llm.wake()
    assert isinstance(asleep, UnavailableError) and "sleeping" in str(asleep)
    assert llm.ask("Hi", max_tokens=4, temperature=0) == before[0].text


@pytest.mark.ci
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_script_leaves_nothing_behind(tiny, temp_folder, ending):
    (temp_folder / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, temp_folder / "script.py", tiny],
        env=environment({"TMPDIR": temp_folder}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as script:
        assert script.stdout.readline().strip() not in ("", "''")
        traces = Traces(script, temp_folder)
        print("fork" if ending == "kill" else "", file=script.stdin, flush=True)
        if ending == "exit":
            assert (script.wait(60), traces.left()) == (0, [])
            return
        fork = psutil.Process(int(script.stdout.readline()))
        try:
            script.send_signal(signal.SIGKILL)
            wait_for(lambda: not traces.left())
        finally:
            fork.kill()


def test_flags_are_read_under_our_names_and_vllms():
    given = {"tensor_parallel_size": 2, "pp": 3, "enable_prefix_caching": False, "dtype": "half"}
    settings = _settings("m", given | {"encoder": "host:1", "chat_template": Path("t.jinja")})
    assert (settings.tp, settings.pp, settings.prefix_cache) == (2, 3, False)
    assert (settings.dtype, settings.encoder) == ("float16", ("host:1",))
    assert settings.chat_template == "t.jinja"


def test_a_folder_goes_by_its_whole_path_and_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved").mkdir()
    for folder in ("saved", Path("out/missing")):
        settings = _settings(folder, {})
        assert settings.model == str(tmp_path / folder)
        assert settings.served_model_name == (str(folder),)
    assert _settings("owner/model", {}).model == "owner/model"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_model_length": 9}, "did you mean max_model_len"),
        ({"pp": "2"}, "pp is invalid: Expected `int`"),
        ({"pp": 0}, "at least 1"),
        ({"host": "0.0.0.0"}, "private sockets"),
        ({"pp": 2, "nnodes": 2, "node_rank": 1}, "An LLM is host 0"),
        ({}, "config.json"),
    ],
)
def test_a_start_that_cannot_work_says_why(tmp_path, flags, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(tmp_path, **flags)
