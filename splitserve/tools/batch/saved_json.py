"""JSON objects as people and their tools save them."""

import json
from collections.abc import Callable
from typing import Any


def _number(text: str) -> float:
    """Data frames and spreadsheets write 200 as 200.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


def load_object(data: bytes, parse_float: Callable[[str], float] = _number) -> dict[str, Any]:
    """Raises a `ValueError` that says what the data is instead, such as "empty"."""
    try:
        value = json.loads(data, parse_float=parse_float)
    except UnicodeError:
        raise ValueError("not UTF-8") from None
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        place = f"{error.msg.removesuffix(' at')} near {excerpt!r}"
        raise ValueError(f"not JSON ({place})" if error.doc.strip() else "empty") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value
