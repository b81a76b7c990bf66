"""What the Qwen-VL models share: pictures and video keep their shape, within limits on pixels.

A piece is a picture, or a group of frames that the tower sees as one. Each row has a rotary
position in time, height and width.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from encoder_service.families.adapter import Adapter, Setup
from encoder_service.families.pixels import (
    CLIP_MEAN,
    CLIP_STD,
    MOST_ASPECT,
    Colour,
    Pixels,
    PixelSettings,
    blank,
    check_aspect,
)
from encoder_service.media.container import ffmpeg_versions
from encoder_service.media.picture import Picture, Size, library_versions
from encoder_service.media.video import FrameCount, FrameRate, VideoReader
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError

IMAGE_TOKEN, VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"
_LOW_DETAIL_ROWS = 64  # of a piece

PixelCount = Annotated[int, Meta(ge=1, le=2**40)]


class QwenOptions(Struct, frozen=True):
    min_pixels: PixelCount | None = None
    max_pixels: PixelCount | None = None
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # wins over `fps`


class PixelLimits(Struct, frozen=True):
    """Despite their names, the least and the most pixels."""

    shortest_edge: PixelCount | None = None
    longest_edge: PixelCount | None = None


class QwenPreprocessing(PixelSettings, frozen=True):
    """The image processor's config. Video processors have the same, and more."""

    image_mean: Colour = CLIP_MEAN
    image_std: Colour = CLIP_STD
    size: PixelLimits = PixelLimits()
    min_pixels: PixelCount | None = None  # the older place for the limits, which wins
    max_pixels: PixelCount | None = None

    def limits(self) -> tuple[int, int]:
        least = self.min_pixels or self.size.shortest_edge or 56 * 56
        return least, self.max_pixels or self.size.longest_edge or 28 * 28 * 1280


class QwenVideoPreprocessing(QwenPreprocessing, frozen=True):
    fps: FrameRate = 2.0
    num_frames: FrameCount | None = None
    min_frames: int = 4
    max_frames: Annotated[int, Meta(ge=1)] = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: int | None = None


@dataclass(frozen=True)
class Patches:
    frames: Pixels  # [frame, y, x, channel]; a picture is one frame
    settings: PixelSettings


@dataclass(frozen=True)
class Clip:
    video: VideoReader
    indices: list[int]  # of the sampled frames
    groups: list[list[int]]  # the same by piece, with the last one repeated to fill its group
    size: Size


