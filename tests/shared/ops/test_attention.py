import math
from dataclasses import replace

import pytest
import torch

from encoder_service.tower.attention import PackedAttention
from shared.model.paging import PAGE_TOKENS
from shared.ops import AttentionMetadata
from tests.support.devices import INTERPRETED, rounded

SCALE = 0.3
SPLIT = 64 if INTERPRETED else 512  # a position at which the backends cut a sequence


def ints(values):
    return torch.as_tensor(values).to(torch.int32)


class Sequence:
    """Random tokens on shuffled pages of a cache that is otherwise full of NaN."""

    def __init__(self, ops, dtype, tokens, head_dim=24, kv_head_of=(0, 0, 0, 1), window=None):
        self.ops, self.dtype, self.window = ops, dtype, window
        self.head_dim, self.kv_head_of = head_dim, list(kv_head_of)
        self.q = torch.randn(tokens, len(kv_head_of) * head_dim)
        self.k, self.v = torch.randn(2, tokens, (max(kv_head_of) + 1) * head_dim)
        self.last_visible = torch.arange(tokens)
        self.paired = (ops.name, dtype, head_dim % 2) == ("avx512bf16", torch.bfloat16, 0)
        self.forget()

    def forget(self):
        pages = len(self.q) // PAGE_TOKENS + 2
        self.table = ints(torch.stack([torch.full([pages], -1), torch.randperm(pages)]))
        self.cache = self.ops.new_kv(pages, max(self.kv_head_of) + 1, self.head_dim, self.dtype)
        self.cache.data.fill_(torch.nan)

    def rows(self, at):
        return AttentionMetadata(
            self.table, ints([1] * len(at)), ints(at), ints(self.last_visible[at])
        )

    def write(self, at):
        self.ops.write_kv(self.k[at], self.v[at], self.cache, self.rows(at))

    def attend(self, at):
        q, heads = self.q[at], ints(self.kv_head_of)
        out = torch.empty_like(q)
        self.ops.attention(q, self.cache, self.rows(at), out, SCALE, heads, self.window)
        return out

    def run(self, chunk, start=0):
        """Fills the cache up to `start`, and computes the rest in chunks."""
        self.forget()
        self.write(torch.arange(start))
        outs = []
        for at in torch.arange(start, len(self.q)).split(chunk):
            self.write(at)
            outs.append(self.attend(at))
        return torch.cat(outs)

    def expected(self, values=None):
        def heads(x):
            return x.double().unflatten(1, (-1, self.head_dim)).transpose(0, 1)

        q = heads(rounded(self.ops, self.q, self.dtype))
        if self.paired:  # which rounds a query after scaling it
            scale = SCALE * torch.tensor(math.log2(math.e)).item()
            q = heads((self.q * scale).bfloat16()) / scale
        values = self.v if values is None else values
        k, v = (heads(x.to(self.dtype))[self.kv_head_of] for x in (self.k, values))
        at = torch.arange(len(self.q))
        seen = at <= self.last_visible[:, None]
        if self.window:
            seen &= at > at[:, None] - self.window
        scores = (q @ k.mT * SCALE).masked_fill(~seen, -torch.inf)
        return (scores.softmax(2) @ v).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize(
    ("head_dim", "kv_head_of"),
    [(64, [0, 0, 0, 1, 1, 1]), (18, [1, 0, 0]), (256, [0]), (512, [0, 0]), (8, [0] * 7)],
)
def test_attention_matches_float64(ops, dtype, head_dim, kv_head_of):
    sequence = Sequence(ops, dtype, SPLIT + 19, head_dim, kv_head_of)
    start, allowed = SPLIT - (3 if INTERPRETED else 36), 3e-5
    if ops.name == "triton" or sequence.paired:  # each share of the softmax is rounded
        allowed += torch.finfo(dtype).eps / 2 * sequence.expected(sequence.v.abs())[start:]
    assert ((sequence.run(50, start) - sequence.expected()[start:]).abs() <= allowed).all()


