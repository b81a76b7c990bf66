"""Reads a config's `quantization_config`, and refuses what is not implemented.

It does not say which modules are quantised: libraries match their lists of names each in its own
way, and the checkpoint's tensors leave no doubt.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from splitserve.protocol.errors import StartupError

Config = Mapping[str, Any]
Block = tuple[int, int]  # the outputs and the inputs that share a scale

WHOLE = 2**62
_TENSOR, _CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


class Scheme(NamedTuple):
    method: str
    blocks: frozenset[Block]  # each weight has one of these
    zeros_less_one: bool = False  # as GPTQ's first format stores them


def read_scheme(config: Config) -> Scheme | None:
    """From a model's config. None if it is not quantised."""
    try:
        sections = config, config.get("text_config") or {}
        options = next(filter(None, (part.get("quantization_config") for part in sections)), None)
        if options is None:
            return None
        return _READERS[_choice(options, "quant_method", _READERS)](options)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"The model's config.json is malformed ({error!r:.80}); "
            "correct it or download it again."
        ) from error


def check_scheme(config: Config, quantization: str | None) -> None:
    """Refuse a format that is not implemented, and one that `--quantization` would round again."""
    if (scheme := read_scheme(config)) and quantization:
        raise StartupError(
            f"The checkpoint is already quantised, with {scheme.method}; drop --quantization "
            f"{quantization}, or use the model's unquantised checkpoint."
        )


def _fp8(options: Config) -> Scheme:
    _choice(options, "fmt", ("e4m3", None))
    _choice(options, "expert_dtype", ("fp8", None))
    size = options.get("weight_block_size")
    blocks = {_block(*size)} if size else {_TENSOR, _CHANNEL, (128, 128)}
    return Scheme(options["quant_method"], frozenset(blocks))


def _compressed_tensors(options: Config) -> Scheme:
    for name in "transform_config", "moe_sparsity_config":
        if options.get(name):
            _refuse(name, options[name])
    _choice(options.get("sparsity_config") or {}, "format", ("dense", None))
    blocks = set()
    for group in (options.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _choice(group if group.get("format") else options, "format", _FORMATS)
        floats = _choice(weights, "type", ("int", "float")) == "float"
        _choice(weights, "num_bits", (8,) if floats else (4, 8))
        match _choice(weights, "strategy", ("tensor", "channel", "group", "block")):
            case "tensor":
                blocks.add(_TENSOR)
            case "channel":
                blocks.add(_CHANNEL)
            case "group":
                blocks.add(_block(1, weights["group_size"]))
            case "block":
                blocks.add(_block(*weights["block_structure"]))
    return Scheme("compressed-tensors", frozenset(blocks))


def _awq(options: Config) -> Scheme:
    _choice(options, "bits", (4,))
    _choice(options, "zero_point", (True, None))
    for name in "version", "format", "checkpoint_format":
        _choice(options, name, ("gemm", "GEMM", None))
    return Scheme("awq", frozenset({_block(1, options["group_size"])}))


def _gptq(options: Config) -> Scheme:
    _choice(options, "pack_dtype", ("int32", None))
    _choice(options, "is_marlin_format", (False, None))
    for name in "adapter", "rotation":
        if options.get(name):
            _refuse(name, options[name])
    names = "checkpoint_format", "format"
    formats = [_choice(options, name, ("gptq", "gptq_v2", None)) for name in names]
    blocks = set()
    for override in None, *(options.get("dynamic") or {}).values():
        own = {**options, **(override or {})}
        _choice(own, "bits", (4, 8))
        blocks.add(_block(1, own["group_size"]))
    return Scheme("gptq", frozenset(blocks), zeros_less_one="gptq_v2" not in formats)


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}


def _block(outputs: int, inputs: int) -> Block:
    if inputs == -1:
        return outputs, WHOLE
    if type(outputs) is not int or type(inputs) is not int or min(outputs, inputs) < 1:
        raise ValueError(f"no scale can be for {outputs} by {inputs} weights")
    if inputs % 8:
        _refuse("the size of a group", inputs, "a multiple of 8")
    return outputs, inputs


def _choice(options: Config, name: str, implemented: Iterable[Any]) -> Any:
    if (value := options.get(name)) not in (choices := list(implemented)):
        _refuse(name, value, " or ".join(repr(each) for each in choices if each is not None))
    return value


def _refuse(name: str, value: object, instead: str = "") -> NoReturn:
    raise StartupError(
        f"The model's quantization_config sets {name} to {value!r:.80}, which is not implemented; "
        f"use a checkpoint {f'with {instead}' if instead else 'without it'}."
    )
