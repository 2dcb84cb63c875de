"""Training data as a source of batches, over which fitting makes passes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol, Self

import numpy as np
from sklearn.utils import gen_batches

from bayesda.statistics.rows import Rows
from bayesda.statistics.weights import WeightSums, scale_weights
from bayesda.tables.columns import Columns
from bayesda.tables.labels import (
    Labels,
    encode_labels,
    factorize_labels,
    get_declared_order,
    read_groups,
    read_labels,
    read_weights,
)
from bayesda.tables.table import Table, read_table
from bayesda.utils.arrays import Array
from bayesda.utils.threads import thread_map

_BATCH_CELL_COUNT = 2**20


@dataclass(frozen=True)
class Batch:
    """Consecutive `rows` of an in-memory table. `key` identifies it among the roughly `batch_count` of a pass."""

    source: InMemorySource
    rows: slice
    key: tuple[int, int]
    batch_count: int

    @property
    def table(self) -> Table:
        """Return the table that contains the batch."""
        return self.source.table

    @property
    def weights(self) -> Array | None:
        """Return each row's weight, or None if the rows are unweighted."""
        return None if self.source.weights is None else self.source.weights[self.rows]

    @property
    def groups(self) -> Array | None:
        """Return each row's group id, or None if the user passed no groups."""
        return None if self.source.groups is None else self.source.groups[self.rows]

    def get_class_indices(self, classes: Array) -> Array:
        """Return each row's index into `classes`. Rows of other classes have zero weight, and get any valid index."""
        batch_classes, batch_class_indices = factorize_labels(self.source.labels, self.rows)
        return np.searchsorted(classes, batch_classes).clip(max=len(classes) - 1)[batch_class_indices]

    def read_rows(self, classes: Array) -> Rows:
        """Return the batch's rows, with class indices into `classes`."""
        class_indices = self.get_class_indices(classes)
        return Rows(
            self.table.read_block(self.rows),
            class_indices,
            np.ones(len(class_indices)) if self.weights is None else self.weights,
        )


class Source(Protocol):
    """Training data, in memory or distributed over a cluster."""

    @property
    def n_columns(self) -> int:
        """Return an upper bound on the number of numeric columns."""

    @property
    def has_weights(self) -> bool:
        """Return whether `sample_weight` was passed."""

    def normalize_weights(self, weight_sums: WeightSums) -> Self:
        """Return the same rows with the weights to fit. `weight_sums` summarizes these rows and any earlier ones."""

    def reduce[T](
        self, summarize: Callable[[Batch], T], combine: Callable[[T, T], T], columns: Columns | None = None
    ) -> T:
        """Make one pass: summarize each batch, and combine the summaries in row order.

        Later passes supply the `columns` from the first pass, so that all batches encode text identically.
        """


@dataclass(frozen=True)
class InMemorySource:
    """A table in memory or memory-mapped. It may be partition `partition` of `n_partitions`."""

    table: Table
    labels: Labels
    weights: Array | None
    declared_order: list[Any] | None = None
    partition: int = 0
    n_partitions: int = 1
    groups: Array | None = None

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        fitted: Columns | None = None,
        categories: Collection[str] | None = None,
        groups: Any = None,
    ) -> InMemorySource:
        """Validate the user's arguments, and wrap them as a source."""
        table = read_table(X, fitted, categories)
        labels, weights = read_labels(y, table), read_weights(sample_weight, table)
        return cls(table, labels, weights, get_declared_order(y), groups=read_groups(groups, table))

    @property
    def n_columns(self) -> int:
        """Return the number of numeric columns."""
        return len(self.table.columns.input_names) - len(self.table.columns.levels)

    @property
    def has_weights(self) -> bool:
        """Return whether `sample_weight` was passed."""
        return self.weights is not None

    def normalize_weights(self, weight_sums: WeightSums) -> Self:
        """Return the same rows with the weights to fit; see `Source.normalize_weights`."""
        if not weight_sums.is_relative:
            return self
        labels, class_indices = factorize_labels(self.labels)
        weights = np.ones(len(self.table)) if self.weights is None else self.weights
        return replace(self, weights=scale_weights(weights, weight_sums.compute_scales(labels)[class_indices]))

    def take(self, row_indices: Array) -> InMemorySource:
        """Return the rows at `row_indices`, with the column encoding of the full table."""
        fields = (self.table.data, self.table.index, self.labels, self.weights, self.groups)
        data, index, labels, weights, groups = (
            None if field is None else field.take(row_indices, axis=0) for field in fields
        )
        table = replace(self.table, data=data, index=index)
        return replace(self, table=table, labels=labels, weights=weights, groups=groups)

    def reduce[T](
        self, summarize: Callable[[Batch], T], combine: Callable[[T, T], T], columns: Columns | None = None
    ) -> T:
        """Make one pass; see `Source.reduce`. `columns` is unused, as all batches share the table's encoding."""
        # Many rows per feature keep the cost of merging scatter matrices below that of computing them.
        column_count = len(self.table.columns)
        max_batch_size = max(_BATCH_CELL_COUNT // column_count, 32 * column_count)
        batch_count = -(-len(self.table) // max_batch_size)
        batches = [
            Batch(self, rows, (self.partition, i), batch_count * self.n_partitions)
            for i, rows in enumerate(gen_batches(len(self.table), -(-len(self.table) // batch_count)))
        ]
        return reduce(combine, thread_map(summarize, batches, buffer_size_per_thread=2))

    def read_rows(self, classes: Array, all_labels: Array | None = None) -> Rows:
        """Return every row, with class indices into the `classes` of a fit. Zero-weight rows may have any label.

        `all_labels` also includes the classes that were not fitted because their weight is zero.
        """
        values = self.table.read_finite_block()
        if self.weights is None:
            return Rows(
                values, encode_labels(self.labels, classes, all_labels=all_labels), np.ones(len(values)), self.groups
            )
        class_indices = np.zeros(len(values), int)
        is_encoded = (self.weights > 0) | np.isin(self.labels, classes)
        class_indices[is_encoded] = encode_labels(self.labels, classes, np.flatnonzero(is_encoded), all_labels)
        return Rows(values, class_indices, self.weights, self.groups)
