"""The exactness matrix. With a GPU for each rank it runs on NCCL, and otherwise on gloo."""

import pytest

from tests.support.engines import bits, encoder_service
from tests.support.matrix import CONFIGURATIONS, SHARED_OPENING, Matrix, name_of, prompts

pytestmark = pytest.mark.gpu

SPLIT = 512  # of attention, in Triton
LONG_OPENING = SHARED_OPENING * 12 + SHARED_OPENING[:30]  # about 475 tokens


@pytest.fixture(scope="module", params=["float32", "bfloat16", "bfloat16 int8"])
def matrix(request, tiny, device_name):
    dtype, _, quantization = request.param.partition(" ")
    flags = "--dtype", dtype, "--quantization", quantization or "none", "--device", device_name
    with encoder_service(tiny, *flags) as encoder:
        yield Matrix(
            tiny,
            prompts("auto", opening=LONG_OPENING),
            dtype=dtype,
            quantization=quantization or None,
            device=device_name,
            encoder=(encoder,),
            max_model_len=SPLIT + 64,
        )


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=name_of)
def test_answers_in_a_crowd_equal_answers_alone_bit_for_bit(matrix, configuration):
    matrix.check(configuration)


def test_prompts_and_answers_cross_a_split_of_attention(matrix):
    from shared.ops.gpu.tiles import SPLIT_KEYS

    lengths = [(len(r.prompt_token_ids), len(r.token_ids)) for r in matrix.alone.values()]
    assert SPLIT == SPLIT_KEYS
    assert any(prompt > SPLIT for prompt, _ in lengths)
    assert any(prompt < SPLIT < prompt + answer - 1 for prompt, answer in lengths)


def test_the_same_text_with_another_picture_gives_other_bits(matrix):
    first, other, same = (bits(matrix.alone[index, "greedy"]) for index in (0, 6, 12))
    assert first == same != other
