"""What a batch works through, whether it comes from a file of requests or from a folder."""

import hashlib
import json
from collections.abc import Container, Iterator
from typing import Protocol

from msgspec import Struct

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format import Call


class BatchItem(Struct, frozen=True):
    custom_id: str | None  # None for a line that names none, or one that is taken
    digest_v1: str  # of the request, or of a file's size: what version 1 results compare
    digest: str = ""  # of the content, less `max_tokens`; a file has none until it is read
    max_tokens: int | None = None


class Source(Protocol):
    job: str  # a digest of what all items share, less `max_tokens`
    job_v1: str  # with it
    items: list[BatchItem]
    probes: list[Call]  # the options that all items share, each with a trivial prompt

    def digest_of(self, item: BatchItem) -> str:
        """The item's `digest`, which may take reading its file."""

    def calls(
        self, done: Container[str | None]
    ) -> Iterator[tuple[BatchItem, Call | InvalidRequestError]]:
        """Read the items that are not done, one at a time."""


def digest(value: object) -> str:
    """Results store these, and seeds come from them: the recipe must never change."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
