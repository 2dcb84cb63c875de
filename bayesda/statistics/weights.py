"""The two meanings of `sample_weight`.

If every weight is an integer, the weights are frequency weights: a weight of 3 is three rows. Otherwise they are
relative weights, whose scale has no meaning. Each class's weights are then rescaled to sum to its effective sample
size, (sum w)^2 / sum w^2 (Kish, 1965), which never exceeds its row count. The class probabilities follow the sums of
the original weights.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE, Statistics
from bayesda.utils.arrays import Array


class ClassWeight(NamedTuple):
    """The sum of one class's weights, and their effective sample size."""

    total: float
    effective_size: float


@dataclass(frozen=True)
class WeightSums:
    """A summary of `sample_weight` for each label that has positive weight. Batches are merged with `+`."""

    by_label: dict[Any, ClassWeight]
    is_relative: bool

    @classmethod
    def from_weights(cls, weights: Array, class_indices: Array, labels: Array) -> WeightSums:
        """Summarize `weights` (n,), where `class_indices` (n,) index `labels`."""
        totals = np.bincount(class_indices, weights, len(labels))
        fractions = weights / np.where(totals > 0, totals, 1)[class_indices]  # squaring raw weights could underflow
        squares = np.bincount(class_indices, fractions**2, len(labels))
        by_label = {labels[k]: ClassWeight(totals[k], 1 / squares[k]) for k in np.flatnonzero(totals)}
        return cls(by_label, are_relative_weights(weights))

    @classmethod
    def from_unweighted(cls, statistics: Statistics) -> WeightSums:
        """Summarize the unit weights of the rows behind `statistics`."""
        class_counts = zip(statistics.labels, statistics.counts, strict=True)
        return cls({label: ClassWeight(count, count) for label, count in class_counts if count}, is_relative=False)

    def __add__(self, other: WeightSums) -> WeightSums:
        by_label = self.by_label | other.by_label
        for label in self.by_label.keys() & other.by_label.keys():
            totals, sizes = np.transpose([self.by_label[label], other.by_label[label]])
            by_label[label] = ClassWeight(totals.sum(), compute_pooled_size(totals, sizes))
        return WeightSums(by_label, self.is_relative or other.is_relative)

    def compute_scales(self, labels: Iterable[Any]) -> Array:
        """Return the factors (K,) that convert the user's weights in each class into the weights that are fitted."""
        class_weights = (self.by_label.get(label) if self.is_relative else None for label in labels)
        return np.array([1.0 if weight is None else weight.effective_size / weight.total for weight in class_weights])

    def compute_rescaling(self, subset: WeightSums, labels: Collection[Any]) -> Array:
        """Return the factors (K,) that convert weights normalized within a `subset` of the rows to this scale."""
        return self.compute_scales(labels) / subset.compute_scales(labels)


def are_relative_weights(weights: Array) -> bool:
    """Return whether any of the `weights` is not an integer."""
    return bool((weights % 1).any())


def scale_weights(weights: Array, factors: Array) -> Array:
    """Return `weights * factors`, with rounding error around 1 removed so that equal weights fit as unweighted rows."""
    scaled = weights * factors
    return np.where(np.abs(scaled - 1) < CANCELLATION_TOLERANCE, 1.0, scaled)


def normalize_within_classes(weights: Array, class_indices: Array) -> Array:
    """Return the weights (n,) that a fit to these rows would use."""
    labels = np.arange(class_indices.max() + 1)
    scales = WeightSums.from_weights(weights, class_indices, labels).compute_scales(labels)
    return scale_weights(weights, scales[class_indices])


def compute_pooled_size(totals: Array, effective_sizes: Array) -> float:
    """Return the effective sample size of a union of samples that have these weight `totals` and `effective_sizes`."""
    has_weight = totals > 0
    return float(1 / ((totals[has_weight] / totals.sum()) ** 2 / effective_sizes[has_weight]).sum())
