"""Detection of outliers: a few values far beyond all others in their column, such as -999 or a misplaced decimal point.

Let r_1 >= r_2 >= ... be a column's absolute deviations from the class medians. The first m are outliers if the log
spacing satisfies

    log(r_m / r_{m+1}) > min(max(log 4, c xi), pooled_threshold)

where xi is Hill's (1975) estimate of the tail index from the next k deviations. Under a Pareto tail the spacing exceeds
c xi with probability at most (1 + c / k)^-k, which determines c. A column that is only skewed is therefore not flagged.
In a short column xi is too uncertain for the test to have power, so `pooled_threshold` is the same bound with xi pooled
over the table's columns, clipped to [log 10, log 100]. Four more conditions must hold:

- m is small (see `RARE_FRACTION`) and the k deviations are nonzero; or the ratio exceeds 100, as with a frequent
  missing-value code;
- m is at most a quarter of the rows;
- at least three other values differ from their median, so that there is a tail to compare with;
- the outliers are one row, or at most a quarter, of each class. Otherwise that class just has a larger variance.

An integer weight counts as that many rows. Tied deviations are spread over their rounding interval, because ties would
make xi too small. Errors are assumed to be independent of the class, so outliers that depend on it are not replaced.

The rule is specific to this package.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln

from bayesda.dataset.source import Batch, Source
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE, Statistics
from bayesda.tables.cell_parsing import MAX_MAGNITUDE
from bayesda.tables.columns import Recoding
from bayesda.utils.arrays import Array, reshape_to_long_rows
from bayesda.utils.constants import MIN_TESTED_ROWS, SIGNIFICANCE_LEVEL, SUBSAMPLE_COLUMN_COUNT

# An outlier deviates at least this many times as much as any inlier: about 10 sd in a Gaussian column.
MIN_DEVIATION_RATIO = 4.0
# The bounds on the pooled threshold, as deviation ratios. The upper bound is conclusive for any tail index.
MIN_POOLED_RATIO, CONCLUSIVE_RATIO = 10.0, 100.0
# The pooled xi uses this many spacings from each column of a subsample.
POOLED_SPACING_COUNT = 3
# A Pareto-tailed column is flagged with at most this probability divided by p, and a lighter tail far less often.
FALSE_ALARM_RATE = 0.08
# The number of deviations from which xi is estimated.
TAIL_ROW_COUNT = 10
# Outliers are rare up to this fraction of the rows, or this count if it is larger. More may be a second mode.
RARE_FRACTION, RARE_ROW_COUNT = 0.05, 5
# A larger fraction of a table or class cannot be identified as outliers. The count bounds the memory per column.
MAX_OUTLIER_FRACTION, MAX_OUTLIER_COUNT = 0.25, 20_000
# The rows per class that the first pass retains: enough to estimate a median and the shape of a tail.
CLASS_SUBSAMPLE_SIZE = 256
# An extreme may duplicate a subsampled row, so the limits on the outlier count are multiplied by this for subsamples.
SUBSAMPLE_COUNT_FACTOR = 2
# Slightly below (1 - f) / f for f = MAX_OUTLIER_FRACTION, to allow for inlier variance; see `_screen_columns`.
ASYMMETRY_RATIO = 2.5
# A batch of a stream that is too small to test is compared with the earlier rows, with this limit in sd.
SMALL_BATCH_SD_LIMIT = 15.0


@dataclass(frozen=True)
class ClassSubsample:
    """Evenly spaced `rows` (m, p) of a class, and the minima and maxima (2, p) of all its values.

    The class has `n_rows` rows, or `total_frequency` if each is repeated according to an integer weight.
    """

    rows: Array
    n_rows: int
    total_frequency: int
    extremes: Array
    has_missing_values: bool

    @classmethod
    def from_rows(cls, values: Array, weights: Array | None, batch_count: int) -> ClassSubsample:
        """Subsample a class's rows, `values` with `weights`, in one of `batch_count` batches."""
        frequencies = None if weights is None else _compute_frequencies(weights)
        total_frequency = len(values) if frequencies is None else int(frequencies.sum())
        step = -(-total_frequency // -(-CLASS_SUBSAMPLE_SIZE // batch_count))
        positions = np.arange(0, total_frequency, step, dtype=float)
        extremes = _compute_extremes(values)
        has_missing_values = bool(np.isnan(extremes).any())
        return cls(
            values[::step].copy() if frequencies is None else values[_find_repeated_indices(frequencies, positions)],
            len(values),
            total_frequency,
            _compute_observed_extremes(values) if has_missing_values else extremes,
            has_missing_values,
        )

    @property
    def is_finite(self) -> bool:
        """Return whether every value of the class is missing or has a magnitude below `MAX_MAGNITUDE`."""
        return not (np.abs(self.extremes) >= MAX_MAGNITUDE).any()

    def recode(self, recoding: Recoding) -> ClassSubsample:
        """Return the subsample converted to other columns by `recoding`."""
        return replace(self, rows=recoding.apply(self.rows), extremes=recoding.apply(self.extremes))

    def __add__(self, other: ClassSubsample) -> ClassSubsample:
        extremes = _compute_observed_extremes(np.vstack([self.extremes, other.extremes]))
        return ClassSubsample(
            np.vstack([self.rows, other.rows]),
            self.n_rows + other.n_rows,
            self.total_frequency + other.total_frequency,
            extremes,
            self.has_missing_values or other.has_missing_values,
        )


def _compute_frequencies(weights: Array) -> Array:
    """Return the number of rows that each row represents: its weight if that is an integer, and otherwise 1."""
    return np.where(weights % 1 == 0, weights, 1.0)


def _find_repeated_indices(frequencies: Array, positions: Array) -> Array:
    """Return the index of the element at each of `positions`, if each element were repeated by its frequency."""
    return np.searchsorted(np.cumsum(frequencies), positions, side="right").clip(max=len(frequencies) - 1)


def _compute_extremes(values: Array) -> Array:
    """Return the column minima and maxima (2, p), which are NaN for a column with a missing value."""
    long_rows, remaining_rows = reshape_to_long_rows(values)
    if len(long_rows) > 2:
        reduced = np.array([long_rows.min(axis=0), long_rows.max(axis=0)])
        values = np.vstack([reduced.reshape(-1, values.shape[1]), remaining_rows])
    return np.array([values.min(axis=0), values.max(axis=0)])


def _compute_observed_extremes(values: Array) -> Array:
    """Return the column minima and maxima (2, p), ignoring NaN. This is slower than `_compute_extremes`."""
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)])


