"""How a checkpoint's config and the names of its weights become a `ModelSpec`."""

import msgspec

from decoder_service.models import options
from decoder_service.models.families import FAMILIES, TEXT_MODELS, Config, Family
from decoder_service.models.feed_forwards.experts import find_layout
from decoder_service.models.layer import weight_shapes
from decoder_service.models.spec import ModelSpec
from shared.model import activations
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.scheme import read_scheme
from shared.model.quantization.stored import StoredWeights
from splitserve.protocol.errors import StartupError

_EMBEDDING, _HEAD, _TIED = "embed_tokens.weight", "lm_head.weight", "tie_word_embeddings"


def describe_model(checkpoint: Checkpoint) -> ModelSpec:
    """Read the checkpoint's config and weight names, and refuse what cannot be served as it is."""
    family, stored = _family(checkpoint.config), StoredWeights(checkpoint)
    others = *family.encoder_modules, *family.unused_modules
    names = {
        name
        for name in stored.names
        if name.removeprefix("model.").partition(".")[0] not in others
        # Old checkpoints saved the rotary frequencies, which follow from the config.
        and not name.endswith("rotary_emb.inv_freq")
    }
    spec = _checked_spec(checkpoint.config, family, names)
    # As published, the layers that read another's keys and values have weights for their own too.
    unused = tuple(
        f"{spec.weight_prefix}layers.{index}.self_attn.{name}."
        for index, shape in enumerate(spec.layer_shapes)
        for name in ("k_proj", "v_proj", "k_norm")
        if shape.kv_layer is not None
    )
    names = {name for name in names if not name.startswith(unused)}
    if spec.experts:
        first = next(index for index, kind in enumerate(spec.feed_forwards) if kind != "dense")
        layer = f"{spec.weight_prefix}layers.{first}."
        layout = find_layout(
            spec, lambda name: stored.shape(layer + name) if layer + name in names else None
        )
        spec = msgspec.structs.replace(spec, expert_names=layout)
    _check_weights(spec, names, stored.spare_biases)
    return spec


def check_config(config: Config) -> None:
    """Refuse all that `describe_model` would refuse without a look at the weights."""
    _checked_spec(config, _family(config), names={_EMBEDDING})
    read_scheme(config)


def _family(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(
            f"The model type {model_type!r} is not supported; "
            f"use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _checked_spec(config: Config, family: Family, names: set[str]) -> ModelSpec:
    try:
        spec = _read_config(config, family, names)
        spec = msgspec.convert(msgspec.to_builtins(spec), ModelSpec)  # checks the values
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"The model's config.json is malformed ({error}); correct it or download it again."
        ) from error
    for layer in map(spec.of_layer, range(spec.layers)):
        if spec.heads % layer.kv_heads:
            options.refuse("num_key_value_heads", layer.kv_heads)
        if layer.head_dim % 2:
            options.refuse("head_dim", layer.head_dim)
    if not (width := spec.rope.width(spec.head_dim)) or width % 2:
        options.refuse("partial_rotary_factor", spec.rope.fraction)
    return spec


def _read_config(config: Config, family: Family, names: set[str]) -> ModelSpec:
    section = config.get("text_config") or config  # Qwen2-VL was published with a flat config
    text_type = family.text_model
    if family.text_model_varies:
        text_type = config["text_config"].get("model_type", text_type)
        if text_type not in TEXT_MODELS or not TEXT_MODELS[text_type].fits_any_tower:
            options.refuse("text_config.model_type", text_type)
    model = TEXT_MODELS[text_type]
    # As in transformers, null means the default, except where it has a meaning of its own.
    nullable = "num_key_value_heads", "sliding_window"
    given = {name: v for name, v in section.items() if v is not None or name in nullable}
    text = {**model.defaults, **given}
    own = {name: text[name] for name in model.defaults}

    options.refuse_unimplemented(config, own)
    options.refuse_unimplemented(text, own)
    if (spans := own.get("use_bidirectional_attention")) not in (None, "vision"):
        options.refuse("use_bidirectional_attention", spans)
    activation = "hidden_activation" if "hidden_activation" in own else "hidden_act"
    if own[activation] not in activations.BY_CONFIG_NAME:
        options.refuse(activation, own[activation])

    layers, hidden, heads = own["num_hidden_layers"], own["hidden_size"], own["num_attention_heads"]
    head_dim = text.get("head_dim", hidden // heads)
    windows = options.read_windows(model, text)  # first, since Mamba layers go without positions
    if own.get("position_embedding_type", "rope") != "rope":
        options.refuse("position_embedding_type", own["position_embedding_type"])
    rope, window_rope = options.read_ropes(model, text)
    # Qwen's instructions for a longer context add yarn, and leave the number of positions as it is.
    stretched = int(rope.factor * rope.trained_positions) if rope.scaling == "yarn" else 0
    mixers, delta = options.read_mixers(model, text)
    feed_forwards, experts = options.read_experts(model, text)
    embedding_scale = hidden**0.5 if model.scaled_embeddings else 1.0
    attention_scale = model.attention_scale or own.get("query_pre_attn_scalar", head_dim) ** -0.5
    vision = config.get("vision_config") or {}
    longest_span = config.get(*family.span_option) if family.span_option else 0
    if spans and family.media_kinds:  # the largest budget of rows that the tower has positions for
        line = vision.get("position_embedding_size", 10240) // vision.get("pooling_kernel_size", 3)
        longest_span = min(line, 1120)
    deep_layers = len(vision.get(*family.deep_option)) if family.deep_option else 0
    stated = [part[_TIED] for part in (config, section) if _TIED in part]
    prefix, head = _locate(names, tied=any(stated) if stated else own.get(_TIED, False))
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
        layer_shapes=options.read_layer_shapes(text, windows) if model.shapes_by_layer else (),
        per_layer=options.read_per_layer(own, config if family.media_kinds else None),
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
        rotary_axes=options.read_rotary_axes(model, text, rope.width(head_dim)),
        norm_eps=own["rms_norm_eps"],
        norm_offset=model.norm_offset,
        head_norms=model.head_norms,
        value_norm=model.value_norm,
        output_norms=model.output_norms,
        attention_gate=model.attention_gate,
        qkv_bias=own.get("attention_bias", model.qkv_bias),
        output_bias=own.get("attention_bias", False),
        mlp_bias=own.get("mlp_bias", False),
        weight_prefix=prefix,
        head_weight=head,
        mlp_names=model.mlp_names,
    )


def _locate(names: set[str], tied: bool) -> tuple[str, str]:
    """The language model's prefix and the head's name. transformers has changed both over time."""
    embedding = min((name for name in names if name.endswith(_EMBEDDING)), default=None)
    if embedding is None:
        raise StartupError(_mismatch("lacks the", {_EMBEDDING}))
    # As in transformers, a head that the checkpoint holds is used even if the config ties it.
    heads = (name for name in names if name.endswith(_HEAD))
    return embedding.removesuffix(_EMBEDDING), min(heads, default=embedding if tied else _HEAD)


def _check_weights(spec: ModelSpec, names: set[str], spare: set[str]) -> None:
    expected = weight_shapes(spec).keys()
    unknown = names - expected - spare
    for problem, odd in (("lacks the", expected - names), ("has the unknown", unknown)):
        if odd:
            raise StartupError(_mismatch(problem, odd))


def _mismatch(problem: str, names: set[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return (
        f"The checkpoint {problem} weight {min(names)!r}{more}; "
        "check that its weights and its config.json belong together."
    )
