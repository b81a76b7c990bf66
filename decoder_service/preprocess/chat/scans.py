"""Limits for a template whose work grows with the square of a conversation, as Gemma 4's does.

From each message it scans the others, and for each result the calls before it. A rendering cannot
be interrupted, and the other long prompts wait for it.
"""

import re

from decoder_service.preprocess.ranges import within
from splitserve.protocol.records import Message

_SCAN = re.compile(r"\brange\(\s*loop\.index")
_MOST_MESSAGES = 1500
_MOST_PAIRS = 2**18  # 512 calls in one turn, and their results
_REASON = " for this model's chat template"


def has_scans(template: str) -> bool:
    return bool(_SCAN.search(template))


def check_scans(messages: tuple[Message, ...]) -> None:
    within("The number of messages", len(messages), 0, _MOST_MESSAGES, _REASON)
    calls = pairs = 0
    for message in messages:
        if message.role == "tool":
            pairs += calls
        else:
            calls = len(message.tool_calls)
    within("The sum of each turn's calls times its results", pairs, 0, _MOST_PAIRS, _REASON)
