"""The operators' routes, under vLLM's names. The server never cancels one whose caller leaves."""

from typing import TYPE_CHECKING

from decoder_service.api.http_exchange import HttpExchange
from decoder_service.api.request_reader import RequestReader
from splitserve.protocol.dialect.fields import Fields
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.strict_json import read_object, shorten

if TYPE_CHECKING:
    from decoder_service.async_engine import AsyncEngine


class AdminRoutes:
    def __init__(self, engine: "AsyncEngine", reader: RequestReader) -> None:
        self._engine = engine
        self._reader = reader

    async def is_sleeping(self, exchange: HttpExchange) -> None:
        await exchange.answer({"is_sleeping": self._engine.state == "sleeping"})

    async def sleep(self, exchange: HttpExchange) -> None:
        options = await self._options(exchange)
        level = str(options.take("level", int | str, 1))
        options.finish(neutral={"mode": "wait"})
        if level not in ("1", "2"):
            raise InvalidRequestError(f"level must be 1 or 2, not {shorten(level)}.")
        await self._engine.sleep(int(level))
        await exchange.answer(self._engine.status())

    async def wake_up(self, exchange: HttpExchange) -> None:
        options = await self._options(exchange)
        tags = _several(options.take("tags", str | tuple[str, ...], ()))
        options.finish()
        await self._engine.wake(tags)
        await exchange.answer(self._engine.status())

    async def reset_prefix_cache(self, exchange: HttpExchange) -> None:
        # It always succeeds here, whatever is running, so vLLM's switches change nothing.
        (await self._options(exchange)).finish(("reset_running_requests", "reset_external"))
        self._engine.reset_prefix_cache()
        await exchange.answer(self._engine.status())

    async def abort_requests(self, exchange: HttpExchange) -> None:
        options = await self._options(exchange)
        request_ids = _several(options.require("request_ids", str | tuple[str, ...]))
        options.finish()
        await exchange.answer({"request_ids": self._engine.abort(request_ids)})

    async def update_weights(self, exchange: HttpExchange) -> None:
        options = await self._options(exchange)
        model, revision = options.require("model", str), options.take("revision", str, "")
        options.finish()
        await exchange.answer(await self._engine.update_weights(model, revision or None))

    async def _options(self, exchange: HttpExchange) -> Fields:
        """From the query, from a JSON body, or from both."""
        body = await exchange.read(self._reader, _object_or_nothing)
        query = {name: exchange.query.getlist(name) for name in exchange.query}
        return Fields({name: each if each[1:] else each[0] for name, each in query.items()} | body)


def _object_or_nothing(body: bytearray) -> dict[str, object]:
    return read_object(body, "The body") if body else {}


def _several(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value
