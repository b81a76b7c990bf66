"""Each backend's sampler against the reference, which the options' definitions are tested on."""

import random

import pytest
import torch
from msgspec.structs import replace
from scipy import stats

from shared.ops import load_ops
from shared.ops.sampling.interface import GrammarMasks, SamplerRows
from tests.support.devices import INTERPRETED
from tests.support.sampling import SamplerRig
from tests.support.token_options import WholeSpec

INF = torch.inf
WIDTHS = 24, 4200  # the second takes two blocks in Triton
SPECS = [
    WholeSpec(**{"temperature": 1.0, "seed": (-1) ** seed * 7**seed, "choice": seed} | options)
    for seed, options in enumerate(
        (
            {"temperature": 0.0, "top_k": 3},
            {"temperature": 0.6},
            {"temperature": 1e-40},
            {"temperature": 1e40, "top_k": 1},
            {"top_k": 5},
            {"top_p": 0.71},
            {"top_p": 1e-30},
            {"min_p": 0.2},
            {"temperature": 1.7, "top_k": 12, "top_p": 0.83, "min_p": 0.05},
            {"logit_bias": ((2, 9.5), (23, -4.0)), "repetition_penalty": 1.3},
            {"frequency_penalty": 0.7, "presence_penalty": -2.0, "temperature": 0.0},
            {"bad_words": ((9,), (1, 7), (2, 1, 8), (0, 2, 1, 5), (1, 2, 6), (1, 0, 1, 2, 1, 4))},
            {"no_repeat_ngram_size": 1},
            {"no_repeat_ngram_size": 3},
            {"min_tokens": 5, "end_tokens": (0, 5, 6)},
        )
    )
]


def cases(specs):
    return [((2, 1, 0, 1), (0, 1, 2, 1), spec) for spec in specs]


def coarse_logits(rows, width):
    """In quarters, so that many are equal."""
    logits = (8 * torch.randn(rows, width)).round() / 4
    logits[:, 3] = -INF
    return logits


def on_the_reference(compute):
    with torch.device("cpu") as cpu:
        return compute(load_ops(cpu, "reference"))


@pytest.mark.parametrize("width", WIDTHS)
def test_every_option_gives_the_references_bits_and_tokens(ops, width):
    logits = coarse_logits(len(SPECS), width)

    def steps(ops):
        rig = SamplerRig(ops, width, cases(SPECS))
        return [(rig.step(logits), rig.processed.tolist()) for _ in range(2)]

    expected = on_the_reference(steps)
    assert steps(ops) == expected
    changed = [row != given for row, given in zip(expected[0][1], logits.tolist(), strict=True)]
    assert changed == [False] + [True] * (len(SPECS) - 1)


def test_a_row_has_the_same_bits_alone_and_among_others(ops):
    specs = [replace(spec, logprobs=index % 3, digests=True) for index, spec in enumerate(SPECS)]
    logits = 3 * torch.randn(len(specs), 300)
    together = SamplerRig(ops, 300, cases(specs)).step(logits)
    for spec, row, sample in zip(specs, logits, together, strict=True):
        assert SamplerRig(ops, 300, cases([spec])).step(row) == (replace(sample, slot=0),)
    nudged = SamplerRig(ops, 300, cases(specs[:1])).step(logits[0] * (1 + 2**-8))
    assert nudged[0].score != together[0].score


def test_rows_after_drafts_draw_what_later_steps_would(ops):
    # The same logits each time, so that tokens repeat and each penalty and ban has work to do.
    options = SPECS[1], *SPECS[9:], WholeSpec(frequency_penalty=0.01, repetition_penalty=1.01)
    specs = [replace(spec, logprobs=1, digests=True) for spec in options]
    logits = 3 * torch.randn(len(specs), 1, 24).repeat(1, 5, 1)
    logits[-1, :, 7] = 50
    plain = SamplerRig(ops, 24, cases(specs))
    steps = [plain.step(logits[:, 0])]
    counts = plain.sampler.slots.counts[-1].clone()
    steps += [plain.step(logits[:, 0]) for _ in range(4)]
    expected = [list(samples) for samples in zip(*steps, strict=True)]
    drafts = [[sample.token for sample in samples[:4]] for samples in expected]
    assert drafts[-1] == [7] * 4 and len({sample.digests[1] for sample in expected[-1]}) == 5

    rig = SamplerRig(ops, 24, cases(specs))
    assert rig.check(logits, drafts) == expected
    assert torch.equal(rig.sampler.slots.counts[-1], counts)  # of the first row's token alone

    logits[:, 3] = torch.nan
    wrong = [[*own[:2], own[2] ^ 1, own[3]] for own in drafts]
    assert SamplerRig(ops, 24, cases(specs)).check(logits, wrong) == [own[:3] for own in expected]
    broken = SamplerRig(ops, 24, cases(specs)).check(logits, [[*own[:3], 0] for own in drafts])
    assert all([sample.fault for sample in own] == [False] * 3 + [True] for own in broken)


