"""Each family in small, written as its published checkpoints are.

Sizes shrink, and what is awkward stays: head ratios, head sizes that are no power of two or not
the hidden size's share, windows, rotary sections, and which layers do what.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.support import vocabularies


@dataclass(frozen=True)
class Recipe:
    model_class: str
    vocabulary: vocabularies.Vocabulary
    config: dict  # its strings under keys such as `image_token_id` stand for those tokens' ids
    ends: tuple[str, ...]
    kinds: tuple[str, ...] = ()
    files: dict[str, dict] = field(default_factory=dict)
    old_names: dict[str, str] = field(default_factory=dict)  # by today's prefix
    old_layout: Callable = lambda name, weight: {name: weight}  # the tensors that one was stored as
    reseed: Callable = lambda model, random: None  # where the common seeding would hide a fault
    most_stages: int = 2


def _text(hidden, heads, kv_heads, layers=4, **more):
    return {
        "vocab_size": 601,
        "hidden_size": hidden,
        "intermediate_size": 136,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 4096,
        **more,
    }


def _vit(model_type, image_size, patch_size, layers=2, **more):
    return {
        "model_type": model_type,
        "hidden_size": 54,
        "intermediate_size": 101,
        "num_hidden_layers": layers,
        "num_attention_heads": 3,
        "image_size": image_size,
        "patch_size": patch_size,
        **more,
    }


def _granite_layout(name, weight):
    for today, old in (
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        ("router.weight", "router.layer.weight"),
    ):
        name = name.replace(today, old)
    return {name: weight}


def _tensor_per_expert(name, weight):
    module, _, projections = name.rpartition(".")
    if not module.endswith("experts"):
        return {name: weight}
    parts = projections.split("_")[:-1]
    return {
        f"{module}.{expert}.{part}_proj.weight": matrix.clone()
        for expert, matrices in enumerate(weight)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


def _transposed_experts(name, weight):
    return {name: weight.mT.contiguous() if ".experts." in name else weight}


def _with_unused_kv(name, weight):
    """As published, the layers that read another's keys and values have weights for their own."""
    if not re.search(r"language_model.layers.[456].self_attn.q_", name):
        return {name: weight}
    kinds = "qk" if "norm" in name else "qkv"
    return {name.replace(".q_", f".{kind}_"): weight.clone() for kind in kinds}


def _reseed_gemma4(model, random):
    """Its buffers are trained too. Its attention has no scale, so the keys' norm is small."""
    for name, weight in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
            weight.uniform_(0.5, 1.5, generator=random).mul_(9 if "router.scale" in name else 1)
        elif name.endswith(("put_min", "put_max")):
            weight.uniform_(1.5, 2.5, generator=random).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "position_embedding_table")):
            weight.normal_(std=0.3, generator=random)
        elif name.endswith("k_norm.weight"):
            weight.mul_(1.5 * len(weight) ** -0.5)


_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")
_QWEN2 = {"rope_theta": 1e6, "sliding_window": 32, "use_sliding_window": False}
_QWEN_VL_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN2_VL = _QWEN2 | _QWEN_VL_TOKENS
_QWEN2_VL |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_QWEN2_VL |= {"bos_token_id": "<|endoftext|>", "eos_token_id": "<|im_end|>"}
_QWEN2_VL_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 4 * 28 * 28,
    "max_pixels": 30 * 28 * 28,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    **_CLIP,
}
_QWEN3_VL_PIXELS = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    **_HALVES,
}
_QWEN2_VL_NAMES = {"model.visual.": "visual.", "model.language_model.": "model."}
_LLAVA_NAMES = {
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.audio_tower.": "audio_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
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
_QWEN3_EXPERTS = {"moe_intermediate_size": 36, "num_experts": 20, "num_experts_per_tok": 4}
_QWEN3_5_EXPERTS = _QWEN3_EXPERTS | {"num_experts_per_tok": 5, "tie_word_embeddings": False}
_QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 44}
_DYNAMIC = {"rope_type": "dynamic", "type": "dynamic", "factor": 2.0}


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
        _QWEN_ENDS,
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
    return _text(80, heads, kv_heads, model_type=model_type, head_dim=64, **more) | {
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


def _internvl(text, vision, files=(), **more):
    return Recipe(
        "InternVLForConditionalGeneration",
        vocabularies.INTERNVL,
        {
            "text_config": text,
            "vision_config": _vit("internvl_vision", [84, 84], [14, 14], **vision),
            "image_token_id": "<IMG_CONTEXT>",
            "image_seq_length": 9,
            "tie_word_embeddings": False,
        },
        _QWEN_ENDS,
        ("image", "video"),
        {
            "processor_config.json": {
                "processor_class": "InternVLProcessor",
                "image_seq_length": 9,
            },
            "preprocessor_config.json": {
                "image_processor_type": "GotOcr2ImageProcessorFast",
                "size": {"height": 84, "width": 84},
                "crop_to_patches": False,
                "image_mean": [0.485, 0.456, 0.406],
                "image_std": [0.229, 0.224, 0.225],
            },
            **dict(files),
        },
        **more,
    )


_GEMMA_4 = {
    "model_type": "gemma4_text",
    "head_dim": 24,
    "global_head_dim": 48,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 5.0,  # low enough to bend the seeded logits
    "pad_token_id": 3,
    "vocab_size_per_layer_input": 601,
}
_GEMMA_4_LARGE = _GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}


