"""The request options that all items of a batch share: `--body` and `--schema`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from splitserve.protocol.errors import InvalidRequestError, NotFoundError
from splitserve.tools.batch.saved_json import load_object

_LIMITS = ("max_completion_tokens", "max_tokens")  # a request that has both means the first
_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def read_options(body: str, schema: Path | None) -> dict[str, Any]:
    """`body` is a JSON object, or `@` and the name of a file that holds one."""
    if body.startswith("@"):
        options = _read_object(Path(body[1:]).expanduser())
    else:
        options = _typed_object(body)
    if schema is None:
        return options
    if options.get("response_format"):
        raise InvalidRequestError("--schema and the response_format in --body clash; give one.")
    # As text, so that the order of its properties, which answers follow, counts in the digests.
    described = {"name": "answer", "schema": json.dumps(_read_schema(schema), ensure_ascii=False)}
    return options | {"response_format": {"type": "json_schema", "json_schema": described}}


@contextmanager
def blaming_options() -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, NotFoundError) as error:
        raise InvalidRequestError(f"Every item would fail on --body or --schema: {error}") from None


def split_limit(body: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """A request's other fields, and its `max_tokens`. An invalid one stays, to be refused."""
    limits = {name: body[name] for name in _LIMITS if type(body.get(name, "")) in (int, type(None))}
    others = {name: value for name, value in body.items() if name not in limits}
    return others, next((limit for limit in limits.values() if limit is not None), None)


def overridden(body: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A limit among the overrides replaces the body's under either of its names."""
    return (split_limit(body)[0] if overrides.keys() & _LIMITS else body) | overrides


def _read_schema(path: Path) -> dict[str, Any]:
    schema = _read_object(path)
    for wrapper in ("json_schema", "schema"):  # as copied from a request to OpenAI
        if isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not schema.keys() & _KEYWORDS:  # such as an example of an answer
        raise InvalidRequestError(
            f"{path} is no JSON Schema, and would allow any answer; "
            'write it as {"type": "object", "properties": {...}}.'
        )
    return schema


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return load_object(path.read_bytes())
    except ValueError as error:
        raise InvalidRequestError(f"{path} is {error}; save one JSON object in it.") from None


def _typed_object(text: str) -> dict[str, Any]:
    try:
        # Version 1 results hold a digest of this, in which 1.0 is not 1.
        return load_object(text.encode(errors="surrogateescape"), parse_float=float)
    except ValueError as error:
        raise InvalidRequestError(f"--body is {error}; give a JSON object, or @FILE.") from None
