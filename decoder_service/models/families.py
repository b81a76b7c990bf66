"""The supported families, as rows of data. Their language models are in `config/text_models.py`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Family:
    """What a kind of checkpoint has around its language model."""

    text_model: str  # a key of TEXT_MODELS
    text_model_varies: bool = False  # `text_config.model_type` may name another
    media_kinds: tuple[str, ...] = ()
    encoder_modules: tuple[str, ...] = ()  # their weights are the encoder service's to check
    unused_modules: tuple[str, ...] = ()  # nobody reads their weights
    # These two are an option's name and its default.
    span_option: tuple[str, int] | None = None  # how many rows see each other both ways
    deep_option: tuple[str, tuple[int, ...]] | None = None  # vision layers that feed later layers
    chat_template: str | None = None  # what its processor uses if the checkpoint gives it none


_IDEFICS3 = Family(
    text_model="llama",
    text_model_varies=True,
    media_kinds=("image",),
    encoder_modules=("vision_model", "connector"),
)
_QWEN2_VL = Family(
    text_model="qwen2_vl_text", media_kinds=("image", "video"), encoder_modules=("visual",)
)
_QWEN3_VL = replace(
    _QWEN2_VL, text_model="qwen3_vl_text", deep_option=("deepstack_visual_indexes", (8, 16, 24))
)
# `mtp` is a layer that drafts further tokens. As in transformers, a text form may hold a tower too.
_QWEN3_5_VL = replace(_QWEN2_VL, text_model="qwen3_5_text", unused_modules=("mtp",))
_QWEN3_5_ALONE = Family(text_model="qwen3_5_text", unused_modules=("mtp", "visual"))
_NUMBERED_CLIPS = (
    "{% macro turn(role) %}<|im_start|>{{ role }}\n{{ caller() }}<|im_end|>\n{% endmacro %}"
    "{% if messages[0].role != 'system' %}"
    "{% call turn('system') %}You are a helpful assistant.{% endcall %}{% endif %}"
    "{% set seen = namespace(clips=0) %}"
    "{% for message in messages %}{% call turn(message.role) %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}{% set seen.clips = seen.clips + 1 %}"
    "Audio {{ seen.clips }}: <|audio_bos|><|AUDIO|><|audio_eos|>\n{% endif %}"
    "{% endfor %}{% endcall %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# By the config's `model_type`.
FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": replace(_IDEFICS3, media_kinds=("image", "video")),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, text_model="qwen3_vl_moe_text"),
    "qwen3_5": _QWEN3_5_VL,
    "qwen3_5_moe": replace(_QWEN3_5_VL, text_model="qwen3_5_moe_text"),
    "gemma3": Family(
        text_model="gemma3_text",
        media_kinds=("image",),
        encoder_modules=("vision_tower", "multi_modal_projector"),
        span_option=("mm_tokens_per_image", 256),
    ),
    "gemma4": Family(
        text_model="gemma4_text",
        media_kinds=("image",),
        encoder_modules=("vision_tower", "embed_vision"),
        unused_modules=("audio_tower", "embed_audio"),
    ),
    "llava": Family(
        text_model="llama",
        text_model_varies=True,
        media_kinds=("image",),
        encoder_modules=("vision_tower", "multi_modal_projector"),
    ),
    "internvl": Family(
        text_model="qwen2",
        text_model_varies=True,
        media_kinds=("image", "video"),
        encoder_modules=("vision_tower", "multi_modal_projector"),
    ),
    "qwen2_audio": Family(
        text_model="qwen2",
        text_model_varies=True,
        media_kinds=("audio",),
        encoder_modules=("audio_tower", "multi_modal_projector"),
        chat_template=_NUMBERED_CLIPS,
    ),
    "llama": Family(text_model="llama"),
    "granite": Family(text_model="granite"),
    "granitemoe": Family(text_model="granitemoe"),
    "granitemoehybrid": Family(text_model="granitemoehybrid"),
    "qwen2": Family(text_model="qwen2"),
    "qwen3": Family(text_model="qwen3"),
    "qwen3_moe": Family(text_model="qwen3_moe"),
    "qwen3_5_text": _QWEN3_5_ALONE,
    "qwen3_5_moe_text": replace(_QWEN3_5_ALONE, text_model="qwen3_5_moe_text"),
    "gemma3_text": Family(text_model="gemma3_text"),
    "gemma4_text": Family(text_model="gemma4_text"),
}
