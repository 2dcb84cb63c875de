"""Labeled rows in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesda.statistics.sufficient_statistics import Statistics, summarize_rows
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class Rows:
    """`values` (n, p) in the user's units, with class indices `codes` (n,) and frequency `weights` (n,).

    Rows with the same id in `groups` (n,) are one observation. Without `groups`, duplicate rows are one observation.
    """

    values: Array
    codes: Array
    weights: Array
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def group_class_ids(self) -> Array:
        """Return an id (n,) for each row's (group, class) pair."""
        assert self.groups is not None
        return np.unique(self.groups * (self.codes.max() + 1) + self.codes, return_inverse=True)[1]

    def has_multiclass_groups(self) -> bool:
        """Return whether any group has rows of more than one class."""
        return self.groups is not None and self.group_class_ids.max() + 1 > np.count_nonzero(np.bincount(self.groups))

    @staticmethod
    def concatenate(batches: list[Rows]) -> Rows:
        """Concatenate `batches`, whose group ids must use the same numbering."""
        groups = [batch.groups for batch in batches if batch.groups is not None]
        return Rows(
            np.concatenate([batch.values for batch in batches]),
            np.concatenate([batch.codes for batch in batches]),
            np.concatenate([batch.weights for batch in batches]),
            np.concatenate(groups) if groups else None,
        )

    def take(self, row_indices: Array) -> Rows:
        """Return the rows selected by `row_indices`, which may be a mask."""
        groups = None if self.groups is None else self.groups[row_indices]
        return Rows(self.values[row_indices], self.codes[row_indices], self.weights[row_indices], groups)

    def summarize(self, template: Statistics) -> Statistics:
        """Return the statistics of these rows, with the classes and columns of `template`."""
        return summarize_rows(self.values, self.codes, self.weights, template.labels, template.columns)

    def reduce_batches(self, summarize: Callable[[Rows], Statistics]) -> Statistics:
        """Apply `summarize` to these rows as a single batch; see `Dataset.reduce_batches`."""
        return summarize(self)


def compute_inclusion_probability(rates: Array, class_indices: Array, weights: Array) -> Array:
    """Return each row's sampling probability (n,): its class's rate times its weight, or 1 if that rate is 1."""
    return np.where(rates[class_indices] >= 1, weights > 0, np.minimum(rates[class_indices] * weights, 1))


def sample_row_indices(rates: Array, class_indices: Array, weights: Array, rng: np.random.Generator) -> Array:
    """Return the row indices of one sample; see `compute_inclusion_probability`."""
    return np.flatnonzero(rng.random(len(class_indices)) < compute_inclusion_probability(rates, class_indices, weights))
