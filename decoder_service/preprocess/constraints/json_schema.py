"""Rewrites what pydantic and zod put in a schema, and llguidance lacks, in terms that it has.

A rewrite may allow less than the original, and never more. What cannot be rewritten stays as it
is, so that llguidance refuses it by name.
"""

import json
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any, TypeVar
from urllib.parse import unquote

from decoder_service.preprocess.constraints import strings
from decoder_service.tokenizer.grammar import MOST_OPTIONAL_PROPERTIES, GrammarError

Schema = dict[str, Any]
T = TypeVar("T", str, list[Any], Schema)

_HOLD_SCHEMAS = ("additionalProperties", "additionalItems", "items", "prefixItems")
_UNIONS = ("oneOf", "anyOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_MOVED = {"oneOf", "additionalProperties", "propertyNames"}  # by a rewrite
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float64, and makes an int64 of it


def rewrite_schema(root: Any) -> Any:
    """In place."""
    for schema, document in list(_walk(root)):
        _pin_target(schema, document)
    for schema, document in _walk(root):
        _rewrite(schema, document)
    return root


def gather_definitions(root: Schema) -> Schema:
    """Takes all that `$ref` leads to out of a schema, in place, so that its parts can stand alone.

    Every reference then names an entry of the result, as if that were the schema's `$defs`.
    """
    schemas = [(schema, _target(schema, document)) for schema, document in _walk(root)]
    keys: dict[int, str] = {}
    definitions = {}
    for schema, target in schemas:
        for keyword in ("$defs", "definitions", "$id"):
            schema.pop(keyword, None)
        if target is not None:
            key = keys.setdefault(id(target), str(len(keys)))
            schema["$ref"], definitions[key] = f"#/$defs/{key}", target
        elif "$ref" in schema:
            raise GrammarError("a `$ref` must be a pointer within the schema, such as `#/$defs/A`")
    return definitions


def referred(schema: Schema) -> str:
    """The key, among the gathered definitions, of what a schema refers to."""
    return str(schema["$ref"]).removeprefix("#/$defs/")


def with_definitions(schema: Schema, definitions: Schema) -> Schema:
    """A part of a schema, with those of the gathered definitions that it needs."""
    reached = (inner for inner, _ in _walk({**schema, "$defs": definitions}))
    keys = [referred(inner) for inner in reached if "$ref" in inner]
    return {**schema, "$defs": {key: definitions[key] for key in keys}}


def _walk(root: Any) -> Iterator[tuple[Schema, Schema]]:
    """It follows references as llguidance will, so unused definitions do not count."""
    seen: dict[int, Schema] = {}
    pending = [(root, root)]
    while pending:
        schema, document = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            document = schema if "$id" in schema else document
            yield schema, document
            pending += ((inner, document) for inner in _subschemas(schema, document))


def _pin_target(schema: Schema, document: Schema) -> None:
    """A pointer through a keyword that a rewrite moves becomes one to a definition."""
    moves = not _MOVED.isdisjoint(_get(schema, "$ref", str).split("/"))
    target = _target(schema, document) if moves else None
    if target is not None and isinstance(document.get("$defs", {}), dict):
        schema["$ref"] = _define(target, document)


def _rewrite(schema: Schema, document: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("not") == {}:  # zod's `never`
        del schema["not"]
        _require_all(schema, [False])
    _rewrite_bounds(schema)
    _rewrite_string(schema)
    if "propertyNames" in schema:
        _rewrite_property_names(schema, document)
    if "oneOf" in schema:
        _rewrite_tagged_union(schema, document)
    _check_width(schema)


def _subschemas(schema: Schema, document: Schema) -> Iterator[Any]:
    yield _target(schema, document)
    for keyword in (*_HOLD_SCHEMAS, *_UNIONS, "allOf"):
        yield from _get(schema, keyword, list) or [schema.get(keyword)]
    for keyword in ("properties", "patternProperties"):
        yield from _get(schema, keyword, dict).values()


def _rewrite_bounds(schema: Schema) -> None:
    """Those of a type, such as zod's `float64`, or an `int64`."""
    for keywords, sign in (("minimum exclusiveMinimum", -1), ("maximum exclusiveMaximum", 1)):
        for keyword in keywords.split():
            bound = schema.get(keyword)
            if isinstance(bound, int | float) and sign * bound > _LARGEST_BOUND:
                schema[keyword] = sign * _LARGEST_BOUND


def _rewrite_string(schema: Schema) -> None:
    pattern, name = _get(schema, "pattern", str), _get(schema, "format", str)
    parts = [_get(part, "pattern", str) for part in _get(schema, "allOf", list)]
    if name and (pattern or any(parts)) and strings.only_names_pattern(name, pattern):
        del schema["format"]
    elif name in strings.FORMATS:
        del schema["format"]
        _require_all(schema, [{"pattern": f"^(?:{strings.FORMATS[name]})$"}])
    if pattern:
        schema["pattern"], *others = strings.without_look_ahead(pattern)
        _require_all(schema, [{"pattern": other} for other in others])


def _rewrite_property_names(schema: Schema, document: Schema) -> None:
    rule = _resolve(schema["propertyNames"], document)
    if not isinstance(rule, dict) or rule.get("type", "string") != "string":
        return
    rule = {key: value for key, value in rule.items() if key not in {*_ANNOTATIONS, "type"}}
    if rule and ("properties" in schema or "patternProperties" in schema):
        return
    value = schema.get("additionalProperties", True)
    if rule.keys() in ({"enum"}, {"const"}):
        names = [name for name in _constants(rule) if isinstance(name, str)]
        schema.update(properties=dict.fromkeys(names, value), additionalProperties=False)
    elif rule:
        if (pattern := strings.as_one_pattern(rule)) is None:
            return
        schema.update(patternProperties={pattern: value}, additionalProperties=False)
    del schema["propertyNames"]


def _rewrite_tagged_union(schema: Schema, document: Schema) -> None:
    """Once each arm must write its tag, no value fits two arms, and `oneOf` is `anyOf`."""
    arms = _get(schema, "oneOf", list)
    if not arms or "anyOf" in schema or not isinstance(document.get("$defs", {}), dict):
        return
    for name in _get(next(_leaves(arms[0], document)), "properties", dict):
        tags = [_tags(arm, name, document) for arm in arms]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            schema["anyOf"] = [_with_tag(arm, name, document) for arm in schema.pop("oneOf")]
            schema.pop("discriminator", None)  # beside it, llguidance refuses a recursive arm
            return


def _leaves(arm: Any, document: Schema) -> Iterator[Any]:
    """An arm, or the arms of an arm that is a union itself."""
    arm = _resolve(arm, document)
    if keyword := _union_keyword(arm):
        for inner in arm[keyword]:
            yield from _leaves(inner, document)
    else:
        yield arm


def _tags(arm: Any, name: str, document: Schema) -> set[str]:
    """The values that an arm allows for a property. Empty unless an object lists them."""
    leaves = list(_leaves(arm, document))
    if any(isinstance(leaf, dict) and leaf.get("type", "object") != "object" for leaf in leaves):
        return set()
    fields = (_get(leaf, "properties", dict).get(name) for leaf in leaves)
    lists = [_constants(_resolve(field, document)) for field in fields]
    values = [value for each in lists for value in each]
    listed = all(lists) and all(isinstance(value, str | int) for value in values)
    return set(map(json.dumps, values)) if listed else set()


def _with_tag(arm: Schema, name: str, document: Schema) -> Schema:
    """A copy, since the original may be used elsewhere too."""
    if (target := _resolve(arm, document)) is not arm:
        return {"$ref": _define(_with_tag(target, name, document), document)}
    if keyword := _union_keyword(arm):
        return {**arm, keyword: [_with_tag(inner, name, document) for inner in arm[keyword]]}
    required = _get(arm, "required", list)
    return {"type": "object", **arm, "required": required + [name] * (name not in required)}


def _check_width(schema: Schema) -> None:
    required = {name for name in _get(schema, "required", list) if isinstance(name, str)}
    for is_required, names in groupby(_get(schema, "properties", dict), required.__contains__):
        if not is_required and (width := len(list(names))) > MOST_OPTIONAL_PROPERTIES:
            raise GrammarError(
                f"an object has {width} optional properties in a row, and the limit is "
                f"{MOST_OPTIONAL_PROPERTIES}; require some, or nest them"
            )


def _define(schema: Any, document: Schema) -> str:
    """Adds a definition, and returns the pointer to it."""
    definitions = document.setdefault("$defs", {})
    key = next(key for n in count(len(definitions)) if (key := f"added.{n}") not in definitions)
    definitions[key] = schema
    return f"#/$defs/{key}"


def _target(schema: Schema, document: Schema) -> Any:
    """What `$ref` points to, if it is a JSON pointer into the document."""
    start, *steps = unquote(_get(schema, "$ref", str)).split("/")
    found: Any = document if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _resolve(schema: Any, document: Schema) -> Any:
    """The schema, or the one that it only refers to."""
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
        return _resolve(_target(schema, document), document)
    return schema


def _union_keyword(schema: Any) -> str | None:
    if _get(schema, "properties", dict):
        return None
    return next((keyword for keyword in _UNIONS if _get(schema, keyword, list)), None)


def _constants(schema: Any) -> list[Any]:
    if isinstance(schema, dict) and "const" in schema:
        return [schema["const"]]
    return _get(schema, "enum", list)


def _require_all(schema: Schema, others: list[Any]) -> None:
    if others:
        schema["allOf"] = [*_get(schema, "allOf", list), *others]


def _get(schema: Any, keyword: str, kind: type[T]) -> T:
    """Empty unless it has the right type. Naming a malformed keyword is left to llguidance."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()
