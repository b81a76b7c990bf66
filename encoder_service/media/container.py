"""Opens video and audio files with FFmpeg, which may read the given bytes and nothing else."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import format_name

MOST_FRAME_PIXELS = 8192 * 4352  # 8K
# The demuxers of files that hold video, audio or both.
CONTAINERS = {"mov": "MP4", "matroska": "Matroska", "avi": "AVI", "asf": "ASF", "mpegts": "MPEG-TS"}


@dataclass(frozen=True)
class Kind:
    """What may be in a file of one kind. Nothing else of FFmpeg ever parses it.

    No playlist, concatenation or other format that names further files is among the demuxers.
    """

    name: str  # FFmpeg's, for the type of stream
    demuxers: Mapping[str, str]  # each with the name that `format_name` gives its files
    decoders: tuple[str, ...]
    formats: str  # in words, as are the codecs
    codecs: str


def ffmpeg_versions() -> str:
    """For the fingerprint."""
    return repr([av.__version__, av.library_versions])


@contextmanager
def opened(data: bytes, kind: Kind) -> Iterator[tuple[InputContainer, Any]]:
    """The file and its first stream of that kind. All faults are raised as InvalidRequestError."""
    decoding = {
        "threads": "1",  # since the cores are shared out on purpose
        "max_pixels": str(MOST_FRAME_PIXELS),
        # Codecs before H.264 leave some rounding open. These two settle it for all CPUs.
        "flags": "+bitexact",
        "idct": "simple",
    }
    demuxing = {
        "format_whitelist": ",".join(kind.demuxers),
        "codec_whitelist": ",".join(kind.decoders),
        "protocol_whitelist": "none",
        "max_streams": "64",
    }
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=decoding,
            container_options=demuxing,
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequestError(f"{_why_unreadable(data, kind)}; send {kind.formats}.") from None
    with container:
        stream = _first_stream(container, kind)
        stream.codec_context.options = decoding
        try:
            yield container, stream
        except (av.FFmpegError, OSError, ValueError) as error:
            raise damaged(kind, getattr(error, "strerror", None) or str(error)) from error


def demuxed(container: InputContainer, stream: Any) -> Iterator[Any]:
    """The stream's packets, and then an empty one that drains its decoder."""
    # After that one, PyAV may trip over a stream that began midway, as MPEG-TS allows.
    with suppress(IndexError):
        yield from container.demux(stream)


def damaged(kind: Kind, cause: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The {kind.name} is truncated or corrupt ({cause[:120].rstrip('.')}); send an intact copy."
    )


def _why_unreadable(data: bytes, kind: Kind) -> str:
    name = format_name(data)
    if name in kind.demuxers.values():
        return f"The {name} file is truncated or corrupt"
    if name:
        return f"The file's format is {name}, which is not read as {kind.name}"
    return f"The file is not {kind.name}, or is truncated or corrupt"


def _first_stream(container: InputContainer, kind: Kind) -> Any:
    for stream in container.streams:
        if stream.type == kind.name and not stream.disposition & Disposition.attached_pic:
            codec = (
                stream.codec_context.name if stream.codec_context else "an unknown or damaged codec"
            )
            if codec not in kind.decoders:
                raise InvalidRequestError(
                    f"The {kind.name} is in {codec}; convert it to {kind.codecs}."
                )
            return stream
    raise InvalidRequestError(f"The file has no {kind.name} in it; send one that has.")
