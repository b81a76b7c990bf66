import json
import os

import psutil
import pytest

from splitserve import Client
from tests.support.commands import command
from tests.support.pictures import drawing, picture
from tests.support.servers import splitserve

QUESTION = ("ask", "What is it?", "--max-tokens=12")


@pytest.fixture
def ask(server):
    return lambda *arguments: command(*QUESTION, *arguments, "--server", server.grpc_address)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (1, 2):
        (tmp_path / f"{seed}.png").write_bytes(picture(seed))
    return tmp_path


@pytest.fixture
def pipe_in():
    """Makes this process's standard input a pipe that holds `data`."""
    original = os.dup(0)

    def fill(data):
        reading, writing = os.pipe()
        os.write(writing, data)
        os.dup2(reading, 0)
        os.close(reading), os.close(writing)

    yield fill
    os.dup2(original, 0)
    os.close(original)


def test_piped_text_goes_before_the_question_or_is_the_question(files, server, pipe_in):
    def ask(piped, *words):
        pipe_in(piped)
        return command("ask", *words, "--max-tokens=12", "--server", server.grpc_address)

    typed = ask(b"", "A café\nby the sea\n\nWhere?", "1.png").out
    assert typed != ask(b"", "Where?", "1.png").out
    assert ask("\ufeffA café\r\nby the sea\r\n".encode(), "Where?", "1.png").out == typed
    assert ask("A café\nby the sea\n\nWhere?\n".encode(), "1.png").out == typed
    assert ask(picture(1), "A café\nby the sea\n\nWhere?", "/dev/stdin").out == typed
    for binary in (picture(1), "text".encode("utf-16-le")):
        assert "not UTF-8" in ask(binary, "Where?").error
    assert "QUESTION" in ask(b"\n").error


@pytest.mark.parametrize("words", ["1.png", "1.png Why?", "notes", "gone.JPG", "a.pdf#page=2"])
def test_a_files_name_is_not_taken_for_the_question(files, words):
    (files / "notes").touch()
    refused = command("ask", *words.split(), "--server=unix:no-server")
    assert "Put a question first" in refused.error and refused.status == 2


@pytest.mark.parametrize("question", ["Describe 1.png", "Why?" * 300])
def test_a_question_may_mention_a_file_or_be_longer_than_a_name(files, server, question):
    assert command("ask", question, "--max-tokens=1", "--server", server.grpc_address).status == 0


def test_the_http_port_is_named_as_that(server):
    address = server.http_url.removeprefix("http://")
    assert "is an HTTP port" in command("status", "--server", address).error


def test_stdout_holds_the_answer_alone(ask, files, server):
    with Client(server.grpc_address) as client:
        answer = client.ask("What is it?", picture(1), max_tokens=12, temperature=0)
    assert ask("1.png").out == answer.lstrip(" ") + "\n" != ask("2.png").out
    assert "cut off" in ask("1.png").err


def test_without_a_server_it_runs_its_own_beside_a_users_shared_folder(
    ask, files, tiny, temp_folder
):
    (files / "shared").mkdir()
    (files / "shared/__init__.py").write_text("raise SystemExit('the wrong package')")
    run = splitserve(*QUESTION, "1.png", "--model", tiny, "--pp=2", env={"TMPDIR": temp_folder})
    assert (run.returncode, run.stdout) == (0, ask("1.png").out), run.stderr
    assert not list(temp_folder.glob("splitserve-*"))


def test_the_pages_of_a_tiff_are_pictures_of_one_question(ask, files):
    drawing(1).save("both.tif", save_all=True, append_images=[drawing(2)])
    assert ask("both.tif").out == ask("1.png", "2.png").out != ask("1.png").out
    assert ask("both.tif#page=2").out == ask("2.png").out
    assert "from 1 to 2" in ask("both.tif#page=3").error


def test_a_pdf_is_answered(ask, files):
    drawing(1).save("a.pdf", save_all=True, append_images=[drawing(2)])
    assert ask("a.pdf").status == 0
    assert ask("a.pdf#page=1").out != ask("a.pdf#page=2").out


def test_a_file_that_is_no_picture_is_named(ask, files):
    (files / "notes\x1b.png").write_text("Dear all")
    (files / "cut.png").write_bytes(picture(3)[:500])
    assert "notes\\x1b.png is no picture" in ask("1.png", "notes\x1b.png").error
    assert "cut.png" in ask("1.png", "cut.png").error
    assert "gone.png: No such file" in ask("gone.png").error
    assert "batch" in ask(".").error


def test_a_prompt_past_the_context_is_one_line(ask):
    assert "--max-model-len" in ask("--system", "many words " * 20_000).error


def test_a_question_that_is_not_text_is_one_line(ask):
    assert ask("--system", "caf\udce9").error


def test_status_names_the_processes_and_the_pools(server):
    status = json.loads(command("status", "--json", "--server", server.grpc_address).out)
    assert {"running", "waiting", "preemptions"} < status.keys() and status["state"] == "ready"
    assert {"total", "free", "cached", "held", "quarantined"} == status["region"].keys()
    assert status["kv_cache"]["total"] > 0
    children = {child.pid for child in psutil.Process(server.pid).children(recursive=True)}
    assert status["workers"][0]["pid"] in children

    text = command("status", env={"SPLITSERVE_SERVER": server.grpc_address}).out
    assert f"pid {status['workers'][0]['pid']}" in text
    memory = status["workers"][0]["memory"]
    assert memory["share_bytes"] > memory["kv_cache_bytes"] > memory["weights_bytes"] > 0
    assert f"{memory['kv_cache_bytes'] / 2**20:,.0f} KV cache" in text
