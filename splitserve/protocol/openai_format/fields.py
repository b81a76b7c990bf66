"""Reads a JSON object field by field, so that each fault and each leftover has a name."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

from splitserve.protocol import strict_json
from splitserve.protocol.errors import InvalidRequestError

# The widths of the protos' fields, so that both protocols take the same numbers.
Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Fields:
    """The fields of one object that nobody has taken yet. A null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{path} must be an object.")
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def path(self, name: str) -> str:
        return self._prefix + strict_json.shorten(name)

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._left:
            return default
        return convert(self._left.pop(name), kind, self.path(name))

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise InvalidRequestError(f"{self.path(name)} is required.")
        return self.take(name, kind)

    def child(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), self.path(name))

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
                raise InvalidRequestError(f"{self.path(name)} is not supported; leave it out.")
            if value != neutral[name]:
                allowed = msgspec.json.encode(neutral[name]).decode()
                raise InvalidRequestError(
                    f"{self.path(name)} is supported only as {allowed}; leave it out."
                )


def convert(value: Any, kind: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).rpartition(" - at ")
        inner = place.partition("$")[2].rstrip("`") if reason else ""
        raise InvalidRequestError(f"{path}{inner} is invalid: {(reason or place)[:200]}.") from None
