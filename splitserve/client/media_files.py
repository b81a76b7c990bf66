"""Tells, on the caller's side, which kind of media a file is. Only the server decodes it."""

import mimetypes
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import HEAD_BYTES, identify
from splitserve.protocol.records import Audio, Image, Media, Video

_LARGEST_FILE = 2**31 - 2**20  # a protobuf message ends at 2 GiB

# Python's own table is relied on only for the older kinds of pictures.
_SUFFIXES: dict[str, type[Media]] = {
    **dict.fromkeys((".heic", ".heif", ".avif", ".webp", ".jxl", ".pdf"), Image),
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"), Video),
    # Not ".ts" or ".mts", which TypeScript has too.
    **dict.fromkeys((".asf", ".wmv", ".m2ts"), Video),
    **dict.fromkeys(
        (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".wma"), Audio
    ),
}


def clip_kind(file: BinaryIO) -> type[Media] | None:
    """`Video` or `Audio`, by the content; None for a picture, any GIF, or anything else."""
    found = identify(file.read(HEAD_BYTES))
    if found is None or found.kind is Image:
        return None
    file.seek(0)
    return (_by_streams(file, found.demuxer) if found.demuxer else None) or found.kind


def kind_by_name(name: str) -> type[Media] | None:
    """For a file whose content is damaged or out of reach. A PDF counts as pictures."""
    suffix = PurePosixPath(name).suffix.lower()
    is_picture = mimetypes.types_map.get(suffix, "").startswith("image/")
    return _SUFFIXES.get(suffix, Image if is_picture else None)


def read_whole(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise InvalidRequestError("The file has 2 GiB or more, which no request holds; cut it.")
    return path.read_bytes()


def _by_streams(file: BinaryIO, demuxer: str) -> type[Media] | None:
    import av

    try:
        # With the format named, FFmpeg cannot take it for a playlist and open other files.
        with av.open(file, "r", demuxer, metadata_errors="ignore") as opened:
            cover = av.stream.Disposition.attached_pic
            if any(not stream.disposition & cover for stream in opened.streams.video):
                return Video
            return Audio if opened.streams.audio else None
    except (av.FFmpegError, OSError, ValueError):  # the server will say what is wrong with it
        return None
