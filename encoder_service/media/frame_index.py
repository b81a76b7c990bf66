"""When each frame of a video is shown, read from its packets without decoding any."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from encoder_service.media.container import demuxed
from splitserve.protocol.errors import InvalidRequestError

_MOST_FRAMES = 1_000_000
_LONGEST_S = 24 * 3600
_LONGEST_GAP_S = 10  # in MPEG-TS; as in ffmpeg, more means that the clock was set anew
_ROUNDING_S = 0.002  # Matroska counts in milliseconds
_EARLY_S = 0.02  # a frame that is this late for a moment still counts as shown at it

Ticks = NDArray[np.int64]  # in the stream's time base, in order


@dataclass(frozen=True)
class FrameIndex:
    """The clip as if it had one steady rate, which is how models' processors take it.

    Where the rate varies, frame `i` is the one on show at `i / rate`, so its label stays true.
    """

    rate: Fraction
    tick_s: Fraction
    shown: Ticks
    coded: Ticks  # those, and the frames that an edit hides but others build on
    keys: Ticks  # the frames that decoding can begin at

    @classmethod
    def read(cls, packets: Iterable[Any], tick_s: Fraction, stated: Fraction | None) -> Self:
        """Raises ValueError for a damaged file. `stated` is the rate that the header gives."""
        shown, coded, keys = array("q"), array("q"), array("q")
        end = -(2**63)
        for packet in packets:
            if not packet.size or packet.pts is None:
                continue
            if len(coded) == _MOST_FRAMES:
                raise InvalidRequestError(f"The video has over {_MOST_FRAMES:,} frames; cut it up.")
            coded.append(packet.pts)
            if packet.is_keyframe:
                keys.append(packet.pts)
            if keys and packet.pts >= keys[0] and not packet.is_discard:
                shown.append(packet.pts)
                end = max(end, packet.pts + (packet.duration or 0))
        if not shown:
            raise ValueError("it has no frames")
        ticks = np.unique(shown)
        first, last = int(ticks[0]), int(ticks[-1])
        rate = _rate(len(ticks), (last - first) * tick_s, (end - last) * tick_s, stated)
        if len(ticks) / rate > _LONGEST_S:
            raise InvalidRequestError(
                f"The video lasts over {_LONGEST_S // 3600} hours; cut it up."
            )
        return cls(rate, tick_s, ticks, np.sort(coded), np.unique(keys))

    def tick_of(self, index: int) -> int:
        moment_s = float(index / self.rate) + min(_EARLY_S, 0.5 / float(self.rate))
        return _last_up_to(self.shown, int(self.shown[0]) + int(moment_s / self.tick_s))

    def key_before(self, tick: int) -> int:
        return _last_up_to(self.keys, tick)

    def frames_to_decode(self, indices: Iterable[int]) -> list[int]:
        """For each of these frames in turn, how many must be decoded to get to it."""
        counts, reached = [], 0
        for tick in map(self.tick_of, indices):
            start = max(reached, int(self.coded.searchsorted(self.key_before(tick))))
            reached = int(self.coded.searchsorted(tick, "right"))
            counts.append(reached - start)
        return counts


def timed_packets(container: Any, stream: Any) -> Iterator[Any]:
    """The stream's packets, on one clock. Raises ValueError for a damaged file."""
    if container.format.name == "mpegts":
        return _across_joins(demuxed(container, stream), int(_LONGEST_GAP_S / stream.time_base))
    return map(_checked, demuxed(container, stream))


def _checked(packet: Any) -> Any:
    if packet.size and (packet.is_corrupt or packet.pts is None):
        raise ValueError("a frame is cut short or has no time")
    return packet


def _across_joins(packets: Iterable[Any], longest_gap: int) -> Iterator[Any]:
    """MPEG-TS files are joined end to end. There the clock jumps, and a packet looks corrupt."""
    shift, last, step = 0, None, 0
    for packet in packets:
        if packet.pts is not None and packet.dts is not None:
            if last is None:
                step = packet.duration or 1
            elif 0 <= packet.dts + shift - last <= longest_gap:
                step = packet.dts + shift - last
            else:
                shift = last + step - packet.dts
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
            last = packet.dts
        yield packet


def _rate(frames: int, span_s: Fraction, last_s: Fraction, stated: Fraction | None) -> Fraction:
    """`span_s` is from the first frame to the last, and `last_s` how long that stays, or 0."""
    if stated and stated > 0 and abs((frames - 1) / stated - span_s) <= _ROUNDING_S:
        return stated
    if last_s > 0:
        return frames / (span_s + last_s)
    return (frames - 1) / span_s if span_s else Fraction(1)


def _last_up_to(ticks: Ticks, tick: int) -> int:
    return int(ticks[ticks.searchsorted(min(tick, int(ticks[-1])), "right") - 1])
