"""Typicality from the distances of held-out rows, for classes whose tails the model misspecifies."""

from dataclasses import dataclass

import numpy as np
from scipy.special import digamma, polygamma

from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.statistics.marginalization import WorkingRows
from bayesda.utils.arrays import Array

# A fitted tail replaces the empirical ranks for this fraction of the most distant rows, and at least this many rows.
_TAIL_FRACTION, _MIN_TAIL_ROWS = 0.1, 5
# The number of quantiles that summarize the other rows.
_KNOT_COUNT = 40


def compute_standardized_distance(f_ratio: Array, p: int | Array, df: Array) -> Array:
    """Standardize the log of an F(p, df) ratio, so that it is about standard normal within a Gaussian class."""
    mean = digamma(p / 2) - np.log(p / 2) - digamma(df / 2) + np.log(df / 2)
    return (np.log(np.maximum(f_ratio, 1e-300)) - mean) / np.sqrt(polygamma(1, p / 2) + polygamma(1, df / 2))


@dataclass(frozen=True, kw_only=True)
class HeldOutTypicality:
    """The fraction of held-out rows that are farther from their class, under `distribution`, than a new row.

    Attributes
    ----------
    offsets
        (K,): the class effects on the standardized distance, which are subtracted first.
    knots, tail_fractions
        Quantiles of the standardized distance, and the fraction of held-out rows above each.
    tail_rows, tail_excess
        The number of rows above the last knot, and their total excess over it. The excess is modeled as exponential,
        which gives the predictive tail (1 + excess / tail_excess)^-tail_rows.
    """

    distribution: NormalInverseWishart
    offsets: Array
    knots: Array
    tail_fractions: Array
    tail_rows: float
    tail_excess: float

    @classmethod
    def estimate(
        cls, distribution: NormalInverseWishart, distances: Array, class_indices: Array, weights: Array
    ) -> HeldOutTypicality:
        """Estimate the distribution of the standardized `distances` (n,) of held-out rows from their true classes."""
        n = len(distances)
        offsets, residuals = _estimate_class_offsets(distances, class_indices, len(distribution.kappa))
        order = np.argsort(-residuals)
        residuals, weights = residuals[order], weights[order] / weights.mean()
        tail_fractions = (np.cumsum(weights) - weights / 2 + 0.5) / (n + 1)
        n_tail = max(int(_TAIL_FRACTION * n), _MIN_TAIL_ROWS)
        excess = np.average(residuals[:n_tail] - residuals[n_tail], weights=weights[:n_tail])
        knot_indices = np.unique(np.linspace(n_tail, n - 1, _KNOT_COUNT).astype(int))[::-1]
        return cls(
            distribution=distribution,
            offsets=offsets,
            knots=residuals[knot_indices],
            tail_fractions=tail_fractions[knot_indices],
            tail_rows=float(n_tail),
            tail_excess=n_tail * max(float(excess), np.finfo(float).eps),
        )

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        """Return the tail probabilities (K, n) of the rows `z` (n, q)."""
        row_predictive = self.distribution.compute_row_predictive(z)
        distances = compute_standardized_distance(
            np.nan_to_num(row_predictive.f_ratio),
            np.maximum(row_predictive.n_features, 1),
            row_predictive.predictive_df,
        )
        distances -= self.offsets[:, None]
        tail = (1 + np.maximum(distances - self.knots[-1], 0) / self.tail_excess) ** -self.tail_rows
        return np.where(
            row_predictive.n_features, np.interp(distances, self.knots, self.tail_fractions, left=1.0) * tail, 1
        )


def _estimate_class_offsets(values: Array, class_indices: Array, n_classes: int) -> tuple[Array, Array]:
    """Return the class means as random effects (K,), and each value minus its leave-one-out class effect (n,)."""
    counts = np.bincount(class_indices, minlength=n_classes)
    deviations = values - values.mean()
    totals = np.bincount(class_indices, deviations, n_classes)
    class_means = totals / np.maximum(counts, 1)
    within_variance = ((deviations - class_means[class_indices]) ** 2).sum() / max(
        len(values) - int((counts > 0).sum()), 1
    )
    between_variance = (class_means[counts > 0] ** 2 - within_variance / counts[counts > 0]).mean()
    if between_variance <= 0 or not within_variance:
        return np.zeros(n_classes), values
    prior_rows = within_variance / between_variance
    return totals / (counts + prior_rows), values - (totals[class_indices] - deviations) / (
        counts[class_indices] - 1 + prior_rows
    )
