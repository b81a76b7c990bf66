"""Qwen3-VL with experts, whose tower is the dense one under another name."""

from transformers.models.qwen3_vl_moe.configuration_qwen3_vl_moe import Qwen3VLMoeConfig

from encoder_service.families.qwen.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL):
    _CONFIG = Qwen3VLMoeConfig
