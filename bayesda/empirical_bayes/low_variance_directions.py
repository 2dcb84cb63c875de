"""Directions of low or zero within-class variance.

For example, a start time and an end time are nearly collinear, and their difference may determine the class. The data
determine the variance of such a low-variance direction, so the prior must not dominate it. They do not determine the
variance of a direction in the null space of the scatter.
"""

import numpy as np

from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.statistics.collinearity import SIGNIFICANT_F_STATISTIC, SINGULARITY_TOLERANCE, compute_f_statistic
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE

# A contrast of standardized features has low variance if it retains less than this fraction of their variance.
LOW_VARIANCE_FRACTION = 0.01
# With this many rows per feature, a low-variance direction varies between posterior draws by less than its sd.
MIN_ROWS_PER_FEATURE_FOR_STABLE_CONTRASTS = 3
# A contrast is protected from shrinkage if its F statistic exceeds this fraction of the best feature's. For a weaker
# contrast, the benefit of shrinkage exceeds its cost.
MIN_RELATIVE_F_STATISTIC = 0.5
# Adding this fraction to a contrast's scatter reduces its Mahalanobis distance by about 5%.
MAX_SHRINKAGE_FRACTION = 0.1


def compute_pair_contrasts(scatter: Array, df: float) -> Array:
    """Return a unit lower-triangular A (p, p) that regresses each column on an earlier near duplicate, if any.

    Between independent columns, P(1 - r^2 < t) is at most about t^((df - 1) / 2).
    """
    p = len(scatter)
    contrasts = np.eye(p)
    if df < 2 or p < 2:
        return contrasts
    sums_of_squares = np.where(scatter.diagonal() > 0, scatter.diagonal(), 1)
    unexplained_fraction = 1 - np.tril(scatter, -1) ** 2 / np.outer(sums_of_squares, sums_of_squares)
    unexplained_fraction[unexplained_fraction < SINGULARITY_TOLERANCE] = 1  # an exact duplicate defines no contrast
    partner_indices = unexplained_fraction.argmin(axis=1)
    chance_threshold = (FALSE_ALARM_RATE / (p * (p - 1) / 2)) ** (2 / (df - 1))
    paired_indices = np.flatnonzero(unexplained_fraction.min(axis=1) < min(LOW_VARIANCE_FRACTION, chance_threshold))
    contrasts[paired_indices, partner_indices[paired_indices]] = (
        -scatter[paired_indices, partner_indices[paired_indices]] / sums_of_squares[partner_indices[paired_indices]]
    )
    return contrasts


def find_low_variance_contrasts(scatter: Array, df: float) -> Array:
    """Return the low-variance contrasts (m, p) of a standardized `scatter` (p, p) with `df` degrees of freedom.

    With few rows per feature, some principal axes have low variance by chance, so only column pairs are considered.
    """
    if df < WELL_CONDITIONED_ROWS_PER_FEATURE * len(scatter):
        contrasts = compute_pair_contrasts(scatter, df)
        return contrasts[np.count_nonzero(contrasts, axis=1) > 1]
    eigenvalues, axes = np.linalg.eigh(scatter)
    return axes.T[(eigenvalues > SINGULARITY_TOLERANCE * eigenvalues[-1]) & (eigenvalues < LOW_VARIANCE_FRACTION * df)]


def has_uninformative_near_duplicate_columns(standardized: StandardizedStatistics) -> bool:
    """Return whether there are few rows and near-duplicate columns whose contrast does not separate the classes.

    Under LKJ such a contrast varies so much between draws that their average does not approximate the predictive.
    """
    if standardized.pooled_df >= MIN_ROWS_PER_FEATURE_FOR_STABLE_CONTRASTS * standardized.n_features:
        return False
    has_pairs = (
        np.count_nonzero(compute_pair_contrasts(standardized.pooled_scatter, standardized.pooled_df))
        > standardized.n_features
    )
    return bool(has_pairs and compute_max_shrinkage(standardized) == np.inf)


def compute_max_shrinkage(standardized: StandardizedStatistics) -> float:
    """Return the largest addition to the pooled scatter's diagonal that preserves informative contrasts.

    A low-variance contrast is informative if its F statistic is significant and comparable to the best feature's. The
    result is infinite if there is no such contrast.
    """
    scatter = standardized.pooled_scatter
    df = standardized.pooled_df
    if standardized.n_null_dims or not len(contrasts := find_low_variance_contrasts(scatter, df)):
        return np.inf
    sums_of_squares = np.vecdot(contrasts @ scatter, contrasts)
    max_feature_f_statistic = compute_f_statistic(
        standardized.means, np.maximum(scatter.diagonal(), SINGULARITY_TOLERANCE) / df, standardized.counts
    ).max()
    is_informative = compute_f_statistic(
        standardized.means @ contrasts.T, sums_of_squares / df, standardized.counts
    ) > max(SIGNIFICANT_F_STATISTIC, MIN_RELATIVE_F_STATISTIC * max_feature_f_statistic)
    return float(
        MAX_SHRINKAGE_FRACTION * (sums_of_squares / np.vecdot(contrasts, contrasts))[is_informative].min(initial=np.inf)
    )


def compute_null_space_covariance(scatter: Array, df: float, variances: Array) -> Array:
    """Return a covariance (p, p) that covers the null space of `scatter`, or zeros if `scatter` has full rank.

    It is T N (N' T N)^-1 N' T, where N spans the null space. T has the given `variances` (p,), and
    no correlation except within near-duplicate pairs, so no contrast gains more variance than it has under T.
    """
    sd = np.sqrt(variances)
    standardized_scatter = scatter / np.outer(sd, sd)
    eigenvalues, axes = np.linalg.eigh(standardized_scatter)
    null_basis = axes[:, eigenvalues <= SINGULARITY_TOLERANCE * max(eigenvalues[-1], 1)]
    if not null_basis.size:
        return np.zeros_like(scatter)
    contrasts = compute_pair_contrasts(standardized_scatter, df)
    is_paired = np.count_nonzero(contrasts, axis=1) > 1
    contrast_variances = np.where(is_paired, np.vecdot(contrasts @ standardized_scatter, contrasts) / max(df, 1), 1)
    factor = np.linalg.inv(contrasts) * np.sqrt(contrast_variances)  # T = factor factor'
    null_space_factor = sd[:, None] * (factor @ np.linalg.qr(factor.T @ null_basis).Q)
    return null_space_factor @ null_space_factor.T
