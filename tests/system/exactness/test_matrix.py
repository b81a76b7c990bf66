import math
import re

import pytest

from tests.support.engines import REAL_MODEL, bits, encoder_service
from tests.support.matrix import (
    CALLING,
    CONFIGURATIONS,
    PROMPTS,
    RESCORED,
    WITH_LOGPROBS,
    Matrix,
    name_of,
    prompts,
)
from tests.support.tiny_model import CHAT_TEMPLATE
from tests.support.tool_models import token_ids, tool_model

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("tiny", "float32"), id="tiny-float32"),
        pytest.param(("tiny", "bfloat16"), id="tiny-bfloat16", marks=pytest.mark.ci),
        pytest.param((REAL_MODEL, "bfloat16"), id="real-bfloat16", marks=pytest.mark.long),
    ],
)
def matrix(request, tiny, tmp_path_factory):
    name, dtype = request.param
    model, detail, markers = name, "low", None
    if name == "tiny":
        model = tool_model(tiny, tmp_path_factory.mktemp(name) / name, "hermes", CHAT_TEMPLATE)
        detail, markers = "auto", token_ids(model)
    with encoder_service(model, "--dtype", dtype) as encoder:
        yield Matrix(model, prompts(detail), markers, dtype=dtype, encoder=(encoder,))


def in_its_tier(configuration):
    ranks = math.prod(configuration.get(flag, 1) for flag in ("pp", "tp", "pcp"))
    return pytest.param(configuration, marks=pytest.mark.ci if ranks > 2 else ())


@pytest.mark.parametrize("configuration", list(map(in_its_tier, CONFIGURATIONS)), ids=name_of)
def test_answers_in_a_crowd_equal_answers_alone_bit_for_bit(matrix, configuration):
    matrix.check(configuration)


@pytest.mark.parametrize(
    ("option", "without"),
    [
        ("penalty", "greedy"),
        ("bad words", "greedy"),
        ("logprobs and penalty", "logprobs"),
        ("min_tokens", "greedy"),
        ("seeded", "greedy"),
    ],
)
def test_each_option_changes_tokens(matrix, option, without):
    alone = matrix.alone
    assert any(alone[i, option].token_ids != alone[i, without].token_ids for i in range(PROMPTS))


def test_a_grammar_binds_and_choices_differ(matrix):
    assert re.fullmatch("( [a-z]{1,5}[0-9])+( [a-z]*)?", matrix.alone[1, "grammar"].text)
    assert len({choice.token_ids for choice in matrix.choices[1, "choices"]}) == 3


def test_calls_are_made_and_reasoning_comes_before_some(matrix):
    answers = {key: it for key, it in matrix.alone.items() if "call" in key[1]}
    assert {index for index, _ in answers} == set(CALLING)
    for (_, name), answer in answers.items():
        assert [(call.name, call.complete) for call in answer.tool_calls] == [("go", True)]
        assert bool(answer.usage.reasoning_tokens) == (name == "reasoning and call")


def test_answers_that_invite_drafts_end_by_each_stop_rule(matrix):
    [*_, [by_id]] = matrix.repeated["greedy"]
    [[by_text], [by_length], _] = matrix.repeated["grammars"]
    assert (by_id.finish_reason, by_id.token_ids) == ("stop", (300,) * 19 + (301,))
    assert by_text.finish_reason == "stop" and by_text.text.endswith("one two ")
    assert (by_length.finish_reason, len(by_length.token_ids)) == ("length", 40)
    [[called]] = matrix.repeated["calls"]
    assert [(call.name, call.complete) for call in called.tool_calls] == [("go", True)]


def test_logprobs_change_what_is_reported_and_not_the_tokens(matrix):
    for index in range(PROMPTS):
        plain, scored = matrix.alone[index, "greedy"], matrix.alone[index, "logprobs"]
        assert scored.token_ids == plain.token_ids
        assert not plain.logprobs
        assert [(entry.rank, len(entry.top)) for entry in scored.logprobs] == [(1, 2)] * len(
            plain.token_ids
        )


def test_rescoring_reports_what_generating_did(matrix):
    for index in RESCORED:
        generated = [matrix.alone[index, name].logprobs for name in WITH_LOGPROBS]
        assert [choice.logprobs for choice in matrix.choices[index, "rescoring"]] == generated
    assert matrix.alone[0, "rescoring"].logprobs != matrix.alone[6, "rescoring"].logprobs


def test_min_tokens_holds_off_a_stop_id_that_greedy_chooses_early(matrix):
    for index in range(PROMPTS):
        [stop] = matrix.requests[index, "min_tokens"].sampling.stop_token_ids
        tokens = matrix.alone[index, "min_tokens"].token_ids
        assert stop in matrix.alone[index, "greedy"].token_ids[:3]
        assert len(tokens) > 6 and stop not in tokens[:6]


def test_the_same_text_with_another_picture_gives_other_bits(matrix):
    first, other, same = (bits(matrix.alone[index, "greedy"]) for index in (0, 6, 12))
    assert first == same
    assert first != other
