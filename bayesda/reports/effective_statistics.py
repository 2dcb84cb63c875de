"""Class statistics rescaled to effective sample sizes, which tests and distances require instead of row counts."""

from dataclasses import replace

import numpy as np

from bayesda.inference.fit import Fit
from bayesda.latent.student_t import compute_relative_efficiency
from bayesda.posterior.corrections import compute_standardized_mean_correction
from bayesda.scoring.intervals import SIGNIFICANT_Z_SCORE
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR


def _compute_design_effects(fit: Fit) -> Array:
    """Return the ratio (K,) of each class's count to the effective sample size of its mean.

    The ratio accounts for duplicate rows, heavy tails and missing values. With missing values, let e be the eigenvalues
    of the mean's covariance relative to its complete-data covariance. Dividing the count by sum e^2 / sum e gives an
    approximately calibrated or conservative test (Satterthwaite, 1946).
    """
    repeat_factors = fit.assessment.violations.compute_repeat_factors(fit.labels)
    if (student_t := fit.require_statistics().student_t) is not None:
        repeat_factors = repeat_factors / compute_relative_efficiency(
            student_t.nu, fit.select_numeric().space.n_features
        )
    if (mean_correction := compute_standardized_mean_correction(fit.require_statistics(), fit.space)) is None:
        return repeat_factors
    data = fit.require_standardized()
    pooled_covariance = (data.pooled_scatter + np.eye(data.n_axes)) / (data.pooled_df + 1)
    ratios = np.eye(data.n_axes) + data.counts[:, None, None] * np.linalg.solve(pooled_covariance, mean_correction)
    return repeat_factors * np.einsum("kij,kji->k", ratios, ratios) / np.einsum("kjj->k", ratios)


def compute_effective_statistics(fit: Fit) -> Statistics:
    """Return the statistics of complete, independent rows with the same information as the training rows."""
    return replace(
        fit.require_statistics().divide_by_repeats(_compute_design_effects(fit)), missing=None, student_t=None
    )


def compute_effective_standardized(fit: Fit) -> StandardizedStatistics:
    """Return the standardized statistics, with counts and scatter rescaled to effective sample sizes."""
    data, design_effects = fit.require_standardized(), _compute_design_effects(fit)
    counts = fit.require_statistics().divide_by_repeats(design_effects).counts
    return replace(data, counts=counts, scatter=data.scatter / design_effects[:, None, None])


def count_independent_rows(fit: Fit, rows: Rows | None) -> Array:
    """Return an effective sample size (K,) that is valid for every column, even one that is constant in each group.

    Duplicate rows count once, and so does a group. Without the training `rows`, groups are assumed to be of equal size.
    """
    repeat_factors = fit.assessment.violations.compute_repeat_factors(fit.labels)
    counts = fit.require_statistics().counts
    counts = np.maximum(counts / repeat_factors, np.minimum(counts, 1))
    if rows is not None and rows.groups is not None:
        weights, cell_ids = fit.preprocess_rows(rows).weights, rows.group_class_ids
        squares = np.bincount(rows.codes, weights * np.bincount(cell_ids, weights)[cell_ids], len(counts))
        return np.minimum(counts, np.bincount(rows.codes, weights, len(counts)) ** 2 / squares.clip(POSITIVE_FLOOR))
    if (replicates := fit.replicates) is not None:
        return np.minimum(counts, replicates.n_groups * replicates.class_row_counts / replicates.class_row_counts.sum())
    return counts


def compute_mean_weights(data: StandardizedStatistics) -> Array:
    """Return m (K,) such that the sample mean of class k has approximately the covariance S / m_k.

    S is the pooled covariance, which must be invertible. m_k is n_k, or n_k / r_k if the class's relative variance r_k
    = tr(S^-1 S_k) / p is significantly above 1. Without this correction, the mean of a small class with a large
    variance would appear significantly different.
    """
    df = np.maximum(data.counts - 1, 1)
    precision = np.linalg.inv(data.pooled_scatter / data.pooled_df)
    ratios = np.einsum("ij,kij->k", precision, data.scatter) / df / data.n_features
    has_larger_variance = ratios > 1 + SIGNIFICANT_Z_SCORE * np.sqrt(2 / (df * data.n_features))
    return data.counts / np.where(has_larger_variance, ratios, 1)
