import random

import pytest

from decoder_service.plan import Chunk, EmbeddingRows
from decoder_service.worker.division import divide

DECODING, DRAFTING = Chunk(8, 40, 1, True, 7), Chunk(9, 40, 21, True, 7, drafts=(5,) * 20)


def cells(chunks):
    return [(c.slot, position) for c in chunks for position in range(c.start, c.start + c.count)]


def keys_seen(chunks):
    return sum(position + 1 for _, position in cells(chunks))


def mixed_step(seed):
    rng = random.Random(seed)
    chunks = [
        Chunk(slot, rng.randrange(4000), rng.randint(1, 200), rng.random() < 0.5)
        for slot in range(rng.randint(0, 5))
    ]
    chunks += Chunk(7, 300, 101, True), DECODING, DRAFTING
    return tuple(rng.sample(chunks, len(chunks)))


@pytest.mark.parametrize("ranks", [2, 3, 4, 7])
def test_every_row_has_one_owner_and_all_ranks_have_the_same_work(ranks):
    for chunks in map(mixed_step, range(50)):
        shares, common = divide(chunks, ranks, least_rows=1)
        assert sorted(cells(sum(shares, common))) == sorted(cells(chunks))
        assert len({(len(cells(share)), keys_seen(share)) for share in shares}) == 1
        assert all(chunk.count <= 2 * ranks for chunk in common if not chunk.drafts)


def test_control_consecutive_halves_would_not_have_the_same_work():
    assert keys_seen([Chunk(0, 50, 50, False)]) > 2 * keys_seen([Chunk(0, 0, 50, False)])


def test_every_rank_draws_the_plans_tokens_in_the_plans_order():
    def draws(chunks):
        return [(c.slot, c.start + c.count, c.drafts) for c in chunks if c.samples]

    for chunks in map(mixed_step, range(50)):
        division = divide(chunks, 3, least_rows=1)
        assert all(draws(division.chunks_of(rank)) == draws(chunks) for rank in range(3))
        assert {DECODING, DRAFTING} < set(division.common)


def test_embedding_rows_follow_their_positions():
    rows = EmbeddingRows(1, 30, 101, 3), EmbeddingRows(2, 0, 105, 4)
    shares, common = divide((Chunk(0, 100, 9, True, rows=rows),), 2, least_rows=1)
    assert [[(c.start, c.rows) for c in share] for share in (*shares, common)] == [
        [(100, (EmbeddingRows(1, 30, 101, 1),)), (106, (EmbeddingRows(2, 1, 106, 2),))],
        [(102, (EmbeddingRows(1, 31, 102, 2),)), (104, (EmbeddingRows(2, 0, 105, 1),))],
        [(108, (EmbeddingRows(2, 3, 108, 1),))],
    ]


def test_a_step_with_few_prompt_rows_is_not_divided():
    prompts = Chunk(0, 0, 8, False), Chunk(1, 0, 9, True)
    assert divide(prompts, 2, least_rows=16)
    assert not divide(prompts, 2, least_rows=17)
    assert not divide(prompts, 1, least_rows=1)
    assert not divide((DECODING, DRAFTING), 2, least_rows=1)
