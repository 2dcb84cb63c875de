"""The passes that fitting makes over training data, for both in-memory and Dask sources."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from bayesda.dataset.outliers import ClassSubsample, OutlierReplacement
from bayesda.dataset.source import Batch, InMemorySource, Source
from bayesda.plan import MAX_INDICATOR_AXES, WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.statistics.merging import drop_zero_weight_classes, merge_statistics
from bayesda.statistics.rows import Rows, compute_inclusion_probability, sample_row_indices
from bayesda.statistics.sufficient_statistics import (
    ClassRows,
    Statistics,
    split_by_class,
    summarize_classes,
    summarize_incomplete_classes,
    validate_problem_size,
)
from bayesda.statistics.weights import WeightSums
from bayesda.tables.cell_parsing import InvalidColumnsError
from bayesda.tables.columns import Columns
from bayesda.tables.containers import is_dask
from bayesda.tables.labels import factorize_labels
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_TESTED_ROWS, SMALL_SAMPLE_ROW_COUNT, SUBSAMPLE_ROW_COUNT


def open_source(X: Any, y: Any, sample_weight: Any = None, categories: Collection[str] | None = None) -> Source:
    """Wrap training data of any supported kind. For `categories`, see `read_table`."""
    if is_dask(X):
        from bayesda.dataset.dask_source import DaskSource

        return DaskSource.read(X, y, sample_weight)
    return InMemorySource.read(X, y, sample_weight, categories=categories)


@dataclass(frozen=True)
class DatasetProfile:
    """The result of the first pass: class statistics, two small sets of rows per class, and the first rows.

    `class_subsamples` are evenly spaced rows for the outlier screen. `samples` are random rows for `assess_fit`.

    A class whose rows all have zero weight is in `statistics` with a count of zero. The order of an ordered categorical
    y is recorded here, because a Dask column's categories may be unknown until it is computed.
    """

    statistics: Statistics
    class_subsamples: dict[Any, ClassSubsample]
    samples: list[tuple[Any, ClassRows]]
    head: Array
    declared_order: list[Any] | None

    def __add__(self, later: DatasetProfile) -> DatasetProfile:
        statistics = merge_statistics(self.statistics, later.statistics)
        first, later = self._recode(statistics.columns), later._recode(statistics.columns)
        subsamples = dict(first.class_subsamples)
        for label, subsample in later.class_subsamples.items():
            subsamples[label] = subsamples[label] + subsample if label in subsamples else subsample
        order = self.declared_order or later.declared_order
        return DatasetProfile(statistics, subsamples, first.samples + later.samples, first.head, order)

    def _recode(self, columns: Columns) -> DatasetProfile:
        """Convert the stored rows to `columns`. `statistics` is unchanged."""
        if columns == self.statistics.columns:
            return self
        recoding = self.statistics.columns.get_recoding(columns)
        return replace(
            self,
            class_subsamples={label: subsample.recode(recoding) for label, subsample in self.class_subsamples.items()},
            samples=[(label, rows._replace(values=recoding.apply(rows.values))) for label, rows in self.samples],
            head=recoding.apply(self.head),
        )

    def get_sampled_rows(self, labels: Array) -> Rows:
        """Return the sampled rows, with class indices into `labels`."""
        class_rows = [
            Rows(
                values,
                np.full(len(values), np.searchsorted(labels, label)),
                np.ones(len(values)) if weights is None else weights,
            )
            for label, (values, weights) in self.samples
        ]
        return Rows.concatenate(class_rows)


def normalize_weights[S: Source](source: S, earlier_sums: WeightSums | None = None) -> tuple[S, WeightSums | None]:
    """Return `source` with the weights to fit, and the sums of the user's weights, or None if there are none.

    `earlier_sums` are those of a weighted stream's previous batches, and are included in the result.
    """
    if not source.has_weights and earlier_sums is None:
        return source, None
    weight_sums = source.reduce(_sum_batch_weights, add)
    weight_sums = weight_sums if earlier_sums is None else earlier_sums + weight_sums
    return source.normalize_weights(weight_sums), weight_sums


def _sum_batch_weights(batch: Batch) -> WeightSums:
    labels, class_indices = factorize_labels(batch.source.labels, batch.rows)
    weights = np.ones(len(class_indices)) if batch.weights is None else batch.weights
    return WeightSums.from_weights(weights, class_indices, labels)


def profile_dataset(source: Source) -> DatasetProfile:
    """Make the first pass over `source`."""
    return source.reduce(_profile_batch, add)


def _profile_batch(batch: Batch) -> DatasetProfile:
    table = batch.table
    labels, class_indices = factorize_labels(batch.source.labels, batch.rows)
    validate_problem_size(len(table), len(table.columns), len(labels))
    values = table.read_block(batch.rows)
    class_rows = split_by_class(values, class_indices, batch.weights, len(labels))
    subsamples = {
        label: ClassSubsample.from_rows(rows.values, rows.weights, batch.batch_count)
        for label, rows in zip(labels, class_rows, strict=True)
        if len(rows.values)
    }
    if not all(subsample.is_finite for subsample in subsamples.values()):
        raise InvalidColumnsError(table.find_infinite_columns())
    columns = replace(table.columns, binary_values=_find_binary_values(class_rows, table.columns))
    has_missing_values = any(subsample.has_missing_values for subsample in subsamples.values())
    head = values[: SUBSAMPLE_ROW_COUNT if batch.rows.start == 0 else 0].copy()
    max_sample_size = max(
        SUBSAMPLE_ROW_COUNT // len(labels), MIN_TESTED_ROWS, WELL_CONDITIONED_ROWS_PER_FEATURE * len(table.columns)
    )
    rng = np.random.default_rng(batch.key)
    samples = [
        (label, _sample_class(rows, -(-max_sample_size // batch.batch_count), rng))
        for label, rows in zip(labels, class_rows, strict=True)
        if len(rows.values)
    ]
    summarize = summarize_incomplete_classes if has_missing_values else summarize_classes
    statistics = summarize(class_rows, labels, columns, len(values))
    return DatasetProfile(statistics, subsamples, samples, head, batch.source.declared_order)


def _find_binary_values(class_rows: list[ClassRows], columns: Columns) -> dict[str, tuple[float, ...]]:
    """Return the values of each numeric column that has at most two. The first rows rule out most columns."""
    if len(columns) > MAX_INDICATOR_AXES:
        return {}
    first_rows = np.sort(np.vstack([rows.values[:SMALL_SAMPLE_ROW_COUNT] for rows in class_rows]), axis=0)
    binary_values = {}
    for j in np.flatnonzero(((np.diff(first_rows, axis=0) > 0).sum(axis=0) < 2) & ~columns.is_indicator):
        values = pd.unique(np.concatenate([rows.values[:, j] for rows in class_rows]))
        if len(values := values[~np.isnan(values)]) <= 2:
            binary_values[columns.coded_names[j]] = tuple(sorted(values.tolist()))
    return binary_values


def _sample_class(rows: ClassRows, max_sample_size: int, rng: np.random.Generator) -> ClassRows:
    row_indices = np.sort(rng.choice(len(rows.values), min(max_sample_size, len(rows.values)), replace=False))
    return ClassRows(rows.values[row_indices], None if rows.weights is None else rows.weights[row_indices])


def _sample_batch(classes: Array, rates: Array, seed: int, batch: Batch) -> list[Rows]:
    class_indices = batch.get_class_indices(classes)
    weights = np.ones(len(class_indices)) if batch.weights is None else batch.weights
    if (groups := batch.groups) is None:
        row_indices = sample_row_indices(rates, class_indices, weights, np.random.default_rng([seed, *batch.key]))
    else:  # one draw per group, because a partly sampled group could not be held out completely
        uniform_draws = np.random.default_rng(seed).random(groups.max() + 1)[groups]
        row_indices = np.flatnonzero(uniform_draws < compute_inclusion_probability(rates, class_indices, weights))
    values = batch.table.read_block(batch.rows.start + row_indices).astype(float)
    return [
        Rows(values, class_indices[row_indices], weights[row_indices], None if groups is None else groups[row_indices])
    ]


@dataclass(frozen=True)
class Dataset:
    """A `source` with its `profile`, read in batches. `outlier_replacement`, if any, applies to every row read.

    `statistics` omits the classes of zero weight. With missing values, only its observed moments are exact.
    """

    source: Source
    profile: DatasetProfile
    statistics: Statistics
    outlier_replacement: OutlierReplacement | None = None

    @classmethod
    def from_source(cls, source: Source) -> Dataset:
        """Make the first pass over `source`."""
        profile = profile_dataset(source)
        return cls(source, profile, drop_zero_weight_classes(profile.statistics))

    @property
    def row_counts(self) -> Array:
        """Return the number (K,) of rows with positive weight in each class."""
        return np.array([self.profile.class_subsamples[label].n_rows for label in self.statistics.labels], int)

    def replace_outliers(self, replacement: OutlierReplacement) -> Dataset:
        """Return the dataset with its outliers replaced. One pass recomputes `statistics`."""
        dataset = replace(self, outlier_replacement=replacement)
        return replace(dataset, statistics=dataset.reduce_batches(partial(Rows.summarize, template=self.statistics)))

    def reduce_batches(self, summarize: Callable[[Rows], Statistics]) -> Statistics:
        """Apply `summarize` to each batch in one pass, and merge the results."""
        # Dask serializes the closure, so it must not reference `self`.
        labels, replacement = self.statistics.labels, self.outlier_replacement

        def summarize_batch(batch: Batch) -> Statistics:
            rows = batch.read_rows(labels)
            return summarize(rows if replacement is None else replacement.apply_to_rows(rows))

        return self.source.reduce(summarize_batch, merge_statistics, self.statistics.columns)

    def sample_rows(self, rates: Array, seed: int) -> Rows:
        """Sample each class's rows at its rate in `rates` (K,); see `rows.compute_inclusion_probability`."""
        sample_batch = partial(_sample_batch, self.statistics.labels, rates, seed)
        rows = Rows.concatenate(self.source.reduce(sample_batch, add, self.statistics.columns))
        return rows if self.outlier_replacement is None else self.outlier_replacement.apply_to_rows(rows)
