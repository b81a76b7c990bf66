"""Idefics3 and SmolVLM: a picture is a grid of square tiles, and one more that shows all of it."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from msgspec import Meta, Struct
from PIL.Image import Resampling
from torch import Tensor
from transformers.models.idefics3.configuration_idefics3 import Idefics3Config
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from encoder_service.families.adapter import Adapter, Setup, read_options
from encoder_service.families.configs import read_config
from encoder_service.families.pixels import Pixels, PixelSettings, blank
from encoder_service.media.picture import Picture, Size, library_versions
from shared.model.checkpoint import Checkpoint
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError

ROW_TOKEN = "<image>"
_BORDER_TOKEN = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # transformers never scales a picture beyond this
_MOST_TILES_A_SIDE = 6  # the tokenizer names no further rows or columns


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=1)]


class Idefics3Options(Struct, frozen=True):
    """The `mm_processor_kwargs` that this family takes."""

    do_image_splitting: bool | None = None
    size: Edge | None = None


class Idefics3Preprocessing(PixelSettings, frozen=True):
    """The image processor's config, with transformers' defaults."""

    resample: Resampling = Resampling.LANCZOS
    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)  # of a tile
    do_image_splitting: bool = True


class Idefics3(Adapter[Pixels]):
    kinds: ClassVar[tuple[str, ...]] = ("image",)
    _OPTIONS: ClassVar[type[Idefics3Options]] = Idefics3Options

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.read_processor("image_processor", Idefics3Preprocessing)
        self._tile = self.settings.max_image_size.longest_edge
        self.preprocessing = f"{self.settings} {library_versions()}"

        config = _read_config(setup.checkpoint)
        self._row_width = config.text_config.hidden_size
        self.piece_rows = (
            self._tile // config.vision_config.patch_size // config.scale_factor
        ) ** 2
        self.patches_per_row = config.scale_factor**2
        self._overview = f"{_BORDER_TOKEN}<global-img>{ROW_TOKEN * self.piece_rows}{_BORDER_TOKEN}"
        with torch.device("meta"):
            self._vision = Idefics3VisionTransformer(config.vision_config)
            self._connector = Idefics3Connector(config)
        setup.load(self._vision, "vision_model.")
        setup.load(self._connector, "connector.")
        super().__init__(setup, self._vision, self._connector)

    def describe(self, item: MediaItem) -> Layout:
        _, _, (columns, rows) = self._plan(item)
        slots = ROW_TOKEN * self.piece_rows
        lines = [
            "".join(f"{_BORDER_TOKEN}<row_{y + 1}_col_{x + 1}>{slots}" for x in range(columns))
            for y in range(rows)
        ]
        text = "\n".join([*lines, "", self._overview]) if lines else self._overview
        pieces = (self.piece_rows,) * (columns * rows + 1)
        return Layout(ROW_TOKEN, text, ROW_TOKEN, self._row_width, pieces)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        picture, size, (columns, rows) = self._plan(item)
        side, resample = self._tile, self.settings.resample
        image = picture.resized(size, resample)
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners[first_piece:]]
        return iter([np.asarray(tile) for tile in (*tiles, image.resize((side, side), resample))])

    @torch.inference_mode()
    def compute(self, *pieces: Pixels) -> Tensor:
        pixels = self.settings.normalised(np.stack(pieces), self._device)
        rows: Tensor = self._connector(self._vision(pixels).last_hidden_state)
        return rows.flatten(0, 1)

    def largest_piece(self) -> Pixels:
        return blank(self._tile, self._tile)

    def check_options(self, options: dict[str, Any]) -> None:
        self._longest_edge(read_options(options, self._OPTIONS))

    def _longest_edge(self, options: Idefics3Options) -> int:
        edge = (options.size or self.settings.size).longest_edge
        most = max(self.settings.size.longest_edge, _MOST_TILES_A_SIDE * self._tile)
        if edge > most:
            raise InvalidRequestError(
                f"size.longest_edge in mm_processor_kwargs must be at most {most} for this model."
            )
        return edge

    def _plan(self, item: MediaItem) -> tuple[Picture, Size, Size]:
        """The picture, the size that it is first scaled to, and its grid: (0, 0) for none."""
        options = self._options(item, self._OPTIONS)
        edge, split = self._longest_edge(options), options.do_image_splitting
        if split is None:
            split = self.settings.do_image_splitting
        picture = Picture(item.data, self._max_pixels)
        size = scaled(picture.size, edge)
        if item.low_detail or not split or max(size) <= self._tile:
            return picture, size, (0, 0)
        return picture, size, _grid(size, self._tile)


# These two must round exactly as transformers does, which the order of the divisions decides.
def scaled(size: Size, edge: int) -> Size:
    width, height = _with_longest_side(size, edge)
    if size[0] >= size[1]:
        width, height = width, max(height + height % 2, 1)
    else:
        width, height = max(width + width % 2, 1), height
    if max(width, height) > _LONGEST_EDGE:
        width, height = _with_longest_side((width, height), _LONGEST_EDGE)
    return max(width, 1), max(height, 1)


def _grid(size: Size, tile: int) -> Size:
    width, height = _with_longest_side(size, math.ceil(max(size) / tile) * tile)
    return max(math.ceil(width / tile), 1), max(math.ceil(height / tile), 1)


def _with_longest_side(size: Size, side: int) -> Size:
    aspect = size[0] / size[1]
    return (side, int(side / aspect)) if aspect >= 1 else (int(side * aspect), side)


def _read_config(checkpoint: Checkpoint) -> Any:
    """SmolVLM2's tower is this one under another name."""
    saved = checkpoint.config
    vision = {**saved.get("vision_config", {}), "model_type": "idefics3_vision"}
    # The default pad token lies outside small vocabularies, which transformers warns of.
    renamed = {"model_type": "idefics3", "vision_config": vision, "pad_token_id": None}
    config = read_config(saved | renamed, Idefics3Config)
    # Under this setting the tower builds no mask for a tile without padding.
    config.vision_config._attn_implementation = "sdpa"
    return config
