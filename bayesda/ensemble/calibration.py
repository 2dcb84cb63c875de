"""Calibration of each candidate by an inverse temperature t and class intercepts b, fitted to held-out scores.

    p(k | row) = softmax(t score_k + b_k + log pi_k),   log t ~ Normal(0, 0.4),   b_k ~ Normal(0, 0.8)

The score terms of categorical features and missingness are added with separate weights, which are also log-normal.

A batched Newton's method finds the posterior modes of all candidates. One call of the SciPy optimizer per candidate
would take longer than the rest of a fit: see `python -m benchmarks.plumbing`.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.utils import gen_batches

from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import CACHE_BLOCK_SIZE, CONVERGENCE_TOLERANCE, MAX_ITERATIONS
from bayesda.utils.threads import thread_map

# Chosen by held-out log-loss on public data sets. Nearby values changed it by 1 or 2%.
LOG_INVERSE_TEMPERATURE_SD = 0.4
INTERCEPT_SD = 0.8
LOG_TERM_WEIGHT_SD = 1.0
# The maximum change of any parameter in one Newton iteration.
_MAX_STEP = 2


@dataclass(frozen=True)
class HeldOutLabels:
    """The true class indices `codes` (n,) and `weights` (n,) of held-out rows, and the log class proportions (K,)."""

    codes: Array
    weights: Array
    log_pi: Array

    def select_true_class(self, values: Array) -> Array:
        """Return the entry (M, n) of `values` (M, K, n) at the true class of each row."""
        return values[:, self.codes, np.arange(len(self.codes))]

    def compute_log_score(self, log_proba: Array) -> Array:
        """Return the total weighted log score (M,) of each model."""
        return self.select_true_class(log_proba) @ self.weights


@dataclass(frozen=True)
class Calibration:
    """The fitted t (M,), term weights (M, J) and b (M, K), and the held-out log probabilities (M, K, n)."""

    inverse_temperature: Array
    term_weights: Array
    intercept: Array
    log_proba: Array


def calibrate(scores: Array, terms: Array, held_out: HeldOutLabels) -> Calibration:
    """Calibrate M models on their `scores` (M, K, n). `terms` (J, K, n) must be scaled by the prior median weights."""
    blocks = list(gen_batches(len(scores), max(CACHE_BLOCK_SIZE // scores[0].size, 1)))
    modes, log_proba = zip(*thread_map(lambda block: _find_modes(scores[block], terms, held_out), blocks), strict=True)
    log_weights, intercepts = np.hsplit(np.concatenate(modes), [1 + len(terms)])
    return Calibration(np.exp(log_weights[:, 0]), np.exp(log_weights[:, 1:]), intercepts, np.concatenate(log_proba))


def _find_modes(scores: Array, terms: Array, held_out: HeldOutLabels) -> tuple[Array, Array]:
    """Return the mode (M, 1 + J + K) of (log t, log weights, b) for each model, and its log probabilities."""
    n_models, n_classes, _ = scores.shape
    regressors = [values - values.max(axis=-2, keepdims=True) for values in (scores, *terms)]
    sd = np.repeat([LOG_INVERSE_TEMPERATURE_SD, LOG_TERM_WEIGHT_SD, INTERCEPT_SD], [1, len(terms), n_classes])
    prior_precision = sd**-2

    def scale_regressors(parameters: Array) -> list[Array]:
        return [np.exp(parameters[:, j, None, None]) * values for j, values in enumerate(regressors)]

    def compute_loss(parameters: Array) -> tuple[Array, Array]:
        intercepts = (parameters[:, -n_classes:] + held_out.log_pi)[:, :, None]
        log_proba = log_softmax(sum(scale_regressors(parameters), intercepts), axis=1)
        return log_proba, parameters**2 @ prior_precision / 2 - held_out.compute_log_score(log_proba)

    parameters = np.zeros((n_models, len(sd)))
    damping = np.ones(n_models)
    log_proba, loss = compute_loss(parameters)
    for _ in range(MAX_ITERATIONS):
        gradient, hessian = _compute_derivatives(np.exp(log_proba), scale_regressors(parameters), held_out)
        gradient += parameters * prior_precision
        hessian += np.diag(prior_precision)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        # Convergence is tested per model, so that its result does not depend on the other models in the batch.
        is_active = damping * np.vecdot(step, gradient) > CONVERGENCE_TOLERANCE
        if not is_active.any():
            break
        step_length = damping / np.maximum(1, np.abs(step).max(axis=1) / _MAX_STEP)
        trial = parameters - step_length[:, None] * step
        trial_log_proba, trial_loss = compute_loss(trial)
        is_improved = is_active & (trial_loss < loss)
        parameters[is_improved] = trial[is_improved]
        log_proba[is_improved] = trial_log_proba[is_improved]
        loss[is_improved] = trial_loss[is_improved]
        # A rejected step is retried at a smaller length.
        damping[is_active] = np.where(is_improved, 1, damping / 3)[is_active]
    return parameters, log_proba


def _compute_derivatives(proba: Array, scaled_regressors: list[Array], held_out: HeldOutLabels) -> tuple[Array, Array]:
    """Return the gradient and Hessian of the negative log score in (log t, log weights, b).

    The model is a multinomial logit whose regressors are t score, the weighted terms and the class indicators. The
    Hessian includes the curvature of each weight in its logarithm only where that is positive. `scaled_regressors` is
    overwritten.
    """
    n_models, n_classes, _ = proba.shape
    n_weights = len(scaled_regressors)
    weighted_proba = proba * held_out.weights
    expected_counts = weighted_proba.sum(axis=2)
    observed_counts = np.bincount(held_out.codes, held_out.weights, n_classes)

    weight_gradient = np.empty((n_models, n_weights))
    hessian = np.empty((n_models, n_weights + n_classes, n_weights + n_classes))
    hessian[:, n_weights:, n_weights:] = expected_counts[:, None] * np.eye(n_classes) - weighted_proba @ proba.mT
    for j, centered in enumerate(scaled_regressors):
        centered -= np.einsum("mkn,mkn->mn", proba, centered)[:, None]
        weight_gradient[:, j] = -held_out.compute_log_score(centered)
        products = weighted_proba * centered
        for i in range(j + 1):
            hessian[:, i, j] = hessian[:, j, i] = np.einsum("mkn,mkn->m", products, scaled_regressors[i])
        hessian[:, j, j] += np.maximum(weight_gradient[:, j], 0)
        hessian[:, j, n_weights:] = hessian[:, n_weights:, j] = products.sum(axis=2)
    return np.column_stack([weight_gradient, expected_counts - observed_counts]), hessian
