"""The exactness matrix: the same requests, alone and then crowded under many configurations."""

import asyncio
import random
from unittest import mock

import numpy as np
from msgspec.structs import replace

from decoder_service.executor import pipeline
from splitserve import Request, Sampling, StructuredOutputs, join_replies
from tests.support.engines import answer, bits, chat, running_engine
from tests.support.pictures import picture
from tests.support.telemetry import Scrape
from tests.support.tool_models import tool

PROMPTS = 34
RESCORED = (0, 1, 3, 6, 17)  # with no picture, one and two
CALLING = (2, 4)  # short, with no picture
WITH_LOGPROBS = ("logprobs", "logprobs and penalty")
ANSWER_TOKENS = 10
CONTEXT, LONG_CONTEXT = 256, 640
WORDS = "the a cat dog river stone green red runs sleeps over under why and tell me of".split()  # noqa: SIM905
SHARED_OPENING = "Answer in plain words, and say only what you know to be true. "

SCARCE = {"kv_cache_tokens": CONTEXT}  # room for one context, so a crowd must preempt
ROOMY = {"kv_cache_tokens": 1 << 16}
INPROC, PROCESS = {"executor": "inproc"}, {"executor": "process"}
DRAFTS, NO_DRAFTS = {"speculate": 15}, {"speculate": 0}
LONG = {"max_model_len": LONG_CONTEXT}  # the crowd then has the `long_prompts` too
ALONE = {**ROOMY, **INPROC, **NO_DRAFTS, "async_scheduling": False, "prefix_cache": False}

CONFIGURATIONS = [
    *(
        {**room, **placement, "async_scheduling": overlapped}
        for room, placement in (
            (SCARCE, INPROC | DRAFTS),
            (SCARCE, PROCESS | NO_DRAFTS),
            (ROOMY, INPROC | NO_DRAFTS),
            (ROOMY, PROCESS | DRAFTS),
        )
        for overlapped in (True, False)
    ),
    {**SCARCE, **DRAFTS, "pp": 2},
    {**ROOMY, **DRAFTS, "pp": 2, "async_scheduling": False},
    {**ROOMY, **NO_DRAFTS, "pp": 3, "max_num_batched_tokens": 100},
    {**ROOMY, **DRAFTS, "tp": 2},
    {**ROOMY, **NO_DRAFTS, "tp": 4},
    {**SCARCE, **DRAFTS, "pp": 2, "tp": 2},
    {**SCARCE, **DRAFTS, **LONG, "pcp": 2},
    {**ROOMY, **NO_DRAFTS, **LONG, "pcp": 3, "max_num_batched_tokens": 101},
    {**ROOMY, **DRAFTS, **LONG, "pcp": 2, "tp": 2, "async_scheduling": False},
    {**SCARCE, **DRAFTS, **LONG, "pcp": 2, "pp": 2},
    {**SCARCE, **INPROC, **DRAFTS, "prefix_cache": False},
    {**ROOMY, **INPROC, **DRAFTS, "prefix_cache": False, "max_num_batched_tokens": 2048},
    {**ROOMY, **INPROC, **DRAFTS, "max_num_batched_tokens": 7},
    {**ROOMY, **INPROC, "speculate": 3, "max_num_batched_tokens": 33},
]


def name_of(configuration):
    return ",".join(f"{setting}={value}" for setting, value in configuration.items())


def prompts(detail, media=picture, opening=SHARED_OPENING):
    """Some share an opening, and some differ only in their picture."""
    rng = random.Random(0)
    for index in range(PROMPTS):
        text = "Write a story about " + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        if index % 6 == 0:
            parts = [media(index % 4), "Describe this at length."]
        elif index == 17:
            parts = [media(0), "Compare it with this one.", media(1)]
        else:
            parts = [opening * (index % 2) + text]
        request = chat(*parts, detail=detail, max_tokens=ANSWER_TOKENS)
        yield replace(request, return_digests=True)


def long_prompts():
    """They cross splits of attention, at 256 and 512, and no count of ranks divides them."""
    rng = random.Random(0)
    opening = rng.choices(range(100, 400), k=100)
    for length, scores in (263, 1), (331, None), (521, None), (599, 0):
        tokens = *opening, *rng.choices(range(100, 400), k=length - len(opening))
        sampling = Sampling(temperature=0.0, max_tokens=ANSWER_TOKENS, prompt_logprobs=scores)
        yield Request(prompt_token_ids=tokens, sampling=sampling, return_digests=True)


