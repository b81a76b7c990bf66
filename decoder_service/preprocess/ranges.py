"""Range checks, worded alike for every option."""

import sys
from collections.abc import Collection
from typing import TypeVar

from splitserve.protocol.errors import InvalidRequestError

Number = TypeVar("Number", int, float)

LARGEST = sys.float_info.max


def within(name: str, value: Number, low: Number, high: Number, flag: str = "") -> Number:
    if not low <= value <= high:  # NaN fails too
        bounds = f"finite and at least {low}" if high == LARGEST else f"from {low} to {high}"
        raise InvalidRequestError(f"{name} must be {bounds}{flag}, not {value}.")
    return value


def check_token_ids(where: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        within(f"A token id in {where}", token, 0, vocab_size - 1)
