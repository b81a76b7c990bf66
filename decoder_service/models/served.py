"""The served model's facts, read once from its checkpoint and the flags."""

from dataclasses import dataclass
from typing import Any, Self

from decoder_service.models import ModelSpec, describe_model
from decoder_service.models.description import check_config
from shared.model.checkpoint import Checkpoint
from shared.region import Geometry
from splitserve.protocol.errors import StartupError
from splitserve.settings import MIB, DecoderSettings

BLOCK_ROWS = 16
# Half of the 64 MiB that Docker gives /dev/shm by default. What a context leaves of it is cache.
LEAST_DEFAULT_REGION_BYTES = 32 * MIB
_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class ServedModel:
    checkpoint: Checkpoint
    spec: ModelSpec
    dtype: str
    max_length: int
    generation_config: dict[str, Any]
    eos_tokens: tuple[int, ...]

    @classmethod
    def open(cls, settings: DecoderSettings) -> Self:
        """Blocks, for as long as a download takes."""
        checkpoint = Checkpoint.resolve(settings.model, settings.revision, check_config)
        spec = describe_model(checkpoint)
        max_length = settings.max_model_len or spec.max_positions
        if max_length > spec.max_positions:
            raise StartupError(
                f"--max-model-len is {max_length}, but the model has {spec.max_positions} "
                "positions; lower it or leave it out."
            )
        generation_config = checkpoint.read_json("generation_config.json")
        ends = (*_config_eos_tokens(checkpoint, generation_config), *_tokenizer_eos(checkpoint))
        eos = tuple(token for token in dict.fromkeys(ends) if 0 <= token < spec.vocab_size)
        dtype = checkpoint.dtype(settings.dtype)
        return cls(checkpoint, spec, dtype, max_length, generation_config, eos)

    def region_geometry(self, settings: DecoderSettings) -> Geometry:
        row_bytes = self.spec.row_width * _ELEMENT_BYTES[self.dtype]
        block_bytes = BLOCK_ROWS * row_bytes
        if settings.region_size is None:
            # Each item may leave most of its last block empty.
            context = self.max_length // BLOCK_ROWS + settings.max_media_items
            blocks = max(context, LEAST_DEFAULT_REGION_BYTES // block_bytes)
        elif not (blocks := settings.region_size // block_bytes):
            raise StartupError(f"--region-size is below one block, {block_bytes} bytes; raise it.")
        return Geometry(blocks, BLOCK_ROWS, row_bytes)


def _config_eos_tokens(
    checkpoint: Checkpoint, generation_config: dict[str, Any]
) -> tuple[int, ...]:
    """Those that transformers' `generate` stops at."""
    for config in (generation_config, checkpoint.config, checkpoint.config.get("text_config", {})):
        if (eos := config.get("eos_token_id")) is not None:
            return tuple(eos) if isinstance(eos, list) else (eos,)
    return ()


def _tokenizer_eos(checkpoint: Checkpoint) -> list[int]:
    """A chat model's configs often name only its base model's end. vLLM stops at this one too."""
    config = checkpoint.read_json("tokenizer_config.json")
    names = config if config.get("eos_token") else checkpoint.read_json("special_tokens_map.json")
    name = names.get("eos_token")
    name = name.get("content") if isinstance(name, dict) else name
    added = config.get("added_tokens_decoder") or {
        token["id"]: token
        for token in checkpoint.read_json("tokenizer.json").get("added_tokens", ())
    }
    return [int(token_id) for token_id, token in added.items() if token["content"] == name]