def variants(request, greedy, seed):
    """The request under each option, chosen from its greedy answer so that the option bites."""
    options = {
        "greedy": {},
        "penalty": {"presence_penalty": -1.0},
        "bad words": {"bad_words": tuple(greedy.text.split()[:3]) or ("The",)},
        "logprobs": {"logprobs": 2},
        "logprobs and penalty": {"logprobs": 2, "presence_penalty": -1.0},
        "min_tokens": {"min_tokens": 6, "stop_token_ids": greedy.token_ids[:3][-1:]},
        "seeded": {"temperature": 1.0, "top_p": 0.95, "seed": seed},
    }
    if seed % 4 == 1:
        grammar = StructuredOutputs(regex="( [a-z]{1,5}[0-9])+")
        options["grammar"] = {"structured_outputs": grammar, "temperature": 1.0, "seed": seed}
        options["scored prompt"] = {"prompt_logprobs": seed % 3}
        options["choices"] = {"n": 3, "temperature": 1.0, "top_k": 40, "seed": seed}
    return {
        name: replace(request, sampling=replace(request.sampling, **changes))
        for name, changes in options.items()
    }


def with_calls(request, markers, seed):
    """Any model makes a forced call. One with markers is also drawn to reason, and then to call."""
    sampling = replace(request.sampling, temperature=1.0, seed=seed, max_tokens=50)
    tools = (tool("go", n={"type": "integer", "minimum": 0, "maximum": 99}),)
    request = replace(request, tools=tools, parallel_tool_calls=False, sampling=sampling)
    yield "forced call", replace(request, tool_choice="required", reasoning_effort="none")
    if markers:
        pulls = {"<think>": 30.0, "</think>": 6.0, "<tool_call>": 7.0}
        bias = {markers[marker]: pull for marker, pull in pulls.items()}
        yield "reasoning and call", replace(request, sampling=replace(sampling, logit_bias=bias))


def repetitive():
    """Groups of requests whose answers repeat themselves and then break off, in any model."""

    def ask(**options):
        options = {"max_tokens": 56, "ignore_eos": True, "seed": 1, "logprobs": 1} | options
        return replace(chat("Go on.", **options), return_digests=True)

    few = {"allowed_token_ids": (300, 301, 302)}
    mostly_one = few | {"temperature": 2.0, "logit_bias": {300: 8.0}}
    lines = StructuredOutputs(regex=r"((the cat sat\. ){2}[0-9] ){4}one two three four five")
    tools = (tool("go", to={"type": "string", "pattern": "^(the cat,){3}[01]{60}$"}),)
    call = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    return {
        "greedy": [
            ask(**few, logit_bias={300: 12.0}, frequency_penalty=0.5, repetition_penalty=1.01),
            ask(logit_bias={300: 60.0}, no_repeat_ngram_size=14),
            ask(**few, logit_bias={300: 50.0, 301: 99.0}, stop_token_ids=(301,), min_tokens=19),
        ],
        "sampled": [
            ask(**mostly_one, n=2, top_p=0.99),
            ask(**mostly_one, frequency_penalty=0.05),
            ask(**mostly_one, frequency_penalty=1.0),  # 0.05 rejects no draft of a trained model
        ],
        "grammars": [
            ask(structured_outputs=lines, max_tokens=120, stop=("three",)),
            ask(structured_outputs=lines, max_tokens=40, temperature=2.0, presence_penalty=1.0),
            ask(structured_outputs=StructuredOutputs(regex="[01]{56}"), temperature=2.0),
        ],
        "calls": [replace(ask(temperature=2.0, max_tokens=None), **call, reasoning_effort="none")],
    }


def drafts_so_far(metrics):
    """How many tokens were accepted, and how many rejected."""
    scrape = Scrape(metrics)
    accepted = scrape("splitserve_spec_decode_num_accepted_tokens_total")
    return np.array([accepted, scrape("splitserve_spec_decode_num_draft_tokens_total") - accepted])


