"""Qwen2.5-VL: Qwen2-VL with windows in its tower, and positions in time that count seconds."""

import torch
from torch import Tensor
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)
from transformers.vision_utils import get_vision_window_index

from encoder_service.families.qwen.qwen2_vl import Qwen2VL
from encoder_service.families.qwen.qwen_vl import VIDEO_TOKEN, Clip
from encoder_service.tower import Lengths, Rotary
from shared.model.layout import Layout


class Qwen25VL(Qwen2VL):
    _CONFIG = Qwen2_5_VLConfig
    _TOWER = Qwen2_5_VisionTransformerPretrainedModel

    def _encode(self, states: Tensor, grids: Tensor, lengths: Lengths, rotary: Rotary) -> Tensor:
        vision = self._vision
        order, bounds = get_vision_window_index(grids, self._merge, vision.window_size, self._patch)
        order, windows = order.to(self._device), tuple(bounds.diff().tolist())
        # Within each piece, the rows of a window now lie together.
        states, cos, sin = (
            x.unflatten(0, (len(order), -1))[order].flatten(0, 1) for x in (states, *rotary)
        )
        for depth, block in enumerate(vision.blocks):
            whole = depth in vision.fullatt_block_indexes
            states = block(states, lengths if whole else windows, (cos, sin))
        rows: Tensor = vision.merger(states)
        return rows[order.argsort()]

    def _describe_clip(self, clip: Clip) -> Layout:
        sampled_fps = len(clip.indices) / clip.video.frame_count * clip.video.fps
        piece_s = torch.tensor(self._group / sampled_fps)  # float32 decides how it rounds
        times = torch.arange(len(clip.groups)) * (self._vision.config.tokens_per_second * piece_s)
        return self._one_run(VIDEO_TOKEN, clip.size, times.long().tolist())
