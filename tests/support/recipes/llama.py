"""Llama, Granite, and the towers on Llama."""

from tests.support import vocabularies
from tests.support.recipes.recipe import (
    CHATML_ENDS,
    CLIP,
    HALVES,
    LLAVA_NAMES,
    Recipe,
    text_config,
    vit_config,
)


def _granite_layout(name, weight):
    for today, old in (
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        ("router.weight", "router.layer.weight"),
    ):
        name = name.replace(today, old)
    return {name: weight}


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.263,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to show whether it follows the residual's scale
    "tie_word_embeddings": True,
}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}
_GRANITE_EXPERTS = {"intermediate_size": 44, "num_local_experts": 12, "num_experts_per_tok": 3}


RECIPES = {
    "llama": Recipe(
        "LlamaForCausalLM",
        vocabularies.SMOLLM,
        text_config(144, 9, 3, rope_theta=5e5, rope_scaling=_LLAMA3_ROPE, tie_word_embeddings=True),
        CHATML_ENDS,
    ),
    "granite": Recipe(
        "GraniteForCausalLM", vocabularies.SMOLLM, text_config(128, 8, 2, **_GRANITE), CHATML_ENDS
    ),
    "granitemoehybrid": Recipe(
        "GraniteMoeHybridForCausalLM",
        vocabularies.SMOLLM,
        text_config(128, 8, 2, shared_intermediate_size=150, **_GRANITE_4)
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
        CHATML_ENDS,
    ),
    "granitemoehybrid-experts": Recipe(
        "GraniteMoeHybridForCausalLM",
        vocabularies.SMOLLM,
        text_config(128, 8, 2, shared_intermediate_size=150, **_GRANITE_4) | _GRANITE_EXPERTS,
        CHATML_ENDS,
        old_layout=_granite_layout,
    ),
    "granitemoe": Recipe(
        "GraniteMoeForCausalLM",
        vocabularies.SMOLLM,
        text_config(128, 8, 4, **_GRANITE) | _GRANITE_EXPERTS,
        CHATML_ENDS,
        old_layout=_granite_layout,
    ),
    "smolvlm": Recipe(
        "SmolVLMForConditionalGeneration",
        vocabularies.SMOLVLM,
        {
            "text_config": text_config(144, 9, 3, model_type="llama", rope_theta=1e5),
            "vision_config": vit_config("smolvlm_vision", 64, 8),
            "scale_factor": 2,
            "image_token_id": "<image>",
            "pad_token_id": "<|im_end|>",
            "tie_word_embeddings": False,
        },
        ("<end_of_utterance>",),
        ("image", "video"),
        {
            "processor_config.json": {"processor_class": "SmolVLMProcessor", "image_seq_len": 16},
            "preprocessor_config.json": {
                "image_processor_type": "SmolVLMImageProcessor",
                "size": {"longest_edge": 128},
                "max_image_size": {"longest_edge": 64},
                "resample": 1,
                "video_sampling": {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 64}},
                **HALVES,
            },
        },
    ),
    "llava": Recipe(
        "LlavaForConditionalGeneration",
        vocabularies.LLAVA,
        {
            "text_config": text_config(80, 5, 5, model_type="llama", rms_norm_eps=1e-5),
            "vision_config": vit_config("clip_vision_model", 70, 14, layers=3),
            "image_token_index": "<image>",
            "vision_feature_layer": -2,
            "vision_feature_select_strategy": "default",
            "tie_word_embeddings": False,
        },
        ("</s>",),
        ("image",),
        {
            "processor_config.json": {
                "processor_class": "LlavaProcessor",
                "patch_size": 14,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
            "preprocessor_config.json": {
                "image_processor_type": "CLIPImageProcessor",
                "size": {"shortest_edge": 70},
                "crop_size": {"height": 70, "width": 70},
                "resample": 3,
                **CLIP,
            },
        },
        LLAVA_NAMES,
    ),
}
