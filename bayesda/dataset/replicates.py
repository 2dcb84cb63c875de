"""Repeated measurements of a subject: their effective sample size, and their detection when `groups` is not passed.

If rows of one group and class have correlation rho, the mean of m of them is as precise as that of m / (1 + (m - 1)
rho) independent rows (Kish, 1965). Each weight is therefore divided by the design effect, 1 + (m - 1) rho. The scatter
still estimates the covariance of one row from a new subject, which prediction requires.

Column j has its own correlation rho_j, but a row has only one weight. So rho is that of the discriminant score: the
mean of the rho_j, weighted by each column's ratio d_j^2 of between-class to within-class variance. A column that is
constant in each group then matters only as far as it appears to separate the classes. With design effects e_j, the
fitted evidence for a class difference is (sum d_j^2)^2 / sum d_j^2 e_j per row. By the Cauchy-Schwarz inequality that
is at most the correct value for independent columns, sum d_j^2 / e_j.

The design effect of a covariance has rho_i rho_j in place of rho, so rho is at least the mean of those products.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array
from scipy.special import ndtr

from bayesda.dataset.source import InMemorySource
from bayesda.resampling.groups import MIN_CONTINUOUS_VALUES
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE, RELATIVE_ROUNDING_ERROR
from bayesda.tables.labels import factorize_labels
from bayesda.utils.arrays import Array
from bayesda.utils.constants import (
    FALSE_ALARM_RATE,
    MIN_TESTED_ROWS,
    POSITIVE_FLOOR,
    SUBSAMPLE_COLUMN_COUNT,
    SUBSAMPLE_ROW_COUNT,
)

# A ratio of mean squares below this adds no information on rho, but would distort the shrinkage of the log ratios.
_MIN_F_RATIO = 1e-3
# The number of probe rows, and of leading rows in which their near duplicates are sought.
_PROBE_COUNT, _SEARCH_ROW_COUNT = 64, 2000
# With fewer columns than this, near duplicates occur by chance.
_MIN_COLUMN_COUNT = 3
# A row has near duplicates if the squared distance jumps by this ratio within this many neighbors. In d dimensions that
# occurs by chance for about 2^-d of the rows, so it is required of this fraction of them.
_MAX_NEIGHBOR_COUNT, _DISTANCE_JUMP_RATIO, _MIN_CLUSTERED_FRACTION = 12, 4.0, 2 / 3
# The test for runs of replicates is applied in every fit, including the thousands of a simulation or a search.
_RUN_TEST_LEVEL = FALSE_ALARM_RATE**2


@dataclass(frozen=True)
class Replicates:
    """The `correlation` rho between rows of one group, the row count (K,) of each class, and the number of groups."""

    correlation: float
    class_row_counts: Array
    n_groups: int

    @classmethod
    def estimate(cls, rows: Rows) -> Replicates:
        """Estimate rho from the correlations of the columns; see the module docstring."""
        rows = rows if rows.weights.all() else rows.take(rows.weights > 0)
        if not len(rows):
            raise ValueError("There are no rows to fit, because every sample_weight is zero.")
        assert rows.groups is not None
        class_indices = np.unique(rows.codes, return_inverse=True)[1]
        correlations, separations = _estimate_column_correlations(rows.values, class_indices, rows.group_class_ids)
        correlation = 1.0
        if (is_estimated := separations > 0).any():
            correlation = max(np.average(correlations, weights=separations), correlations[is_estimated].mean() ** 2)
        return cls(float(correlation), np.bincount(class_indices), int(np.count_nonzero(np.bincount(rows.groups))))

    def compute_effective_counts(self, rows: Rows) -> Array:
        """Return the effective sample size (K, P) of each column's observed values, under its own correlation."""
        rows = rows.take(rows.weights > 0)
        class_indices, cell_ids = np.unique(rows.codes, return_inverse=True)[1], rows.group_class_ids
        correlations = _estimate_column_correlations(rows.values, class_indices, cell_ids)[0]
        is_observed = ~np.isnan(rows.values)
        design_effects = 1 + np.maximum(sum_by_id(cell_ids, is_observed.astype(float)) - 1, 0) * correlations
        weights = rows.weights / self._compute_weight_scale(rows)
        return sum_by_id(class_indices, weights[:, None] * is_observed / design_effects[cell_ids])

    def _compute_inverse_design_effects(self, rows: Rows) -> Array:
        """Return 1 / (1 + (m - 1) rho) for each row (n,)."""
        sizes = np.bincount(rows.group_class_ids, rows.weights > 0)[rows.group_class_ids]
        return 1 / (1 + np.maximum(sizes - 1, 0) * self.correlation)

    def _compute_weight_scale(self, rows: Rows) -> float:
        """Return the mean weight, or 1 if that is larger. Weights are divided by it, as they cannot add subjects."""
        return float(
            max(np.average(rows.weights, weights=self._compute_inverse_design_effects(rows) * (rows.weights > 0)), 1)
        )

    def compute_weight_factors(self, rows: Rows) -> Array:
        """Return the factor (n,) by which each row's weight is multiplied."""
        return self._compute_inverse_design_effects(rows) / self._compute_weight_scale(rows)

    def compute_independent_weights(self, rows: Rows) -> Array:
        """Return weights (n,) that select as many rows from each group as its effective sample size.

        The selection is invariant to units and row order.
        """
        z = _center_columns(rows.values)[0]
        z /= np.maximum(np.sqrt(np.einsum("ij,ij->j", z, z)), np.finfo(float).tiny)
        order = np.lexsort((z @ np.cos(np.arange(z.shape[1])), rows.weights == 0, rows.group_class_ids))
        rank = np.empty(len(rows))
        rank[order] = np.arange(len(rows)) - np.searchsorted(rows.group_class_ids[order], rows.group_class_ids[order])
        is_selected = (
            rank
            < np.bincount(
                rows.group_class_ids, self._compute_inverse_design_effects(rows) * (rows.weights > 0)
            ).round()[rows.group_class_ids]
        )
        return rows.weights * is_selected / self._compute_weight_scale(rows)

    def matches_row_counts(self, rows: Rows) -> bool:
        """Return whether `rows`, passed without their groups, have the class counts of the training rows."""
        return np.array_equal(np.bincount(rows.codes[rows.weights > 0]), self.class_row_counts)


