"""Colours in other spaces, whose right values come from the standards and not from our code."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin
from PIL.Image import Resampling

from encoder_service.media.picture import Picture
from encoder_service.media.video import VideoReader
from tests.support.pictures import drawing, saved

COLOURS = np.array([(210, 50, 40), (60, 170, 80), (50, 70, 190), (200, 160, 130), (90, 90, 90)])
LIGHT = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
# From linear sRGB, as CSS Color 4 and ITU-R BT.2087 give them.
TO_P3 = np.array([(0.8225, 0.1775, 0), (0.0332, 0.9668, 0), (0.0171, 0.0724, 0.9105)])
TO_ADOBE = np.array([(0.7151, 0.2849, 0), (0, 1, 0), (0, 0.0412, 0.9588)])
TO_BT2020 = np.array([(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.088, 0.8956)])
SRGB_TO_XYZ = np.array(
    [(0.4361, 0.3851, 0.1431), (0.2225, 0.7169, 0.0606), (0.0139, 0.0971, 0.7141)]
)
PQ, HLG = 16, 18


def fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 2**16) for value in values))


def profile(space, tags, device=b"mntr", connection=b"XYZ "):
    start = 132 + 12 * len(tags)
    index, body = struct.pack(">I", len(tags)), b""
    for name, value in tags.items():
        index += name + struct.pack(">II", start + len(body), len(value))
        body += value
    header = struct.pack(">I4xB3x", start + len(body), 2) + device + space + connection
    header = (header.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + fixed(0.9642, 1, 0.8249)
    return header.ljust(128, b"\0") + index + body


def gamma(exponent):
    return b"para" + bytes(8) + fixed(exponent)


def rgb_profile(from_srgb):
    columns = (SRGB_TO_XYZ @ np.linalg.inv(from_srgb)).T
    tags = {}
    for channel, column in zip((b"r", b"g", b"b"), columns, strict=True):
        tags[channel + b"XYZ"] = b"XYZ " + bytes(4) + fixed(*column)
        tags[channel + b"TRC"] = gamma(2.2)
    return profile(b"RGB ", tags)


def stripes(colours):
    """16 pixels square for each colour, from 0 to 1."""
    return np.asarray(colours)[None].repeat(16, 0).repeat(16, 1)


def striped_picture(colours):
    return Image.fromarray(np.rint(255 * stripes(colours)).astype(np.uint8))


def in_space(from_srgb):
    return striped_picture((LIGHT @ from_srgb.T) ** (1 / 2.2))


def colours_of(image):
    return np.asarray(image, int)[8, 8::16]


def shown(data):
    picture = Picture(data, 10**6)
    return picture.resized(picture.size, Resampling.BOX)


def off(image):
    return np.abs(colours_of(image) - COLOURS).max()


@pytest.mark.parametrize("space", [TO_P3, TO_ADOBE], ids=["p3", "adobe"])
@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG", "WEBP", "AVIF", "HEIF"])
def test_an_rgb_profile_is_applied(format, space):
    options = {} if format == "TIFF" else {"quality": 98}
    data = saved(in_space(space), format, icc_profile=rgb_profile(space), **options)
    assert off(shown(data)) <= 5 < 15 < off(in_space(space))


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_so_it_is_to_a_palette_and_under_transparency(mode):
    image = in_space(TO_P3).quantize(5).convert(mode)
    if mode == "RGBA":
        image.putpixel((0, 0), (0, 0, 0, 0))
    got = shown(saved(image, icc_profile=rgb_profile(TO_P3)))
    assert off(got) <= 2
    assert (got.getpixel((0, 0)) == (255, 255, 255)) == (mode == "RGBA")


@pytest.mark.parametrize("half", [np.uint8(128), np.uint16(128 * 257)])
def test_a_gray_profile_is_applied(half):
    linear = profile(b"GRAY", {b"kTRC": gamma(1)})
    data = saved(Image.fromarray(np.full((1, 1), half)), icc_profile=linear)
    assert shown(data).getpixel((0, 0)) == pytest.approx((188,) * 3, abs=1)


@pytest.mark.parametrize("format", ["TIFF", "JPEG"])
def test_a_cmyk_profile_is_applied(format):
    """In this press, cyan prints a gray of L* 50, which is 119, and black prints black."""
    paper, gray, black = (bytes([lightness, 128, 128]) for lightness in (255, 128, 0))
    corners, ramp = (paper + black) * 4 + (gray + black) * 4, bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed(*np.eye(3).flat)
    press = profile(b"CMYK", {b"A2B0": table + ramp * 4 + corners + ramp * 3}, b"prtr", b"Lab ")
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), format, icc_profile=press)
    assert shown(data).getpixel((0, 0)) == pytest.approx((119,) * 3, abs=2)


@pytest.mark.parametrize(
    "useless",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        profile(b"GRAY", {b"kTRC": gamma(1)}),
        profile(b"RGB ", {}),
        rgb_profile(TO_P3)[:150],
    ],
    ids=["srgb", "gray", "empty", "cut"],
)
def test_a_profile_that_is_srgb_or_useless_changes_no_pixel(useless):
    assert shown(saved(drawing(1), icc_profile=useless)).tobytes() == drawing(1).tobytes()


def test_the_profile_of_a_tiffs_preview_is_not_the_pages():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        preview = {ExifTags.Base.NewSubfileType: 1}
        drawing(2).save(writer, "TIFF", tiffinfo=preview, icc_profile=rgb_profile(TO_P3))
        writer.newFrame()
        drawing(1).save(writer, "TIFF")
        writer.newFrame()
    assert shown(file.getvalue()).tobytes() == drawing(1).tobytes()


def srgb_curve(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


def test_a_heic_may_name_its_colour_space_by_number():
    image = striped_picture(srgb_curve(LIGHT @ TO_P3.T))
    data = saved(image, "HEIF", quality=98, color_primaries=12, transfer_characteristics=13)
    assert off(shown(data)) <= 5 < 15 < off(image)


def pq_curve(light):
    power = (light * 203 / 10_000) ** 0.15930176
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_curve(light):
    display = light * 0.203
    scene = display / (display @ (0.2627, 0.678, 0.0593))[:, None] ** (1 / 6)
    bright = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
    return np.where(scene > 1 / 12, bright, np.sqrt(3 * scene))


def played(signal, transfer, primaries=9):
    """The frame that is read from a 10-bit video of stripes in BT.2020's YUV."""
    rgb = av.VideoFrame.from_ndarray(np.rint(65535 * stripes(signal)).astype(np.uint16), "rgb48le")
    frame = rgb.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
    file = io.BytesIO()
    with av.open(file, "w", "mov") as container:
        options = {"x265-params": "log-level=none:pools=none:lossless=1:bframes=0"}
        stream = container.add_stream("libx265", 1, options)
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, "yuv420p10le"
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = 9, primaries, transfer
        container.mux([*stream.encode(frame), *stream.encode()])
    [image] = VideoReader(file.getvalue(), 10**6).frames([0])
    return image


@pytest.mark.parametrize(("curve", "transfer"), [(pq_curve, PQ), (hlg_curve, HLG), (srgb_curve, 1)])
def test_video_in_hdr_or_a_wide_gamut_has_its_true_colours(curve, transfer):
    signal = curve(LIGHT @ TO_BT2020.T)
    assert off(played(signal, transfer)) <= 7 < 30 < off(played(signal, 1, primaries=1))


@pytest.mark.parametrize(("curve", "transfer"), [(pq_curve, PQ), (hlg_curve, HLG)])
def test_highlights_brighter_than_white_stay_apart(curve, transfer):
    grays = np.array([0.5, 1, 1.5, 4])[:, None].repeat(3, 1)
    levels = colours_of(played(curve(grays), transfer))[:, 1]
    assert levels[:2] == pytest.approx([188, 237], abs=4)
    assert (np.diff(levels) > 2).all()
