import json
import os

import pytest

from splitserve.protocol.errors import InvalidRequestError
from splitserve.tools.batch.folder import MediaFolder
from splitserve.tools.batch.jsonl import RequestFile
from tests.support.clips import sound
from tests.support.pictures import drawing, picture


def line(custom_id, text="Grüße\u2028you", **fields):
    body = {"messages": [{"role": "user", "content": text}]}
    return json.dumps({"custom_id": custom_id, "body": body} | fields, ensure_ascii=False)


def read(tmp_path, data, overrides=None):
    (tmp_path / "in").write_bytes(data)
    return list(RequestFile(tmp_path / "in", overrides or {}).calls(done=()))


def folder(root, prompt="Why?", body=None):
    return MediaFolder(root, prompt, body or {}, dpi=72, detail="auto", out=root / "out.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n\n \n"])
def test_encoding_and_line_endings_change_nothing(tmp_path, encoding, ending):
    plain = read(tmp_path, f"{line('a')}\n{line('b')}\n".encode())
    assert plain[0][1].requests[0].messages[0].parts == ("Grüße\u2028you",)
    assert read(tmp_path, f"{ending}{line('a')}{ending}{line('b')}".encode(encoding)) == plain
    assert read(tmp_path, f"{line('a')}\n{line('b', 'other')}\n".encode()) != plain


