"""How the Triton backend divides its work. These run in the interpreter, and on a GPU."""

import pickle

import pytest
import torch

from shared.device import open_device
from shared.model.quantization.matrix import W8A8, CodeFormat, seeded
from shared.ops import AttentionMetadata
from shared.ops.autotune import PLAIN, tuner
from shared.ops.autotune.__main__ import CandidateChecker
from tests.shared.ops.test_attention import SCALE, SPLIT, Sequence, ints
from tests.shared.ops.test_experts import grouped, routed
from tests.shared.ops.test_linear import linear
from tests.support.devices import INTERPRETED

pytestmark = pytest.mark.parametrize(
    "ops", ["triton" if INTERPRETED else pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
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


@pytest.fixture
def tune(ops, monkeypatch, tmp_path):
    """In the interpreter the trials are small, and run in this process, where it is set up."""
    from shared.ops.gpu import trials

    device = open_device(ops.device)

    class InProcess(CandidateChecker):
        def measure(self, trial, name, timeout_s):
            return super().measure(pickle.loads(pickle.dumps(trial)), name)

        def _seconds(self, run):
            """Each form is faster than the one before."""
            return next(seconds)

        def close(self):
            pass

    if INTERPRETED:
        seconds = iter(range(1000, 0, -1))
        monkeypatch.setattr(tuner, "TrialProcess", lambda _: InProcess(device))
        sizes = {"_COLD_BYTES": 1 << 16, "_CHUNK_ROWS": 35, "_ROUNDED_OUTPUTS": 0}
        for name, size in sizes.items():
            monkeypatch.setattr(trials, name, size)
    monkeypatch.setenv("SPLITSERVE_CACHE_DIR", str(tmp_path))
    return lambda decoding: trials.tune(device, ops, decoding, budget_s=500)


def tile_of(launch):
    return [launch[2].get(name) for name in ("ROWS", "COLUMNS", "TERMS", "num_warps", "num_stages")]


@pytest.mark.parametrize("gated", [False, True])
def test_a_product_takes_the_tile_kept_for_its_rows_and_has_the_same_bits(
    ops, dtype, tune, launches, gated
):
    x, residual = torch.randn(300, 290), torch.randn(300, 70)
    matrices, biases = torch.randn(2, 70, 290).to(dtype) / 17, torch.randn(2, 70)
    weight = ops.pack_gated(*matrices, *biases) if gated else ops.pack(matrices[0], biases[0])

    def product(rows):
        out = torch.empty(rows, 70)
        ops.linear(x[:rows], weight, out, residual[:rows], "silu")
        return out

    expected, (shape,) = product(300), ops.tiles.most_rows
    results = {result.subject: result for result in tune(decoding=True)}
    ranges = {"1 to 16": 16, "17 to 64": 17, "65 to 256": 256, "257 or more": 257}
    assert len(results) == (2 if dtype == torch.float32 else 4)
    for name, rows in ranges.items():
        assert torch.equal(product(rows), expected[:rows])
        if result := results.get(f"{shape}, {name} rows"):
            used = type(shape.plain())(*tile_of(launches[-1]))
            assert result.kept == (PLAIN if used == shape.plain() else str(used))
            assert not INTERPRETED or (result.kept != PLAIN and not result.dropped)


@pytest.mark.parametrize("encoding", [CodeFormat("int4", 64), W8A8], ids=str)
def test_a_quantised_product_has_its_tiles_proved_on_its_own_kind_of_codes(
    ops, tune, launches, encoding
):
    matrix, x = seeded(20, 320, encoding, torch.float16), torch.randn(3, 320)
    weight = ops.pack(matrix)
    expected = linear(ops, x, weight)
    (result,) = tune(decoding=False)
    assert torch.equal(linear(ops, x, weight), expected)
    assert {launch[2]["CODES"] for launch in launches if launch[0] == "linear"} == {encoding.kind}
    assert not INTERPRETED or (result.kept != PLAIN and not result.dropped)


def test_a_grouped_product_takes_a_tile_for_one_experts_share_of_the_rows(ops, tune, launches):
    x, routing = torch.randn(90, 70), routed(ops, torch.randn(90, 12), 2)
    weight = ops.pack_experts(*torch.randn(2, 12, 20, 70).half())
    expected, (shape,) = grouped(ops, x, weight, routing, "silu"), ops.tiles.most_rows
    (result,) = tune(decoding=False)
    assert torch.equal(grouped(ops, x, weight, routing, "silu"), expected)
    used = type(shape.plain())(*tile_of(launches[-1]))
    assert result.kept == (PLAIN if used == shape.plain() else str(used))
    assert not INTERPRETED or (
        used in shape._replace(experts=0).candidates(15) and not result.dropped
    )


@pytest.mark.parametrize("few", [True, False])  # between them they have every candidate
def test_attention_takes_the_tile_kept_for_its_rows_and_has_the_same_bits(
    ops, dtype, tune, launches, few, monkeypatch
):
    from shared.ops.gpu import tiles

    if INTERPRETED:
        monkeypatch.setattr(tiles, "ROW_LIMITS", (0, 1, 2))
    rows = tiles.ROW_LIMITS[-1] + (not few)
    sequence = Sequence(ops, dtype, SPLIT + rows - 1, 16, [0, 0])
    expected, (shape,) = sequence.run(rows, SPLIT - 1), ops.tiles.most_rows
    results = tune(decoding=False)
    assert len(results) == (dtype != torch.float32 or few)
    launches.clear()
    assert torch.equal(sequence.attend(list(range(SPLIT - 1, len(sequence.q)))), expected)
    if INTERPRETED:
        assert not any(result.dropped for result in results)
        last, (_, _, used) = [shape.plain(), *shape.candidates(rows)][-1], launches[0]
        assert (used["QUERIES"], used["num_stages"]) == (last.queries, last.stages)


def test_a_tile_that_cuts_the_keys_elsewhere_is_dropped(ops, tune, monkeypatch):
    """The control: the trial's inputs do show another order of terms."""
    if not INTERPRETED:
        pytest.skip("a child process would not see the planted tile")
    Sequence(ops, torch.float32, 2, 16, [0, 0]).run(2)
    (shape,) = ops.tiles.most_rows
    monkeypatch.setattr(type(shape), "candidates", lambda s, _: [s.plain()._replace(keys=32)])
    (result,) = tune(decoding=False)
    assert result.kept == PLAIN and "other bits" in result.dropped[0].reason
