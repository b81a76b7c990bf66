"""`splitserve ask`."""

import itertools
import os
import re
import shlex
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from splitserve.cli.progress import Progress, note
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
from splitserve.protocol.records import Detail, Media, Message, Reply, Request, Sampling
from splitserve.protocol.terminal import printable

if TYPE_CHECKING:
    from splitserve.client import Client

MAX_PAGES = 1024  # in one question; more than any context holds
MAX_PIPED_CHARACTERS = 2**24  # likewise
CUT_OFF = "The answer was cut off by --max-tokens or by the end of the context."
_POLL_S = 0.5
_PAGE = re.compile(r"(.+)#page=([0-9]+)")
_POSITION = re.compile(r"media item ([0-9]+) \(.*?\)")

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE...", help="Pictures, video, audio and PDFs; `a.pdf#page=3` is one page."
    ),
]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")]
Dpi = Annotated[int, typer.Option(min=1, max=2400, help="The resolution to draw PDF pages at.")]
DetailOption = Annotated[
    Detail, typer.Option(help="`low` is the model's cheapest look at a picture.")
]


@with_server_flags
def ask(
    question: Annotated[
        str | None, typer.Argument(metavar="QUESTION", help="Piped text goes in front of it.")
    ] = None,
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
    """Stream the answer to a question about files, piped text or nothing."""
    target = Target(server, api_key, tls, ca_file)
    settings = own_server(target, model, flags)
    text, files = _text_and_files(question, files or [])
    named = [each for file in files for each in read_file(file, dpi, detail)]
    turn = Message("user", (*(media for _, media in named), text))
    request = Request(
        messages=(turn,) if system is None else (Message("system", (system,)), turn),
        sampling=Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed),
        model=None if settings else model,
    )
    names = [name for name, _ in named]
    with running(target, settings) as target, target.client() as client:
        replies = client.generate(request)
        try:
            with showing_progress(client, names):
                first = next(replies)
        except InvalidRequestError as error:
            raise InvalidRequestError(with_file_name(str(error), names)) from None
        _print(itertools.chain([first], replies))


def _text_and_files(question: str | None, files: list[str]) -> tuple[str, list[str]]:
    piped = _piped_text(files)
    if question is not None and not _names_a_file(question):
        return "\n\n".join(filter(None, (piped, question))), files
    if piped:
        return piped, files if question is None else [question, *files]
    if question is None:
        raise typer.BadParameter("give one, or pipe it in.", param_hint="QUESTION")
    raise typer.BadParameter(
        f"{question} is a file's name. Put a question first: "
        f'splitserve ask "Describe this." {shlex.quote(question)}',
        param_hint="QUESTION",
    )


def _piped_text(files: list[str]) -> str:
    """What a pipe or `<` supplies, unless one of `files` is that input, as /dev/stdin is."""
    try:
        source = os.fstat(0)
    except OSError:  # it is closed
        return ""
    if not (stat.S_ISFIFO(source.st_mode) or stat.S_ISREG(source.st_mode)):
        return ""
    if any(path.exists() and os.path.samestat(source, path.stat()) for path in map(Path, files)):
        return ""
    text = None
    with (
        Progress("Waiting for the end of standard input; `</dev/null` gives none"),
        suppress(UnicodeError),
        open(0, encoding="utf-8-sig", closefd=False) as stdin,
    ):
        text = stdin.read(MAX_PIPED_CHARACTERS + 1)
    if text is None or "\0" in text:
        raise InvalidRequestError(
            "Standard input is not UTF-8 text; convert it, or for media give /dev/stdin as a FILE."
        )
    if len(text) > MAX_PIPED_CHARACTERS:
        raise InvalidRequestError(f"Standard input has over {MAX_PIPED_CHARACTERS:,} characters.")
    return text.strip("\n") if text.strip() else ""


def _names_a_file(question: str) -> bool:
    """Also a missing one, if it is one word with the suffix of a picture or a clip."""
    from splitserve.client.media_files import kind_by_name

    chosen = _PAGE.fullmatch(question)
    name = chosen[1] if chosen else question
    is_file = os.path.isfile(name)  # noqa: PTH113, since pathlib raises for a long question
    return is_file or (len(name.split()) == 1 and kind_by_name(name) is not None)


def read_file(file: str, dpi: int, detail: Detail) -> list[tuple[str, Media]]:
    """Each item that an argument stands for, with its name."""
    from splitserve.client import load_media
    from splitserve.client.documents import LocalFile, kind_of, page_id

    chosen = None if Path(file).exists() else _PAGE.fullmatch(file)
    name = chosen[1] if chosen else file
    path = Path(name)
    if path.is_dir():
        raise InvalidRequestError(f"{name} is a folder; use `splitserve batch --prompt` for it.")
    if path.is_fifo() or path.is_char_device():  # it can be read once only
        return [(name, load_media(path, detail))]
    if (kind := kind_of(path)) is None:
        raise InvalidRequestError(
            f"{name} is no picture, PDF, video or audio; give a JPEG, MP4, WAV or the like, "
            "or pipe text in."
        )
    try:
        with LocalFile(path) as document:
            pages = document.pages
            if chosen and not (pages := pages[int(chosen[2]) - 1 : int(chosen[2])]):
                raise InvalidRequestError(f"Choose a page from 1 to {len(document.pages)}.")
            if len(pages) > MAX_PAGES:
                raise InvalidRequestError("It has too many pages; use `splitserve batch --prompt`.")
            return [(page_id(name, page), kind(document.read(page, dpi), detail)) for page in pages]
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{file}: {error}") from None


@contextmanager
def showing_progress(client: "Client", names: list[str]) -> Iterator[None]:
    """A reply comes only with a token, so until then the server's status tells how far it is."""
    reading = f"Reading {few(names) or 'the question'}"
    over = threading.Event()

    def follow() -> None:
        while names and not over.wait(_POLL_S):
            with suppress(SplitserveError):  # the request itself will report it
                left = sum(encoder.pending_pieces for encoder in client.status(timeout=2).encoders)
                progress.update(f"{reading}; pieces left to encode: {left}" if left else reading)

    follower = threading.Thread(target=follow, daemon=True)
    with Progress(reading) as progress:
        follower.start()
        try:
            yield
        finally:
            over.set()
            follower.join()


def item_at_fault(message: str) -> int | None:
    """The index of the media item that an error names. The server knows only its position."""
    found = _POSITION.search(message)
    return int(found[1]) - 1 if found else None


def with_file_name(message: str, names: list[str]) -> str:
    return _POSITION.sub(lambda found: names[int(found[1]) - 1], message, count=1)


def few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _print(replies: Iterator[Reply]) -> None:
    shown = printable if sys.stdout.isatty() else str
    begun = cut_off = False
    try:
        for reply in replies:
            # Many models open with a space, which belongs to the template's last line.
            if text := reply.text if begun else reply.text.lstrip(" "):
                print(shown(text), end="", flush=True)
                begun = True
            cut_off = reply.finish_reason == "length"
    finally:
        print(flush=True)
    if cut_off:
        note(CUT_OFF)
