import io
import random
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageColor, PngImagePlugin, TiffImagePlugin
from PIL.Image import Resampling, Transpose

from encoder_service.media import picture as module
from encoder_service.media.picture import Picture
from splitserve.protocol.errors import InvalidRequestError
from tests.support.pictures import drawing, saved

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\..*")  # as the module under test does

PHOTO = drawing(1, (60, 44))
GRAY = PHOTO.convert("L")
SMOOTH = drawing(1, (3, 2)).resize(PHOTO.size, Resampling.BICUBIC)  # for lossy formats
LOSSLESS = {
    "PNG": {},
    "TIFF": {},
    "WEBP": {"lossless": True, "exact": True},
    "BMP": {},
    "JPEG2000": {},
    "PPM": {},
}
LOSSY = {"JPEG": {"quality": 98}, "AVIF": {"quality": 95, "speed": 10}, "HEIF": {"quality": 95}}
OPTIONS = {**LOSSLESS, **LOSSY, "GIF": {}}
# What a camera stores under each EXIF orientation, given the upright scene.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: np.rot90(scene),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


def read(data, max_pixels=10**6):
    picture = Picture(data, max_pixels)
    image = picture.resized(picture.size, Resampling.LANCZOS)
    assert image.mode == "RGB"
    return np.asarray(image)


def assert_reads_as(data, clean, lossy=False):
    got, expected = read(data), np.asarray(clean.convert("RGB"))
    assert got.shape == expected.shape
    assert np.abs(got.astype(int) - expected).mean() <= (4 if lossy else 0)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def stored(image, orientation):
    return Image.fromarray(STORED[orientation](np.asarray(image)))


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(size, depth, colour_type, rows, *chunks):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, chunk(b"IEND", b"")])


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def test_the_comparison_notices_a_mirrored_picture_even_with_loss():
    with pytest.raises(AssertionError):
        assert_reads_as(saved(SMOOTH.transpose(Transpose.FLIP_LEFT_RIGHT)), SMOOTH, lossy=True)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
def test_every_orientation_is_read_upright(format):
    scene = SMOOTH if format in LOSSY else PHOTO
    for turn in STORED:
        data = saved(stored(scene, turn), format, exif=exif(turn), **OPTIONS[format])
        assert_reads_as(data, scene, format in LOSSY)


@pytest.mark.parametrize("turn", STORED)
def test_so_is_a_compressed_tiff_and_one_with_its_orientation_in_xmp(turn):
    image = stored(PHOTO, turn)
    assert_reads_as(saved(image, "TIFF", exif=exif(turn), compression="tiff_lzw"), PHOTO)
    xmp = f'<x tiff:Orientation="{turn}"/>'.encode()
    assert_reads_as(saved(image, "TIFF", tiffinfo={TiffImagePlugin.XMP: xmp}), PHOTO)


@pytest.mark.parametrize(
    "late",
    [
        chunk(b"eXIf", exif(6)[6:]),
        chunk(b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif(6).hex().encode()),
    ],
    ids=["eXIf", "text"],
)
def test_a_pngs_orientation_may_follow_its_pixels_and_is_found_without_them(late, monkeypatch):
    data = saved(stored(PHOTO, 6))
    data = data[:-12] + late + data[-12:]
    assert_reads_as(data, PHOTO)
    monkeypatch.delattr(PngImagePlugin.PngImageFile, "load_read")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda self: pytest.fail("decoded"))
    assert Picture(data, 10**6).size == PHOTO.size


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0nonsense"])
def test_a_senseless_orientation_counts_as_upright(tags):
    assert_reads_as(saved(PHOTO, "PNG", exif=tags), PHOTO)


