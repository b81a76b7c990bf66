"""A checkpoint's config and its processors' settings, in their older and newer places."""

import copy
from typing import Any, NoReturn, TypeVar

import msgspec

from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import StartupError

Settings = TypeVar("Settings", bound=msgspec.Struct)

_OWN_FILES = {"video_processor": ("video_preprocessor_config.json",)}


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
            f"'{checkpoint.folder}' has no preprocessor_config.json; save its processor there."
        )
    try:
        return msgspec.convert({k: v for k, v in saved.items() if v is not None}, record)
    except msgspec.ValidationError as error:
        raise StartupError(f"The model's {part} settings are not supported: {error}.") from None


def refuse(option: str, value: object) -> NoReturn:
    raise StartupError(
        f"The model sets {option} to {value!r:.80}, which is not implemented; use a checkpoint "
        "without it."
    )
