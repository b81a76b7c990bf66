import base64
import json
import random

import msgspec
import pytest

from splitserve import InvalidRequestError
from splitserve.protocol import long_strings
from splitserve.protocol.long_strings import LongStrings
from splitserve.protocol.strict_json import read_object

RUN = base64.b64encode(random.Random(0).randbytes(300)).decode()


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(long_strings, "_SLICE", 32)


def test_the_parser_sees_little_of_a_large_file():
    text = json.dumps({"url": "data:;base64," + RUN * 20_000}).encode()
    assert len(LongStrings().lift(text)) < 2**19 < len(text) / 10
    assert read_object(bytearray(text), "It") == json.loads(text)


@pytest.mark.parametrize("before", ["", "\n", "\\", '"', "é", "🙂", "#"])
@pytest.mark.parametrize("ascii_only", [False, True])
def test_values_are_the_same_wherever_the_slices_fall(short_slices, before, ascii_only):
    value = {"a": [before + RUN, {RUN: f"{RUN}{before}{RUN} {RUN[:70]}"}], "b": 1.5}
    for shift in range(32):
        text = b" " * shift + json.dumps(value, ensure_ascii=ascii_only).encode()
        assert len(LongStrings().lift(text)) < len(text) / 2
        assert read_object(text, "It") == value


@pytest.mark.parametrize("text", [f'{{"a": "{RUN}", "b": "{RUN}" "c"}}', f'{{"a": "{RUN}'])
def test_a_fault_is_reported_as_in_the_whole_text(short_slices, text):
    with pytest.raises(msgspec.DecodeError) as expected:
        msgspec.json.decode(text)
    with pytest.raises(InvalidRequestError) as caught:
        read_object(text.encode(), "It")
    assert str(expected.value) in str(caught.value)


def test_base64_outside_a_string_is_refused(short_slices):
    with pytest.raises(InvalidRequestError, match="not valid JSON"):
        read_object(f'{{"a": 1{RUN}}}'.encode(), "It")
