"""InternVL: a picture is the grid of square tiles that best fits its shape, and a thumbnail.

Each sampled frame of a video is one tile.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct, field
from torch import Tensor
from transformers.models.internvl.configuration_internvl import InternVLConfig
from transformers.models.internvl.modeling_internvl import (
    InternVLMultiModalProjector,
    InternVLVisionModel,
)

from encoder_service.families.adapter import Adapter, Setup, read_options
from encoder_service.families.configs import check_projector, read_config, refuse
from encoder_service.families.pixels import (
    CLIP_MEAN,
    CLIP_STD,
    Colour,
    Pixels,
    PixelSettings,
    blank,
)
from encoder_service.media.container import ffmpeg_versions
from encoder_service.media.picture import Picture, Size, library_versions
from encoder_service.media.video import FrameCount, FrameRate, VideoReader, resized_frame
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError

_START_TOKEN, _ROW_TOKEN, _END_TOKEN, _VIDEO_TOKEN = "<img>", "<IMG_CONTEXT>", "</img>", "<video>"
_DEFAULT_FRAMES = 8  # as in transformers' examples; its processor would take every frame

TileCount = Annotated[int, Meta(ge=1, le=64)]


class InternVLSampling(Struct, frozen=True):
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # wins over `fps`


class InternVLOptions(InternVLSampling, frozen=True):
    crop_to_patches: bool = True  # whatever the checkpoint says, as in transformers' processor
    min_patches: TileCount | None = None
    max_patches: TileCount | None = None


class InternVLPreprocessing(PixelSettings, frozen=True):
    image_mean: Colour = CLIP_MEAN
    image_std: Colour = CLIP_STD
    size: dict[str, int] = field(default_factory=lambda: {"height": 384, "width": 384})
    min_patches: TileCount = 1
    max_patches: TileCount = 12


class InternVLVideoPreprocessing(InternVLSampling, frozen=True):
    """Frames are scaled as tiles are, since InternVL3.5's config has a size that cannot run."""

    initial_shift: bool | float = True


