"""Seeded video and audio files."""

import io
from fractions import Fraction

import av
import numpy as np

from tests.support.pictures import drawing

_QUICK_AND_CLEAN = {
    "libx264": {"crf": "4", "preset": "veryfast", "sc_threshold": "0"},
    "libx265": {"crf": "4", "preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"crf": "4", "deadline": "realtime", "cpu-used": "8"},
    "libvpx": {"crf": "4", "b": "5M"},
}


def video_file(
    images,
    fps=5,
    format="mp4",
    codec="libx264",
    pixels="yuv420p",
    times_ms=None,
    muxing=None,
    adjust=lambda stream: None,
    **options,
):
    """The bytes of a video of PIL `images`, with a key frame every 12 unless `g` says otherwise."""
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxing) as container:
        options = {"g": "12", "threads": "1", **_QUICK_AND_CLEAN.get(codec, {}), **options}
        stream = container.add_stream(codec, Fraction(fps), options)
        (stream.width, stream.height), stream.pix_fmt = images[0].size, pixels
        tick = Fraction(1, 1000) if times_ms else 1 / Fraction(fps)
        stream.codec_context.time_base = tick
        adjust(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def clip(seed, frames=10, fps=5, size=(96, 64), **options):
    """A video whose every frame is another drawing."""
    return video_file([drawing((seed, i), size) for i in range(frames)], fps, **options)


def looped(data, times):
    """An MP4 of `data`'s video, played that many times over. Nothing is encoded again."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4") as target:
        [stream] = source.streams.video
        copy = target.add_stream_from_template(stream)
        packets = [packet for packet in source.demux(stream) if packet.size]
        length = sum(packet.duration for packet in packets)
        for shift in range(0, times * length, length):
            for old in packets:
                new = av.Packet(bytes(old))
                new.pts, new.dts, new.duration = old.pts + shift, old.dts + shift, old.duration
                new.is_keyframe, new.time_base, new.stream = old.is_keyframe, old.time_base, copy
                target.mux(new)
    return file.getvalue()


def melody(seed, seconds, rate=16000):
    """Float32 samples of three gliding tones below 1.5 kHz, which are the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    tones = np.random.default_rng(seed).uniform((150, 0.2), (1400, 2), (3, 2))
    waves = (np.sin(2 * np.pi * hz * time + 40 * np.sin(glide * time)) for hz, glide in tones)
    return (0.2 * sum(waves)).astype(np.float32)


def audio_file(channels, rate=16000, format="wav", codec="pcm_f32le"):
    """The bytes of a sound file of samples [channel, time], or [time] for one channel."""
    channels, file = np.atleast_2d(channels), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}.get(len(channels), f"{len(channels)} channels")
    with av.open(file, "w", format) as container:
        options = {"strict": "experimental"}
        if codec == "wmav2":  # it has no bit rate of its own
            options["b"] = "128000"
        stream = container.add_stream(codec, rate, options, layout=layout)
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def sound(seed, seconds=1.0):
    return audio_file(melody(seed, seconds))
