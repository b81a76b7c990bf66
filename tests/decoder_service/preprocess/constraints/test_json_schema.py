"""Each rewrite allows an ordinary value, and nothing that the original schema forbids."""

import enum
import ipaddress
import json
import uuid
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter

from decoder_service.tokenizer.grammar import MOST_OPTIONAL_PROPERTIES, GrammarError
from tests.support.grammars import allows, random_answers


class Side(enum.StrEnum):
    LEFT = "left"
    RIGHT = "right"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf", "bud"] = "leaf"


class Branch(BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    next: "Annotated[Leaf | Branch, Field(discriminator='kind')] | None" = None


class Oak(BaseModel, extra="forbid"):
    kind: Literal["tree"] = "tree"
    species: Literal["oak"] = "oak"


class Elm(BaseModel, extra="forbid"):
    kind: Literal["tree"] = "tree"
    species: Literal["elm"] = "elm"


Tree = Annotated[Oak | Elm, Field(discriminator="species")]
AN_ID = "0b7e3f52-9c1d-4a6e-8f20-5d4c3b2a1908"


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (dict[Side, bool], {"right": True}),
        (dict[Literal["a", "b"], bool], {"a": True, "b": False}),
        (dict[uuid.UUID, bool], {AN_ID: True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
        (Annotated[Leaf | Branch, Field(discriminator="kind")], {"kind": "bud"}),
        (Branch, {"next": {"kind": "branch", "next": {"kind": "leaf"}}}),
        (Annotated[Leaf | Tree, Field(discriminator="kind")], {"kind": "tree", "species": "elm"}),
        (Annotated[int, Field(ge=-(2**63), le=2**64)], -(10**15)),
        (Path, "/srv/a file.txt"),
        (bytes, "any text"),
        (pydantic.SecretStr, "hunter2"),
        (pydantic.UUID4, AN_ID),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.Base64UrlBytes, "a_k="),
        (pydantic.IPvAnyAddress, "2001:db8::1"),
        (pydantic.IPvAnyInterface, "192.0.2.7/24"),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (ipaddress.IPv6Network, "2001:db8::/32"),
        (Fraction, "-3/4"),
    ],
    ids=lambda each: str(each)[-30:],
)
def test_pydantic_reads_every_answer_to_its_schema(kind, value):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    schema = schema["anyOf"][1] if kind is Fraction else schema  # as a string
    assert allows(schema, value)
    for answer in random_answers(schema):
        adapter.validate_json(answer)


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def record(names, **more):
    flag = {"type": "boolean"}
    return {"type": "object", "propertyNames": names, "additionalProperties": flag, **more}


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string(DECIMAL + r"\d*\.?\d*$"), "-12.50", "."),
        (string(DECIMAL + r"\d*\.?\d{0,2}0*$"), "12.55", "1.234"),
        (string(DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)"), "1.25", "12.25"),
        (string(DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), "123.45", "1234"),
        (string(EMAIL, format="email"), "a.b@example.org", "a..b@example.org"),
        (string(DURATION, format="duration"), "P1DT2H", "PT"),
        (string(r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d)?$", format="time"), "09:30", "24:00"),
        (string(r"^(?=.*[A-Z)])(?=.*(\d|#))[a-zA-Z\d]{4,6}$"), "abC1", "abc1"),
        (string("^x.*", format="starts_with", maxLength=5), "xy", "yx"),
        (string("^2", format="date"), "2024-02-28", "2024"),
        (
            {"type": "string", "format": "ends_with", "allOf": [string("^a"), string("b$")]},
            "ab",
            "a",
        ),
        (record({"type": "string"}), {"any": True}, {"any": 1}),
        (record({"type": "string", "enum": ["a", "b"]}, required=["b"]), {"b": True}, {"a": True}),
        (record(string("^[0-9]+$")), {"12": True}, {"x": True}),
        ({"type": "object", "properties": {"a": {"not": {}}}, "maxItems": 0}, {}, {"a": 1}),
        ({"type": "array", "items": {"const": 1}, "uniqueItems": False}, [1, 1], [2]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 1.5, "1.5"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 17 * 10**17, 2**63),
    ],
    ids=lambda each: str(each)[-20:],
)
def test_every_answer_fits_the_schema_as_it_was_written(schema, good, bad):
    assert allows(schema, good) and not allows(schema, bad)
    for answer in random_answers(schema):
        Draft202012Validator(schema).validate(json.loads(answer))


def test_a_tag_stays_optional_where_its_model_is_no_arm_of_a_union():
    pair = TypeAdapter(tuple[Leaf, Annotated[Leaf | Branch, Field(discriminator="kind")]])
    assert allows(pair.json_schema(), [{}, {"kind": "leaf"}])
    assert not allows(pair.json_schema(), [{}, {}])


def tagged(tag, **more):
    return {"type": "object", "properties": {"kind": {"const": tag}}, **more}


@pytest.mark.parametrize(
    ("first", "pointer", "value"),
    [
        ({"oneOf": [tagged("a"), tagged("b")]}, "oneOf/1", {"kind": "b"}),
        (record({"enum": ["kind"]}), "additionalProperties", True),
        (record({"enum": ["kind"]}), "propertyNames", "kind"),
    ],
)
def test_a_pointer_into_a_rewritten_keyword_keeps_its_meaning(first, pointer, value):
    second = {"$ref": f"#/properties/first/{pointer}"}
    schema = {"type": "object", "properties": {"first": first, "second": second}}
    assert allows(schema, {"second": value}) and not allows(schema, {"second": 7})


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [tagged(tag, type=["object", "null"]) for tag in "ab"]}, "oneOf"),
        (string("^/", format="json-pointer"), "json-pointer"),
    ],
)
def test_what_a_rewrite_would_loosen_is_refused_by_name(schema, keyword):
    with pytest.raises(GrammarError, match=keyword):
        allows(schema, None)


def test_values_and_property_names_are_not_taken_for_keywords():
    value = {"format": "path", "uniqueItems": False}
    assert allows(
        {"type": "object", "properties": {"propertyNames": {"const": value}}},
        {"propertyNames": value},
    )


def test_optional_properties_work_up_to_their_limit():
    def wide(count):
        return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}

    assert allows(wide(MOST_OPTIONAL_PROPERTIES), {"p0": None, "p2000": None})
    with pytest.raises(GrammarError, match="2049 optional properties in a row, and the limit is"):
        allows(wide(MOST_OPTIONAL_PROPERTIES + 1), {})
