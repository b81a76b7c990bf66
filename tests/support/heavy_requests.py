"""Inputs that are cheap to send and costly to prepare."""


def terms(count):
    return [f"t{index % 89}q{index}" for index in range(count)]


def linked_definitions(length):
    """A flat schema that describes objects nested `length` deep."""
    links = {
        f"n{index}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/n{index + 1}"}}}
        for index in range(length)
    }
    return {"$defs": links | {f"n{length}": {"type": "null"}}, "$ref": "#/$defs/n0"}


def wide_object(count, required=False):
    names = terms(count)
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": names if required else []}