@pytest.mark.skipif(INTERPRETED, reason="it has no threads")
def test_the_bits_are_the_same_at_every_thread_count(ops):
    specs = [replace(spec, logprobs=2, digests=True) for spec in SPECS]
    logits, results = torch.randn(len(specs), 20_000), []
    for threads in 1, 2, 7:
        ops.set_threads(threads)
        results.append(SamplerRig(ops, 20_000, cases(specs)).step(logits))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("width", [1, 7, *WIDTHS])
def test_scores_match_float64_with_ties_to_the_lower_id(ops, width):
    logits = (8 * torch.randn(4, width)).round() / 4 + torch.tensor([[0], [1e3], [-50], [0]])
    logits[3, 1::2] = -INF
    counts = 0, 1, 5, width
    specs = [WholeSpec(temperature=9.0, seed=count, logprobs=count) for count in counts]
    samples = SamplerRig(ops, width, [((0,), (), spec) for spec in specs]).step(logits)
    for row, count, sample in zip(logits, counts, samples, strict=True):
        expected, order = row.double().log_softmax(0).tolist(), (-row).argsort(stable=True).tolist()
        assert sample.score.logprob == pytest.approx(expected[sample.token], abs=1e-5)
        assert sample.score.rank == order.index(sample.token) + 1
        top = tuple((token, pytest.approx(expected[token], abs=1e-5)) for token in order[:count])
        assert sample.score.top == top


@pytest.mark.parametrize("options", [{}, {"temperature": 1e-9, "top_k": 1, "top_p": 0.5}], ids=str)
def test_the_lowest_of_equals_is_the_best_and_a_broken_row_is_reported(ops, options):
    logits = torch.randn(5, 1001)
    logits[0, [1000, 300, 301, 777]] = 9
    logits[1, 1000], logits[2, 5] = torch.nan, INF
    logits[3:] = -INF
    logits[3, 600] = -1e30
    samples = SamplerRig(ops, 1001, cases([WholeSpec(**options)] * 5)).step(logits)
    assert [sample.token for sample in samples] == [300, 0, 0, 600, 0]
    assert [sample.fault for sample in samples] == [False, True, True, False, False]
    assert [sample.error is None for sample in samples] == [True, False, False, True, False]


@pytest.mark.parametrize("width", [33, 4200])
def test_a_grammars_mask_forbids_its_clear_bits(ops, width):
    rig, logits = SamplerRig(ops, width, cases([WholeSpec()] * 3)), torch.randn(3, width)
    bits = torch.randint(-(2**31), 2**31, (2, -(-width // 32)), dtype=torch.int32)
    ids = torch.arange(width)
    allowed = (bits[:, ids // 32] >> ids % 32 & 1).bool()
    expected = logits.masked_fill(~torch.stack([allowed[1], ids >= 0, allowed[0]]), -INF)
    slots, ints = rig.sampler.slots, torch.tensor([[0, 1, 2], [8] * 3, [0] * 3, [1, -1, 0]]).int()
    rows = SamplerRows(slots.options, rig.sampler._tokens, slots.counts, *ints[:3])
    ops.sampler.adjust(logits, rows, GrammarMasks(bits, ints[3]))
    assert torch.equal(logits, expected)


@pytest.mark.skipif(INTERPRETED, reason="too many rows for the interpreter")
@pytest.mark.parametrize("counter", ["seed", "choice", "length"])
def test_draws_follow_the_softmax_along_each_counter(ops, counter):
    logits, draws = torch.tensor([0.0, 1, -1, 0.5, 2, -2, -INF]), 1500

    def case(index):
        options = {} if counter == "length" else {counter: index}
        return (0,) * (1 if options else 1 + index), (), WholeSpec(temperature=0.8, **options)

    samples = SamplerRig(ops, 7, list(map(case, range(draws)))).step(logits)
    counts = torch.bincount(torch.tensor([sample.token for sample in samples]))
    assert len(counts) == 6

    def fit(temperature):
        expected = draws * (logits[:6].double() / temperature).softmax(0)
        return stats.chisquare(counts.cpu(), expected.cpu()).pvalue

    assert fit(0.8) > 1e-3
    assert fit(1.1) < 1e-6


def test_all_backends_draw_the_same_tokens_from_a_flat_distribution(ops):
    logits = torch.randn(12, 3 * 4096)
    seeds = [random.Random(row).randrange(-(2**63), 2**63) for row in range(12)]

    def tokens(ops, flip=0):
        specs = [WholeSpec(temperature=1.3, seed=seed ^ flip, choice=2) for seed in seeds]
        return [sample.token for sample in SamplerRig(ops, 3 * 4096, cases(specs)).step(logits)]

    assert tokens(ops) == on_the_reference(tokens) != on_the_reference(lambda r: tokens(r, 1 << 40))
