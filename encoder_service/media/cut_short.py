"""Tells a file that lacks only its end marker from one that lacks pixels."""

import io
import re
import zlib

from PIL import Image

_JPEG_END = b"\xff\xd9"
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its kind and length
_JPEG_SCAN = b"\xda"
_JPEG_RESTARTS = [bytes([0xFF, 0xD0 + n]) for n in range(8)]
_FILLER = bytes(range(254, 0, -1))  # no marker, so a decoder that still wants pixels takes it
_ROWS_AT_ONCE = 256

_GIF_EXTENSION, _GIF_FRAME = b"!", b","


def ended_jpeg(data: bytes) -> bytes | None:
    """The file with its end marker put back, or None if more than that is missing.

    libjpeg makes up what is missing before a marker, and Pillow hides its warning. But in a whole
    file, it makes no difference what comes between the last scan and the marker.
    """
    data = data.removesuffix(b"\xff")
    if not _has_every_scan(data):
        return None
    ended = data + _JPEG_END
    filled = data + _FILLER + _restart_marker_due(data) + _FILLER + _JPEG_END
    return ended if _checksums(ended) == _checksums(filled) else None


def gif_is_cut_short(data: bytes) -> bool:
    """Whether it ends inside a frame, which FFmpeg would show in part without a word."""
    try:
        at = 13 + _gif_palette_bytes(data[10])
        while (block := data[at : at + 1]) in (_GIF_EXTENSION, _GIF_FRAME):
            at += 2 if block == _GIF_EXTENSION else 11 + _gif_palette_bytes(data[at + 9])
            while data[at]:
                at += 1 + data[at]
            at += 1
    except IndexError:
        return True
    return False


def _has_every_scan(data: bytes) -> bool:
    """Whether the scans bring all 64 coefficients of each component to their last bit."""
    finished: set[tuple[int, int]] = set()
    at = 0
    while segment := _JPEG_SEGMENT.search(data, at):
        at = segment.start(2) + int.from_bytes(segment[2])
        if segment[1] == _JPEG_SCAN and at <= len(data):
            *components, first, last, bits = data[segment.end() + 1 : at][:11]
            if bits & 0xF == 0:
                finished |= {(each, n) for each in components[::2] for n in range(first, last + 1)}
    return len(finished) == 64 * len(_open_jpeg(data).getbands())


def _restart_marker_due(data: bytes) -> bytes:
    """A scan may be made of intervals, and a decoder enters the next only by this marker."""
    scan = data.rfind(b"\xff" + _JPEG_SCAN)
    return _JPEG_RESTARTS[sum(data.count(marker, scan) for marker in _JPEG_RESTARTS) % 8]


def _checksums(jpeg: bytes) -> list[int]:
    image = _open_jpeg(jpeg)
    tops = range(0, image.height, _ROWS_AT_ONCE)
    strips = (image.crop((0, top, image.width, top + _ROWS_AT_ONCE)) for top in tops)
    return [zlib.crc32(strip.tobytes()) for strip in strips]


def _open_jpeg(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=["JPEG"])


def _gif_palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
