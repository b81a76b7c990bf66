import math

import numpy as np
import pytest
import torch

from shared.model.elementary import exp, log, power, rotary_frequencies

EXPONENTS = np.random.default_rng(0).uniform(-700, 700, 10_000)


def test_they_are_accurate_to_the_last_bits():
    numbers = np.concatenate([np.exp(EXPONENTS), np.linspace(0.5, 2, 1000), [5e-324]])
    np.testing.assert_allclose(log(numbers), np.log(numbers), rtol=1e-15)
    np.testing.assert_allclose(exp(EXPONENTS), np.exp(EXPONENTS), rtol=1e-15)
    bases = np.linspace(0, 50, 1000)
    np.testing.assert_allclose(power(bases, 2.4), bases**2.4, rtol=1e-14)


def test_a_number_gives_a_plain_float():
    assert [log(1.0), exp(0.0), log(2)] == [0.0, 1.0, math.log(2)]
    assert type(log(2)) is type(exp(1.0)) is float


@pytest.mark.parametrize("theta", [100, 1e4, 5e5, 1e6])
def test_rotary_frequencies_are_transformers_formula_with_its_power_correctly_rounded(theta):
    for width in 16, 40, 128, 512:
        periods = theta ** (torch.arange(0, width, 2).float() / width).double()
        assert np.array_equal(rotary_frequencies(theta, width), 1 / periods.float())
