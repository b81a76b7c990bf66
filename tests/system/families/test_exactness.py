"""Each family gives the same bits in a crowd as alone: chunked, preempted, cached, rescored."""

import asyncio
import functools

import pytest
from msgspec.structs import replace

from splitserve import join_replies
from tests.support.engines import answer, bits
from tests.support.families import FAMILIES
from tests.support.family_engines import both_services, least_cache_tokens, request_of
from tests.support.matrix import ALONE, INPROC, name_of, rescoring
from tests.support.media_cases import Case, File
from tests.support.recipes import RECIPES

# Any two prompts fit together, and no two answers do. In the longer context every prompt crosses
# the CPU's first attention split and the first saved state, both at 256.
SHORT, LONG = 256, 768
LENGTHS = {SHORT: 160, LONG: 576}  # with the answer; long ones share the pages of their preamble
SHAPES = {"image": ((200, 90),), "video": (4, 2, (64, 64)), "audio": (1.5,)}
WORDS = "Count them: one, two, three, 10, 200. "  # so that a shared page ends after the media
PREAMBLE = "".join(f"{n:03} " for n in range(0, 900, 15))
DIVIDED = {"executor": "process", "pcp": 2, "max_num_batched_tokens": 45}


def cases(family, context):
    """Pairs that differ only in their media, and one that shares all up to its last words."""
    files = [File(kind, seed, SHAPES[kind]) for kind in FAMILIES[family] for seed in (1, 2)]
    subjects = files or ["The small cat sits on the table. " * 4, "The house is red. " * 6]
    questions = [(subject, "What is it?") for subject in subjects] + [(subjects[-1], "Why?")]
    opening = PREAMBLE * (context == LONG) + "Tell me: "
    return [Case((opening, subject, WORDS, question)) for subject, question in questions]


@functools.cache
def alone(family, context, folder, **settings):
    """The requests, which each fill most of the context, and their answers."""

    async def ask():
        flags = {"max_model_len": context} | ALONE | settings
        async with both_services(family, folder=folder, **flags) as engine:
            requests = []
            for seed, case in enumerate(cases(family, context)):
                prompt = (await answer(engine, request_of(case, max_tokens=1))).prompt_token_ids
                assert 256 * (context == LONG) < len(prompt) < context // 2
                length = LENGTHS[context] - len(prompt)
                options = {"max_tokens": length, "temperature": 1.0, "seed": seed, "logprobs": 1}
                requests.append(request_of(case, **options))
            return requests, [await answer(engine, request) for request in requests]

    return asyncio.run(ask())


def runs(family):
    """The short context holds no saved state, so a recurrent model would have no prefix hit."""
    ci, long = pytest.mark.ci, pytest.mark.long
    if not family.startswith("qwen3_5"):
        yield pytest.param(family, INPROC, SHORT, marks=long if family == "gemma4_text" else ci)
    yield pytest.param(family, INPROC, LONG, marks=ci if family == "qwen3_5_moe" else long)
    yield pytest.param(family, {"executor": "process", "pp": 2, "tp": 2}, LONG, marks=long)
    if not family.startswith("qwen3_5"):
        yield pytest.param(family, DIVIDED, LONG, marks=ci if family == "gemma4-small" else long)


@pytest.mark.parametrize(
    ("family", "placement", "context"),
    [run for family in FAMILIES for run in runs(family)],
    ids=lambda value: name_of(value) if isinstance(value, dict) else None,
)
def test_answers_in_a_crowd_equal_answers_alone_bit_for_bit(family, placement, context):
    assert_exact_in_a_crowd(family, placement, context)


def assert_exact_in_a_crowd(family, placement, context, folder=None, **settings):
    requests, expected = alone(family, context, folder, **settings)
    crowded = {"max_model_len": context, "max_num_batched_tokens": 7} | placement | settings
    crowded["pp"] = min(placement.get("pp", 1), RECIPES[family].most_stages)
    crowded["kv_cache_tokens"] = least_cache_tokens(family, **crowded)

    async def ask():
        async with both_services(family, folder=folder, **crowded) as engine:
            crowd = await asyncio.gather(*(answer(engine, request) for request in requests))
            again = [await answer(engine, requests[-2])]
            # In so small a cache, an answer evicts the window at the end of its own prompt.
            prompt = request_of(cases(family, context)[-2], max_tokens=1)
            await answer(engine, replace(prompt, cache_salt="anew"))
            again.append(await answer(engine, replace(requests[-1], cache_salt="anew")))
            rescored = await asyncio.gather(*(rescore(engine, request) for request in requests))
            return crowd, again, rescored, engine.status()

    async def rescore(engine, request):
        """Another's answer leads, so its own is scored on shared pages, which no cache held."""
        index = requests.index(request)
        own = expected[index]
        other = replace(own, token_ids=expected[index - 1].token_ids[:5])
        cold = replace(rescoring(request, [other, own]), cache_salt="rescoring")
        return join_replies([reply async for reply in engine.generate(cold, "test")])

    crowd, again, rescored, status = asyncio.run(ask())
    assert [own.logprobs for _, own in rescored] == [reply.logprobs for reply in expected]
    assert rescored[1][0].logprobs != expected[0].logprobs[:5]  # its tokens, behind other media
    assert list(map(bits, crowd + again)) == list(map(bits, expected + expected[-2:]))
    assert status.preemptions > 0
    assert again[-1].usage.cached_tokens > 0
    assert len({reply.digests[0].logits for reply in expected}) == len(expected)
    assert bool(status.encoders) == bool(status.region.total) == bool(FAMILIES[family])
