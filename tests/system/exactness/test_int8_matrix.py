"""The exactness matrix under `--quantization int8`."""

import pytest

from tests.support.engines import bits, encoder_service
from tests.support.matrix import CONFIGURATIONS, Matrix, name_of, prompts

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(
    scope="module", params=["float32", pytest.param("bfloat16", marks=pytest.mark.long)]
)
def matrix(request, tiny):
    dtype = request.param
    with encoder_service(tiny, "--dtype", dtype, "--quantization", "int8") as encoder:
        yield Matrix(tiny, prompts("auto"), dtype=dtype, quantization="int8", encoder=(encoder,))


def in_its_tier(configuration):
    """CI has the one with most in it: both kinds of ranks, preemption and prefix hits."""
    in_ci = configuration.get("pp") == configuration.get("tp") == 2
    return pytest.param(configuration, marks=pytest.mark.ci if in_ci else pytest.mark.long)


@pytest.mark.parametrize("configuration", list(map(in_its_tier, CONFIGURATIONS)), ids=name_of)
def test_answers_in_a_crowd_equal_answers_alone_bit_for_bit(matrix, configuration):
    matrix.check(configuration)


@pytest.mark.ci
def test_the_same_text_with_another_picture_gives_other_bits(matrix):
    first, other, same = (bits(matrix.alone[index, "greedy"]) for index in (0, 6, 12))
    assert first == same != other