@pytest.mark.parametrize("turn", STORED)
def test_reading_in_bands_changes_no_pixel(turn, monkeypatch):
    image = PHOTO.copy()
    image.putalpha(drawing(2, PHOTO.size).convert("L"))
    expected = on_white(image).convert("RGB").resize((37, 51), Resampling.LANCZOS)
    monkeypatch.setattr(module, "_BAND_PIXELS", 7 * PHOTO.width)
    picture = Picture(saved(stored(image, turn), exif=exif(turn)), 10**6)
    assert picture.resized((37, 51), Resampling.LANCZOS).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((format, "RGBA") for format in ("PNG", "TIFF", "WEBP", "JPEG2000", "AVIF", "HEIF")),
        *((format, "LA") for format in ("PNG", "TIFF", "JPEG2000")),
        ("TIFF", "PA"),
    ],
)
def test_an_alpha_channel_is_flattened_on_white(format, mode):
    image = SMOOTH.quantize(16) if mode == "PA" else SMOOTH.convert(mode[:-1])
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    assert_reads_as(saved(image, format, **OPTIONS[format]), on_white(image), format in LOSSY)


def test_so_is_that_of_a_bmp():
    pixels = bytes([30, 20, 10, 255, 30, 20, 10, 0])
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    info = (struct.pack("<IiiHHI", 108, 2, 1, 1, 32, 3) + bytes(20) + masks).ljust(108, b"\0")
    data = b"BM" + struct.pack("<III", 130, 0, 122) + info + pixels
    assert read(data).tolist() == [[[10, 20, 30], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("format", "transparency"), [("PNG", 2), ("GIF", 2), ("PNG", bytes([255, 0, 128, 30]))]
)
def test_transparency_in_a_palette_is_flattened_on_white(format, transparency):
    data = saved(PHOTO.quantize(8), format, transparency=transparency)
    assert_reads_as(data, on_white(Image.open(io.BytesIO(data))))
    assert (read(data) == 255).all(axis=2).any()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "second"),
    [
        (1, 0, b"\x40", [0], 255),
        (2, 0, b"\x60", [1], 170),
        (4, 0, b"\x3a", [3], 170),
        (8, 0, b"\x07\x09", [7], 9),
        (16, 0, b"\x07\x01\x09\x09", [0x0701], 9),
        (8, 2, bytes([1, 2, 3, 9, 9, 9]), [1, 2, 3], 9),
        (16, 2, bytes([1, 5, 2, 6, 3, 7, *[9] * 6]), [0x0105, 0x0206, 0x0307], 9),
    ],
)
def test_a_pngs_transparent_colour_counts_at_every_depth(depth, colour_type, row, key, second):
    transparent = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    data = png((2, 1), depth, colour_type, [row], transparent)
    background = 0 if second == 255 else 255
    assert read(data).tolist() == [[[background] * 3, [second] * 3]]


