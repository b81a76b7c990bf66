"""OpenAI request bodies, read into records. What would be ignored wrongly is refused by name."""

import sys
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format.fields import Fields, Int32, convert
from splitserve.protocol.openai_format.messages import read_messages
from splitserve.protocol.openai_format.sampling import read_sampling
from splitserve.protocol.records import Request
from splitserve.protocol.strict_json import read_object

# docs/api.md publishes both tables.
HARMLESS = (
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "documents": [],
    "echo": False,
    "length_penalty": 1,
    "logits_processors": [],
    "modalities": ["text"],
    "reasoning_effort": "none",
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}

Body = bytes | bytearray


class Call(Struct, frozen=True, kw_only=True):
    """One body: what to generate, and how its answer is to be written."""

    chat: bool
    requests: tuple[Request, ...]  # one for each prompt
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    prompt_only: bool = False  # `max_tokens: 0`; one token is generated and left out
    # Echo makes the requests ask for these too, so note whether the caller did.
    token_ids: bool = False
    prompt_logprobs: bool = False
    tokens_as_ids: bool = False  # log-probabilities name a token `token_id:N`


def parse_chat(body: Body, ignore_tools: bool = False) -> Call:
    fields = Fields(read_object(body, "The body"))
    _refuse_tools(fields, ignore_tools)
    wanted, alternatives = fields.take("logprobs", bool), fields.take("top_logprobs", Int32, 0)
    if alternatives and not wanted:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    request = _with_options(_conversation(fields), fields, alternatives if wanted else None)
    call = _call(fields, request, chat=True)
    fields.finish(HARMLESS, NEUTRAL)
    return call


def parse_completion(body: Body, most_answers: int = sys.maxsize) -> Call:
    """`most_answers` is the queue's depth: a list that asks for more would never get in."""
    fields = Fields(read_object(body, "The body"))
    prompt = fields.require("prompt", str | list)
    logprobs = fields.take("logprobs", Int32 | bool)
    if isinstance(logprobs, bool):  # the chat form of the field
        logprobs = 0 if logprobs else None
    request = _with_options(Request(), fields, logprobs)
    call = _call(fields, request, chat=False)
    if fields.take("echo", bool):
        call, request = _with_echo(call, request)
    neutral = {"best_of": request.sampling.n or 1, "tools": [], "tool_choice": "none"}
    fields.finish(HARMLESS, NEUTRAL | neutral)
    prompts = _prompts(prompt, max(request.choices, 1), most_answers)
    return replace(call, requests=tuple(replace(request, **each) for each in prompts))


def parse_tokenize(body: Body, ignore_tools: bool = False) -> Request:
    fields = Fields(read_object(body, "The body"))
    _refuse_tools(fields, ignore_tools)
    chat = "prompt" not in fields
    request = _conversation(fields) if chat else Request(prompt=fields.take("prompt", str))
    request = replace(
        request,
        model=fields.take("model", str) or None,
        add_special_tokens=fields.take("add_special_tokens", bool),
    )
    fields.finish(HARMLESS, {"return_token_strs": False})
    return request


def parse_detokenize(body: Body) -> tuple[int, ...]:
    fields = Fields(read_object(body, "The body"))
    tokens: tuple[int, ...] = fields.require("tokens", tuple[Int32, ...])
    fields.finish(("model",))
    return tokens


def _conversation(fields: Fields) -> Request:
    return Request(
        messages=read_messages(fields),
        add_generation_prompt=fields.take("add_generation_prompt", bool),
        continue_final_message=fields.take("continue_final_message", bool, False),
        chat_template_kwargs=fields.free_form("chat_template_kwargs", default={}),
        mm_processor_kwargs=fields.free_form("mm_processor_kwargs", default={}),
    )


def _prompts(prompt: str | list[Any], n: int, most_answers: int) -> list[dict[str, Any]]:
    """A string, token ids, or a list of either, as fields of `Request`."""
    if prompt == []:
        raise InvalidRequestError("prompt is an empty list; send text or token ids.")
    several = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    if several and len(prompt) * n > most_answers:
        raise InvalidRequestError(
            f"prompt asks for {len(prompt) * n} answers and the queue holds {most_answers}; "
            "send fewer or raise --max-queued-requests."
        )
    prompts = [
        convert(item, str | tuple[Int32, ...], f"prompt[{i}]" if several else "prompt")
        for i, item in enumerate(prompt if several else [prompt])
    ]
    return [{"prompt" if isinstance(item, str) else "prompt_token_ids": item} for item in prompts]


def _with_options(request: Request, fields: Fields, logprobs: int | None) -> Request:
    to_score = fields.take("score_token_ids", tuple[tuple[Int32, ...], ...])
    if to_score == ():
        raise InvalidRequestError("score_token_ids is empty; send a list of ids for each answer.")
    return replace(
        request,
        sampling=read_sampling(fields, 0 if to_score and logprobs is None else logprobs),
        score_token_ids=to_score or (),
        add_special_tokens=fields.take("add_special_tokens", bool),
        model=fields.take("model", str) or None,
        priority=fields.take("priority", Int32, 0),
        cache_salt=fields.take("cache_salt", str, ""),
        return_token_ids=fields.take("return_token_ids", bool, False),
        return_digests=fields.take("return_digests", bool, False),
    )


def _call(fields: Fields, request: Request, *, chat: bool) -> Call:
    options = fields.child("stream_options")
    include_usage = options.take("include_usage", bool, False)
    options.finish(("continuous_usage_stats", "include_obfuscation"))
    return Call(
        chat=chat,
        requests=(request,),
        stream=fields.take("stream", bool, False),
        include_usage=include_usage,
        token_ids=request.return_token_ids,
        prompt_logprobs=request.sampling.prompt_logprobs is not None,
        tokens_as_ids=fields.take("return_tokens_as_token_ids", bool, False),
    )


def _with_echo(call: Call, request: Request) -> tuple[Call, Request]:
    sampling = request.sampling
    prompt_only = sampling.max_tokens == 0
    if prompt_only:
        sampling = replace(sampling, max_tokens=1)
    if sampling.prompt_logprobs is None:
        sampling = replace(sampling, prompt_logprobs=sampling.logprobs)
    return (
        replace(call, echo=True, prompt_only=prompt_only),
        replace(request, sampling=sampling, return_token_ids=True),
    )


def _refuse_tools(fields: Fields, ignore_tools: bool) -> None:
    for offer, demand in (("tools", "tool_choice"), ("functions", "function_call")):
        offered = fields.take(offer, list)
        choice = fields.take(demand, str | dict, "auto")
        if choice not in ("auto", "none"):
            raise InvalidRequestError(
                f"{demand} demands a tool call, which is not supported; send 'none' or 'auto'."
            )
        if offered and choice == "auto" and not ignore_tools:
            raise InvalidRequestError(
                f"{offer} is not supported; leave it out, or start the server with --ignore-tools."
            )
