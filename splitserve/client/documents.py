"""Turns a file into media: a picture for each page of a PDF or a TIFF, else the file as it is."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from splitserve.client.media_files import clip_kind, read_whole
from splitserve.protocol import records
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import HEAD_BYTES, format_name, identify

MAX_PAGE_PIXELS = 128_000_000
_NOT_A_PAGE = 0b101  # a TIFF's subfile types for a preview and a mask
_POINTS_PER_INCH = 72


class Document:
    """An open file. Its content decides its type. PDFium allows one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pdf: Any = None
        self._tiff: TiffImagePlugin.TiffImageFile | None = None
        self._frames: list[int] = []
        self.pages: list[int | None] = [None]  # numbers from 1; None is the whole file

    def __enter__(self) -> Self:
        try:
            with _reading():
                self._open()
        except InvalidRequestError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for handle in (self._pdf, self._tiff):
            if handle is not None:
                handle.close()

    def read(self, page: int | None, dpi: int) -> bytes:
        with _reading():
            if page is None:
                return read_whole(self._path)
            if self._tiff is None:
                return _render(self._pdf[page - 1], dpi)
            self._tiff.seek(self._frames[page - 1])
            return _extract(self._tiff)

    def _open(self) -> None:
        name = format_name(_head(self._path))
        if name == "TIFF":
            self._tiff = tiff = TiffImagePlugin.TiffImageFile(self._path)
            for frame in range(tiff.n_frames):
                tiff.seek(frame)
                if not tiff.tag_v2.get(Tag.NewSubfileType, 0) & _NOT_A_PAGE:
                    self._frames.append(frame)
            if len(self._frames) > 1:
                self.pages = list(range(1, len(self._frames) + 1))
        elif name == "PDF":
            import pypdfium2

            self._pdf = pypdfium2.PdfDocument(self._path)
            self._pdf.init_forms()  # or what was filled in would not be drawn
            self.pages = list(range(1, len(self._pdf) + 1))


def page_id(name: str, page: int | None) -> str:
    return name if page is None else f"{name}#page={page}"


def kind_of(path: Path) -> type[records.Media] | None:
    """What the file's content starts as, a PDF being pictures. It may still be damaged."""
    with path.open("rb") as file:
        return clip_kind(file) or (records.Image if _looks_like_picture(path) else None)


def _looks_like_picture(path: Path) -> bool:
    if found := identify(_head(path)):
        return found.kind is records.Image or found.name == "PDF"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # a reader took it for its own; the server will say what is wrong with it
        return True


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _render(page: Any, dpi: int) -> bytes:
    try:
        scale = dpi / _POINTS_PER_INCH
        width, height = page.get_size()
        if width * height * scale**2 > MAX_PAGE_PIXELS:
            raise InvalidRequestError(f"The page is too large at {dpi} dpi; lower --dpi.")
        return _save(page.render(scale=scale).to_pil(), "PNG", compress_level=1)
    finally:
        page.close()


def _extract(tiff: TiffImagePlugin.TiffImageFile) -> bytes:
    """The current frame as a TIFF of its own, with its depth, its colours and its pixels' shape."""
    if tiff.width * tiff.height > MAX_PAGE_PIXELS:
        raise InvalidRequestError(f"The page has over {MAX_PAGE_PIXELS:,} pixels; scale it down.")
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


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InvalidRequestError:
        raise
    except Exception as error:  # readers of damaged files raise nearly anything
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        fix = "remove its password" if "password" in cause else "restore it or save it again"
        raise InvalidRequestError(f"The file cannot be read ({cause}); {fix}.") from error
