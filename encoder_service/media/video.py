"""A video's frames as a player would show them: upright, in sRGB, and one at a time."""

import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain, groupby, tee
from typing import Annotated, Any

import av
from av.video.reformatter import Interpolation, VideoReformatter
from msgspec import Meta
from PIL import Image
from PIL.Image import Resampling, Transpose

from encoder_service.media.background import contrasting_background, flattened
from encoder_service.media.container import CONTAINERS, MOST_FRAME_PIXELS, Kind, opened
from encoder_service.media.cut_short import gif_is_cut_short
from encoder_service.media.frame_index import FrameIndex, Ticks, timed_packets
from encoder_service.media.picture import Size
from encoder_service.media.profiles import cicp_table
from encoder_service.media.yuv import plain_yuv_to_rgb
from splitserve.protocol.errors import InvalidRequestError

# What a request or a processor may ask for.
FrameRate = Annotated[float, Meta(gt=0, le=1000)]
FrameCount = Annotated[int, Meta(ge=1, le=999)]

_VIDEO = Kind(
    "video",
    demuxers={**CONTAINERS, "gif": "GIF"},
    decoders=(
        *("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "h263"),
        *("mjpeg", "prores", "ffv1", "gif", "mpeg1video", "dvvideo", "huffyuv", "rawvideo"),
        *("msmpeg4v2", "msmpeg4", "wmv1", "wmv2", "wmv3", "vc1"),
    ),
    formats="MP4, MOV, WebM, MKV, AVI, ASF, MPEG-TS or GIF",
    codecs="H.264, HEVC, VP9 or AV1",
)
# A small file can hold a great many large frames. These are 66,000 and 8,000 frames of 1080p.
_MOST_PIXELS_DECODED = 2**37
_MOST_PIXELS_FOR_A_FRAME = 2**34
_MOST_STRETCH = 4  # of a pixel; more is a writer's mistake
_BIT_EXACT = Interpolation.BITEXACT | Interpolation.ACCURATE_RND  # the same on every CPU
# Without it the scaler is a few levels off, which a change of colour space would magnify.
_PRECISE = Interpolation.FULL_CHR_H_INT


class VideoReader:
    """Opening one decodes its first frame alone. All faults are raised as InvalidRequestError."""

    size: Size
    """As it is shown, in square pixels."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data, self._max_pixels = data, min(max_pixels, MOST_FRAME_PIXELS)
        with opened(data, _VIDEO) as (container, stream):
            self._check_size(stream.codec_context)
            if not stream.time_base or stream.time_base < 0:
                raise ValueError("it has no clock")
            if container.format.name == "gif" and gif_is_cut_short(data):
                raise ValueError("a frame is cut short")
            packets = timed_packets(container, stream)
            timeline = FrameIndex.read(packets, stream.time_base, stream.average_rate)
            stretch = stream.sample_aspect_ratio or Fraction(1)
            self._timeline, self._pixels = timeline, max(stream.width * stream.height, 1)
        self.frame_count, self.fps = len(timeline.shown), float(timeline.rate)
        self.duration_s = float(self.frame_count / timeline.rate)

        self.check_cost([0])
        with closing(self._decode([0])) as frames:
            first = next(frames)
        self._pixels, self._turns = first.width * first.height, _turns(first)
        if not 1 / _MOST_STRETCH <= stretch <= _MOST_STRETCH:
            stretch = Fraction(1)
        width, height = max(round(first.width * stretch), 1), first.height
        self.size = (height, width) if Transpose.TRANSPOSE in self._turns else (width, height)

    def check_cost(self, indices: Sequence[int]) -> None:
        """Refuse frames that take too much decoding to reach."""
        counts = self._timeline.frames_to_decode(indices)
        _check_decoded(sum(counts) * self._pixels, max(counts) * self._pixels)

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, whose indices must not fall. They are upright, and yet to be scaled."""
        converter = VideoReformatter()
        with closing(self._decode(indices)) as frames:
            for frame in frames:
                image = _in_srgb(frame, converter)
                for turn in self._turns:
                    image = image.transpose(turn)
                yield image

    def _decode(self, indices: Sequence[int]) -> Generator[av.VideoFrame, None, None]:
        """Each frame is decoded from the key frame before it, whichever others are asked for."""
        timeline, in_all = self._timeline, 0
        with opened(self._data, _VIDEO) as (container, stream):
            playhead = _Playhead(container, stream, timeline.coded)
            for key, ticks in groupby(map(timeline.tick_of, indices), timeline.key_before):
                decoded, frame = playhead.frames_from(key), None
                for tick in ticks:
                    for_this = 0
                    while (frame is None or (frame.pts or 0) < tick) and (
                        new := next(decoded, None)
                    ):
                        frame = new
                        self._check_size(frame)  # which may change at any frame
                        for_this += frame.width * frame.height
                        _check_decoded(in_all + for_this, for_this)
                    in_all += for_this
                    if frame is None or frame.is_corrupt:
                        raise ValueError("a frame cannot be decoded")
                    yield frame

    def _check_size(self, frame: Any) -> None:
        if frame.width * frame.height > self._max_pixels:
            raise InvalidRequestError(
                f"The video is {frame.width} x {frame.height}, and the limit is "
                f"{self._max_pixels:,} pixels a frame; scale it down."
            )


class _Playhead:
    """Moves forward by skipping packets, which costs little and needs no index in the file."""

    def __init__(self, container: Any, stream: Any, coded: Ticks) -> None:
        self._packets = timed_packets(container, stream)
        self._codec, self._coded = stream.codec_context, coded
        # These store only when a frame is decoded. For older codecs, FFmpeg works out the rest.
        is_untimed = container.format.name in ("avi", "asf")
        self._renumbers = is_untimed and self._codec.name in ("h264", "hevc")

    def frames_from(self, key: int) -> Iterator[av.VideoFrame]:
        """From that key frame on, in the order in which they are shown."""
        first = next((p for p in self._packets if p.is_keyframe and p.pts == key), None)
        if first is None:
            raise ValueError("its key frames are out of order")
        self._packets, following = tee(self._packets)  # decoding may pass the next key frame
        self._codec.flush_buffers()
        # Packets that lead a key frame need the frames before it, and none needs them.
        own = (p for p in chain([first], following) if p.pts is None or p.pts >= key)
        frames = (frame for packet in own for frame in packet.decode())
        if not self._renumbers:
            yield from frames
            return
        for tick, frame in zip(self._coded[self._coded >= key], frames, strict=False):
            frame.pts = int(tick)
            yield frame


def resized_frame(frame: Image.Image, size: Size, resample: Resampling) -> Image.Image:
    """Across and then down, as the processors' torchvision goes. Pillow 13 may go down first."""
    return frame.resize((size[0], frame.height), resample).resize(size, resample)


def _check_decoded(pixels_in_all: int, pixels_for_a_frame: int) -> None:
    if pixels_in_all > _MOST_PIXELS_DECODED or pixels_for_a_frame > _MOST_PIXELS_FOR_A_FRAME:
        raise InvalidRequestError(
            "The video's frames take too much decoding to reach; ask for fewer with num_frames, "
            "or send a shorter or smaller clip, or one with more key frames."
        )


def _in_srgb(frame: av.VideoFrame, converter: VideoReformatter) -> Image.Image:
    table = cicp_table(frame.color_primaries, frame.color_trc)
    if not table and (plain := plain_yuv_to_rgb(frame)):
        return plain
    has_alpha = any(component.is_alpha for component in frame.format.components)
    try:
        converted = converter.reformat(
            frame,
            format="rgba" if has_alpha else "rgb24",
            interpolation=_BIT_EXACT | Interpolation.BILINEAR | (_PRECISE if table else 0),
            threads=1,
        )
    except av.FFmpegError:
        raise InvalidRequestError(
            f"The video's colours cannot be read; convert it to {_VIDEO.codecs} in YUV."
        ) from None
    image = Image.fromarray(converted.to_ndarray())
    if table:
        image = image.filter(table)
    return flattened(image, contrasting_background([image])) if has_alpha else image


def _turns(frame: av.VideoFrame) -> list[Transpose]:
    """What the display matrix does, which takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    sideways = abs(b) > abs(a)
    wanted = {
        Transpose.TRANSPOSE: sideways,
        Transpose.FLIP_LEFT_RIGHT: (c if sideways else a) < 0,
        Transpose.FLIP_TOP_BOTTOM: (b if sideways else d) < 0,
    }
    return [turn for turn, needed in wanted.items() if needed]
