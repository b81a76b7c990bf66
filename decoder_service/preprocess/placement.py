"""Finds where each media item's rows lie in a prompt, and the rotary positions that follow."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from decoder_service.engine.request import MediaInput
from decoder_service.models.served import ServedModel
from decoder_service.scheduler.sequence import PlaceholderRange, Placement
from decoder_service.tokenizer.text import TextTokenizer
from shared.model.layout import Layout
from splitserve.protocol.errors import InvalidRequestError

AXES = 3
# How configs name the tokens that stand for media. Gemma 3's templates write its `boi` token.
_PLACEHOLDER_OPTIONS = [
    f"{kind}_token_{suffix}"
    for kind in ("image", "video", "audio", "boi")
    for suffix in ("id", "index")
]


class Prompt(Struct, frozen=True):
    tokens: tuple[int, ...]
    media: tuple[Placement, ...] = ()
    rotary: tuple[int, ...] = ()  # as in the plan's `Open`
    rotary_shift: int = 0


def placeholder_ids(model: ServedModel) -> frozenset[int]:
    found = map(model.checkpoint.config.get, _PLACEHOLDER_OPTIONS)
    return frozenset(t for t in found if isinstance(t, int) and model.spec.media_kinds)


def refuse_placeholders(
    tokens: Sequence[int], placeholders: frozenset[int], tokenizer: TextTokenizer
) -> None:
    """For a prompt that is no conversation. The model would see no media, and nobody would know."""
    if found := placeholders.intersection(tokens):
        position = min(map(tokens.index, found))
        raise InvalidRequestError(
            f"Token {position} of the prompt is {tokenizer.decode([tokens[position]])!r} (id "
            f"{tokens[position]}), which stands for media that only messages can carry; send "
            "messages, with score_token_ids if you want to score an answer."
        )


def place_rows(
    tokens: list[int], media_inputs: Sequence[MediaInput], tokenizer: TextTokenizer
) -> Prompt:
    layouts = [media_input.layout for media_input in media_inputs]
    row_tokens = {tokenizer.control_id(layout.row_token) for layout in layouts}
    positions = (position for position, token in enumerate(tokens) if token in row_tokens)
    media = tuple(Placement(a.key, _runs(a.layout, positions)) for a in media_inputs)
    if next(positions, None) is not None:
        raise InvalidRequestError("The chat template wrote more placeholders than media items.")
    if not any(layout.rotary for layout in layouts):
        return Prompt(tuple(tokens), media)
    return Prompt(tuple(tokens), media, *_rotary(len(tokens), layouts, media))


def _runs(layout: Layout, positions: Iterator[int]) -> tuple[PlaceholderRange, ...]:
    own = list(islice(positions, layout.rows))
    firsts = [row for row in range(len(own)) if not row or own[row] != own[row - 1] + 1]
    return tuple(
        PlaceholderRange(own[first], first, end - first, layout.bidirectional)
        for first, end in zip(firsts, [*firsts[1:], len(own)], strict=True)
    )


def _rotary(
    length: int, layouts: list[Layout], media: tuple[Placement, ...]
) -> tuple[tuple[int, ...], int]:
    """Text counts on along all axes at once, and a run of rows spreads out from where it starts."""
    axes: list[int] = []
    shift = 0

    def count_up_to(end: int) -> None:
        text = range(len(axes) // AXES + shift, end + shift)
        axes.extend(position for position in text for _ in range(AXES))

    for layout, placement in zip(layouts, media, strict=True):
        for run, advance in zip(placement.runs, layout.advances, strict=True):
            count_up_to(run.position)
            offsets = layout.rotary[AXES * run.first_row : AXES * (run.first_row + run.count)]
            axes.extend(run.position + shift + offset for offset in offsets)
            shift += advance - run.count
    count_up_to(length)
    return tuple(axes), shift
