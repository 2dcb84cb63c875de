"""The sufficient statistics of Gaussian classes: each class's count, mean and centered scatter."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayesda.plan import MAX_DENSE_FEATURES, uses_low_rank_scatter
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array, compute_sum_of_squares, reshape_to_long_rows
from bayesda.utils.constants import MAX_ARRAY_BYTES
from bayesda.utils.messages import format_names

# The size limit. An eigendecomposition of this order takes tens of seconds.
MAX_RANK = 5000
# A standard deviation below this fraction of a column's magnitude is rounding error.
RELATIVE_ROUNDING_ERROR = 1e-14
# A column that varies only between classes gets this fraction of that variance, which suffices to separate them.
BETWEEN_CLASS_VARIANCE_FRACTION = 0.01
# A difference below this fraction of the minuend is rounding error.
CANCELLATION_TOLERANCE = 1e-9
# float32 rounding changes a mean by about this many sd, and a sum of products by several times that fraction.
_MEAN_TOLERANCE_SD, _SCATTER_TOLERANCE_FACTOR = 1e-6, 10


@dataclass(frozen=True)
class ObservedMoments:
    """The count, mean and centered sum of squares of the observed values, each (K, P). Batches merge exactly."""

    counts: Array
    means: Array
    sums_of_squares: Array

    def __add__(self, other: ObservedMoments) -> ObservedMoments:
        counts = self.counts + other.counts
        other_fraction = np.divide(other.counts, counts, out=np.zeros_like(counts), where=counts > 0)
        mean_difference = other.means - self.means
        return ObservedMoments(
            counts,
            self.means + other_fraction * mean_difference,
            self.sums_of_squares + other.sums_of_squares + self.counts * other_fraction * mean_difference**2,
        )

    @property
    def column_means(self) -> Array:
        """Return each column's mean (P,) over all classes."""
        # Shifting by one class's mean keeps the mean of a constant column exact.
        origin = np.take_along_axis(self.means, self.counts.argmax(axis=0)[None], axis=0)[0]
        return origin + (self.counts * (self.means - origin)).sum(axis=0) / self.counts.sum(axis=0).clip(1e-300)


@dataclass(frozen=True)
class MissingValueStatistics:
    """Additional statistics of a table with missing values, whose means and scatter are conditional expectations.

    See `latent/imputation.py`.

    Attributes
    ----------
    imputed_scatter
        (K, P, P): the contribution of the missing values' conditional covariance to the scatter. None before EM has
        run, and for wide data.
    is_redundant
        (P,): a mask of the columns that were linear combinations of others wherever all were observed.
    max_shrinkage
        The maximum strength, in rows, of a covariance prior that does not dominate a low-variance direction.
    has_factor_target
        Whether the covariance that gave `imputed_scatter` was shrunk toward a factor model. In files before format
        version 8 it was shrunk toward the identity.
    """

    observed: ObservedMoments
    imputed_scatter: Array | None
    is_redundant: Array
    max_shrinkage: float = np.inf
    has_factor_target: bool = True


