"""Makes a picture of each page of a PDF or a TIFF, by one set of rules for clients and encoders."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import DEFAULT_DPI, format_name, head_of

MAX_PAGE_PIXELS = 128_000_000
NOT_A_PAGE = 0b101  # a TIFF's subfile types for a preview and a mask
_POINTS_PER_INCH = 72


class PagedFile:
    """An open file. Its content decides its type. PDFium allows one thread at a time."""

    def __init__(self, source: Path | bytes, max_pixels: int = MAX_PAGE_PIXELS) -> None:
        self._source = source
        self._max_pixels = min(max_pixels, MAX_PAGE_PIXELS)
        self._pdf: Any = None
        self._tiff: TiffImagePlugin.TiffImageFile | None = None
        self._frames: list[int] = []
        self.page_count = 0  # stays so if it has nothing to split, as a TIFF of one page has not

    def __enter__(self) -> Self:
        try:
            with reading():
                self._open()
        except InvalidRequestError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for handle in (self._pdf, self._tiff):
            if handle is not None:
                handle.close()

    def draw(self, page: int, dpi: int = DEFAULT_DPI) -> bytes:
        """A picture's file. Pages count from 1, and a TIFF's keep their own resolution."""
        with reading():
            if self._tiff is None:
                return _render(self._pdf[page - 1], dpi, self._max_pixels)
            self._tiff.seek(self._frames[page - 1])
            return _extract(self._tiff, self._max_pixels)

    def _open(self) -> None:
        source = self._source
        name = format_name(source if isinstance(source, bytes) else head_of(source))
        if name == "TIFF":
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            self._tiff = TiffImagePlugin.TiffImageFile(file)
            self._frames = list(tiff_pages(self._tiff))
            self.page_count = len(self._frames) if len(self._frames) > 1 else 0
        elif name == "PDF":
            import pypdfium2

            self._pdf = pypdfium2.PdfDocument(source)
            self._pdf.init_forms()  # or what was filled in would not be drawn
            self.page_count = len(self._pdf)


def tiff_pages(tiff: TiffImagePlugin.TiffImageFile) -> Iterator[int]:
    """The frames that are pages. It seeks to each in turn."""
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            return
        if not tiff.tag_v2.get(Tag.NewSubfileType, 0) & NOT_A_PAGE:
            yield frame


@contextmanager
def reading() -> Iterator[None]:
    """Turns whatever goes wrong with a file into an InvalidRequestError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InvalidRequestError:
        raise
    except Exception as error:  # readers of damaged files raise nearly anything
        cause = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        if "PDFium: Success" in cause:  # it parsed, and pypdfium2 found nothing in it
            raise InvalidRequestError("The PDF has no pages.") from error
        if "password" in cause:
            raise InvalidRequestError("The PDF is locked; remove its password.") from error
        raise InvalidRequestError(
            f"The file cannot be read ({cause}); restore it or save it again."
        ) from error


def _render(page: Any, dpi: int, max_pixels: int) -> bytes:
    try:
        scale = dpi / _POINTS_PER_INCH
        width, height = page.get_size()
        if width * height * scale**2 > max_pixels:
            raise InvalidRequestError(
                f"The page has over {max_pixels:,} pixels at {dpi} dpi; scale it down, or give it "
                "to `splitserve ask` or `batch` with a lower --dpi."
            )
        return _save(page.render(scale=scale).to_pil(), "PNG", compress_level=1)
    finally:
        page.close()


def _extract(tiff: TiffImagePlugin.TiffImageFile, max_pixels: int) -> bytes:
    """The current frame as a TIFF of its own, with its depth, its colours and its pixels' shape."""
    if tiff.width * tiff.height > max_pixels:
        raise InvalidRequestError(f"The page has over {max_pixels:,} pixels; scale it down.")
    tags = tiff.tag_v2
    across, down = tags.get(Tag.XResolution), tags.get(Tag.YResolution)
    if tags.get(Tag.Orientation, 1) > 4:  # Pillow turns the pixels upright as it loads them
        across, down = down, across
    resolution = {"x_resolution": across, "y_resolution": down} if across and down else {}
    profile = tags.get(Tag.InterColorProfile)  # `info` may still hold an earlier frame's
    return _save(tiff.copy(), "TIFF", compression="tiff_lzw", icc_profile=profile, **resolution)


def _save(image: Image.Image, format: str, **options: Any) -> bytes:
    saved = io.BytesIO()
    image.save(saved, format, **options)
    return saved.getvalue()
