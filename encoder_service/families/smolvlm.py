"""SmolVLM2: pictures as in Idefics3, and a video as a series of tiles, each with its time."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
from msgspec import Struct
from num2words import num2words  # type: ignore[import-untyped]

from encoder_service.families import idefics3
from encoder_service.families.adapter import Setup
from encoder_service.families.pixels import Pixels
from encoder_service.media.container import ffmpeg_versions
from encoder_service.media.video import FrameCount, FrameRate, VideoReader, resized_frame
from shared.model.layout import Layout, MediaItem

_SKIPPED_S = 1  # at each end of a long clip


class SmolVLMOptions(idefics3.Idefics3Options, frozen=True):
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # the most


class FrameSampling(Struct, frozen=True):
    fps: FrameRate
    max_frames: FrameCount


class SmolVLMVideoPreprocessing(idefics3.Idefics3Preprocessing, frozen=True):
    fps: FrameRate = 1.0
    num_frames: FrameCount = 64
    video_sampling: FrameSampling | None = None  # the older place for those two, which wins


class SmolVLM(idefics3.Idefics3):
    kinds = ("image", "video")
    _OPTIONS = SmolVLMOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._video = video = setup.read_processor("video_processor", SmolVLMVideoPreprocessing)
        self._sampling = video.video_sampling or FrameSampling(video.fps, video.num_frames)
        self.preprocessing += f" {video} {ffmpeg_versions()}"

    def describe(self, item: MediaItem) -> Layout:
        if item.kind != "video":
            return super().describe(item)
        video, indices = self._sample(item)
        text = (
            f"You are provided the following series of {num2words(len(indices))} frames from a "
            f"{timedelta(seconds=int(video.duration_s))} [H:MM:SS] video.\n"
        )
        for index in indices:
            minutes, seconds = divmod(int(index / video.fps), 60)
            text += f"\nFrame from {minutes:02d}:{seconds:02d}:{self._overview}"
        # The published chat template knows no video, so there is no placeholder.
        pieces = (self.piece_rows,) * len(indices)
        return Layout("", f"{text}\n\n", idefics3.ROW_TOKEN, self._row_width, pieces)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        if item.kind != "video":
            return super().prepare(item, first_piece)
        return self._prepare_video(item, first_piece)

    def _prepare_video(self, item: MediaItem, first_piece: int) -> Iterator[Pixels]:
        video, indices = self._sample(item)
        size = idefics3.scaled(video.size, self._video.size.longest_edge)
        resample = self._video.resample
        for frame in video.frames(indices[first_piece:]):
            scaled = resized_frame(frame, size, resample)
            yield np.asarray(resized_frame(scaled, (self._tile, self._tile), resample))

    def _sample(self, item: MediaItem) -> tuple[VideoReader, list[int]]:
        """The frames that transformers' processor takes."""
        options = self._options(item, SmolVLMOptions)
        fps = options.fps or self._sampling.fps
        most = options.num_frames or self._sampling.max_frames
        video = VideoReader(item.data, self._max_pixels)
        count = max(min(round(fps * video.duration_s), most), 1)
        first, last = 0, video.frame_count - 1
        if video.duration_s - 2 * _SKIPPED_S > most * fps:
            skipped = _SKIPPED_S * video.fps
            inner = int(skipped), min(int(video.frame_count - skipped), last)
            first, last = inner if inner[0] < inner[1] else (first, last)
        indices = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        video.check_cost(indices)
        return video, indices
