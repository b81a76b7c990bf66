"""The fields of a body that choose tokens, under all their names."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

from splitserve.protocol.dialect.fields import Fields, Int32, Int64, convert
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Sampling, StructuredOutputs
from splitserve.protocol.strict_json import FEW_VALUES

_PLAIN: dict[str, Any] = {
    "n": Int32,
    "min_tokens": Int32,
    "temperature": float,
    "top_k": Int32,
    "top_p": float,
    "min_p": float,
    "seed": Int64,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "bad_words": tuple[str, ...],
    "stop_token_ids": tuple[Int32, ...],
    "ignore_eos": bool,
    "include_stop_str_in_output": bool,
    "skip_special_tokens": bool,
    "prompt_logprobs": Int32,
    "allowed_token_ids": tuple[Int32, ...],
}
_ANY_OBJECT = StructuredOutputs(json_schema='{"type":"object"}')

Constraints = Mapping[str, StructuredOutputs | None]  # by the field that asks for each


def read_sampling(body: Fields, logprobs: int | None, constraints: Constraints) -> Sampling:
    """`constraints` are those that only the body's own dialect has a field for."""
    options = {name: body.take(name, kind) for name, kind in _PLAIN.items() if name in body}
    stop = body.take("stop", str | tuple[str, ...]) or ()
    extra = body.child("vllm_xargs")
    ngram_alias = extra.take("no_repeat_ngram_size", Int32)
    extra.finish()
    return Sampling(
        **options,
        logit_bias=_logit_bias(body),
        # The newer name wins, as in vLLM: some clients send both.
        max_tokens=body.take("max_completion_tokens", Int32, body.take("max_tokens", Int32)),
        no_repeat_ngram_size=body.take("no_repeat_ngram_size", Int32, ngram_alias),
        stop=(stop,) if isinstance(stop, str) else stop,
        structured_outputs=_constraint(body, constraints),
        logprobs=logprobs,
    )


def read_format(form: Fields, holder: str | None = None) -> StructuredOutputs | None:
    """What an answer is to be. A schema is in the field `holder`, or else beside the type."""
    kind = form.require("type", Literal["text", "json_object", "json_schema"])
    constraint = _ANY_OBJECT if kind == "json_object" else None
    if kind == "json_schema":
        described = form.child(holder) if holder else form
        constraint = _schema(described, "schema")
        for label in ("name", "description", "strict"):
            described.take(label, object)
        described.finish()
    form.finish()
    return constraint


def _logit_bias(body: Fields) -> dict[int, float]:
    """It may name every token, so it is converted in slices, between which streams run."""
    entries = iter(body.take("logit_bias", dict, {}).items())
    bias: dict[int, float] = {}
    while some := dict(islice(entries, FEW_VALUES)):
        bias |= convert(some, dict[Int32, float], "logit_bias")
    return bias


def _constraint(body: Fields, own: Constraints) -> StructuredOutputs | None:
    structured = body.child("structured_outputs")
    found = {**own, **_constraints(body, "guided_"), **_constraints(structured, "")}
    if structured.take("json_object", bool):
        found["structured_outputs.json_object"] = _ANY_OBJECT
    structured.finish()
    if "response_format" in body:
        found["response_format"] = read_format(body.child("response_format"), "json_schema")
    found = {name: constraint for name, constraint in found.items() if constraint}
    if len(set(found.values())) > 1:
        raise InvalidRequestError(f"{' and '.join(found)} each constrain the answer; send one.")
    return next(iter(found.values()), None)


def _constraints(fields: Fields, prefix: str) -> dict[str, StructuredOutputs]:
    found = {}
    if (name := f"{prefix}json") in fields:
        found[fields.path(name)] = _schema(fields, name)
    if (name := f"{prefix}regex") in fields:
        found[fields.path(name)] = StructuredOutputs(regex=fields.take(name, str))
    if (name := f"{prefix}choice") in fields:
        if not (choice := fields.take(name, tuple[str, ...])):
            raise InvalidRequestError(f"{fields.path(name)} is empty; list at least one answer.")
        found[fields.path(name)] = StructuredOutputs(choice=choice)
    return found


def _schema(fields: Fields, name: str) -> StructuredOutputs:
    return StructuredOutputs(json_schema=fields.json_text(name, required=True))
