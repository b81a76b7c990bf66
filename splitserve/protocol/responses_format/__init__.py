"""OpenAI's Responses API, to and from records. It stores nothing: each body has the whole input."""

from splitserve.protocol.responses_format.requests import parse_response
from splitserve.protocol.responses_format.writer import ResponseWriter

__all__ = ["ResponseWriter", "parse_response"]
