import io

import av
import numpy as np
import pytest

from encoder_service.media.yuv import plain_yuv_to_rgb
from tests.support.baseline import needs_avx2
from tests.support.clips import clip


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


@needs_avx2
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p"])
def test_each_field_of_an_interlaced_frame_keeps_its_own_colours(pixels):
    data = clip(1, 1, 25, format="mpegts", codec="mpeg2video", pixels=pixels, flags="+ildct")
    with av.open(io.BytesIO(data)) as file:
        frame = next(file.decode())
    assert frame.interlaced_frame
    assert np.array_equal(plain_yuv_to_rgb(frame), frame.to_ndarray(format="rgb24"))


def test_a_frame_that_is_stored_from_the_bottom_up_is_left_to_ffmpeg():
    frame, graph = noise("yuv420p"), av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format="yuv420p", time_base=1)
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).push(frame)
    assert plain_yuv_to_rgb(graph.pull()) is None


def test_other_frames_are_left_to_ffmpeg():
    others = noise("yuv444p"), noise("yuv420p", (8, 7)), noise("yuv420p", colorspace=9)
    assert list(map(plain_yuv_to_rgb, others)) == [None] * 3
