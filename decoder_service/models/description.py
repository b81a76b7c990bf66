"""Completes a config's `ModelSpec` from the names of the checkpoint's weights, and checks those."""

from functools import partial

from msgspec import structs

from decoder_service.models.config.reader import EMBEDDING, HEAD, read_spec
from decoder_service.models.config.text_models import Config
from decoder_service.models.families import FAMILIES
from decoder_service.models.feed_forwards.experts import find_layout
from decoder_service.models.layer import weight_shapes
from decoder_service.models.spec import ModelSpec
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.scheme import check_scheme
from shared.model.quantization.stored import StoredWeights
from splitserve.protocol.errors import StartupError
from splitserve.settings import DecoderSettings


def open_checkpoint(settings: DecoderSettings) -> Checkpoint:
    """Blocks, for as long as a download takes. No weights of a refused model are downloaded."""
    check = partial(check_config, quantization=settings.quantization)
    checkpoint = Checkpoint.resolve(settings.model, settings.revision, check)
    check(checkpoint.config)
    return checkpoint


def describe_model(checkpoint: Checkpoint) -> ModelSpec:
    """Read the checkpoint's config and weight names, and refuse what cannot be served as it is."""
    spec, stored = read_spec(checkpoint.config), StoredWeights(checkpoint)
    family = FAMILIES[spec.family]
    others = *family.encoder_modules, *family.unused_modules
    names = {
        name
        for name in stored.names
        if name.removeprefix("model.").partition(".")[0] not in others
        # Old checkpoints saved the rotary frequencies, which follow from the config.
        and not name.endswith("rotary_emb.inv_freq")
    }
    spec = _locate(spec, names)
    if spec.experts:
        first = next(index for index, kind in enumerate(spec.feed_forwards) if kind != "dense")
        layer = f"{spec.weight_prefix}layers.{first}."
        layout = find_layout(
            spec, lambda name: stored.shape(layer + name) if layer + name in names else None
        )
        spec = structs.replace(spec, expert_names=layout)
    _check_weights(spec, names, stored.spare_biases | _unused_kv(spec, names))
    return spec


def check_config(config: Config, quantization: str | None = None) -> None:
    """Refuse all that `describe_model` would refuse without a look at the weights."""
    read_spec(config)
    check_scheme(config, quantization)


def _locate(spec: ModelSpec, names: set[str]) -> ModelSpec:
    """With the language model's prefix and the head's name. transformers has changed both."""
    embedding = min((name for name in names if name.endswith(EMBEDDING)), default=None)
    if embedding is None:
        raise StartupError(_mismatch("lacks the", {EMBEDDING}))
    # As in transformers, a head that the checkpoint holds is used even if the config ties it.
    heads = (name for name in names if name.endswith(HEAD))
    head = min(heads, default=embedding if spec.head_weight == EMBEDDING else HEAD)
    return structs.replace(spec, weight_prefix=embedding.removesuffix(EMBEDDING), head_weight=head)


def _unused_kv(spec: ModelSpec, names: set[str]) -> set[str]:
    """As published, the layers that read another's keys and values have weights for their own."""
    modules = tuple(
        f"{spec.weight_prefix}layers.{index}.self_attn.{name}."
        for index, shape in enumerate(spec.layer_shapes)
        for name in ("k_proj", "v_proj", "k_norm")
        if shape.kv_layer is not None
    )
    return {name for name in names if name.startswith(modules)}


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