class QwenVL(Adapter[Patches]):
    kinds = ("image", "video")

    def __init__(
        self,
        setup: Setup,
        config: Any,
        tower: Any,
        images: QwenPreprocessing,
        videos: QwenVideoPreprocessing,
    ) -> None:
        self._images, self._videos = images, videos
        self.preprocessing = f"{images} {videos} {library_versions()} {ffmpeg_versions()}"
        vision = config.vision_config
        self._patch, self._merge = vision.patch_size, vision.spatial_merge_size
        self._cell: int = self._patch * self._merge  # the side of the square that makes one row
        self._group: int = vision.temporal_patch_size
        self._row_width = config.text_config.hidden_size
        self._context = config.text_config.max_position_embeddings
        most_pixels = max(images.limits()[1], videos.limits()[1] // self._frames_counted(1))
        self._most_piece_rows = min(max(most_pixels // self._cell**2, MOST_ASPECT), self._context)

        with torch.device("meta"):
            self._vision = tower(vision)
        self._vision.rotary_emb = type(self._vision.rotary_emb)(vision)  # it has no weights
        setup.load(self._vision, "visual.")
        super().__init__(setup, self._vision)

    @abstractmethod
    def _sample(self, video: VideoReader, fps: float, count: int | None) -> list[int]:
        """The frames that the family's processor takes: `count`, or else `fps` a second."""

    @abstractmethod
    def _frames_counted(self, frames: int) -> int:
        """How many of a clip's frames count against the limits on pixels."""

    @abstractmethod
    def _capped(self, least: int, most: int, frames: int) -> int:
        """The most pixels under the processor's `cap_pixels_per_frame`."""

    @abstractmethod
    def _describe_clip(self, clip: Clip) -> Layout: ...

    def describe(self, item: MediaItem) -> Layout:
        if item.kind == "video":
            return self._describe_clip(self._plan_clip(item))
        return self._one_run(IMAGE_TOKEN, self._plan_picture(item)[1], [0])

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Patches]:
        if item.kind == "video":
            return self._prepare_clip(self._plan_clip(item), first_piece)
        picture, size = self._plan_picture(item)
        image = picture.resized(size, self._images.resample)
        return iter([Patches(np.asarray(image)[None], self._images)])

    @torch.inference_mode()
    def compute(self, piece: Patches) -> Tensor:
        _, height, width, _ = piece.frames.shape
        grid = torch.tensor([[1, height // self._patch, width // self._patch]], device=self._device)
        return self._rows_of(self._vision(self.patches(piece).to(self._device), grid))

    def largest_piece(self) -> Patches:
        return Patches(blank(1, self._cell, self._most_piece_rows * self._cell), self._images)

    def patches(self, piece: Patches) -> Tensor:
        """The tower's input: the patches that make one row lie together."""
        pixels = piece.settings.normalised(piece.frames).expand(self._group, -1, -1, -1)
        cell = (-1, self._merge, self._patch)
        # [frame, channel, y, x] -> [row, column, y in cell, x in cell, channel, frame, y, x]
        cut: Tensor = pixels.unflatten(3, cell).unflatten(2, cell).permute(2, 5, 3, 6, 1, 0, 4, 7)
        return cut.flatten(4).flatten(0, 3)

    def _rows_of(self, output: Any) -> Tensor:
        rows: Tensor = output.pooler_output
        return rows

    def _one_run(self, token: str, size: Size, times: list[int]) -> Layout:
        """One piece at each of `times`, with no text between them."""
        columns, rows = (length // self._cell for length in size)
        axes = np.meshgrid(times, range(rows), range(columns), indexing="ij")
        rotary = np.stack(axes, axis=-1).ravel()
        pieces = (rows * columns,) * len(times)
        return Layout(
            token,
            token * sum(pieces),
            token,
            self._row_width,
            pieces,
            rotary=tuple(rotary.tolist()),
            advances=(int(rotary.max()) + 1,),
        )

    def _plan_picture(self, item: MediaItem) -> tuple[Picture, Size]:
        limits = self._limits(item, self._images, 1)
        picture = Picture(item.data, self._max_pixels)
        return picture, self._fitted(picture.size, *limits)

    def _plan_clip(self, item: MediaItem) -> Clip:
        options, settings = self._options(item, QwenOptions), self._videos
        video = VideoReader(item.data, self._max_pixels)
        count = options.num_frames or (None if options.fps else settings.num_frames)
        indices = self._sample(video, options.fps or settings.fps, count)
        video.check_cost(indices)
        filled = indices + indices[-1:] * (-len(indices) % self._group)
        groups = [filled[i : i + self._group] for i in range(0, len(filled), self._group)]
        counted = self._frames_counted(len(indices))
        least, most = self._limits(item, settings, counted)
        if settings.cap_pixels_per_frame and not item.low_detail:
            most = self._capped(least, most, len(indices))
        size = self._fitted(self._frame_size(video), least, most, counted, len(groups))
        return Clip(video, indices, groups, size)

    def _frame_size(self, video: VideoReader) -> Size:
        return video.size

    def _prepare_clip(self, clip: Clip, first_piece: int) -> Iterator[Patches]:
        frames = clip.video.frames([i for group in clip.groups[first_piece:] for i in group])
        resized = (np.asarray(frame.resize(clip.size, self._videos.resample)) for frame in frames)
        while group := list(islice(resized, self._group)):
            yield Patches(np.stack(group), self._videos)

    def _limits(self, item: MediaItem, settings: QwenPreprocessing, frames: int) -> tuple[int, int]:
        options, (least, most) = self._options(item, QwenOptions), settings.limits()
        least, most = options.min_pixels or least, options.max_pixels or most
        if item.low_detail:
            most = min(most, _LOW_DETAIL_ROWS * self._cell**2 * frames)
            least = min(least, most)
        return least, most

    def _fitted(self, size: Size, least: int, most: int, frames: int = 1, pieces: int = 1) -> Size:
        """The nearest size of whole cells within the limits, rounded as transformers rounds."""
        check_aspect(size)
        cell, pixels = self._cell, frames * size[0] * size[1]
        columns, rows = (round(length / cell) for length in size)
        if frames * columns * rows * cell**2 > most:
            shrink = math.sqrt(pixels / most)
            columns, rows = (max(math.floor(length / shrink / cell), 1) for length in size)
        elif frames * columns * rows * cell**2 < least:
            grow = math.sqrt(least / pixels)
            columns, rows = (math.ceil(length * grow / cell) for length in size)
        if columns * rows > self._most_piece_rows:
            raise InvalidRequestError(
                f"A picture or frame would take {columns * rows:,} tokens, and this model's limit "
                f"is {self._most_piece_rows:,}; lower min_pixels or max_pixels in "
                "mm_processor_kwargs."
            )
        if pieces * columns * rows > self._context:
            raise InvalidRequestError(
                f"The video would take {pieces * columns * rows:,} tokens, and the model's context "
                f"is {self._context:,}; lower max_pixels, fps or num_frames in mm_processor_kwargs."
            )
        return columns * cell, rows * cell