def sum_by_id(ids: Array, values: Array) -> Array:
    """Sum the rows of `values` (n, p) by id."""
    return csr_array((np.ones(len(ids)), (ids, np.arange(len(ids))))) @ values


def _center_columns(values: Array) -> tuple[Array, Array]:
    """Return the deviations (n, p) from the observed column means, with 0 for missing values, and the means (p,)."""
    is_observed = ~np.isnan(values)
    mean = values.sum(axis=0, where=is_observed, dtype=float) / np.maximum(is_observed.sum(axis=0), 1)
    return np.subtract(values, mean, out=np.zeros(values.shape), where=is_observed), mean


def _estimate_column_correlations(values: Array, class_indices: Array, cell_ids: Array) -> tuple[Array, Array]:
    """Return each column's rho = (F - 1) / (F - 1 + m), and its ratio of between-class to within-class variance.

    F is a column's ratio of the between-group to the within-group mean square, and `cell_ids` identify the (group,
    class) pairs. With few groups F is noisy, so log F is shrunk to its mean by empirical Bayes. A column that is
    constant in each class has a rho of 1. So has any other column without an F, whose variance ratio is then 0.
    """
    is_observed = ~np.isnan(values)
    centered, mean = _center_columns(values)

    def compute_residual_squares(ids: Array) -> tuple[Array, Array, Array]:
        """Return the sum of squares (p,) about each id's mean, its degrees of freedom, and each id's count."""
        counts = sum_by_id(ids, is_observed.astype(float))
        deviations = (sum_by_id(ids, centered) / np.maximum(counts, 1)).take(ids, axis=0)
        deviations -= centered
        deviations *= is_observed
        return np.einsum("ij,ij->j", deviations, deviations), np.maximum(counts - 1, 0).sum(axis=0), counts

    total, total_df, class_counts = compute_residual_squares(class_indices)
    within, within_df, cell_counts = compute_residual_squares(cell_ids)
    between_df = total_df - within_df
    rounding_squares = total_df * (RELATIVE_ROUNDING_ERROR * np.abs(mean)) ** 2
    overall = np.einsum("ij,ij->j", centered, centered)
    is_estimable = (overall > rounding_squares) & (within_df > 0) & (between_df > 0)
    min_total = np.maximum(rounding_squares, CANCELLATION_TOLERANCE * overall)
    correlations, separations = np.ones(len(total)), np.zeros(len(total))
    np.divide(np.maximum(overall - total, min_total), np.maximum(total, min_total), out=separations, where=is_estimable)
    is_usable = is_estimable & (total > min_total)
    if not is_usable.any():
        return correlations, separations
    cell_classes = class_indices[np.unique(cell_ids, return_index=True)[1]]
    sizes = (class_counts - sum_by_id(cell_classes, cell_counts**2) / np.maximum(class_counts, 1)).sum(axis=0)
    total, within, within_df, between_df, sizes = np.array([total, within, within_df, between_df, sizes])[:, is_usable]
    ratio = (total - within) / between_df / (np.maximum(within, CANCELLATION_TOLERANCE * total) / within_df)
    log_ratio = np.log(ratio.clip(_MIN_F_RATIO))
    noise_variance = 2 / between_df + 2 / within_df
    signal_variance = max(log_ratio.var() - noise_variance.mean(), 0)
    excess = np.expm1(
        log_ratio.mean() + signal_variance / (signal_variance + noise_variance) * (log_ratio - log_ratio.mean())
    ).clip(0)
    correlations[is_usable] = excess / (excess + sizes / between_df)
    return correlations, separations


