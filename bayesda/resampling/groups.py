"""Groups of rows that form one observation, and must therefore be held out together."""

from dataclasses import dataclass, replace

import numpy as np

from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE, Statistics
from bayesda.statistics.weights import are_relative_weights
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SUBSAMPLE_COLUMN_COUNT

# The weight of the sort key's second term. It is small, so that the first term determines the ranking.
_TIE_BREAK_WEIGHT = 1 / (1000 * np.pi)
_MISSING_VALUE_OFFSET = 1 / np.pi
# A column with fewer distinct values than this is never treated as continuous: its rows can coincide by chance.
MIN_CONTINUOUS_VALUES = 8


@dataclass(frozen=True)
class ObservationGroups:
    """A partition of rows into groups. Only user-supplied groups may span classes.

    Attributes
    ----------
    ids
        (n,): each row's group. Groups are numbered by stratum, then by distance from the class mean, so the ids are
        invariant to units and row order.
    codes, weights
        (n,): each row's class index and weight.
    is_indivisible
        Whether each group is one observation. If not, its rows are equal by chance, and each unit of weight is one
        observation.
    is_user_supplied
        Whether the user supplied the groups, in which case the rows of a group may differ.
    """

    ids: Array
    codes: Array
    weights: Array
    is_indivisible: bool
    is_user_supplied: bool = False

    @classmethod
    def from_test_rows(cls, class_indices: Array, weights: Array, ids: Array | None) -> ObservationGroups:
        """Build the groups of test rows, which need no ranking. Without `ids`, the rows are independent."""
        if ids is None:
            return cls(
                np.arange(len(class_indices)), class_indices, weights, is_indivisible=are_relative_weights(weights)
            )
        return cls(ids, class_indices, weights, is_indivisible=True, is_user_supplied=True)

    def restore_zero_weight_rows(self, has_weight: Array, class_indices: Array) -> ObservationGroups:
        """Extend these groups, which cover the rows in the mask `has_weight` (n,), to the zero-weight rows."""
        ids, weights = np.zeros(len(has_weight), int), np.zeros(len(has_weight))
        ids[has_weight], weights[has_weight] = self.ids, self.weights
        return replace(self, ids=ids, codes=class_indices, weights=weights)

    @property
    def n_groups(self) -> int:
        """Return the number of groups."""
        return int(self.ids.max()) + 1

    @property
    def n_observations(self) -> float:
        """Return the number of independent observations."""
        if self.is_user_supplied:  # the weights of downweighted replicates sum to their effective sample size
            return float(max(self.n_groups, np.minimum(self.weights, 1).sum()))
        return float(self.n_groups if self.is_indivisible else self.weights.sum())

    @property
    def effective_size(self) -> float:
        """Return the effective sample size of the weighted observations, (sum w)^2 / sum w^2."""
        return float(
            self.weights.sum() ** 2 / max(self.weights @ self.compute_observation_weights(), np.finfo(float).tiny)
        )

    def restrict_to_rows(self, row_mask: Array) -> ObservationGroups:
        """Return the same groups with zero weight for the rows outside `row_mask` (n,)."""
        return replace(self, weights=self.weights * row_mask)

    def compute_standard_error(self, values: Array) -> float:
        """Return the standard error of the weighted sum of `values` (n,), clustered by group."""
        deviations = values - np.average(values, weights=self.weights)
        if not self.is_user_supplied:  # all rows of a group have the same value
            return float(np.sqrt((self.weights * self.compute_observation_weights()) @ deviations**2))
        totals = np.bincount(self.ids, self.weights * deviations)
        return float(np.sqrt(totals @ totals * len(totals) / max(len(totals) - 1, 1)))

    def _compute_group_class_ids(self) -> Array:
        return self.ids * (self.codes.max() + 1) + self.codes if self.is_user_supplied else self.ids

    def compute_strata(self) -> Array:
        """Return each row's stratum (n,) for fold assignment: its class, or the rarest class in its group."""
        return _find_rarest_class(self.ids, self.codes) if self.is_user_supplied else self.codes

    def compute_class_sizes(self) -> Array:
        """Return the number of independent observations in each class, up to the last nonempty class."""
        if not self.is_indivisible:
            return np.bincount(self.codes, self.weights)
        first_rows = np.unique(self._compute_group_class_ids(), return_index=True)[1]
        return np.bincount(self.codes[first_rows])

    def compute_group_weights(self) -> Array:
        """Return the total weight (n,) of each row's group."""
        return np.bincount(self.ids, self.weights)[self.ids]

    def compute_observation_weights(self) -> Array:
        """Return the weight (n,) to subtract from the fit to leave out each row's observation."""
        return self.compute_group_weights() if self.is_indivisible else np.minimum(self.compute_group_weights(), 1)

    def find_singleton_rows(self) -> Array:
        """Return a mask (n,) of the rows that belong to the only observation of their class."""
        class_weights = np.bincount(self.codes, self.weights)[self.codes]
        return replace(self, ids=self._compute_group_class_ids()).compute_observation_weights() >= class_weights * (
            1 - CANCELLATION_TOLERANCE
        )


