"""The file of results. Users keep it, so every release reads what any earlier one wrote."""

import codecs
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
from msgspec import Struct

from splitserve.protocol.errors import InvalidRequestError
from splitserve.tools.batch.items import BatchItem, digest

VERSION = 2
_LINE_START = b'{"id": "batch_req_'
_SYNC_INTERVAL_S = 5.0


class Origin(Struct, frozen=True, kw_only=True):
    """A line's `splitserve` field: what its answer was made from."""

    version: int
    job: str
    input: str
    model: str
    checkpoint: str
    dtype: str
    fingerprint: str
    quantization: str | None = None  # from version 2 on
    max_tokens: int | None = None  # likewise


class Result(Struct, frozen=True, kw_only=True):
    """What stays in memory of one line."""

    custom_id: str | None
    origin: Origin
    failed: bool
    cut_off: bool
    start: int  # in the file
    size: int


class ResultFile:
    """Appends whole lines, and changes earlier ones only by replacing the file atomically."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{path} is not a regular file; name a file for the results.")
        self.name = str(path)
        self.results: list[Result] = []
        self._path = path.resolve()
        self._file = self._open()
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self._read()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def append(self, item: BatchItem, origin: Origin, status: int, body: dict[str, Any]) -> Result:
        error = body.get("error")
        line = {
            "id": request_id(item),
            "custom_id": item.custom_id,
            "response": {"status_code": status, "request_id": request_id(item), "body": body},
            "error": error
            and {"code": error["code"] or error["type"], "message": error["message"]},
            "splitserve": msgspec.to_builtins(origin),
        }
        # An id with half a surrogate pair is written as its JSON escape.
        data = json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace")
        for separator in "\x85\u2028\u2029":  # some readers would split the line at these
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(data + b"\n")
        self._file.flush()
        if time.monotonic() > self._synced + _SYNC_INTERVAL_S:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()
        self.results.append(_summary(line, start, len(data)))
        return self.results[-1]

    def rewrite(self, results: Iterable[Result]) -> None:
        """Keep these lines alone, in this order."""
        if (results := list(results)) == self.results:
            return
        scratch = self._path.with_name(f".{self._path.name}.new")
        moved = []
        try:
            with scratch.open("wb") as new:
                shutil.copymode(self._path, scratch)
                for result in results:
                    self._file.seek(result.start)
                    moved.append(msgspec.structs.replace(result, start=new.tell()))
                    new.write(self._file.read(result.size) + b"\n")
                new.flush()
                os.fsync(new.fileno())
            if sys.platform == "win32":  # which cannot replace an open file
                self._file.close()
            scratch.replace(self._path)
        finally:
            scratch.unlink(missing_ok=True)
        with self._file:
            self._file, self.results = self._open(), moved

    def first_error(self) -> str:
        result = next(result for result in self.results if result.failed)
        self._file.seek(result.start)
        message: str = json.loads(self._file.read(result.size))["error"]["message"]
        return f"{result.custom_id}: {message}" if result.custom_id else message

    def _open(self) -> BinaryIO:
        file = self._path.open("a+b")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise InvalidRequestError(
                    f"Another batch is writing {self.name}; wait for it, or name another file."
                ) from None
        return file

    def _read(self) -> None:
        self._file.seek(0)
        has_bom = self._file.read(3) == codecs.BOM_UTF8
        start = self._file.seek(3 if has_bom else 0)
        raw = b"\n"
        for number, raw in enumerate(self._file, 1):
            if data := raw.rstrip():
                try:
                    self.results.append(self._parse(data, start))
                except (ValueError, LookupError, TypeError, RecursionError) as error:
                    if isinstance(error, json.JSONDecodeError | UnicodeError) and _is_torn(raw):
                        self._file.truncate(start)
                        return
                    raise InvalidRequestError(
                        f"Line {number} of {self.name} is no result of `splitserve batch`; "
                        "name another file, or delete that line."
                    ) from None
            start += len(raw)
        if not raw.endswith(b"\n"):
            self._file.write(b"\n")

    def _parse(self, data: bytes, start: int) -> Result:
        line = json.loads(data)
        if line["splitserve"]["version"] > VERSION:
            raise InvalidRequestError(
                f"A newer splitserve wrote {self.name}; upgrade to resume it."
            )
        return _summary(line, start, len(data))


def request_id(item: BatchItem) -> str:
    return f"batch_req_{digest([item.custom_id, item.digest_v1])}"


def _is_torn(raw: bytes) -> bool:
    """Whether this is the start of a line of ours. A power cut may have left zeros after it."""
    return not raw.endswith(b"\n") and _LINE_START.startswith(raw.rstrip(b"\0")[: len(_LINE_START)])


def _summary(line: dict[str, Any], start: int, size: int) -> Result:
    failed = line["error"] is not None
    choices = [] if failed else line["response"]["body"]["choices"]
    return Result(
        custom_id=msgspec.convert(line["custom_id"], str | None),
        origin=msgspec.convert(line["splitserve"], Origin),
        failed=failed,
        cut_off=any(choice["finish_reason"] == "length" for choice in choices),
        start=start,
        size=size,
    )
