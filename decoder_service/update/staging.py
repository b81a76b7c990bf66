"""Reads and checks a checkpoint beside the served one. Nothing that serves is touched."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from decoder_service.encoder_client import WantedTower
from decoder_service.executor.hosts.messages import WeightUpdate
from decoder_service.models.description import check_config
from decoder_service.models.served import SMALL_FILES, ServedModel
from decoder_service.preprocess.input_processor import InputProcessor
from decoder_service.startup import Components, wanted_tower
from shared.model.checkpoint import Checkpoint
from shared.model.snapshot import Snapshot, completed
from splitserve.protocol.errors import InvalidRequestError, StartupError


@dataclass(frozen=True)
class Staged:
    snapshot: Snapshot  # whoever takes this closes it
    model: ServedModel
    input_processor: InputProcessor
    new_tokenizer: bool  # for the ranks
    tower: WantedTower
    for_followers: WeightUpdate


def stage(served: Components, name: str, revision: str | None) -> Staged:
    """Blocks, for as long as a download takes."""
    try:
        with ExitStack() as held:
            source = Checkpoint.resolve(name, revision, check_config)
            own = source.read_files(*SMALL_FILES)
            snapshot = Snapshot(source, completed(own, served.model.files))
            held.enter_context(closing(snapshot))
            snapshot.digest()  # first, so that any later write shows
            model = served.model.with_weights(snapshot)
            hashed, processor = model.hash_tower(like=served.tower_hash), served.input_processor
            if model.files != served.model.files:
                processor = processor.with_model(model)
            if snapshot.has_changed():
                raise StartupError("It is still being written; update again once it is saved.")
            held.pop_all()
    except (StartupError, OSError, RuntimeError) as error:  # the last for ~ of an unknown user
        raise InvalidRequestError(f"Cannot take the weights of {name!r:.300}. {error}") from None
    new_tokenizer = _grammar_inputs(model) != _grammar_inputs(served.model)
    tower = wanted_tower(model, hashed, own, name, from_update=True)
    return Staged(snapshot, model, processor, new_tokenizer, tower, _describe(snapshot, tower))


def _describe(snapshot: Snapshot, tower: WantedTower) -> WeightUpdate:
    names = sorted(path.name for path in snapshot.folder.iterdir())
    return WeightUpdate(
        folder=str(snapshot.folder),
        digest=snapshot.digest(),
        model=tower.model,
        revision=tower.revision,
        small_files=tuple(name for name in names if name in ("config.json", "tokenizer.json")),
        weight_files=tuple(name for name in names if ".safetensors" in name),  # and their index
    )


def _grammar_inputs(model: ServedModel) -> object:
    return model.files.get("tokenizer.json"), model.eos_tokens
