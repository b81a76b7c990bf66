import av
import numpy as np
import pytest

from encoder_service.media.yuv import plain_yuv_to_rgb
from tests.support.baseline import needs_avx2


def noise(format, size=(322, 200), **colours):
    frame, random = av.VideoFrame(*size, format), np.random.default_rng(0)
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    for name, value in colours.items():
        setattr(frame, name, value)
    return frame


@needs_avx2
@pytest.mark.parametrize("format", ["yuv420p", "yuvj420p", "yuv422p"])
@pytest.mark.parametrize("colorspace", [1, 2, 5, 6])
@pytest.mark.parametrize("color_range", [0, 2])
def test_the_pixels_are_those_of_ffmpeg_on_x86(format, colorspace, color_range):
    frame = noise(format, colorspace=colorspace, color_range=color_range)
    assert np.array_equal(plain_yuv_to_rgb(frame), frame.to_ndarray(format="rgb24"))


def test_other_frames_are_left_to_ffmpeg():
    others = noise("yuv444p"), noise("yuv420p", (8, 7)), noise("yuv420p", colorspace=9)
    assert list(map(plain_yuv_to_rgb, others)) == [None] * 3
