"""Sockets and certificates, with start-up errors that name the flag to change."""

import errno
import ipaddress
import logging
import socket
import ssl
from typing import Any

from splitserve.protocol.errors import StartupError
from splitserve.settings import ServiceSettings

logger = logging.getLogger(__name__)

_DISCARD_PORT = 9


def join_address(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, port_flag: str, host_flag: str = "--host") -> socket.socket:
    """A listening TCP socket."""
    address = join_address(host, port)
    try:
        family, target = _resolve(host, port)
        listener = socket.create_server(
            target,
            family=family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=target[0] == "::" and socket.has_dualstack_ipv6(),
        )
    except UnicodeError:
        raise StartupError(f"{host!r} is not a host name; check {host_flag}.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"{address} is in use; stop what listens there or choose another {port_flag}."
            ) from None
        raise StartupError(
            f"Cannot listen on {address} ({error.strerror}); check {host_flag} and {port_flag}."
        ) from None
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def own_address(host: str, flag: str) -> str:
    """The one address of this machine that `host` stands for, for others to call."""
    with bind(host, 0, "its network", flag) as listener:
        address: str = listener.getsockname()[0]
    if ipaddress.ip_address(address).is_unspecified:
        raise StartupError(f"{flag} is {host}; give the address at which others reach this host.")
    return address


def route_to(host: str) -> tuple[str, str]:
    """This machine's address on the way to `host`, and that of `host`. Raises OSError."""
    family, target = _resolve(host, _DISCARD_PORT)
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(target)  # which only looks the route up
        return route.getsockname()[0], target[0]


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, target = min(found, key=lambda entry: entry[0])  # IPv4 first
    return family, target


def is_local(host: str) -> bool:
    """Whether only this machine can reach what listens on `host`."""
    if host.startswith("unix:"):
        return True
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # `bind` says what is wrong
        return False
    return all(ipaddress.ip_address(target[0]).is_loopback for *_, target in found)


def warn_if_open(listener: socket.socket, settings: ServiceSettings) -> None:
    host, port = listener.getsockname()[:2]
    if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning(
            "Listening on %s with no key: anyone who can reach it may use it. Set --api-key.",
            join_address(host, port),
        )


def tls_files(settings: ServiceSettings) -> tuple[str, str] | None:
    """The certificate chain and its key, known to belong together; None without TLS."""
    chain, key = settings.ssl_certfile, settings.ssl_keyfile
    if not chain or not key:
        return None
    try:
        # Without a password, OpenSSL would prompt for that of an encrypted key.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise StartupError(
            f"Cannot load {chain} and {key} ({error.strerror}); --ssl-certfile and --ssl-keyfile "
            "must be a PEM certificate chain and its unencrypted key."
        ) from None
    return chain, key
