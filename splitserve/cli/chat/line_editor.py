"""The prompt: editing, history, completion, and pasted lines as one message."""

import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from splitserve.cli.chat.conversation import COMMANDS


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, path = document.text_before_cursor.partition(" ")
        if space and command == "/attach":
            return PathCompleter(expanduser=True).get_completions(Document(path), event)
        names = COMMANDS if command and not space else ()
        return [Completion(name, -len(command)) for name in names if name.startswith(command)]


def line_editor() -> Callable[[], str]:
    """Each call reads a line. Ctrl-C raises KeyboardInterrupt, and Ctrl-D EOFError."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        key_bindings=keys,
        completer=_CommandCompleter(),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        enable_suspend=True,
        output=create_output(sys.stderr),  # stdout holds the answers alone
    )
    return session.prompt
