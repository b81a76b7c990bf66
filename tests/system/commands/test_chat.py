"""`splitserve chat` on a real terminal."""

import os
import pty
import re
import select
import shlex
import subprocess
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from splitserve import Client, Image, Message, Request, Sampling, join_replies
from splitserve.protocol.terminal import printable
from tests.support.calls import wait_until_nothing_is_held
from tests.support.documents import report
from tests.support.pictures import picture
from tests.support.servers import COMMAND, environment, splitserve

PAGE = (Path(__file__).parents[3] / "docs/commands.md").read_text()
LEFT, UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[D", "\x1b[A", "\x1b\r", "\x03", "\x04"
PROMPT = "\x1b[?2004h"  # the editor turns on bracketed paste
SPEED = r"\[(\d+) tokens?, [^\]]*first after"


class Terminal:
    def __init__(self, fd):
        self._fd, self._unread = fd, b""

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def until(self, text):
        """What it shows before `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._fd], [], [], 120)[0], self._unread
            self._unread += os.read(self._fd, 1 << 16)
        shown, _, self._unread = self._unread.partition(text.encode())
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode()).replace("\r\n", "\n")

    def enter(self, keys):
        self.type(keys + "\r")
        return self.until(PROMPT)


@contextmanager
def chatting(*arguments):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 200))
    command = [*COMMAND, "chat", *arguments]
    env = environment({"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1, "HOME": Path.cwd()})
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    # With the terminal as its own, Ctrl-C becomes a signal.
    with subprocess.Popen(["setsid", "--ctty", *command], env=env, **ends) as process:
        os.close(theirs)
        try:
            (terminal := Terminal(ours)).until(PROMPT)
            yield terminal
            terminal.type(CTRL_D)
            with suppress(OSError):  # it has closed the terminal
                terminal.until("never")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client(server.grpc_address) as client:
        yield client


class Expected:
    """The same conversation, held through the client."""

    def __init__(self, client):
        self.client, self.turns = client, []

    def answer(self, *parts):
        self.turns.append(Message("user", parts))
        request = Request(
            messages=tuple(self.turns), sampling=Sampling(max_tokens=8, temperature=0)
        )
        [reply] = join_replies(self.client.generate(request))
        self.turns.append(Message("assistant", (reply.text.lstrip(" "),)))
        self.context = f"context {reply.usage.prompt_tokens + reply.usage.completion_tokens} of"
        return f"{printable(reply.text.lstrip(' '))}\n"

    def check(self, shown, *parts):
        assert self.answer(*parts) in shown and self.context in shown and re.search(SPEED, shown)


def test_edited_lines_and_files_make_one_conversation_that_failed_turns_leave_alone(server, client):
    Path("first.png").write_bytes(picture(1))
    Path("my photo.png").write_bytes(picture(2))
    Path("cut.png").write_bytes(picture(3)[:500])
    expected = Expected(client)
    with chatting("--server", server.grpc_address, "first.png", "--max-tokens=8") as terminal:
        expected.check(terminal.enter(f"What it?{LEFT * 3}is "), Image(picture(1)), "What is it?")

        assert "error: gone.png: No such file" in terminal.enter("/attach gone.png")
        assert "error: The commands are" in terminal.enter("/atach first.png")
        assert "photo.png, cut.png" in terminal.enter(r"/attach ~/my\ photo.png 'cut.png' ")
        assert re.search("Cannot use cut.png: .* no longer attached", terminal.enter("And this?"))
        expected.check(terminal.enter(UP), Image(picture(2)), "And this?")

        pasted = "\x1b[200~{}\x1b[201~".format
        Path("long.pdf").write_bytes(report(100))
        terminal.enter("/attach long.pdf")
        assert re.search("--max-model-len.*/undo", terminal.enter("Sum it up."))
        assert "Dropped long.pdf#page=1" in terminal.enter("/undo")
        expected.check(terminal.enter(pasted("One\rtwo") + f"{ALT_ENTER}three"), "One\ntwo\nthree")


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(server, client):
    opening = Expected(client).answer("Tell me a story.").strip()
    with chatting("--server", server.grpc_address) as terminal:
        terminal.type("Half a line" + CTRL_C)
        terminal.until(PROMPT)
        terminal.type("Tell me a story.\r")
        terminal.until(opening.replace("\n", "\r\n"))
        terminal.type(CTRL_C)
        shown = terminal.until(PROMPT)
        assert re.search(SPEED, shown) and " of 4096]" not in shown  # it never saw the end
        wait_until_nothing_is_held(client)
        assert "Dropped the last message" in terminal.enter("/undo")
        assert "nothing to undo" in terminal.enter("/undo")


@pytest.mark.long
def test_its_own_services_outlive_a_ctrl_c(tiny, client):
    Path("photo.png").write_bytes(picture(1))
    opening = Expected(client).answer("Tell me a story.").strip()
    described = Expected(client).answer(Image(picture(1)), "What is it?").strip()
    with chatting(f"--model={tiny}") as terminal:
        terminal.type("Tell me a story.\r")
        terminal.until(opening.replace("\n", "\r\n"))
        terminal.type(CTRL_C)
        terminal.until(PROMPT)
        terminal.enter("/clear")
        terminal.enter("/attach photo.png")
        terminal.type("What is it?\r")
        terminal.until(described.replace("\n", "\r\n"))
        terminal.type(CTRL_C)
        assert re.search(SPEED, terminal.until(PROMPT))


def test_the_docs_example_prints_an_answer_to_each_message(server, client):
    [code] = re.findall(r"```sh\n([^`]*\| splitserve chat[^`]*)```", PAGE)
    Path("invoice.pdf").write_bytes(report(2))
    Path("photo.jpg").write_bytes(picture(1, format="JPEG"))
    code = code.replace("splitserve", shlex.join(COMMAND))
    code = code.replace("127.0.0.1:50051", server.grpc_address)
    ran = subprocess.run(["bash", "-ec", code], env=environment(), capture_output=True, text=True)
    assert ran.returncode == 0 and ran.stdout.strip(), ran.stderr
    assert len(re.findall(SPEED, ran.stderr)) == 2 and not re.search(SPEED, ran.stdout)


def test_a_script_ends_at_its_first_error(server):
    ran = splitserve("chat", "--server", server.grpc_address, input="/attach gone.png\nWhy?\n")
    assert (ran.returncode, ran.stdout) == (1, "")
    assert ran.stderr.endswith("error: gone.png: No such file or directory.\n")
