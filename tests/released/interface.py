"""What other people's programs can rely on, as a list of facts about each public name.

A later version is compatible if every recorded fact still holds, and nothing that was there asks
for more. So an addition passes, and a removal, a new order or a new default does not.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import grpc
import httpx
import msgspec
import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

import splitserve
import splitserve.v1
from splitserve.cli import app
from splitserve.cli.flags import options_of
from splitserve.settings import DecoderSettings, EncoderSettings, ServerSettings
from tests.support.servers import wait_for

_DEMAND = "needs "  # the start of a fact that a caller must satisfy
_SOURCE = Path(splitserve.__file__).parents[1]
_PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_OPEN_LABELS = ("model_name", "gen_ai_request_model", "encoder", "le")  # values are no promise


def breaks(recorded, current):
    """A line for each thing that a program written against `recorded` would trip over."""
    found = []
    for name, facts in recorded.items():
        if name not in current:
            found.append(f"{name}: is gone")
            continue
        lost = [fact for fact in facts if fact not in current[name]]
        new = [fact for fact in current[name] if fact not in facts]
        found += [f"{name}: no longer '{fact}'" for fact in lost if not fact.startswith(_DEMAND)]
        found += [f"{name}: now '{fact}'" for fact in new if fact.startswith(_DEMAND)]
    return found


def exports():
    found = {}
    for name in splitserve.__all__:
        found |= exported(name, getattr(splitserve, name))
        for module in map(importlib.import_module, ("splitserve.errors", "splitserve.records")):
            if getattr(module, name, None) is getattr(splitserve, name):
                found[name].append(f"also in splitserve.{module.__name__.rpartition('.')[2]}")
    return found


def exported(name, thing):
    if not inspect.isclass(thing):
        return {name: _signature(thing)}
    public = (*splitserve.__all__, "Exception")
    facts = [f"is a {base.__name__}" for base in thing.__mro__[1:] if base.__name__ in public]
    found = {name: facts}
    if issubclass(thing, msgspec.Struct):
        facts += _fields(thing)
    for member, value in inspect.getmembers(thing):
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        if inspect.isfunction(value) or inspect.ismethod(value):
            found[f"{name}.{member}"] = _signature(value)
        elif isinstance(value, property):
            facts.append(f"has {member}")
        elif isinstance(value, str | int | None):
            facts.append(f"{member} = {value!r}")
    return found


def _signature(function):
    facts = ["async" if inspect.iscoroutinefunction(function) else "not async"]
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append(f"* from {place}" if each.kind is each.VAR_POSITIONAL else "**")
        elif each.name != "self":
            facts += _ways_to_pass(each, place)
            required = each.default is each.empty
            facts.append(_DEMAND + each.name if required else f"{each.name} = {each.default!r}")
    return facts


def _ways_to_pass(parameter, place):
    if parameter.kind is not parameter.KEYWORD_ONLY:
        yield f"{parameter.name} at {place}"
    if parameter.kind is not parameter.POSITIONAL_ONLY:
        yield f"{parameter.name} by name"


def _fields(record):
    parameters = inspect.signature(record).parameters
    for place, field in enumerate(msgspec.structs.fields(record)):
        yield f"{field.name} is field {place}"
        yield from _ways_to_pass(parameters[field.name], place)
        if field.required:
            yield _DEMAND + field.name
        else:
            made = field.default_factory is not msgspec.NODEFAULT
            yield f"{field.name} = {_shown(field.default_factory() if made else field.default)}"


def _shown(default):
    """A blank record stays the same default when it gains a field."""
    if isinstance(default, msgspec.Struct) and default == type(default)():
        return f"{type(default).__name__}()"
    return repr(default)


def commands():
    group = typer.main.get_command(app)
    found = command("splitserve", group)
    for name, each in group.commands.items():
        settings = {"encoder": EncoderSettings, "decoder": DecoderSettings}.get(name)
        found |= command(name, each, options_of(settings or ServerSettings))
    read = _literals(r"SPLITSERVE_[A-Z_]+", "splitserve", "shared", "*_service")
    return found | {"environment": read}


def command(name, parsed, options=()):
    """Typer takes the `options` as text: their types, defaults and variables are the settings'."""
    by_setting = {option.setting: option for option in options}
    own = inspect.signature(parsed.callback).parameters
    found = {name: []}
    for place, each in enumerate(parsed.params):
        is_flag = each.param_type_name == "option"
        label = each.opts[0] if is_flag else f"argument {place}"
        if each.required:
            found[name].append(_DEMAND + label)
        facts = found[f"{name} {label}"] = [*each.opts[1:], *each.secondary_opts]
        if is_flag:
            facts.append("a switch" if each.is_flag else "takes a value")
        if each.multiple or each.nargs == -1:
            facts.append("repeats")
        parameter = own[each.name]
        default, variable, kind = each.default, each.envvar, parameter.annotation
        if parameter.kind is parameter.KEYWORD_ONLY and (option := by_setting.get(each.name)):
            default, variable, kind = option.default, option.variable, option.kind
        facts += [f"may be {choice}" for choice in _choices(kind)]
        facts += [f"${variable}"] if variable else []
        facts += [] if each.required else [f"default {default}"]
    return found


