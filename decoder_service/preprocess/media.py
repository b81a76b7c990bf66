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
from splitserve.protocol.records import Media, Request
from splitserve.settings import MIB, DecoderSettings

LAYOUT_CACHE_BYTES = 64 * MIB
DESCRIBES_AT_ONCE = 4  # for one request, which must not fill the encoder's queue ahead of others


def media_parts(request: Request) -> Iterator[tuple[Media, str]]:
    """Each item, with words for its position."""
    number = 0
    for message_index, message in enumerate(request.messages):
        for part_index, part in enumerate(message.parts):
            if isinstance(part, Media):
                number += 1
                yield part, f"media item {number} (messages[{message_index}], part {part_index})"


class MediaProcessor:
    """Asks an encoder for each item's layout, once."""

    def __init__(
        self,
        settings: DecoderSettings,
        kinds: tuple[str, ...],
        model_digest: str,
        describe: Callable[[MediaItem], Awaitable[Layout]] | None,
    ) -> None:
        self._settings = settings
        self._kinds = kinds
        self._model_digest = model_digest
        self._describe = describe
        self._layouts: LRUCache[bytes, Layout] = LRUCache(LAYOUT_CACHE_BYTES, _bytes_held)

    async def of(self, request: Request) -> list[MediaInput]:
        parts = list(media_parts(request))
        if len(parts) > self._settings.max_media_items:
            raise InvalidRequestError(
                f"The request has {len(parts)} media items; the limit is "
                f"{self._settings.max_media_items} (--max-media-items)."
            )
        options = self._settings.mm_processor_kwargs | request.mm_processor_kwargs
        items = [MediaItem(p.kind, p.data, p.detail == "low", options) for p, _ in parts]
        keys = [await asyncio.to_thread(self._key, item, request.cache_salt) for item in items]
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

    def _key(self, item: MediaItem, salt: str) -> bytes:
        facts = (self._model_digest, salt, item.kind, item.low_detail, item.options)
        digest = blake3(msgspec.json.encode(facts, order="sorted"))
        return digest.update(item.data).digest()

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