@pytest.mark.parametrize(
    ("bad", "custom_id", "named"),
    [
        (b'{"custom_id": "x", ', None, "not JSON"),
        (b"1", None, "not a JSON object"),
        (b"[{}]", None, "array"),
        (b'{"a":' * 100_000, None, "nested"),
        (line("x").encode("cp1252", "ignore"), None, "UTF-8"),
        (line(None).encode(), None, "custom_id"),
        (line("a").encode(), None, "earlier line"),
        (line("x", url="/v1/embeddings").encode(), "x", "/v1/embeddings"),
        (line("x", method="GET").encode(), "x", "POST"),
        (line("x", body="text").encode(), "x", "body"),
        (line("x", body={"messages": 3}).encode(), "x", "messages"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_an_error_of_its_own(tmp_path, bad, custom_id, named):
    first, (item, error), last = read(
        tmp_path, b"\n".join([line("a").encode(), bad, line("b").encode()])
    )
    assert item.custom_id == custom_id
    assert str(error).startswith("Line 2: ") and named in str(error)
    assert first[1] == last[1] and first[1].chat


@pytest.mark.parametrize("data", [b"", b"[\n{\n}\n]", picture(0)], ids=["empty", "array", "png"])
def test_a_file_with_no_request_is_refused_whole(tmp_path, data):
    with pytest.raises(InvalidRequestError, match="holds no batch request"):
        read(tmp_path, data)


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    def reading(max_tokens):
        body = {"prompt": "x", "max_tokens": max_tokens, "temperature": 0.5}
        return read(tmp_path, line("a", url="/v1/completions", body=body).encode())

    assert reading(200.0) == reading(200) != reading(201)
    assert "max_tokens" in str(reading(200.5)[0][1])


def test_the_body_flag_overrides_each_line(tmp_path):
    data = line("a", url="/v1/completions", body={"prompt": "x", "max_tokens": 1, "seed": 4})
    [(_, call)] = read(tmp_path, data.encode(), {"max_tokens": 9})
    assert (call.requests[0].sampling.max_tokens, call.requests[0].sampling.seed) == (9, 4)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(
    ("overrides", "limit"), [({}, 1), ({"max_tokens": 9}, 9), ({"max_tokens": None}, None)]
)
def test_an_item_knows_the_limit_that_it_is_sent_with(tmp_path, name, overrides, limit):
    data = line("a", url="/v1/completions", body={"prompt": "x", name: 1})
    [(item, call)] = read(tmp_path, data.encode(), overrides)
    assert item.max_tokens == call.requests[0].sampling.max_tokens == limit


def test_a_bad_override_is_refused_once_unless_a_line_can_make_it_right(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"--body.*max_tokens"):
        read(tmp_path, line("a").encode(), {"max_tokens": "many"})
    data = line("a", body={"messages": [{"role": "user", "content": "x"}], "logprobs": True})
    [(_, call)] = read(tmp_path, data.encode(), {"top_logprobs": 2})
    assert call.requests[0].sampling.logprobs == 2


def test_a_folder_gives_its_pictures_and_pages_in_natural_order(tmp_path):
    (tmp_path / "a").mkdir()
    drawing(0).save(tmp_path / "a/b.pdf", save_all=True, append_images=[drawing(1)])
    for name in ("p10.JPG", "p2.png", "unnamed", "._p2.png", os.fsdecode(b"z\xe9.png")):
        (tmp_path / name).write_bytes(picture(0))
    for name in ("notes.txt", "Thumbs.db", "out.jsonl", "empty.png"):
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")

    source = folder(tmp_path)
    assert [item.custom_id for item in source.items] == [
        *("a/b.pdf#page=1", "a/b.pdf#page=2", "empty.png", "p2.png", "p10.JPG", "unnamed"),
        "z\\xe9.png",
    ]
    assert source.skipped == ["notes.txt", "pipe.png"]
    left = [item.custom_id for item, _ in source.calls(done={"a/b.pdf#page=1"})]
    assert left == [item.custom_id for item in source.items[1:]]


def test_a_file_that_cannot_be_read_is_an_error_of_its_own(tmp_path):
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.4 and no more")
    (tmp_path / "b.png").symlink_to("nowhere")
    (tmp_path / "c.png").write_bytes(picture(0))
    (_, damaged), (_, missing), (_, call) = folder(tmp_path).calls(done=())
    assert "cannot be read" in str(damaged) and "No such file" in str(missing)
    image, question = call.requests[0].messages[0].parts
    assert (image.data, question) == (picture(0), "Why?")


def test_the_digests_that_results_store_never_change(tmp_path):
    (tmp_path / "a.png").write_bytes(b"12345")
    pictures = folder(tmp_path, body={"max_tokens": 9})
    [(item, _)] = read(tmp_path, line("a").encode())
    assert (pictures.job_v1, pictures.items[0].digest_v1, item.digest_v1) == (
        "0b9f27b7bfbb1b47a46b1d717bf2c657",
        "ef2d127de37b942baad06145e54b0c61",
        "6b64e87df43001d61e612d7b9ef5ac7a",
    )
    assert (pictures.job, pictures.digest_of(pictures.items[0]), item.digest) == (
        "c42290eae9d220f04d33eb0fb8527f23",
        "5994471abb01112afcc18159f6cc74b4",
        "6b64e87df43001d61e612d7b9ef5ac7a",
    )


def test_clips_count_by_content_or_else_by_name_unless_the_model_takes_none(tmp_path):
    files = {"a.png": sound(0, 0.1), "b.mov": b"", "c": picture(0)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    source = folder(tmp_path)

    def kinds():
        return [call.requests[0].messages[0].parts[0].kind for _, call in source.calls(done=())]

    assert kinds() == ["audio", "video", "image"]
    assert source.keep(("image", "video")) == ["a.png"]
    assert kinds() == ["video", "image"] and len(source.items) == 2
    with pytest.raises(InvalidRequestError, match="takes no video, only text;"):
        source.keep(())


def test_an_option_of_one_endpoint_fails_only_the_other_s_lines(tmp_path):
    completion = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "x"}}
    chat = {"custom_id": "b", "body": {"messages": [{"role": "user", "content": "x"}]}}
    (tmp_path / "in").write_text(f"{json.dumps(completion)}\n{json.dumps(chat)}")
    calls = RequestFile(tmp_path / "in", {"logprobs": 3}).calls(done=())
    assert [isinstance(call, InvalidRequestError) for _, call in calls] == [False, True]
