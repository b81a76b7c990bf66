"""Fetches media from the hosts that the operator allows, and from nowhere else."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing

import httpx

from splitserve.protocol.errors import InvalidRequestError, StartupError
from splitserve.protocol.strict_json import shorten

MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_AT_ONCE = 8  # downloads of one request
# No compression: the limit counts bytes as they arrive.
_HEADERS = {"user-agent": "splitserve", "accept": "*/*", "accept-encoding": "identity"}


class MediaFetcher:
    """Errors name an item and its host but never its URL, which may hold a secret."""

    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        self._allowed = {_host_and_port(entry) for entry in allowed_hosts}
        # A bare transport follows no redirect, keeps no cookie, takes no proxy and logs no URL.
        self._transport = httpx.AsyncHTTPTransport() if allowed_hosts else None

    async def fetch(
        self, urls: Mapping[str, str], count: Callable[[int], None], seconds: float
    ) -> dict[str, bytes]:
        """The files, under the names of their URLs. `count` may refuse each chunk's size."""
        checked = {name: self._check(url, f"{name}'s URL") for name, url in urls.items()}
        turn = asyncio.Semaphore(_AT_ONCE)
        files: dict[str, bytes] = {}

        async def download(name: str, url: httpx.URL) -> None:
            async with turn:
                files[name] = await self._download(name, url, count)

        try:
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for name, url in checked.items():
                    group.create_task(download(name, url))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except TimeoutError:
            late = next((name for name in urls if name not in files), "Media")
            raise InvalidRequestError(
                f"{late} did not arrive within {seconds:g} s; "
                "send its bytes, or raise --media-fetch-timeout."
            ) from None
        return files

    async def close(self) -> None:
        if self._transport is not None:
            await self._transport.aclose()

    def _check(self, text: str, what: str, base: httpx.URL | None = None) -> httpx.URL:
        try:
            url = httpx.URL(text) if base is None else base.join(text)
            host, port = url.raw_host.decode("ascii"), url.port or _PORTS.get(url.scheme, 0)
        except (httpx.InvalidURL, ValueError):
            raise InvalidRequestError(f"{what} is not a valid URL.") from None
        if url.scheme not in _PORTS or not host or not 0 < port < 2**16:
            raise InvalidRequestError(
                f"{what} is not an http, https or data URL, and the server opens no local path; "
                "send the file as data:image/png;base64,DATA."
            )
        if not self._allowed & {(host, None), (host, port)}:
            raise InvalidRequestError(
                f"{what} points to {shorten(url.netloc.decode())}, which is not among the "
                "server's --allowed-media-hosts; add it there, or send a data URL."
            )
        return url

    async def _download(self, name: str, url: httpx.URL, count: Callable[[int], None]) -> bytes:
        assert self._transport is not None  # or no URL would have passed the check
        for _ in range(MAX_REDIRECTS + 1):
            failure = f"{name} could not be fetched from {url.netloc.decode()}"
            try:
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await self._transport.handle_async_request(request)) as answer:
                    if answer.has_redirect_location:
                        url = self._check(answer.headers["location"], f"{name}'s redirect", url)
                        continue
                    if answer.status_code != httpx.codes.OK:
                        raise InvalidRequestError(f"{failure}: HTTP status {answer.status_code}.")
                    chunks = []
                    async for chunk in answer.aiter_raw():
                        count(len(chunk))
                        chunks.append(chunk)
                    return b"".join(chunks)
            except (httpx.HTTPError, OSError) as error:
                raise InvalidRequestError(f"{failure}: {type(error).__name__}.") from None
        raise InvalidRequestError(
            f"{name} is behind more than {MAX_REDIRECTS} redirects; send its final URL."
        )


def _host_and_port(entry: str) -> tuple[str, int | None]:
    bare_ipv6 = entry.count(":") > 1 and not entry.startswith("[")
    try:
        # A scheme with no default port keeps `:80` and `:443` as they are written.
        url = httpx.URL(f"host://[{entry}]" if bare_ipv6 else f"host://{entry}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.raw_host or set(entry) & set("/@*?#, "):
        raise StartupError(
            f"--allowed-media-hosts takes one HOST or HOST:PORT each time, not {entry!r}."
        )
    return url.raw_host.decode("ascii"), url.port
