import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
from msgspec.structs import replace

from decoder_service.preprocess.documents import DocumentProcessor
from decoder_service.preprocess.limiter import RequestLimiter
from decoder_service.preprocess.media import media_parts
from encoder_service.api.servicer import EncoderServicer
from encoder_service.media.documents import drawer
from shared.model.layout import DrawnPage
from splitserve import Document, Image
from splitserve.pages import PagedFile
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError, OverloadedError
from splitserve.settings import DecoderSettings
from tests.support.documents import HEAVY_PAGE, pdf, report, words
from tests.support.encoders import asynchronous, decoder, encoder, item
from tests.support.engines import chat
from tests.support.pictures import drawing, picture, saved


class Draws:
    """Makes up as many pages of 10 rows as a PDF's version says, and counts them."""

    def __init__(self):
        self.drawn = 0

    async def __call__(self, item):
        count = int(item.data.removeprefix(b"%PDF-"))
        for number in range(count):
            self.drawn += 1
            await asyncio.sleep(0.001)
            yield DrawnPage(b"page %d" % number, 10, count)


def of_pages(count):
    return Document(b"%%PDF-%d" % count)


def processor(draw, kinds=("image",), **settings):
    return DocumentProcessor(DecoderSettings(**settings), kinds, draw)


async def with_pages(documents, request, *context):
    return await documents.with_pages(request, lambda size: None, *context)


@asynchronous
async def test_pages_stand_in_their_documents_place_and_errors_keep_the_callers_positions():
    low = replace(of_pages(2), detail="low")
    request = await with_pages(processor(Draws()), chat("A", low, "B", picture(0), of_pages(1)))
    parts = [getattr(part, "data", part) for part in request.messages[0].parts]
    assert parts == ["A", b"page 0", b"page 1", "B", picture(0), b"page 0"]
    assert [(part.kind, part.detail, where) for part, where in media_parts(request)] == [
        ("image", "low", "page 1 of media item 1 (messages[0], part 1)"),
        ("image", "low", "page 2 of media item 1 (messages[0], part 1)"),
        ("image", "auto", "media item 2 (messages[0], part 3)"),
        ("image", "auto", "page 1 of media item 3 (messages[0], part 4)"),
    ]


@asynchronous
async def test_a_document_is_drawn_once_for_each_salt():
    documents, request = processor(draws := Draws()), chat(of_pages(3))
    at_once = await asyncio.gather(*(with_pages(documents, request) for _ in range(3)))
    assert at_once == [await with_pages(documents, request)] * 3
    assert draws.drawn == 3
    await with_pages(documents, replace(request, cache_salt="another tenant"))
    assert draws.drawn == 6


@asynchronous
async def test_drawing_ends_with_the_first_page_that_shows_a_limit_to_be_passed():
    documents = processor(draws := Draws(), max_media_items=50)
    with pytest.raises(InvalidRequestError, match=r"50 pages of media item 2 .* has 51 media"):
        await with_pages(documents, chat(picture(0), of_pages(50)))
    assert draws.drawn == 1
    with pytest.raises(ContextLengthError, match="full by page 4 of the 50"):
        await with_pages(documents, chat(of_pages(50)), 35)
    assert draws.drawn == 5
    assert len((await with_pages(documents, chat(of_pages(50)))).messages[0].parts) == 50


@asynchronous
async def test_pages_count_toward_the_queued_media_until_their_request_ends():
    limiter, documents = (
        RequestLimiter(DecoderSettings(max_queued_media_size=30)),
        processor(Draws()),
    )

    async def admit(request):
        with limiter.enter(request) as reserve:
            await documents.with_pages(request, reserve)

    with pytest.raises(InvalidRequestError, match="alone counts as 36"):
        await admit(chat(of_pages(5)))
    with limiter.enter(chat(b"x")), pytest.raises(OverloadedError):
        await admit(chat(of_pages(4)))
    await admit(chat(of_pages(4)))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "PPM"])
@asynchronous
async def test_a_plain_picture_is_taken_as_one(format):
    data = saved(drawing(0), format)
    request = await with_pages(processor(None), chat(Document(data, "low")))
    assert request.messages[0].parts == (Image(data, "low"),)


@pytest.mark.parametrize(
    ("data", "kinds", "cause"),
    [
        (b"", ("image",), "is empty"),
        (b"Dear all", ("image",), "no document.* text as text"),
        (b"PK\x03\x04", ("image",), "format is ZIP"),
        (b"fLaC", ("image",), "send it as audio"),
        (report(1), (), "takes no document, only text"),
        (report(1), ("audio",), "takes no document, only text, audio"),
    ],
)
@asynchronous
async def test_what_cannot_be_read_is_refused_by_name(data, kinds, cause):
    with pytest.raises(InvalidRequestError, match=rf"Cannot use media item 1 .*{cause}"):
        await with_pages(processor(None, kinds), chat(Document(data)))


@asynccontextmanager
async def real_processor(**flags):
    async with encoder() as address, decoder(address, **flags) as ours:
        yield processor(ours.encoders.draw_pages), ours


@asynchronous
async def test_a_heavy_page_is_named_and_meanwhile_its_encoder_counts_as_alive(monkeypatch):
    monkeypatch.setattr(drawer, "PAGE_CPU_SECONDS", 1.5)
    heavy = Document(pdf(words("Easy"), (HEAVY_PAGE, (612, 792))))
    async with real_processor(encoder_timeout=1.0) as (documents, ours):
        with pytest.raises(InvalidRequestError, match=r"page 2 of media item 1 .* CPU time"):
            await with_pages(documents, chat(heavy))
        assert ours.states() == ["ready"]


@asynchronous
async def test_a_call_that_breaks_off_goes_on_with_the_next_page(monkeypatch):
    describe, failures = EncoderServicer._describe, [None, OverloadedError("Busy.")]

    async def failing(self, page):
        if failures and (failure := failures.pop(0)):
            raise failure
        return await describe(self, page)

    monkeypatch.setattr(EncoderServicer, "_describe", failing)
    noise = saved(drawing(0, (400, 400)), "PDF", save_all=True, append_images=[drawing(1)])
    async with real_processor() as (_, ours), aclosing(ours.encoders.draw_pages(item(noise))) as it:
        pages = [page.data async for page in it]
    with PagedFile(noise) as file:
        assert pages == [file.draw(1), file.draw(2)] and not failures
    assert len(pages[0]) > 512 * 1024  # so it came in parts


@asynchronous
async def test_an_encoder_of_the_last_release_is_named(monkeypatch):
    info = EncoderServicer._info

    def as_released(self, **fields):
        (reply := info(self, **fields)).ClearField("draws_pages")
        return reply

    monkeypatch.setattr(EncoderServicer, "_info", as_released)
    async with real_processor() as (documents, _):
        with pytest.raises(InvalidRequestError, match=r"older release.* upgrade it"):
            await with_pages(documents, chat(Document(report(1))))
