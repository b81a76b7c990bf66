"""A sound file as one channel of float32 samples, at the rate that a model listens at."""

import ctypes
import math
import threading
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby
from typing import Any

import av
import av._core
import numpy as np
from numpy.typing import NDArray

from encoder_service.media.container import CONTAINERS, Kind, demuxed, opened
from splitserve.protocol.errors import InvalidRequestError

Samples = NDArray[np.float32]

_PCM = ("u8", "alaw", "mulaw", "s16le", "s24le", "s32le", "f32le", "f64le", "s16be", "s24be")
_AUDIO = Kind(
    "audio",
    demuxers={"wav": "WAV", "flac": "FLAC", "mp3": "MP3", "ogg": "Ogg", "aac": "AAC", **CONTAINERS},
    decoders=(
        *(f"pcm_{coding}" for coding in _PCM),
        *("adpcm_ima_wav", "adpcm_ms", "flac", "alac", "mp3float", "mp2", "aac", "vorbis", "opus"),
        *("aac_latm", "ac3", "eac3", "wmav1", "wmav2", "wmapro"),
    ),
    formats="WAV, FLAC, MP3, Ogg or M4A",
    codecs="PCM, FLAC, MP3, Vorbis, Opus or AAC",
)
_MOST_SAMPLES_DECODED = 2**29  # over all channels: 93 minutes of stereo at 48 kHz
_MOST_RATES = 64
_LOUDEST = 2.0**15  # floats may exceed 1, but their squares must stay finite
_FILTER_TAIL = 64  # samples at the lower of the two rates


class _PlainC:
    """While any thread is inside, FFmpeg picks no vector instructions.

    Its lossy decoders and its resampler sum floats in an order that follows those, even in their
    bit-exact mode. The switch holds for the process, and the scaler must not see it change while it
    sets up: so no family takes both audio and video.
    """

    def __init__(self) -> None:
        self._ffmpeg = ctypes.CDLL(av._core.__file__)  # which leads to the libraries that PyAV uses
        self._lock, self._inside, self._flags = threading.Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._flags = self._ffmpeg.av_get_cpu_flags()
                self._ffmpeg.av_force_cpu_flags(0)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._ffmpeg.av_force_cpu_flags(self._flags)


_plain_c = _PlainC()


def decode_audio(data: bytes, rate: int, longest_s: float) -> Samples:
    """The mean of the channels. All faults are raised as InvalidRequestError."""
    parts: list[Samples] = []
    with _plain_c, opened(data, _AUDIO) as (container, stream):
        frames = _within_limits(_decoded(container, stream), longest_s)
        for own_rate, stretch in groupby(frames, lambda frame: frame.sample_rate):
            if len(parts) == _MOST_RATES:
                raise ValueError("its rate keeps changing")
            parts.append(_resampled(map(_mono, stretch), own_rate, rate))
    if not parts:
        raise InvalidRequestError("The audio has no samples; send a clip with sound in it.")
    return np.concatenate(parts)


def _decoded(container: Any, stream: Any) -> Iterator[av.AudioFrame]:
    """A broken last frame is dropped: a recorder that is stopped often leaves one."""
    packet = None
    try:
        for packet in demuxed(container, stream):
            try:
                yield from (frame for frame in packet.decode() if frame.samples)
            except av.InvalidDataError:
                if container.format.name != "mp3":  # where tags may lie between the frames
                    raise
    except av.FFmpegError:
        if packet is None or not _is_last(packet, container, stream):
            raise


def _is_last(packet: Any, container: Any, stream: Any) -> bool:
    """Whether nothing follows it in the file, or should by the length in the header."""
    states_length = container.format.name.startswith(("flac", "mov")) and stream.duration
    if states_length and packet.pts is not None and packet.duration:
        left = (stream.start_time or 0) + stream.duration - packet.pts
        if left > 2 * packet.duration:  # headers round, and differ on the encoder's delay
            return False
    return not any(later.size for later in demuxed(container, stream))


def _within_limits(frames: Iterable[av.AudioFrame], longest_s: float) -> Iterator[av.AudioFrame]:
    """Headers can lie, so this counts what comes out."""
    seconds, samples = 0.0, 0
    for frame in frames:
        if frame.sample_rate <= 0:
            raise ValueError("it has no sample rate")
        seconds += frame.samples / frame.sample_rate
        samples += frame.samples * frame.layout.nb_channels
        if seconds > longest_s:
            raise InvalidRequestError(
                f"The audio lasts over {longest_s:.0f} seconds, which fill the model's context; "
                "cut it up."
            )
        if samples > _MOST_SAMPLES_DECODED:
            raise InvalidRequestError(
                f"The audio has over {_MOST_SAMPLES_DECODED:,} samples; lower its rate or its "
                "number of channels."
            )
        yield frame


def _mono(frame: av.AudioFrame) -> Samples:
    """Not FFmpeg's mixing, which changes the level and knows only the channels that it can name."""
    stored: Any = frame.to_ndarray()
    channels = stored if frame.format.is_planar else stored.reshape(frame.samples, -1).T
    if stored.dtype.kind == "f":
        mean = np.nan_to_num(channels).clip(-_LOUDEST, _LOUDEST).mean(axis=0, dtype=np.float64)
    else:
        mean = channels.mean(axis=0) / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    return np.asarray(mean, np.float32)


def _resampled(stretches: Iterable[Samples], own_rate: int, rate: int) -> Samples:
    if own_rate == rate:
        return np.concatenate(list(stretches))
    resampler = av.AudioResampler("flt", "mono", rate, threads=1)
    # Silence pushes the end through the filter, which would swallow a very short clip whole.
    tail = np.zeros(_FILTER_TAIL * math.ceil(own_rate / rate), np.float32)
    parts, count = [], -len(tail)
    for samples in chain(stretches, [tail]):
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, count = own_rate, count + len(samples)
        parts += [out.to_ndarray()[0] for out in resampler.resample(frame)]
    parts += [out.to_ndarray()[0] for out in resampler.resample(None)]
    return np.concatenate(parts)[: math.ceil(Fraction(count * rate, own_rate))]
