"""Qwen's families."""

from dataclasses import replace

from tests.support import vocabularies
from tests.support.recipes.recipe import (
    CHATML_ENDS,
    CLIP,
    HALVES,
    LLAVA_NAMES,
    Recipe,
    tensor_per_expert,
    text_config,
)


def _transposed_experts(name, weight):
    return {name: weight.mT.contiguous() if ".experts." in name else weight}


QWEN2 = {"rope_theta": 1e6, "sliding_window": 32, "use_sliding_window": False}
_QWEN_VL_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN2_VL = QWEN2 | _QWEN_VL_TOKENS
_QWEN2_VL |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_QWEN2_VL |= {"bos_token_id": "<|endoftext|>", "eos_token_id": "<|im_end|>"}
_QWEN2_VL_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 4 * 28 * 28,
    "max_pixels": 30 * 28 * 28,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    **CLIP,
}
_QWEN3_VL_PIXELS = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    **HALVES,
}
_QWEN2_VL_NAMES = {"model.visual.": "visual.", "model.language_model.": "model."}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
QWEN3_EXPERTS = {"moe_intermediate_size": 36, "num_experts": 20, "num_experts_per_tok": 4}
_QWEN3_5_EXPERTS = QWEN3_EXPERTS | {"num_experts_per_tok": 5, "tie_word_embeddings": False}
_QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 44}


def _qwen3_vl(class_prefix, model_type, text, **more):
    """Its third deep-stack feature goes into a layer of the second of two stages."""
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    return Recipe(
        f"{class_prefix}ForConditionalGeneration",
        vocabularies.QWEN_VL,
        {
            "text_config": text
            | {"model_type": f"{model_type}_text", "rope_theta": 5e6, "rope_scaling": rope},
            "vision_config": {
                "model_type": model_type,
                "depth": 5,
                "hidden_size": 40,
                "intermediate_size": 101,
                "num_heads": 2,
                "out_hidden_size": 64,
                "num_position_embeddings": 49,
                "deepstack_visual_indexes": [0, 2, 3],
            },
            "tie_word_embeddings": text["tie_word_embeddings"],
            **_QWEN_VL_TOKENS,
        },
        CHATML_ENDS,
        ("image", "video"),
        {
            "preprocessor_config.json": _QWEN3_VL_PIXELS
            | {"image_processor_type": "Qwen2VLImageProcessorFast"}
            | {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 30 * 32 * 32}},
            "video_preprocessor_config.json": _QWEN3_VL_PIXELS
            | {"video_processor_type": "Qwen3VLVideoProcessor"}
            | {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 80 * 32 * 32}},
        },
        **more,
    )


def _qwen3_5_text(model_type, heads, kv_heads, key_heads, value_heads, **more):
    """The first of two stages has no attention. With 3 key heads, two tensor ranks share one."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return text_config(80, heads, kv_heads, model_type=model_type, head_dim=64, **more) | {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 20,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope,
    }


def _with_draft_layer(name, weight):
    """Enough of `mtp`, which transformers does not build, to be mistaken for the model's own."""
    drafts = {"mtp.norm.weight": weight + 1} if name.endswith("model.norm.weight") else {}
    return {name: weight} | drafts


