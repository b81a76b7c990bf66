"""Starts and stops both edges."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from decoder_service.api.grpc_edge import create_grpc_server
from decoder_service.api.http_edge import create_app
from decoder_service.api.request_reader import RequestReader
from shared.serving import rpc
from shared.serving.http_server import FLUSH_SECONDS, serving_http
from splitserve.settings import DecoderSettings

if TYPE_CHECKING:
    from decoder_service.async_engine import AsyncEngine

# The event loop lets go of the GIL at every write, and a thread that is parsing keeps it this long.
# With Python's 5 ms, a step of 256 streams could take over a second.
_GIL_SWITCH_SECONDS = 0.0001


@asynccontextmanager
async def serving(
    engine: "AsyncEngine", settings: DecoderSettings
) -> AsyncIterator[tuple[str, str]]:
    """Serves on the running loop, and yields the gRPC address and the HTTP URL.

    On a `unix:` host there is gRPC alone.
    """
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    async with aclosing(RequestReader(settings)) as reader, AsyncExitStack() as http:
        url = ""
        if not settings.host.startswith("unix:"):
            app = create_app(engine, reader, settings)
            url = await http.enter_async_context(serving_http(app, settings, settings.http_port))
        grpc_server = create_grpc_server(engine, reader, settings)
        address = rpc.listen(grpc_server, settings, settings.grpc_port)
        await grpc_server.start()
        try:
            yield address, url
        finally:
            await asyncio.gather(grpc_server.stop(FLUSH_SECONDS), http.aclose())
