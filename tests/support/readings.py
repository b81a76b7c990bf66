"""A file of each codec, and digests of what the encoder's readers make of them."""

import io

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from encoder_service.families.spectrogram import LogMelSpectrogram
from encoder_service.media.audio import decode_audio
from encoder_service.media.picture import Picture
from encoder_service.media.profiles import cicp_table
from encoder_service.media.video import VideoReader
from splitserve.pages import PagedFile
from tests.support.baseline import digest, left_to_themselves
from tests.support.clips import audio_file, melody, video_file
from tests.support.documents import pdf, words
from tests.support.pictures import drawing, saved

VIDEOS = {
    "h264": {},
    "h264 4:4:4": {"pixels": "yuv444p"},
    "hevc 10-bit": {"format": "mov", "codec": "libx265", "pixels": "yuv420p10le"},
    "hevc hdr": {"codec": "libx265", "color_primaries": "bt2020", "color_trc": "arib-std-b67"},
    "vp8": {"format": "webm", "codec": "libvpx"},
    "vp9": {"format": "webm", "codec": "libvpx-vp9"},
    "av1": {"format": "webm", "codec": "libsvtav1", "svtav1-params": "lp=1:film-grain=8"},
    "prores": {"format": "mov", "codec": "prores_ks", "pixels": "yuva444p10le"},
    "mpeg4": {"format": "avi", "codec": "mpeg4", "bf": "2", "flags": "+qpel+mv4"},
    "mjpeg": {"format": "avi", "codec": "mjpeg", "pixels": "yuvj420p"},
    "huffyuv": {"format": "avi", "codec": "huffyuv", "pixels": "yuv422p"},
    "gif": {"format": "gif", "codec": "gif", "pixels": "rgb8"},
    **{
        codec: {"format": "avi", "codec": codec}
        for codec in ("mpeg1video", "mpeg2video", "h263", "msmpeg4", "wmv1", "wmv2", "ffv1")
    },
}
SOUNDS = {
    "pcm_s16le": "wav",
    "flac": "flac",
    "libmp3lame": "mp3",
    "aac": "ipod",
    "libopus": "ogg",
    "vorbis": "ogg",
    "wmav2": "asf",
    **dict.fromkeys(("mp2", "ac3", "eac3"), "mpegts"),
}
_CURVES = b"1 0 0 rg 3 3 m 70 9 50 60 9 40 c f .8 .6 -.6 .8 20 -9 cm 0 .3 .7 rg "


def files(icc_profile):
    """By kind and name."""
    scene = drawing(1, (61, 47)).resize((211, 173), Resampling.BICUBIC)
    frames = [scene.rotate(2 * n).crop((3 * n, n, 176 + 3 * n, 144 + n)) for n in range(4)]
    clear = scene.copy()
    clear.putalpha(scene.convert("L"))
    pictures = {
        "jpeg": saved(scene, "JPEG"),
        "jpeg 4:2:2": saved(scene, "JPEG", subsampling=1, progressive=True, quality=30),
        "jpeg in cmyk": saved(scene.convert("CMYK"), "JPEG"),
        "jpeg with a profile": saved(scene, "JPEG", icc_profile=icc_profile),
        "png with alpha": saved(clear),
        "png of 16 bits": saved(Image.fromarray(np.asarray(scene, np.uint16)[..., 0] * 251)),
        "webp": saved(clear, "WEBP"),
        "avif": saved(scene, "AVIF", speed=10),
        "heic": saved(scene, "HEIF", enc_params={"preset": "ultrafast"}),
        "jpeg 2000": saved(scene, "JPEG2000", irreversible=True, mct=1),
    }
    stereo = [melody(seed, 0.3, 48000) for seed in (1, 2)]
    return {
        **{("image", name): data for name, data in pictures.items()},
        **{("video", name): video_file(frames, 25, **own) for name, own in VIDEOS.items()},
        **{("audio", name): audio_file(stereo, 48000, own, name) for name, own in SOUNDS.items()},
        ("page", "pdf"): pdf(_CURVES + words("Page 1")),
        ("page", "scan"): saved(scene, "PDF", resolution=110),
    }


def readings(files):
    """Ours by file, and the controls."""
    ours = {(kind, name): digest(*_READERS[kind](data)) for (kind, name), data in files.items()}
    for transfer in 13, 16, 18:
        ours["colours", transfer] = digest(cicp_table(9, transfer).table)
    return ours, left_to_themselves(files["video", "h264"], files["audio", "aac"])


def _pixels(data):
    picture = Picture(data, 10**6)
    filters = Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS
    sizes = picture.size, (90, 77), (300, 250)
    return [picture.resized(size, resample) for size in sizes for resample in filters]


def _frames(data):
    video = VideoReader(data, 10**6)
    return video.frames(range(video.frame_count))


def _sound(data):
    samples = decode_audio(data, 16000, 60)
    return samples, LogMelSpectrogram(16000, 400, 160, 128)(samples)


def _page(data):
    with PagedFile(data, 10**7) as file:
        return [Image.open(io.BytesIO(file.draw(1)))]


_READERS = {"image": _pixels, "video": _frames, "audio": _sound, "page": _page}
