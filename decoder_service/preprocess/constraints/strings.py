"""Patterns for the string formats and the look-aheads that llguidance does not read."""

import re
from typing import Any

# JSON Schema's own formats. llguidance follows those of the first two lines, and refuses the rest.
_STANDARD_FORMATS = {
    *("date", "date-time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "time", "uri", "uuid"),
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}

_HEX = "[0-9a-f]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_EMAIL = (
    r"(?:[A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]"
    r"@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}"
)


def _any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


def _groups(least: int, most: int) -> str:
    return f"{_GROUP}(?::{_GROUP}){{{least - 1},{most - 1}}}"


def _ipv4_network(prefix: int) -> str:
    """The bits after the prefix are zero."""
    steps = (2 ** (8 - min(max(prefix - 8 * index, 0), 8)) for index in range(4))
    octets = (_OCTET if step == 1 else _any_of(*map(str, range(0, 256, step))) for step in steps)
    return r"\.".join(octets) + f"/{prefix}"


_IPV6 = _any_of(_groups(8, 8), f"(?:{_groups(1, 4)})?::(?:{_groups(1, 3)})?")
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of("::/0", *(f"{_groups(1, count)}::/{16 * count}" for count in range(1, 8)))

# By format. Each pattern is for a whole string.
FORMATS = {
    **dict.fromkeys(("binary", "password"), "(?s:.*)"),
    **dict.fromkeys(("path", "file-path", "directory-path"), r"[^\x00]+"),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "color": f"#{_HEX}{{6}}",
    "fraction": r"-?\d+(?:/[1-9]\d*)?",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipvanyinterface": _any_of(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "name-email": rf"\w+(?: \w+)* <{_EMAIL}>",
}
_KEY_FORMATS = FORMATS | {"email": _EMAIL, "ipv4": _IPV4, "ipv6": _IPV6, "uuid": _uuid("[1-8]")}

_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME = "T" + _any_of(rf"\d+H(?:\d+M)?(?:{_SECONDS})?", rf"\d+M(?:{_SECONDS})?", _SECONDS)
_DAYS = _any_of(r"\d+Y(?:\d+M)?(?:\d+D)?", r"\d+M(?:\d+D)?", r"\d+D")
_DATE = r"[1-9]\d{3}-" + _any_of(
    r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])",
    "(?:0[13-9]|1[0-2])-(?:29|30)",
    "(?:0[13578]|1[02])-31",
)
_LEAP_DAY = r"[1-9]\d(?:0[48]|[2468][048]|[13579][26])-02-29|(?:[2468][048]|[13579][26])00-02-29"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME_OF_DAY = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,6}})?(?:Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,28}[A-Za-z0-9])?"
_URI_PART = "(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# llguidance knows the standard formats only within JSON's quotes.
_BARE_FORMATS = _KEY_FORMATS | {
    "date": _any_of(_DATE, _LEAP_DAY),
    "date-time": f"{_any_of(_DATE, _LEAP_DAY)}T{_TIME_OF_DAY}",
    "duration": rf"P(?:\d+W|{_DAYS}(?:{_TIME})?|{_TIME})",
    "hostname": rf"{_LABEL}(?:\.{_LABEL}){{0,7}}",
    "time": _TIME_OF_DAY,
    "uri": rf"[a-z][a-z0-9+.-]*:{_URI_PART}(?:#{_URI_PART})?",
}
_ZOD_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": f"^{_EMAIL}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": rf"^P(?:\d+W|{_DAYS}(?:{_TIME})?|{_TIME})$",
}
_ZOD_UUID = "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-"
_ZOD_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d"

# pydantic's Decimal, by the numbers in its pattern: all digits, whole digits and decimal places.
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_DECIMAL_FORMS = [
    re.compile(re.sub("<(.*?)>", r"(?P<\1>[0-9]{1,3})", re.escape(_DECIMAL + form)))
    for form in (
        r"\d*\.?\d*$",
        r"\d*\.?\d{0,<places>}0*$",
        r"(?:\d{0,<digits>}|(?=[\d.]{1,<length>}0*$)\d*\.\d*0*$)",
        r"(?:\d{0,<whole>}|(?=[\d.]{1,<length>}0*$)\d{0,<same>}\.\d{0,<places>}0*$)",
    )
]
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def only_names_pattern(format_name: str, pattern: str) -> bool:
    """zod writes its own name for a pattern as the format. Its `time` has no time zone."""
    if format_name == "time":
        return pattern.startswith(_ZOD_TIME)
    return format_name not in _STANDARD_FORMATS and format_name not in FORMATS


def without_look_ahead(pattern: str) -> list[str]:
    """Patterns that a string must all match. Look-around of other kinds stays in them."""
    if pattern in _ZOD_PATTERNS:
        return [_ZOD_PATTERNS[pattern]]
    for form in _DECIMAL_FORMS:
        if found := form.fullmatch(pattern):
            return [_decimal({name: int(text) for name, text in found.groupdict().items()})]
    conditions = []
    while pattern.startswith("^(?=") and (end := _first_group_end(pattern)):
        conditions.append(f"^(?:{pattern[4:end]})")
        pattern = f"^{pattern[end + 1 :]}"
    return [pattern, *conditions]


def as_one_pattern(rule: dict[str, Any]) -> str | None:
    """A pattern for a string's schema, if one of its keywords says it all."""
    pattern, name = rule.get("pattern"), rule.get("format")
    if isinstance(pattern, str) and rule.keys() <= {"pattern", "format"}:
        first, *others = without_look_ahead(pattern)
        says_all = not isinstance(name, str) or only_names_pattern(name, pattern)
        says_all |= pattern in _ZOD_PATTERNS or (name == "uuid" and pattern.startswith(_ZOD_UUID))
        return first if says_all and not others else None
    if isinstance(name, str) and rule.keys() == {"format"} and name in _KEY_FORMATS:
        return f"^(?:{_KEY_FORMATS[name]})$"
    if rule.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in rule.values()):
        return f"^(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})$"
    return None


def of_format(name: str) -> str | None:
    """A pattern for the whole of a string that has no quotes around it."""
    return _BARE_FORMATS.get(name)


def searching(pattern: str) -> str:
    """A pattern for the whole of each string in which a schema's `pattern` finds a match."""
    arms: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if depth == 0 and piece == "|":
            arms.append([])
        else:
            arms[-1].append(piece)
    for arm in arms:
        arm[:1] = [] if arm[:1] == ["^"] else ["(?s:.*)", *arm[:1]]
        arm[-1:] = [] if arm[-1:] == ["$"] else [*arm[-1:], "(?s:.*)"]
    return _any_of(*map("".join, arms))


def _decimal(sizes: dict[str, int]) -> str:
    def number(whole: int | None, places: int | None) -> str:
        fraction = "" if places == 0 else rf"(?:\.\d{{1,{places or ''}}})?"
        return ("0" if whole == 0 else rf"\d{{1,{whole or ''}}}") + fraction

    if digits := sizes.get("digits"):
        forms = [number(digits - places, places) for places in range(digits + 1)]
    else:
        forms = [number(sizes.get("whole"), sizes.get("places"))]
    return f"^[+-]?{_any_of(*forms)}$"


def _first_group_end(pattern: str) -> int | None:
    """Where the first group closes, if it is certain to apply: it is no alternative or repeat."""
    depth, end = 0, None
    for piece in _PATTERN_PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if depth == 0 and piece[0] == "|":
            return None
        if depth == 0 and piece[0] == ")":
            end = end or piece.start()
    return None if end is None or pattern[end + 1 : end + 2] in tuple("?*+{") else end
