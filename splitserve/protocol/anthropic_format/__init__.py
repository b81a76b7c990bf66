"""Anthropic's Messages API, to and from records."""

from splitserve.protocol.anthropic_format.requests import parse_messages
from splitserve.protocol.anthropic_format.writer import MessageWriter

__all__ = ["MessageWriter", "parse_messages"]