async def answers_and_drafts(engine, requests):
    """Each request's choices, and the `drafts_so_far` of them all."""
    before = drafts_so_far(engine.observer.metrics.render().decode())
    answers = await asyncio.gather(*(_choices(engine, request) for request in requests))
    return answers, drafts_so_far(engine.observer.metrics.render().decode()) - before


def rescoring(request, answers):
    return replace(
        request, score_token_ids=tuple(each.token_ids for each in answers), return_digests=False
    )


async def _choices(engine, request):
    return join_replies([reply async for reply in engine.generate(request, "test")])


def all_bits(answers):
    return [list(map(bits, choices)) for choices in answers]


def most_shares(steps):
    """Into how many shares ranks have divided a step, as the prompt rows that each scored show."""
    return max(
        len({scores for result in results if (scores := result.prompt_scores)}) for results in steps
    )


class Matrix:
    """Holds each request's answer when it had an engine to itself."""

    def __init__(self, model, requests, markers=None, **settings):
        self.model, self.settings = model, {"max_model_len": CONTEXT} | settings
        # By (prompt's index, option's name). `alone` has the first choice, and `choices` all.
        self.requests, self.alone, self.choices = {}, {}, {}
        self.repeated = {}  # the choices of each of the `repetitive` requests, by group
        asyncio.run(self._answer_alone(requests, markers))

    async def _answer_alone(self, requests, markers):
        one_slot = {"max_num_seqs": 1}  # so that not even choices share a prefill
        async with running_engine(self.model, **self._with(ALONE | LONG | one_slot)) as engine:
            for index, request in enumerate(requests):
                greedy = await answer(engine, request)
                for name, variant in variants(request, greedy, seed=index).items():
                    choices = [greedy] if name == "greedy" else await _choices(engine, variant)
                    self._keep((index, name), variant, choices)
                for name, call in with_calls(request, markers, index) if index in CALLING else ():
                    self._keep((index, name), call, await _choices(engine, call))
                if index in RESCORED:
                    answers = [self.alone[index, name] for name in WITH_LOGPROBS]
                    again = rescoring(self.requests[index, "logprobs"], answers)
                    self._keep((index, "rescoring"), again, await _choices(engine, again))
            for index, request in enumerate(long_prompts()):
                self._keep((index, "long"), request, await _choices(engine, request))
            for name, group in repetitive().items():
                self.repeated[name], _ = await answers_and_drafts(engine, group)

    def _with(self, configuration):
        context = max(self.settings["max_model_len"], configuration.get("max_model_len", 0))
        return self.settings | configuration | {"max_model_len": context}

    def _keep(self, key, request, choices):
        self.requests[key], self.alone[key], self.choices[key] = request, choices[0], choices

    def check(self, configuration):
        with mock.patch.object(pipeline, "merge_results", wraps=pipeline.merge_results) as merge:
            asyncio.run(self._check(configuration))
        assert most_shares(call.args[0] for call in merge.mock_calls) == configuration.get("pcp", 1)

    async def _check(self, configuration):
        scarce = configuration["kv_cache_tokens"] == CONTEXT
        context = self._with(configuration)["max_model_len"]
        if scarce:
            configuration = configuration | {"kv_cache_tokens": context}
        keys = [key for key in self.requests if key[1] != "long" or context >= LONG_CONTEXT]
        random.Random(name_of(configuration)).shuffle(keys)
        # Two waves, so that the second finds the first one's prefixes.
        waves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        async with running_engine(self.model, **self._with(configuration)) as engine:
            crowd = []
            for wave in waves:
                crowd += await asyncio.gather(*(_choices(engine, self.requests[k]) for k in wave))
            preemptions = engine.status().preemptions
            # A few at a time, since a full step has no room for drafts.
            for name, group in repetitive().items():
                answers, drafts = await answers_and_drafts(engine, group)
                assert all_bits(answers) == all_bits(self.repeated[name]), name
                assert list(drafts > 0) == [configuration["speculate"] > 0] * 2, (name, drafts)

        different = [
            key
            for key, choices in zip(keys, crowd, strict=True)
            if list(map(bits, choices)) != list(map(bits, self.choices[key]))
        ]
        assert not different, f"{len(different)} of {len(keys)} answers differ: {different[:5]}"
        assert (preemptions > 0) == scarce, preemptions
        hits = any(reply.usage.cached_tokens for reply, *_ in crowd)
        assert hits == configuration.get("prefix_cache", True)
