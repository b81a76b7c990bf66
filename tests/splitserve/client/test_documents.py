import io

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from splitserve.client.documents import LocalFile, kind_of
from splitserve.protocol import records
from splitserve.protocol.errors import InvalidRequestError
from tests.support.pictures import drawing, picture


def pages_of(path, dpi=72):
    with LocalFile(path) as document:
        return {page: document.read(page, dpi) for page in document.pages}


def opened(data):
    return Image.open(io.BytesIO(data))


def write_tiff(path, *frames):
    """Each frame is an image and its own options."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for image, options in frames:
            image.save(file, "TIFF", **options)
            file.newFrame()


def test_a_pdf_is_drawn_page_by_page_at_the_dpi_whatever_its_name(tmp_path):
    red, blue = (Image.new("RGB", (72, 144), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "scan.jpg", "PDF", save_all=True, append_images=[blue])
    pages = {n: opened(data) for n, data in pages_of(tmp_path / "scan.jpg", dpi=100).items()}
    assert [page.size for page in pages.values()] == [(100, 200)] * 2
    assert {n: np.argmax(page.getpixel((50, 50))) for n, page in pages.items()} == {1: 0, 2: 2}


def test_each_page_of_a_tiff_keeps_its_pixels_and_depth(tmp_path):
    deep = Image.fromarray(np.asarray(drawing(0).convert("L")).astype(np.uint16) * 250)
    frames = [deep, *(drawing(1).convert(mode) for mode in ("1", "P", "RGBA", "CMYK", "L"))]
    write_tiff(tmp_path / "a", *((frame, {}) for frame in frames))
    for frame, data in zip(frames, pages_of(tmp_path / "a").values(), strict=True):
        page = opened(data)
        assert (page.n_frames, page.mode, page.tobytes()) == (1, frame.mode, frame.tobytes())


def test_a_fax_keeps_the_shape_of_its_pixels_also_when_it_lies_on_its_side(tmp_path):
    page = drawing(0).convert("1")
    fax = {"compression": "group4", "dpi": (204, 98)}
    write_tiff(tmp_path / "a", (page, fax), (page, fax | {"tiffinfo": {274: 6}}))
    upright, turned = map(opened, pages_of(tmp_path / "a").values())
    assert (upright.info["dpi"], turned.info["dpi"]) == ((204, 98), (98, 204))
    assert turned.tobytes() == page.rotate(-90, expand=True).tobytes()


def test_a_preview_is_no_page(tmp_path):
    write_tiff(tmp_path / "a", (drawing(0), {}), (drawing(0, (8, 8)), {"tiffinfo": {254: 1}}))
    assert pages_of(tmp_path / "a") == {None: (tmp_path / "a").read_bytes()}


def test_a_page_too_large_names_the_flag(tmp_path):
    drawing(0).save(tmp_path / "poster.pdf", resolution=1)
    with pytest.raises(InvalidRequestError, match="--dpi"):
        pages_of(tmp_path / "poster.pdf", dpi=300)


@pytest.mark.parametrize("data", [b"%PDF-1.7\nhalf a file", b"II*\0\xff\xff"])
def test_a_damaged_document_is_refused(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InvalidRequestError, match="cannot be read"):
        pages_of(tmp_path / "a")


def test_content_decides_what_is_a_picture(tmp_path):
    (tmp_path / "a.txt").write_bytes(picture(0))
    (tmp_path / "b.png").write_text("Dear all")
    assert kind_of(tmp_path / "a.txt") is records.Image
    assert kind_of(tmp_path / "b.png") is None
