"""Log lines on stderr, as text or JSON. A record's `extra` fields appear in both."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from splitserve.protocol.terminal import one_line

_PACKAGES = ("splitserve", "shared", "encoder_service", "decoder_service", "__main__")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_tags: ContextVar[dict[str, str | int] | None] = ContextVar("log tags", default=None)


def configure(log_level: str, log_format: str) -> None:
    """Set up this process's logging. Other libraries get to log warnings and errors only."""
    level = logging.getLevelNamesMapping()[log_level.upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)


@contextmanager
def tagged(fields: Mapping[str, str]) -> Iterator[None]:
    """Adds `fields` to every line of the block, and of the tasks that it starts."""
    token = _tags.set(dict(fields))
    try:
        yield
    finally:
        _tags.reset(token)


def ids() -> dict[str, str]:
    """What the `tagged` block began with."""
    return {name: value for name, value in (_tags.get() or {}).items() if isinstance(value, str)}


def tally(**counts: int) -> None:
    """Adds to the counts that the remaining lines of the `tagged` block carry."""
    if (tags := _tags.get()) is not None:
        for name, count in counts.items():
            tags[name] = int(tags.get(name, 0)) + count


def _extra(record: logging.LogRecord) -> dict[str, object]:
    own = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    return {**(_tags.get() or {}), **own}


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        source = record.name.partition(".")[0].removesuffix("_service")
        fields = "".join(f" {name}={value}" for name, value in _extra(record).items())
        lines = [f"{time} {record.levelname:7} {source}: {record.getMessage()}{fields}"]
        if record.exc_info:
            # Indented, so that text inside an exception cannot pass for a record.
            lines += [f"  {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(one_line, lines))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _extra(record) | {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)
