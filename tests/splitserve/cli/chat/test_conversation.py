import sys

import pytest

from splitserve import Message, Reply, Request, UnavailableError, Usage
from splitserve.cli.chat.conversation import Conversation


class Scripted:
    """A client whose answers are lists of replies and errors."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    def generate(self, request):
        self.requests.append(request)
        for each in self.answers.pop(0):
            if isinstance(each, BaseException):
                raise each
            yield each


def token(**fields):
    return Reply(token_ids=(1,), **fields)


def conversation(*answers):
    client = Scripted(*answers)
    return Conversation(client, Request(), 100, None, []), client


def test_reasoning_is_dimmed_and_apart_and_no_escape_code_of_the_model_gets_out(
    capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    thought, said = "Hm\x1b]0;title\x07", "Yes\x1b[2J\x9b1m\r"
    last = token(text=said, finish_reason="stop", usage=Usage(7, 3, 0))
    talk, client = conversation([token(reasoning=thought), token(text=" "), last], [token()])
    talk.take("Well?")
    out, err = capsys.readouterr()
    assert out == "Yes\\x1b[2J\\x9b1m\\r\n"
    assert "\x1b[2mHm\\x1b]0;title\\x07\x1b[0m" in err and "\x07" not in err
    assert "[3 tokens, " in err and " tokens/s, " in err and "context 10 of 100]" in err
    talk.take("Why?")
    assert client.requests[1].messages[1] == Message("assistant", (said,), reasoning=thought)


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ([token(text="So"), KeyboardInterrupt()], [("First",), ("So",)]),
        ([token(reasoning="Hm"), KeyboardInterrupt()], []),
        ([KeyboardInterrupt()], []),
        ([token(text="So"), UnavailableError("Gone.")], []),
    ],
)
def test_a_stopped_answer_is_kept_as_far_as_it_got_and_a_failed_one_is_not(answer, kept):
    talk, client = conversation(answer, [token()])
    with pytest.raises(type(answer[-1])):
        talk.take("First")
    talk.take("Second")
    assert [turn.parts for turn in client.requests[1].messages] == [*kept, ("Second",)]


def test_undo_and_clear_forget_and_a_line_that_only_looks_like_a_command_is_sent():
    talk, client = conversation(*([token(text=letter)] for letter in "ABCD"))
    for line in ("one", "", "two", "/undo", "/usr/bin is?", "/clear", "/undo", " /help"):
        talk.take(line)
    said = [[turn.parts[0] for turn in request.messages] for request in client.requests]
    assert said[2:] == [["one", "A", "/usr/bin is?"], [" /help"]]
