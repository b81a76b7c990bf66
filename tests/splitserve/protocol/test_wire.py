import math
import re
from pathlib import Path

import pytest

from splitserve import InvalidRequestError, Tool, ToolCall
from splitserve.protocol import records, wire
from splitserve.protocol.records import Image, Message, Reply, Request, Sampling, TokenLogprob
from splitserve.v1 import admin_pb2, inference_pb2

PROTOS = sorted((Path(__file__).parents[3] / "proto").rglob("*.proto"))
MESSAGES = {
    **inference_pb2.DESCRIPTOR.message_types_by_name,
    **admin_pb2.DESCRIPTOR.message_types_by_name,
}


@pytest.mark.parametrize("name", [n for n in MESSAGES if hasattr(records, n) and n != "Media"])
def test_a_record_and_its_message_have_the_same_fields(name):
    assert set(MESSAGES[name].fields_by_name) == set(getattr(records, name).__struct_fields__)


@pytest.mark.parametrize("proto", PROTOS, ids=lambda path: path.name)
def test_every_field_and_call_is_documented(proto):
    lines = ["", *proto.read_text().splitlines()]
    declared = [n for n, line in enumerate(lines) if re.match(r" +rpc | +[^/]+ = \d+;", line)]
    assert declared
    assert [lines[n] for n in declared if "//" not in lines[n - 1] + lines[n]] == []


@pytest.mark.parametrize(
    "sent",
    [
        Request(),
        Request(prompt="", add_generation_prompt=False, priority=-1, model="m", cache_salt="s"),
        Request(prompt_token_ids=(0, 1), return_token_ids=True, return_digests=True),
        Request(messages=(Message("user", ("", Image(b"\0", "low"), Image(url="data:,"))),)),
        Request(messages=(Message("user", (records.Video(b"v", "low"), records.Audio(b"a"))),)),
        Request(chat_template_kwargs={"b": 1, "a": [1.0, None]}, mm_processor_kwargs={"c": True}),
        Request(sampling=Sampling(temperature=0.0, seed=0, logprobs=0, skip_special_tokens=False)),
        Request(sampling=Sampling(top_p=0.1, seed=-(2**63), logit_bias={1: 0.1}, stop=("a", "b"))),
        Request(sampling=Sampling(structured_outputs=records.StructuredOutputs(regex=""))),
        Request(messages=(Message("assistant", (), (ToolCall("1", "f", "{}"),), reasoning="So."),)),
        Request(messages=(Message("tool", (records.Document(b"d"),), tool_call_id="1"),)),
        Request(tools=(Tool("f"), Tool("g", "", "{}")), tool_choice="none", allowed_tools=("g",)),
        Request(parallel_tool_calls=False, reasoning_effort="none", parse_reasoning=True),
        Request(score_token_ids=((0, 1), (), (2,)), add_special_tokens=False),
    ],
)
def test_a_request_arrives_as_it_was_sent(sent):
    data = wire.request_to_proto(sent).SerializeToString()
    arrived = wire.request_from_proto(inference_pb2.GenerateRequest.FromString(data))
    assert (arrived, repr(arrived)) == (sent, repr(sent))  # `==` alone takes 1 for 1.0


@pytest.mark.parametrize("stop_reason", [None, 0, "0"])
def test_a_reply_arrives_as_it_was_sent(stop_reason):
    token = TokenLogprob(0, -math.inf, 2, "\ufffd", b"\xc3", (TokenLogprob(1, -0.1, 1, "a", b"a"),))
    sent = Reply(logprobs=(token,), stop_reason=stop_reason, usage=records.Usage(0, 0, 0))
    assert wire.reply_from_proto(wire.reply_to_proto(sent)) == sent


def test_the_deltas_of_calls_arrive_and_add_up():
    deltas = [
        (ToolCall("a", "f", "{"),),
        (ToolCall(arguments="}", complete=True), ToolCall("b", "g", index=1)),
        (ToolCall(arguments='{"x', index=1),),
    ]
    stream = [wire.reply_from_proto(wire.reply_to_proto(Reply(tool_calls=d))) for d in deltas]
    (whole,) = records.join_replies(stream)
    assert whole.tool_calls == (ToolCall("a", "f", "{}", 0, True), ToolCall("b", "g", '{"x', 1))


def test_a_lone_string_is_not_split_into_characters():
    request = Request(messages=(Message("user", "Hi"),), sampling=Sampling(stop="end"))
    arrived = wire.request_from_proto(wire.request_to_proto(request))
    assert (arrived.messages[0].parts, arrived.sampling.stop) == (("Hi",), ("end",))


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (Request(sampling=Sampling(max_tokens=2**31)), "max_tokens"),
        (Request(sampling=Sampling(temperature="hot")), "temperature"),
        (Request(prompt="\ud800"), "prompt"),
        (Request(chat_template_kwargs={"a": math.nan}), "chat_template_kwargs"),
        (Request(messages=(Message("user", (b"file",)),)), "load_media"),
        (Request(messages=(Message("user", (Image(b"a", "max"),)),)), "detail"),
        (Request(tool_choice="any"), "tool_choice must be one of auto"),
        (Request(tools=({"name": "f"},)), "expected a Tool"),
        (Request(score_token_ids=(1, 2)), "score_token_ids"),
    ],
    ids=range(9),
)
def test_a_value_that_does_not_fit_is_refused_by_name(sent, named):
    with pytest.raises(InvalidRequestError, match=named):
        wire.request_from_proto(wire.request_to_proto(sent))
