"""Tests on a row sample for violations that means and covariances do not show: duplicates, clusters, non-normality.

A violation is reported only if it is both large and highly significant.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bayesda.dataset.replicates import detect_tight_clusters
from bayesda.resampling.groups import ObservationGroups, find_groups
from bayesda.statistics.feature_space import DenseSpace
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE, MIN_TESTED_ROWS, SIGNIFICANCE_LEVEL, SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import join_names
from bayesda.validation.results import AssumptionTest

# The skewness of a chi-squared on 8 degrees of freedom, and the excess kurtosis of a t on 7.
LARGE_SKEWNESS, LARGE_KURTOSIS = 1.0, 2.0
# A column is discrete if it has at most this many values, or if one value makes up this fraction of some class.
MAX_DISCRETE_VALUE_COUNT, MIN_TIED_FRACTION = 3, 0.75
# Counts that overstate the number of observations by less than this factor are ignored. So is a single pair of
# duplicates, which adds this excess to sum w^2.
MAX_IGNORED_REPEAT_FACTOR, _DUPLICATE_PAIR_EXCESS = 1.1, 2


class ReplicationSums(NamedTuple):
    """sum w and sum w^2 over a class's sampled observations, where w is the duplicate count or the weight of each."""

    weight: float
    sum_of_squares: float


@dataclass(frozen=True)
class AssumptionViolations:
    """The ways in which the rows differ from independent draws from Gaussian classes.

    Attributes
    ----------
    replication_sums
        The `ReplicationSums` of each label.
    has_near_duplicates
        Whether most rows lie in tight clusters within their class.
    discrete, skewed, heavy_tailed
        The names of the columns with each property.
    """

    replication_sums: dict[Any, ReplicationSums] = field(default_factory=dict)
    has_near_duplicates: bool = False
    discrete: tuple[str, ...] = ()
    skewed: tuple[str, ...] = ()
    heavy_tailed: tuple[str, ...] = ()

    def __or__(self, other: AssumptionViolations) -> AssumptionViolations:
        def merge_names(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(first + second))

        replication_sums = dict(self.replication_sums)
        for label, sums in other.replication_sums.items():
            replication_sums[label] = ReplicationSums(*np.add(sums, replication_sums.get(label, 0)).tolist())
        return AssumptionViolations(
            replication_sums=replication_sums,
            has_near_duplicates=self.has_near_duplicates or other.has_near_duplicates,
            discrete=merge_names(self.discrete, other.discrete),
            skewed=merge_names(self.skewed, other.skewed),
            heavy_tailed=merge_names(self.heavy_tailed, other.heavy_tailed),
        )

    def compute_repeat_factors(self, labels: Iterable[Any]) -> Array:
        """Return how many times (K,) each class's average observation is counted, or 1 where that is negligible."""
        weight, squares = np.array([self.replication_sums.get(label, (1.0, 1.0)) for label in labels]).reshape(-1, 2).T
        return np.where(
            squares > np.maximum(MAX_IGNORED_REPEAT_FACTOR * weight, weight + _DUPLICATE_PAIR_EXCESS),
            squares / weight,
            1,
        )

    @property
    def max_repeat_factor(self) -> float:
        """Return the largest repeat factor of any class."""
        return float(self.compute_repeat_factors(self.replication_sums).max(initial=1))

    def describe_shape_violations(self) -> list[str]:
        """Return a phrase for each violation of normality."""
        columns = {"mostly tied values": self.discrete, "skewness": self.skewed, "heavy tails": self.heavy_tailed}
        phrases = [f"{violation} in {join_names(names, max_count=4)}" for violation, names in columns.items() if names]
        return [*phrases, *(["tight clusters of similar rows"] if self.has_near_duplicates else [])]

    def describe_violations(self) -> list[str]:
        """Return a phrase for repeated rows, if there are any, and for each violation of normality."""
        repeated = [
            f"rows that are counted up to {self.max_repeat_factor:.2g} times through duplicates or sample_weight"
        ]
        return [*(repeated if self.max_repeat_factor > 1 else []), *self.describe_shape_violations()]


