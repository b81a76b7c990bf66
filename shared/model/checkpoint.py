"""A model's files on disk: finding them, and reading its config and weights."""

import glob
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from blake3 import blake3
from safetensors import SafetensorError, safe_open

from splitserve.protocol.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = ("float32", "bfloat16", "float16")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# No pickle, no code, and none of the exports to other formats that repositories also carry.
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
_MEDIA_CONFIGS = {"vision_config", "audio_config"}
_READ_BYTES = 1 << 20


class _Stored(NamedTuple):
    """What a file's header says of one weight."""

    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path | str, origin: Path | None = None) -> None:
        self.folder = Path(folder)
        self.origin = origin or self.folder  # where the user put it, which is what errors name
        if not (self.folder / "config.json").is_file():
            raise StartupError(
                f"'{folder}' has no config.json; give a folder saved by transformers or a hub name."
            )
        self.config = self.read_json("config.json")
        self._stamps_when_hashed: list[tuple[int, ...]] = []

    @classmethod
    def resolve(
        cls,
        model: str,
        revision: str | None = None,
        check_config: Callable[[dict[str, Any]], object] = lambda config: None,
    ) -> Self:
        """Open a folder, or a hub model, which is downloaded unless all of it is cached.

        `check_config` may raise, to refuse a hub model before its weights are downloaded.
        """
        folder = Path(model).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise StartupError(
                    f"'{model}' is a folder, which has no revisions; drop --revision."
                )
            return cls(folder)
        if not _HUB_NAME.fullmatch(model):
            raise StartupError(f"{model!r} is neither a folder nor a hub name such as owner/model.")

        from huggingface_hub import try_to_load_from_cache

        with suppress(StartupError, ValueError):
            config = try_to_load_from_cache(model, "config.json", revision=revision)
            if isinstance(config, str) and (cached := cls(Path(config).parent))._is_whole():
                if cached._lacks_extras():
                    with suppress(StartupError):  # it may have none, or the hub be out of reach
                        _download(model, cached.folder.name, _SMALL_FILES)  # the same commit
                return cached
        # Weights last, also so that an interrupted download never looks whole.
        started = cls(_download(model, revision, _SMALL_FILES))
        check_config(started.config)
        weights = _WEIGHTS, *map(glob.escape, started._shards())
        return cls(_download(model, revision, (*_SMALL_FILES, *weights)))

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files; empty if there is none of that name."""
        path = self.folder / name
        if not path.exists():
            return {}
        with self.reading(path):
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
            return content

    def read_files(self, *names: str) -> dict[str, bytes]:
        """Those of these small files that the folder has."""
        files = {}
        for name in names:
            with self.reading(path := self.folder / name):
                if path.is_file():
                    files[name] = path.read_bytes()
        return files

    def dtype(self, requested: str = "auto") -> str:
        """The dtype to run in. "auto" is the one that the config names, else float32."""
        if requested == "auto":
            configs = self.config, self.config.get("text_config") or {}
            named = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
            requested = next(filter(None, named), "float32")
        if requested not in _DTYPES:
            raise StartupError(
                f"The dtype {requested!r} is not supported; set --dtype to {' or '.join(_DTYPES)}."
            )
        return requested

    def names(self) -> list[str]:
        """The names of all weights."""
        return list(self._stored)

    def shape(self, name: str) -> tuple[int, ...]:
        """That of one of `names`."""
        return self._stored[name].shape

    def stored_dtype(self, name: str) -> str:
        """As safetensors spells it, such as "BF16"."""
        return self._stored[name].dtype

    def holds_floats(self, name: str) -> bool:
        """Those of one byte do not count: they mean nothing without their scales."""
        return self.stored_dtype(name) in ("F16", "BF16", "F32", "F64")

    def tensor(self, name: str) -> "Tensor":
        """One weight, in its stored dtype."""
        return self.reader()(name)

    def reader(self) -> Callable[[str], "Tensor"]:
        """For many weights. Opening a file parses its whole header, so it keeps the files open."""
        files: dict[Path, Any] = {}

        def read(name: str) -> "Tensor":
            if name not in self._stored:
                raise StartupError(f"The checkpoint lacks the weight '{name}'; download it again.")
            with self.reading(path := self._stored[name].path):
                if path not in files:  # not mapped, or cutting it short would end the process
                    files[path] = safe_open(path, "pt", backend="pread")
                tensor: Tensor = files[path].get_tensor(name)
                return tensor

        return read

    def digest(self) -> str:
        """A hash, in hex, of the content of config and weights, wherever they lie.

        Batch results store it, so it must keep its value from release to release.
        """
        return self._digest

    def has_changed(self) -> bool:
        """Whether the files now give another digest. It hashes again only if one was touched."""
        digest, now = self.digest(), Checkpoint(self.folder, self.origin)
        if (now.config, now._stamps()) != (self.config, self._stamps_when_hashed):
            if now.digest() != digest:
                return True
            self._stamps_when_hashed = now._stamps_when_hashed
        return False

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise StartupError(
                f"Cannot read '{self.origin / path.name}' ({error}); restore or download it."
            ) from error

    @cached_property
    def _digest(self) -> str:
        self._stamps_when_hashed = self._stamps()  # first, so that a write meanwhile shows later
        digest = blake3(json.dumps(self.config, sort_keys=True).encode())
        buffer = memoryview(bytearray(_READ_BYTES))
        for path in self.weight_files():
            with self.reading(path), path.open("rb", buffering=0) as file:
                while size := file.readinto(buffer):
                    digest.update(buffer[:size])
        return digest.hexdigest()

    def _stamps(self) -> list[tuple[int, ...]]:
        """Any write to a weight file moves its ctime, even by a tool that restores the mtime."""
        stamps: list[tuple[int, ...]] = []
        for path in self.weight_files():
            with self.reading(path):
                stat = path.stat()
            stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return stamps

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        found: dict[str, _Stored] = {}
        for path in self.weight_files():
            with self.reading(path), safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in found:
                        raise ValueError(f"{found[name].path.name} holds {name!r} too")
                    header = file.get_slice(name)
                    found[name] = _Stored(path, tuple(header.get_shape()), header.get_dtype())
        return found

    def weight_files(self) -> list[Path]:
        shards = self._shards()
        # An index that leaves it out is from an earlier save. One that names it adds files to it.
        if _WEIGHTS not in shards and (self.folder / _WEIGHTS).exists():
            return [self.folder / _WEIGHTS]
        if not shards:
            raise StartupError(
                f"'{self.folder}' has no {_WEIGHTS}; save the model in that format, since pickled "
                "weights are never loaded."
            )
        return [self.folder / shard for shard in shards]

    def _shards(self) -> list[str]:
        """The files that the index names, if there is one."""
        places = self.read_json(_INDEX).get("weight_map") or {}
        if not isinstance(places, dict) or not all(map(_is_shard, places.values())):
            raise StartupError(
                f"'{self.folder / _INDEX}' must name only safetensors files in its own folder; "
                "restore or download it."
            )
        return sorted(set(places.values()))

    def _is_whole(self) -> bool:
        """Other tools fill the same cache, and may have fetched only a part of the model."""
        needed = [*self.weight_files(), self.folder / "tokenizer_config.json"]
        takes_media = self.config.keys() & _MEDIA_CONFIGS
        if takes_media and not (self.folder / "processor_config.json").exists():
            needed.append(self.folder / "preprocessor_config.json")
        return all(path.exists() for path in needed)

    def _lacks_extras(self) -> bool:
        """Files that change answers, and that loading only model and tokenizer does not fetch."""
        groups = [["generation_config.json"]]
        if self.config.keys() & _MEDIA_CONFIGS:
            groups.append(["chat_template.json", "chat_template.jinja"])
        return not all(any((self.folder / name).exists() for name in group) for group in groups)


def _is_shard(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and "/" not in name


def _download(model: str, revision: str | None, patterns: tuple[str, ...]) -> str:
    from huggingface_hub import errors, snapshot_download

    try:
        return snapshot_download(
            model, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"The model '{model}' is gated; accept its terms on the hub and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"'{model}' has no revision {revision!r}; check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"There is no folder or hub model '{model}'; check the name, or set HF_TOKEN if it is "
            "private."
        ) from error
    except Exception as error:  # the hub's client passes on those of its HTTP and storage layers
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise StartupError(
            f"Cannot download '{model}' ({cause}); check name and network, or give a folder."
        ) from error
