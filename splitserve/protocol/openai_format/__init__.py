"""OpenAI's chat and text completions, to and from records, for the HTTP edge and `batch`."""

from splitserve.protocol.dialect.call import Call
from splitserve.protocol.openai_format.requests import (
    parse_chat,
    parse_completion,
    parse_detokenize,
    parse_tokenize,
)
from splitserve.protocol.openai_format.responses import CompletionWriter, error_body, models_body

__all__ = [
    "Call",
    "CompletionWriter",
    "error_body",
    "models_body",
    "parse_chat",
    "parse_completion",
    "parse_detokenize",
    "parse_tokenize",
]