@dataclass(frozen=True)
class OutlierReplacement:
    """The rule that sets values in `columns` (c,) beyond `limit` (c,) from the class `median` (K, c) to it."""

    columns: Array
    median: Array
    limit: Array

    def apply_to_rows(self, rows: Rows) -> Rows:
        """Return `rows` with the outliers replaced."""
        return replace(rows, values=self.apply(rows.values, rows.codes))

    def apply(self, values: Array, class_indices: Array) -> Array:
        """Return a copy of `values` (n, p) with the outliers replaced."""
        replaced, median = values.astype(float), self.median[class_indices]
        cells = replaced[:, self.columns]
        replaced[:, self.columns] = np.where(np.abs(cells - median) > self.limit, median, cells)
        return replaced


@dataclass(frozen=True)
class OutlierCell:
    """An outlier's column index, its value, and the index label or position of its row."""

    column: int
    value: float
    row: Any


@dataclass(frozen=True)
class Outliers:
    """The outliers in a table, and the rule that replaces those that do not depend on the class, if there are any."""

    cells: list[OutlierCell]
    replacement: OutlierReplacement | None


def detect_outliers(
    source: Source, statistics: Statistics, subsamples_by_label: dict[Any, ClassSubsample]
) -> Outliers | None:
    """Screen the columns on the class subsamples, and make a pass over the rows only if there are candidates."""
    subsamples = [subsamples_by_label[label] for label in statistics.labels]
    class_sizes = np.array([subsample.total_frequency for subsample in subsamples], float)
    n_rows, p = int(class_sizes.sum()), len(statistics.columns)
    columns = _screen_columns(statistics, subsamples, _compute_rare_count(n_rows) / n_rows)
    if not len(columns):
        return None
    median = _compute_class_medians([subsample.rows[:, columns] for subsample in subsamples])
    class_values = [
        subsample.rows
        if len(subsample.rows) == subsample.total_frequency
        else np.vstack([subsample.rows, subsample.extremes])
        for subsample in subsamples
    ]
    deviations = _sort_deviations([rows[:, columns] for rows in class_values], median)
    subsample_size = deviations.shape[1]
    leading = deviations[:, : SUBSAMPLE_COUNT_FACTOR * _compute_max_outlier_count(subsample_size) + 1]
    # Few columns pass this cheap test, so the full rule is rarely evaluated.
    has_large_ratio = (leading[:, :-1] > MIN_DEVIATION_RATIO * leading[:, 1:]).any(axis=1)
    if not has_large_ratio.any():
        return None
    pooled_threshold = _compute_pooled_threshold(subsamples, p)
    candidates = np.flatnonzero(has_large_ratio)[
        _count_outliers(deviations[has_large_ratio], subsample_size, p, pooled_threshold, SUBSAMPLE_COUNT_FACTOR) > 0
    ]
    if not len(candidates):
        return None
    columns, median = columns[candidates], median[:, candidates]

    tail_size = _compute_max_outlier_count(n_rows) + TAIL_ROW_COUNT + 1
    summarize = partial(_TailCells.from_batch, statistics.labels, columns, median, tail_size)
    tail = source.reduce(summarize, partial(_TailCells.merge, size=tail_size), statistics.columns)
    max_class_counts = np.array([_compute_max_outlier_count(size) for size in class_sizes])
    ranks = np.array([_find_repeated_indices(row, np.arange(min(tail_size, n_rows))) for row in tail.frequency])
    deviations = np.take_along_axis(tail.deviation, ranks, axis=1)
    cells, limit = [], np.full(len(columns), np.inf)
    for i, m in enumerate(_count_outliers(deviations, n_rows, p, pooled_threshold)):
        class_indices, values = tail.class_index[i, ranks[i, :m]], tail.value[i, ranks[i, :m]]
        if m and (np.bincount(class_indices, minlength=len(subsamples)) <= max_class_counts).all():
            cells += [
                OutlierCell(columns[i], tail.value[i, rank], tail.get_row_label(i, rank))
                for rank in np.unique(ranks[i, :m])
            ]
            if not _depends_on_class(class_indices, values, class_sizes / n_rows):
                limit[i] = np.sqrt(deviations[i, m - 1] * deviations[i, m])
    is_replaced = np.isfinite(limit)
    replacement = OutlierReplacement(columns[is_replaced], median[:, is_replaced], limit[is_replaced])
    return Outliers(cells, replacement if is_replaced.any() else None) if cells else None


