"""Pooling of the scores of a specimen's replicates.

Replicates may be almost perfectly correlated, so they are pooled as one observation: by a weighted geometric mean of
their densities, probabilities and typicalities. Averaging their features instead would reduce the variance of the
pooled row, and so favor the class with the smallest covariance.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesda.dataset.replicates import sum_by_id
from bayesda.inference.fit import Fit
from bayesda.tables.labels import read_group_names
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array, log_softmax


@dataclass(frozen=True)
class ReplicatePooling:
    """Each row's specimen `ids` (n,), the `index` (G,) of the specimens, and the `weights` (n,) of the rows.

    The weights of a specimen sum to 1. They are None without `groups`, where pooling returns its input.
    """

    ids: Array
    index: pd.Index
    weights: Array | None

    @classmethod
    def from_groups(cls, fit: Fit, table: Table, groups: Any) -> ReplicatePooling:
        """Weight the rows of each of the `groups` in proportion to their numbers of observed features."""
        ids, index = read_group_names(groups, table)
        if groups is None:
            return cls(ids, index, None)
        column_indices = fit.first_coded_column_indices
        counts = np.concatenate(
            [(~np.isnan(table.read_block(rows)[:, column_indices])).sum(axis=1) for rows in table.iterate_blocks()]
        )
        counts = np.where(np.bincount(ids, counts)[ids] > 0, counts, 1)
        return cls(ids, index, counts / np.bincount(ids, counts)[ids])

    def average_values(self, values: Array) -> Array:
        """Return each specimen's weighted mean (G, m) of `values` (n, m), which may be infinite."""
        if self.weights is None:
            return values
        weights = self.weights[:, None]
        return sum_by_id(self.ids, weights * np.where(weights > 0, values, 0))

    def pool_log_proba(self, log_proba: Array) -> Array:
        """Return the pooled log probabilities (G, K) for those of the rows, `log_proba` (n, K)."""
        if self.weights is None:
            return log_proba
        return log_softmax(self.average_values(log_proba.clip(np.finfo(float).min)), axis=1)

    def pool_typicality(self, typicality: Array) -> Array:
        """Return each specimen's weighted geometric mean (G, K) of `typicality` (n, K)."""
        if self.weights is None:
            return typicality
        with np.errstate(divide="ignore"):
            return np.exp(self.average_values(np.log(typicality)))
