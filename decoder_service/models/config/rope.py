"""Rotary positions: their scaling, the part of a head that turns, and their axes."""

from msgspec import structs

from decoder_service.models.config.layers import FULL, SLIDING
from decoder_service.models.config.refusals import refuse, refuse_unimplemented
from decoder_service.models.config.text_models import Config, TextModel
from decoder_service.models.spec import Rope
from shared.model.elementary import log

_PARTIAL = "partial_rotary_factor"


def read_ropes(model: TextModel, text: Config) -> tuple[Rope, Rope | None]:
    """The rotary embedding, and that of the layers with a window if they have their own."""
    if "rope_local_base_freq" not in model.defaults:
        return _read_rope(model, _rope_options(text), text["rope_theta"], text), None
    by_kind = text.get("rope_parameters") or {}
    if by_kind.keys() - {FULL, SLIDING}:
        refuse("rope_parameters", by_kind)
    full = {**(by_kind.get(FULL) or {}), **(text.get("rope_scaling") or {})}
    return (
        _read_rope(model, full, text["rope_theta"], text),
        _read_rope(model, by_kind.get(SLIDING) or {}, text["rope_local_base_freq"], text),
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
    if nested := options.keys() & {FULL, SLIDING}:
        refuse("rope_parameters", sorted(nested))
    theta, positions = options.get("rope_theta", default_theta), text["max_position_embeddings"]
    name = "original_max_position_embeddings"
    trained = int(text.get(name) or options.get(name) or positions)
    match kind := options.get("rope_type", options.get("type", "default")):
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
    # `dynamic` differs only beyond the context. With `longrope`, angles would depend on the chunk.
    if kind not in ("default", "mrope", "dynamic"):
        refuse("rope_type", kind)
    return Rope(theta)


def _yarn_gain(factor: float, options: Config) -> float:
    slope = 0.1 * log(max(factor, 1))
    if (own := options.get("mscale")) and (overall := options.get("mscale_all_dim")):
        return float((1 + slope * own) / (1 + slope * overall))
    return 1 + slope
