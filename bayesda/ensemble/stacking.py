"""Stacking of calibrated models by their held-out log probabilities (M, K, n), as in Yao et al. (2018).

The prior on the weights and the pruning of the mixture to a few members are additions to that method.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import chdtri, softmax

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.ensemble.calibration import HeldOutLabels
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import CONVERGENCE_TOLERANCE, MAX_ITERATIONS, POSITIVE_FLOOR

# The Dirichlet prior on the weights has `PRIOR_ROWS` pseudocounts, divided by softmax(sharpness x model log score).
# Both were chosen by held-out log-loss on public data sets. Nearby values changed it by 1 or 2%.
PRIOR_ROWS = 4.0
PRIOR_SHARPNESS = 0.15
# Prediction time is proportional to the number of members.
MAX_MEMBERS = 6
# The divergence of the pruned mixture from the full mixture, as a fraction of the entropy of the latter.
PRUNING_TOLERANCE = 0.002
# The relative increase in the lasso penalty of a model per unit of `cost`.
COST_PENALTY = 0.25
# The nominal level of the test that the stack must pass to replace a classical rule. It is strict because the test's
# degrees of freedom count the calibration's parameters but not the stacking weights.
CLASSICAL_TEST_LEVEL = 0.0005

_MAX_EM_ITERATIONS, _WEIGHT_TOLERANCE = 300, 1e-5


@dataclass(frozen=True)
class StackingResult:
    """The indices and weights of the selected models, and the held-out log score of the full mixture."""

    model_indices: Array
    weights: Array
    log_score: float


def stack_models(log_proba: Array, held_out: HeldOutLabels, cost: Array) -> StackingResult:
    """Select a few models and their weights. `cost` (M,) favors the faster of similar models.

    Unregularized stacking overfits a few dozen rows, so the weights have a prior that favors models with a high
    individual log score. No weight is then zero, so the full mixture is replaced by the few models that best
    approximate it.
    """
    true_class_log_proba = held_out.select_true_class(log_proba)
    max_log_proba = true_class_log_proba.max(axis=0)
    likelihood = np.exp(true_class_log_proba - max_log_proba)
    prior_counts = PRIOR_ROWS * softmax(PRIOR_SHARPNESS * true_class_log_proba @ held_out.weights)
    weights = _estimate_mixture_weights(likelihood, held_out.weights, prior_counts)
    log_score = float((np.log(weights @ likelihood) + max_log_proba) @ held_out.weights)
    selected, selected_weights = _prune_mixture(log_proba, held_out.weights, weights, cost)
    return StackingResult(selected, selected_weights, log_score)


def _estimate_mixture_weights(likelihood: Array, counts: Array, prior_counts: Array) -> Array:
    """Find by EM the weights w (M,) that maximize sum_i counts_i log(w . likelihood_i) + prior_counts . log w."""
    weights = np.full(len(likelihood), 1 / len(likelihood))
    for _ in range(_MAX_EM_ITERATIONS):
        previous = weights
        weights = previous * (likelihood @ (counts / (previous @ likelihood))) + prior_counts
        weights /= weights.sum()
        if np.abs(weights - previous).max() < _WEIGHT_TOLERANCE:
            break
    return weights


def _prune_mixture(log_proba: Array, row_weights: Array, weights: Array, cost: Array) -> tuple[Array, Array]:
    """Return the indices and weights of a few models whose mixture approximates the predictions of the full mixture.

    To second order, the Kullback-Leibler divergence of weights w from the full mixture is |w' errors|^2. An adaptive
    lasso makes w sparse: the penalty of a model grows with its own error and, in a second fit, with the inverse square
    root of its first weight. Both fits are convex, so a member enters or leaves at a weight of 0.
    """
    proba = np.exp(np.maximum(log_proba, -600)).reshape(len(weights), -1)  # one column per (class, row) cell; never 0
    full_proba, cell_weights = weights @ proba, np.tile(row_weights, log_proba.shape[1])
    entropy = max(-(cell_weights * full_proba) @ np.log(full_proba), POSITIVE_FLOOR)
    errors = (proba - full_proba) * np.sqrt(cell_weights / full_proba / (2 * entropy))
    gram = errors @ errors.T
    # The last term breaks exact ties, such as all shrinkages with one feature, which rounding would otherwise decide.
    relative_costs = 1 + COST_PENALTY * cost + np.linspace(0, CONVERGENCE_TOLERANCE, len(cost))
    penalties = np.sqrt(gram.diagonal() + PRUNING_TOLERANCE) * relative_costs
    indices, initial_weights = _fit_sparse_weights(gram, penalties, len(weights))
    selected, selected_weights = _fit_sparse_weights(
        gram[np.ix_(indices, indices)], penalties[indices] / np.sqrt(initial_weights), MAX_MEMBERS
    )
    return indices[selected], selected_weights


def _fit_sparse_weights(gram: Array, penalties: Array, max_member_count: int) -> tuple[Array, Array]:
    """Minimize (1 - t)^2 w' gram w + t^2 (penalties . w)^2 on the simplex. Return the indices and values of w > 0.

    Bisection finds the t at which w' gram w is `PRUNING_TOLERANCE`, or a larger t if `max_member_count` requires it.
    The objective is homogeneous, so nonnegative least squares with a residual 1 - sum(w) gives w up to a factor.
    """
    factor = compute_psd_factor(gram / penalties / penalties[:, None]).T  # of penalties * w, for a good condition
    target = np.r_[np.zeros(len(factor) + 1), 1]

    def solve_weights(t: float) -> Array:
        design = np.vstack([(1 - t) * factor, np.full(len(penalties), t), penalties.min() / penalties])
        weights = nnls(design, target, maxiter=MAX_ITERATIONS * len(penalties))[0] / penalties
        return weights / weights.sum()

    low, high = 0.0, 1.0
    while high - low > _WEIGHT_TOLERANCE:
        weights = solve_weights(t := (low + high) / 2)
        needs_larger_t = np.count_nonzero(weights) > max_member_count or weights @ gram @ weights < PRUNING_TOLERANCE
        low, high = (t, high) if needs_larger_t else (low, t)
    weights = solve_weights(high)
    return np.flatnonzero(weights), weights[weights > 0]


def compute_classical_weights(
    scores: Array, calibrated: Array, held_out: HeldOutLabels, stacked_log_score: float
) -> Array:
    """Return the weights (M,) with which classical models replace the stack. Earlier models take precedence.

    `scores` are their raw log densities and `calibrated` their calibrated log probabilities, both (M, K, n). A model
    takes all the remaining weight if neither calibration nor stacking improves it, by a likelihood-ratio test. Its
    fraction falls linearly to 0 as the statistic rises to twice the critical value, so predictions are continuous.
    """
    uncalibrated = held_out.compute_log_score(log_softmax(scores + held_out.log_pi[:, None], axis=1))
    statistic = 2 * (np.maximum(held_out.compute_log_score(calibrated), stacked_log_score) - uncalibrated)
    fractions = np.clip(2 - statistic / chdtri(len(held_out.log_pi), CLASSICAL_TEST_LEVEL), 0, 1)
    return -np.diff(np.cumprod(1 - fractions), prepend=1)
