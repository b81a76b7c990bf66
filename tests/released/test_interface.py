"""Programs written against a release keep working. `record.py` makes each release's folder."""

import json
from pathlib import Path
from typing import Annotated

import pytest
import typer
from google.protobuf import descriptor_pb2, descriptor_pool
from msgspec import defstruct

from splitserve import UnavailableError
from splitserve.cli.flags import options_of, with_flags
from splitserve.settings import EncoderSettings
from splitserve.v1 import inference_pb2
from tests.released import interface
from tests.released.interface import breaks
from tests.support.servers import start

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/exports.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, part):
    return json.loads((release / f"{part}.json").read_text())


def breaks_of_service(facts, running):
    paths = [name for name in facts if name.startswith("/")]
    return breaks(facts, interface.service(running, paths))


def test_the_first_release_is_recorded():
    assert "0.1.0" in [release.name for release in RELEASES]


@each_release
@pytest.mark.parametrize("part", ["exports", "commands", "protos"])
def test_nothing_released_is_gone_or_changed(release, part):
    assert breaks(recorded(release, part), getattr(interface, part)()) == []


@each_release
def test_the_decoder_keeps_its_routes_and_metrics(release, server):
    interface.wait_for_encoder(server)
    assert breaks_of_service(recorded(release, "decoder"), server) == []


@pytest.mark.ci
def test_the_encoder_keeps_its_routes_and_metrics(tiny):
    with start("encoder", tiny, "--grpc-port=0", "--http-port=0") as encoder:
        encoder.wait_until_listening()
        for release in RELEASES:
            assert breaks_of_service(recorded(release, "encoder"), encoder) == []


# The controls: each kind of change is found, and an addition is not taken for one.


def assert_found(before, after, expected):
    found = breaks(before, after)
    assert any(expected in line for line in found) if expected else not found, found


async def _awaited(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, b=1: None, "c by name"),
        (lambda a, d=3, b=1, *, c=2: None, "b at 1"),
        (lambda a, b=5, *, c=2: None, "b = 1"),
        (lambda a, b=1, *, c=2, d: None, "needs d"),
        (_awaited, "not async"),
    ],
)
def test_a_changed_signature_is_found(changed, expected):
    before, after = (
        interface.exported("Client", type("Client", (), {"ask": ask}))
        for ask in (lambda a, b=1, *, c=2: None, changed)
    )
    assert_found(before, after, expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["a", ("b", list, []), ("c", int, 0)], None),
        (["a", ("c", int, 0), ("b", list, [])], "b is field 1"),
        (["a", ("b", dict, {})], "b = []"),
        (["a", ("b", list, []), "c"], "needs c"),
    ],
)
def test_a_changed_record_is_found(fields, expected):
    before, after = (
        interface.exported("Reply", defstruct("Reply", each, kw_only=True))
        for each in (["a", ("b", list, [])], fields)
    )
    assert_found(before, after, expected)


def test_a_lost_export_or_base_class_or_status_is_found(monkeypatch):
    before = interface.exports()
    monkeypatch.setattr("splitserve.__all__", [name for name in before if name.endswith("Error")])
    monkeypatch.setattr(UnavailableError, "http_status", 500)
    monkeypatch.setattr("splitserve.NotFoundError", KeyError)
    for expected in ("Client.ask: is gone", "= 503", "is a SplitserveError", "splitserve.errors"):
        assert_found(before, interface.exports(), expected)


def facts_of_command(function, options=()):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return interface.command("ask", typer.main.get_command(app), options)


Key = Annotated[str, typer.Option("--key", "-k", envvar="KEY")]


def _original(file: str, key: Key = ""): ...
def _extended(file: str, key: Key = "", dpi: int = 72): ...
def _flag_gone(file: str): ...
def _plain_flag(file: str, key: str = ""): ...
def _other_default(file: str, key: Key = "x"): ...
def _more_arguments(file: str, out: str, key: Key = ""): ...


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (_extended, None),
        (_flag_gone, "ask --key: is gone"),
        (_plain_flag, "'-k'"),
        (_plain_flag, "$KEY"),
        (_other_default, "default"),
        (_more_arguments, "needs argument 1"),
    ],
)
def test_a_changed_command_is_found(changed, expected):
    assert_found(facts_of_command(_original), facts_of_command(changed), expected)


def test_a_settings_variable_and_default_are_held_too(monkeypatch):
    encoder = with_flags(EncoderSettings)(lambda **flags: None)
    before = facts_of_command(encoder, options_of(EncoderSettings))
    assert {"$SPLITSERVE_GRPC_PORT", "default 50052"} < set(before["ask --grpc-port"])
    monkeypatch.setattr("splitserve.cli.flags.Option.variable", "OTHER")
    after = facts_of_command(encoder, options_of(EncoderSettings))
    assert_found(before, after, "$SPLITSERVE_GRPC_PORT")


def _usage(file):
    return next(message for message in file.message_type if message.name == "Usage")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda file: _usage(file).field.add(name="new", number=999, type="TYPE_BOOL"), None),
        (lambda file: setattr(_usage(file).field[0], "name", "other"), "prompt_tokens = 1"),
        (lambda file: setattr(_usage(file).field[0], "number", 999), "prompt_tokens = 1"),
        (lambda file: setattr(_usage(file).field[0], "type", "TYPE_BOOL"), "prompt_tokens = 1"),
        (lambda file: file.service[0].method[0].ClearField("server_streaming"), "returns stream"),
        (lambda file: file.ClearField("service"), "Inference.Generate: is gone"),
    ],
)
def test_a_changed_proto_is_found(change, expected):
    pool, original = descriptor_pool.DescriptorPool(), inference_pb2.DESCRIPTOR
    for dependency in original.dependencies:
        pool.AddSerializedFile(dependency.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto.FromString(original.serialized_pb)
    change(file)
    changed = pool.AddSerializedFile(file.SerializeToString())
    assert_found(interface.proto(original), interface.proto(changed), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('# TYPE pages gauge\npages{state="free",rank="0"} 2\nother 1', None),
        ('# TYPE blocks gauge\nblocks{state="free"} 1', "pages: is gone"),
        ('# TYPE pages gauge\npages{kind="free"} 1', "state=free"),
        ('# TYPE pages counter\npages_total{state="free"} 1', "a gauge"),
    ],
)
def test_a_changed_metric_is_found(text, expected):
    before = interface.metrics('# TYPE pages gauge\npages{state="free"} 1')
    assert_found(before, interface.metrics(text), expected)


def test_a_lost_route_or_method_or_service_is_found(server):
    facts = {"/v0/gone": ["GET gets 200"], "/tokenize": ["GET gets 200"], "gRPC": ["old.Service"]}
    assert len(breaks_of_service(facts, server)) == 3
