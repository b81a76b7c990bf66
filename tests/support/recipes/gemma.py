"""Gemma 3 and Gemma 4."""

import re

from tests.support import vocabularies
from tests.support.recipes.recipe import HALVES, LLAVA_NAMES, Recipe, text_config, vit_config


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


RECIPES = {
    "gemma3": Recipe(
        "Gemma3ForConditionalGeneration",
        vocabularies.GEMMA,
        {
            "text_config": text_config(80, 4, 2, 7, model_type="gemma3_text", head_dim=32)
            | {"sliding_window": 40, "query_pre_attn_scalar": 20}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": vit_config("siglip_vision_model", 168, 14, vision_use_head=False),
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
                **HALVES,
            },
        },
        LLAVA_NAMES,
    ),
    # These three are like 26B-A4B, like E2B, and like the language model of 31B. Few positions keep
    # their largest pictures small.
    "gemma4": _gemma4(
        text_config(80, 4, 2, 6, **_GEMMA_4_LARGE, enable_moe_block=True)
        | {"num_experts": 20, "top_k_experts": 4, "moe_intermediate_size": 44},
        {"standardize": True, "position_embedding_size": 3 * 70},
    ),
    "gemma4-small": _gemma4(
        text_config(80, 4, 1, 7, **_GEMMA_4, hidden_size_per_layer_input=24, num_kv_shared_layers=3)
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
        text_config(80, 4, 4, 6, **_GEMMA_4_LARGE)
        | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
        | {"pad_token_id": "<pad>"},
        ("<eos>", "<turn|>"),
        reseed=_reseed_gemma4,
    ),
}