def test_a_head_of_an_odd_width_is_not_cut_into_pairs(ops, dtype):
    if ops.name == "triton":
        pytest.skip("Triton takes only even widths")
    sequence = Sequence(ops, dtype, 20, 5)
    torch.testing.assert_close(sequence.run(7), sequence.expected())


@pytest.mark.parametrize("window", [1, 21, SPLIT + 4])
def test_a_window_and_a_bidirectional_span_decide_what_is_seen(ops, window):
    sequence = Sequence(ops, torch.float32, SPLIT + 44, window=window)
    sequence.last_visible[SPLIT - 16 : SPLIT + 14] = SPLIT + 13
    torch.testing.assert_close(sequence.run(100, SPLIT - 56), sequence.expected()[SPLIT - 56 :])


@pytest.mark.parametrize("window", [1, 2, 7, 20])
def test_no_token_outside_a_rows_view_is_read(ops, dtype, window):
    """In pairs, such a token may share its words with the first or the last that is seen."""
    sequence = Sequence(ops, dtype, 34, window=window)
    expected = sequence.run(2, 32)
    for row in 32, 33:
        sequence.forget()
        sequence.write(torch.arange(row + 1 - window, row + 1))
        assert torch.equal(sequence.attend([row])[0], expected[row - 32])
    sequence.forget()
    sequence.write(torch.arange(34 - window, 33))
    assert sequence.attend([33]).isnan().all()


@pytest.mark.parametrize("broken", ["NaN", "overflow"])
def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(ops, dtype, broken):
    sequence = Sequence(ops, dtype, 7, kv_head_of=(0,))
    expected = sequence.run(7)
    sequence.v[3, 5] = (
        torch.nan if broken == "NaN" else -2 * torch.tensor(torch.finfo(dtype).max).float()
    )
    out = sequence.run(7)
    assert torch.equal(out[:3], expected[:3])
    assert not out[3:, 5].isfinite().any()


