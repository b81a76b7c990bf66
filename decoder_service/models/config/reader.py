"""Puts a config's options together, with its family's defaults for those that it leaves out."""

import math

import msgspec

from decoder_service.models.config.layers import (
    read_experts,
    read_layer_shapes,
    read_mixers,
    read_per_layer,
    read_windows,
)
from decoder_service.models.config.refusals import refuse, refuse_unimplemented
from decoder_service.models.config.rope import read_ropes, read_rotary_axes
from decoder_service.models.config.text_models import TEXT_MODELS, Config, TextModel
from decoder_service.models.families import FAMILIES, Family
from decoder_service.models.spec import ModelSpec
from shared.model import activations
from shared.model.elementary import inverse_root
from splitserve.protocol.errors import StartupError

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_TIED = "tie_word_embeddings"
_MOST_SOFT_TOKENS = 1120


def read_spec(config: Config) -> ModelSpec:
    """Its weights' names are bare, since only the checkpoint shows under what they lie."""
    family = _family(config)
    try:
        spec = _read_config(config, family)
        spec = msgspec.convert(msgspec.to_builtins(spec), ModelSpec)  # checks the values
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"The model's config.json is malformed ({error}); correct it or download it again."
        ) from error
    for layer in map(spec.of_layer, range(spec.layers)):
        if spec.heads % layer.kv_heads:
            refuse("num_key_value_heads", layer.kv_heads)
        if layer.head_dim % 2:
            refuse("head_dim", layer.head_dim)
    if not (width := spec.rope.width(spec.head_dim)) or width % 2:
        refuse("partial_rotary_factor", spec.rope.fraction)
    return spec


def _read_config(config: Config, family: Family) -> ModelSpec:
    section = config.get("text_config") or config  # Qwen2-VL was published with a flat config
    model = _text_model(config, family)
    # As in transformers, null means the default, except where it has a meaning of its own.
    nullable = "num_key_value_heads", "sliding_window"
    given = {name: v for name, v in section.items() if v is not None or name in nullable}
    text = {**model.defaults, **given}
    own = {name: text[name] for name in model.defaults}

    refuse_unimplemented(config, own)
    refuse_unimplemented(text, own)
    if (spans := own.get("use_bidirectional_attention")) not in (None, "vision"):
        refuse("use_bidirectional_attention", spans)
    activation = "hidden_activation" if "hidden_activation" in own else "hidden_act"
    if own[activation] not in activations.BY_CONFIG_NAME:
        refuse(activation, own[activation])

    layers, hidden, heads = own["num_hidden_layers"], own["hidden_size"], own["num_attention_heads"]
    head_dim = text.get("head_dim", hidden // heads)
    windows = read_windows(model, text)  # first, since Mamba layers go without positions
    if own.get("position_embedding_type", "rope") != "rope":
        refuse("position_embedding_type", own["position_embedding_type"])
    rope, window_rope = read_ropes(model, text)
    # Qwen's instructions for a longer context add yarn, and leave the number of positions as it is.
    stretched = int(rope.factor * rope.trained_positions) if rope.scaling == "yarn" else 0
    mixers, delta = read_mixers(model, text)
    feed_forwards, experts = read_experts(model, text)
    embedding_scale = math.sqrt(hidden) if model.scaled_embeddings else 1.0
    scores_scalar = own.get("query_pre_attn_scalar", head_dim)
    attention_scale = model.attention_scale or inverse_root(scores_scalar)
    vision = config.get("vision_config") or {}
    longest_span = config.get(*family.span_option) if family.span_option else 0
    if spans and family.media_kinds:
        longest_span = _most_soft_tokens(vision)
    deep_layers = len(vision.get(*family.deep_option)) if family.deep_option else 0
    stated = [part[_TIED] for part in (config, section) if _TIED in part]
    tied = any(stated) if stated else own.get(_TIED, False)
    return ModelSpec(
        family=config["model_type"],
        media_kinds=family.media_kinds,
        row_width=hidden * (1 + deep_layers) if family.media_kinds else 0,
        deep_layers=deep_layers,
        longest_span=longest_span,
        vocab_size=own["vocab_size"],
        max_positions=max(own["max_position_embeddings"], stretched),
        layers=layers,
        mixers=mixers,
        feed_forwards=feed_forwards,
        hidden_size=hidden,
        mlp_size=own[model.mlp_size_option],
        experts=experts,
        delta=delta,
        heads=heads,
        kv_heads=text.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        layer_shapes=read_layer_shapes(text, windows) if model.shapes_by_layer else (),
        per_layer=read_per_layer(own, config if family.media_kinds else None),
        activation=activations.BY_CONFIG_NAME[own[activation]],
        embedding_scale=own.get("embedding_multiplier", embedding_scale),
        attention_scale=own.get("attention_multiplier", attention_scale),
        residual_scale=own.get("residual_multiplier", 1.0),
        logit_scale=1 / own.get("logits_scaling", 1.0),
        logit_cap=own.get("final_logit_softcapping"),
        layer_scales=model.layer_scales,
        windows=windows,
        spans_need_window=model.spans_need_window,
        rope=rope,
        window_rope=window_rope,
        rotary_axes=read_rotary_axes(model, text, rope.width(head_dim)),
        norm_eps=own["rms_norm_eps"],
        norm_offset=model.norm_offset,
        head_norms=model.head_norms,
        value_norm=model.value_norm,
        output_norms=model.output_norms,
        attention_gate=model.attention_gate,
        qkv_bias=own.get("attention_bias", model.qkv_bias),
        output_bias=own.get("attention_bias", False),
        mlp_bias=own.get("mlp_bias", False),
        weight_prefix="",
        head_weight=EMBEDDING if tied else HEAD,
        mlp_names=model.mlp_names,
    )


def _family(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(
            f"The model type {model_type!r} is not supported; "
            f"use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _text_model(config: Config, family: Family) -> TextModel:
    if not family.text_model_varies:
        return TEXT_MODELS[family.text_model]
    text_type = config["text_config"].get("model_type", family.text_model)
    if text_type not in TEXT_MODELS or not TEXT_MODELS[text_type].fits_any_tower:
        refuse("text_config.model_type", text_type)
    return TEXT_MODELS[text_type]


def _most_soft_tokens(vision: Config) -> int:
    """A picture may be one line of them, for which the tower must have positions."""
    line: int = vision.get("position_embedding_size", 10240) // vision.get("pooling_kernel_size", 3)
    return min(line, _MOST_SOFT_TOKENS)
