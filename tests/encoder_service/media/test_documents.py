import asyncio
import time

import psutil
import pytest

from encoder_service.media.documents import drawer, helper
from encoder_service.media.documents.drawer import PageDrawer, drawing_versions
from splitserve.client.documents import LocalFile
from splitserve.protocol.errors import InvalidRequestError, OverloadedError
from tests.support.documents import HEAVY_PAGE, pdf, report, tiff, words
from tests.support.encoders import asynchronous, until

HEAVY = pdf(words("Easy"), HEAVY_PAGE, size=(612, 792))


async def pages_of(data, by=None):
    pages = []
    async with (by or PageDrawer(10**8)).drawing(data) as drawings:
        while not pages or len(pages) < pages[0].page_count:
            if isinstance(result := await drawings.get(), Exception):
                raise result
            pages.append(result)
    return [page.picture for page in pages]


def helpers():
    return [child for child in psutil.Process().children() if helper.__name__ in child.cmdline()]


@pytest.mark.parametrize("data", [report(3), tiff(0, 1), tiff(0)], ids=["PDF", "TIFF", "one page"])
@asynchronous
async def test_the_pages_are_the_files_that_a_client_would_draw(data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    with LocalFile(tmp_path / "a") as file:
        expected = [file.read(page, 150) for page in file.pages]
    assert await pages_of(data) == expected
    assert len(set(expected)) == len(expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf(words("Secret"), locked=True), "is locked; remove its password"),
        (pdf(), "has no pages"),
        (b"%PDF-1.7\nhalf a file\n%%EOF", "cannot be read"),
        (report(3)[:-300], "cut short"),
        (tiff(0, 1)[:-9000], "cannot be read"),
        (pdf(words("Poster"), size=(14400, 14400)), "over 100,000,000 pixels at 150 dpi"),
    ],
    ids=["locked", "no pages", "broken", "cut PDF", "cut TIFF", "poster"],
)
@asynchronous
async def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await pages_of(data)


def test_a_pdf_is_cut_short_if_it_lacks_objects_and_not_for_what_follows_its_end():
    whole = report(2)
    updated = whole + b"3 0 obj\n<< /Type /Page >>\nendobj\n"
    table = whole.rindex(b"\nxref")
    assert all(map(helper._pdf_is_cut_short, (updated, *(whole[:n] for n in range(table)))))
    padded = whole + bytes(5000), whole + b"<html>An object lesson</html>"
    assert not any(map(helper._pdf_is_cut_short, (whole, whole[:-6], updated + b"%%EOF", *padded)))


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("PAGE_CPU_SECONDS", 0.3, "over 0.3 s of CPU time"),
        ("FILE_SECONDS", 0.3, "pages takes over 0.3 s"),
        ("MEMORY_BYTES", 64 << 20, "over 64 MiB"),
    ],
)
@asynchronous
async def test_a_heavy_page_ends_at_each_limit(monkeypatch, limit, value, cause):
    monkeypatch.setattr(drawer, limit, value)
    with pytest.raises(InvalidRequestError, match=cause):
        await pages_of(HEAVY)
    assert not helpers()


@asynchronous
async def test_a_heavy_page_holds_up_no_other_file_and_ends_when_its_caller_leaves():
    shared = PageDrawer(10**8)
    async with shared.drawing(HEAVY) as drawings:
        await drawings.get()
        assert len(await pages_of(report(2), shared)) == 2
        assert drawings.empty() and len(helpers()) == 1
        left = time.monotonic()
    assert not helpers() and time.monotonic() - left < drawer.PAGE_CPU_SECONDS / 4


@asynchronous
async def test_a_file_waits_for_its_turn_but_not_for_good(monkeypatch):
    monkeypatch.setattr(drawer, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(drawer, "_TURN_WAIT_S", 0.05)
    shared = PageDrawer(10**8)
    async with shared.drawing(HEAVY):
        await until(helpers)
        with pytest.raises(OverloadedError, match="other documents"):
            await pages_of(report(1), shared)
    assert await pages_of(report(1), shared)


@asynchronous
async def test_a_helper_has_no_key_and_being_killed_is_not_the_files_fault(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_API_KEY", "secret")
    drawing = asyncio.create_task(pages_of(HEAVY))
    await until(helpers)
    [process] = helpers()
    assert "SPLITSERVE_API_KEY" not in process.environ()
    process.kill()
    with pytest.raises(OverloadedError, match="killed"):
        await drawing


def test_the_hosts_fonts_are_part_of_the_fingerprint(monkeypatch, tmp_path):
    monkeypatch.setattr(drawer, "_FONT_FOLDERS", (tmp_path, tmp_path / "missing"))
    bare = drawing_versions()
    (tmp_path / ".uuid").write_text("differs between hosts")
    assert drawing_versions() == bare
    (tmp_path / "Serif.TTF").write_text("a font")
    assert drawing_versions() != bare
