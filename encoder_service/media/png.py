"""Opens a PNG so that its metadata, however long, cannot keep its pixels from being read."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress

from PIL import Image, PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEADER_START = SIGNATURE + b"\0\0\0\rIHDR"
_DEPTH_OFFSET = 24
_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_METADATA = re.compile(  # what bears on the pixels' shape, colours or orientation
    rb"pHYs|iCCP|eXIf|(?:tEX|zTX|iTX)t(?:exif|Raw profile type exif|XML:com\.adobe\.xmp)\0"
)

# For one chunk, once inflated. At most one chunk of each kind in `_METADATA` is.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20


def open_png(data: bytes, check_size: Callable[[int, int], None]) -> Image.Image:
    """Decodes nothing. Its `info` also has the metadata that follows the pixels in the file.

    `check_size` gets the header's width and height, before the rest is read.
    """
    if data.startswith(_HEADER_START):
        check_size(*struct.unpack_from(">II", data, len(_HEADER_START)))
    pixels = io.BytesIO()
    pixels.write(SIGNATURE)
    metadata: dict[bytes, memoryview] = {}
    for kind, chunk in _chunks(data):
        if kind in _PIXELS:
            pixels.write(chunk)
        elif wanted := _METADATA.match(chunk[4:]):
            metadata.setdefault(wanted[0], chunk)
    pixels.write(b"\0\0\0\0IEND")
    image = Image.open(pixels, formats=["PNG"])
    for chunk in metadata.values():
        with suppress(OSError, ValueError):  # damaged, or too long
            alone = SIGNATURE + next(_chunks(data))[1] + chunk + b"\0\0\0\0IDAT"
            image.info |= Image.open(io.BytesIO(alone), formats=["PNG"]).info
    _scale_transparent_colour(image, data[_DEPTH_OFFSET])
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each whole chunk. Pillow does not check the pixels' checksums."""
    rest = memoryview(data)[len(SIGNATURE) :]
    while len(rest) >= 12:
        length, kind = struct.unpack_from(">I4s", rest)
        chunk, rest = rest[: length + 12], rest[length + 12 :]
        if kind == b"IEND":
            return
        if len(chunk) < length + 12:
            raise ValueError("it ends too early")
        if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError("a checksum is wrong")
        yield kind, chunk


def _scale_transparent_colour(image: Image.Image, depth: int) -> None:
    """Pillow brings the pixels to 8 bits, but leaves this colour at the file's depth."""
    key = image.info.get("transparency")
    if key is not None and image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif key is not None and image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)