def _depends_on_class(class_indices: Array, values: Array, proportions: Array) -> bool:
    """Return whether the classes of the outlying `values` (m,) differ significantly from the class `proportions` (K,).

    The alternative is a Dirichlet centered at `proportions`, with a weight of one row. Without a dependence, its Bayes
    factor exceeds 1 / level with probability at most level. A repeated value, such as a missing-value code or a
    duplicate row, counts once per class.
    """
    counts = np.array([len(np.unique(values[class_indices == k])) for k in range(len(proportions))])
    log_marginal = (gammaln(proportions + counts) - gammaln(proportions)).sum() - gammaln(1 + counts.sum())
    return bool(log_marginal - counts @ np.log(proportions) > -np.log(SIGNIFICANCE_LEVEL))


def detect_outliers_in_small_batch(
    source: Source, earlier: Statistics, batch_statistics: Statistics
) -> list[OutlierCell]:
    """Return the values far outside every class of the `earlier` rows, if the batch is too small to test alone."""
    is_estimable = earlier.counts > 1
    if (
        batch_statistics.counts.sum() >= MIN_TESTED_ROWS
        or earlier.within_df < TAIL_ROW_COUNT
        or batch_statistics.columns.coded_names != earlier.columns.coded_names
    ):
        return []
    observed = earlier.observed
    sd = np.sqrt((observed.sums_of_squares / (observed.counts - 1).clip(1)).max(axis=0))
    sd[earlier.columns.is_indicator | ((observed.counts - 1).clip(0).sum(axis=0) < TAIL_ROW_COUNT)] = 0
    lower_bounds = earlier.means[is_estimable].min(axis=0) - SMALL_BATCH_SD_LIMIT * sd
    upper_bounds = earlier.means[is_estimable].max(axis=0) + SMALL_BATCH_SD_LIMIT * sd

    def summarize(batch: Batch) -> list[OutlierCell]:
        values = batch.table.read_block(batch.rows)
        is_tested = np.isin(batch_statistics.labels, earlier.labels[is_estimable])[
            batch.get_class_indices(batch_statistics.labels), None
        ] & (sd > 0)
        cells = np.argwhere(is_tested & ((values < lower_bounds) | (values > upper_bounds)))
        return [OutlierCell(j, values[i, j], batch.table.row_labels[batch.rows][i]) for i, j in cells]

    return source.reduce(summarize, list.__add__, batch_statistics.columns)


