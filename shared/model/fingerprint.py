"""A short name for all that an answer's bits depend on."""

import functools
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from blake3 import blake3
from msgspec import msgpack

_PACKAGES = ("shared", "encoder_service", "decoder_service", "splitserve.pages")
_SOURCES = (".py", ".c", ".h")
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "llguidance", "jinja2")


def fingerprint(*parts: str) -> str:
    """128 bits, in hex, over `parts` and this build: the services' source and their libraries."""
    return blake3(msgpack.encode([_build(), *parts])).hexdigest(16)


@functools.cache
def _build() -> str:
    digest = blake3(msgpack.encode([version(library) for library in _LIBRARIES]))
    for package in _PACKAGES:
        spec = find_spec(package)  # finds it and does not import it
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            if path.suffix in _SOURCES:
                name = path.relative_to(root.parent).as_posix()
                digest.update(msgpack.encode([name, path.read_bytes()]))
    return digest.hexdigest()
