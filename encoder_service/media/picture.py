"""A picture as a viewer would show it: upright, with square pixels, in sRGB and opaque."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import PIL.features
import pillow_heif
from PIL import IcoImagePlugin, Image, UnidentifiedImageError
from PIL.Image import Resampling, Transpose

from encoder_service.media import headers, png
from encoder_service.media.background import contrasting_background, flattened
from encoder_service.media.colour import SrgbConverter
from encoder_service.media.cut_short import ended_jpeg
from encoder_service.media.documents.drawer import drawing_versions
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import format_name

Size = tuple[int, int]  # width, height

# Never all that Pillow reads: some of its plugins start other programs.
_PLUGINS = ("JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
_FORMATS = ("JPEG", "PNG", "WebP", "GIF", "TIFF", "BMP", "ICO", "AVIF", "HEIC", "JPEG 2000", "PNM")
_LONGEST_SIDE = 1_000_000  # resizing takes memory by the side's length, whatever the area
_BAND_PIXELS = 1 << 22
_TURNS = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # the upright picture's rows are the stored columns
_BACKWARDS = (3, 4, 7, 8)  # its top row is the last of those stored

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns of large pictures and of odd metadata. Both are handled here.
warnings.filterwarnings("ignore", module=r"PIL\.")


def library_versions() -> str:
    """Of all that decodes pictures and draws pages, for the fingerprint."""
    names = ("pil", "jpg", "libjpeg_turbo", "jpg_2000", "libtiff", "webp", "avif", "littlecms2")
    pillow = map(PIL.features.version, names)
    return repr([*pillow, pillow_heif.libheif_version(), drawing_versions()])


class Picture:
    """Opening one reads its header alone. All faults are raised as InvalidRequestError."""

    size: Size
    """As it is shown."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data = data
        self._max_pixels = max_pixels
        # Some plugins allocate while they open, so Pillow's own guard stays on, above our limit.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels)
        with self._refusing_faults():
            self._image = image = _open(data, self._check_size)
            if image.format == "TIFF":
                headers.seek_only_page(image)
            self._check_size(*image.size)
            self._orientation = headers.orientation(image)
            self._upright = self._turned(headers.stored_size(image))
            self.size = self._turned(headers.size_in_square_pixels(image))

    def resized(self, size: Size, resample: Resampling) -> Image.Image:
        """Decode it, to the same pixels as Pillow's `resize` of the whole upright RGB picture.

        A large picture goes across band by band and then down, so that turning and converting
        never need a second copy of it. Pillow 13 takes a tall one down first, and rounds otherwise.
        """
        with self._refusing_faults():
            if self._upright[0] * self._upright[1] <= _BAND_PIXELS:
                ((_, whole),) = self._bands()
                return whole.resize(size, resample)
            narrow = Image.new("RGB", (size[0], self._upright[1]))
            for top, band in self._bands():
                narrow.paste(band.resize((size[0], band.height), resample), (0, top))
            return narrow.resize(size, resample)

    def _bands(self) -> Iterator[tuple[int, Image.Image]]:
        """Strips of the upright RGB picture, each with the row that it begins at."""
        self._load()
        to_srgb = SrgbConverter(self._image)
        background = None
        if self._image.has_transparency_data:
            background = contrasting_background(to_srgb(crop) for _, crop in self._crops())
        for top, crop in self._crops():
            band = to_srgb(crop)
            yield top, flattened(band, background) if background else band

    def _load(self) -> None:
        try:
            self._image.load()
        except OSError:
            if self._image.format not in ("JPEG", "MPO"):
                raise
            self._image.close()
            if not (ended := ended_jpeg(self._data)):
                raise
            self._image = _open(ended, self._check_size)
            self._image.load()

    def _crops(self) -> Iterator[tuple[int, Image.Image]]:
        """The same strips, in the file's own colours."""
        image, (width, height) = self._image, self._upright
        orientation = 1 if image.format == "TIFF" else self._orientation  # Pillow turned it
        if image.size != ((height, width) if orientation in _SIDEWAYS else (width, height)):
            raise ValueError("its size is not the one in its header")
        rows = _BAND_PIXELS // width
        for top in range(0, height, rows):
            start, end = top, min(top + rows, height)
            if orientation in _BACKWARDS:
                start, end = height - end, height - start
            box = (start, 0, end, width) if orientation in _SIDEWAYS else (0, start, width, end)
            crop = image.crop(box)
            yield top, crop.transpose(_TURNS[orientation]) if orientation in _TURNS else crop

    def _turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self._orientation in _SIDEWAYS else size

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise self._too_many_pixels(f"{width} x {height}")
        if max(width, height) > _LONGEST_SIDE:
            raise InvalidRequestError(
                f"The picture is {width} x {height}, and no side may exceed {_LONGEST_SIDE:,} "
                "pixels; scale it down or cut it up."
            )

    def _too_many_pixels(self, found: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"The picture has {found} pixels and the limit is {self._max_pixels:,}; scale it down "
            "or raise --max-image-pixels."
        )

    @contextmanager
    def _refusing_faults(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError:
            raise
        except UnidentifiedImageError:
            raise InvalidRequestError(_why_unreadable(self._data)) from None
        except Image.DecompressionBombError:
            raise self._too_many_pixels("too many") from None
        except MemoryError:
            raise InvalidRequestError(
                "The picture does not fit the encoder's memory; scale it down."
            ) from None
        except Exception as error:  # on damaged files, Pillow's plugins raise errors of all kinds
            cause = str(error).strip().partition("\n")[0][:120].rstrip(".") or type(error).__name__
            raise InvalidRequestError(
                f"The picture is truncated or corrupt ({cause}); send an intact copy."
            ) from error


def _open(data: bytes, check_size: Callable[[int, int], None]) -> Image.Image:
    if data.startswith(png.SIGNATURE):
        return png.open_png(data, check_size)
    if format_name(data) == "ICO":
        return _largest_icon(data, check_size)
    return Image.open(io.BytesIO(data), formats=_PLUGINS)


def _largest_icon(data: bytes, check_size: Callable[[int, int], None]) -> Image.Image:
    """Pillow's plugin takes the fewest colours, and decodes a PNG before its size is checked."""
    icons = IcoImagePlugin.IcoFile(io.BytesIO(data))
    best = max(icons.entry, key=lambda icon: (icon.square, icon.color_depth))
    if data.startswith(png.SIGNATURE, best.offset):
        return png.open_png(data[best.offset :], check_size)
    return icons.frame(icons.entry.index(best))


def _why_unreadable(data: bytes) -> str:
    if not data:
        return "The file is empty; send a picture's bytes."
    name, wanted = format_name(data), f"{', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
    if name == "PDF":
        return f"The file is a PDF, not a picture; {headers.SEND_AS_DOCUMENT}."
    if name in _FORMATS:
        return f"The {name} file's header is corrupt or of a rare variant; save it again."
    if name:
        return f"The file's format is {name}, which is not read as a picture; send {wanted}."
    return f"The file is not a picture, or its header is corrupt; send {wanted}."
