"""Takes a schema apart into *arms*: schemas of one type each, with no reference or union on top.

llguidance has accepted the schema, so its keywords are well formed and no `oneOf` overlaps.
"""

from itertools import product
from typing import Any, NamedTuple

from decoder_service.preprocess.constraints.json_schema import Schema, referred
from decoder_service.tokenizer.grammar import GrammarError

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
_ABOUT_KEYS = ("properties", "patternProperties", "additionalProperties")
_ABOUT_ITEMS = ("prefixItems", "items", "additionalItems")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
    "array": (*_ABOUT_ITEMS, "minItems", "maxItems"),
    "object": (*_ABOUT_KEYS, "required", "minProperties", "maxProperties"),
}
_PYTHON_TYPES = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


class Member(NamedTuple):
    key: str
    schema: Any
    required: bool


def arms_of(schema: Any, definitions: Schema) -> list[Schema]:
    """A value fits the schema if it fits one of them. An arm's `pattern` is a list of them."""
    if isinstance(schema, bool):
        return _own_arms({}) if schema else []
    conditions = [arms_of(part, definitions) for part in schema.get("allOf", ())]
    if "$ref" in schema:
        conditions.append(arms_of(definitions[referred(schema)], definitions))
    for union in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
        conditions.append([arm for part in union for arm in arms_of(part, definitions)])
    arms = _own_arms(schema)
    for others in conditions:
        arms = [arm for pair in product(arms, others) if (arm := _both(*pair))]
    return arms


def members_of(arm: Schema) -> tuple[list[Member], Any]:
    """An object's named properties, and the schema of all others. False: it has no others."""
    refuse(arm, "enum", "patternProperties", "minProperties", "maxProperties")
    properties, required = arm.get("properties", {}), arm.get("required", ())
    unnamed = dict.fromkeys(required, arm.get("additionalProperties", True))
    members = [
        Member(key, properties.get(key, unnamed.get(key)), key in unnamed)
        for key in properties | unnamed
    ]
    return members, arm.get("additionalProperties", "properties" not in arm)


def refuse(arm: Schema, *keywords: str) -> None:
    for keyword in filter(arm.__contains__, keywords):
        raise GrammarError(
            f"this model's format for calls cannot hold `{keyword}` in an {arm['type']}; "
            "leave it out"
        )


def _own_arms(schema: Schema) -> list[Schema]:
    types = schema.get("type", [name for name in _KEYWORDS if name != "integer"])
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is not None:  # JSON Schema counts 1.0 as an integer
        values = [int(it) if isinstance(it, float) and it.is_integer() else it for it in values]
    arms = []
    for name in [types] if isinstance(types, str) else types:
        arm = {"type": name} | {key: schema[key] for key in _KEYWORDS[name] if key in schema}
        if "pattern" in arm:
            arm["pattern"] = [arm["pattern"]]
        if values is not None:
            arm["enum"] = [value for value in values if type(value) in _PYTHON_TYPES[name]]
        if arm.get("enum") != []:
            arms.append(arm)
    return arms


def _both(first: Schema, second: Schema) -> Schema | None:
    """The arm of the values that fit both, if there are any."""
    types = {first["type"], second["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    arm = first | second | {"type": min(types)}
    for family in (_ABOUT_KEYS, _ABOUT_ITEMS):  # within one, each keyword bears on the others
        ours, theirs = ({key: it[key] for key in family if key in it} for it in (first, second))
        if ours and theirs and ours != theirs and {*ours, *theirs} != {"properties"}:
            raise _two_of(max(ours | theirs, key=family.index))
    for key in [
        key for key in first if key != "type" and second.get(key, first[key]) != first[key]
    ]:
        arm[key] = _stricter(key, first[key], second[key])
    return None if arm.get("enum") == [] else arm


def _stricter(keyword: str, first: Any, second: Any) -> Any:
    if keyword in ("pattern", "required"):
        return first + second
    if keyword == "enum":
        return [value for value in first if value in second]
    if keyword == "properties":
        twice = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        return first | second | twice
    if keyword.startswith(("min", "exclusiveMin")):
        return max(first, second)
    if keyword.startswith(("max", "exclusiveMax")):
        return min(first, second)
    raise _two_of(keyword)


def _two_of(keyword: str) -> GrammarError:
    return GrammarError(
        f"this model's format for calls cannot combine `{keyword}` with an `allOf`, a `$ref` or a "
        "union beside it; write them as one schema"
    )