def lettering(*inks, opacity=255):
    """A bar of each ink, with soft edges, on transparent white."""
    image = Image.new("RGBA", (12 * len(inks), 12), (255, 255, 255, 0))
    for index, ink in enumerate(inks):
        for margin, alpha in ((2, opacity // 3), (3, opacity)):
            box = (12 * index + margin, margin, 12 * index + 12 - margin, 12 - margin)
            image.paste((*ImageColor.getrgb(ink), alpha), box)
    return image


def outlined_white():
    image = lettering("black")
    image.paste("white", (4, 4, 8, 8))
    return image


@pytest.mark.parametrize(
    ("image", "background"),
    [
        (lettering("black", "red"), "white"),
        (outlined_white(), "white"),
        (lettering("white"), "black"),
        (lettering("white", opacity=60), "black"),
        (lettering("ivory", "red", "green"), "black"),
        (lettering("white", "black"), "gray"),
        (lettering("white", opacity=0), "white"),
    ],
)
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_what_would_vanish_on_white_gets_another_background(image, background, format):
    expected = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    assert_reads_as(saved(image, format, **OPTIONS[format]), expected)


def test_all_bands_get_one_background(monkeypatch):
    image = lettering("white", "black").transpose(Transpose.TRANSPOSE)
    whole = read(saved(image))
    monkeypatch.setattr(module, "_BAND_PIXELS", 12 * 12)
    assert np.array_equal(read(saved(image)), whole)


@pytest.mark.parametrize("stored_as", ["png", "bmp"])
def test_an_icon_is_its_largest_picture(stored_as):
    image = lettering("white", "red").resize((48, 48))
    data = saved(image, "ICO", sizes=[(16, 16), (48, 48), (32, 32)], bitmap_format=stored_as)
    assert np.array_equal(read(data), read(saved(image)))
    with pytest.raises(InvalidRequestError, match="corrupt"):
        read(data[:-500])


def icon(*pictures):
    """An ICO of PNGs that each claim 16 x 16 pixels, and so many bits."""
    data, offset = struct.pack("<3H", 0, 1, len(pictures)), 6 + 16 * len(pictures)
    for bits, file in pictures:
        data += struct.pack("<4B2H2I", 16, 16, 0, 0, 1, bits, len(file), offset)
        offset += len(file)
    return data + b"".join(file for _, file in pictures)


def test_of_two_icons_of_one_size_the_one_with_more_colours_counts():
    assert_reads_as(icon((8, saved(GRAY)), (32, saved(PHOTO))), PHOTO)


@pytest.mark.parametrize(
    ("keyword", "repeats"),
    [("XML:com.adobe.xmp", 2**19), ("XML:com.adobe.xmp", 2**23), ("workflow", 2**23)],
)
def test_long_metadata_does_not_keep_a_png_from_being_read(keyword, repeats):
    text = PngImagePlugin.PngInfo()
    text.add_itxt(keyword, "<i/>" * repeats, zip=True)
    assert_reads_as(saved(stored(PHOTO, 6), pnginfo=text, exif=exif(6)), PHOTO)


def test_an_orientation_is_found_in_long_metadata():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<i/>" * 2**19 + '<x tiff:Orientation="6"/>', zip=True)
    assert_reads_as(saved(stored(PHOTO, 6), pnginfo=text), PHOTO)


def test_a_pngs_metadata_is_inflated_once_however_often_it_repeats(monkeypatch):
    inflated = []
    monkeypatch.setattr(PngImagePlugin, "_safe_zlib_decompress", lambda s: inflated.append(s) or s)
    chunks = [chunk(kind, b"a\0\0" + zlib.compress(bytes(99))) for kind in (b"iCCP", b"zTXt")]
    assert read(png((1, 1), 8, 0, [b"\7"], *chunks * 100)).tolist() == [[[7, 7, 7]]]
    assert len(inflated) == 1


def test_a_jpeg_may_have_megabytes_of_metadata():
    data = saved(PHOTO, "JPEG")
    padded = data[:2] + (b"\xff\xe1\xff\xff" + bytes(65533)) * 40 + data[2:]
    assert np.array_equal(read(padded), read(data))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "PPM"])
@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_bilevel_gray_and_rgb_are_read_as_they_are(format, mode):
    assert_reads_as(saved(PHOTO.convert(mode), format), PHOTO.convert(mode))


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [
        *((format, "<u2", 257) for format in ("PNG", "TIFF", "PPM", "JPEG2000")),
        ("TIFF", ">u2", 257),
        ("TIFF", "<i4", 257),
        ("TIFF", "<f4", 1 / 255),
    ],
)
def test_deep_gray_keeps_its_tones(format, dtype, scale):
    deep = Image.fromarray((np.asarray(GRAY, np.float64) * scale).astype(dtype))
    assert_reads_as(saved(deep, format), GRAY)


