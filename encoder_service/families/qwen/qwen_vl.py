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
from transformers.vision_utils import get_vision_position_ids

from encoder_service.families.adapter import Adapter, Setup, read_options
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
from encoder_service.media.video import FrameCount, FrameRate, VideoReader, resized_frame
from encoder_service.tower import Lengths, Rotary, axial_angles
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError

IMAGE_TOKEN, VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"
_LOW_DETAIL_ROWS = 64  # of a piece
_CONTEXT_SHARE = 0.9  # that an item is scaled down to, as in qwen-vl-utils; the rest is for text

PixelCount = Annotated[int, Meta(ge=1, le=2**40)]


class PixelLimits(Struct, frozen=True):
    """Despite their names, the least and the most pixels."""

    shortest_edge: PixelCount | None = None
    longest_edge: PixelCount | None = None


class AskedPixelLimits(PixelLimits, frozen=True, forbid_unknown_fields=True):
    """A checkpoint's may have further keys, but a request's would be a mistake."""


class QwenOptions(Struct, frozen=True):
    min_pixels: PixelCount | None = None  # these two win over `size`
    max_pixels: PixelCount | None = None
    size: AskedPixelLimits | None = None
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # wins over `fps`
    do_sample_frames: bool | None = None  # False takes every frame, and wins over both

    def limits(self, least: int, most: int) -> tuple[int, int]:
        """The least and the most pixels, given the checkpoint's."""
        size = self.size or PixelLimits()
        least = self.min_pixels or size.shortest_edge or least
        return least, self.max_pixels or size.longest_edge or most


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
        self.piece_rows = min(max(most_pixels // self._cell**2, MOST_ASPECT), self._context)
        self.patches_per_row = self._merge**2

        with torch.device("meta"):
            self._vision = tower(vision)
        # It has no weights to load, and before transformers 5.26 it had the second name.
        name = "rotary_emb" if hasattr(self._vision, "rotary_emb") else "rotary_pos_emb"
        self._head_dim = 4 * len(getattr(self._vision, name).inv_freq)
        self._ops, self._theta = setup.ops, vision.rope_parameters["rope_theta"]
        delattr(self._vision, name)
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

    @abstractmethod
    def _encode(self, states: Tensor, grids: Tensor, lengths: Lengths, rotary: Rotary) -> Tensor:
        """From embedded patches to rows. `grids` has each piece's (1, rows, columns) of patches."""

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
    def compute(self, *pieces: Patches) -> Tensor:
        sizes = (piece.frames.shape[1:3] for piece in pieces)
        grids = torch.tensor([(1, y // self._patch, x // self._patch) for y, x in sizes])
        states = self._vision.patch_embed(torch.cat([self.patches(piece) for piece in pieces]))
        positions = get_vision_position_ids(grids, self._merge).T.int().contiguous()  # y and x
        rotary = axial_angles(self._ops, positions.to(self._device), self._head_dim, self._theta)
        return self._encode(states, grids, tuple(grids.prod(1).tolist()), rotary)

    def largest_piece(self) -> Patches:
        return Patches(blank(1, self._cell, self.piece_rows * self._cell), self._images)

    def check_options(self, options: dict[str, Any]) -> None:
        limits = read_options(options, QwenOptions).limits(*self._images.limits())
        self._fitted((self._cell, self._cell), *limits)

    def patches(self, piece: Patches) -> Tensor:
        """The tower's input: the patches that make one row lie together."""
        pixels = piece.settings.normalised(piece.frames, self._device)
        pixels = pixels.expand(self._group, -1, -1, -1)
        cell = (-1, self._merge, self._patch)
        # [frame, channel, y, x] -> [row, column, y in cell, x in cell, channel, frame, y, x]
        cut: Tensor = pixels.unflatten(3, cell).unflatten(2, cell).permute(2, 5, 3, 6, 1, 0, 4, 7)
        return cut.flatten(4).flatten(0, 3)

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
        indices = self._frames(video, options)
        video.check_cost(indices)
        filled = indices + indices[-1:] * (-len(indices) % self._group)
        groups = [filled[i : i + self._group] for i in range(0, len(filled), self._group)]
        counted = self._frames_counted(len(indices))
        least, most = self._limits(item, settings, counted)
        if settings.cap_pixels_per_frame and not item.low_detail:
            most = self._capped(least, most, len(indices))
        size = self._fitted(self._frame_size(video), least, most, counted, len(groups))
        return Clip(video, indices, groups, size)

    def _frames(self, video: VideoReader, options: QwenOptions) -> list[int]:
        settings = self._videos
        if options.do_sample_frames is not False:
            count = options.num_frames or (None if options.fps else settings.num_frames)
            return self._sample(video, options.fps or settings.fps, count)
        if video.frame_count > settings.max_frames:
            raise InvalidRequestError(
                f"The video has {video.frame_count:,} frames, and this model takes "
                f"{settings.max_frames:,}; drop do_sample_frames from mm_processor_kwargs."
            )
        return list(range(video.frame_count))

    def _frame_size(self, video: VideoReader) -> Size:
        return video.size

    def _prepare_clip(self, clip: Clip, first_piece: int) -> Iterator[Patches]:
        frames = clip.video.frames([i for group in clip.groups[first_piece:] for i in group])
        resample = self._videos.resample
        resized = (np.asarray(resized_frame(frame, clip.size, resample)) for frame in frames)
        while group := list(islice(resized, self._group)):
            yield Patches(np.stack(group), self._videos)

    def _limits(self, item: MediaItem, settings: QwenPreprocessing, frames: int) -> tuple[int, int]:
        least, most = self._options(item, QwenOptions).limits(*settings.limits())
        if item.low_detail:
            most = min(most, _LOW_DETAIL_ROWS * self._cell**2 * frames)
            least = min(least, most)
        return least, most

    def _fitted(self, size: Size, least: int, most: int, frames: int = 1, pieces: int = 1) -> Size:
        """The nearest size of whole cells within the limits, rounded as transformers rounds.

        What would be too much for the tower or the context is scaled down, but not below `least`.
        """
        check_aspect(size)
        cell, pixels = self._cell, frames * size[0] * size[1]
        room = min(self.piece_rows, int(_CONTEXT_SHARE * self._context) // pieces)
        most = min(most, max(frames * room * cell**2, least))
        columns, rows = (round(length / cell) for length in size)
        if frames * columns * rows * cell**2 > most:
            shrink = math.sqrt(pixels / most)
            columns, rows = (max(math.floor(length / shrink / cell), 1) for length in size)
        elif frames * columns * rows * cell**2 < least:
            grow = math.sqrt(least / pixels)
            columns, rows = (math.ceil(length * grow / cell) for length in size)
        if columns * rows > self.piece_rows:
            raise InvalidRequestError(
                f"A picture or frame would take {columns * rows:,} tokens, and this model's limit "
                f"is {self.piece_rows:,}; lower min_pixels or max_pixels in mm_processor_kwargs."
            )
        if pieces * columns * rows > self._context:
            raise InvalidRequestError(
                f"The video would take {pieces * columns * rows:,} tokens, and the model's context "
                f"is {self._context:,}; lower min_pixels, fps or num_frames in mm_processor_kwargs."
            )
        return columns * cell, rows * cell