def _choices(kind):
    if get_origin(kind) is Literal:
        return get_args(kind)
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def protos():
    found = {}
    for module in pkgutil.iter_modules(splitserve.v1.__path__):
        if module.name.endswith("_pb2"):
            found |= proto(importlib.import_module(f"splitserve.v1.{module.name}").DESCRIPTOR)
    return found


def proto(file):
    found = dict(_types(file.message_types_by_name.values(), file.enum_types_by_name.values()))
    for service in file.services_by_name.values():
        for method in service.methods:
            found[method.full_name] = [
                f"takes {'stream ' * method.client_streaming}{method.input_type.full_name}",
                f"returns {'stream ' * method.server_streaming}{method.output_type.full_name}",
            ]
    return found


def _types(messages, enums):
    for enum in enums:
        yield enum.full_name, [f"{value.name} = {value.number}" for value in enum.values]
    for message in messages:
        yield message.full_name, list(map(_declaration, message.fields))
        yield from _types(message.nested_types, message.enum_types)


def _declaration(field):
    named = field.message_type or field.enum_type
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
    oneof = field.containing_oneof
    where = f" in {oneof.name}" if oneof and not oneof.name.startswith("_") else ""
    return f"{label}{named.full_name if named else scalar} {field.name} = {field.number}{where}"


def service(running, paths):
    """A running decoder's or encoder's gRPC services, metrics, and routes among `paths`."""
    with grpc.insecure_channel(running.grpc_address) as channel:
        found = {"gRPC": sorted(ProtoReflectionDescriptorDatabase(channel).get_services())}
    with httpx.Client(base_url=running.http_url, trust_env=False, timeout=300) as http:
        return found | metrics(http.get("/metrics").text) | _routes(http, paths)


def wait_for_encoder(decoder):
    """Only then does a decoder have a series for each of its metrics."""
    with splitserve.Client(decoder.grpc_address) as client:
        wait_for(lambda: any(each.state == "ready" for each in client.status().encoders), 300)


def metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        labels = {
            name if name in _OPEN_LABELS else f"{name}={value}"
            for sample in family.samples
            for name, value in sample.labels.items()
        }
        found[family.name] = [f"a {family.type}", *sorted(labels)]
    return found


def paths_in(package):
    """All that looks like a route in a service's source."""
    return _literals(r"/[a-z][a-z0-9_/{}:]*", package)


def _routes(http, paths):
    found = {}
    for path in paths:
        url = path
        if "{" in path:
            url = re.sub(r"\{.*\}", http.get("/v1/models").json()["data"][0]["id"], path)
        response = http.get(url)
        if response.status_code == httpx.codes.METHOD_NOT_ALLOWED:
            response = http.post(url, content="{")  # which is refused, and so does nothing
        if response.status_code != httpx.codes.NOT_FOUND:
            found[path] = [f"{response.request.method} gets {response.status_code}"]
    return found


def _literals(pattern, *folders):
    files = (file for folder in folders for file in _SOURCE.glob(f"{folder}/**/*.py"))
    source = "".join(file.read_text() for file in files)
    return sorted(set(re.findall(f'"({pattern})"', source)))
