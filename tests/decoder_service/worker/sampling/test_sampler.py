"""The sampler on made-up logits, against each option's definition in plain Python."""

import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

from shared.ops import load_ops
from tests.support.sampling import SamplerRig
from tests.support.token_options import WholeSpec

VOCAB = 24
OPS, REFERENCE = (load_ops(torch.device("cpu"), name) for name in (None, "reference"))


def logits_of(seed):
    """In quarters, so that many are equal."""
    rng = random.Random(seed)
    return [round(rng.gauss(0, 1.5) * 4) / 4 for _ in range(VOCAB)]


def normalised(weights):
    return [weight / sum(weights) for weight in weights]


def in_order(values):
    return sorted(range(len(values)), key=lambda token: (-values[token], token))


def by_definition(logits, prompt, answer, spec):
    """The probability of each token."""
    text, scores = prompt + answer, []
    for token, score in enumerate(logits):
        score += dict(spec.logit_bias).get(token, 0)
        if token in text:
            score = (
                score / spec.repetition_penalty if score > 0 else score * spec.repetition_penalty
            )
        score -= spec.frequency_penalty * answer.count(token)
        score -= spec.presence_penalty * (token in answer)
        n, longer = spec.no_repeat_ngram_size, (*text, token)
        if (
            (token in spec.end_tokens and len(answer) < spec.min_tokens)
            or any((*answer, token)[-len(word) :] == word for word in spec.bad_words)
            or (n and any(text[i : i + n] == longer[-n:] for i in range(len(text) - n + 1)))
        ):
            score = -math.inf
        scores.append(score)
    order = in_order(scores)
    if spec.temperature == 0:
        return [float(token == order[0]) for token in range(VOCAB)]
    p = normalised([math.exp((score - max(scores)) / spec.temperature) for score in scores])
    p = normalised([share * (share >= spec.min_p * max(p)) for share in p])
    p = normalised([p[t] * (t in order[: spec.top_k or None]) for t in range(VOCAB)])
    if spec.top_p < 1:
        ahead = [sum(p[t] for t in order[: order.index(token)]) for token in range(VOCAB)]
        p = normalised([p[t] * (ahead[t] < spec.top_p) for t in range(VOCAB)])
    return p


def processed(ops, cases, spec):
    """The distribution for each (logits, prompt, answer)."""
    rig = SamplerRig(ops, VOCAB, [(prompt, answer, spec) for _, prompt, answer in cases])
    rig.step([logits for logits, _, _ in cases])
    return rig.processed.double().softmax(1).numpy()


def run(logits, specs, steps=1, prompt=(1, 2)):
    """Each spec's samples, from a model that always gives `logits`."""
    rig = SamplerRig(OPS, VOCAB, [(prompt, (), spec) for spec in specs])
    return list(zip(*[rig.step(logits) for _ in range(steps)], strict=True))


OPTIONS = [
    {"temperature": 0.6},
    {"temperature": 1e-30},
    {"top_k": 1},
    {"top_k": 5},
    {"top_p": 0.71},
    {"top_p": 1e-30},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"presence_penalty": 1.5},
    {"presence_penalty": -1.0},
    {"frequency_penalty": 0.75},
    {"frequency_penalty": -2.0},
    {"repetition_penalty": 2.0},
    {"repetition_penalty": 0.5},
    {"repetition_penalty": 1e30},
    {"repetition_penalty": 1e-30},
    {"logit_bias": ((3, 2.5), (0, -4.0))},
    {"logit_bias": ((7, 100.0),)},
    {"bad_words": ((1,), (0, 2), (2, 2, 0), (0, 3))},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 4},
    {"min_tokens": 4, "end_tokens": (0, 5, 6)},
    {
        "temperature": 1.7,
        "top_k": 12,
        "top_p": 0.83,
        "min_p": 0.05,
        "presence_penalty": -0.5,
        "frequency_penalty": 0.25,
        "repetition_penalty": 2.0,
        "logit_bias": ((1, 1.5),),
        "bad_words": ((1, 9),),
        "no_repeat_ngram_size": 3,
    },
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("ops", [OPS, REFERENCE], ids=lambda ops: ops.name)
def test_each_option_does_what_its_definition_says(ops, options):
    spec, cases, mattered = WholeSpec(**{"temperature": 1.0, **options}), [], False
    for seed in range(60):
        rng = random.Random(seed)
        prompt = tuple(rng.choices(range(4), k=rng.randint(1, 8)))
        cases.append((logits_of(seed), prompt, tuple(rng.choices(range(3), k=rng.randint(0, 8)))))
    for seed, (case, ours) in enumerate(zip(cases, processed(ops, cases, spec), strict=True)):
        wanted = by_definition(*case, spec)
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-30, err_msg=f"seed {seed}")
        mattered |= not np.allclose(ours, by_definition(*case, WholeSpec(temperature=1.0)))
    assert mattered


@pytest.mark.parametrize("options", OPTIONS[8:], ids=str)
def test_a_greedy_sequence_follows_the_definition_from_token_to_token(options):
    spec, logits, answer = WholeSpec(**{**options, "temperature": 0.0}), logits_of(3), ()
    logits[0], logits[1], logits[2], logits[3] = 4.0, 4.0, 3.5, 3.25
    for _ in range(10):
        answer += (by_definition(logits, (1, 2), answer, spec).index(1.0),)
    [samples] = run(logits, [spec], steps=10)
    assert tuple(sample.token for sample in samples) == answer


