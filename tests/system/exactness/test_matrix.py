import re

import pytest

from tests.support.engines import REAL_MODEL, bits, encoder_service
from tests.support.matrix import (
    CONFIGURATIONS,
    PROMPTS,
    RESCORED,
    WITH_LOGPROBS,
    Matrix,
    name_of,
    prompts,
)

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("tiny", "float32"), id="tiny-float32"),
        pytest.param(("tiny", "bfloat16"), id="tiny-bfloat16", marks=pytest.mark.ci),
        pytest.param((REAL_MODEL, "bfloat16"), id="real-bfloat16", marks=pytest.mark.long),
    ],
)
def matrix(request, tiny):
    name, dtype = request.param
    model, detail = (tiny, "auto") if name == "tiny" else (name, "low")
    with encoder_service(model, "--dtype", dtype) as encoder:
        yield Matrix(model, prompts(detail), dtype=dtype, encoder=(encoder,))


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=name_of)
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
