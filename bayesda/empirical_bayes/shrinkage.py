"""Estimate the weights of the priors from the class statistics. The posterior then treats them as known.

Each estimate is based on exp E[log weight], under the conjugate model's marginal likelihood and a weak hyperprior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bayesda.empirical_bayes.low_variance_directions import compute_max_shrinkage
from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.statistics.collinearity import ROUNDED_COLLINEARITY_TOLERANCE
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MAX_ITERATIONS

# log shrinkage ~ Normal(log p, LOG_SHRINKAGE_PRIOR_SD): any value within a factor of 400 of p is plausible.
LOG_SHRINKAGE_PRIOR_SD = 3.0
# A scatter with less than this fraction of its expected rank is assumed to come from duplicate rows.
DUPLICATE_ROWS_RANK_FRACTION = 0.75
# A zero eigenvalue would drive the shrinkage to 0, so it is replaced by this fraction of one row's contribution.
NULL_EIGENVALUE = 0.01

# Search ranges. At the upper bounds the prior dominates the data. The lower bounds allow for classes, or directions,
# that differ by very many sd.
_LOG_SHRINKAGE_RANGE = (-30, 18)
_MIN_LOG_KAPPA, _LOG_KAPPA_ABOVE_COUNTS = -40, 8
GRID_POINT_COUNT = 25
# A peak is resolved once more than `_PEAK_POINTS` grid points lie within `_PEAK_NATS` of the maximum.
_PEAK_POINTS, _PEAK_NATS = 6, 12


def compute_grid_posterior_mean(log_density: Callable[[Array], Array], low: float, high: float) -> float:
    """Return the mean of a unimodal density on [low, high], refining a grid until it resolves the peak."""
    for _ in range(MAX_ITERATIONS):
        grid = np.linspace(low, high, GRID_POINT_COUNT)
        log_densities = log_density(grid)
        log_densities -= log_densities.max()
        peak_indices = np.flatnonzero(log_densities > -_PEAK_NATS)
        if len(peak_indices) > _PEAK_POINTS:
            break
        low = grid[max(peak_indices[0] - 1, 0)]
        high = grid[min(peak_indices[-1] + 1, len(grid) - 1)]
    return float(np.average(grid, weights=np.exp(log_densities)))


def estimate_shrinkage(eigenvalues: Array, df: float, p: int) -> float:
    """Estimate lam in the prior Sigma ~ InverseWishart(lam + p + 1, lam I) from the `eigenvalues` of a scatter."""
    likelihood = ShrinkageLikelihood.from_eigenvalues(eigenvalues, df, p)
    return likelihood.repeats * estimate_common_shrinkage([likelihood], p)


def estimate_group_shrinkage(
    standardized: StandardizedStatistics, user_sd: Array | None = None, *, shared: bool
) -> Array:
    """Estimate lam (G,) for each covariance, in a prior centered on `user_sd` (q,) or, by default, the pooled sd."""
    df, scatter = standardized.get_group_df(shared), standardized.get_group_scatter(shared)
    eigenvalues = np.linalg.eigvalsh(scatter if user_sd is None else scatter / np.outer(user_sd, user_sd))
    shrinkage = np.array([estimate_shrinkage(eigenvalues[g], df[g], standardized.n_features) for g in range(len(df))])
    # With many rows per feature the classical rule is reliable, so cap lam to preserve low-variance contrasts.
    is_well_conditioned = df >= WELL_CONDITIONED_ROWS_PER_FEATURE * standardized.n_features
    if user_sd is None and is_well_conditioned.any():
        shrinkage[is_well_conditioned] = shrinkage[is_well_conditioned].clip(max=compute_max_shrinkage(standardized))
    return shrinkage


def estimate_common_shrinkage(likelihoods: list[ShrinkageLikelihood], p: int) -> float:
    """Estimate one lam for several scatter matrices, counting duplicate rows once."""

    def compute_log_posterior(log_lam: Array) -> Array:
        log_marginal = sum(likelihood.compute_log_marginal_likelihood(log_lam) for likelihood in likelihoods)
        return log_marginal - ((log_lam - np.log(p)) / LOG_SHRINKAGE_PRIOR_SD) ** 2 / 2

    return float(np.exp(compute_grid_posterior_mean(compute_log_posterior, *_LOG_SHRINKAGE_RANGE)))


@dataclass(frozen=True)
class ShrinkageLikelihood:
    """The likelihood of lam, from the `eigenvalues` of a scatter W ~ Wishart(df, Sigma).

    With nu_0 = lam + p + 1, up to a constant,

        log p(W | lam) = log[Gamma_p((nu_0 + df) / 2) / Gamma_p(nu_0 / 2)]
                         - df p / 2 log lam - (nu_0 + df) / 2 log|I + W / lam|

    If the rank of W is below df <= p, or far below p < df, the rows are assumed to include duplicates: lam is estimated
    from the distinct rows, then multiplied by `repeats`. Any other zero eigenvalue is raised to `NULL_EIGENVALUE`.
    """

    eigenvalues: Array
    df: float
    p: int
    repeats: float = 1.0

    @classmethod
    def from_eigenvalues(cls, eigenvalues: Array, df: float, p: int) -> ShrinkageLikelihood:
        """Build the likelihood, correcting for duplicate rows and zero eigenvalues."""
        integer_df = int(np.ceil(df - 1e-9))  # weights can make df fractional
        eigenvalues = np.sort(eigenvalues)[::-1][:integer_df]
        is_positive = eigenvalues > ROUNDED_COLLINEARITY_TOLERANCE * eigenvalues.max(initial=0)
        rank = int(is_positive.sum())
        if 0 < rank < integer_df <= p or 0 < rank < DUPLICATE_ROWS_RANK_FRACTION * min(df - 1, p):
            repeats = df / rank
            return cls(eigenvalues[is_positive] / repeats, rank, p, repeats)
        mean_variance = eigenvalues.sum() / max(df * p, 1) or 1
        eigenvalues = np.where(is_positive, eigenvalues, NULL_EIGENVALUE * min(1, mean_variance))
        return cls(eigenvalues, df if df >= p else integer_df, p)

    def compute_log_marginal_likelihood(self, log_lam: Array) -> Array:
        """Return log p(W | lam) at each point of the grid `log_lam`."""
        lam = np.exp(log_lam)[:, None]
        nu_0 = lam[:, 0] + self.p + 1
        # The ratio of multivariate gamma functions is symmetric in p and an integer df, so sum over the smaller.
        offsets = np.arange(min(self.p, int(self.df))) + 2
        max_dimension = max(self.p, self.df)
        log_gamma_ratio = (gammaln((lam + offsets + max_dimension) / 2) - gammaln((lam + offsets) / 2)).sum(axis=1)
        log_det = np.log1p(self.eigenvalues / lam).sum(axis=1)
        return log_gamma_ratio - self.df * self.p / 2 * log_lam - (nu_0 + self.df) / 2 * log_det


class PriorWeights(NamedTuple):
    """The weight of the prior on the means, and the pooled shrinkage under which it was estimated."""

    kappa_0: float
    shrinkage: float


def estimate_kappa(standardized: StandardizedStatistics, center: Array) -> PriorWeights:
    """Estimate kappa in the prior mu_k ~ Normal(center, Sigma / kappa), under one inverse-Wishart covariance.

    Given Sigma, d_k = xbar_k - center is Normal(0, Sigma / w_k), with w_k = n_k kappa / (n_k + kappa). Given the
    pooled scatter W, Sigma ~ InverseWishart(nu, Psi) with Psi = W + lam I and nu = lam + p + 1 + df. The center
    is assumed to use one of the K degrees of freedom, so up to a constant

        log p(d | kappa) = p (K - 1) / (2 K) sum_k log w_k - (nu + K - 1) / 2 log|I + Psi^-1 sum_k w_k d_k d_k'|
    """
    eigenvalues, axes = np.linalg.eigh(standardized.pooled_scatter)
    df = standardized.pooled_df
    p = standardized.n_features
    shrinkage = estimate_shrinkage(eigenvalues, df, p)
    is_present = standardized.counts > 0
    counts = standardized.counts[is_present]
    n_classes = len(counts)
    if n_classes < 2:  # possible in a fold; the prior then has no effect on predictions
        return PriorWeights(1.0, shrinkage)
    whitened = (standardized.means - center)[is_present] @ axes / np.sqrt(shrinkage + np.maximum(eigenvalues, 0))
    if whitened.shape[1] > n_classes:  # K vectors span at most K dimensions
        whitened = np.linalg.qr(whitened.T, mode="r").T
    nu = shrinkage + p + 1 + df

    def compute_log_likelihood(log_kappa: Array) -> Array:
        w = compute_mean_precisions(counts, log_kappa)
        log_det = np.linalg.slogdet(np.eye(whitened.shape[1]) + (whitened.T * w[:, None]) @ whitened).logabsdet
        log_normalizer = p * (n_classes - 1) / n_classes * np.log(w / counts).sum(axis=1)
        return (log_normalizer - (nu + n_classes - 1) * log_det) / 2

    return PriorWeights(estimate_kappa_from_likelihood(compute_log_likelihood, counts), shrinkage)


def estimate_kappa_from_likelihood(compute_log_likelihood: Callable[[Array], Array], counts: Array) -> float:
    """Return exp E[log kappa], given a function of a grid of log kappa, and the positive class `counts`.

    The hyperprior on the shrinkage factor kappa / (kappa + n), for a class of average size n, is Beta(1/2, 1/2).
    """

    def compute_log_posterior(log_kappa: Array) -> Array:
        return compute_log_likelihood(log_kappa) + log_kappa / 2 - np.logaddexp(log_kappa, np.log(counts.mean()))

    max_log_kappa = np.log(counts.max()) + _LOG_KAPPA_ABOVE_COUNTS
    return float(np.exp(compute_grid_posterior_mean(compute_log_posterior, _MIN_LOG_KAPPA, max_log_kappa)))


def compute_mean_precisions(counts: Array, log_kappa: Array) -> Array:
    """Return w_k = n_k kappa / (n_k + kappa), shaped (grid, K)."""
    return counts / (1 + counts / np.exp(log_kappa)[:, None])
