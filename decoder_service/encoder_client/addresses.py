"""Turns `--encoder` names into addresses. gRPC alone would use only a name's first."""

import asyncio
import socket

from shared.serving.listening import join_address
from splitserve.protocol.errors import StartupError


def check_name(name: str) -> None:
    host, _, port = name.rpartition(":")
    if not name.startswith("unix:") and not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise StartupError(f"--encoder {name!r} is not an address; write HOST:PORT or unix:/PATH.")


async def resolve(name: str) -> set[str]:
    """All of the name's addresses; none if it does not resolve at the moment."""
    if name.startswith("unix:"):
        return {name}
    host, _, port = name.rpartition(":")
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    # A name with addresses of both families lists each of its hosts twice.
    family = min(entry[0] for entry in found)
    return {join_address(str(entry[4][0]), int(port)) for entry in found if entry[0] == family}
