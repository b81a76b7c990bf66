"""Embeddings, rotary angles, and what padding rows do."""

import pytest
import torch

from shared.ops import AttentionMetadata


def rows_at(slots, positions, table=((0,),)):
    table, slots, positions = (
        torch.tensor(x, dtype=torch.int32) for x in (table, slots, positions)
    )
    return AttentionMetadata(table, slots, positions, positions)


@pytest.mark.parametrize("width", [5, 1030])
def test_a_row_gets_its_tokens_embedding_and_padding_gets_zeros(ops, dtype, width):
    table, tokens = torch.randn(9, width).to(dtype), torch.tensor([[1, 8, 3], [0, 5, 7]]).int()
    out = torch.full((4, width + 3), torch.nan)
    ops.embed(table, tokens, rows_at([1, 0, 0, -1], [2, 0, 1, 0]), out[:, 3:], 1.5)
    assert torch.equal(out[:3, 3:], table[[7, 1, 8]].float() * 1.5)
    assert out[3, 3:].eq(0).all() and out[:, :3].isnan().all()


def test_angles_are_rounded_to_float32_and_their_functions_are_exact(ops):
    positions = torch.randint(2**22, (3, 12)).int()
    positions[:, :4] = torch.arange(4)
    axes, frequencies = torch.arange(40).int() % 3, 1e6 ** -torch.linspace(0, 1, 40)
    cos, sin = torch.empty(2, 12, 40)
    ops.rope_angles(positions, axes, frequencies, 1.25, cos, sin)
    angles = (positions[axes.long()].T.float() * frequencies).double()
    assert torch.equal(cos, angles.cos().float() * 1.25)
    assert torch.equal(sin, angles.sin().float() * 1.25)


def test_padding_rows_write_nothing_and_change_no_other_row(ops, dtype):
    x, angles, heads = torch.randn(3, 8, 32), torch.randn(8, 8), torch.arange(2).int()
    x[:, 5:] = torch.nan

    def step(count, slots):
        cache, (q, k, v) = ops.new_kv(3, 2, 16, dtype), x[:, :count].clone()
        cache.data.zero_()
        rows = rows_at(slots, [0, 1, 2, 0, 1, 0, 0, 0][:count], table=((2,), (0,)))
        out = torch.full((count, 32), 7.0)
        ops.rope_kv(q, k, v, angles[:count], angles[:count], cache, rows)
        ops.attention(q, cache, rows, out, 0.25, heads)
        return out, cache.data

    real = [0, 0, 0, 1, 1]
    (out, cache), (padded_out, padded_cache) = step(5, real), step(8, real + [-1] * 3)
    assert torch.equal(padded_out[:5], out) and padded_out[5:].eq(0).all()
    assert torch.equal(padded_cache, cache)
    assert not torch.equal(step(8, real + [1] * 3)[1], cache)
