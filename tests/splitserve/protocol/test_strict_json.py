import json
import sys

import pytest

from splitserve import InvalidRequestError
from splitserve.protocol.strict_json import FEW_VALUES, read_object

MANY = b"[" + b"0," * FEW_VALUES + b"0]"


def outcome(value, rest):
    try:
        return repr(read_object(b'{"value": %b, "rest": %b}' % (value, rest), "It")["value"])
    except InvalidRequestError as error:
        return str(error)


@pytest.mark.parametrize(
    "value",
    [
        json.dumps([1, -0.0, 1e-7, 2**70, None, True, {"é": "🙂\n", "": []}]).encode(),
        '{"a": 1, "a": "日本"}'.encode(),
        *(b"NaN", b"1e999", b"9" * 5000, b"01", b"[1,]", b'"\n"', b'"\\ud83d"', b'{"\\udc00": 1}'),
        b"[" * 1500 + b"]" * 1500,
    ],
    ids=range(11),
)
def test_among_many_values_each_is_read_or_refused_as_among_few(value):
    assert outcome(value, MANY) == outcome(value, b"0")


def test_bytes_that_are_not_utf8_are_refused_among_many_values():
    assert "not valid JSON" in outcome(b'"\xff"', MANY)


@pytest.mark.parametrize("value", [b"0", b"NaN"])
def test_many_values_are_built_by_python_code_which_lets_other_threads_run(value):
    def calls(rest):
        events = []
        sys.setprofile(lambda *event: events.append(event))
        try:
            outcome(value, rest)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(MANY) > FEW_VALUES > calls(b"[0]")
