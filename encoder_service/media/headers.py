"""What a picture's file says about it, read without decoding a pixel."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from splitserve.protocol.errors import InvalidRequestError

SPLIT_INTO_PAGES = "send each page as a picture, as `splitserve ask` and `splitserve batch` do"

_MOST_TIFF_IMAGES = 64
_PREVIEW_OR_MASK = 0b101  # of a TIFF image's NewSubfileType
_PNG_SIGNATURE_BYTES = 8
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
# Below this range, unequal resolutions are rounding. Above it they are a writer's mistake.
_LEAST_STRETCH, _MOST_STRETCH = 1.02, 4.5


def seek_only_page(image: Image.Image) -> None:
    """Go to a TIFF's one page, past any previews and masks. Refuse a file of several."""
    assert isinstance(image, TiffImageFile)
    pages: list[int] = []
    for index in range(_MOST_TIFF_IMAGES):
        try:
            image.seek(index)
        except EOFError:
            image.seek(pages[0] if pages else 0)
            return
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            pages.append(index)
        if len(pages) > 1:
            break
    raise InvalidRequestError(f"The file is a multi-page TIFF; {SPLIT_INTO_PAGES}.")


def stored_size(image: Image.Image) -> tuple[int, int]:
    """Width and height before the orientation is applied."""
    if isinstance(image, TiffImageFile):
        return image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]
    return image.size


def size_in_square_pixels(image: Image.Image) -> tuple[int, int]:
    """`stored_size`, stretched along the side of lower resolution, as a fax needs."""
    width, height = stored_size(image)
    info = image.info
    resolution = info.get("dpi") or info.get("resolution") or info.get("aspect") or (1, 1)
    try:
        across, down = map(float, resolution)
        if _LEAST_STRETCH <= across / down <= _MOST_STRETCH:
            return width, round(height * across / down)
        if _LEAST_STRETCH <= down / across <= _MOST_STRETCH:
            return round(width * down / across), height
    except (TypeError, ValueError, ZeroDivisionError):
        pass  # as good as no resolution
    return width, height


def orientation(image: Image.Image, data: bytes) -> int:
    """The EXIF orientation, from 1 to 8. libheif has applied a HEIC's already, and reports 1."""
    if image.format == "PNG":
        image = Image.open(io.BytesIO(_png_header(data)), formats=["PNG"])
    try:
        # PNG's own `getexif` would decode the picture.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a picture whose metadata is damaged, and so do we
        return 1
    return int(value) if value in range(1, 9) else 1


def _png_header(data: bytes) -> bytes:
    """A PNG up to its pixels, with the metadata that follows them moved in front."""
    header = [data[:_PNG_SIGNATURE_BYTES]]
    past_header = False
    for kind, chunk in _png_chunks(data):
        past_header |= kind == b"IDAT"
        if not past_header or kind in _PNG_METADATA:
            header.append(bytes(chunk))
    return b"".join([*header, b"\0\0\0\0IDAT"])


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk, whole. Pillow checks neither the pixels' checksums nor that the file ends."""
    rest = memoryview(data)[_PNG_SIGNATURE_BYTES:]
    while len(rest) >= 12:
        length, kind = struct.unpack_from(">I4s", rest)
        chunk, rest = rest[: length + 12], rest[length + 12 :]
        if len(chunk) < length + 12:
            break
        if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError("a checksum is wrong")
        if kind == b"IEND":
            return
        yield kind, chunk
    raise ValueError("it ends too early")