@dataclass(frozen=True)
class StudentTStatistics:
    """Additional statistics of rows whose outliers were downweighted; see `latent/student_t.py`.

    `log_nu_variance` is the variance of the estimate of log `nu`, or 0 if nu is fixed. `undiscounted` holds the
    statistics of the same rows without Student-t weights, which may be approximate if values are missing.
    """

    nu: float
    log_nu_variance: float
    undiscounted: Statistics


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """The statistics of K classes in p columns, in the user's units.

    Attributes
    ----------
    labels
        (K,), sorted.
    counts, means
        (K,) and (K, p). A count is a sum of weights, and may be zero.
    scatter
        (K, p, p): W_k = sum_i w_i (x_i - mean_k)(x_i - mean_k)'. None for wide data.
    factors
        For wide data only: a matrix F_k (about n_k, p) for each class, with F_k' F_k = W_k.
    missing
        None if no value is missing.
    student_t
        None if no row is downweighted.
    """

    labels: Array
    counts: Array
    means: Array
    scatter: Array | None
    factors: tuple[Array, ...] | None
    columns: Columns
    missing: MissingValueStatistics | None = None
    student_t: StudentTStatistics | None = None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.counts.sum():,.10g} rows, {len(self.columns.input_names)} features, "
            f"classes {format_names(self.labels)})"
        )

    @property
    def within_df(self) -> float:
        """Return the degrees of freedom of the pooled scatter, N - K."""
        return float(np.maximum(self.counts - 1, 0).sum())

    @property
    def center(self) -> Array:
        """Return the mean (p,) of the means of the nonempty classes."""
        return self.means[self.counts > 0].mean(axis=0)

    @property
    def rounding_variance(self) -> Array:
        """Return the variance (p,) that rounding error alone could produce in each column."""
        return (RELATIVE_ROUNDING_ERROR * np.abs(self.means).max(axis=0)) ** 2

    @property
    def undiscounted(self) -> Statistics:
        """Return the statistics without Student-t weights."""
        return self if self.student_t is None else self.student_t.undiscounted

    @property
    def observed(self) -> ObservedMoments:
        """Return the moments of the observed values."""
        if self.missing is not None:
            return self.missing.observed
        return ObservedMoments(
            np.broadcast_to(self.counts[:, None], self.means.shape), self.means, self.compute_sums_of_squares()
        )

    def divide_by_repeats(self, repeats: Array) -> Statistics:
        """Return the statistics with each observation counted once instead of `repeats` (K,) times."""
        if (repeats == 1).all():
            return self
        counts = np.maximum(self.counts / repeats, np.minimum(self.counts, 1))
        if self.factors is None:
            return replace(self, counts=counts, scatter=self.get_dense_scatter() / repeats[:, None, None])
        factors = tuple(
            factor / np.sqrt(repeat_factor) for factor, repeat_factor in zip(self.factors, repeats, strict=True)
        )
        return replace(self, counts=counts, factors=factors)

    def rename_columns(self, names: Iterable[object] | None) -> Statistics:
        """Return the same statistics with other column `names`: see `Columns.rename`."""
        student_t = self.student_t and replace(
            self.student_t, undiscounted=self.student_t.undiscounted.rename_columns(names)
        )
        return replace(self, columns=self.columns.rename(names), student_t=student_t)

    def scale_weights(self, factors: Array) -> Statistics:
        """Return the statistics after multiplying the weights in each class by `factors` (K,)."""
        if (factors == 1).all():
            return self
        row_factors, matrix_factors = factors[:, None], factors[:, None, None]
        missing, student_t = self.missing, self.student_t
        if missing is not None:
            observed = missing.observed
            missing = replace(
                missing,
                observed=ObservedMoments(
                    observed.counts * row_factors, observed.means, observed.sums_of_squares * row_factors
                ),
                imputed_scatter=None if missing.imputed_scatter is None else missing.imputed_scatter * matrix_factors,
            )
        return replace(
            self,
            counts=self.counts * factors,
            scatter=None if self.scatter is None else self.scatter * matrix_factors,
            factors=self.factors and tuple(map(np.multiply, self.factors, np.sqrt(factors), strict=True)),
            missing=missing,
            student_t=student_t and replace(student_t, undiscounted=student_t.undiscounted.scale_weights(factors)),
        )

    def get_dense_scatter(self, columns: Array | None = None) -> Array:
        """Return the scatter W (K, p, p), restricted to the indices `columns` unless they are None."""
        if self.scatter is not None:
            return self.scatter if columns is None else self.scatter[:, columns[:, None], columns]
        assert self.factors is not None
        factors = self.factors if columns is None else [factor[:, columns] for factor in self.factors]
        return np.stack([factor.T @ factor for factor in factors])

    def compute_pooled_cross_products(self, row_indices: Array, column_indices: Array) -> Array:
        """Return the block of sum_k W_k at `row_indices` and `column_indices`."""
        if self.factors is None:
            return self.get_dense_scatter().sum(axis=0)[np.ix_(row_indices, column_indices)]
        stacked = np.vstack(self.factors)
        return stacked[:, row_indices].T @ stacked[:, column_indices]

    def compute_sums_of_squares(self) -> Array:
        """Return the diagonals (K, p) of W."""
        if self.factors is None:
            return np.einsum("kjj->kj", self.get_dense_scatter())
        return np.stack([np.einsum("ij,ij->j", factor, factor) for factor in self.factors])

    def compute_within_class_sd(self) -> Array:
        """Return each column's root mean square deviation (p,) from the class means."""
        return np.sqrt(self.compute_sums_of_squares().sum(axis=0) / self.counts.sum())

    def find_varying_columns(self) -> Array:
        """Return a mask (K, p) of the columns whose variance within each class exceeds rounding error."""
        return self.compute_sums_of_squares() > self.counts[:, None] * self.rounding_variance

    def get_capped_row_count(self, k: int, limit: int) -> int:
        """Return class k's count as an integer from 1 to `limit`. For wide data, the factor's rows also cap it."""
        limit = limit if self.factors is None else min(limit, len(self.factors[k]))
        return int(np.clip(np.round(self.counts[k]), 1, limit))

    def compute_principal_factor(self, k: int, columns: Array, scale: Array) -> Array:
        """Return F with F'F = W_k on `columns`. Its rows are principal axes, by decreasing length.

        For wide data, `rotate_to_principal_axes` must have been applied first.
        """
        if self.factors is not None:
            return self.factors[k][:, columns]
        eigenvalues, axes = np.linalg.eigh(self.get_dense_scatter(columns)[k] / scale / scale[:, None])
        return (axes * np.sqrt(np.maximum(eigenvalues, 0))).T[::-1] * scale

    def is_close_to(self, other: Statistics, columns: Array, scale: Array) -> bool:
        """Return whether `other` summarizes the same rows, to the precision of float32 or a text file.

        `scale` is the sd of the `columns` to compare. For wide data only the diagonal of the scatter is compared, and
        for tables with missing values only the observed moments.
        """
        tolerance = _MEAN_TOLERANCE_SD + RELATIVE_ROUNDING_ERROR * np.abs(self.center[columns]) / scale
        observed, other_observed = self.observed, other.observed
        if not (
            np.allclose(other.counts, self.counts, rtol=CANCELLATION_TOLERANCE)
            and np.allclose(other_observed.counts, observed.counts)
        ):
            return False
        if (
            (np.abs(other_observed.means - observed.means) * (observed.counts > 0))[:, columns] / scale > tolerance
        ).any():
            return False
        if all(field is None for field in (self.factors, other.factors, self.missing, other.missing)):
            difference = np.abs(other.get_dense_scatter(columns) - self.get_dense_scatter(columns)).max(axis=1)
        else:
            difference = np.abs(other_observed.sums_of_squares - observed.sums_of_squares)[:, columns]
        magnitude = (
            self.compute_sums_of_squares()[:, columns].max(axis=1, keepdims=True) + self.counts[:, None] * scale**2
        )
        return bool((difference <= _SCATTER_TOLERANCE_FACTOR * tolerance.max() * magnitude).all())


