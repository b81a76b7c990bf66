"""Puts each document's pages in its place, as pictures. An encoder draws them."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from decoder_service.engine.request import about_item
from decoder_service.preprocess.media import Page, item_key, media_item, media_parts, page_of
from shared.model.layout import DrawnPage, MediaItem
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.protocol.file_formats import PAGED_FORMATS, identify
from splitserve.protocol.records import Document, Image, Media, Request
from splitserve.settings import MIB, DecoderSettings

PAGE_CACHE_BYTES = 128 * MIB  # a conversation sends its documents again with every turn


@dataclass
class _Tally:
    """What one request has come to, against its limits. A page past one ends the drawing."""

    items: int
    most_items: int
    context: float
    reserve: Callable[[int], None]
    rows: int = 0

    def add(self, page: DrawnPage, number: int, where: str) -> None:
        self.items += page.page_count - 1 if number == 1 else 0
        self.rows += page.rows
        if self.items > self.most_items:
            raise InvalidRequestError(
                f"With the {page.page_count} pages of {where}, the request has {self.items} media "
                f"items; the limit is {self.most_items} (--max-media-items)."
            )
        if self.rows > self.context:
            raise ContextLengthError(
                f"The context of {self.context} tokens (--max-model-len) is full by page {number} "
                f"of the {page.page_count} in {where}; send fewer pages, or at low detail."
            )
        self.reserve(len(page.data))


class DocumentProcessor:
    def __init__(
        self,
        settings: DecoderSettings,
        kinds: tuple[str, ...],
        draw: Callable[[MediaItem], AsyncGenerator[DrawnPage, None]] | None,
    ) -> None:
        self._settings, self._kinds, self._draw = settings, kinds, draw
        self._drawn: LRUCache[bytes, list[DrawnPage]] = LRUCache(PAGE_CACHE_BYTES, _bytes_held)
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def with_pages(
        self, request: Request, reserve: Callable[[int], None], context: float = math.inf
    ) -> Request:
        """`reserve` gets the size of each page, and may refuse it."""
        parts = list(media_parts(request))
        if not any(isinstance(part, Document) for part, _ in parts):
            return request
        tally = _Tally(len(parts), self._settings.max_media_items, context, reserve)
        pictures = iter([await self._pictures(request, *each, tally) for each in parts])
        messages = []
        for message in request.messages:
            groups = ([part] if isinstance(part, str) else next(pictures) for part in message.parts)
            messages.append(replace(message, parts=tuple(p for group in groups for p in group)))
        return replace(request, messages=tuple(messages))

    async def _pictures(
        self, request: Request, part: Media, where: str, tally: _Tally
    ) -> list[Media]:
        if not isinstance(part, Document):
            return [part]
        if "image" not in self._kinds:
            takes = ", ".join(("text", *self._kinds))
            raise about_item(
                where, InvalidRequestError(f"this model takes no document, only {takes}.")
            )
        if not _is_paged(part.data, where):
            return [Image(part.data, part.detail)]
        item = media_item(Image(part.data, part.detail), request, self._settings)
        pictures: list[Media] = []
        async with aclosing(self._pages(item, request.cache_salt, where)) as pages:
            async for page in pages:
                tally.add(page, len(pictures) + 1, where)
                pictures.append(Page(page.data, part.detail, number=len(pictures) + 1))
        return pictures

    async def _pages(
        self, item: MediaItem, salt: str, where: str
    ) -> AsyncGenerator[DrawnPage, None]:
        assert self._draw is not None
        key = await asyncio.to_thread(item_key, item, salt)
        async with self._turns.setdefault(key, asyncio.Lock()):  # later ones then find it drawn
            if pages := self._drawn.get(key, []):
                for page in pages:
                    yield page
                return
            try:
                async with aclosing(self._draw(item)) as drawing:
                    async for page in drawing:
                        pages.append(page)
                        yield page
            except InvalidRequestError as error:
                raise about_item(
                    page_of(len(pages) + 1, where) if pages else where, error
                ) from None
            with suppress(ValueError):  # they are larger than the whole cache
                self._drawn[key] = pages


def _is_paged(data: bytes, where: str) -> bool:
    """False for a plain picture. What is neither is refused."""
    found = identify(data)
    if found and (found.name in PAGED_FORMATS or found.kind is Image):
        return found.name in PAGED_FORMATS
    cause = "The file is no document, or its start is corrupt" if data else "The file is empty"
    advice = "send a PDF, a TIFF or a picture, and text as text"
    if found:
        cause = f"The file's format is {found.name}, which is not read as a document"
        advice = f"send it as {found.kind.kind}" if found.kind else advice
    raise about_item(where, InvalidRequestError(f"{cause}; {advice}."))


def _bytes_held(pages: list[DrawnPage]) -> int:
    return sum(len(page.data) + 1024 for page in pages)