class InternVL(Adapter[Pixels]):
    kinds = ("image", "video")

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.read_processor("image_processor", InternVLPreprocessing)
        self._sampling = setup.read_processor("video_processor", InternVLVideoPreprocessing)
        self.preprocessing = (
            f"{self.settings} {self._sampling} {library_versions()} {ffmpeg_versions()}"
        )
        config = read_config(setup.checkpoint.config, InternVLConfig)
        vision = config.vision_config
        self._side, patch = vision.image_size[0], vision.patch_size[0]
        for name, found, implemented in (
            ("vision_feature_layer", config.vision_feature_layer, -1),
            ("vision_feature_select_strategy", config.vision_feature_select_strategy, "default"),
            ("downsample_ratio", config.downsample_ratio, 0.5),
            ("vision_config.image_size", [*vision.image_size], [self._side] * 2),
            ("vision_config.patch_size", [*vision.patch_size], [patch] * 2),
            ("initial_shift", self._sampling.initial_shift, True),
            ("size", self.settings.size, {"height": self._side, "width": self._side}),
        ):
            if found != implemented:
                refuse(name, found)
        check_projector(config)
        self._cells, odd = divmod(self._side // patch, 2)  # along a tile's side; a cell is a row
        if odd:
            refuse("vision_config.image_size", vision.image_size)
        self.piece_rows, self.patches_per_row = self._cells**2, 4
        self._row_width = config.text_config.hidden_size
        self._most_frames = config.text_config.max_position_embeddings // self.piece_rows
        with torch.device("meta"):
            self._vision = InternVLVisionModel(vision)
            self._projector = InternVLMultiModalProjector(config)
        setup.load(self._vision, "vision_tower.")
        setup.load(self._projector, "multi_modal_projector.")
        super().__init__(setup, self._vision, self._projector)

    def describe(self, item: MediaItem) -> Layout:
        if item.kind == "video":
            placeholder, tiles = _VIDEO_TOKEN, len(self._sample(item)[1])
            text = "\n".join(f"Frame{index + 1}: {self._run(1)}" for index in range(tiles))
        else:
            _, (columns, rows) = self._plan(item)
            placeholder, tiles = _ROW_TOKEN, columns * rows + 1
            text = self._run(tiles)
        return Layout(placeholder, text, _ROW_TOKEN, self._row_width, (self.piece_rows,) * tiles)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        side, resample = self._side, self.settings.resample
        if item.kind == "video":
            video, indices = self._sample(item)
            frames = video.frames(indices[first_piece:])
            return (np.asarray(resized_frame(frame, (side, side), resample)) for frame in frames)
        picture, (columns, rows) = self._plan(item)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = []
        if corners := corners[first_piece:]:
            canvas = picture.resized((columns * side, rows * side), resample)
            tiles = [canvas.crop((x, y, x + side, y + side)) for x, y in corners]
        thumbnail = picture.resized((side, side), resample)
        return iter([np.asarray(tile) for tile in (*tiles, thumbnail)])

    @torch.inference_mode()
    def compute(self, *pieces: Pixels) -> Tensor:
        pixels = self.settings.normalised(np.stack(pieces), self._device)
        patches = self._vision(pixels).last_hidden_state[:, 1:]  # the first is the class token
        # [piece, patch, width] -> [piece, row, column, y in cell, x in cell, width]
        cells = patches.unflatten(1, (self._cells, 2, self._cells, 2)).transpose(2, 3)
        rows: Tensor = self._projector(cells.flatten(3).flatten(0, 2))
        return rows

    def largest_piece(self) -> Pixels:
        return blank(self._side, self._side)

    def check_options(self, options: dict[str, Any]) -> None:
        self._tile_counts(read_options(options, InternVLOptions))

    def _run(self, tiles: int) -> str:
        return f"{_START_TOKEN}{_ROW_TOKEN * self.piece_rows * tiles}{_END_TOKEN}"

    def _tile_counts(self, options: InternVLOptions) -> range:
        least = options.min_patches or self.settings.min_patches
        most = options.max_patches or self.settings.max_patches
        if least > most:
            raise InvalidRequestError(
                f"min_patches is {least} and max_patches only {most}; set both in "
                "mm_processor_kwargs."
            )
        return range(least, most + 1)

    def _plan(self, item: MediaItem) -> tuple[Picture, Size]:
        """The picture and its grid: (0, 0) where the thumbnail is all."""
        options = self._options(item, InternVLOptions)
        counts, picture = self._tile_counts(options), Picture(item.data, self._max_pixels)
        grid = _best_grid(picture.size, counts, self._side)
        whole = item.low_detail or not options.crop_to_patches or grid == (1, 1)
        return picture, (0, 0) if whole else grid

    def _sample(self, item: MediaItem) -> tuple[VideoReader, list[int]]:
        """The frames in the middle of equal stretches."""
        options = self._options(item, InternVLOptions)
        asked = options if options.num_frames or options.fps else self._sampling
        video = VideoReader(item.data, self._max_pixels)
        total, count = video.frame_count, asked.num_frames or _DEFAULT_FRAMES
        if asked.fps and not asked.num_frames:
            count = max(int(total / video.fps * asked.fps), 1)
        if (count := min(count, total)) > self._most_frames:
            raise InvalidRequestError(
                f"The video would be {count:,} frames, and this model's context holds "
                f"{self._most_frames}; lower fps or num_frames."
            )
        indices = [(2 * index + 1) * total // (2 * count) for index in range(count)]
        video.check_cost(indices)
        return video, indices


def _best_grid(size: Size, counts: range, side: int) -> Size:
    """The columns and rows nearest to the picture's shape.

    Of grids that are equally near, a later one wins if the picture has over half its pixels.
    """
    (width, height), best, least_error = size, (1, 1), math.inf
    grids = ((x, count // x) for count in counts for x in range(1, count + 1) if count % x == 0)
    for columns, rows in grids:
        error = abs(width / height - columns / rows)
        fills = 2 * width * height > columns * rows * side**2
        if error < least_error or (error == least_error and fills):
            best, least_error = (columns, rows), error
    return best
