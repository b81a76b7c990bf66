"""Streams a choice's bytes as whole characters, and applies its stop strings."""

import codecs
from bisect import bisect_left


class Detokenizer:
    def __init__(self, stop_strings: tuple[str, ...] = (), include_stop: bool = False) -> None:
        self.stopped_at: str | None = None
        self._stops = sorted(stop_strings)
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # might yet turn out to begin a stop string

    def push(self, data: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain. Sets `stopped_at` if it met a stop string."""
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            end, start, self.stopped_at = min(found)  # the first to be complete
            return text[: end if self._include_stop else start]
        certain = next((i for i in range(len(text)) if self._begins_stop(text[i:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """The rest, for an answer that ends without a stop string."""
        held, self._held = self._held, ""
        return held + self._decoder.decode(b"", final=True)

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text + "\0")  # past a stop that is the whole of `text`
        return index < len(self._stops) and self._stops[index].startswith(text)
