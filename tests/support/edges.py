"""The real edges around an engine that never starts, whose parts a test may replace."""

from contextlib import asynccontextmanager

import httpx

from decoder_service.api import serving
from decoder_service.async_engine import AsyncEngine
from splitserve.settings import DecoderSettings


@asynccontextmanager
async def edges(http_port=0, **flags):
    settings = DecoderSettings(grpc_port=0, http_port=http_port, **flags)
    engine = AsyncEngine(settings)
    async with (
        serving(engine, settings) as (address, url),
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        yield engine, address, http
