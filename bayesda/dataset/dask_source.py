"""Dask support: passes over training data by tree reduction, and lazy prediction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import batched
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd

from bayesda.dataset.source import Batch, InMemorySource
from bayesda.statistics.weights import WeightSums
from bayesda.tables.cell_parsing import InvalidColumnsError
from bayesda.tables.columns import Columns
from bayesda.tables.containers import get_row_index
from bayesda.tables.dask_graphs import find_shuffle_tasks, get_delayed_blocks, rechunk_to_full_rows
from bayesda.tables.pairing import validate_row_order
from bayesda.utils.arrays import Array

_FAN_IN = 8


class Partition(NamedTuple):
    """Delayed rows, with their labels and weights."""

    X: Any
    y: Any
    weights: Any


@dataclass(frozen=True)
class DaskSource:
    """Training data in Dask partitions."""

    partitions: list[Partition]
    n_columns: int
    weight_sums: WeightSums | None = None

    @classmethod
    def read(cls, X: Any, y: Any, sample_weight: Any) -> DaskSource:
        """Pair the partitions of `X`, `y` and `sample_weight`, without computing them."""
        if X.ndim != 2 or y is None:
            raise ValueError("X must be a 2-d Dask array or a Dask DataFrame, and y must hold its labels.")
        feature_blocks = get_delayed_blocks(X)
        labels = _get_aligned_blocks(X, feature_blocks, y, "y")
        if sample_weight is None or np.isscalar(sample_weight):
            weights = [sample_weight] * len(feature_blocks)
        else:
            weights = _get_aligned_blocks(X, feature_blocks, sample_weight, "sample_weight")
        return cls([Partition(*blocks) for blocks in zip(feature_blocks, labels, weights, strict=True)], X.shape[1])

    @property
    def has_weights(self) -> bool:
        """Return whether `sample_weight` was passed."""
        return self.partitions[0].weights is not None

    def normalize_weights(self, weight_sums: WeightSums) -> Self:
        """Return a source that normalizes each partition's weights on reading; see `Source.normalize_weights`."""
        return replace(self, weight_sums=weight_sums)

    def reduce[T](
        self, summarize: Callable[[Batch], T], combine: Callable[[T, T], T], columns: Columns | None = None
    ) -> T:
        """Make one pass by tree reduction; see `Source.reduce`."""
        delayed_pass = dask.delayed(
            _Pass(summarize, combine, columns, len(self.partitions), self.weight_sums), traverse=False
        )
        tasks = [dask.delayed(_Pass.read)(delayed_pass, i, *partition) for i, partition in enumerate(self.partitions)]
        while len(tasks) > 1:
            tasks = [dask.delayed(_Pass.merge)(delayed_pass, *group) for group in batched(tasks, _FAN_IN)]
        summary = tasks[0].compute()
        if summary is None:
            raise ValueError("X has no rows.")
        if isinstance(summary, InvalidColumnsError):
            raise summary
        return summary


@dataclass(frozen=True)
class _Pass[T]:
    """The tasks of one pass. An empty partition returns None, and column errors are collected from all partitions."""

    summarize: Callable[[Batch], T]
    combine: Callable[[T, T], T]
    columns: Columns | None
    n_partitions: int
    weight_sums: WeightSums | None

    def read(self, partition: int, X: Any, y: Any, weights: Any) -> T | InvalidColumnsError | None:
        if not len(X) and not len(y):
            return None
        for name, values in (("y", y), ("sample_weight", weights)):
            validate_row_order(get_row_index(X), get_row_index(values), name, is_partition=self.n_partitions > 1)
        try:
            source = InMemorySource.read(X, y, weights, self.columns, categories=() if self.n_partitions > 1 else None)
            source = replace(source, partition=partition, n_partitions=self.n_partitions)
            if self.weight_sums is not None:
                source = source.normalize_weights(self.weight_sums)
            return source.reduce(self.summarize, self.combine)
        except InvalidColumnsError as error:
            return error

    def merge(self, *summaries: Any) -> T | InvalidColumnsError | None:
        if errors := [summary for summary in summaries if isinstance(summary, InvalidColumnsError)]:
            return InvalidColumnsError({name: text for error in errors for name, text in error.problems.items()})
        nonempty = [summary for summary in summaries if summary is not None]
        return reduce(self.combine, nonempty) if nonempty else None


def _get_aligned_blocks(X: Any, feature_blocks: list[Any], values: Any, name: str) -> list[Any]:
    """Return the blocks of the labels or weights `values`, aligned with the `feature_blocks` of `X`."""
    if isinstance(X, da.Array) and not np.isnan(X.shape[0]):
        values = values.to_dask_array(lengths=True) if hasattr(values, "to_dask_array") else values
        values = values if dask.is_dask_collection(values) else da.from_array(np.asarray(values), chunks=-1)
        values = values.compute_chunk_sizes() if np.isnan(values.shape[0]) else values
        if values.shape[0] != X.shape[0]:
            raise ValueError(f"X and {name} have inconsistent numbers of samples: {X.shape[0]} and {values.shape[0]}.")
        values = values.rechunk({0: X.chunks[0]})
    blocks = get_delayed_blocks(values) if dask.is_dask_collection(values) else []
    if len(blocks) != len(feature_blocks):
        raise ValueError(
            f"{name} must be a Dask collection partitioned like X, such as a column of the same DataFrame."
        )
    if find_shuffle_tasks(X, feature_blocks[0]) != find_shuffle_tasks(values, blocks[0]):
        raise ValueError(
            f"X and {name} come from separate runs of a shuffle or a merge, or were persisted apart, so their rows may "
            "be in different orders. Pass columns of one Dask DataFrame, as in fit(frame[features], frame[label]), or "
            "persist that frame first."
        )
    return blocks


def _apply_to_partition(partition: Any, function: Callable[[Any], Array], empty_result: Array, columns: Any) -> Any:
    values = function(partition) if len(partition) else empty_result
    if not isinstance(partition, pd.DataFrame):
        return values
    if values.ndim == 2:
        return pd.DataFrame(values, partition.index, columns)
    return pd.Series(values, partition.index, "str" if values.dtype.kind in "OUT" else values.dtype)


def map_rows(X: Any, function: Callable[[Any], Array], empty_result: Array, columns: Any) -> Any:
    """Apply `function` lazily to each partition of `X`.

    `empty_result` is its result for zero rows, and `columns` are the column names of a 2-d result.
    """
    delayed_function = dask.delayed(function, traverse=False)  # one copy of the model per graph, not per task
    if not isinstance(X, da.Array):
        from dask.dataframe.utils import make_meta

        meta = _apply_to_partition(make_meta(X), function, empty_result, columns)
        return X.map_partitions(
            _apply_to_partition, delayed_function, empty_result, list(columns), meta=meta, enforce_metadata=False
        )
    X = rechunk_to_full_rows(X)
    shape_arguments = {"drop_axis": 1} if empty_result.ndim == 1 else {"chunks": (X.chunks[0], empty_result.shape[1:])}
    return X.map_blocks(
        _apply_to_partition,
        delayed_function,
        empty_result,
        None,
        meta=empty_result,
        dtype=empty_result.dtype,
        **shape_arguments,
    )
