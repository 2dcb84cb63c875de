"""Addition and subtraction of the statistics of batches, which may differ in classes, column order and text levels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesda.statistics.sufficient_statistics import (
    CANCELLATION_TOLERANCE,
    MissingValueStatistics,
    ObservedMoments,
    Statistics,
    StudentTStatistics,
    validate_problem_size,
)
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names


def merge_statistics(a: Statistics, b: Statistics) -> Statistics:
    """Merge two batches by Chan, Golub and LeVeque's update, matching classes by label and columns by name.

    W = W_a + W_b + n_a n_b / (n_a + n_b) (mean_b - mean_a)(mean_b - mean_a)'
    """
    if (a.labels.dtype.kind in "OUST") != (b.labels.dtype.kind in "OUST"):
        raise ValueError(
            f"The labels of all batches must be of one type, but one batch has {format_names(a.labels)} and another "
            f"has {format_names(b.labels)}. Convert them all to text or all to numbers."
        )
    columns = a.columns.union(b.columns)
    labels = np.union1d(a.labels, b.labels)
    a, b = (align_statistics(batch, labels, columns) for batch in (a, b))
    counts = a.counts + b.counts
    missing, student_t = _merge_missing_value_statistics(a, b), _merge_student_t_statistics(a, b)
    b_fraction = np.divide(b.counts, counts, out=np.zeros_like(counts), where=counts > 0)
    mean_difference = b.means - a.means
    means = a.means + b_fraction[:, None] * mean_difference
    between = np.sqrt(a.counts * b_fraction)[:, None] * mean_difference
    if a.factors is not None and b.factors is not None:
        factors = tuple(
            np.vstack([first, second, row] if row.any() else [first, second])
            for first, second, row in zip(a.factors, b.factors, between, strict=True)
        )
        rank = sum(map(len, factors))
        validate_problem_size(rank, len(columns), len(labels))
        if rank < len(columns):
            return Statistics(labels, counts, means, None, factors, columns, missing, student_t)
    validate_problem_size(len(columns), len(columns), len(labels))
    scatter = between[:, :, None] * between[:, None, :]
    scatter += a.get_dense_scatter()
    scatter += b.get_dense_scatter()
    return Statistics(labels, counts, means, scatter, None, columns, missing, student_t)


def _merge_student_t_statistics(a: Statistics, b: Statistics) -> StudentTStatistics | None:
    """Merge the Student-t statistics, with a precision-weighted average of the estimates of log nu."""
    batches = [batch.student_t for batch in (a, b) if batch.student_t is not None]
    if not batches:
        return None
    gaussian_statistics = merge_statistics(a.undiscounted, b.undiscounted)
    if not all(batch.log_nu_variance for batch in batches):
        return replace(batches[-1], undiscounted=gaussian_statistics)
    precisions = np.array([1 / batch.log_nu_variance for batch in batches])
    nu = np.exp(np.average(np.log([batch.nu for batch in batches]), weights=precisions))
    return StudentTStatistics(float(nu), float(1 / precisions.sum()), gaussian_statistics)


def _merge_missing_value_statistics(a: Statistics, b: Statistics) -> MissingValueStatistics | None:
    batches = [batch.missing for batch in (a, b) if batch.missing is not None]
    if not batches:
        return None
    imputed_scatters = [batch.imputed_scatter for batch in batches if batch.imputed_scatter is not None]
    return MissingValueStatistics(
        observed=a.observed + b.observed,
        imputed_scatter=np.sum(imputed_scatters, axis=0) if imputed_scatters else None,
        is_redundant=np.any([batch.is_redundant for batch in batches], axis=0),
        max_shrinkage=min(batch.max_shrinkage for batch in batches),
    )


def subtract_statistics(full: Statistics, subset: Statistics) -> Statistics:
    """Return the statistics of the rows in `full` (not wide) but not in `subset`. This inverts `merge_statistics`.

    The missing-value statistics remain those of `full`.
    """
    counts = full.counts - subset.counts
    counts[counts < CANCELLATION_TOLERANCE * full.counts] = 0
    ratio = np.divide(subset.counts, counts, out=np.zeros_like(counts), where=counts > 0)
    mean_difference = full.means - subset.means
    between = np.sqrt(full.counts * ratio)[:, None] * mean_difference
    scatter = full.get_dense_scatter() - subset.get_dense_scatter() - between[:, :, None] * between[:, None, :]
    # Where the remaining rows are constant, subtraction leaves rounding error, which must not be treated as variance.
    tolerance = CANCELLATION_TOLERANCE * full.compute_sums_of_squares()
    varies = (np.einsum("kjj->kj", scatter) > tolerance) & (counts > 0)[:, None]
    scatter *= varies[:, :, None] & varies[:, None, :]
    return Statistics(
        full.labels, counts, full.means + ratio[:, None] * mean_difference, scatter, None, full.columns, full.missing
    )


def align_statistics(statistics: Statistics, labels: Array, columns: Columns) -> Statistics:
    """Return `statistics` for a superset of its classes and levels, and in the column order of `columns`."""
    if (student_t := statistics.student_t) is not None:
        student_t = replace(student_t, undiscounted=align_statistics(student_t.undiscounted, labels, columns))
        return replace(align_statistics(replace(statistics, student_t=None), labels, columns), student_t=student_t)
    if statistics.columns != columns:
        statistics = _recode(statistics, columns)
    if len(labels) == len(statistics.labels):
        return replace(statistics, labels=labels, columns=columns)
    class_indices = np.searchsorted(labels, statistics.labels)

    def pad_classes(values: Array) -> Array:
        padded = np.zeros((len(labels), *values.shape[1:]))
        padded[class_indices] = values
        return padded

    factors = None
    if statistics.factors is not None:
        factor_by_class = dict(zip(class_indices.tolist(), statistics.factors, strict=True))
        factors = tuple(factor_by_class.get(k, np.zeros((0, len(columns)))) for k in range(len(labels)))
    return _map_classes(replace(statistics, columns=columns), labels, pad_classes, factors)


def drop_zero_weight_classes(statistics: Statistics) -> Statistics:
    """Return `statistics` without the classes whose count is zero."""
    class_indices = np.flatnonzero(statistics.counts)
    if len(class_indices) == len(statistics.counts):
        return statistics
    factors = None if statistics.factors is None else tuple(statistics.factors[k] for k in class_indices)
    return _map_classes(statistics, statistics.labels[class_indices], lambda values: values[class_indices], factors)


def _map_classes(
    statistics: Statistics, labels: Array, transform: Callable[[Array], Array], factors: tuple[Array, ...] | None
) -> Statistics:
    """Apply `transform` to every array whose first axis is the class."""
    if (missing := statistics.missing) is not None:
        observed = ObservedMoments(*map(transform, vars(missing.observed).values()))
        missing = replace(
            missing,
            observed=observed,
            imputed_scatter=None if missing.imputed_scatter is None else transform(missing.imputed_scatter),
        )
    scatter = None if statistics.scatter is None else transform(statistics.scatter)
    counts, means = transform(statistics.counts), transform(statistics.means)
    return Statistics(labels, counts, means, scatter, factors, statistics.columns, missing)


def _recode(statistics: Statistics, columns: Columns) -> Statistics:
    """Convert `statistics` to `columns`. A column that was empty gets zeros and an observed count of zero."""
    recoding = statistics.columns.get_recoding(columns)
    source_indices, slope = recoding.source_indices, recoding.slope
    means = statistics.means[:, source_indices] * slope + recoding.offset

    def recode_scatter(matrices: Array | None) -> Array | None:
        return (
            None if matrices is None else matrices[:, source_indices[:, None], source_indices] * np.outer(slope, slope)
        )

    missing = statistics.missing
    if missing is not None or recoding.is_unmeasured.any():
        old_observed = statistics.observed
        missing = missing or MissingValueStatistics(old_observed, None, np.zeros(len(statistics.columns), bool))
        observed = ObservedMoments(
            counts=old_observed.counts[:, source_indices] * ~recoding.is_unmeasured,
            means=old_observed.means[:, source_indices] * slope + recoding.offset,
            sums_of_squares=old_observed.sums_of_squares[:, source_indices] * slope**2,
        )
        missing = MissingValueStatistics(
            observed,
            recode_scatter(missing.imputed_scatter),
            missing.is_redundant[source_indices],
            missing.max_shrinkage,
        )
    factors = (
        None
        if statistics.factors is None
        else tuple(factor[:, source_indices] * slope for factor in statistics.factors)
    )
    return Statistics(
        statistics.labels, statistics.counts, means, recode_scatter(statistics.scatter), factors, columns, missing
    )
