"""InternVL, on Qwen's language models."""

from tests.support import vocabularies
from tests.support.recipes.qwen import QWEN2, QWEN3_EXPERTS
from tests.support.recipes.recipe import (
    CHATML_ENDS,
    CLIP,
    LLAVA_NAMES,
    Recipe,
    tensor_per_expert,
    text_config,
    vit_config,
)

_DYNAMIC = {"rope_type": "dynamic", "type": "dynamic", "factor": 2.0}


def _internvl(text, vision, files=(), **more):
    return Recipe(
        "InternVLForConditionalGeneration",
        vocabularies.INTERNVL,
        {
            "text_config": text,
            "vision_config": vit_config("internvl_vision", [84, 84], [14, 14], **vision),
            "image_token_id": "<IMG_CONTEXT>",
            "image_seq_length": 9,
            "tie_word_embeddings": False,
        },
        CHATML_ENDS,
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


RECIPES = {
    "internvl": _internvl(
        text_config(224, 14, 2, model_type="qwen2", rope_scaling=_DYNAMIC, **QWEN2),
        {"attention_bias": True},
        old_names=LLAVA_NAMES | {"model.vision_tower.": "vision_tower."},
    ),
    # InternVL3.5's largest: the 6B tower, experts, and a video processor that cannot be followed.
    "internvl-large": _internvl(
        text_config(64, 8, 1, model_type="qwen3_moe", head_dim=16, norm_topk_prob=True)
        | QWEN3_EXPERTS,
        {"norm_type": "rms_norm", "use_qk_norm": True},
        {"video_preprocessor_config.json": {"size": {"height": 72, "width": 72}, **CLIP}},
        old_layout=tensor_per_expert,
    ),
}
