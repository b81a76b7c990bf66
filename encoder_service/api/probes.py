"""The encoder's HTTP port: /metrics, /health and /ready. They take no key."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shared.telemetry.metrics import CONTENT_TYPE, Metrics
from splitserve.protocol.records import State

_NOT_READY: dict[State, str] = {
    "sleeping": "The encoder is sleeping; it wakes with a decoder that uses it.",
    "draining": "The encoder is shutting down.",
}


def create_app(state: Callable[[], State], metrics: Metrics) -> Starlette:
    """Its answers come from the event loop, so any answer shows that the loop runs."""

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), headers={"content-type": CONTENT_TYPE})

    async def health(request: Request) -> Response:
        return JSONResponse({"state": state()})

    async def ready(request: Request) -> Response:
        if reason := _NOT_READY.get(state()):
            return JSONResponse({"state": state(), "error": {"message": reason}}, 503)
        return await health(request)

    routes = {"/metrics": scrape, "/health": health, "/ready": ready}
    return Starlette(routes=[Route(path, answer) for path, answer in routes.items()])
