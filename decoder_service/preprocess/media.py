"""A request's media items: their identity and their layouts. Their content stays undecoded."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import msgspec
from blake3 import blake3
from cachetools import LRUCache

from decoder_service.engine.request import MediaInput, about_item
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Image, Media, Request
from splitserve.settings import MIB, DecoderSettings

LAYOUT_CACHE_BYTES = 64 * MIB
DESCRIBES_AT_ONCE = 4  # for one request, which must not fill the encoder's queue ahead of others


class Page(Image, frozen=True):
    """With the others of its document, it stands in the place of that one part."""

    number: int = 1


def media_parts(request: Request) -> Iterator[tuple[Media, str]]:
    """Each item, with words for its position as the caller sent it."""
    number = 0
    for message_index, message in enumerate(request.messages):
        later_pages = 0
        for index, part in enumerate(message.parts):
            if not isinstance(part, Media):
                continue
            if isinstance(part, Page) and part.number > 1:
                later_pages += 1
            else:
                number += 1
            where = f"media item {number} (messages[{message_index}], part {index - later_pages})"
            yield part, page_of(part.number, where) if isinstance(part, Page) else where


def page_of(number: int, where: str) -> str:
    return f"page {number} of {where}"


def media_item(part: Media, request: Request, settings: DecoderSettings) -> MediaItem:
    options = settings.mm_processor_kwargs | request.mm_processor_kwargs
    return MediaItem(part.kind, part.data, part.detail == "low", options)


def item_key(item: MediaItem, *scope: str) -> bytes:
    facts = (*scope, item.kind, item.low_detail, item.options)
    return blake3(msgspec.json.encode(facts, order="sorted")).update(item.data).digest()


class MediaProcessor:
    """Asks an encoder for each item's layout, once."""

    def __init__(
        self,
        settings: DecoderSettings,
        kinds: tuple[str, ...],
        weights_digest: str,
        describe: Callable[[MediaItem], Awaitable[Layout]] | None,
    ) -> None:
        self._settings = settings
        self._kinds = kinds
        self.weights_digest = weights_digest  # of the tower, whose settings no update changes
        self._describe = describe
        self._layouts: LRUCache[bytes, Layout] = LRUCache(LAYOUT_CACHE_BYTES, _bytes_held)

    async def of(self, request: Request) -> list[MediaInput]:
        parts = list(media_parts(request))
        if len(parts) > self._settings.max_media_items:
            raise InvalidRequestError(
                f"The request has {len(parts)} media items; the limit is "
                f"{self._settings.max_media_items} (--max-media-items)."
            )
        items = [media_item(part, request, self._settings) for part, _ in parts]
        scope = self.weights_digest, request.cache_salt
        keys = [await asyncio.to_thread(item_key, item, *scope) for item in items]
        turns = asyncio.Semaphore(DESCRIBES_AT_ONCE)
        layouts = {
            key: asyncio.create_task(self._layout(key, item, turns))
            for key, item in dict(zip(keys, items, strict=True)).items()
        }
        media_inputs = []
        try:  # in order, so that the error is always that of the first bad item
            for key, item, (_, where) in zip(keys, items, parts, strict=True):
                try:
                    media_inputs.append(MediaInput(key, item, await layouts[key], where))
                except InvalidRequestError as error:
                    raise about_item(where, error) from None
        finally:
            for task in layouts.values():
                task.cancel()
            await asyncio.gather(*layouts.values(), return_exceptions=True)
        return media_inputs

    async def _layout(self, key: bytes, item: MediaItem, turns: asyncio.Semaphore) -> Layout:
        if self._describe is None or item.kind not in self._kinds:
            takes = ", ".join(("text", *self._kinds))
            raise InvalidRequestError(f"this model takes no {item.kind}, only {takes}.")
        if (layout := self._layouts.get(key)) is None:
            async with turns:
                layout = await self._describe(item)
            with suppress(ValueError):  # it is larger than the whole cache
                self._layouts[key] = layout
        return layout


def _bytes_held(layout: Layout) -> int:
    """At most: a number is a pointer and an object, and the entry's other objects are small."""
    numbers = len(layout.pieces) + len(layout.rotary) + len(layout.advances)
    return sys.getsizeof(layout.text) + 40 * numbers + 1024
