"""A checkpoint's config and its processors' settings, in their older and newer places."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import msgspec
from transformers import CONFIG_MAPPING, PreTrainedConfig

from shared.model.activations import BY_CONFIG_NAME
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import StartupError

Settings = TypeVar("Settings", bound=msgspec.Struct)

_OWN_FILES = {"video_processor": ("video_preprocessor_config.json",)}
# What saving and training rewrite in a config, and no tower reads. So are the ids of tokens.
_IGNORED = ("dtype", "transformers_version", "tie_word_embeddings", "use_cache", "text_config")
_READ_OF_TEXT = ("hidden_size", "max_position_embeddings", "use_bidirectional_attention")


def read_config(saved: dict[str, Any], kind: Any) -> Any:
    """`saved` as transformers' class of config `kind`, which fills in the defaults."""
    try:
        return kind.from_dict(copy.deepcopy(saved))
    except Exception as error:  # its validators raise errors of their own kinds
        cause = " ".join(str(error).split())[:200]
        raise StartupError(
            f"The model's config.json is malformed ({cause}); correct it or download it again."
        ) from error


def read_processor(checkpoint: Checkpoint, part: str, record: type[Settings]) -> Settings:
    """The settings of the "image_processor", "video_processor" or "feature_extractor"."""
    files = *_OWN_FILES.get(part, ()), "preprocessor_config.json"
    nested = checkpoint.read_json("processor_config.json")
    places = nested.get(part), *map(checkpoint.read_json, files), nested.get("image_processor")
    saved = next(filter(None, places), None)
    if not isinstance(saved, dict):
        raise StartupError(
            f"'{checkpoint.origin}' has no preprocessor_config.json; save its processor there."
        )
    try:
        return msgspec.convert({k: v for k, v in saved.items() if v is not None}, record)
    except msgspec.ValidationError as error:
        raise StartupError(f"The model's {part} settings are not supported: {error}.") from None


def tower_settings(
    checkpoint: Checkpoint, processors: dict[str, type[msgspec.Struct]]
) -> dict[str, Any]:
    """All that a tower's rows depend on in these files, by name, with the defaults filled in."""
    # The default pad token lies outside small vocabularies, which transformers warns of.
    saved = checkpoint.config | {"pad_token_id": None}
    config = read_config(saved, CONFIG_MAPPING[checkpoint.config["model_type"]])
    settings = dict(_flattened(config))
    text = config.text_config
    settings |= {f"text_config.{name}": getattr(text, name, None) for name in _READ_OF_TEXT}
    for part, record in processors.items():
        values = msgspec.to_builtins(read_processor(checkpoint, part, record))
        settings |= {f"{part}.{name}": value for name, value in values.items()}
    return settings


def _flattened(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The options that its class declares, less those that every config has."""
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    yield f"{prefix}model_type", type(config).model_type
    for name in (field.name for field in dataclasses.fields(config)):
        if name in common or name in _IGNORED or name.endswith(("_token_id", "_token_index")):
            continue
        if isinstance(value := getattr(config, name), PreTrainedConfig):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, msgspec.json.decode(msgspec.json.encode(value))  # tuples as lists


def check_projector(config: PreTrainedConfig) -> None:
    if config.projector_hidden_act not in BY_CONFIG_NAME:
        refuse("projector_hidden_act", config.projector_hidden_act)


def refuse(option: str, value: object) -> NoReturn:
    raise StartupError(
        f"The model sets {option} to {value!r:.80}, which is not implemented; use a checkpoint "
        "without it."
    )
