import gzip

import pytest

from splitserve.protocol.file_formats import format_name
from tests.support.clips import audio_file, clip, melody
from tests.support.pictures import picture


@pytest.mark.parametrize(
    "name", ["JPEG", "PNG", "WebP", "GIF", "TIFF", "BMP", "AVIF", "ICO", "DDS", "QOI", "PCX", "TGA"]
)
def test_a_picture_is_named(name):
    assert format_name(picture(0, format=name)) == name


@pytest.mark.parametrize(
    ("name", "format", "codec"),
    [
        ("MPEG-PS", "mpeg", "mpeg2video"),
        ("MXF", "mxf", "mpeg2video"),
        ("Y4M", "yuv4mpegpipe", "wrapped_avframe"),
        ("raw H.264 or HEVC", "h264", "libx264"),
        ("raw H.264 or HEVC", "hevc", "libx265"),
    ],
)
def test_a_video_is_named(name, format, codec):
    assert format_name(clip(0, 2, 25, format=format, codec=codec)) == name


@pytest.mark.parametrize(
    ("name", "format", "codec"),
    [
        ("CAF", "caf", "pcm_s16le"),
        ("AU", "au", "pcm_s16be"),
        ("Wave64", "w64", "pcm_s16le"),
        ("WavPack", "wv", "wavpack"),
    ],
)
def test_a_sound_is_named(name, format, codec):
    assert format_name(audio_file(melody(0, 0.1), format=format, codec=codec)) == name


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("SVG", b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- Drawn -->\n<svg\n width="1"/>'),
        ("HTML", b"<!DOCTYPE html><html><svg/></html>"),
        ("PDF", b"<html></html>\n%PDF-1.7"),
        ("gzip", gzip.compress(b"<svg/>", mtime=0)),
        (None, b'<?xml version="1.0"?><note/>'),
        (None, b"Use <svg> for drawings."),
        (None, b"BMW builds cars."),
    ],
)
def test_what_may_begin_as_text_is_told_apart(name, data):
    assert format_name(data) == name