class ClassRows(NamedTuple):
    """One class's rows (n_k, p) and their weights, which are None for unweighted rows."""

    values: Array
    weights: Array | None


def validate_problem_size(n_rows: int, n_features: int, n_classes: int) -> None:
    """Raise ValueError if the scatter matrices would exceed the size limit."""
    rank = min(n_rows, n_features) if n_features > MAX_DENSE_FEATURES else n_features
    if rank > MAX_RANK or 8 * n_classes * rank**2 > MAX_ARRAY_BYTES:
        raise ValueError(
            f"The data have {n_classes} classes and {n_features} features, which exceeds the size limit. Either the "
            f"rows or the features must number at most {MAX_RANK}, and the covariance matrices of the classes must "
            "fit in 2 GB. Each level of a categorical column counts as a feature. Reduce the features first, for "
            "example by principal component analysis or by merging rare levels."
        )


def split_by_class(values: Array, class_indices: Array, weights: Array | None, n_classes: int) -> list[ClassRows]:
    """Copy each class's rows of positive weight, as floats."""
    class_rows = []
    for k in range(n_classes):
        row_indices = np.flatnonzero(class_indices == k if weights is None else (class_indices == k) & (weights > 0))
        class_values = values.take(row_indices, axis=0) if values.flags.c_contiguous else values[row_indices]
        class_rows.append(
            ClassRows(class_values.astype(float, copy=False), None if weights is None else weights[row_indices])
        )
    return class_rows


def summarize_rows(
    values: Array, class_indices: Array, weights: Array | None, labels: Array, columns: Columns
) -> Statistics:
    """Return the statistics of `values` (n, p), where `class_indices` index `labels`.

    For missing values, see `summarize_incomplete_classes`.
    """
    summarize = summarize_incomplete_classes if np.isnan(compute_sum_of_squares(values)) else summarize_classes
    return summarize(split_by_class(values, class_indices, weights, len(labels)), labels, columns, len(values))


