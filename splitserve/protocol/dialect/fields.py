"""Reads a JSON object field by field, so that each fault and each leftover has a name."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from types import UnionType
from typing import Annotated, Any

import msgspec

from splitserve.protocol import strict_json
from splitserve.protocol.errors import InvalidRequestError

# The widths of the protos' fields, so that both protocols take the same numbers.
Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_MOST_GUESSES = 100  # of a caller's field names, to look for a misspelt one


class Fields:
    """The fields of one object that nobody has taken yet. A null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{path} must be an object.")
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""
        self._known: list[str] = []  # every name that was asked for

    def __contains__(self, name: str) -> bool:
        self._known.append(name)
        return name in self._left

    def path(self, name: str) -> str:
        return self._prefix + strict_json.shorten(name)

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self:
            return default
        value = self._left.pop(name)
        if type(value) in (kind.__args__ if isinstance(kind, UnionType) else (kind,)):
            return value
        return convert(value, kind, self.path(name))

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            guess = _closest(name, islice(self._left, _MOST_GUESSES))
            hint = f"; did you mean {name} for {strict_json.shorten(guess)}?" if guess else "."
            raise InvalidRequestError(f"{self.path(name)} is required{hint}")
        return self.take(name, kind)

    def child(self, name: str) -> "Fields":
        return Fields(self.take(name, object, {}), self.path(name))

    def children(self, name: str) -> Iterator["Fields"]:
        path = self.path(name)
        return (Fields(item, f"{path}[{i}]") for i, item in enumerate(self.take(name, list, [])))

    def one_of(self, name: str, words: Collection[str], default: str | None = None) -> str:
        """The field that says which kind of object this is."""
        word: str = self.require(name, str) if default is None else self.take(name, str, default)
        if word not in words:
            raise InvalidRequestError(
                f"{self.path(name)} '{strict_json.shorten(word)}' is not supported; "
                f"use {'one of ' * (len(words) > 1)}{', '.join(words)}."
            )
        return word

    def json_text(self, name: str, *, required: bool = False) -> Any:
        """A free-form object as text. It may have come as text."""
        value = (self.require if required else self.take)(name, str | dict)
        strict_json.check(value, self.path(name))
        return msgspec.json.encode(value).decode() if isinstance(value, dict) else value

    def refuse(self, name: str, advice: str) -> None:
        if name in self:
            raise InvalidRequestError(f"{self.path(name)} is not supported; {advice}.")

    def free_form(self, name: str, kind: Any = dict, default: Any = None) -> Any:
        value = self.take(name, kind, default)
        strict_json.check(value, self.path(name))
        return value

    def finish(
        self, harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuses what is left, unless it is harmless or has the value that changes nothing."""
        for name, value in self._left.items():
            if name in harmless:
                continue
            if neutral is None or name not in neutral:
                guess = _closest(name, (*self._known, *harmless, *(neutral or ())))
                hint = f"did you mean {guess}?" if guess else "leave it out."
                raise InvalidRequestError(f"{self.path(name)} is not supported; {hint}")
            if value != neutral[name]:
                allowed = msgspec.json.encode(neutral[name]).decode()
                raise InvalidRequestError(
                    f"{self.path(name)} is supported only as {allowed}; leave it out."
                )


def _closest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that differs from `name` as by a slip of the hand."""
    by_spelling = {each[:64].lower(): each for each in names}
    found = get_close_matches(name[:64].lower(), by_spelling, n=1, cutoff=0.8)
    return by_spelling[found[0]] if found else None


def convert(value: Any, kind: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).rpartition(" - at ")
        inner = place.partition("$")[2].rstrip("`") if reason else ""
        raise InvalidRequestError(f"{path}{inner} is invalid: {(reason or place)[:200]}.") from None
