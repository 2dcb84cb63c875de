"""Detection of linearly dependent columns and of singular scatter matrices."""

import numpy as np
from scipy.linalg import qr

from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names

# A direction with less than this fraction of the variance is singular, to the precision of a scatter matrix.
SINGULARITY_TOLERANCE = 1e-13
# A sum that was stored as float32 leaves up to this fraction of its variance unexplained by its terms.
ROUNDED_COLLINEARITY_TOLERANCE = 1e-10
# The one-way F statistic with a p-value below 1e-4 for a few dozen rows.
SIGNIFICANT_F_STATISTIC = 20.0


def find_independent_columns(scatter: Array, tolerance: float = SINGULARITY_TOLERANCE) -> Array:
    """Return a mask of the columns of `scatter` (p, p) that are not linear combinations of earlier columns.

    A column is independent if its variance conditional on the earlier columns exceeds `tolerance` times its variance.
    """
    min_variances = tolerance * scatter.diagonal()
    factor = np.zeros_like(scatter)
    is_independent = np.zeros(len(scatter), bool)
    for j in range(len(scatter)):  # Cholesky factorization that skips zero pivots
        column = scatter[j:, j] - factor[j:, :j] @ factor[j, :j]
        if column[0] > min_variances[j]:
            factor[j:, j] = column / np.sqrt(column[0])
            is_independent[j] = True
    return is_independent


def order_dependent_columns_last(scatter: Array, drop_priorities: Array | float = 1.0) -> Array:
    """Return a permutation (p,) of the columns of `scatter` (p, p) that ends with those to drop as linearly dependent.

    If v is a null vector of the correlation matrix, the determinant without column j is proportional to v_j^2. Dropping
    the column with the largest |v_j| therefore leaves the least correlated columns, which are usually the terms of a
    sum. Pivoted QR repeats that choice for each null vector, with |v_j| multiplied by `drop_priorities` (p,). The order
    of the columns only breaks ties, as between duplicates.
    """
    p = len(scatter)
    sd = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
    eigenvalues, axes = np.linalg.eigh(scatter / sd / sd[:, None])
    null_vectors = axes.T[eigenvalues <= ROUNDED_COLLINEARITY_TOLERANCE]
    if not len(null_vectors):
        return np.arange(p)
    tie_breakers = 1 + ROUNDED_COLLINEARITY_TOLERANCE**0.5 * np.arange(p) / p
    dependent_indices = qr(null_vectors * drop_priorities * tie_breakers, mode="r", pivoting=True)[1][
        : len(null_vectors)
    ]
    return np.r_[np.setdiff1d(np.arange(p), dependent_indices), dependent_indices[::-1]]


def compute_f_statistic(means: Array, variances: Array, counts: Array) -> Array:
    """Return the one-way F statistics (m,) from the class `means` (K, m) and the within-class `variances` (m,)."""
    between_mean_square = counts @ (means - np.average(means, axis=0, weights=counts)) ** 2 / (len(counts) - 1)
    return between_mean_square / variances


def find_required_columns(scatter: Array, means: Array, statistics: Statistics) -> Array:
    """Return a mask that excludes exact linear combinations of other columns, if enough rows establish them.

    `scatter` (p, p) is the pooled scatter and `means` (K, p) are the class means, both standardized.
    """
    within = scatter / max(statistics.within_df, 1)
    # An exact linear dependence among the columns also holds between the class means.
    total = within + means.T @ means / max(1, (means**2).sum())
    order = order_dependent_columns_last(total)
    block = np.ix_(order, order)
    return _find_required_ordered_columns(within[block], total[block], means[:, order], statistics)[np.argsort(order)]


def _find_required_ordered_columns(within: Array, total: Array, means: Array, statistics: Statistics) -> Array:
    """Apply `find_required_columns` to covariances (p, p), excluding only combinations of earlier columns."""
    df = statistics.within_df
    is_independent_within = find_independent_columns(within, ROUNDED_COLLINEARITY_TOLERANCE)
    if is_independent_within.all():
        return is_independent_within
    is_required = find_independent_columns(total, ROUNDED_COLLINEARITY_TOLERANCE)
    # With too few distinct rows, any columns appear dependent. In that case every class mean increases the rank.
    rank_added_by_means = (is_required & ~is_independent_within & (within.diagonal() > 0)).sum()
    if is_independent_within.sum() >= df or rank_added_by_means >= len(means) - 1:
        return np.ones_like(is_required)
    # The residual of a near dependence is not rounding error if it differs significantly between the classes.
    for j in np.flatnonzero(~is_required & find_independent_columns(within)):
        earlier_indices = np.flatnonzero(is_independent_within[:j])
        slopes = np.linalg.solve(within[np.ix_(earlier_indices, earlier_indices)], within[earlier_indices, j])
        residual_means = means[:, j] - means[:, earlier_indices] @ slopes
        residual_variance = within[j, j] - slopes @ within[earlier_indices, j]
        is_required[j] = (
            compute_f_statistic(residual_means, residual_variance, statistics.counts) > SIGNIFICANT_F_STATISTIC
        )
    return is_required


def describe_singularity(data: StandardizedStatistics, shared: bool, labels: Array, features: Array) -> str | None:
    """Return a message that names the first singular sample covariance and the cause, or None if there is none."""
    p = data.n_features
    min_row_count = p + len(labels) if shared else p + 1
    scope = "every class" if shared else "that class"
    for g, (scatter, row_count) in enumerate(
        zip(data.get_group_scatter(shared), data.get_group_counts(shared), strict=True)
    ):
        if row_count < min_row_count or data.n_null_dims:
            cause = f"{p} features need at least {min_row_count} distinct rows, but there are {row_count:g}"
        elif (is_constant := scatter.diagonal() <= 0).any():
            cause = f"column {format_names(features[is_constant])} is constant within {scope}"
        elif (is_dependent := ~find_independent_columns(scatter)).any():
            cause = (
                f"column {format_names(features[is_dependent])} is a linear combination of other columns within {scope}"
            )
        else:
            continue
        name = "the pooled covariance" if shared else f"the covariance of class {format_names([labels[g]])}"
        return f"{name} is singular: {cause}"
    return None