def _compute_max_outlier_count(n_rows: int) -> int:
    return int(np.clip(MAX_OUTLIER_FRACTION * n_rows, 1, MAX_OUTLIER_COUNT))


def _compute_rare_count(n_rows: int) -> int:
    return min(max(int(RARE_FRACTION * n_rows), RARE_ROW_COUNT), _compute_max_outlier_count(n_rows))


def _screen_columns(statistics: Statistics, subsamples: list[ClassSubsample], outlier_fraction: float) -> Array:
    """Return the indices of the numeric columns whose extremes could be outliers. Only these need sorting.

    If a fraction f of the rows lie at distance r from their class and the others within r / 4, the variance is at most
    r^2 (f + 1/16). If a missing-value code makes up at most a quarter of a class, it lies at least about three times as
    far from the mean as the opposite extreme.
    """
    extreme_distances = np.nan_to_num(
        np.abs(np.array([subsample.extremes for subsample in subsamples]) - statistics.means[:, None])
    )
    far, near = extreme_distances.max(axis=1), extreme_distances.min(axis=1)
    variance = statistics.compute_sums_of_squares().sum(axis=0) / statistics.counts.sum()
    is_candidate = variance < far.max(axis=0) ** 2 * (outlier_fraction + MIN_DEVIATION_RATIO**-2)
    is_candidate |= (far > ASYMMETRY_RATIO * near).any(axis=0)
    is_candidate[statistics.columns.is_indicator] = False
    return np.flatnonzero(is_candidate)


