"""The id that ties together a request's reply, its error and its lines in the log."""

import re
import secrets

REQUEST_ID = "x-request-id"

_SAFE = re.compile(r"[!-~]{1,128}")  # it goes back out in headers, and into logs


def take_or_make(given: object) -> str:
    return given if isinstance(given, str) and _SAFE.fullmatch(given) else secrets.token_hex(16)