def has_near_duplicates(source: InMemorySource) -> bool:
    """Return whether the first rows of `source` look like repeated measurements: in tight clusters, or in runs."""
    first_rows = slice(_SEARCH_ROW_COUNT)
    values, class_indices = source.table.read_block(first_rows), factorize_labels(source.labels, first_rows)[1]
    numeric_indices = np.flatnonzero(~source.table.columns.is_indicator)
    if detect_tight_clusters(values, class_indices, numeric_indices, _MAX_NEIGHBOR_COUNT):
        return True
    sample = values[:SUBSAMPLE_ROW_COUNT, numeric_indices[:: len(numeric_indices) // SUBSAMPLE_COLUMN_COUNT + 1]]
    return compute_run_p_value(sample, class_indices[:SUBSAMPLE_ROW_COUNT]) < _RUN_TEST_LEVEL


def compute_run_p_value(values: Array, class_indices: Array) -> float:
    """Test whether each class's rows (n, p) are stored in consecutive runs of m replicates, for any m.

    Replicate spectra can differ by more than two specimens do, because of instrument drift, so they need not form
    clusters. But consecutive rows are then more similar within a run than across the boundary of two runs, which does
    not result from sorting or from a smooth trend. The similarity is the cosine of the two residuals, after a ridge
    whitening that downweights the few factors that dominate a spectrum. It is compared by Wilcoxon's rank-sum test,
    with Bonferroni's correction over m.
    """
    if len(values) < MIN_TESTED_ROWS or not values.shape[1]:
        return 1.0
    order = np.argsort(class_indices, kind="stable")
    class_starts = np.searchsorted(class_indices[order], class_indices[order])
    z = np.vstack([_center_columns(rows)[0] for rows in np.split(values[order], np.unique(class_starts)[1:])])
    z /= np.maximum(np.abs(z).max(axis=0), np.finfo(float).tiny)  # so that the squares cannot overflow
    z /= np.maximum(z.std(axis=0), POSITIVE_FLOOR)
    positions = (np.arange(len(z)) - class_starts)[1:]
    is_compared = (positions > 0) & (z[1:] != z[:-1]).any(axis=1)  # exact duplicates are counted separately
    z = solve_triangular(np.linalg.cholesky(z.T @ z / len(z) + np.eye(z.shape[1])), z.T, lower=True).T
    z /= np.maximum(np.linalg.norm(z, axis=1, keepdims=True), POSITIVE_FLOOR)
    cosines = np.vecdot(z[1:], z[:-1])[is_compared]
    sorted_cosines, pair_count = np.sort(cosines), len(cosines)
    centered_ranks = (
        sorted_cosines.searchsorted(cosines) + sorted_cosines.searchsorted(cosines, "right") - pair_count
    ) / 2
    is_within_run = positions[is_compared] % np.arange(2, _MAX_NEIGHBOR_COUNT + 1)[:, None] > 0
    within_counts = is_within_run.sum(axis=1)
    variances = np.maximum(within_counts * (pair_count - within_counts), 1) * (pair_count + 1) / 12
    return min(len(variances) * float(ndtr(-(is_within_run @ centered_ranks / np.sqrt(variances)).max())), 1.0)


def detect_tight_clusters(values: Array, class_indices: Array, column_indices: Array, max_neighbor_count: int) -> bool:
    """Return whether most rows have up to `max_neighbor_count` neighbors far nearer than the rest of their class.

    `values` (n, p) may contain NaN, and `class_indices` has shape (n,). Distances use the continuous columns
    among `column_indices`, and are computed from evenly spaced probe rows to all rows. A cluster may hold at most a
    third of its class.
    """
    column_indices = column_indices[:: len(column_indices) // SUBSAMPLE_COLUMN_COUNT + 1]
    probe_indices = np.arange(0, len(values), len(values) // _PROBE_COUNT + 1)
    probe_values = values[probe_indices][:, column_indices].astype(float)
    is_continuous = (np.diff(np.sort(probe_values, axis=0), axis=0) > 0).sum(axis=0) >= MIN_CONTINUOUS_VALUES - 1
    if len(probe_indices) < MIN_TESTED_ROWS or is_continuous.sum() < _MIN_COLUMN_COUNT:
        return False
    z = values.take(column_indices[is_continuous], axis=1) - np.nanmean(probe_values[:, is_continuous], axis=0)
    z /= np.nanstd(probe_values[:, is_continuous], axis=0)
    is_missing = np.isnan(z)
    z[is_missing] = 0
    observed, squares = 1.0 - is_missing, z * z
    shared_counts = observed[probe_indices] @ observed.T
    # The mean square over the columns that both rows have. scikit-learn's version takes 10% of a small fit.
    distances = squares[probe_indices] @ observed.T + observed[probe_indices] @ squares.T - 2 * z[probe_indices] @ z.T
    distances /= np.maximum(shared_counts, 1)
    is_comparable = class_indices[probe_indices, None] == class_indices
    is_comparable &= shared_counts >= max(_MIN_COLUMN_COUNT, observed.sum(axis=1).mean() / 2)
    is_comparable &= distances > CANCELLATION_TOLERANCE  # exact duplicates are counted separately
    neighbor_counts = np.minimum((is_comparable.sum(axis=1) + 1) // 3, max_neighbor_count)
    nearest = np.sort(np.where(is_comparable, distances, np.inf))[:, : neighbor_counts.max() + 1]
    is_jump = (nearest[:, 1:] > _DISTANCE_JUMP_RATIO * nearest[:, :-1]) & (
        np.arange(neighbor_counts.max()) < neighbor_counts[:, None]
    )
    is_clustered = is_jump.any(axis=1)[neighbor_counts > 1]
    return len(is_clustered) >= MIN_TESTED_ROWS and bool(is_clustered.mean() > _MIN_CLUSTERED_FRACTION)
