"""Qwen3-VL: each piece of a video follows its time in words, and rows are several features wide.

A row is the main feature, and then one deep-stack feature for each of the decoder's first layers.
"""

from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from encoder_service.families.adapter import Setup
from encoder_service.families.configs import read_config
from encoder_service.families.pixels import Colour
from encoder_service.families.qwen import qwen_vl
from encoder_service.families.qwen.qwen_vl import (
    VIDEO_TOKEN,
    Clip,
    PixelLimits,
    QwenPreprocessing,
    QwenVL,
)
from encoder_service.media.picture import Size
from encoder_service.media.video import VideoReader
from encoder_service.tower import Lengths, Rotary, sum_in_order
from shared.model.layout import Layout

_START_TOKEN, _END_TOKEN = "<|vision_start|>", "<|vision_end|>"


class Qwen3VideoPreprocessing(qwen_vl.QwenVideoPreprocessing, frozen=True):
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)
    size: PixelLimits = PixelLimits(128 * 32 * 32, 768 * 32 * 32)


class Qwen3VL(QwenVL):
    _CONFIG: Any = Qwen3VLConfig
    _TOWER: Any = Qwen3VLVisionModel

    def __init__(self, setup: Setup) -> None:
        config = read_config(setup.checkpoint.config, self._CONFIG)
        images = setup.read_processor("image_processor", QwenPreprocessing)
        videos = setup.read_processor("video_processor", Qwen3VideoPreprocessing)
        super().__init__(setup, config, self._TOWER, images, videos)
        self._row_width *= 1 + len(self._deep_mergers())

    def _deep_mergers(self) -> dict[int, nn.Module]:
        """By the block whose output each one takes."""
        vision = self._vision
        return dict(zip(vision.deepstack_visual_indexes, vision.deepstack_merger_list, strict=True))

    def _encode(self, states: Tensor, grids: Tensor, lengths: Lengths, rotary: Rotary) -> Tensor:
        vision, mergers, deep_stack = self._vision, self._deep_mergers(), []
        states = states + self._position_embeddings(grids)
        for depth, block in enumerate(vision.blocks):
            states = block(states, lengths, rotary)
            if depth in mergers:
                deep_stack.append(mergers[depth](states))
        return torch.cat([vision.merger(states), *deep_stack], dim=1)

    def _position_embeddings(self, grids: Tensor) -> Tensor:
        """The learned square of them, stretched over each piece."""
        vision = self._vision
        corners, weights = get_vision_interpolation_indices_and_weights(
            grids,
            vision.num_grid_per_side,
            mode=vision.interpolation_mode,
            align_corners=vision.interpolation_align_corners,
            spatial_merge_size=self._merge,
        )
        taps = zip(corners.to(self._device).T, weights.to(self._device).T, strict=True)
        return sum_in_order(vision.pos_embed(corner) * weight[:, None] for corner, weight in taps)

    def _sample(self, video: VideoReader, fps: float, count: int | None) -> list[int]:
        total = video.frame_count
        if count is None:
            wanted = max(int(total / video.fps * fps), self._videos.min_frames)
            count = min(wanted, self._videos.max_frames, total)
        indices: list[int] = np.linspace(0, total - 1, count).round().astype(int).tolist()
        return indices

    def _frames_counted(self, frames: int) -> int:
        return frames + -frames % self._group

    def _capped(self, least: int, most: int, frames: int) -> int:
        each = (self._videos.max_video_tokens or 768) * self._cell**2
        return max(min(each, most // frames), int(least * 1.05)) * frames

    def _frame_size(self, video: VideoReader) -> Size:
        """The processor first brings a side of less than a cell up to one."""
        scale = max(self._cell / min(video.size), 1)
        return int(video.size[0] * scale), int(video.size[1] * scale)

    def _describe_clip(self, clip: Clip) -> Layout:
        one, fps = self._one_run(VIDEO_TOKEN, clip.size, [0]), clip.video.fps
        times = [(group[0] / fps + group[-1] / fps) / 2 for group in clip.groups]
        return replace(
            one,
            placeholder=f"{_START_TOKEN}{VIDEO_TOKEN}{_END_TOKEN}",
            text="".join(f"<{t:.1f} seconds>{_START_TOKEN}{one.text}{_END_TOKEN}" for t in times),
            pieces=one.pieces * len(times),
            rotary=one.rotary * len(times),
            advances=one.advances * len(times),
        )
