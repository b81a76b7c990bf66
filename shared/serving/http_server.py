"""HTTP set-up for both services."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from shared.serving.http_protocol import BoundedHttpProtocol
from shared.serving.listening import bind, join_address, tls_files, warn_if_open
from splitserve.settings import ServiceSettings

FLUSH_SECONDS = 2
# For the next request's head to be whole. It is longer than clients and load balancers keep idle
# connections, so that they close first.
_IDLE_SECONDS = 75

# asyncio warns of the few writes that follow a caller's leaving in the same turn of the loop.
logging.getLogger("asyncio").addFilter(lambda line: line.msg != "socket.send() raised exception.")


@asynccontextmanager
async def serving_http(app: ASGIApp, settings: ServiceSettings, port: int) -> AsyncIterator[str]:
    """Serves on the running loop, and yields the URL."""
    tls = tls_files(settings)
    with bind(settings.host, port, "--http-port") as listener:
        warn_if_open(listener, settings)
        address = join_address(settings.host, listener.getsockname()[1])
        server = _Server(
            uvicorn.Config(
                app,
                http=BoundedHttpProtocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_IDLE_SECONDS,
                timeout_graceful_shutdown=FLUSH_SECONDS,
                ssl_certfile=tls[0] if tls else None,
                ssl_keyfile=tls[1] if tls else None,
            )
        )
        # The socket already listens, so callers that come before this task runs only wait.
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"{'https' if tls else 'http'}://{address}"
        finally:
            server.stopping.set()
            await task


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Wakes once a second, for the Date header. uvicorn's own loop polls ten times as often."""
        while not self.stopping.is_set():
            await self.on_tick(0)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.stopping.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # a service drains before it stops listening, so signals are its to handle
