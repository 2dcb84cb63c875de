"""Predictive values, likelihood ratios and thresholds of a diagnostic test, from weighted and grouped rows."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaincinv

from bayesda.resampling.groups import ObservationGroups
from bayesda.scoring.intervals import QUANTILE_GRID, Interval
from bayesda.utils.arrays import Array
from bayesda.utils.constants import JEFFREYS_PSEUDOCOUNT


@dataclass(frozen=True, kw_only=True)
class ReweightedGroups(ObservationGroups):
    """Groups whose weights were multiplied by `scales` (n,), so that an observation has the weight of its scale."""

    scales: Array

    @classmethod
    def from_proportions(cls, groups: ObservationGroups, proportions: Array) -> ReweightedGroups:
        """Post-stratify `groups` to the class `proportions` (K,). These must be 0 for any class without weight."""
        class_weights = np.bincount(groups.codes, groups.weights, len(proportions))
        scales = (proportions * groups.weights.sum() / np.where(class_weights > 0, class_weights, 1))[groups.codes]
        return cls(**vars(groups) | {"weights": groups.weights * scales}, scales=scales)

    def compute_observation_weights(self) -> Array:
        """Return the weight (n,) of each row's observation."""
        group_weights = self.compute_group_weights()
        return group_weights if self.is_indivisible else np.minimum(group_weights, self.scales)


def estimate_diagnostic_ratios(rates: Array, sizes: Array, prevalence: float, interval: Interval) -> dict[str, Array]:
    """Return PPV, NPV, LR+ and LR-, each as (estimate, lower, upper), at a known `prevalence`.

    `rates` (2,) are the sensitivity and specificity, and `sizes` (2,) their effective sample sizes. The bounds come
    from independent Jeffreys posteriors of the two rates (Mossman and Berger, 2001), on a grid of their quantiles.
    """

    def compute_ratios(sensitivity: Array, specificity: Array) -> dict[str, Array]:
        true_positives, true_negatives = prevalence * sensitivity, (1 - prevalence) * specificity
        false_negatives, false_positives = prevalence * (1 - sensitivity), (1 - prevalence) * (1 - specificity)
        with np.errstate(divide="ignore", invalid="ignore"):
            return {
                "PPV": true_positives / (true_positives + false_positives),
                "NPV": true_negatives / (true_negatives + false_negatives),
                "LR+": sensitivity / (1 - specificity),
                "LR-": (1 - sensitivity) / specificity,
            }

    a, b = JEFFREYS_PSEUDOCOUNT + np.array([rates, 1 - rates]) * sizes
    sensitivities, specificities = betaincinv(a[:, None], b[:, None], QUANTILE_GRID[2::5])
    grids, results = compute_ratios(sensitivities[:, None], specificities), {}
    for name, estimate in compute_ratios(*rates).items():
        lower, upper = interval.compute_bounds(grids[name].ravel())
        results[name] = np.array([estimate, np.minimum(lower, estimate), np.maximum(upper, estimate)])
    return results


def find_lower_tolerance_bound(scores: Array, groups: ObservationGroups, coverage: float, prob: float) -> float | None:
    """Return the largest of `scores` (n,) that a fraction `coverage` of new scores reach, with probability `prob`.

    For n independent rows, the fraction of the population at or above the score with m rows below it is distributed
    as Beta(n - m, m + 1), or is larger if there are ties (Wilks, 1941). With weights or groups, n is the effective
    sample size and m is scaled to it. Return None if even the smallest score is not a bound.
    """
    row_indices = np.flatnonzero(groups.weights > 0)
    row_indices = row_indices[np.argsort(scores[row_indices])]
    weights, size = groups.weights[row_indices], groups.effective_size
    sizes_below = (weights.cumsum() - weights) * size / weights.sum()
    bound_indices = row_indices[1 - betainc(size - sizes_below, sizes_below + 1, coverage) >= prob]
    return float(scores[bound_indices[-1]]) if len(bound_indices) else None


def compute_min_tolerance_size(coverage: float, prob: float) -> int:
    """Return the smallest n for which `find_lower_tolerance_bound` has a result: coverage^n <= 1 - prob."""
    return int(np.ceil(np.log1p(-prob) / np.log(coverage)))
