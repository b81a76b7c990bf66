"""Reads a text config's options on layers and positions, and refuses what is not implemented."""

import math
from collections.abc import Container
from typing import NoReturn

from msgspec import structs

from decoder_service.models.families import Config, TextModel
from decoder_service.models.spec import DeltaSpec, ExpertSpec, LayerShape, PerLayerSpec, Rope
from splitserve.protocol.errors import StartupError

# Each with the value that turns it off.
_UNIMPLEMENTED: Config = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "rope_interleaved": False,
    "qk_layer_norms": False,
    "use_resampler": False,
    "add_cross_attention": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "attn_output_gate": True,
}
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_PARTIAL = "partial_rotary_factor"


def refuse(option: str, value: object) -> NoReturn:
    raise StartupError(
        f"The model's config sets {option} to {value!r:.80}, which is not implemented; "
        "use a checkpoint without it."
    )


def refuse_unimplemented(options: Config, implemented: Container[str] = ()) -> None:
    for name, off in _UNIMPLEMENTED.items():
        if name not in implemented and options.get(name) not in (None, off):
            refuse(name, options[name])


def read_mixers(model: TextModel, text: Config) -> tuple[tuple[str, ...], DeltaSpec | None]:
    """Each layer's kind of mixer, and the shapes of those that follow the delta rule."""
    layers = range(text["num_hidden_layers"])
    if model.mixer != "gated_delta":
        return (model.mixer,) * len(layers), None
    for name in "hidden_act", "output_gate_type":
        if text.get(name, "silu") not in ("silu", "swish"):
            refuse(name, text[name])
    if text["linear_num_value_heads"] % text["linear_num_key_heads"]:
        refuse("linear_num_key_heads", text["linear_num_key_heads"])
    interval = text.get("full_attention_interval", 4)
    kinds = text.get("layer_types") or [_LINEAR if (i + 1) % interval else _FULL for i in layers]
    return tuple(model.mixer if kind == _LINEAR else "attention" for kind in kinds), DeltaSpec(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )


def read_experts(model: TextModel, text: Config) -> tuple[tuple[str, ...], ExpertSpec | None]:
    """Each layer's kind of feed-forward, and the experts if any layer has them."""
    layers, own = range(text["num_hidden_layers"]), {name: text[name] for name in model.defaults}
    if "enable_moe_block" in own:
        return _read_experts_beside_dense(model, text)
    if model.feed_forward != "experts":
        return (model.feed_forward,) * len(layers), None
    count = text.get("num_local_experts", own.get("num_experts"))  # transformers 5 saves the first
    step, dense = own.get("decoder_sparse_step", 1), own.get("mlp_only_layers") or ()
    kinds = tuple(
        "experts" if count and (layer + 1) % step == 0 and layer not in dense else "dense"
        for layer in layers
    )
    if "experts" not in kinds:
        return kinds, None
    if own["num_experts_per_tok"] > count:
        raise ValueError(f"num_experts_per_tok is more than the {count} experts")
    return kinds, ExpertSpec(
        count=count,
        chosen=own["num_experts_per_tok"],
        size=own.get("moe_intermediate_size") or own["intermediate_size"],
        renormalize=own.get("norm_topk_prob", True),
        shared=model.mlp_size_option.startswith("shared"),
        shared_gate=model.shared_gate,
    )


def _read_experts_beside_dense(
    model: TextModel, text: Config
) -> tuple[tuple[str, ...], ExpertSpec | None]:
    layers = text["num_hidden_layers"]
    if not text["enable_moe_block"]:
        return ("dense",) * layers, None
    count, chosen = text["num_experts"], text["top_k_experts"]
    if chosen > count:
        raise ValueError(f"top_k_experts is more than the {count} experts")
    size = text["moe_intermediate_size"]
    experts = ExpertSpec(count, chosen, size, renormalize=True, shared=False)
    return (model.feed_forward,) * layers, experts


def read_layer_shapes(text: Config, windows: tuple[int | None, ...]) -> tuple[LayerShape, ...]:
    """Layers without a window have heads of their own shape, and the last ones may have no KV.

    Such a layer reads that of the last layer of its kind that has some.
    """
    heads = _read_heads_by_window(text, windows)
    owners = windows[: max(len(windows) - text["num_kv_shared_layers"], 0)]
    last_owner = {window: layer for layer, window in enumerate(owners)}
    if last_owner.keys() != set(windows):
        refuse("num_kv_shared_layers", text["num_kv_shared_layers"])
    wider = text["intermediate_size"] * (2 if text["use_double_wide_mlp"] else 1)
    return tuple(
        LayerShape(
            *heads[window],
            mlp_size=text["intermediate_size"] if layer < len(owners) else wider,
            keys_are_values=text["attention_k_eq_v"] and not window,
            kv_layer=None if layer < len(owners) else last_owner[window],
        )
        for layer, window in enumerate(windows)
    )


def _read_heads_by_window(
    text: Config, windows: tuple[int | None, ...]
) -> dict[int | None, tuple[int, int]]:
    """KV heads and their width. transformers saves the `global` options as `per_layer_config`."""
    plain = {"num_key_value_heads": text["num_key_value_heads"], "head_dim": text["head_dim"]}
    wide = {"head_dim": text.get("global_head_dim", 512)}
    if text["attention_k_eq_v"] and "num_global_key_value_heads" in text:
        wide["num_key_value_heads"] = text["num_global_key_value_heads"]
    default = {layer: wide for layer, window in enumerate(windows) if not window}
    by_layer = {int(layer): own for layer, own in text.get("per_layer_config", default).items()}
    heads: dict[int | None, tuple[int, int]] = {}
    for layer, window in enumerate(windows):
        own = plain | by_layer.get(layer, {})
        shape = own["num_key_value_heads"], own["head_dim"]
        if own.keys() != plain.keys() or heads.setdefault(window, shape) != shape:
            refuse(f"per_layer_config.{layer}", by_layer.get(layer))
    return heads


