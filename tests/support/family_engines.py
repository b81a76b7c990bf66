"""Both services in this process, on a family's seeded checkpoint."""

from contextlib import AsyncExitStack, asynccontextmanager

import torch
from msgspec.structs import replace

from splitserve import Audio, Image, Message, Request, Sampling, Video
from tests.support.adapters import load_encoder
from tests.support.encoders import encoder
from tests.support.engines import running_engine
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.ranks import starts

VOCABULARY = 601
_RECORDS = {record.kind: record for record in (Image, Video, Audio)}


@asynccontextmanager
async def both_services(family, resaved=False, folder=None, **settings):
    """`folder` has another checkpoint of the family."""
    folder = folder or seeded_checkpoint(family, resaved)
    settings = {"executor": "inproc", "kv_cache_tokens": 8192} | settings
    async with AsyncExitStack() as stack:
        if FAMILIES[family]:
            of_both = settings.keys() & {"device", "dtype", "quantization"}
            model = load_encoder(folder, **{key: settings[key] for key in of_both})
            settings["encoder"] = (await stack.enter_async_context(encoder(model)),)
        yield await stack.enter_async_context(running_engine(folder, **settings))


def least_cache_tokens(family, **settings):
    """The smallest cache for one context. With windows or states that is fewer tokens than it."""
    context, config = settings["max_model_len"], starts(seeded_checkpoint(family), **settings)[0]
    paging = replace(config, max_model_len=context).paging()
    sizes = range(16, context + 1, 16)
    return next(n for n in sizes if paging.pages_to_keep(n) >= paging.pages_to_run(context))


def request_of(case, **sampling):
    """A greedy request that runs to `max_tokens`."""
    parts = (p if isinstance(p, str) else _RECORDS[p.kind](p.data()) for p in case.parts)
    return Request(
        messages=(Message("user", tuple(parts)),),
        sampling=Sampling(**{"temperature": 0.0, "ignore_eos": True} | sampling),
        mm_processor_kwargs=case.options,
        return_token_ids=True,
        return_digests=True,
    )


def logprobs_of(reply):
    table = torch.full((len(reply.logprobs), VOCABULARY), torch.nan)
    for row, chosen in zip(table, reply.logprobs, strict=True):
        row[[entry.token_id for entry in chosen.top]] = torch.tensor(
            [e.logprob for e in chosen.top]
        )
    return table
