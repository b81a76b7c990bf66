"""Turns what callers have at hand into requests."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from splitserve.client.media_files import clip_kind, kind_by_name, read_whole
from splitserve.protocol.data_urls import decode_data_url, is_data_url
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import format_name
from splitserve.protocol.records import Detail, Document, Image, Media, Message, Request, Sampling

if TYPE_CHECKING:
    import PIL.Image

Source: TypeAlias = Union[str, os.PathLike[str], bytes, bytearray, "PIL.Image.Image", Media]

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}


def load_media(source: Source, detail: Detail = "auto") -> Media:
    """An `Image`, `Video`, `Audio` or `Document` from a path, bytes, a PIL image or a URL.

    The content decides which. The server fetches an http(s) URL, so there the suffix decides.
    A `Media` is returned as it is, with its own detail.
    """
    if isinstance(source, Media):
        return source
    if isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
        name = source.partition("#")[0].partition("?")[0]
        kind = Document if name.lower().endswith(".pdf") else kind_by_name(name)
        return (kind or Image)(url=source, detail=detail)
    if isinstance(source, str) and is_data_url(source):
        data = decode_data_url(source, "The URL")
    elif isinstance(source, str | os.PathLike):
        data = read_whole(Path(source))
    elif isinstance(source, bytes | bytearray):
        data = bytes(source)
    else:
        data = _lossless_file(source)
    kind = Document if _is_document(data) else clip_kind(io.BytesIO(data))
    return (kind or Image)(data, detail)


def question_request(
    question: str,
    media: Sequence[Source],
    detail: Detail,
    system: str | None,
    sampling: dict[str, Any],
) -> Request:
    if sampling.get("n") not in (None, 1):
        raise InvalidRequestError("A question has one answer; use generate() for n above 1.")
    turn = Message("user", (*(load_media(source, detail) for source in media), question))
    opening = () if system is None else (Message("system", (system,)),)
    return Request(messages=(*opening, turn), sampling=Sampling(**sampling))


def _is_document(data: bytes) -> bool:
    """A TIFF of one page stays a picture."""
    if (name := format_name(data)) != "TIFF":
        return name == "PDF"
    from splitserve.pages import PagedFile

    try:
        with PagedFile(data) as file:
            return file.page_count > 0
    except InvalidRequestError:  # the server will say what is wrong with it
        return False


def _lossless_file(picture: "PIL.Image.Image") -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(picture, Image.Image):
        raise TypeError(f"Media is a path, bytes or a PIL image, not {type(picture).__name__}.")
    upright = ImageOps.exif_transpose(picture)
    # Unequal resolutions, as in a fax, change the shape that the server reads.
    dpi = picture.info.get("dpi")
    options = {"dpi": dpi if upright.size == picture.size else dpi[::-1]} if dpi else {}
    file = io.BytesIO()
    if upright.mode in _PNG_MODES:
        upright.save(file, "PNG", compress_level=1, **options)
    elif upright.mode in {"CMYK", "I", "F", "I;16B", "I;16L"}:
        upright.save(file, "TIFF", compression="raw", **options)
    else:
        upright.convert("RGBA").save(file, "PNG", compress_level=1, **options)
    return file.getvalue()
