"""Qwen3.5: Qwen3-VL's processors and tower, without the deep stack."""

from typing import Any

from torch import nn
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5Config
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel
from transformers.models.qwen3_5_moe.configuration_qwen3_5_moe import Qwen3_5MoeConfig

from encoder_service.families.qwen.qwen3_vl import Qwen3VL


class Qwen35(Qwen3VL):
    _CONFIG: Any = Qwen3_5Config
    _TOWER = Qwen3_5VisionModel

    def _deep_mergers(self) -> dict[int, nn.Module]:
        return {}


class Qwen35Moe(Qwen35):
    _CONFIG = Qwen3_5MoeConfig