def read_per_layer(own: Config, multimodal: Config | None) -> PerLayerSpec | None:
    if not (width := own.get("hidden_size_per_layer_input")):
        return None
    vocab_size, pad_token = own["vocab_size_per_layer_input"], own["pad_token_id"]
    media_token = None if multimodal is None else multimodal.get("image_token_id", 258880)
    if vocab_size < own["vocab_size"]:
        refuse("vocab_size_per_layer_input", vocab_size)
    if max(pad_token, media_token or 0) >= vocab_size:
        raise ValueError("pad_token_id or image_token_id lies outside the vocabulary")
    return PerLayerSpec(width, vocab_size, media_token, pad_token)


def read_windows(model: TextModel, text: Config) -> tuple[int | None, ...]:
    """Each layer's sliding window."""
    window = text.get("sliding_window") if text.get("use_sliding_window", True) else None
    layers = range(text["num_hidden_layers"])
    if window is None:
        sliding = [False] * len(layers)
    elif "sliding_window_pattern" in model.defaults:
        sliding = [(layer + 1) % text["sliding_window_pattern"] != 0 for layer in layers]
    elif "max_window_layers" in model.defaults:
        sliding = [layer >= text["max_window_layers"] for layer in layers]
    else:
        refuse("sliding_window", window)
    if kinds := text.get("layer_types"):
        if len(kinds) != len(layers):
            raise ValueError("layer_types does not have one entry for each layer")
        windowless = _FULL, _LINEAR if model.mixer == "gated_delta" else "attention"
        for kind in kinds:
            if kind not in windowless and (kind != _SLIDING or window is None):
                refuse("layer_types", kind)
        sliding = [kind == _SLIDING for kind in kinds]
    if model.shapes_by_layer:  # transformers overrules the config in this
        sliding[-1] = False
    return tuple(window if slides else None for slides in sliding)


def read_ropes(model: TextModel, text: Config) -> tuple[Rope, Rope | None]:
    """The rotary embedding, and that of the layers with a window if they have their own."""
    if "rope_local_base_freq" not in model.defaults:
        return _read_rope(model, _rope_options(text), text["rope_theta"], text), None
    by_kind = text.get("rope_parameters") or {}
    if by_kind.keys() - {_FULL, _SLIDING}:
        refuse("rope_parameters", by_kind)
    full = {**(by_kind.get(_FULL) or {}), **(text.get("rope_scaling") or {})}
    return (
        _read_rope(model, full, text["rope_theta"], text),
        _read_rope(model, by_kind.get(_SLIDING) or {}, text["rope_local_base_freq"], text),
    )


def read_rotary_axes(model: TextModel, text: Config, width: int) -> tuple[int, ...]:
    """The axis that each frequency turns with: 0 is time, 1 height and 2 width."""
    options = _rope_options(text)
    if model.rotary_axes is None:
        if "mrope_section" in options:
            refuse("mrope_section", options["mrope_section"])
        return ()
    interleaved = model.rotary_axes == "interleaved"
    if options.get("mrope_interleaved", interleaved) != interleaved:
        refuse("mrope_interleaved", not interleaved)
    sections, frequencies = options.get("mrope_section", text["mrope_section"]), width // 2
    if interleaved:
        return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(frequencies))
    if sum(sections) != frequencies:
        raise ValueError(f"mrope_section does not add up to {frequencies}")
    return tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))


def _rope_options(text: Config) -> Config:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 writes both as `rope_parameters`."""
    return text.get("rope_scaling") or text.get("rope_parameters") or {}


def _read_rope(model: TextModel, options: Config, default_theta: float, text: Config) -> Rope:
    options = {name: value for name, value in options.items() if value is not None}
    fraction = options.get(_PARTIAL, text.get(_PARTIAL, 1.0))
    rope = _read_scaling(options, default_theta, text)
    if fraction != 1 and _PARTIAL not in model.defaults and rope.scaling != "proportional":
        refuse(_PARTIAL, fraction)
    return structs.replace(rope, fraction=fraction)


def _read_scaling(options: Config, default_theta: float, text: Config) -> Rope:
    refuse_unimplemented(options)
    if nested := options.keys() & {_FULL, _SLIDING}:
        refuse("rope_parameters", sorted(nested))
    theta, positions = options.get("rope_theta", default_theta), text["max_position_embeddings"]
    name = "original_max_position_embeddings"
    trained = int(text.get(name) or options.get(name) or positions)
    match options.get("rope_type", options.get("type", "default")):
        case "default" | "mrope" | "dynamic":  # the last differs only beyond the context
            return Rope(theta)
        case "linear":
            return Rope(theta, "linear", options["factor"])
        case "proportional":
            return Rope(theta, "proportional", options.get("factor", 1.0))
        case "llama3":
            turns = options["low_freq_factor"], options["high_freq_factor"]
            return Rope(theta, "llama3", options["factor"], trained, turns)
        case "yarn":
            factor = options.get("factor", positions / trained)
            turns = options.get("beta_slow") or 1, options.get("beta_fast") or 32
            gain = options.get("attention_factor", _yarn_gain(factor, options))
            return Rope(theta, "yarn", factor, trained, turns, options.get("truncate", True), gain)
        case other:  # with `longrope`, a token's angles would depend on its chunk
            refuse("rope_type", other)


def _yarn_gain(factor: float, options: Config) -> float:
    slope = 0.1 * math.log(max(factor, 1))
    if (own := options.get("mscale")) and (overall := options.get("mscale_all_dim")):
        return float((1 + slope * own) / (1 + slope * overall))
    return 1 + slope