def test_pages_behind_the_window_may_be_gone(ops):
    sequence = Sequence(ops, torch.float32, SPLIT + 44, window=20)
    expected = sequence.run(1, SPLIT + 43)
    sequence.table[1, : (SPLIT + 24) // PAGE_TOKENS] = -1
    assert torch.equal(sequence.attend([SPLIT + 43]), expected)


def test_a_caches_pages_may_have_others_between_them(ops, dtype):
    sequence, at = Sequence(ops, dtype, 40), torch.arange(40)
    expected, dense = sequence.run(40), sequence.cache.data
    pool = dense.new_full((len(dense), 3, *dense.shape[1:]), torch.nan)
    sequence.cache = replace(sequence.cache, data=pool[:, 1])
    sequence.write(at)
    assert torch.equal(sequence.attend(at), expected)
    assert pool[:, ::2].isnan().all() and not pool[:, 1].isnan().all()


@pytest.mark.parametrize("window", [None, SPLIT + 14])
def test_prefill_and_decode_give_the_same_bits(ops, dtype, window):
    start, end = (126, 130) if INTERPRETED else (490, 531)
    sequence = Sequence(ops, dtype, end, window=window)
    prefill = sequence.run(end, start)
    for chunk in (1, 3) if INTERPRETED else (1, 2, 7, 33):
        assert torch.equal(sequence.run(chunk, start), prefill)

    # The control: the same keys and values in another order give other bits.
    for x in sequence.k, sequence.v:
        x[start * 3 // 5 : start * 4 // 5] = x[start * 3 // 5 : start * 4 // 5].flip(0)
    assert torch.allclose(sequence.run(1, start), prefill, atol=1e-5)
    assert not torch.equal(sequence.run(1, start), prefill)


@pytest.mark.parametrize("window", [None, SPLIT + 14])
def test_a_row_that_spans_three_splits_has_the_same_bits_alone_and_in_a_crowd(ops, dtype, window):
    """On a GPU a lone row's splits go to several programs, and a crowd's do not."""
    tokens, crowd = 2 * SPLIT + 30, 128
    sequence = Sequence(ops, dtype, tokens, 16, [0, 1], window)
    together = sequence.run(crowd, tokens - crowd)
    for back in 1, 30, 31:
        assert torch.equal(sequence.attend([tokens - back])[0], together[-back])
    allowed = max(3e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(together, sequence.expected()[-crowd:], atol=allowed, rtol=allowed)


def test_more_heads_may_share_a_kv_head_than_a_tile_has_rows(ops):
    sequence = Sequence(ops, torch.float32, 3, 8, [0] + [1] * 70)
    torch.testing.assert_close(sequence.run(3), sequence.expected())


def test_a_head_has_the_same_bits_in_any_share_of_the_heads(ops, dtype):
    start, tokens = (62, 66) if INTERPRETED else (250, 270)
    whole = Sequence(ops, dtype, tokens, 16, [0, 0, 0, 1, 1, 1, 2, 2, 2])
    expected = whole.run(20, start)
    for first, end in (0, 2), (2, 7), (7, 8):
        low, high = first // 3, (end - 1) // 3 + 1
        share = Sequence(ops, dtype, tokens, 16, [head // 3 - low for head in range(first, end)])
        share.q = whole.q[:, first * 16 : end * 16]
        share.k, share.v = (x[:, low * 16 : high * 16] for x in (whole.k, whole.v))
        assert torch.equal(share.run(20, start), expected[:, first * 16 : end * 16])
        share.k = share.k.roll(1, 0)
        assert not torch.equal(share.run(20, start), expected[:, first * 16 : end * 16])


def test_the_cache_rounds_as_torch_does(ops, dtype):
    sequence = Sequence(ops, dtype, 40, 64, [0], window=1)
    sequence.v *= 2.0 ** torch.randint(-30, 13, sequence.v.shape)
    sequence.v[0, :4] = 1 + torch.tensor([2**-8, 3 * 2**-8, 2**-11, 3 * 2**-11])  # ties
    assert torch.equal(sequence.run(40), sequence.v.to(dtype).float())


@pytest.mark.parametrize("pairs", [12, 5])
def test_rope_kv_stores_the_rotated_keys(ops, pairs):
    sequence, at = Sequence(ops, torch.float32, 20), torch.arange(20)
    q, k, (cos, sin) = sequence.q.clone(), sequence.k.clone(), torch.rand(2, 20, pairs)
    ops.rope_kv(sequence.q, sequence.k, sequence.v, cos, sin, sequence.cache, sequence.rows(at))
    ops.rope(q, cos, sin, 24)
    ops.rope(k, cos, sin, 24)
    assert torch.equal(sequence.q, q)
    assert torch.equal(sequence.k, k)
    torch.testing.assert_close(sequence.attend(at), sequence.expected())


def test_attention_of_every_row_to_every_row_matches_float64(ops):
    for tokens, heads, head_dim in (
        (1, 2, 64),
        (SPLIT + 5, 2, 72),
        (30, 3, 80),
        (17, 1, 128),
    ):
        q, k, v = torch.randn(tokens, 3 * heads * head_dim).chunk(3, 1)
        out = torch.empty(q.shape)
        PackedAttention(heads, head_dim, out.dtype, ops)(q, k, v, out, (tokens,))
        split = (x.double().view(tokens, heads, -1).transpose(0, 1) for x in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(*split)
        torch.testing.assert_close(out, expected.transpose(0, 1).flatten(1).float())


def test_a_tower_rounds_its_keys_and_values_only_where_the_backend_gains_by_it(ops, dtype):
    q, k, v = torch.randn(3, 4, 32)
    out = torch.empty_like(q)
    PackedAttention(2, 16, dtype, ops)(q, k, v, out, (1,) * 4)
    rounds = ops.name == "triton" or (ops.name, dtype) == ("avx512bf16", torch.bfloat16)
    assert torch.equal(out, v.to(dtype).float() if rounds else v)


def test_rows_of_one_sequence_need_not_be_neighbours_or_in_order(ops):
    sequence = Sequence(ops, torch.float32, 200, kv_head_of=[0], window=20)
    at = [150, 151, 199, 198, 3, 4, 4, 5]
    sequence.write(torch.arange(200))
    sequence.table[1, 1:8] = -1  # no row sees these pages
    torch.testing.assert_close(sequence.attend(at), sequence.expected()[at])