def test_top_p_on_a_large_vocabulary_keeps_what_a_full_sort_keeps():
    for seed, (spread, top_p) in enumerate([(0.01, 0.5), (1, 0.95), (4, 0.95), (4, 0.999)]):
        row = np.random.default_rng(seed).normal(0, spread, 49280).astype(np.float32)
        order = np.argsort(-row, kind="stable")
        mass = torch.from_numpy(row[order]).double().softmax(0).cumsum(0).numpy()
        rig = SamplerRig(OPS, len(row), [((1,), (), WholeSpec(temperature=1.0, top_p=top_p))])
        rig.step(row)
        assert set(np.flatnonzero(rig.processed[0] > -np.inf)) == set(
            order[: mass.searchsorted(top_p) + 1]
        )


@pytest.mark.parametrize(
    "options", [{"temperature": 1.3}, {"temperature": 0.8, "top_k": 10, "top_p": 0.9}], ids=str
)
def test_sampled_frequencies_pass_a_chi_square_test(options):
    logits = logits_of(1)
    specs = [WholeSpec(seed=n // 10, choice=n % 10, **options) for n in range(100)]
    tokens = [sample.token for samples in run(logits, specs, steps=40) for sample in samples]
    counts = np.bincount(tokens, minlength=VOCAB)

    def fit(spec):
        expected = np.array(by_definition(logits, (), (), spec)) * len(tokens)
        possible = expected > 0
        if counts[~possible].any():
            return 0.0
        return stats.chisquare(counts[possible], expected[possible]).pvalue

    assert fit(specs[0]) > 0.001
    assert fit(WholeSpec(**{**options, "temperature": options["temperature"] * 1.2})) < 1e-6


def test_a_draw_depends_on_seed_and_choice_and_not_on_neighbours():
    def tokens(*specs):
        return [sample.token for sample in run(logits_of(1), specs, steps=12)[-1]]

    spec = WholeSpec(temperature=1.0, seed=2**63 - 1)
    assert tokens(spec) == tokens(*[WholeSpec()] * 70, spec)
    assert tokens(spec) != tokens(WholeSpec(temperature=1.0, seed=-1))
    assert tokens(spec) != tokens(WholeSpec(temperature=1.0, seed=spec.seed, choice=1))
    assert tokens(spec, WholeSpec()) == tokens(WholeSpec())


def test_scores_are_the_models_own_with_ties_to_the_lower_id():
    logits = logits_of(2)
    assert len(set(logits)) < VOCAB
    order, wanted = in_order(logits), np.log(normalised([math.exp(x) for x in logits]))
    specs = [
        WholeSpec(logprobs=token + 1, temperature=0.1, logit_bias=((token, 100.0),))
        for token in range(VOCAB)
    ]
    for token, [sample] in enumerate(run(logits, specs)):
        assert (sample.token, sample.score.rank) == (token, order.index(token) + 1)
        assert sample.score.logprob == pytest.approx(wanted[token], abs=1e-5)
        assert sample.score.top == tuple(
            (other, pytest.approx(wanted[other], abs=1e-5)) for other in order[: token + 1]
        )


def test_the_digests_tell_the_logits_from_their_processing():
    def digests(logits, **options):
        return run(logits, [WholeSpec(**{"temperature": 1.0, **options}, digests=True)])[0][
            0
        ].digests

    logits = logits_of(1)
    base = digests(logits)
    assert digests(logits, seed=9) == base
    for other in (digests(logits, temperature=0.9), digests(logits, top_k=3)):
        assert (other[0] == base[0], other[1] == base[1]) == (True, False)
    logits[5] = float(np.nextafter(np.float32(logits[5]), np.float32(9)))
    assert digests(logits)[0] != base[0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_options_that_forbid_every_token_fail_their_own_sequence_alone(temperature):
    words = tuple((token,) for token in range(VOCAB))
    doomed = WholeSpec(bad_words=words, temperature=temperature, top_p=0.5, logprobs=1)
    failed, neighbour = run(logits_of(1), [doomed, WholeSpec()], steps=3)
    assert all("forbid every token" in s.error and 0 <= s.token < VOCAB for s in failed)
    assert [(s.token, s.error) for s in neighbour] == [(in_order(logits_of(1))[0], None)] * 3


@pytest.mark.filterwarnings("error")
def test_extreme_options_in_any_mix_still_give_a_token():
    rng, tiny, huge = random.Random(0), 5e-324, 1.7e308
    specs = [
        WholeSpec(
            temperature=rng.choice([0.0, tiny, 1e-30, 1.0, huge]),
            repetition_penalty=rng.choice([tiny, 1e-30, 1.0, 1e30, huge]),
            top_p=rng.choice([tiny, 1 - 2**-53, 1.0]),
            min_p=rng.choice([0.0, tiny, 1.0]),
            top_k=rng.choice([0, 1, VOCAB, 2**63 - 1]),
            no_repeat_ngram_size=rng.choice([0, 2, 2**63 - 1]),
            logit_bias=rng.choice([(), ((1, 100.0), (2, -100.0))]),
            frequency_penalty=rng.choice([-2.0, 0.0, 2.0]),
            logprobs=rng.choice([None, 0, VOCAB + 1]),
        )
        for _ in range(300)
    ]
    samples = [sample for samples in run(logits_of(1), specs, steps=3) for sample in samples]
    assert all(sample.error is None and 0 <= sample.token < VOCAB for sample in samples)


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_logits_that_overflowed_are_the_servers_fault_and_fail_no_rank(broken):
    specs = [WholeSpec(), WholeSpec(temperature=1.0, top_p=0.5, top_k=3, logprobs=2)]
    for logits in ([broken] * VOCAB, [broken, *logits_of(1)[1:]]):
        assert all(s.token == 0 and s.fault and "NaN" in s.error for [s] in run(logits, specs))