def _gemma4(text, vision, more=(), **recipe):
    pixels = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    return Recipe(
        "Gemma4ForConditionalGeneration",
        vocabularies.GEMMA_4,
        {
            "text_config": text,
            "vision_config": {
                "hidden_size": 40,
                "intermediate_size": 101,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 20,
                "patch_size": 4,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
                **vision,
            },
            **{f"{kind}_token_id": f"<|{kind}|>" for kind in ("image", "video", "audio")},
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            **dict(more),
        },
        ("<eos>", "<turn|>"),
        ("image",),
        {"processor_config.json": {"image_processor": pixels | {"patch_size": 4}}},
        reseed=_reseed_gemma4,
        **recipe,
    )


# By `model_type`, and after a hyphen what sets a second recipe apart.
RECIPES = {
    "llama": Recipe(
        "LlamaForCausalLM",
        vocabularies.SMOLLM,
        _text(144, 9, 3, rope_theta=5e5, rope_scaling=_LLAMA3_ROPE, tie_word_embeddings=True),
        _QWEN_ENDS,
    ),
    "granite": Recipe(
        "GraniteForCausalLM", vocabularies.SMOLLM, _text(128, 8, 2, **_GRANITE), _QWEN_ENDS
    ),
    "granitemoehybrid": Recipe(
        "GraniteMoeHybridForCausalLM",
        vocabularies.SMOLLM,
        _text(128, 8, 2, shared_intermediate_size=150, **_GRANITE_4)
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
        _QWEN_ENDS,
    ),
    "granitemoehybrid-experts": Recipe(
        "GraniteMoeHybridForCausalLM",
        vocabularies.SMOLLM,
        _text(128, 8, 2, shared_intermediate_size=150, **_GRANITE_4) | _GRANITE_EXPERTS,
        _QWEN_ENDS,
        old_layout=_granite_layout,
    ),
    "granitemoe": Recipe(
        "GraniteMoeForCausalLM",
        vocabularies.SMOLLM,
        _text(128, 8, 4, **_GRANITE) | _GRANITE_EXPERTS,
        _QWEN_ENDS,
        old_layout=_granite_layout,
    ),
    "qwen2": Recipe(
        "Qwen2ForCausalLM",
        vocabularies.QWEN,
        _text(224, 14, 2, max_window_layers=2, **_QWEN2),
        _QWEN_ENDS,
    ),
    "qwen3": Recipe(
        "Qwen3ForCausalLM",
        vocabularies.QWEN,
        _text(64, 4, 2, head_dim=32, rope_theta=1e6, rope_scaling=_YARN, tie_word_embeddings=True),
        _QWEN_ENDS,
    ),
    # With what the published ones leave out: a dense layer, and weights that add up to under 1.
    "qwen3_moe": Recipe(
        "Qwen3MoeForCausalLM",
        vocabularies.QWEN,
        _text(64, 8, 1, head_dim=16, rope_theta=1e6, mlp_only_layers=[0], **_QWEN3_EXPERTS),
        _QWEN_ENDS,
        old_layout=_tensor_per_expert,
    ),
    "smolvlm": Recipe(
        "SmolVLMForConditionalGeneration",
        vocabularies.SMOLVLM,
        {
            "text_config": _text(144, 9, 3, model_type="llama", rope_theta=1e5),
            "vision_config": _vit("smolvlm_vision", 64, 8),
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
                **_HALVES,
            },
        },
    ),
    "qwen2_vl": Recipe(
        "Qwen2VLForConditionalGeneration",
        vocabularies.QWEN_VL,
        {
            **_text(192, 12, 2, tie_word_embeddings=True, **_QWEN2_VL),
            "vision_config": {
                "depth": 2,
                "embed_dim": 40,
                "num_heads": 2,
                "in_chans": 3,
                "hidden_size": 192,
            },
        },
        _QWEN_ENDS,
        ("image", "video"),
        {"preprocessor_config.json": _QWEN2_VL_PIXELS | {"processor_class": "Qwen2VLProcessor"}},
        _QWEN2_VL_NAMES,
    ),
    "qwen2_5_vl": Recipe(
        "Qwen2_5_VLForConditionalGeneration",
        vocabularies.QWEN_VL,
        {
            **_text(224, 14, 2, tie_word_embeddings=False, **_QWEN2_VL),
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
        _QWEN_ENDS,
        ("image", "video"),
        {"preprocessor_config.json": _QWEN2_VL_PIXELS | {"processor_class": "Qwen2_5_VLProcessor"}},
        _QWEN2_VL_NAMES,
    ),
    "qwen3_vl": _qwen3_vl(
        "Qwen3VL", "qwen3_vl", _text(64, 4, 2, head_dim=32, tie_word_embeddings=True)
    ),
    "qwen3_vl_moe": _qwen3_vl(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        _text(64, 4, 1, head_dim=32, tie_word_embeddings=False, norm_topk_prob=True)
        | _QWEN3_EXPERTS,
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
        _QWEN_ENDS,
        old_names={"model.": "model.language_model."},
    ),
    "qwen3_5_moe_text": Recipe(
        "Qwen3_5MoeForCausalLM",
        vocabularies.QWEN,
        _qwen3_5_text("qwen3_5_moe_text", 2, 1, 1, 4, **_QWEN3_5_EXPERTS),
        _QWEN_ENDS,
        old_layout=_tensor_per_expert,
    ),
    "internvl": _internvl(
        _text(224, 14, 2, model_type="qwen2", rope_scaling=_DYNAMIC, **_QWEN2),
        {"attention_bias": True},
        old_names=_LLAVA_NAMES | {"model.vision_tower.": "vision_tower."},
    ),
    # InternVL3.5's largest: the 6B tower, experts, and a video processor that cannot be followed.
    "internvl-large": _internvl(
        _text(64, 8, 1, model_type="qwen3_moe", head_dim=16, norm_topk_prob=True) | _QWEN3_EXPERTS,
        {"norm_type": "rms_norm", "use_qk_norm": True},
        {"video_preprocessor_config.json": {"size": {"height": 72, "width": 72}, **_CLIP}},
        old_layout=_tensor_per_expert,
    ),
    "gemma3": Recipe(
        "Gemma3ForConditionalGeneration",
        vocabularies.GEMMA,
        {
            "text_config": _text(80, 4, 2, 7, model_type="gemma3_text", head_dim=32)
            | {"sliding_window": 40, "query_pre_attn_scalar": 20}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": _vit("siglip_vision_model", 168, 14, vision_use_head=False),
            "mm_tokens_per_image": 36,
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        ("<eos>", "<end_of_turn>"),
        ("image",),
        {
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 36},
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 168, "width": 168},
                "resample": 2,
                "do_convert_rgb": None,
                "do_pan_and_scan": None,
                **_HALVES,
            },
        },
        _LLAVA_NAMES,
    ),
    # These three are like 26B-A4B, like E2B, and like the language model of 31B. Few positions keep
    # their largest pictures small.
    "gemma4": _gemma4(
        _text(80, 4, 2, 6, **_GEMMA_4_LARGE, enable_moe_block=True)
        | {"num_experts": 20, "top_k_experts": 4, "moe_intermediate_size": 44},
        {"standardize": True, "position_embedding_size": 3 * 70},
    ),
    "gemma4-small": _gemma4(
        _text(80, 4, 1, 7, **_GEMMA_4, hidden_size_per_layer_input=24, num_kv_shared_layers=3)
        | {"layer_types": ["sliding_attention", *_GEMMA_4["layer_types"]]}
        | {"use_double_wide_mlp": True},
        {"use_clipped_linears": True, "position_embedding_size": 3 * 140},
        {"audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16}},
        old_layout=_with_unused_kv,
        most_stages=1,
    ),
    "gemma4_text": Recipe(
        "Gemma4ForCausalLM",
        vocabularies.GEMMA_4,
        _text(80, 4, 4, 6, **_GEMMA_4_LARGE)
        | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
        | {"pad_token_id": "<pad>"},
        ("<eos>", "<turn|>"),
        reseed=_reseed_gemma4,
    ),
    "llava": Recipe(
        "LlavaForConditionalGeneration",
        vocabularies.LLAVA,
        {
            "text_config": _text(80, 5, 5, model_type="llama", rms_norm_eps=1e-5),
            "vision_config": _vit("clip_vision_model", 70, 14, layers=3),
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
                **_CLIP,
            },
        },
        _LLAVA_NAMES,
    ),
    "qwen2_audio": Recipe(
        "Qwen2AudioForConditionalGeneration",
        vocabularies.QWEN_AUDIO,
        {
            "text_config": _text(64, 4, 4, model_type="qwen2", sliding_window=32),
            "audio_config": {
                "model_type": "qwen2_audio_encoder",
                "d_model": 40,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 96,
                "encoder_layers": 2,
            },
            "audio_token_index": "<|AUDIO|>",
        },
        _QWEN_ENDS,
        ("audio",),
        {
            "preprocessor_config.json": {
                "feature_extractor_type": "WhisperFeatureExtractor",
                "processor_class": "Qwen2AudioProcessor",
                "feature_size": 128,
                "return_attention_mask": True,
            }
        },
        _LLAVA_NAMES,
    ),
}