def summarize_incomplete_classes(
    class_rows: list[ClassRows], labels: Array, columns: Columns, n_rows: int
) -> Statistics:
    """Return statistics with exact observed moments, and initial means and scatter for `latent/imputation.py`.

    The missing values in `class_rows` are overwritten.
    """
    counts = np.zeros((len(labels), len(columns)))
    for k, (values, weights) in enumerate(class_rows):
        if len(values):
            is_missing = np.isnan(values)
            row_weights = np.ones(len(values)) if weights is None else weights
            counts[k] = row_weights @ ~is_missing
            origin = np.nan_to_num(values[is_missing.argmin(axis=0), np.arange(len(columns))])
            mean = origin + row_weights @ np.where(is_missing, 0, values - origin) / counts[k].clip(1e-300)
            np.copyto(values, mean, where=is_missing)
    initial = summarize_classes(class_rows, labels, columns, n_rows)
    if np.allclose(counts, initial.counts[:, None], rtol=CANCELLATION_TOLERANCE, atol=0):
        return initial  # only zero-weight rows had missing values
    observed = ObservedMoments(counts, initial.means, initial.compute_sums_of_squares())
    means = np.where(counts > 0, initial.means, observed.column_means)
    return replace(initial, means=means, missing=MissingValueStatistics(observed, None, np.zeros(len(columns), bool)))


def summarize_classes(class_rows: list[ClassRows], labels: Array, columns: Columns, n_rows: int) -> Statistics:
    """Return the statistics of the `class_rows` of a table with `n_rows` rows. Their values are overwritten.

    The factors of wide data are the centered rows themselves, so call `rotate_to_principal_axes` on any statistics that
    are retained after a fit.
    """
    p = len(columns)
    validate_problem_size(n_rows, p, len(labels))
    is_wide = uses_low_rank_scatter(n_rows, p)
    counts = np.zeros(len(labels))
    means = np.zeros((len(labels), p))
    scatter_terms = []
    for k, (values, weights) in enumerate(class_rows):
        if not len(values):
            scatter_terms.append(np.zeros((0 if is_wide else p, p)))
            continue
        row_weights = np.ones(len(values)) if weights is None else weights
        # Shifting by a row of the class leaves a constant column exactly zero, at any offset.
        origin = values[0].copy()
        long_rows, remaining_rows = reshape_to_long_rows(values)
        long_rows -= np.tile(origin, long_rows.shape[1] // p)
        remaining_rows -= origin
        counts[k] = row_weights.sum()
        shift = row_weights @ values / counts[k]
        means[k] = origin + shift
        if is_wide or weights is not None:
            values -= shift
            values *= np.sqrt(row_weights)[:, None]
            scatter_terms.append(values if is_wide else values.T @ values)
        else:  # saves one pass and is equally stable, as the shift is within the range of the class
            scatter_terms.append(values.T @ values - counts[k] * np.outer(shift, shift))
    if is_wide:
        return Statistics(labels, counts, means, None, tuple(scatter_terms), columns)
    return Statistics(labels, counts, means, np.stack(scatter_terms), None, columns)


def rotate_to_principal_axes(statistics: Statistics, scale: Array | None = None) -> Statistics:
    """Rotate the factors of wide data to their principal axes, so that they reveal only the scatter, not the rows.

    F becomes U'F, where U holds the eigenvectors of the Gram matrix of F / scale. U is orthogonal, so F'F is unchanged.
    Without scaling, one column in large units would reduce the other eigenvalues to rounding error, and their axes
    would stay close to the original rows.
    """
    if statistics.factors is None:
        return statistics
    if scale is None:
        sums_of_squares = statistics.compute_sums_of_squares().sum(axis=0)
        scale = np.where(
            sums_of_squares > statistics.counts.sum() * statistics.rounding_variance, np.sqrt(sums_of_squares), np.inf
        )
    rotated_factors = []
    for factor in statistics.factors:
        scaled = factor / scale
        rotated_factors.append(np.ascontiguousarray(np.linalg.eigh(scaled @ scaled.T).eigenvectors.T[::-1]) @ factor)
    return replace(statistics, factors=tuple(rotated_factors))
