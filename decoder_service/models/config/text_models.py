"""The language models, as rows of data.

Published configs leave out values that equal transformers' defaults, so those are here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from decoder_service.models.spec import MLPNames

Config = Mapping[str, Any]

_LLAMA_MLP = MLPNames("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclass(frozen=True, kw_only=True)
class TextModel:
    """How a language model differs from Llama. Its config can set only what `defaults` has."""

    defaults: Config
    mixer: str = "attention"
    feed_forward: str = "dense"
    mlp_names: MLPNames = _LLAMA_MLP
    mlp_size_option: str = "intermediate_size"
    qkv_bias: bool = False  # whatever the config says
    head_norms: bool = False
    output_norms: bool = False
    attention_gate: bool = False
    shared_gate: bool = False
    norm_offset: float = 0.0
    scaled_embeddings: bool = False
    attention_scale: float | None = None  # if it does not follow from the width of a head
    value_norm: bool = False
    layer_scales: bool = False
    shapes_by_layer: bool = False  # see `layers.read_layer_shapes`
    spans_need_window: bool = False
    # How the frequencies are dealt to the axes of three-axis positions.
    rotary_axes: Literal["sections", "interleaved"] | None = None

    @property
    def fits_any_tower(self) -> bool:
        """Others need more than a tower's rows as they are: positions, a multiplier or spans."""
        needs = {"embedding_multiplier", "use_bidirectional_attention"}
        return not self.rotary_axes and needs.isdisjoint(self.defaults)


_COMMON: Config = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_LLAMA: Config = {
    **_COMMON,
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "attention_bias": False,
}
_GRANITE: Config = {
    **_LLAMA,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_GRANITE_MOE: Config = {**_GRANITE, "num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN: Config = {
    **_COMMON,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_QWEN3_MOE: Config = {
    **_QWEN,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_LATE_WINDOWS: Config = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3_5: Config = {
    **_COMMON,
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "mrope_section": (11, 11, 10),
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_5_TEXT = TextModel(
    defaults={**_QWEN3_5, "intermediate_size": 12288, "num_key_value_heads": 4},
    mixer="gated_delta",
    head_norms=True,
    attention_gate=True,
    norm_offset=1.0,
    rotary_axes="interleaved",
)
_GEMMA: Config = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}

TEXT_MODELS = {
    "llama": TextModel(defaults={**_LLAMA, "mlp_bias": False}),
    "granite": TextModel(defaults={**_GRANITE, "mlp_bias": False}),
    "granitemoe": TextModel(defaults=_GRANITE_MOE, feed_forward="experts"),
    "granitemoehybrid": TextModel(
        defaults={
            **_GRANITE_MOE,
            "shared_intermediate_size": 1024,
            "position_embedding_type": None,
        },
        feed_forward="experts",
        mlp_names=MLPNames(
            "shared_mlp.input_linear", "shared_mlp.input_linear", "shared_mlp.output_linear"
        ),
        mlp_size_option="shared_intermediate_size",
    ),
    "qwen2": TextModel(defaults={**_QWEN, **_LATE_WINDOWS}, qkv_bias=True),
    "qwen3": TextModel(
        defaults={**_QWEN, **_LATE_WINDOWS, "head_dim": 128, "attention_bias": False},
        head_norms=True,
    ),
    "qwen3_moe": TextModel(
        defaults={
            **_QWEN3_MOE,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
        },
        feed_forward="experts",
        head_norms=True,
    ),
    "qwen2_vl_text": TextModel(
        defaults={
            **_QWEN,
            **_LATE_WINDOWS,
            "vocab_size": 152064,
            "hidden_size": 8192,
            "intermediate_size": 29568,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "max_window_layers": 80,
            "rope_theta": 1e6,
            "mrope_section": (16, 24, 24),
        },
        qkv_bias=True,
        rotary_axes="sections",
    ),
    "qwen3_vl_text": TextModel(
        defaults={
            **_QWEN,
            "head_dim": 128,
            "max_position_embeddings": 128000,
            "attention_bias": False,
            "rope_theta": 5e5,
            "mrope_section": (24, 20, 20),
        },
        head_norms=True,
        rotary_axes="interleaved",
    ),
    "qwen3_vl_moe_text": TextModel(
        defaults={
            **_QWEN3_MOE,
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "max_position_embeddings": 128000,
            "rope_theta": 5e5,
            "mrope_section": (24, 20, 20),
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        },
        feed_forward="experts",
        head_norms=True,
        rotary_axes="interleaved",
    ),
    "qwen3_5_text": _QWEN3_5_TEXT,
    "qwen3_5_moe_text": replace(
        _QWEN3_5_TEXT,
        defaults={
            **_QWEN3_5,
            "hidden_size": 2048,
            "num_hidden_layers": 40,
            "num_key_value_heads": 2,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        feed_forward="experts",
        mlp_names=MLPNames(*(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))),
        mlp_size_option="shared_expert_intermediate_size",
        shared_gate=True,
    ),
    "gemma3_text": TextModel(
        defaults={
            **_GEMMA,
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
        },
        head_norms=True,
        output_norms=True,
        norm_offset=1.0,
        scaled_embeddings=True,
    ),
    "gemma4_text": TextModel(
        defaults={
            **_GEMMA,
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            },
            "final_logit_softcapping": None,
            "use_bidirectional_attention": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "pad_token_id": 0,
            "enable_moe_block": False,
        },
        feed_forward="dense_and_experts",
        head_norms=True,
        output_norms=True,
        scaled_embeddings=True,
        attention_scale=1.0,
        value_norm=True,
        layer_scales=True,
        shapes_by_layer=True,
        spans_need_window=True,
    ),
}
