"""From the command's `NAME=VALUE` arguments to the servers of a plan."""

from collections.abc import Collection, Iterable

import httpx

from splitserve.tools.bench.endpoint import BenchError
from splitserve.tools.bench.rounds import Server
from splitserve.tools.bench.workloads import NAMES


def parse_servers(
    urls: Iterable[str],
    workloads: str | None = None,
    only: Iterable[str] = (),
    launch: Iterable[str] = (),
    pid: Iterable[str] = (),
    key: Iterable[str] = (),
) -> tuple[Server, ...]:
    named = _by_name(urls, "a server", "URL")
    subsets = _by_name(only, "--only", "WORKLOADS", named)
    commands = _by_name(launch, "--launch", "COMMAND", named)
    pids = _by_name(pid, "--pid", "PID", named)
    keys = _by_name(key, "--key", "KEY", named)
    for name, value in pids.items():
        if not value.isdecimal():
            raise BenchError(f"--pid for {name!r} must be a number, not {value!r}")
        if name in commands:
            raise BenchError(f"{name!r} has both --launch and --pid; give one")
    return tuple(
        Server(
            name,
            _checked_url(url),
            _workloads(workloads) & _workloads(subsets.get(name)),
            commands.get(name),
            int(pids[name]) if name in pids else None,
            keys.get(name),
        )
        for name, url in named.items()
    )


def _by_name(
    pairs: Iterable[str], what: str, form: str, known: Collection[str] | None = None
) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value.strip():
            raise BenchError(f"give {what} as NAME={form}")
        if name in values:
            raise BenchError(f"{name!r} is given twice for {what}; give it once")
        if known is not None and name not in known:
            raise BenchError(f"{what} must name one of the servers: {', '.join(known)}")
        values[name] = value
    return values


def _checked_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return url
    except httpx.InvalidURL:
        pass
    raise BenchError(f"{url!r} is no HTTP URL; write it as in http://127.0.0.1:8000")


def _workloads(listed: str | None) -> frozenset[str]:
    names = frozenset(NAMES if listed is None else map(str.strip, listed.split(",")))
    if unknown := names.difference(NAMES):
        raise BenchError(f"unknown workload {min(unknown)!r}; choose from {', '.join(NAMES)}")
    return names
