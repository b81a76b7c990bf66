"""Requests in OpenAI's batch format: one JSON object a line."""

import json
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format import Call, parse_chat, parse_completion
from splitserve.tools.batch.items import BatchItem, digest
from splitserve.tools.batch.options import blaming_options, overridden, split_limit
from splitserve.tools.batch.saved_json import load_object

_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"
_PARSERS: dict[str, Callable[[bytes], Call]] = {
    _CHAT: parse_chat,
    _COMPLETION: parse_completion,
}
_TRIVIAL: dict[str, dict[str, Any]] = {
    _CHAT: {"messages": [{"role": "user", "content": "a"}]},
    _COMPLETION: {"prompt": "a"},
}
_RELATIVE = {  # valid or not by a line's fields
    *("top_logprobs", "continue_final_message", "best_of"),
    *("tools", "tool_choice", "functions", "function_call"),
}
_PADDING = " \t\n\ufeff\x1a\xa0"  # joined files have a BOM inside; DOS tools end with Ctrl-Z

_Line = tuple[int, BatchItem, tuple[str, dict[str, Any]] | InvalidRequestError]


class RequestFile:
    """Read twice, once for the ids and once for the work, so that it need not fit in memory."""

    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        self._path = path
        self._overrides = overrides
        self.job, self.job_v1 = digest(split_limit(overrides)[0]), digest(overrides)
        self.items = []
        urls = set()
        first_problem = None
        for _, item, content in self._lines():
            self.items.append(item)
            if isinstance(content, InvalidRequestError):
                first_problem = first_problem or content
            else:
                urls.add(content[0])
        if not any(item.custom_id for item in self.items):
            raise InvalidRequestError(
                f"{path} holds no batch request. {first_problem or 'It is empty.'} "
                "For media files or PDFs, give --prompt."
            )
        shared = {name: value for name, value in overrides.items() if name not in _RELATIVE}
        with blaming_options():
            self.probes = _probes(sorted(urls), shared) if shared else []

    def digest_of(self, item: BatchItem) -> str:
        return item.digest

    def calls(
        self, done: Container[str | None]
    ) -> Iterator[tuple[BatchItem, Call | InvalidRequestError]]:
        for number, item, content in self._lines():
            if item.custom_id in done:
                continue
            if isinstance(content, InvalidRequestError):
                yield item, content
                continue
            try:
                yield item, _call(*content)
            except InvalidRequestError as error:
                yield item, InvalidRequestError(f"Line {number}: {error}")

    def _lines(self) -> Iterator[_Line]:
        taken: set[str] = set()
        for number, text in _read_lines(self._path):
            custom_id = None
            try:
                fields = _parse(text)
                custom_id = _new_id(fields, taken)
                url, body = _request(fields)
            except ValueError as error:
                problem = InvalidRequestError(f"Line {number}: {error}")
                yield number, BatchItem(custom_id, digest(text), digest(text)), problem
            else:
                sent = overridden(body, self._overrides)
                digests = digest([url, body]), digest([url, split_limit(body)[0]])
                yield number, BatchItem(custom_id, *digests, split_limit(sent)[1]), (url, sent)


def _probes(urls: list[str], options: dict[str, Any]) -> list[Call]:
    """Options that only one of the endpoints takes fail the other's lines, and not the batch."""
    probes, refusals = [], []
    for url in urls:
        try:
            probes.append(_call(url, _TRIVIAL[url] | options))
        except InvalidRequestError as error:
            refusals.append(error)
    if refusals and not probes:
        raise refusals[0]
    return probes


def _call(url: str, body: dict[str, Any]) -> Call:
    return _PARSERS[url](json.dumps(body).encode())


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    try:
        with path.open(encoding=encoding, errors=errors) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip(_PADDING):
                    yield number, text
    except UnicodeError:
        raise InvalidRequestError(f"{path} is not valid {encoding}; save it as UTF-8.") from None


def _parse(text: str) -> dict[str, Any]:
    if text.startswith("["):
        raise ValueError(
            "it starts a JSON array; write one object on each line, as `jq -c .[]` does."
        )
    try:
        return load_object(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise ValueError(f"it is {error}; write one JSON object on each line, in UTF-8.") from None


def _new_id(fields: dict[str, Any], taken: set[str]) -> str:
    value = fields.get("custom_id")
    if type(value) not in (str, int) or value == "":
        raise ValueError('it needs a "custom_id", a string that no other line has.')
    if (custom_id := str(value)) in taken:
        raise ValueError(f"an earlier line has the custom_id {custom_id!r}; make each unique.")
    taken.add(custom_id)
    return custom_id


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError('it needs a "body", the request as a JSON object.')
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise ValueError(f'"method" must be "POST", not {fields["method"]!r}.')
    if (url := str(fields.get("url") or _CHAT).strip()) not in _PARSERS:
        raise ValueError(f'"url" must be {" or ".join(_PARSERS)}, not {url!r}.')
    return url, body
