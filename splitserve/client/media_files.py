"""Tells, on the caller's side, which kind of media a file is. Only the server decodes it."""

import mimetypes
import re
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Audio, Image, Media, Video

_LARGEST_FILE = 2**31 - 2**20  # a protobuf message ends at 2 GiB

_SOUND = re.compile(
    rb"(?:RIFF|RF64)....WAVE|fLaC|ID3[\x02-\x04]\0"
    rb"|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|\xff[\xf1\xf9]",  # a frame of MP3, or of bare AAC
    re.DOTALL,
)
# These hold video, sound or both. With each, FFmpeg's name for it and what it mostly holds.
_CONTAINERS: dict[bytes, tuple[str, type[Media]]] = {
    rb"....ftypM4[AB] ": ("mov", Audio),
    rb"\0...(?:ftyp|wide|free|skip)|....(?:moov|mdat)": ("mov", Video),
    rb"\x1aE\xdf\xa3": ("matroska", Video),
    rb"RIFF....AVI ": ("avi", Video),
    rb"OggS\0": ("ogg", Audio),
}
_PICTURE_BRANDS = {b"mif1", b"msf1", b"heic", b"heix", b"avif", b"avis"}  # in MP4's container

# Python's own table is relied on only for the older kinds of pictures.
_SUFFIXES: dict[str, type[Media]] = {
    **dict.fromkeys((".heic", ".heif", ".avif", ".webp", ".pdf"), Image),
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"), Video),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac"), Audio),
}


def clip_kind(file: BinaryIO) -> type[Media] | None:
    """`Video` or `Audio`, by the content; None for a picture or anything else."""
    head = file.read(64)
    if _SOUND.match(head):
        return Audio
    brands = {head[at : at + 4] for at in range(8, int.from_bytes(head[:4]), 4)[:14]}
    if head[4:8] == b"ftyp" and brands & _PICTURE_BRANDS:
        return None
    for signature, (container, usual) in _CONTAINERS.items():
        if re.match(signature, head, re.DOTALL):
            file.seek(0)
            return _by_streams(file, container) or usual
    return None


def kind_by_name(name: str) -> type[Media] | None:
    """For a file whose content is damaged or out of reach. A PDF counts as pictures."""
    suffix = PurePosixPath(name).suffix.lower()
    is_picture = mimetypes.types_map.get(suffix, "").startswith("image/")
    return _SUFFIXES.get(suffix, Image if is_picture else None)


def read_whole(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise InvalidRequestError("The file has 2 GiB or more, which no request holds; cut it.")
    return path.read_bytes()


def _by_streams(file: BinaryIO, container: str) -> type[Media] | None:
    import av

    try:
        # With the format named, FFmpeg cannot take it for a playlist and open other files.
        with av.open(file, "r", container, metadata_errors="ignore") as opened:
            cover = av.stream.Disposition.attached_pic
            if any(not stream.disposition & cover for stream in opened.streams.video):
                return Video
            return Audio if opened.streams.audio else None
    except (av.FFmpegError, OSError, ValueError):  # the server will say what is wrong with it
        return None
