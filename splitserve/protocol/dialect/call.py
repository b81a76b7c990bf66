"""One body once it is read, and the options that every dialect takes under the same names."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splitserve.protocol.dialect.fields import Fields, Int32
from splitserve.protocol.dialect.sampling import Constraints, read_sampling
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Message, Request

Body = bytes | bytearray


class Call(Struct, frozen=True, kw_only=True):
    """What to generate, and how its answer is to be written."""

    requests: tuple[Request, ...]  # one for each prompt
    stream: bool = False
    # A writer may make the requests ask for these too, so note whether the caller did.
    token_ids: bool = False
    prompt_logprobs: bool = False
    tokens_as_ids: bool = False  # log-probabilities name a token `token_id:N`
    # Chat completions and completions:
    chat: bool = True
    include_usage: bool = False
    echo: bool = False
    prompt_only: bool = False  # `max_tokens: 0`; one token is generated and left out
    functions: bool = False  # the tools came under their older name, and so goes the call
    # Responses:
    repeated: dict[str, Any] = {}  # fields of the body that the answer has too


def conversation(messages: tuple[Message, ...], body: Fields) -> Request:
    """The messages, with the options of the template and the media."""
    return Request(
        messages=messages,
        add_generation_prompt=body.take("add_generation_prompt", bool),
        continue_final_message=body.take("continue_final_message", bool, False),
        chat_template_kwargs=body.free_form("chat_template_kwargs", default={}),
        mm_processor_kwargs=body.free_form("mm_processor_kwargs", default={}),
    )


def with_options(
    request: Request, body: Fields, logprobs: int | None, constraints: Constraints
) -> Request:
    return replace(
        request,
        sampling=read_sampling(body, logprobs, constraints),
        add_special_tokens=body.take("add_special_tokens", bool),
        model=body.take("model", str) or None,
        priority=body.take("priority", Int32, 0),
        cache_salt=body.take("cache_salt", str, ""),
        return_token_ids=body.take("return_token_ids", bool, False),
        return_digests=body.take("return_digests", bool, False),
    )


def call_for_one_answer(request: Request, body: Fields) -> Call:
    """For a dialect whose answer has no choices and no scores of the prompt."""
    for name, given in (
        ("n", request.sampling.n not in (None, 1)),
        ("prompt_logprobs", request.sampling.prompt_logprobs is not None),
    ):
        if given:
            raise InvalidRequestError(f"{name} is not supported here; use /v1/chat/completions.")
    return Call(
        requests=(replace(request, parse_reasoning=True),),
        stream=body.take("stream", bool, False),
        token_ids=request.return_token_ids,
    )
