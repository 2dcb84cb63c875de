"""Polynomial approximations of exp and log, accurate to about 1e-13, that let loops vectorize.

The scalar functions of the C library would take over half the time of a prediction. These do not propagate NaN.
"""

import math
from collections.abc import Callable

import numpy as np
from numba.extending import register_jitable
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import exprel

from bayesda.utils.arrays import Array

# Beyond this absolute value, `exp` would overflow or underflow a double.
MAX_EXPONENT = 700.0

_LOG_2 = math.log(2)
_MANTISSA_BITS, _EXPONENT_BIAS = np.finfo(float).nmant, np.finfo(float).maxexp - 1
_ONE_BITS, _SQRT_HALF_BITS = np.array([1.0, 0.5**0.5]).view(np.int64).tolist()
# Adding this to an integer-valued double puts the integer plus the exponent bias in the lowest bits.
_EXPONENT_OFFSET = float(2**_MANTISSA_BITS + _EXPONENT_BIAS)


def _fit_polynomial(function: Callable[[Array], Array], term_count: int, low: float, high: float) -> tuple[float, ...]:
    """Return the coefficients of the Chebyshev interpolant, which needs two terms fewer than a Taylor series."""
    interpolant = Chebyshev.interpolate(function, term_count - 1, (low, high))
    return tuple(interpolant.convert(kind=Polynomial).coef.tolist())


# (exp(r) - 1) / r; and 2 artanh(s) / s, in s^2.
_EXP_SERIES = _fit_polynomial(exprel, 9, -_LOG_2 / 2, _LOG_2 / 2)
_LOG_SERIES = _fit_polynomial(lambda s2: 2 * np.arctanh(s2**0.5) / s2**0.5, 6, 0, (3 - 8**0.5) ** 2)


@register_jitable(inline="always")
def _evaluate_quadratic(series: tuple[float, ...], start: int, x: float) -> float:
    """Evaluate three terms of `series` from index `start`. Unlike the steps of Horner's scheme, calls can pipeline."""
    return series[start] + x * (series[start + 1] + x * series[start + 2])


@register_jitable(inline="always")
def exp(x: float) -> float:
    """Return exp(x) = 2^k exp(r), where |r| <= log(2) / 2. It requires |x| <= `MAX_EXPONENT`."""
    k = np.floor(x / _LOG_2 + 0.5)
    r = x - k * _LOG_2
    r3 = r * r * r
    higher_terms = _evaluate_quadratic(_EXP_SERIES, 3, r) + r3 * _evaluate_quadratic(_EXP_SERIES, 6, r)
    total = _evaluate_quadratic(_EXP_SERIES, 0, r) + r3 * higher_terms
    power_of_two = np.int64(np.float64(k + _EXPONENT_OFFSET).view(np.int64) << _MANTISSA_BITS).view(np.float64)
    return (1 + r * total) * power_of_two


@register_jitable(inline="always")
def log(x: float) -> float:
    """Return log(x) = k log 2 + 2 artanh((m - 1) / (m + 1)), where x = 2^k m > 1e-307 and 1/2 <= m^2 < 2."""
    bits = np.float64(x).view(np.int64) + (_ONE_BITS - _SQRT_HALF_BITS)
    k = np.int32((bits >> _MANTISSA_BITS) & 0x7FF) - np.int32(_EXPONENT_BIAS)
    m = np.int64((bits & (2**_MANTISSA_BITS - 1)) + _SQRT_HALF_BITS).view(np.float64)
    s = (m - 1) / (m + 1)
    s2 = s * s
    total = _evaluate_quadratic(_LOG_SERIES, 0, s2) + s2 * s2 * s2 * _evaluate_quadratic(_LOG_SERIES, 3, s2)
    return np.int32(k) * _LOG_2 + s * total
