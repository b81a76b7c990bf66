"""A request's media items: their identity and their layouts. Their content stays undecoded."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator

import msgspec
from blake3 import blake3

from decoder_service.engine.request import MediaInput, about_item
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Media, Request
from splitserve.settings import DecoderSettings

LAYOUTS_KEPT = 4096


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
        self._layouts: OrderedDict[bytes, Layout] = OrderedDict()

    async def of(self, request: Request) -> list[MediaInput]:
        parts = list(media_parts(request))
        if len(parts) > self._settings.max_media_items:
            raise InvalidRequestError(
                f"The request has {len(parts)} media items; the limit is "
                f"{self._settings.max_media_items} (--max-media-items)."
            )
        options = self._settings.mm_processor_kwargs | request.mm_processor_kwargs
        media_inputs = []
        for part, where in parts:
            item = MediaItem(part.kind, part.data, part.detail == "low", options)
            key = await asyncio.to_thread(self._key, item, request.cache_salt)
            try:
                media_inputs.append(MediaInput(key, item, await self._layout(key, item), where))
            except InvalidRequestError as error:
                raise about_item(where, error) from None
        return media_inputs

    def _key(self, item: MediaItem, salt: str) -> bytes:
        facts = (self._model_digest, salt, item.kind, item.low_detail, item.options)
        digest = blake3(msgspec.json.encode(facts, order="sorted"))
        return digest.update(item.data).digest()

    async def _layout(self, key: bytes, item: MediaItem) -> Layout:
        if self._describe is None or item.kind not in self._kinds:
            takes = ", ".join(("text", *self._kinds))
            raise InvalidRequestError(f"this model takes no {item.kind}, only {takes}.")
        layout = self._layouts.pop(key, None) or await self._describe(item)
        self._layouts[key] = layout
        if len(self._layouts) > LAYOUTS_KEPT:
            self._layouts.popitem(last=False)
        return layout
