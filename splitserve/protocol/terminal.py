"""Keeps text from users, files and models from acting on a terminal or forging a log line."""

import re

# C0 and C1 controls but tab and newline, line separators, and the stray bytes of file names.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
