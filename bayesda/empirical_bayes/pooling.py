"""Estimate how much the covariance of each class learns from the rows of the other classes.

The prior of class k includes the likelihood of those rows, raised to the power `pooling` (a power prior: Ibrahim and
Chen, 2000). They are first rescaled to the overall size of class k, so classes of different sizes still share their
correlations.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesda.empirical_bayes.lkj_hyperparameters import estimate_sigma
from bayesda.empirical_bayes.shrinkage import ShrinkageLikelihood, compute_grid_posterior_mean, estimate_shrinkage
from bayesda.plan import ASYMPTOTIC_ROWS_PER_FEATURE
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CONVERGENCE_TOLERANCE, MAX_ITERATIONS, POSITIVE_FLOOR


@dataclass(frozen=True)
class Pooling:
    """The other classes' rows in the prior of each class.

    Attributes
    ----------
    weight, sizes
        The weight of each such row, from 0 to 1, and the relative size c (K,) of each class's covariance.
    scatter, df
        (K, p, p) and (K,): the weighted scatter and degrees of freedom that each class borrows.
    """

    weight: float
    sizes: Array
    scatter: Array
    df: Array

    @classmethod
    def estimate(cls, standardized: StandardizedStatistics, weight: float | None = None) -> Pooling:
        """Estimate the sizes and, if it is None, the `weight`."""
        sizes = estimate_relative_sizes(standardized, 1 / (2 * estimate_sigma(standardized) ** 2))
        weight = estimate_pooling(standardized, sizes) if weight is None else weight
        weights = weight * (1 - np.eye(len(sizes)))
        scatter = np.tensordot(weights * sizes[:, None] / sizes, standardized.scatter, 1)
        return cls(weight, sizes, scatter, weights @ standardized.get_group_df(shared=False))

    def add_to_statistics(self, standardized: StandardizedStatistics) -> StandardizedStatistics:
        """Return statistics whose scatters and counts include the borrowed rows."""
        counts = np.maximum(standardized.counts, 1) + self.df
        return replace(standardized, counts=counts, scatter=standardized.scatter + self.scatter)


def estimate_relative_sizes(standardized: StandardizedStatistics, prior_weight: float) -> Array:
    """Estimate c (K,) in Sigma_k = c_k Sigma by EM, with an inverse-Wishart Sigma integrated out.

    The prior on each c_k is worth `prior_weight` observations of unit variance. The result is normalized so that the
    scatters divided by c_k have the same total trace as the scatters.
    """
    scatter, df, p = standardized.scatter, standardized.get_group_df(shared=False), standardized.n_features
    traces = np.einsum("kjj->k", scatter)
    shrinkage = estimate_shrinkage(np.linalg.eigvalsh(standardized.pooled_scatter), df.sum(), p)
    sizes = np.ones(len(df))
    if not traces.any():
        return sizes
    for _ in range(MAX_ITERATIONS):
        precision = np.linalg.inv(shrinkage * np.eye(p) + np.tensordot(1 / sizes, scatter, 1))
        sums_of_squares = np.einsum("ij,kij->k", precision, scatter)
        sums_of_squares *= p * df.sum() / (sums_of_squares / sizes).sum()
        previous_sizes, sizes = sizes, (sums_of_squares + prior_weight) / (p * df + prior_weight)
        sizes *= (traces / sizes).sum() / traces.sum()
        if np.allclose(sizes, previous_sizes, rtol=CONVERGENCE_TOLERANCE, atol=0):
            break
    return sizes


def estimate_pooling(standardized: StandardizedStatistics, sizes: Array) -> float:
    """Return exp E[log pooling] under a uniform prior and the likelihood of each class's scatter given the others'.

    That likelihood is of an inverse Wishart that is centered on the covariance that the other classes estimate, with
    `pooling` times the weight of that estimate. The prior ends where a class would borrow an asymptotic number of rows,
    so that with more rows the scores tend to those of classical QDA even if the covariances are equal.
    """
    df, p = standardized.get_group_df(shared=False), standardized.n_features
    scatter = standardized.scatter / sizes[:, None, None]
    shrinkage = estimate_shrinkage(np.linalg.eigvalsh(scatter.sum(axis=0)), df.sum(), p)
    weights = shrinkage + df.sum() - df
    centers = (shrinkage * np.eye(p) + scatter.sum(axis=0) - scatter) / weights[:, None, None]
    whiteners = np.linalg.inv(np.linalg.cholesky(centers))
    likelihoods = [
        ShrinkageLikelihood.from_eigenvalues(eigenvalues, class_df, p)
        for eigenvalues, class_df in zip(np.linalg.eigvalsh(whiteners @ scatter @ whiteners.mT), df, strict=True)
    ]

    def compute_log_posterior(log_pooling: Array) -> Array:
        return log_pooling + sum(
            likelihood.compute_log_marginal_likelihood(log_pooling + np.log(weight / likelihood.repeats))
            for likelihood, weight in zip(likelihoods, weights, strict=True)
        )

    max_log_pooling = -np.log(max((df.sum() - df.min()) / (ASYMPTOTIC_ROWS_PER_FEATURE * p), 1))
    return float(np.exp(compute_grid_posterior_mean(compute_log_posterior, np.log(POSITIVE_FLOOR), max_log_pooling)))
