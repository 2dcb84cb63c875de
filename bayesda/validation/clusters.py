"""A test for separate clusters within a class (original to bayesda).

The rows of a class are projected on each column and on each principal axis. The axes depend only on the scatter matrix,
so for a Gaussian class every centered projection is uniformly distributed on a sphere, whatever the number of columns.

Each projection is partitioned by k-means. For a fixed partition of n Gaussian values into k clusters, the fraction of
the sum of squares that remains within clusters is Beta((n - k) / 2, (k - 1) / 2). A union bound over all partitions
turns its tail into a valid p-value for the selected one. Skewed or heavy-tailed values can also pass that test, so two
adjacent clusters must in addition be separated by a significant minimum of the density.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaln, gammaln

from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import (
    FALSE_ALARM_RATE,
    MAX_ITERATIONS,
    MIN_STANDARDIZED_VARIANCE,
    MIN_TESTED_ROWS,
    POSITIVE_FLOOR,
    SIGNIFICANCE_LEVEL,
)
from bayesda.validation.results import AssumptionTest


class _SortedColumns(NamedTuple):
    """The observed values of m columns, each sorted and scaled to [0, 1], concatenated for vectorized searches.

    `keys` are the values plus twice their column index. `bounds` (m + 1,) delimit the columns, and `cumulative_sums`
    are those of the values, starting at 0.
    """

    keys: Array
    bounds: Array
    cumulative_sums: Array
    sums_of_squares: Array

    @classmethod
    def from_values(cls, values: Array) -> _SortedColumns:
        scaled = np.sort(values, axis=0).T
        scaled -= scaled[:, :1]
        scaled /= np.nanmax(scaled, axis=1, keepdims=True)
        is_observed = ~np.isnan(scaled)
        keys = (scaled + 2 * np.arange(len(scaled))[:, None])[is_observed]
        counts = is_observed.sum(axis=1)
        cumulative_sums = np.r_[0, scaled[is_observed].cumsum()]
        return cls(keys, np.r_[0, counts.cumsum()], cumulative_sums, counts * np.nanvar(scaled, axis=1))

    def search(self, points: Array) -> Array:
        """Return the index in `keys` at which each of the `points` (m, j) would be inserted in its column."""
        return self.keys.searchsorted(points + 2 * np.arange(len(points))[:, None])

    def run_k_means(self, cluster_count: int) -> tuple[Array, Array]:
        """Return the sizes and centers (m, k) of the clusters of each column, by Lloyd's algorithm from quantiles."""
        starts, ends = self.bounds[:-1, None], self.bounds[1:, None]
        edges = starts + (ends - starts) * np.arange(cluster_count + 1) // cluster_count
        centers = np.zeros((len(starts), cluster_count))
        for _ in range(MAX_ITERATIONS):
            sizes = np.diff(edges)
            np.divide(np.diff(self.cumulative_sums[edges]), sizes, out=centers, where=sizes > 0)
            previous_edges, edges = (
                edges,
                np.hstack([starts, self.search((centers[:, 1:] + centers[:, :-1]) / 2), ends]),
            )
            if np.array_equal(edges, previous_edges):
                break
        return sizes, centers


def _compute_partition_log_p_value(sizes: Array, centers: Array, sums_of_squares: Array) -> Array:
    """Return a log p-value (m,) for partitions with `sizes` and `centers` (m, k), under one Gaussian distribution.

    The level is divided equally among the C(n - 1, k - 1) sequences of sizes, and then among the partitions of each.
    """
    n, k = sizes.sum(axis=1), sizes.shape[1]
    between = np.vecdot(sizes, (centers - (np.vecdot(sizes, centers) / n)[:, None]) ** 2)
    within_fraction = (1 - between / sums_of_squares).clip(POSITIVE_FLOOR, 1 - POSITIVE_FLOOR)
    a, b = (n - k) / 2, (k - 1) / 2
    # An upper bound on the beta distribution function, which would underflow.
    log_tail = a * np.log(within_fraction) + min(b - 1, 0) * np.log1p(-within_fraction) - np.log(a) - betaln(a, b)
    log_partition_count = gammaln(n + 1) - gammaln(sizes + 1).sum(axis=1) - gammaln(k + 1)
    return log_tail + log_partition_count + gammaln(n) - gammaln(k) - gammaln(n - k + 1)


