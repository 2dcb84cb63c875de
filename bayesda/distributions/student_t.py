"""The multivariate Student t, as a function of a row's squared distance from its center."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, gammaln

from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class StudentTDensity:
    """log density = log_constant - exponent log(1 + rate distance). The three arrays share a shape, often (K,)."""

    log_constant: Array
    exponent: Array
    rate: Array

    @classmethod
    def from_scale(cls, df: Array, log_det: Array, inflation: Array, p: int | Array) -> StudentTDensity:
        """Return the t in `p` dimensions with scale matrix inflation Psi / df, for distances in the metric Psi^-1.

        `log_det` is log|Psi|. The arguments broadcast.
        """
        # The beta function stays accurate at a billion rows, where a difference of log gammas does not.
        half_p = np.maximum(p, 1) / 2
        log_gamma_ratio = (gammaln(half_p) - betaln(df / 2, half_p)) * (p > 0)
        log_constant = log_gamma_ratio - (log_det + p * np.log(np.pi * inflation)) / 2
        zeros = np.zeros_like(log_constant)
        return cls(log_constant, (df + p) / 2 + zeros, 1 / inflation + zeros)

    def calibrate(self, inverse_temperature: float, intercept: Array) -> StudentTDensity:
        """Return `inverse_temperature` * log density + `intercept`, which has the same functional form."""
        log_constant = inverse_temperature * self.log_constant + intercept
        return StudentTDensity(log_constant, inverse_temperature * self.exponent, self.rate)

    def logpdf(self, distances: Array) -> Array:
        """Return the log density at squared `distances` (..., n)."""
        values = self.rate[..., None] * distances
        values += 1
        np.log(values, out=values)  # twice as fast as log1p, and within 1e-7 of it up to a billion rows
        values *= -self.exponent[..., None]
        values += self.log_constant[..., None]
        return values

    def compute_decay_rate(self, distances: Array) -> Array:
        """Return -d logpdf / d distance, at squared `distances` (..., n)."""
        return self.exponent[..., None] / (1 / self.rate[..., None] + distances)