def test_a_deep_tiff_in_which_zero_is_white_keeps_its_tones():
    deep = Image.fromarray((255 - np.asarray(GRAY, np.uint16)) * 257)
    data = saved(deep, "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    assert_reads_as(data.replace(black_is_zero, white_is_zero), GRAY)


def test_a_dark_16_bit_picture_stays_dark():
    assert read(saved(Image.fromarray(np.full((2, 2), 200, np.uint16)))).max() == 1


@pytest.mark.parametrize(("colour_type", "mode"), [(2, "RGB"), (4, "LA"), (6, "RGBA")])
def test_16_bit_colour_and_alpha_keep_their_tones(colour_type, mode):
    image = PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(GRAY)
    rows = [row.tobytes() for row in (np.asarray(image, np.uint16) * 257).astype(">u2")]
    assert_reads_as(png(image.size, 16, colour_type, rows), on_white(image))


@pytest.mark.parametrize(
    ("format", "mode"), [("TIFF", "CMYK"), ("JPEG", "CMYK"), ("JPEG", "L"), ("TIFF", "LAB")]
)
def test_other_colour_models_are_converted(format, mode):
    data = saved(SMOOTH.convert(mode), format, **OPTIONS[format])
    assert_reads_as(data, SMOOTH.convert("L") if mode == "L" else SMOOTH, lossy=True)


@pytest.mark.parametrize(
    ("format", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 98), "compression": "group3"}, (60, 92)),
        ("TIFF", {"dpi": (204, 196), "compression": "group4"}, (60, 46)),
        ("TIFF", {"dpi": (100, 200)}, (120, 44)),
        ("TIFF", {"dpi": (200, 100), "exif": exif(6)}, (88, 60)),
        ("PNG", {"dpi": (200, 100)}, (60, 88)),
        ("JPEG", {"dpi": (200, 100)}, (60, 88)),
        ("TIFF", {"dpi": (300, 299)}, (60, 44)),
        ("TIFF", {"dpi": (300, 1)}, (60, 44)),
        ("PNG", {"dpi": (0, 0)}, (60, 44)),
    ],
)
def test_a_fax_is_stretched_to_square_pixels(format, options, size):
    data = saved(PHOTO.convert("1"), format, **options)
    assert Picture(data, 10**6).size == size == read(data).shape[1::-1]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_an_animation_is_its_first_frame(format):
    first = SMOOTH.quantize(64).convert("RGB")
    options = {"save_all": True, "append_images": [first.rotate(180)]}
    data = saved(first, format, **options, **OPTIONS.get(format, LOSSY["JPEG"]))
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert_reads_as(data, first, lossy=format in ("AVIF", "MPO"))


@pytest.mark.parametrize("size", [(1, 1), (22, 3), (3, 22), (30_000, 1), (1, 30_000)])
def test_tiny_and_extreme_shapes_are_read(size):
    assert_reads_as(saved(drawing(1, size)), drawing(1, size))


def test_a_tiff_with_a_preview_is_one_page():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, kind in [(PHOTO.resize((6, 4)), 1), (PHOTO, 0), (GRAY.resize((3, 2)), 1)]:
            image.save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            writer.newFrame()
    assert_reads_as(file.getvalue(), PHOTO)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(PHOTO, "PDF"), "is a PDF.*as a document"),
        (saved(PHOTO, "TIFF", save_all=True, append_images=[GRAY]), "multi-page TIFF"),
        (saved(PHOTO, "EPS"), "format is PostScript, which is not read as a picture; send JPEG"),
        (b"<svg/>", "format is SVG, which is not read"),
        (b"Hello", "not a picture"),
        (icon((32, png((1001, 1000), 8, 0, []))), "1001 x 1000"),
        (icon((32, png((1001, 1000), 8, 0, [])[:-15])), "1001 x 1000"),
        (b"", "empty"),
        (png((1001, 1000), 8, 0, []), "1001 x 1000 .* 1,000,000.*--max-image-pixels"),
    ],
    ids=["pdf", "pages", "eps", "svg", "text", "icon", "cut icon", "empty", "large"],
)
def test_what_is_not_one_picture_is_refused_by_name_from_its_header(data, message):
    with pytest.raises(InvalidRequestError, match=message):
        Picture(data, 10**6)


def test_a_side_too_long_to_resize_is_refused():
    with pytest.raises(InvalidRequestError, match="no side may exceed"):
        Picture(png((1, 10**8), 1, 0, []), 10**8)


@pytest.mark.parametrize("format", OPTIONS)
def test_a_truncated_file_is_refused(format):
    data = saved(PHOTO, format, **OPTIONS[format])
    for kept in (0.01, 0.3, 0.6, 0.95):
        with pytest.raises(InvalidRequestError, match="corrupt"):
            read(data[: int(len(data) * kept)])


JPEGS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 1},
    "progressive with restarts": {"progressive": True, "restart_marker_rows": 1},
    "with a thumbnail": {"comment": saved(GRAY, "JPEG"), "exif": exif(6)},
}