def find_assumption_violations(sample: Rows, statistics: Statistics) -> AssumptionViolations:
    """Test the assumptions on `sample`, a random sample of each class of the rows that `statistics` summarizes."""
    variances = (statistics.compute_sums_of_squares() * statistics.find_varying_columns()).sum(
        axis=0
    ) / statistics.counts.sum()
    column_indices = np.flatnonzero(variances)
    if not len(column_indices):
        return AssumptionViolations()
    space = DenseSpace(column_indices, statistics.center[column_indices], np.sqrt(variances[column_indices]))
    groups = find_groups(sample, statistics, space)
    replication_sums = _compute_replication_sums(groups, statistics)
    is_numeric = ~statistics.columns.is_indicator[column_indices]
    distinct_indices = np.unique(groups.ids, return_index=True)[1] if groups.is_indivisible else np.arange(len(sample))
    if len(distinct_indices) < MIN_TESTED_ROWS or not is_numeric.any():
        return AssumptionViolations(replication_sums)

    z, class_indices = space.standardize(sample.values[distinct_indices]), sample.codes[distinct_indices]
    if statistics.missing is not None:  # imputing Gaussian noise can mask a violation, but cannot create one
        observed = statistics.missing.observed
        sd = np.sqrt(observed.sums_of_squares / observed.counts.clip(1))[:, column_indices] / space.scale
        noise = np.where(observed.counts[:, column_indices] > 1, sd, 1)[class_indices] * np.random.default_rng(
            0
        ).standard_normal(z.shape)
        z = np.where(np.isnan(z), space.standardize(statistics.means)[class_indices] + noise, z)
    if not is_numeric.all():
        z, column_indices = z[:, is_numeric], column_indices[is_numeric]
    class_values = [z[class_indices == k] for k in np.unique(class_indices)]
    is_discrete = _find_discrete_columns(z, class_values)
    is_skewed, is_heavy_tailed = _find_skewed_and_heavy_tailed_columns(class_values, ~is_discrete)
    names = np.array(statistics.columns.coded_names, object)[column_indices]
    return AssumptionViolations(
        replication_sums=replication_sums,
        has_near_duplicates=detect_tight_clusters(
            z, class_indices, np.flatnonzero(~is_discrete), max_neighbor_count=len(z)
        ),
        discrete=tuple(names[is_discrete]),
        skewed=tuple(names[is_skewed]),
        heavy_tailed=tuple(names[is_heavy_tailed & ~is_skewed]),
    )


def _compute_replication_sums(groups: ObservationGroups, statistics: Statistics) -> dict[Any, ReplicationSums]:
    """Return the sums by label. A sample has only a fraction of each row's duplicates, so they are scaled up."""
    n_classes = len(statistics.labels)
    weights = np.bincount(groups.codes, groups.weights, n_classes)
    duplicate_weights = groups.compute_group_weights() - groups.weights
    if len(groups.ids) - groups.n_groups >= SMALL_SAMPLE_ROW_COUNT:  # fewer duplicates may occur by chance
        duplicate_weights *= statistics.counts[groups.codes] / weights[groups.codes]
    multiplicities = groups.weights + duplicate_weights if groups.is_indivisible else 1
    squares = np.bincount(groups.codes, groups.weights * multiplicities, n_classes)
    return {
        statistics.labels[k]: ReplicationSums(float(weights[k]), float(squares[k])) for k in np.flatnonzero(weights)
    }