def _compute_class_medians(class_values: list[Array]) -> Array:
    """Return the class medians (K, c).

    In a class of two rows, either may be an outlier, so the value nearer to the overall median is used.
    """
    sorted_values = [np.sort(rows.T) for rows in class_values]
    sizes = np.array([(~np.isnan(values)).sum(axis=1) for values in sorted_values])  # NaN is sorted last
    column_indices = np.arange(sizes.shape[1])
    lower = np.array([values[column_indices, (n - 1) // 2] for values, n in zip(sorted_values, sizes, strict=True)])
    upper = np.array([values[column_indices, n // 2] for values, n in zip(sorted_values, sizes, strict=True)])
    median = (lower + upper) / 2
    if (sizes == 2).any():
        overall_median = np.ma.median(np.ma.masked_invalid(np.vstack(class_values)), axis=0).filled(0)
        median = np.where(
            sizes == 2, np.where(np.abs(lower - overall_median) < np.abs(upper - overall_median), lower, upper), median
        )
    return median


def _sort_deviations(class_values: list[Array], median: Array) -> Array:
    """Return each column's absolute deviations (c, n) from `median` (K, c) in descending order, with 0 for NaN."""
    deviations = np.vstack([rows - class_median for rows, class_median in zip(class_values, median, strict=True)])
    return np.sort(np.fmax(np.abs(deviations).T, 0))[:, ::-1]


def _spread_ties(deviations: Array) -> Array:
    """Spread each run of equal positive `deviations` (c, n), in descending order, evenly over its rounding interval.

    The width of that interval is the smallest step between a column's deviations. A run of two is unchanged, because
    the two values around a median tie even in continuous data.
    """
    steps = -np.diff(deviations, append=0)
    is_last = steps > CANCELLATION_TOLERANCE**0.5 * deviations
    width = np.where(is_last, steps, np.inf).min(axis=1, keepdims=True).clip(max=MAX_MAGNITUDE)
    index = np.arange(deviations.shape[1])
    first = np.maximum.accumulate(np.where(np.roll(is_last, 1, axis=1), index, 0), axis=1)
    last = np.minimum.accumulate(np.where(is_last, index, len(index))[:, ::-1], axis=1)[:, ::-1]
    offsets = width * ((first + last) / 2 - index) / (last - first + 1)
    return np.where((deviations > 0) & (last - first > 1), deviations + offsets, deviations)


def _compute_critical_multiplier(spacing_count: int, p: int) -> float:
    """Return the c for which (1 + c / k)^-k is the false-alarm rate per column, where k is `spacing_count`."""
    return float(spacing_count * ((p / FALSE_ALARM_RATE) ** (1 / spacing_count) - 1))


def _compute_pooled_threshold(subsamples: list[ClassSubsample], p: int) -> float:
    """Return the log spacing that indicates outliers in any column, from the tail index pooled over columns.

    Under a Pareto tail, i log(r_i / r_{i+1}) has mean xi. The first spacing is excluded, and so is any column with a
    large later spacing, because outliers may have caused them.
    """
    rows = [subsample.rows[:, :: -(-p // SUBSAMPLE_COLUMN_COUNT)] for subsample in subsamples]
    deviations = _spread_ties(_sort_deviations(rows, _compute_class_medians(rows)))[:, 1 : POOLED_SPACING_COUNT + 2]
    deviations = deviations[(deviations[:, :-1] < MIN_POOLED_RATIO * deviations[:, 1:]).all(axis=1)]
    if not len(deviations) or deviations.shape[1] <= POOLED_SPACING_COUNT:
        return float(np.log(CONCLUSIVE_RATIO))
    spacings = -np.diff(np.log(deviations)) * np.arange(2, POOLED_SPACING_COUNT + 2)
    threshold = _compute_critical_multiplier(spacings.size, p) * spacings.mean()
    return float(np.clip(threshold, np.log(MIN_POOLED_RATIO), np.log(CONCLUSIVE_RATIO)))


def _count_outliers(deviations: Array, n_rows: int, p: int, pooled_threshold: float, count_factor: int = 1) -> Array:
    """Return the largest m (c,) that satisfies the module's rule, or 0, from `deviations` in descending order."""
    tail_row_count = int(np.clip(n_rows // 2, 2, TAIL_ROW_COUNT))
    max_count = min(count_factor * _compute_max_outlier_count(n_rows), deviations.shape[1] - tail_row_count - 1)
    if max_count < 1:
        return np.zeros(len(deviations), int)
    deviations = _spread_ties(deviations)[:, : max_count + tail_row_count + 1]
    # In a column of mostly zeros, the tail ends at the smallest positive deviation.
    floor = np.where(deviations > 0, deviations, np.inf).min(axis=1, keepdims=True).clip(max=MAX_MAGNITUDE)
    logs = np.log(np.maximum(deviations, floor))
    spacings = logs[:, :max_count] - logs[:, 1 : max_count + 1]
    following = sliding_window_view(logs[:, 1:], tail_row_count + 1, axis=1)
    tail_index = following[..., :-1].mean(axis=-1) - following[..., -1]
    thresholds = np.clip(
        _compute_critical_multiplier(tail_row_count, p) * tail_index, np.log(MIN_DEVIATION_RATIO), pooled_threshold
    )
    thresholds[:, count_factor * _compute_rare_count(n_rows) :] = np.log(CONCLUSIVE_RATIO)
    # With too few nonzero deviations, xi cannot be estimated.
    thresholds[deviations[:, tail_row_count + 1 :] == 0] = np.log(CONCLUSIVE_RATIO)
    three_others_vary = deviations[:, 3 : max_count + 3] > 0
    return ((spacings > thresholds) * three_others_vary * np.arange(1, max_count + 1)).max(axis=1)


@dataclass(frozen=True)
class _TailCells:
    """The values of each candidate column that are farthest from their class median, by descending deviation.

    All arrays are (c, size). `position` is the row's index among the `n_rows` rows read so far, and `label` is its
    index label in the table, if there is one.
    """

    deviation: Array
    value: Array
    frequency: Array
    class_index: Array
    position: Array
    label: Array
    n_rows: int

    @classmethod
    def from_batch(cls, classes: Array, columns: Array, median: Array, size: int, batch: Batch) -> _TailCells:
        class_indices = batch.get_class_indices(classes)
        values = batch.table.read_block(batch.rows)[:, columns].T.astype(float)
        deviation = np.fmax(np.abs(values - median[class_indices].T), 0)
        frequencies = np.ones(len(class_indices)) if batch.weights is None else _compute_frequencies(batch.weights)
        deviation[:, frequencies == 0] = -1
        row_indices = _argsort_largest(deviation, size)
        index = batch.table.index
        labels = np.full(row_indices.shape, None) if index is None else index[batch.rows].to_numpy(object)[row_indices]
        take_selected = partial(np.take_along_axis, indices=row_indices, axis=1)
        return cls(
            take_selected(deviation),
            take_selected(values),
            frequencies[row_indices],
            class_indices[row_indices],
            row_indices,
            labels,
            len(class_indices),
        )

    def merge(self, later: _TailCells, size: int) -> _TailCells:
        order = _argsort_largest(np.hstack([self.deviation, later.deviation]), size)

        def take_merged(first: Array, second: Array) -> Array:
            return np.take_along_axis(np.hstack([first, second]), order, axis=1)

        return _TailCells(
            deviation=take_merged(self.deviation, later.deviation),
            value=take_merged(self.value, later.value),
            frequency=take_merged(self.frequency, later.frequency),
            class_index=take_merged(self.class_index, later.class_index),
            position=take_merged(self.position, later.position + self.n_rows),
            label=take_merged(self.label, later.label),
            n_rows=self.n_rows + later.n_rows,
        )

    def get_row_label(self, column: int, rank: int) -> Any:
        label = self.label[column, rank]
        return self.position[column, rank] if label is None else label


def _argsort_largest(deviation: Array, size: int) -> Array:
    """Return the indices (c, size) of the largest values in each row of `deviation`, in descending order."""
    size = min(size, deviation.shape[1])
    indices = np.argpartition(-deviation, size - 1)[:, :size]
    return np.take_along_axis(indices, np.argsort(-np.take_along_axis(deviation, indices, axis=1)), axis=1)
