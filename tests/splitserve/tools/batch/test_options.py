import json

import pytest

from splitserve.protocol.errors import InvalidRequestError
from splitserve.tools.batch.options import read_options

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}, "größe": {}}}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "saved.json").write_text(text, encoding)
        return tmp_path / "saved.json"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_in_a_file_is_the_body_as_typed(saved, encoding):
    body = '{\r\n"stop": "Grüße"\r\n}\r\n'
    assert read_options(f"@{saved(body, encoding)}", None) == {"stop": "Grüße"}
    assert read_options(body, None) == {"stop": "Grüße"}


def test_a_whole_number_in_a_file_may_have_a_point(saved):
    path = saved('{"max_tokens": 200.0}')
    assert json.dumps(read_options(f"@{path}", None)) == '{"max_tokens": 200}'
    assert json.dumps(read_options('{"temperature": 1.0}', None)) == '{"temperature": 1.0}'


@pytest.mark.parametrize(
    "content",
    [
        SCHEMA,
        {"name": "a", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ],
)
def test_a_schema_may_be_bare_or_in_openais_wrappers(saved, content):
    options = read_options("{}", saved(json.dumps(content)))
    assert json.loads(options["response_format"]["json_schema"]["schema"]) == SCHEMA


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"total": 12.5}', "no JSON Schema"),
        ('{\n"type": "object",\n}', r'saved.json is not JSON .*"object",\\n}'),
        ("```json\n{}\n```", "not JSON .*```json"),
        ("\n", "is empty"),
        ("[]", "not a JSON object"),
        ('{"const": "é"}', "not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_file_that_holds_no_schema_is_refused(saved, text, named):
    with pytest.raises(InvalidRequestError, match=named):
        read_options("{}", saved(text, "cp1252"))


def test_two_schemas_are_refused(saved):
    with pytest.raises(InvalidRequestError, match="give one"):
        read_options('{"response_format": {"type": "json_object"}}', saved(json.dumps(SCHEMA)))
