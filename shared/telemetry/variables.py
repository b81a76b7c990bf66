"""The OTEL_* variables. OpenTelemetry's specification has an unsupported value logged and ignored.

The SDK reads them by itself, and raises on some such values, so they leave the environment.
"""

import logging
import os
import re

logger = logging.getLogger(__name__)

_OTLP = "OTEL_EXPORTER_OTLP_(TRACES_)?"
_SUPPORTED = (  # names, values, and those values in words
    ("OTEL_SDK_DISABLED", "true|false", "true or false"),
    ("OTEL_TRACES_EXPORTER", "otlp|console|none", "one of otlp, console and none"),
    ("OTEL_(METRICS|LOGS)_EXPORTER", "none", "none"),
    ("OTEL_PROPAGATORS", "(baggage, *)?tracecontext(, *baggage)?", "tracecontext"),
    ("OTEL_TRACES_SAMPLER_ARG", r"0?\.\d+|[01](\.0*)?|[1-9](\.\d*)?e-0*[1-9]\d*", "from 0 to 1"),
    (f"{_OTLP}PROTOCOL", "grpc|http/protobuf", "grpc or http/protobuf"),
    (f"{_OTLP}COMPRESSION", "gzip|deflate|none", "gzip, deflate or none"),
    (f"{_OTLP}TIMEOUT", r"\d*\.?\d+", "a number"),
    (r"OTEL_BSP_SCHEDULE_DELAY|OTEL_\w+_LIMIT", r"\d+", "a whole number"),
    (r"OTEL_BSP_(MAX_\w+|EXPORT_TIMEOUT)", r"0*[1-9]\d*", "a whole number above 0"),
)


def drop_unsupported() -> None:
    for name, given in list(os.environ.items()):
        for names, values, in_words in _SUPPORTED:
            if re.fullmatch(names, name) and not re.fullmatch(values, given.strip().lower()):
                del os.environ[name]
                if given.strip():  # an empty one counts as unset
                    logger.warning("Ignoring %s=%r; it must be %s.", name, given, in_words)


def setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def otlp_setting(name: str) -> str:
    return setting(f"EXPORTER_OTLP_TRACES_{name}") or setting(f"EXPORTER_OTLP_{name}")


def ask_for_traces() -> bool:
    if setting("SDK_DISABLED") == "true" or setting("TRACES_EXPORTER") == "none":
        return False
    return bool(setting("TRACES_EXPORTER") or otlp_setting("ENDPOINT"))
