"""What the two services tell each other about a media item."""

from typing import Any

from msgspec import Struct

PART_BYTES = 512 * 1024  # of a file in one message


class MediaItem(Struct, frozen=True):
    """All that an item's embedding rows depend on, beside the encoder itself."""

    kind: str
    data: bytes
    low_detail: bool
    options: dict[str, Any]  # the request's `mm_processor_kwargs` over the server's


class DrawnPage(Struct, frozen=True):
    """One page of a document, as a picture's file."""

    data: bytes
    rows: int  # in its layout
    page_count: int  # of the whole document


class Layout(Struct, frozen=True):
    """How an item appears in the prompt, and in which pieces its rows are computed."""

    placeholder: str  # what the chat template writes for the item; empty if it knows no such kind
    text: str  # what replaces the placeholder, control tokens included
    row_token: str  # the control token in `text` that takes one embedding row each time
    row_width: int
    pieces: tuple[int, ...]  # the rows of each piece, in order

    # A *run* is a stretch of `text` that is nothing but `row_token`.
    bidirectional: bool = False  # the rows of a run all see each other
    # For rotary positions on three axes: (time, height, width) of each row, flattened and counted
    # from where its run starts; and how far each run moves the position on.
    rotary: tuple[int, ...] = ()
    advances: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return sum(self.pieces)
