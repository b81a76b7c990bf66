import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format import error_body
from splitserve.protocol.records import ModelInfo
from splitserve.tools.batch import resume
from splitserve.tools.batch.folder import MediaFolder
from splitserve.tools.batch.items import BatchItem
from splitserve.tools.batch.jsonl import RequestFile
from splitserve.tools.batch.results import Origin, ResultFile

ORIGIN = Origin(
    version=2, job="j", input="i", model="m", checkpoint="c", dtype="float32", fingerprint="f"
)
ANSWER = {"choices": [{"finish_reason": "stop", "text": "Grüße\u2028\n"}]}
FAILURE = error_body(InvalidRequestError("No."), None)
VERSION_1 = """\
{"id": "batch_req_1", "custom_id": "a", "response": {"status_code": 200, "request_id": "r", \
"body": {"choices": [{"finish_reason": "length"}]}}, "error": null, "splitserve": {"version": 1, \
"job": "j", "input": "i", "model": "m", "checkpoint": "c", "dtype": "float32", "fingerprint": "f"}}
"""


@pytest.fixture
def path(tmp_path):
    """Results with an answer for `a` and an error for `b`."""
    with ResultFile(tmp_path / "out") as out:
        out.append(BatchItem("a", "i"), ORIGIN, 200, ANSWER)
        out.append(BatchItem("b", "i"), ORIGIN, 400, FAILURE)
    return tmp_path / "out"


def ids(path):
    return [json.loads(line)["custom_id"] for line in path.read_text("utf-8-sig").splitlines()]


def standing(path, job="j", retry_failed=False, max_tokens=None, **digests):
    items = [BatchItem(name, "", digest, max_tokens) for name, digest in digests.items()]
    source = SimpleNamespace(job=job, items=items, digest_of=lambda item: item.digest)
    with ResultFile(path) as out:
        return [r.custom_id for r in resume.standing(out, source, retry_failed=retry_failed)]


def test_a_file_of_version_1_opens(tmp_path):
    (tmp_path / "out").write_text(VERSION_1)
    with ResultFile(tmp_path / "out") as out:
        [result] = out.results
    assert (result.custom_id, result.cut_off) == ("a", True)
    assert result.origin == replace(ORIGIN, version=1)


def resume_released(name, source, tmp_path):
    """The items that stand, and those to redo, in a file that release 0.1.0 wrote."""
    path = shutil.copy(Path(__file__).parent / "version_1" / name, tmp_path)
    with ResultFile(Path(path)) as out:
        results = resume.standing(out, source, retry_failed=False)
    return [result.custom_id for result in results], resume.to_lengthen(results, source)


def test_version_1_compares_a_files_size_and_the_whole_body(tmp_path):
    def resumed(content, max_tokens=1):
        (scan := tmp_path / "a.pgm").write_bytes(b"P5 1 1 255 " + content)
        body = {"max_tokens": max_tokens}
        source = MediaFolder(scan, "Why?", body, dpi=150, detail="auto", out=tmp_path / "out")
        return resume_released("folder.jsonl", source, tmp_path)

    assert resumed(b"a") == resumed(b"z") == (["a.pgm"], set())
    with pytest.raises(InvalidRequestError, match="has changed"):
        resumed(b"longer")
    with pytest.raises(InvalidRequestError, match="--body"):
        resumed(b"a", max_tokens=2)


def test_version_1_compares_a_whole_request(tmp_path):
    def resumed(max_tokens):
        body = {"prompt": "a", "max_tokens": max_tokens}
        line = {"custom_id": "q", "url": "/v1/completions", "body": body}
        (tmp_path / "in").write_text(json.dumps(line))
        return resume_released("requests.jsonl", RequestFile(tmp_path / "in", {}), tmp_path)

    assert resumed(1) == (["q"], set())
    with pytest.raises(InvalidRequestError, match="has changed"):
        resumed(2)


def test_a_file_cut_at_any_byte_keeps_its_whole_lines_and_takes_more(path):
    whole = path.read_bytes()
    for size in [*range(30), *range(30, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with ResultFile(path) as out:
            out.append(BatchItem("c", "i"), ORIGIN, 200, ANSWER)
        kept = ["a", "b"][: whole[: size + 1].count(b"\n")]
        assert ids(path) == [*kept, "c"]


def test_zeros_after_a_power_cut_are_dropped(path):
    path.write_bytes(path.read_bytes() + bytes(100))
    assert standing(path, a="i", b="i") == ids(path) == ["a", "b"]


def test_a_file_saved_again_on_windows_can_be_rewritten(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    path.chmod(0o600)
    with ResultFile(path) as out:
        out.rewrite(reversed(out.results))
        out.append(BatchItem("c", "i"), ORIGIN, 200, ANSWER)
        assert out.first_error() == "b: No."
    assert ids(path) == ["b", "a", "c"]
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("my notes", "Line 1"),
        ('{"custom_id": "a", "body": {}}\n', "Line 1"),
        ('{"id": "batch_req_of_another_tool", "custom_id": "a"}', "Line 1"),
        (VERSION_1[:50] + "\n" + VERSION_1, "Line 1"),
        (VERSION_1.replace('"version": 1', '"version": 3'), "newer"),
    ],
)
def test_any_other_file_is_refused_and_left_alone(path, text, named):
    path.write_text(text)
    with pytest.raises(InvalidRequestError, match=named), ResultFile(path):
        pass
    assert path.read_text() == text


def test_two_batches_cannot_write_one_file(path):
    with ResultFile(path) as out:
        out.rewrite(out.results[:1])
        with pytest.raises(InvalidRequestError, match="Another batch"):
            ResultFile(path)


def test_an_error_stands_until_it_is_retried_or_its_input_changes_or_goes(path):
    assert standing(path, a="i", b="i") == ["a", "b"]
    assert standing(path, retry_failed=True, a="i", b="i") == ["a"]
    assert standing(path, a="i", b="repaired") == ["a"]
    assert standing(path, max_tokens=9, a="i", b="i") == ["a"]
    assert standing(path) == ["a"]


def test_answers_of_another_prompt_or_input_are_not_mixed_in(path):
    with pytest.raises(InvalidRequestError, match="--prompt"):
        standing(path, job="other", a="i")
    with pytest.raises(InvalidRequestError, match="'a' has changed"):
        standing(path, a="other")


def test_weights_dtype_and_quantization_decide_whether_the_model_is_the_same(path):
    upgraded = ModelInfo(
        names=("moved",),
        family="",
        dtype="float32",
        max_model_len=1,
        vocab_size=1,
        media_kinds=(),
        fingerprint="other",
        checkpoint_digest="c",
    )
    with ResultFile(path) as out:
        resume.check_model(out, upgraded)
        for change in (
            {"checkpoint_digest": "other"},
            {"dtype": "bfloat16"},
            {"quantization": "awq"},
        ):
            with pytest.raises(InvalidRequestError, match="another model"):
                resume.check_model(out, replace(upgraded, **change))
        out.append(BatchItem("c", "i"), replace(ORIGIN, quantization="int8"), 200, ANSWER)
        with pytest.raises(InvalidRequestError, match="another model, m in int8"):
            resume.check_model(out, upgraded)
