"""Qwen2.5-VL: Qwen2-VL with windows in its tower, and positions in time that count seconds."""

import torch
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from encoder_service.families.qwen.qwen2_vl import Qwen2VL
from encoder_service.families.qwen.qwen_vl import VIDEO_TOKEN, Clip
from shared.model.layout import Layout


class Qwen25VL(Qwen2VL):
    _CONFIG = Qwen2_5_VLConfig
    _TOWER = Qwen2_5_VisionTransformerPretrainedModel

    def _describe_clip(self, clip: Clip) -> Layout:
        sampled_fps = len(clip.indices) / clip.video.frame_count * clip.video.fps
        piece_s = torch.tensor(self._group / sampled_fps)  # float32 decides how it rounds
        times = torch.arange(len(clip.groups)) * (self._vision.config.tokens_per_second * piece_s)
        return self._one_run(VIDEO_TOKEN, clip.size, times.long().tolist())
