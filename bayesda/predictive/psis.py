"""Leave-one-out by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017).

Draws are reweighted by the inverse likelihood of the held-out row. If the means integrate out, that is its likelihood
given Sigma and the other rows. With d = z - location_c and r = kappa_c / (kappa_c - weight), it is

    proportional to  |Sigma|^(-weight / 2) exp(-weight r d' Sigma^-1 d / 2)

and removing the row multiplies its distance from its class by r^2. `kappa` is (K, S), and is infinite if the means are
not integrated out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws, compute_gaussian_log_density, compute_predictive_inflation
from bayesda.distributions.student_t_draws import StudentTDraws
from bayesda.predictive.averaging import compute_log_sum_and_ratios, compute_probability_mcse
from bayesda.predictive.base import LooResult
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import NEGLIGIBLE_PROBABILITY, POSITIVE_FLOOR

# The threshold of Vehtari et al., above which the smoothed weights converge too slowly.
GOOD_PARETO_K = 0.7
# The Pareto tail is a fifth of the draws, and must have at least five.
MIN_DRAWS = 25
# A row whose probabilities have a larger standard error than this is refitted.
_PROBABILITY_TOLERANCE = 0.02


@dataclass(frozen=True)
class TrainingRows:
    """Rows `z` (n, q) with their class indices `codes` (n,), and the `weights` (n,) to leave out."""

    z: Array
    codes: Array
    weights: Array

    def take(self, row_indices: Array | slice) -> TrainingRows:
        """Select the rows at `row_indices`."""
        return TrainingRows(self.z[row_indices], self.codes[row_indices], self.weights[row_indices])


class _Reweighting(NamedTuple):
    """Smoothed log weights (n, S), their Pareto k (n,), and the leave-one-out distances and inflation of each row."""

    log_weights: Array
    pareto_k: Array
    true_class_distances: Array
    true_class_inflation: Array


def _compute_weighted_average(log_density: Array, log_weights: Array) -> tuple[Array, Array]:
    """Return the log of the weighted mean of the densities (..., n, S), and the relative influence of each draw."""
    log_mean, ratios = compute_log_sum_and_ratios(log_density + log_weights)
    return log_mean, ratios - compute_log_sum_and_ratios(log_weights)[1]


def _compute_smoothed_weights(log_likelihood: Array) -> tuple[Array, Array]:
    """Return the normalized log weights (n, S) that remove `log_likelihood`, and their Pareto k (n,)."""
    from arviz_stats.base import array_stats

    return array_stats.psislw(log_likelihood)  # psislw negates its input


def _compute_reweighting(true_class_distances: Array, log_det: Array, kappa: Array, rows: TrainingRows) -> _Reweighting:
    true_class_kappa = kappa[rows.codes]
    r = 1 / np.maximum(1 - rows.weights[:, None] / true_class_kappa, POSITIVE_FLOOR)
    log_likelihood = -rows.weights[:, None] * (r * true_class_distances + log_det) / 2
    log_weights, pareto_k = _compute_smoothed_weights(log_likelihood)
    return _Reweighting(
        log_weights, pareto_k, true_class_distances * r**2, compute_predictive_inflation(true_class_kappa / r)
    )


def _build_result(log_likelihood: Array, probability_error: Array, pareto_k: Array) -> LooResult:
    return LooResult(
        log_likelihood, (pareto_k < GOOD_PARETO_K) & (probability_error < _PROBABILITY_TOLERANCE), pareto_k
    )


def reweight_all_classes(draws: GaussianDraws, kappa: Array, rows: TrainingRows, log_pi: Array) -> LooResult:
    """Run PSIS for classes that share parameters, so that removing a row changes the density of every class."""
    n, p = rows.z.shape
    true_class_index = (rows.codes, np.arange(n))
    log_det = np.broadcast_to(draws.log_det, (draws.n_classes, len(draws)))
    distances = draws.compute_distances(rows.z)
    reweighting = _compute_reweighting(distances[true_class_index], log_det[rows.codes], kappa, rows)
    distances[true_class_index] = reweighting.true_class_distances
    inflation = np.repeat(compute_predictive_inflation(kappa)[:, None], n, axis=1)
    inflation[true_class_index] = reweighting.true_class_inflation
    log_density = compute_gaussian_log_density(distances, log_det[:, None], p, inflation)
    return _score_reweighted_draws(log_density, reweighting.log_weights, reweighting.pareto_k, log_pi)


def reweight_densities(
    log_density: Array, rows: TrainingRows, log_pi: Array, removed_term: Array | None = None
) -> LooResult:
    """Run PSIS for any likelihood, given the `log_density` (K, n, S) of `rows`.

    `removed_term` (K, n, S) is the term to remove from the posterior. The default is all of `log_density`.
    """
    log_likelihood = (log_density if removed_term is None else removed_term)[rows.codes, np.arange(len(rows.codes))]
    if not (varies := np.ptp(log_likelihood, axis=1) > 0).all():  # ArviZ raises on a constant, which needs no weights
        log_likelihood = np.where(varies[:, None], log_likelihood, 1e-9 * np.linspace(0, 1, log_likelihood.shape[1]))
    return _score_reweighted_draws(
        log_density, *_compute_smoothed_weights(rows.weights[:, None] * log_likelihood), log_pi
    )


def _score_reweighted_draws(log_density: Array, log_weights: Array, pareto_k: Array, log_pi: Array) -> LooResult:
    log_likelihood, influence = _compute_weighted_average(log_density, log_weights)
    proba = np.exp(log_softmax(log_likelihood + log_pi[:, None]))
    row_indices, class_indices = np.nonzero((proba >= np.minimum(proba.max(axis=0), NEGLIGIBLE_PROBABILITY)).T)
    error = compute_probability_mcse(proba, influence[class_indices, row_indices], row_indices, class_indices)
    return _build_result(log_likelihood, error, pareto_k)


def reweight_true_class(
    draws: GaussianDraws,
    kappa: Array,
    rows: TrainingRows,
    log_pi: Array,
    score_rows: Callable[[Array, bool | Array], Array],
) -> LooResult:
    """Run PSIS for classes that share no parameters, so that only the density of the true class changes.

    The other classes are scored by `score_rows(z, precise)`, which returns (K, n).
    """
    n, p = rows.z.shape
    is_true_class = rows.codes == np.arange(draws.n_classes)[:, None]
    distances = np.empty((n, len(draws)))
    for k in np.unique(rows.codes):
        distances[is_true_class[k]] = draws.compute_class_distances(rows.z[is_true_class[k]], k)
    log_det = draws.log_det[rows.codes]
    reweighting = _compute_reweighting(distances, log_det, kappa, rows)
    log_density = compute_gaussian_log_density(
        reweighting.true_class_distances, log_det, p, reweighting.true_class_inflation
    )
    true_class_log_likelihood, influence = _compute_weighted_average(log_density, reweighting.log_weights)

    # Removing the row lowers the density of its true class, so other classes may no longer be negligible.
    approximate_log_joint = score_rows(rows.z, False) + log_pi[:, None]
    is_competitor = ~is_true_class & (
        approximate_log_joint > true_class_log_likelihood + log_pi[rows.codes] + np.log(NEGLIGIBLE_PROBABILITY)
    )
    log_likelihood = np.where(is_true_class, true_class_log_likelihood, score_rows(rows.z, is_competitor))

    proba = np.exp(log_softmax(log_likelihood + log_pi[:, None]))[rows.codes, np.arange(n)]
    error = proba * (1 - proba) * influence.std(axis=1) / np.sqrt(len(draws))
    return _build_result(log_likelihood, error, reweighting.pareto_k)


def compute_pooling_correction(
    draws: GaussianDraws | StudentTDraws, location: Array, pooling: float, sizes: Array, rows: TrainingRows
) -> Array:
    """Return the change (K, n) in the log density of each row from removing it from the priors of the other classes.

    To first order, that is minus the covariance over `draws` between the log density and the removed log likelihood.
    The means of `draws` must all be `location` (K, q). For `pooling` and `sizes`, see `CovariancePrior.get_pooling`.
    """
    correction = np.zeros((len(location), len(rows.codes)))
    residuals = (rows.z - location[rows.codes]) / np.sqrt(sizes[rows.codes, None])
    for k, size in enumerate(sizes):
        if (is_borrowed := rows.codes != k).any():
            log_density = draws.compute_log_density(rows.z[is_borrowed], k)[0]
            removed = draws.compute_log_density(location[k] + np.sqrt(size) * residuals[is_borrowed], k)[0]
            removed -= removed.mean(axis=1, keepdims=True)
            correction[k, is_borrowed] = -(removed * log_density).mean(axis=1)
    return pooling * rows.weights * correction


def concatenate_results(results: list[LooResult]) -> LooResult:
    """Concatenate the `results` of consecutive blocks of rows."""
    field_values = zip(*(vars(result).values() for result in results), strict=True)
    concatenated: list[Any] = [None if arrays[0] is None else np.hstack(arrays) for arrays in field_values]
    return LooResult(*concatenated)