def _compute_antimode_p_value(columns: _SortedColumns, centers: Array) -> Array:
    """Return a p-value (m,) for a density with no minimum between any two adjacent `centers` (m, k).

    Such a density puts at least as much mass in a window midway between them as in one of the equally wide windows at
    the centers, which gives a sign test.
    """
    distances = np.diff(centers)

    def count_rows(points: Array) -> Array:
        return columns.search(points + distances / 6) - columns.search(points - distances / 6)

    middle_counts = count_rows(centers[:, :-1] + distances / 2)
    center_counts = np.minimum(count_rows(centers[:, :-1]), count_rows(centers[:, 1:]))
    return bdtr(middle_counts, middle_counts + center_counts, 0.5).min(axis=1) * distances.shape[1]


def _find_multimodal_projections(projections: Array, class_count: int) -> Array:
    """Return the indices of the columns of `projections` (n, m) that have clusters, by decreasing evidence.

    Both tests have Bonferroni's correction for the `class_count` classes, the projections and the numbers of clusters.
    """
    columns = _SortedColumns.from_values(projections)
    cluster_counts = range(2, int(np.log2(np.diff(columns.bounds).min())) + 1)
    p_values = np.ones(projections.shape[1])
    rejection_count = 0
    for cluster_count in cluster_counts:
        sizes, centers = columns.run_k_means(cluster_count)
        log_p_values = _compute_partition_log_p_value(sizes, centers, columns.sums_of_squares)
        is_rejected = log_p_values < np.log(FALSE_ALARM_RATE / class_count / len(p_values) / len(cluster_counts))
        p_values = np.where(is_rejected, np.minimum(p_values, _compute_antimode_p_value(columns, centers)), p_values)
        rejection_count += is_rejected.sum()
    return np.argsort(p_values, kind="stable")[
        : (p_values < SIGNIFICANCE_LEVEL / class_count / max(rejection_count, 1)).sum()
    ]


def _find_clustered_columns(values: Array, class_count: int, rng: np.random.Generator) -> Array:
    """Return the indices of the columns of one class's `values` (n, p) in which it has clusters.

    If only a principal axis has clusters, return the columns that contribute more than average to it.
    """
    column_indices = np.flatnonzero((~np.isnan(values)).sum(axis=0) >= MIN_TESTED_ROWS)
    if not len(column_indices):
        return column_indices
    z = values[:, column_indices] - np.nanmean(values[:, column_indices], axis=0)
    z /= np.nanstd(z, axis=0)
    imputed = np.where(np.isnan(z), rng.standard_normal(z.shape), z)  # noise can mask clusters, but cannot create them
    scores, singular_values, axes = np.linalg.svd(imputed - imputed.mean(axis=0), full_matrices=False)
    is_varying = singular_values**2 > MIN_STANDARDIZED_VARIANCE * len(z)
    indices = _find_multimodal_projections(np.hstack([z, scores[:, is_varying]]), class_count)
    if not len(indices) or indices.min() < len(column_indices):
        return column_indices[indices[indices < len(column_indices)]]
    loadings = axes[indices[0] - len(column_indices)] ** 2
    return column_indices[np.argsort(-loadings)[: max((loadings > loadings.mean()).sum(), 2)]]


def run_cluster_test(sample: Rows, column_indices: Array, class_count: int) -> AssumptionTest | None:
    """Flag the columns among `column_indices` in which a class of the independent rows `sample` has clusters.

    The statistic is the number of such classes, and `class_values` is 1 for each. The two stages have no joint p-value.
    Rounded values would form clusters, so each column is first dithered by its typical spacing.
    """
    rng = np.random.default_rng(0)
    values = sample.values[:, column_indices].astype(float)
    steps = np.diff(np.sort(values, axis=0), axis=0)
    is_varying = (steps > 0).any(axis=0)
    column_indices, values, steps = column_indices[is_varying], values[:, is_varying], steps[:, is_varying]
    class_indices = np.flatnonzero(np.bincount(sample.codes) >= MIN_TESTED_ROWS)
    if not (len(column_indices) and len(class_indices)):
        return None
    values -= np.nanmin(values, axis=0)
    values += np.nanmedian(np.where(steps > 0, steps, np.nan), axis=0) * rng.random(values.shape)
    flagged = [_find_clustered_columns(values[sample.codes == k], len(class_indices), rng) for k in class_indices]
    has_clusters = np.full(class_count, np.nan)
    has_clusters[class_indices] = [len(indices) > 0 for indices in flagged]
    flagged_indices = column_indices[np.concatenate(flagged)]
    return AssumptionTest(
        statistic=float(np.nansum(has_clusters)),
        p_value=np.nan,
        column_count=len(column_indices),
        flagged_indices=flagged_indices,
        column_index=int(flagged_indices[0]) if len(flagged_indices) else None,
        class_values=has_clusters,
    )
