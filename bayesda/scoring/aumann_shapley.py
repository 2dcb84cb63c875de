"""Aumann-Shapley decomposition of a Gaussian log likelihood ratio over any number of features.

A feature observed with noise of infinite variance is equivalent to a missing one. Add noise of variance s to every
feature, and decrease s to 0. With P = (Sigma + s I)^-1 and d = x - mu, feature j contributes to the log density

    the integral over s of (P_jj - (P d)_j^2) / 2.

This is the Aumann-Shapley value along that path. For independent features it equals each feature's log ratio.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.utils import gen_batches

from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE

# The integrand is analytic and decays exponentially in log s, so the trapezoidal rule, with this step and this margin
# beyond the eigenvalues, is accurate to about four digits.
_LOG_STEP, _LOG_MARGIN = 1.4, 9.0


@dataclass(frozen=True)
class CovarianceSpectrum:
    """A covariance with `variances` (r,) along orthonormal `axes` (r, p), and `residual_variance` on the complement."""

    axes: Array
    variances: Array
    residual_variance: float

    @classmethod
    def from_covariance(cls, covariance: Array, loadings: Array) -> CovarianceSpectrum:
        """Decompose the covariance of p features, from `covariance` (q, q) on the working axes and `loadings` (q, p).

        Directions that no axis spans have the variance of the last axis.
        """
        residual = float(covariance[-1, -1])
        basis, triangular = np.linalg.qr(loadings.T)
        excess, rotation = np.linalg.eigh(triangular @ (covariance - residual * np.eye(len(covariance))) @ triangular.T)
        return cls((basis @ rotation).T, np.maximum(excess + residual, residual * np.finfo(float).eps), residual)

    @cached_property
    def _squared_axes(self) -> Array:
        return self.axes**2

    def compute_contributions(self, deviations: Array, noise_variances: Array) -> Array:
        """Return the integral (n, p) over the grid `noise_variances`, for `deviations` (n, p) from the mean."""
        residual_precision = 1 / (self.residual_variance + noise_variances)
        excess_precision = 1 / (self.variances + noise_variances[:, None]) - residual_precision[:, None]
        quadrature_weights = _LOG_STEP * noise_variances / 2
        contributions = np.tile(
            quadrature_weights @ residual_precision + quadrature_weights @ excess_precision @ self._squared_axes,
            (len(deviations), 1),
        )
        for rows in gen_batches(len(deviations), max(BLOCK_SIZE // (len(noise_variances) * deviations.shape[1]), 1)):
            batch = deviations[rows]
            projected = batch @ self.axes.T * excess_precision[:, None]
            gradients = (projected.reshape(-1, len(self.axes)) @ self.axes).reshape(len(noise_variances), *batch.shape)
            gradients += residual_precision[:, None, None] * batch
            contributions[rows] -= np.tensordot(quadrature_weights, np.square(gradients, out=gradients), 1)
        return contributions


def decompose_log_ratio(rows: Array, means: Array, spectra: list[CovarianceSpectrum]) -> Array:
    """Return feature contributions (n, p) to log Normal(row | class 0) - log Normal(row | class 1).

    `means` has shape (2, p). `spectra` has one element per class, or a single one for a shared covariance.
    """
    log_variances = np.log(
        np.concatenate([np.r_[spectrum.variances, spectrum.residual_variance] for spectrum in spectra])
    )
    noise_variances = np.exp(np.arange(log_variances.min() - _LOG_MARGIN, log_variances.max() + _LOG_MARGIN, _LOG_STEP))
    return spectra[0].compute_contributions(rows - means[0], noise_variances) - spectra[-1].compute_contributions(
        rows - means[1], noise_variances
    )