@pytest.mark.parametrize("scene", [PHOTO, GRAY], ids=["colour", "gray"])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(kind, scene):
    data = saved(scene, "JPEG", **JPEGS[kind])
    for missing in (1, 2):
        assert np.array_equal(read(data[:-missing]), read(data))
    before_markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    cuts, refused = [*range(len(data) - 16, len(data) - 2), *before_markers[-12:]], 0
    for kept in cuts:
        try:  # the last few bits may bear on no pixel
            assert np.array_equal(read(data[:kept]), read(data))
        except InvalidRequestError as error:
            refused += "truncated or corrupt" in str(error)
    assert refused >= len(cuts) - 1


def test_a_png_may_lack_its_end_chunk_but_not_a_chunk_of_pixels():
    large = drawing(1, (300, 300))
    data = saved(large)
    assert data.count(b"IDAT") > 1
    for missing in (4, 12):
        assert_reads_as(data[:-missing], large)
    with pytest.raises(InvalidRequestError, match="truncated"):
        read(data[: data.rindex(b"IDAT") - 4])


def test_a_png_with_a_flipped_bit_is_refused():
    data = bytearray(saved(PHOTO, compress_level=0))
    data[len(data) // 2] ^= 1
    with pytest.raises(InvalidRequestError, match="checksum"):
        read(bytes(data))


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("format", OPTIONS)
def test_mutated_files_give_only_pictures_and_refusals(format, rounds):
    intact = saved(PHOTO.resize((24, 18)), format, exif=exif(6), dpi=(204, 98), **OPTIONS[format])
    refused = 0
    for seed in range(rounds):
        draw, data = random.Random(seed), bytearray(intact)
        for _ in range(draw.randint(0, 3)):
            at = draw.randrange(draw.choice([200, len(data)]))
            data[at : at + draw.choice([1, 1, 1, 4])] = draw.randbytes(draw.choice([1, 1, 1, 4]))
        try:
            image = Picture(bytes(data), 10**6).resized((8, 8), Resampling.LANCZOS)
            assert (image.mode, image.size) == ("RGB", (8, 8)), seed
        except InvalidRequestError as error:
            assert "\n" not in str(error), seed
            refused += 1
    assert 0 < refused < rounds


UNDER_A_CAP = """
import resource, sys
from encoder_service.media.picture import InvalidRequestError, Picture, Resampling
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + int(sys.argv[1]) * 2**20,) * 2)
for path in sys.argv[2:]:
    try:
        print(Picture(open(path, "rb").read(), 256_000_000).resized((1365, 2048), Resampling.BOX))
    except InvalidRequestError as error:
        print(error)
"""


def read_under_a_cap(mebibytes, files, folder):
    for index, data in enumerate(files):
        (folder / str(index)).write_bytes(data)
    paths = [str(folder / str(index)) for index in range(len(files))]
    command = [sys.executable, "-c", UNDER_A_CAP, str(mebibytes), *paths]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_small_files_that_declare_gigapixels_are_refused_under_a_memory_cap(tmp_path):
    side = 100_000
    bmp, gif = saved(PHOTO, "BMP"), saved(PHOTO, "GIF", disposal=2)
    tiff = saved(PHOTO, "TIFF")
    for tag, value in zip((256, 257), PHOTO.size, strict=True):
        tiff = tiff.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (value, side)))
    files = [
        png((side, side), 8, 2, [bytes(99)]),
        bmp[:18] + struct.pack("<ii", side, side) + bmp[26:],
        tiff,
        gif.replace(struct.pack("<HH", *PHOTO.size), b"\xff" * 4),
        saved(PHOTO, "JPEG").replace(struct.pack(">HH", *PHOTO.size[::-1]), b"\xfd\xe8" * 2),
    ]
    answers = read_under_a_cap(64, files, tmp_path)
    assert len(answers) == len(files)
    assert all("--max-image-pixels" in answer for answer in answers), answers


def test_a_sideways_100_megapixel_photo_is_read_without_a_second_copy(tmp_path):
    photo = saved(Image.new("RGB", (12_288, 8_192), "teal"), "JPEG", exif=exif(6))  # 384 MiB
    assert "size=1365x2048" in read_under_a_cap(600, [photo], tmp_path)[0]
    assert "does not fit" in read_under_a_cap(200, [photo], tmp_path)[0]
