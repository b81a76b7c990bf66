"""`splitserve chat`."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

from splitserve.cli.ask import (
    DetailOption,
    Dpi,
    Files,
    MaxTokens,
    Seed,
    System,
    Temperature,
    read_file,
)
from splitserve.cli.chat.conversation import Conversation
from splitserve.cli.progress import note
from splitserve.cli.target import (
    ApiKey,
    CaFile,
    Model,
    Server,
    Target,
    Tls,
    own_server,
    running,
    with_server_flags,
)
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.file_formats import DEFAULT_DPI
from splitserve.protocol.records import Message, Request, Sampling


@with_server_flags
def chat(
    files: Files = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0,
    seed: Seed = None,
    detail: DetailOption = "auto",
    dpi: Dpi = DEFAULT_DPI,
    model: Model = None,
    server: Server = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
    **flags: Any,
) -> None:
    """Hold a conversation. The files go with its first message."""
    target = Target(server, api_key, tls, ca_file)
    settings = own_server(target, model, flags)
    read = partial(read_file, dpi=dpi, detail=detail)
    attached = [each for file in files or [] for each in read(file)]
    opening = Request(
        messages=() if system is None else (Message("system", (system,)),),
        sampling=Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed),
        parse_reasoning=True,
    )
    with running(target, settings) as target, target.client() as client:
        info = target.model_info(model)
        conversation = Conversation(client, opening, info.max_model_len, read, attached)
        if sys.stdin.isatty():
            note(f"Talking to {info.names[0]}. /help lists the commands, and Ctrl-D leaves.")
            _talk(conversation, target)
        else:
            _follow_script(conversation)


def _talk(conversation: Conversation, target: Target) -> None:
    from splitserve.cli.chat.line_editor import line_editor

    next_line = line_editor()
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                try:
                    conversation.take(next_line())
                except SplitserveError as error:
                    target.check_running()
                    note(f"error: {error}")


def _follow_script(conversation: Conversation) -> None:
    """Nobody is there to see an error and try again, so the first one ends the command."""
    try:
        with suppress(EOFError), open(0, encoding="utf-8-sig", closefd=False) as lines:
            for line in lines:
                conversation.take(line)
    except UnicodeError:
        raise InvalidRequestError("Standard input is not UTF-8 text; convert it.") from None
