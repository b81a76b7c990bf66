"""OpenAI's JSON, to and from records. It knows no server: the HTTP edge and `batch` both use it."""

from splitserve.protocol.openai_format.requests import (
    Call,
    parse_chat,
    parse_completion,
    parse_detokenize,
    parse_tokenize,
)
from splitserve.protocol.openai_format.responses import Writer, error_body, models_body

__all__ = [
    "Call",
    "Writer",
    "error_body",
    "models_body",
    "parse_chat",
    "parse_completion",
    "parse_detokenize",
    "parse_tokenize",
]
