"""Deterministic folds, invariant to units, row order and label names.

Folds are an array (fold, n) of the weight that each fold holds out of each row, so a row's frequency weight can be
split across folds. scikit-learn's `StratifiedGroupKFold` cannot do that, and takes longer than a complete fit of
BayesianRDA: see `python -m benchmarks.plumbing`.
"""

import numpy as np

from bayesda.resampling.groups import ObservationGroups
from bayesda.utils.arrays import Array

# Each fold trains on 90% of the rows, the usual trade-off between bias and run time.
N_FOLDS = 10
# The number of folds of a cross-validation that runs inside a fit, and must be fast.
INNER_FOLD_COUNT = 5


def make_leave_one_out_folds(groups: ObservationGroups, row_mask: Array) -> Array:
    """Return one fold for each group with a row in `row_mask` (n,). Each fold holds out one observation."""
    holdout_weights = groups.weights * groups.compute_observation_weights() / groups.compute_group_weights()
    return holdout_weights * (groups.ids == np.unique(groups.ids[row_mask])[:, None])


def make_stratified_folds(groups: ObservationGroups) -> Array:
    """Assign each class's observations to the folds round-robin, by increasing distance from the class mean."""
    fold_indices = np.arange(N_FOLDS)[:, None]
    position = np.empty(len(groups.ids))
    # Each class starts at fold 0, or the order of the label names would change the folds.
    strata = groups.compute_strata()
    for k in np.unique(strata):
        row_indices = np.flatnonzero(strata == k)
        row_indices = row_indices[np.argsort(groups.ids[row_indices], kind="stable")]
        if groups.is_indivisible:
            position[row_indices] = groups.ids[row_indices] - groups.ids[row_indices[0]]
        else:
            position[row_indices] = np.cumsum(groups.weights[row_indices])
    if groups.is_indivisible:
        return groups.weights * (position % N_FOLDS == fold_indices)

    def distribute_weight(weight: Array) -> Array:
        """Return each fold's total after `weight` is distributed round-robin, one unit at a time."""
        return weight // N_FOLDS + np.clip(weight % N_FOLDS - fold_indices, 0, 1)

    return distribute_weight(position) - distribute_weight(position - groups.weights)
