"""OpenAI's Responses API, to and from records. It stores nothing: each body has the whole input."""

from splitserve.protocol.responses_format.requests import NO_HISTORY, parse_response
from splitserve.protocol.responses_format.writer import ResponseWriter

__all__ = ["NO_HISTORY", "ResponseWriter", "parse_response"]