def _find_discrete_columns(z: Array, class_values: list[Array]) -> Array:
    """Return a mask (p,) of the columns that have few distinct values, or mostly one value in some class."""
    is_discrete = (np.diff(np.sort(z, axis=0), axis=0) != 0).sum(axis=0) < MAX_DISCRETE_VALUE_COUNT
    for values in class_values:
        if len(values) >= SMALL_SAMPLE_ROW_COUNT:
            median = np.partition(values, len(values) // 2, axis=0)[len(values) // 2]
            is_discrete |= (values == median).mean(axis=0) >= MIN_TIED_FRACTION
    return is_discrete


def _find_skewed_and_heavy_tailed_columns(class_values: list[Array], is_tested: Array) -> tuple[Array, Array]:
    """Return masks (p,) of the skewed and of the heavy-tailed columns.

    They use D'Agostino's test and Anscombe and Glynn's test, on residuals standardized within each class. Heavy tails
    alone often give a large sample skewness, so a heavy-tailed column counts as skewed only if a sign test also finds
    its residuals unbalanced.
    """
    from scipy.stats import kurtosistest, skewtest

    centered = [values - values.mean(axis=0) for values in class_values]
    residuals = np.vstack([values / np.maximum(np.sqrt((values * values).mean(axis=0)), 1e-150) for values in centered])
    squares = residuals * residuals
    variances = np.maximum(squares.mean(axis=0), 1e-150)
    is_skewed = is_tested & (
        np.abs(np.einsum("ij,ij->j", squares, residuals)) / len(squares) > LARGE_SKEWNESS * variances**1.5
    )
    is_heavy_tailed = is_tested & (
        np.einsum("ij,ij->j", squares, squares) / len(squares) > (3 + LARGE_KURTOSIS) * variances**2
    )
    for is_large, test in ((is_skewed, skewtest), (is_heavy_tailed, kurtosistest)):
        if is_large.any():
            is_large[is_large] = test(residuals[:, is_large]).pvalue < FALSE_ALARM_RATE / len(is_tested)
    sign_p_values = 2 * ndtr(-np.abs(np.sign(residuals).sum(axis=0)) / np.sqrt(len(residuals)))
    return is_skewed & (~is_heavy_tailed | (sign_p_values < SIGNIFICANCE_LEVEL / len(is_tested))), is_heavy_tailed


def run_shape_tests(sample: Rows, column_indices: Array) -> tuple[AssumptionTest | None, AssumptionTest | None]:
    """Return the tests of the most skewed column, and of the one with the largest excess kurtosis, for a report.

    They use the observed values, standardized within each class. Heavy tails alone often give a large sample skewness,
    so a heavy-tailed column is not flagged as skewed.
    """
    from scipy.stats import kurtosistest, skewtest

    frame = pd.DataFrame(sample.values[:, column_indices], dtype=float)
    classes = frame.groupby(sample.codes)
    sd = classes.transform("std", ddof=0)
    residuals = ((frame - classes.transform("mean")) / sd.where(sd > 0)).to_numpy()
    if not (is_tested := (~np.isnan(residuals)).sum(axis=0) >= MIN_TESTED_ROWS).any():
        return None, None
    residuals, column_indices = residuals[:, is_tested], column_indices[is_tested]
    squares = residuals * residuals
    skewness, kurtosis = np.nanmean(squares * residuals, axis=0), np.nanmean(squares * squares, axis=0) - 3

    is_heavy_tailed = kurtosis > LARGE_KURTOSIS
    is_skewed = (np.abs(skewness) > LARGE_SKEWNESS) & ~is_heavy_tailed

    def run_test(test: Callable[..., Any], statistics: Array, j: int, is_large: Array) -> AssumptionTest:
        p_value = min(float(test(residuals[:, j], nan_policy="omit").pvalue) * len(column_indices), 1.0)
        return AssumptionTest(
            statistic=float(statistics[j]),
            p_value=p_value,
            column_count=len(column_indices),
            flagged_indices=column_indices[[j] if is_large[j] and p_value < FALSE_ALARM_RATE else []],
            column_index=int(column_indices[j]),
        )

    return (
        run_test(skewtest, skewness, int(np.abs(skewness).argmax()), is_skewed),
        run_test(partial(kurtosistest, alternative="greater"), kurtosis, int(kurtosis.argmax()), is_heavy_tailed),
    )
