"""Speculation on a trained model, whose answers repeat their prompts of their own accord."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from splitserve import StructuredOutputs
from tests.support.engines import chat, running_engine
from tests.support.matrix import ALONE, DRAFTS, ROOMY, all_bits, answers_and_drafts, name_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The ferry leaves the north pier at seven. The ferry leaves the south pier at nine. "
    "The bus leaves the north pier at ten, and the bus leaves the old market at noon."
)
TRIP = {
    "type": "object",
    "properties": {"place_of_departure": {"type": "string"}, "hour_of_day": {"type": "integer"}},
    "required": ["place_of_departure", "hour_of_day"],
    "additionalProperties": False,
}
TRIPS = StructuredOutputs(json_schema=json.dumps({"type": "array", "items": TRIP, "minItems": 3}))


def ask(task, **options):
    options = {"max_tokens": 64, "seed": 1, "logprobs": 2} | options
    return replace(chat(f"{task}\n\n{PASSAGE}", **options), return_digests=True)


COPY = "Repeat this text word for word."
GROUPS = {
    "greedy": [ask(COPY), ask(COPY, repetition_penalty=1.05, stop=("old market",))],
    "sampled": [ask(COPY, temperature=0.7, top_p=0.95, frequency_penalty=0.05, n=3)],
    "schema": [ask("List the trips as JSON.", structured_outputs=TRIPS, temperature=0.7, n=2)],
}


async def run(**settings):
    async with running_engine(MODEL, max_model_len=256, **settings) as engine:
        return {name: await answers_and_drafts(engine, group) for name, group in GROUPS.items()}


@pytest.fixture(scope="module")
def plain():
    return asyncio.run(run(**ALONE))


@pytest.mark.parametrize("placement", [{"executor": "inproc"}, {"pp": 2}], ids=name_of)
def test_drafts_hit_and_miss_and_change_no_bit(plain, placement):
    for name, (answers, drafts) in asyncio.run(run(**ROOMY, **DRAFTS, **placement)).items():
        expected, no_drafts = plain[name]
        assert all_bits(answers) == all_bits(expected), name
        assert all(drafts) and not any(no_drafts), (name, drafts)
    [[first, second]], _ = plain["schema"]
    assert first.token_ids != second.token_ids