def find_groups(rows: Rows, statistics: Statistics, space: FeatureSpace) -> ObservationGroups:
    """Return the user-supplied groups of `rows` if there are any, and otherwise group identical rows.

    Identical rows are duplicates of one observation, unless the columns are discrete enough to coincide by chance.
    """
    values = space.standardize(rows.values)
    class_means = space.standardize(statistics.observed.means)[rows.codes]
    is_missing = np.isnan(values)
    if is_missing.any():  # an irrational offset distinguishes missing from observed values
        values = np.where(is_missing, class_means + _MISSING_VALUE_OFFSET, values)
    class_mean_distance = ((values - class_means) ** 2).mean(axis=1)
    # Rows that are symmetric about their class mean still differ in their distance from the center.
    center_distance = np.log1p((values**2).mean(axis=1))
    key = class_mean_distance + _TIE_BREAK_WEIGHT * center_distance
    if rows.groups is not None:
        user_ids = np.unique(rows.groups, return_inverse=True)[1]
        mean_key = (np.bincount(user_ids, key) / np.bincount(user_ids))[user_ids]
        ids = _compute_ranks(_compute_ranks(_find_rarest_class(user_ids, rows.codes), mean_key), user_ids)
        return ObservationGroups(ids, rows.codes, rows.weights, is_indivisible=True, is_user_supplied=True)

    ids = _compute_ranks(rows.codes, key)
    if ids.max() + 1 < len(rows):  # a generic projection separates distinct rows that tie in a symmetric design
        ids = _compute_ranks(ids, values @ np.cos(np.arange(1, values.shape[1] + 1)))
    n_distinct = ids.max() + 1
    has_no_duplicates = n_distinct == len(rows) and (rows.weights == 1).all()
    if has_no_duplicates or _are_chance_duplicates_unlikely(rows, statistics, space, n_distinct):
        return ObservationGroups(ids, rows.codes, rows.weights, is_indivisible=True)
    if are_relative_weights(rows.weights):  # relative weights are not counts, so each row is one observation
        return ObservationGroups(
            np.argsort(np.lexsort((rows.weights, ids))), rows.codes, rows.weights, is_indivisible=True
        )
    return ObservationGroups(ids, rows.codes, rows.weights, is_indivisible=False)


def _find_rarest_class(ids: Array, class_indices: Array) -> Array:
    """Return the rarest class (n,) in each row's group, which is the most important to balance across folds."""
    classes_by_size = np.argsort(np.bincount(class_indices), kind="stable")
    min_size_rank = np.full(ids.max() + 1, len(classes_by_size) - 1)
    np.minimum.at(min_size_rank, ids, np.argsort(classes_by_size)[class_indices])
    return classes_by_size[min_size_rank[ids]]


def _compute_ranks(blocks: Array, key: Array) -> Array:
    """Return dense ranks 0, 1, ... by block and then by key. Equal keys in one block have the same rank."""
    order = np.lexsort((key, blocks))
    is_new_key = np.diff(key[order]) > CANCELLATION_TOLERANCE * np.abs(key[order][1:])
    is_new_block = np.diff(blocks[order]) != 0
    ranks = np.empty(len(key), int)
    ranks[order] = np.cumsum(np.r_[False, is_new_key | is_new_block])
    return ranks


def _are_chance_duplicates_unlikely(rows: Rows, statistics: Statistics, space: FeatureSpace, n_distinct: int) -> bool:
    """Return whether the columns allow over n^2 distinct rows, the birthday bound for duplicates by chance."""
    columns = statistics.columns
    non_one_hot_indices = space.column_indices[~columns.get_coded_mask(columns.one_hot_levels)[space.column_indices]]
    steps = np.diff(np.sort(rows.values[:, non_one_hot_indices[:SUBSAMPLE_COLUMN_COUNT]].astype(float), axis=0), axis=0)
    value_counts = np.r_[1 + (steps > 0).sum(axis=0), [len(levels) for levels in columns.one_hot_levels.values()]]
    has_continuous_column = MIN_CONTINUOUS_VALUES <= n_distinct <= value_counts.max()
    return bool(has_continuous_column or np.log(value_counts).sum() > 2 * np.log(n_distinct) + CANCELLATION_TOLERANCE)
