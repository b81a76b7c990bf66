"""A real engine in the test's own process, for tests that need many differently placed ones."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

from decoder_service.async_engine import AsyncEngine
from splitserve import Image, Message, Request, Sampling, join_replies
from splitserve.settings import DecoderSettings
from tests.support.servers import start

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@contextmanager
def encoder_service(model, *flags):
    with start("encoder", model, "--grpc-port=0", "--http-port=0", *flags) as encoder:
        encoder.wait_until_listening()
        yield encoder.grpc_address


@asynccontextmanager
async def running_engine(model, **settings):
    engine = AsyncEngine(DecoderSettings(model=str(model), **settings))
    ready = asyncio.get_running_loop().create_future()
    running = asyncio.create_task(engine.run(on_ready=lambda: ready.set_result(None)))
    try:
        [first], _ = await asyncio.wait([ready, running], return_when=asyncio.FIRST_COMPLETED)
        first.result()
        yield engine
    finally:
        running.cancel()
        await asyncio.wait([running])


async def answer(engine, request):
    """The whole of a request's first choice."""
    return join_replies([reply async for reply in engine.generate(request, "test")])[0]


def chat(*parts, detail="auto", **sampling):
    """A greedy request with one message. Parts that are bytes are pictures."""
    parts = tuple(Image(part, detail) if isinstance(part, bytes) else part for part in parts)
    sampling = Sampling(**{"temperature": 0.0} | sampling)
    return Request(messages=(Message("user", parts),), sampling=sampling, return_token_ids=True)


def bits(reply):
    """All of a reply that must not depend on the schedule. Floats compare exactly."""
    return (
        reply.token_ids,
        reply.text,
        reply.finish_reason,
        reply.logprobs,
        reply.prompt_logprobs,
        reply.digests,
        reply.reasoning,
        reply.tool_calls,
    )
