"""A checkpoint that stays as it was, when a trainer saves over its folder or deletes it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from shared.model.checkpoint import Checkpoint

Files = Mapping[str, bytes]  # small ones, by name

_VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)
TOKENIZER_FILES = *_VOCABULARY_FILES, "chat_template.jinja", "chat_template.json"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
TOWER_FILES = "config.json", *PROCESSOR_FILES


class Snapshot(Checkpoint):
    """A private folder that has `files`, and links to the source's weights. None are copied.

    The links lead to descriptors of this process. So its user's other processes can read them, and
    only a write in place, which safetensors never makes, changes them. `has_changed` shows that.
    """

    def __init__(self, source: Checkpoint, files: Files) -> None:
        with ExitStack() as held:
            private = TemporaryDirectory(prefix="splitserve-weights-", ignore_cleanup_errors=True)
            folder = Path(held.enter_context(private))
            write_files(folder, {**source.read_files("model.safetensors.index.json"), **files})
            for path in source.weight_files():
                with source.reading(path):
                    descriptor = os.open(path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                (folder / path.name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
            super().__init__(folder, source.origin)
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()


def completed(files: Files, served: Files) -> Files:
    """With the served tokenizer and processor, where `files` have none of their own.

    A chat template may come alone. A tokenizer never gets the served one, which would hide its own.
    """
    groups = _VOCABULARY_FILES, TOKENIZER_FILES, PROCESSOR_FILES
    lacking = [group for group in groups if files.keys().isdisjoint(group)]
    return {**only(served, *(name for group in lacking for name in group)), **files}


def only(files: Files, *names: str) -> Files:
    return {name: files[name] for name in names if name in files}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
