"""Turns a file into media: a picture for each page of a PDF or a TIFF, else the file as it is."""

import warnings
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from splitserve.client.media_files import clip_kind, read_whole
from splitserve.pages import PagedFile, reading
from splitserve.protocol import records
from splitserve.protocol.file_formats import head_of, identify


class LocalFile(PagedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    @property
    def pages(self) -> list[int | None]:
        """Numbers from 1; None is the whole file."""
        return list(range(1, self.page_count + 1)) or [None]

    def read(self, page: int | None, dpi: int) -> bytes:
        with reading():
            return read_whole(self._path) if page is None else self.draw(page, dpi)


def page_id(name: str, page: int | None) -> str:
    return name if page is None else f"{name}#page={page}"


def kind_of(path: Path) -> type[records.Media] | None:
    """What the file's content starts as, a PDF being pictures. It may still be damaged."""
    with path.open("rb") as file:
        return clip_kind(file) or (records.Image if _looks_like_picture(path) else None)


def _looks_like_picture(path: Path) -> bool:
    if found := identify(head_of(path)):
        return found.kind is records.Image or found.name == "PDF"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # a reader took it for its own; the server will say what is wrong with it
        return True
