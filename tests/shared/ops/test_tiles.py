"""How the Triton backend divides its work. These run in the interpreter, and on a GPU."""

import pytest
import torch

from shared.ops import AttentionMetadata
from tests.shared.ops.test_attention import SCALE, SPLIT, Sequence, ints
from tests.support.devices import INTERPRETED

pytestmark = pytest.mark.parametrize(
    "ops", ["triton" if INTERPRETED else pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def launches(ops, monkeypatch):
    """The name, grid and constants of each."""
    if ops.name != "triton":
        pytest.skip("only the Triton backend has tiles")
    seen, launch = [], ops.launch

    def watched(kernel, grid, *arguments, **constants):
        seen.append((kernel.fn.__name__, grid, constants))
        launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(ops, "launch", watched)
    return seen


def written(ops, tokens, window=None):
    sequence = Sequence(ops, torch.float32, tokens, 16, [0, 0], window)
    sequence.write(torch.arange(tokens))
    return sequence


@pytest.mark.parametrize("table_pages", [2, 1000])  # without and with a launch of `merge`
def test_padding_rows_read_no_page_give_zeros_and_leave_the_others_alone(ops, table_pages):
    sequence, at, padding = written(ops, 9), [7, 8, 3], [0, 0, 0]
    table = torch.full((2, table_pages), 2**30, dtype=torch.int32)  # far outside the cache
    table[1, :2] = sequence.table[1]
    rows = AttentionMetadata(table[1:], ints([0, 0, 0, -1, -1, -1]), *[ints(at + padding)] * 2)
    q, out = torch.full((2, 6, 32), torch.nan)
    q[:3] = sequence.q[at]
    ops.attention(q, sequence.cache, rows, out, SCALE, ints([0, 0]))
    assert torch.equal(out[:3], sequence.attend(at))
    assert not out[3:].view(torch.int32).any()


@pytest.mark.parametrize("window", [None, 3 * SPLIT])
def test_splits_follow_the_context_however_long_it_may_be(ops, launches, window):
    sequence = written(ops, 4 * SPLIT + 9, window)
    at = [5, 4 * SPLIT - 1, 4 * SPLIT, SPLIT + 1]
    sequence.table = torch.nn.functional.pad(sequence.table, (0, 2**20), value=-1)
    part_floats, scratch, outs = len(at) * 2 * 20, ops._parts, []
    for room in 1, 2, 3, 50:  # where there is too little, the first part takes several splits
        ops._parts = scratch[: room * part_floats].fill_(torch.nan)
        launches.clear()
        outs.append(sequence.attend(at))
        assert launches[0][1][2] == room and len(launches) == 1 + (room > 1)
        if room > 1:
            counts = ops._parts.view(len(at), 2, room, 20)[:, 0, 0, 18].tolist()
            assert counts == [min(room, splits) for splits in (1, *[4 if window else 5] * 2, 2)]
    assert all(torch.equal(out, outs[0]) for out in outs)
    torch.testing.assert_close(outs[0], sequence.expected()[at])