def _qwen3_5(class_prefix, text):
    model_type = text["model_type"].removesuffix("_text")
    recipe = _qwen3_vl(class_prefix, model_type, text, old_layout=_with_draft_layer)
    rope = text["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 2, "out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    parts = {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": recipe.config["vision_config"] | vision,
    }
    return replace(recipe, config=recipe.config | parts)


RECIPES = {
    "qwen2": Recipe(
        "Qwen2ForCausalLM",
        vocabularies.QWEN,
        text_config(224, 14, 2, max_window_layers=2, **QWEN2),
        CHATML_ENDS,
    ),
    "qwen3": Recipe(
        "Qwen3ForCausalLM",
        vocabularies.QWEN,
        text_config(
            64, 4, 2, head_dim=32, rope_theta=1e6, rope_scaling=_YARN, tie_word_embeddings=True
        ),
        CHATML_ENDS,
    ),
    # With what the published ones leave out: a dense layer, and weights that add up to under 1.
    "qwen3_moe": Recipe(
        "Qwen3MoeForCausalLM",
        vocabularies.QWEN,
        text_config(64, 8, 1, head_dim=16, rope_theta=1e6, mlp_only_layers=[0], **QWEN3_EXPERTS),
        CHATML_ENDS,
        old_layout=tensor_per_expert,
    ),
    "qwen2_vl": Recipe(
        "Qwen2VLForConditionalGeneration",
        vocabularies.QWEN_VL,
        {
            **text_config(192, 12, 2, tie_word_embeddings=True, **_QWEN2_VL),
            "vision_config": {
                "depth": 2,
                "embed_dim": 40,
                "num_heads": 2,
                "in_chans": 3,
                "hidden_size": 192,
            },
        },
        CHATML_ENDS,
        ("image", "video"),
        {"preprocessor_config.json": _QWEN2_VL_PIXELS | {"processor_class": "Qwen2VLProcessor"}},
        _QWEN2_VL_NAMES,
    ),
    "qwen2_5_vl": Recipe(
        "Qwen2_5_VLForConditionalGeneration",
        vocabularies.QWEN_VL,
        {
            **text_config(224, 14, 2, tie_word_embeddings=False, **_QWEN2_VL),
            "vision_config": {
                "depth": 4,
                "hidden_size": 40,
                "intermediate_size": 107,
                "num_heads": 2,
                "out_hidden_size": 224,
                "window_size": 84,
                "fullatt_block_indexes": [1, 3],
                "tokens_per_second": 2,
            },
        },
        CHATML_ENDS,
        ("image", "video"),
        {"preprocessor_config.json": _QWEN2_VL_PIXELS | {"processor_class": "Qwen2_5_VLProcessor"}},
        _QWEN2_VL_NAMES,
    ),
    "qwen3_vl": _qwen3_vl(
        "Qwen3VL", "qwen3_vl", text_config(64, 4, 2, head_dim=32, tie_word_embeddings=True)
    ),
    "qwen3_vl_moe": _qwen3_vl(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        text_config(64, 4, 1, head_dim=32, tie_word_embeddings=False, norm_topk_prob=True)
        | QWEN3_EXPERTS,
        old_layout=_transposed_experts,
    ),
    "qwen3_5": _qwen3_5(
        "Qwen3_5", _qwen3_5_text("qwen3_5_text", 6, 1, 3, 9, tie_word_embeddings=True)
    ),
    "qwen3_5_moe": _qwen3_5(
        "Qwen3_5Moe", _qwen3_5_text("qwen3_5_moe_text", 4, 2, 2, 4, **_QWEN3_5_EXPERTS)
    ),
    "qwen3_5_text": Recipe(
        "Qwen3_5ForCausalLM",
        vocabularies.QWEN,
        _qwen3_5_text("qwen3_5_text", 4, 1, 3, 3),
        CHATML_ENDS,
        old_names={"model.": "model.language_model."},
    ),
    "qwen3_5_moe_text": Recipe(
        "Qwen3_5MoeForCausalLM",
        vocabularies.QWEN,
        _qwen3_5_text("qwen3_5_moe_text", 2, 1, 1, 4, **_QWEN3_5_EXPERTS),
        CHATML_ENDS,
        old_layout=tensor_per_expert,
    ),
    "qwen2_audio": Recipe(
        "Qwen2AudioForConditionalGeneration",
        vocabularies.QWEN_AUDIO,
        {
            "text_config": text_config(64, 4, 4, model_type="qwen2", sliding_window=32),
            "audio_config": {
                "model_type": "qwen2_audio_encoder",
                "d_model": 40,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 96,
                "encoder_layers": 2,
            },
            "audio_token_index": "<|AUDIO|>",
        },
        CHATML_ENDS,
        ("audio",),
        {
            "preprocessor_config.json": {
                "feature_extractor_type": "WhisperFeatureExtractor",
                "processor_class": "Qwen2AudioProcessor",
                "feature_size": 128,
                "return_attention_mask": True,
            }
        },
        LLAVA_NAMES,
    ),
}
