"""What a recipe holds, and the parts that several families share."""

from collections.abc import Callable
from dataclasses import dataclass, field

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


def text_config(hidden, heads, kv_heads, layers=4, **more):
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


def vit_config(model_type, image_size, patch_size, layers=2, **more):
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


def tensor_per_expert(name, weight):
    module, _, projections = name.rpartition(".")
    if not module.endswith("experts"):
        return {name: weight}
    parts = projections.split("_")[:-1]
    return {
        f"{module}.{expert}.{part}_proj.weight": matrix.clone()
        for expert, matrices in enumerate(weight)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")
LLAVA_NAMES = {
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.audio_tower.": "audio_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
}
