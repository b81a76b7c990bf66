"""Qwen2-VL: a video is one run of rows, whose position in time counts its pieces."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

from encoder_service.families.adapter import Setup
from encoder_service.families.configs import read_config
from encoder_service.families.qwen import qwen_vl
from encoder_service.families.qwen.qwen_vl import (
    VIDEO_TOKEN,
    Clip,
    PixelLimits,
    QwenPreprocessing,
    QwenVL,
)
from encoder_service.media.video import VideoReader
from encoder_service.tower import Lengths, Rotary
from shared.model.layout import Layout


class Qwen2VideoPreprocessing(qwen_vl.QwenVideoPreprocessing, frozen=True):
    size: PixelLimits = PixelLimits(128 * 28 * 28, 768 * 28 * 28)


class Qwen2VL(QwenVL):
    _CONFIG: Any = Qwen2VLConfig
    _TOWER: Any = Qwen2VisionTransformerPretrainedModel

    def __init__(self, setup: Setup) -> None:
        config = read_config(setup.checkpoint.config, self._CONFIG)
        images = setup.read_processor("image_processor", QwenPreprocessing)
        videos = setup.read_processor("video_processor", Qwen2VideoPreprocessing)
        super().__init__(setup, config, self._TOWER, images, videos)

    def _encode(self, states: Tensor, grids: Tensor, lengths: Lengths, rotary: Rotary) -> Tensor:
        for block in self._vision.blocks:
            states = block(states, lengths, rotary)
        rows: Tensor = self._vision.merger(states)
        return rows

    def _sample(self, video: VideoReader, fps: float, count: int | None) -> list[int]:
        total, group = video.frame_count, self._group
        if count is None:
            wanted = max(total / video.fps * fps, self._videos.min_frames)
            count = math.floor(min(wanted, self._videos.max_frames, total) / group) * group
        else:
            count = round(count / group) * group
        count = min(max(count, group), total)  # where the processor fails
        places = (np.arange(count) * (total / count)).astype(np.float32)  # as the processor rounds
        return list(map(int, places))

    def _frames_counted(self, frames: int) -> int:
        return 1

    def _capped(self, least: int, most: int, frames: int) -> int:
        in_all = int((self._videos.max_video_tokens or 128_000) * self._cell**2 * 0.9)
        return max(min(most, in_all * self._group // frames), int(least * 1.05))

    def _describe_clip(self, clip: Clip) -> Layout:
        return self._one_run(VIDEO_TOKEN, clip.size, list(range(len(clip.groups))))
