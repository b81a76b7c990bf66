"""Keeps the bulk of a large JSON text, which is base64, away from the parser.

msgspec, like Python's own parser, holds the GIL while it scans and builds a string, and no stream
moves meanwhile. So long runs of base64 are lifted out, each leaving a mark, and after parsing they
are put back a slice at a time.
"""

import secrets
import string
from typing import Any

_SLICE = 2**18  # bytes handled in one hold of the GIL
_BASE64 = (string.ascii_letters + string.digits + "+/-_=").encode()
_LONGEST_ESCAPE = len("ud83d")  # after its backslash, which may end the slice before
_DIGITS = 8


class LongStrings:
    def __init__(self) -> None:
        self._text: bytes | bytearray = b""
        self._mark = ""
        self._runs: list[range] = []

    def lift(self, text: bytes | bytearray) -> bytes | bytearray:
        """`text` with marks in place of the runs. Outside a string, neither is valid JSON."""
        for start in range(0, len(text) - _SLICE, _SLICE):
            end = start + _SLICE
            if text[start:end].translate(None, _BASE64):
                continue
            goes_on = self._runs and self._runs[-1].stop == start
            self._runs.append(
                range(self._runs.pop().start if goes_on else start + _LONGEST_ESCAPE, end)
            )
        if not self._runs:
            return text
        self._text, self._mark = text, f"#{secrets.token_hex(16)}"
        kept, at = bytearray(), 0
        for number, run in enumerate(self._runs):
            kept += text[at : run.start] + f"{self._mark}{number:0{_DIGITS}}".encode()
            at = run.stop
        return kept + text[at:]

    def restore(self, value: Any) -> Any:
        """What was parsed from the lifted text, with the runs in place of their marks."""
        if not self._runs:
            return value
        if isinstance(value, dict):
            return {self.restore(key): self.restore(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        return self._whole(value) if isinstance(value, str) and self._mark in value else value

    def offset(self, lifted_offset: int) -> int:
        """Where a byte of the lifted text was in the original."""
        for run in self._runs:
            if lifted_offset > run.start:
                lifted_offset += len(run) - len(self._mark) - _DIGITS
        return lifted_offset

    def _whole(self, marked: str) -> str:
        whole, *tails = marked.split(self._mark)
        for tail in tails:
            run = self._runs[int(tail[:_DIGITS])]
            for start in run[::_SLICE]:
                # CPython grows a local string in place, where `join` would copy all at once.
                whole += self._text[start : min(start + _SLICE, run.stop)].decode()
            whole += tail[_DIGITS:]
        return whole
