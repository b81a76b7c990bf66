"""Each layer's window, its kinds of mixer and feed-forward, and its shapes."""

from decoder_service.models.config.refusals import refuse
from decoder_service.models.config.text_models import Config, TextModel
from decoder_service.models.spec import DeltaSpec, ExpertSpec, LayerShape, PerLayerSpec

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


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
        windowless = FULL, LINEAR if model.mixer == "gated_delta" else "attention"
        for kind in kinds:
            if kind not in windowless and (kind != SLIDING or window is None):
                refuse("layer_types", kind)
        sliding = [kind == SLIDING for kind in kinds]
    if model.shapes_by_layer:  # transformers overrules the config in this
        sliding[-1] = False
    return tuple(window if slides else None for slides in sliding)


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
    kinds = text.get("layer_types") or [LINEAR if (i + 1) % interval else FULL for i in layers]
    return tuple(model.mixer if kind == LINEAR else "attention" for kind in kinds), DeltaSpec(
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
