"""One question put to every picture, page, video and recording under a folder."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from splitserve.client.documents import LocalFile, kind_of, page_id
from splitserve.client.media_files import kind_by_name
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format import Call, parse_chat
from splitserve.protocol.records import Detail, Image, Media
from splitserve.tools.batch.items import BatchItem, digest
from splitserve.tools.batch.options import blaming_options, split_limit

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found"}


@dataclass
class _File:
    path: Path
    name: str
    kind: type[Media]
    items: dict[int | None, BatchItem]  # by page

    @cached_property
    def digest(self) -> str:
        """Taken at first need, so that the first answer does not wait for 50,000 scans."""
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
        except OSError:
            return ""


class MediaFolder:
    def __init__(
        self, root: Path, prompt: str, body: dict[str, Any], *, dpi: int, detail: Detail, out: Path
    ) -> None:
        turn = {"role": "user", "content": prompt}
        # Earlier turns, such as a system message, may come in the body.
        if not isinstance(earlier := body.get("messages", []), list):
            raise InvalidRequestError("--body: messages must be a list of earlier turns.")
        whole = {"temperature": 0} | body | {"messages": [*earlier, turn]}
        with blaming_options():
            self._call = parse_chat(json.dumps(whole).encode())
        others, self._max_tokens = split_limit(whole)
        self._dpi = dpi
        self._detail = detail
        self._files: list[_File] = []
        self._file_of: dict[str | None, _File] = {}  # by custom_id
        self.job, self.job_v1 = digest([others, dpi, detail]), digest([whole, dpi, detail])
        self.probes = [self._call] if body else []
        self.items: list[BatchItem] = []
        self.skipped: list[str] = []  # files that are no media, by name or by content

        is_folder = stat.S_ISDIR(root.stat().st_mode)
        for path in _walk(root, ()) if is_folder else [root]:
            name = path.relative_to(root).as_posix() if is_folder else path.name
            if path.name != out.name or path.resolve() != out.resolve():
                self._add(path, os.fsencode(name).decode(errors="backslashreplace"))
        if not self.items:
            raise InvalidRequestError(f"There is no picture, PDF, video or audio in {root}.")

    def keep(self, kinds: Collection[str]) -> list[str]:
        """Drops and names the files of other kinds, such as the clips among a phone's photos."""
        dropped = [file.name for file in self._files if file.kind.kind not in kinds]
        if len(dropped) == len(self._files):
            raise InvalidRequestError(
                f"The model takes no {self._files[0].kind.kind}, only "
                f"{', '.join(('text', *kinds))}; choose another for these files."
            )
        self._files = [file for file in self._files if file.kind.kind in kinds]
        self.items = [item for file in self._files for item in file.items.values()]
        return dropped

    def digest_of(self, item: BatchItem) -> str:
        return self._file_of[item.custom_id].digest

    def calls(
        self, done: Container[str | None]
    ) -> Iterator[tuple[BatchItem, Call | InvalidRequestError]]:
        for file in self._files:
            # The digest comes first: a file that is replaced in between then counts as changed.
            wanted = {
                page: replace(item, digest=file.digest)
                for page, item in file.items.items()
                if item.custom_id not in done
            }
            if not wanted:
                continue
            try:
                with LocalFile(file.path) as document:
                    for page, item in wanted.items():
                        yield item, self._call_for(document, page, file.kind)
            except InvalidRequestError as error:
                yield from ((item, error) for item in wanted.values())

    def _add(self, path: Path, name: str) -> None:
        size = 0
        pages: list[int | None] = [None]
        kind = kind_by_name(path.name)
        try:
            size = path.stat().st_size
            if not (path.is_file() or path.is_dir()) or not (kind := kind_of(path) or kind):
                self.skipped.append(name)
                return
            with LocalFile(path) as document:
                pages = document.pages or pages
        except (OSError, InvalidRequestError):
            pass  # its turn will come, and give it an error line
        items = {
            page: BatchItem(page_id(name, page), digest(size), max_tokens=self._max_tokens)
            for page in pages
        }
        self._files.append(file := _File(path, name, kind or Image, items))
        self._file_of.update((item.custom_id, file) for item in items.values())
        self.items += items.values()

    def _call_for(
        self, document: LocalFile, page: int | None, kind: type[Media]
    ) -> Call | InvalidRequestError:
        try:
            media = kind(document.read(page, self._dpi), self._detail)
        except InvalidRequestError as error:
            return error
        [request] = self._call.requests
        *earlier, turn = request.messages
        turn = replace(turn, parts=(media, *turn.parts))
        return replace(self._call, requests=(replace(request, messages=(*earlier, turn)),))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Files in natural order. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    try:
        paths = sorted(folder.iterdir(), key=_natural_order)
    except OSError:
        if not above:
            raise
        yield folder  # to get an error line
        return
    for path in paths:
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES:
            continue
        yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _natural_order(path: Path) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name.lower()), path.name
