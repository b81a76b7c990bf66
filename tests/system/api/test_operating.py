"""What an operator does to a running server, through the commands and both clients."""

import asyncio
import gzip
import json
import re
import secrets
import time
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from splitserve import AsyncClient, Client, Image, InvalidRequestError, UnavailableError
from splitserve.protocol import wire
from splitserve.v1.inference_pb2_grpc import InferenceStub
from tests.support.calls import CHAT, bits, chat_body, question, refusal
from tests.support.commands import command
from tests.support.pictures import picture
from tests.support.servers import start, wait_for


@pytest.fixture
def reach(strict):
    return "--server", strict.decoder.grpc_address, "--ca-file", strict.ca_file


@pytest.fixture
def admin(strict, reach):
    """Runs a command with the admin key, and leaves the server as it found it."""
    keys = {"SPLITSERVE_API_KEY": strict.key, "SPLITSERVE_ADMIN_KEY": "admin-secret"}
    yield lambda *arguments: command(*arguments, *reach, env=keys)
    assert command("wake", *reach, env=keys).out == "ready\n"


def new_answer(strict):
    return bits(strict.http, chat_body(picture(1), "What?", cache_salt=secrets.token_hex()))


def test_a_server_is_alive_but_not_ready_from_sleep_until_every_tag_has_woken(strict, admin):
    before = new_answer(strict)
    assert admin("sleep", "--level=2").out == "sleeping\n"
    assert strict.http.get("/health").json() == {"state": "sleeping"}
    assert "weights" in refusal(strict.http.get("/ready"), 503)
    assert "sleeping" in refusal(strict.http.post(CHAT, json=chat_body("Hi")), 503)

    assert admin("wake", "--tag=weights").out == "sleeping\n"
    reason = refusal(strict.http.get("/ready"), 503)
    assert "kv_cache" in reason and "weights" not in reason
    with pytest.raises(UnavailableError, match=re.escape(reason)):
        strict.client.ask("Hi")
    assert "weights or kv_cache" in admin("wake", "--tag=cache").error

    assert admin("wake", "--tag=kv_cache").out == "ready\n"
    assert new_answer(strict) == before


def test_the_asynchronous_client_has_the_same_controls(strict, admin):
    async def operate():
        access = {"api_key": "admin-secret", "ca_file": strict.ca_file}
        async with AsyncClient(strict.decoder.grpc_address, **access) as client:
            for wrong, named in [(client.sleep(0), "level"), (client.start_profile("x"), "kind")]:
                with pytest.raises(InvalidRequestError, match=named):
                    await wrong
            changes = client.sleep(), client.wake("weights"), client.wake()
            return [(await change).state for change in changes]

    assert asyncio.run(operate()) == ["sleeping", "sleeping", "ready"]


@pytest.mark.ci
def test_profile_writes_a_trace_of_each_process_and_ctrl_c_only_shortens_it(
    strict, admin, tmp_path, monkeypatch
):
    def work_then_interrupt(seconds):
        new_answer(strict)
        raise KeyboardInterrupt

    clock = SimpleNamespace(sleep=work_then_interrupt, strftime=time.strftime)
    monkeypatch.setattr("splitserve.cli.profile.time", clock)
    run = admin("profile", "--seconds=600", "--out", tmp_path / "new")

    paths = [Path(line) for line in run.out.splitlines()]
    assert (run.status, len(paths)) == (0, 2), run.err
    assert sorted(paths) == sorted((tmp_path / "new").iterdir())
    for path in paths:
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert any(event.get("cat") == "user_annotation" for event in events)


@pytest.mark.ci
def test_a_profile_that_was_left_running_can_be_ended(strict, admin, tmp_path):
    address = strict.decoder.grpc_address
    with Client(address, api_key="admin-secret", ca_file=strict.ca_file) as client:
        client.start_profile()
    assert "already" in admin("profile", "--out", tmp_path).error
    assert admin("profile", "--stop", "--out", tmp_path).status == 0
    assert admin("profile", "--seconds=0.01", "--out", tmp_path).status == 0
    assert len(list(tmp_path.iterdir())) == 4


def test_a_profile_that_could_give_nothing_is_refused_before_it_starts(admin, tmp_path):
    (tmp_path / "file").touch()
    assert "--out" in admin("profile", "--out", tmp_path / "file").error
    assert "--seconds" in admin("profile", "--seconds=nan").error
    assert "CUDA" in admin("profile", "--kind=cuda", "--out", tmp_path).error


def test_ask_shows_how_much_of_an_encode_is_left(strict, reach, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(106))
    strict.client.count_tokens(question(Image(picture(106))))  # its layout is then known
    arguments = ("What?", tmp_path / "a.png", "--max-tokens=1", f"--api-key={strict.key}", *reach)
    with strict.long_encode(), start("ask", *arguments) as ask:
        ask.wait_until(lambda: "a.png; pieces left to encode: 5" in ask.log())


def test_a_request_logs_one_line_with_its_id_and_its_callers_trace(server, http):
    def over_grpc(headers):
        with grpc.insecure_channel(server.grpc_address) as channel:
            request = wire.request_to_proto(question("Hi"))
            list(InferenceStub(channel).Generate(request, metadata=list(headers.items())))

    def lines_with(name):
        return wait_for(lambda: [line for line in server.log().splitlines() if name in line])

    for send in (over_grpc, lambda headers: http.post(CHAT, json=chat_body("Hi"), headers=headers)):
        name, trace = secrets.token_hex(), secrets.token_hex(16)
        send({"x-request-id": name, "traceparent": f"00-{trace}-{secrets.token_hex(8)}-01"})
        [line] = lines_with(name)
        assert f"trace_id={trace}" in line and "completion_tokens=" in line
