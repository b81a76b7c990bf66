"""Derives options and `SPLITSERVE_*` variables from the fields of the settings."""

import inspect
import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from splitserve.settings import Flag, ServerSettings, ServiceSettings, flags_of

_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("i", 1024))
}
_COUNT_UNITS = {"k": 1000, "m": 1000**2, "g": 1000**3, "K": 1024, "M": 1024**2, "G": 1024**3}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

Command = TypeVar("Command", bound=Callable[..., None])


@dataclass(frozen=True)
class Option:
    """One setting, as it is typed."""

    setting: str
    kind: Any
    flag: Flag
    default: Any

    @property
    def name(self) -> str:
        return ("--no-" if self.default is True else "--") + self.setting.replace("_", "-")

    @property
    def variable(self) -> str:
        return "SPLITSERVE_" + self.name[2:].replace("-", "_").upper()

    @property
    def repeats(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def shown_default(self) -> str:
        if not self.default or self.kind is bool:
            return ""
        return format_size(self.default) if self.flag.size else str(self.default)

    @property
    def help(self) -> str:
        if get_origin(self.kind) is Literal:
            return f"{self.flag.help} One of {', '.join(get_args(self.kind))}."
        return self.flag.help

    def parameter(self, panel: str | None) -> inspect.Parameter:
        """Typer hands over plain text, so that flags and variables are read by the same code."""
        option = typer.Option(
            f"{self.name}/{self.flag.opposite}" if self.flag.opposite else self.name,
            *self.flag.aliases,
            help=self.help + (f" Default: {self.shown_default}." if self.shown_default else ""),
            metavar=None if self.kind is bool else self._format()[0],
            show_default=False,
            rich_help_panel=panel,
        )
        typed = (bool if self.kind is bool else list[str] if self.repeats else str) | None
        return inspect.Parameter(
            self.setting,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[typed, option],
        )

    def read(self, typed: str | list[str] | bool | None) -> Any:
        """The value from the command line, else from the environment, else None."""
        if isinstance(typed, bool):
            return typed != self.default
        if isinstance(typed, list):
            return tuple(typed)
        if isinstance(typed, str):
            return self._parse(typed, self.name)
        if not (text := os.environ.get(self.variable, "").strip()):
            return None
        if self.repeats:
            return tuple((text if self.flag.key else text.replace(",", " ")).split())
        return self._parse(text, self.variable)

    def _parse(self, text: str, source: str) -> Any:
        if text.lower() in self.flag.synonyms:
            return self.flag.synonyms[text.lower()]
        _, expected, parse = self._format()
        try:
            return parse(text)
        except (ValueError, KeyError):
            raise typer.BadParameter(f"{text!r} is not {expected}.", param_hint=source) from None

    def _format(self) -> tuple[str, str, Callable[[str], Any]]:
        """The value's name in the help, its description in an error, and its parser."""
        kinds = (self.kind, *get_args(self.kind))
        if self.flag.size:
            return "SIZE", "a size such as 512MiB or 2GB", parse_size
        if self.kind is bool:
            return "", "1 or 0", lambda text: _SWITCH[text.lower()] != self.default
        if get_origin(self.kind) is dict:
            return "JSON", "a JSON object", parse_object
        if int in kinds:
            return "N", "a whole number", parse_count
        if float in kinds:
            return "NUMBER", "a number", float
        return "TEXT", "text", str


def options_of(settings: type[ServiceSettings]) -> list[Option]:
    defaults = settings()
    return [
        Option(name, kind, flag, getattr(defaults, name))
        for name, (kind, flag) in flags_of(settings).items()
    ]


def variables() -> set[str]:
    """Every environment variable that a command reads."""
    return {"SPLITSERVE_MODEL", "SPLITSERVE_SERVER"} | {
        option.variable for option in options_of(ServerSettings)
    }


def with_flags(
    settings: type[ServiceSettings], *, without: Collection[str] = (), panel: str | None = None
) -> Callable[[Command], Command]:
    """Show Typer the settings' options in place of a command's `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        derived = [o.parameter(panel) for o in options_of(settings) if o.setting not in without]
        command.__signature__ = signature.replace(parameters=own + derived)  # type: ignore[attr-defined]
        return command

    return decorate


def read_flags(settings: type[ServiceSettings], flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that a command's `**flags` or the environment give."""
    values = {
        o.setting: o.read(flags[o.setting]) for o in options_of(settings) if o.setting in flags
    }
    return {name: value for name, value in values.items() if value is not None}


def parse_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmgKMG])", text.strip())
    return int(Decimal(found[1]) * _COUNT_UNITS[found[2]]) if found else int(text)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]i?)?b?", text.strip().lower())
    if not found:
        raise ValueError(text)
    return int(Decimal(found[1]) * _UNITS[found[2] or ""])


def format_size(size: int) -> str:
    units = ("TiB", "GiB", "MiB", "KiB", "B")
    return next(
        f"{size // parse_size('1' + u)}{u}" for u in units if not size % parse_size("1" + u)
    )


def parse_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value
