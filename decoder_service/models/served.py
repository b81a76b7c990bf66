"""The served model's facts, read once from its checkpoint and the flags."""

from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import asdict

from decoder_service.models import ModelSpec, describe_model
from decoder_service.models.description import open_checkpoint
from decoder_service.models.families import FAMILIES
from decoder_service.models.layer import weight_shapes
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.scheme import read_scheme
from shared.model.quantization.stored import StoredWeights
from shared.model.snapshot import TOKENIZER_FILES, TOWER_FILES, Files
from shared.model.tower_hash import TowerHash, plain_name
from shared.region import Geometry
from splitserve.protocol.errors import StartupError
from splitserve.settings import MIB, DecoderSettings

SMALL_FILES = *TOKENIZER_FILES, *TOWER_FILES, "generation_config.json"
BLOCK_ROWS = 16
# Half of the 64 MiB that Docker gives /dev/shm by default. What a context leaves of it is cache.
LEAST_DEFAULT_REGION_BYTES = 32 * MIB
_DERIVED = ("position_ids", "inv_freq")  # which old checkpoints saved beside the weights
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class ServedModel:
    checkpoint: Checkpoint
    spec: ModelSpec
    dtype: str
    quantization: str | None  # the flag's, or the checkpoint's own method
    max_length: int
    generation_config: dict[str, Any]
    eos_tokens: tuple[int, ...]
    files: Files  # as they were read, since a trainer may save over them

    @classmethod
    def open(cls, settings: DecoderSettings) -> Self:
        """Blocks, for as long as a download takes."""
        checkpoint = open_checkpoint(settings)
        spec = describe_model(checkpoint)
        max_length = settings.max_model_len or spec.max_positions
        if max_length > spec.max_positions:
            raise StartupError(
                f"--max-model-len is {max_length}, but the model has {spec.max_positions} "
                "positions; lower it or leave it out."
            )
        quantization = settings.quantization or _stored_method(checkpoint)
        return cls._of(checkpoint, spec, checkpoint.dtype(settings.dtype), quantization, max_length)

    def with_weights(self, checkpoint: Checkpoint) -> Self:
        """Served alike. Raises StartupError for a model that the ranks were not built for."""
        own = _stored_method(self.checkpoint)
        if method := own or _stored_method(checkpoint):
            whose = "The served weights are" if own else "They are"
            raise StartupError(
                f"{whose} quantised with {method}, and only floats are replaced in place; "
                "restart the server with these."
            )
        spec = describe_model(checkpoint)
        served = asdict(self.spec)
        for name, value in asdict(spec).items():
            only_names_weights = name in ("weight_prefix", "head_weight") or name.endswith("_names")
            if value != served[name] and not only_names_weights:
                raise StartupError(
                    f"Its config.json gives {name} as {value!r:.200}, and the served one as "
                    f"{served[name]!r:.200}; restart the server to change that."
                )
        for name, shape in weight_shapes(spec).items():
            _check_weight(checkpoint, name, shape)
        return self._of(checkpoint, spec, self.dtype, self.quantization, self.max_length)

    def hash_tower(self, like: TowerHash | None = None) -> TowerHash:
        """Blocks. Raises StartupError if its weights have other names or shapes than `like`'s."""
        modules = FAMILIES[self.spec.family].encoder_modules
        names = {
            plain: name
            for name in StoredWeights(self.checkpoint).names
            if (plain := plain_name(name)).partition(".")[0] in modules
            and not name.endswith(_DERIVED)
        }
        if like is not None:
            if odd := names.keys() ^ like.shapes.keys():
                problem = "has the unknown" if min(odd) in names else "lacks the"
                raise StartupError(f"It {problem} weight {min(odd)!r}; save the whole model.")
            for plain, name in names.items():
                _check_weight(self.checkpoint, name, like.shapes[plain])
        return TowerHash.of(self.checkpoint, names.values(), self.dtype)

    @classmethod
    def _of(
        cls,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        dtype: str,
        quantization: str | None,
        max_length: int,
    ) -> Self:
        generation_config = checkpoint.read_json("generation_config.json")
        ends = (*_config_eos_tokens(checkpoint, generation_config), *_tokenizer_eos(checkpoint))
        eos = tuple(token for token in dict.fromkeys(ends) if 0 <= token < spec.vocab_size)
        files = checkpoint.read_files(*SMALL_FILES)
        return cls(checkpoint, spec, dtype, quantization, max_length, generation_config, eos, files)

    def region_geometry(self, settings: DecoderSettings) -> Geometry:
        row_bytes = self.spec.row_width * ELEMENT_BYTES[self.dtype]
        block_bytes = BLOCK_ROWS * row_bytes
        if settings.region_size is None:
            # Each item may leave most of its last block empty.
            context = self.max_length // BLOCK_ROWS + settings.max_media_items
            blocks = max(context, LEAST_DEFAULT_REGION_BYTES // block_bytes)
        elif not (blocks := settings.region_size // block_bytes):
            raise StartupError(f"--region-size is below one block, {block_bytes} bytes; raise it.")
        return Geometry(blocks, BLOCK_ROWS, row_bytes)


def _stored_method(checkpoint: Checkpoint) -> str | None:
    scheme = read_scheme(checkpoint.config)
    return scheme.method if scheme else None


def _check_weight(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
    if (found := checkpoint.shape(name)) != shape:
        raise StartupError(f"The weight {name!r} has the shape {found}, and must have {shape}.")
    if not checkpoint.holds_floats(name):
        raise StartupError(f"The weight {name!r} is quantised; save it as floats.")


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
