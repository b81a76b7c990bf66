"""A request, as the step loop sees it: sequences to schedule, and a place for their results."""

from typing import Protocol

from msgspec import Struct

from decoder_service.plan import Sample
from decoder_service.scheduler.sequence import Sequence
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError, SplitserveError


class MediaInput(Struct, frozen=True):
    key: bytes  # equal keys mean equal rows
    item: MediaItem
    layout: Layout
    where: str  # its position in the request, for errors


def about_item(where: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"Cannot use {where}: {error}")


class EngineRequest(Protocol):
    sequences: list[Sequence]  # one for each choice
    media_inputs: dict[bytes, MediaInput]  # by key

    def add_sample(self, sequence: Sequence, sample: Sample) -> bool:
        """Returns whether the token ends its sequence. An error ends the whole request."""

    def flush(self, sequence: Sequence) -> None:
        """Makes one reply of the tokens that the sequence has gained since its last one."""

    def fail(self, error: SplitserveError) -> None: ...
