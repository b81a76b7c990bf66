"""Logarithms, exponentials and powers in float64 that have the same bits on every CPU.

Those of NumPy, torch and the C library each pick their code by the instruction set. These use only
operations whose result IEEE 754 fixes.
"""

import decimal
import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Reals = TypeVar("Reals", float, NDArray[np.float64])

# ln 2 in two parts, of which the first is so short that its products with exponents are exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_LOG_TERMS = [2 / n for n in range(21, 0, -2)]  # of ln((1 + s) / (1 - s)) / s, in powers of s²
_EXP_TERMS = [1 / math.factorial(n) for n in range(13, -1, -1)]


def inverse_root(x: float) -> float:
    """x ** -0.5 rounded once, where 1 / sqrt(x) would round twice."""
    context = decimal.Context(prec=40)
    return float(context.divide(1, context.sqrt(decimal.Decimal(x))))


def log(x: Reals) -> Reals:
    """For finite x > 0."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    low = fraction < math.sqrt(0.5)
    fraction, exponent = fraction * (1 + low), exponent - low
    s = (fraction - 1) / (fraction + 1)
    rest = _polynomial(_LOG_TERMS, s * s) * s + exponent * _LN2_LOW
    return _like(x, exponent * _LN2_HIGH + rest)


def exp(x: Reals) -> Reals:
    """For finite x."""
    doublings = np.rint(x / _LN2_HIGH)
    rest = x - doublings * _LN2_HIGH - doublings * _LN2_LOW
    return _like(x, np.ldexp(_polynomial(_EXP_TERMS, rest), doublings.astype(np.int32)))


def power(base: NDArray[np.float64], exponent: float) -> NDArray[np.float64]:
    """For finite bases >= 0 and an exponent > 0."""
    positive = base > 0
    return exp(log(np.where(positive, base, 1.0)) * exponent) * positive


def rotary_frequencies(theta: float, width: int) -> NDArray[np.float32]:
    """[width / 2], rounded to float32 at each step at which transformers' formula is."""
    exponents = np.arange(0, width, 2).astype(np.float32) / np.float32(width)
    periods = exp(exponents.astype(np.float64) * log(float(np.float32(theta))))
    return np.float32(1) / periods.astype(np.float32)


def _polynomial(terms: list[float], x: Any) -> Any:
    """The highest power's term comes first."""
    total = x * terms[0] + terms[1]
    for term in terms[2:]:
        total *= x
        total += term
    return total


def _like(x: Reals, result: Any) -> Reals:
    like: Reals = result if isinstance(x, np.ndarray) else result.item()
    return like
