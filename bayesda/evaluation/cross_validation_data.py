"""Labeled input rows, and the ten folds on which complete fitting procedures are cross-validated."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayesda.dataset.passes import profile_dataset
from bayesda.dataset.source import InMemorySource
from bayesda.evaluation.held_out import find_singleton_rows
from bayesda.inference.entry_points import warn_of_near_duplicates
from bayesda.resampling.folds import make_stratified_folds
from bayesda.resampling.groups import ObservationGroups, find_groups
from bayesda.statistics.merging import drop_zero_weight_classes
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.tables.containers import get_row_index
from bayesda.tables.labels import factorize_labels
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class CrossValidationData:
    """A `source` of rows, the `labels` (K,) with positive weight, the coded `rows`, and their observation `groups`."""

    source: InMemorySource
    labels: Array
    rows: Rows
    groups: ObservationGroups

    @classmethod
    def from_source(cls, source: InMemorySource) -> CrossValidationData:
        """Read `source`, and order its observations as a fit to the same rows would."""
        statistics = drop_zero_weight_classes(profile_dataset(source).statistics)
        if len(statistics.labels) < 2:
            raise ValueError("y has only one class, but at least two are required.")
        if source.groups is None:
            warn_of_near_duplicates(source)
        rows = source.read_rows(statistics.labels)
        has_weight = rows.weights > 0
        groups = find_groups(rows.take(has_weight), statistics, standardize_statistics(statistics)[0])
        return cls(source, statistics.labels, rows, groups.restore_zero_weight_rows(has_weight, rows.codes))

    @classmethod
    def from_any_input(cls, X: Any, y: Any, sample_weight: Any, groups: Any) -> CrossValidationData:
        """Read any `X`. If it is not a valid table (free text, for example), order the rows by position."""
        try:
            return cls.from_source(InMemorySource.read(X, y, sample_weight, groups=groups))
        except ValueError, TypeError:
            return cls.from_source(read_labels_only(X, y, sample_weight, groups))

    def subsample_groups(self, min_group_count: int, min_groups_per_class: int) -> CrossValidationData:
        """Keep every m-th group, for the largest m that satisfies both minimums. Class proportions are preserved."""
        groups = self.groups
        sizes = replace(groups, is_indivisible=True).compute_class_sizes()  # counts groups, the sampling unit
        step = int(min(groups.n_groups / min_group_count, sizes.min() / min_groups_per_class))
        if step < 2:
            return self
        row_indices = np.flatnonzero((groups.ids % step == step // 2) & (groups.weights > 0))
        source, rows = self.source.take(row_indices), self.rows.take(row_indices)
        sampled_groups = replace(groups, ids=groups.ids[row_indices] // step, codes=rows.codes, weights=rows.weights)
        return CrossValidationData(source, self.labels, rows, sampled_groups)

    @cached_property
    def folds(self) -> Array:
        """The weight (fold, n) that each fold holds out. A class's only observation is never held out."""
        has_weight = self.rows.weights > 0
        all_groups = self.groups
        groups = ObservationGroups(
            all_groups.ids[has_weight],
            all_groups.codes[has_weight],
            all_groups.weights[has_weight],
            all_groups.is_indivisible,
            all_groups.is_user_supplied,
        )
        holdout_weights = make_stratified_folds(groups) * ~find_singleton_rows(groups)
        folds = np.zeros((len(holdout_weights), len(has_weight)))
        folds[:, has_weight] = holdout_weights
        return folds[folds.any(axis=1)]

    def compute_baseline_scores(self) -> Array:
        """Return the log class proportions (n, K), which are the scores of a model without features."""
        counts = np.bincount(self.rows.codes, self.rows.weights, len(self.labels))
        return np.tile(np.log(counts / counts.sum()), (len(self.rows), 1))

    def get_fit_arguments(self, row_indices: Array, weights: Array) -> tuple[Array, Array | None, Array | None]:
        """Return `y`, `sample_weight` and `groups` for a fit to `row_indices`. `weights` (n,) covers all rows."""
        classes, class_indices = factorize_labels(self.source.labels, row_indices)
        groups = None if self.rows.groups is None else self.rows.groups[row_indices]
        return classes[class_indices], None if self.source.weights is None else weights[row_indices], groups


def read_labels_only(X: Any, y: Any, sample_weight: Any, groups: Any) -> InMemorySource:
    """Read `y`, `sample_weight` and `groups` without parsing `X`. The only column is each row's position."""
    positions = np.arange(X.shape[0] if hasattr(X, "shape") else len(X))
    index = get_row_index(X)
    table = positions[:, None] if index is None else pd.DataFrame(positions, index)
    return InMemorySource.read(table, y, sample_weight, groups=groups)
