import pytest
from msgspec.structs import replace

from splitserve import (
    ContextLengthError,
    Document,
    Image,
    InvalidRequestError,
    join_replies,
    load_media,
)
from splitserve.client.documents import LocalFile
from tests.support.calls import wait_until_nothing_is_held
from tests.support.documents import pdf, report, tiff, words
from tests.support.engines import bits, chat
from tests.support.examples import examples, page, run_example


def answer(client, *parts):
    request = replace(chat(*parts, "Sum it up.", max_tokens=4), return_digests=True)
    [reply] = join_replies(client.generate(request))
    return reply.prompt_token_ids, bits(reply)


@pytest.mark.parametrize("data", [report(2), tiff(1, 2)], ids=["PDF", "TIFF"])
@pytest.mark.parametrize("detail", ["auto", "low"])
def test_a_document_gives_the_bits_of_its_pages_drawn_by_the_client(client, tmp_path, data, detail):
    (path := tmp_path / "file").write_bytes(data)
    with LocalFile(path) as file:
        pages = [Image(file.draw(number), detail) for number in (1, 2)]
    document = load_media(path, detail)
    assert document == Document(data, detail)
    assert answer(client, document) == answer(client, *pages) != answer(client, *pages[::-1])
    assert client.count_tokens(chat(document)) == client.count_tokens(chat(*pages))


def test_a_tiff_of_one_page_stays_a_picture_and_a_pdfs_url_is_a_document(client):
    assert load_media(tiff(1)) == Image(tiff(1))
    assert answer(client, Document(tiff(1))) == answer(client, Image(tiff(1)))
    assert load_media("https://example.com/a.PDF?v=2").kind == "document"


def test_a_refused_document_is_named_and_leaves_nothing_behind(client):
    with pytest.raises(InvalidRequestError, match=r"item 1 \(messages\[0\], part 1\).*password"):
        answer(client, "Read this.", Document(pdf(words("Secret"), locked=True)))
    with pytest.raises(InvalidRequestError, match=r"2000 pages .*--max-media-items"):
        answer(client, Document(report(2000)))
    with pytest.raises(ContextLengthError, match=r"full by page \d+ of the 128"):
        answer(client, Document(report(128)))
    wait_until_nothing_is_held(client)


def test_the_docs_examples_print_one_answer_over_http_and_grpc(server, tmp_path):
    over_http, over_grpc = (run_example(*e, server, tmp_path) for e in examples(page("media.md")))
    assert over_http == over_grpc and over_http.strip()
