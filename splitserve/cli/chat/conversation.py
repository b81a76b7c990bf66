"""What has been said, and what each typed line does to it. A turn that fails changes nothing."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from splitserve.cli.ask import few, item_at_fault, showing_progress, with_file_name
from splitserve.cli.chat.paths import paths_in
from splitserve.cli.chat.shown_answer import ShownAnswer
from splitserve.cli.progress import note
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.protocol.records import Media, Message, Request

if TYPE_CHECKING:
    from splitserve.client import Client

Attachment = tuple[str, Media]  # with its name

COMMANDS = {
    "/attach": "Sends FILE... with the next message. `a.pdf#page=3` is one page.",
    "/undo": "Drops the files not yet sent, or else the last message and its answer.",
    "/clear": "Starts again.",
    "/help": "Shows this.",
    "/exit": "Leaves, as Ctrl-D does.",
}
_KEYS = "Ctrl-C stops an answer. Alt-Enter starts a new line, and Tab completes a file's name."
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)


class _Exchange(NamedTuple):
    question: Message
    file_names: list[str]
    answer: Message


class Conversation:
    def __init__(
        self,
        client: "Client",
        opening: Request,  # the options, and any system message
        context: int,
        read: Callable[[str], list[Attachment]],
        attached: list[Attachment],
    ) -> None:
        self._client, self._opening, self._context, self._read = client, opening, context, read
        self._attached = attached  # for the next message
        self._exchanges: list[_Exchange] = []

    def take(self, line: str) -> None:
        """Raises EOFError for /exit."""
        line = line.rstrip()
        command = _COMMAND.fullmatch(line)
        match command and command.groups():
            case None if line:
                self._say(line)
            case "/attach", str(files):
                self._attach(files)
            case "/undo", None:
                self._undo()
            case "/clear", None:
                self._attached, self._exchanges = [], []
                note("The conversation starts again.")
            case "/help", None:
                for text in (*(f"{name:9}{does}" for name, does in COMMANDS.items()), _KEYS):
                    note(text)
            case "/exit" | "/quit", None:
                raise EOFError
            case _, _:
                raise InvalidRequestError(
                    "The commands are /attach FILE..., /undo, /clear, /help and /exit. To send "
                    "this line as a message, start it with a space."
                )

    def _attach(self, files: str) -> None:
        try:
            new = [each for path in paths_in(files) for each in self._read(path)]
        except OSError as error:
            raise InvalidRequestError(f"{error.filename or files}: {error.strerror}.") from None
        self._attached += new
        note(f"With the next message: {few([name for name, _ in self._attached])}")

    def _undo(self) -> None:
        if self._attached:
            note(f"Dropped {few([name for name, _ in self._attached])}.")
            self._attached = []
        elif self._exchanges:
            self._exchanges.pop()
            note("Dropped the last message and its answer.")
        else:
            note("There is nothing to undo.")

    def _say(self, text: str) -> None:
        question = Message("user", (*(media for _, media in self._attached), text))
        names = [name for name, _ in self._attached]
        earlier = [turn for each in self._exchanges for turn in (each.question, each.answer)]
        request = replace(self._opening, messages=(*self._opening.messages, *earlier, question))
        answer = ShownAnswer(self._context)

        def keep() -> None:
            self._exchanges.append(_Exchange(question, names, answer.message()))
            self._attached = []

        try:
            with answer, closing(self._client.generate(request)) as replies:
                with showing_progress(self._client, names):
                    first = next(replies)
                answer.add(first)
                for reply in replies:
                    answer.add(reply)
        except KeyboardInterrupt:
            if answer.text:
                keep()
            else:
                note("Stopped before the answer began, so the message is left out.")
            raise
        except InvalidRequestError as error:
            raise self._explained(error, names) from None
        keep()

    def _explained(self, error: InvalidRequestError, names: list[str]) -> InvalidRequestError:
        """With the way out. A file that is at fault would fail every message, and is dropped."""
        sent = [name for each in self._exchanges for name in each.file_names]
        message, item = with_file_name(str(error), sent + names), item_at_fault(str(error))
        if item is not None and item >= len(sent):
            del self._attached[item - len(sent)]
            message += " It is no longer attached."
        elif (self._attached or self._exchanges) and (
            isinstance(error, ContextLengthError) or sent or names
        ):
            message += " /undo and /clear make room."
        return InvalidRequestError(message)
