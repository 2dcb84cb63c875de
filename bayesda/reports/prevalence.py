"""The class proportions theta of the population from which an unlabeled batch was sampled.

With L_ik = p(x_i | k), each draw maximizes

    sum_i w_i log sum_k theta_k L_ik exp(b_k) + sum_k a_k log theta_k

over the simplex. The w_i are Exponential(1) and the a_k Gamma: a weighted-likelihood bootstrap (Newton and Raftery,
1994) under a Dirichlet prior. This accounts for the sampling variance of the batch, even if the classes are not
Gaussian.

The offsets b represent the uncertainty of the classifier. At the estimate, the rows' class probabilities r average to
theta. Fitting enforces this on the n_k training rows of each class, whose mean of r has a sampling error with the
covariance C = sum_k theta_k^2 Cov_k(r) / n_k. An offset shifts that mean by H b, where H = E[diag(r) - r r'].
So b ~ Normal(0, H^-1 C H^-1 + D). The small diagonal D allows for a classifier that does not fit its training rows
exactly. It matters only if the classes are nearly identical, where it correctly leaves theta unidentified.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import betabinom
from sklearn.utils import gen_batches

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.evaluation.simulated_cv import EFFECTIVE_ROW_FRACTION
from bayesda.inference.fit import Fit
from bayesda.reports.effective_statistics import compute_effective_statistics
from bayesda.scoring.discriminant_scores import compute_typicality
from bayesda.scoring.intervals import Interval, label_draws
from bayesda.scoring.probabilities import compute_log_proba
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.utils.constants import (
    BLOCK_SIZE,
    CONVERGENCE_TOLERANCE,
    FALSE_ALARM_RATE,
    MAX_ITERATIONS,
    MAX_REPORT_DRAW_COUNT,
    MIN_REPORT_DRAW_COUNT,
    SUBSAMPLE_ROW_COUNT,
)
from bayesda.utils.messages import DataWarning, warn
from bayesda.utils.progress import progress_bar

# The target for draws x classes. A draw costs K^2, so many classes get fewer draws.
_TARGET_PROPORTION_COUNT = 12_000
# The prior has a pseudocount of 1 per class, capped at this total so that it does not dominate a small batch.
_MAX_TOTAL_PSEUDOCOUNT = 6.0
# D_k n_k. Without it, `python -m benchmarks.questions shares` has 70% coverage on noise.
_MISFIT_VARIANCE = 0.25
# The maximum relative decrease of any proportion in one Newton step.
_MAX_RELATIVE_DECREASE = 0.99
# The rows below each of these typicalities are counted, to detect a few very atypical rows or many moderately atypical
# ones. Larger fractions than the nominal ones are tolerated, since real classes have heavier tails than the model.
_TYPICALITY_THRESHOLDS, _TOLERATED_FRACTIONS = np.array([[0.01, 0.05, 0.25], [0.05, 0.15, 0.4]])


def _find_modes(likelihood: Array, offsets: Array, weights: Array, prior: Array, initial_theta: Array) -> Array:
    """Return the modes (S, K) for `likelihood` (n, K), `offsets` and `prior` (S, K), and `weights` (S, n).

    Adding -N sum_k theta_k, where N is the total weight, puts the unconstrained maximum on the simplex. K EM steps are
    followed by Newton steps, which are relative to theta and are damped as in a primal-dual method when a proportion
    approaches 0.
    """
    total_weight = weights.sum(axis=1, keepdims=True) + prior.sum(axis=1, keepdims=True)
    theta, factors = np.tile(initial_theta, (len(weights), 1)), np.exp(offsets)

    def run_e_step() -> tuple[Array, Array, Array]:
        tilted = theta * factors
        inverse_density = 1 / (tilted @ likelihood.T)
        return tilted, inverse_density, tilted * ((weights * inverse_density) @ likelihood)

    for _ in range(len(initial_theta)):  # K EM steps cost as much as two Newton steps
        theta = (run_e_step()[2] + prior) / total_weight
    for _ in range(MAX_ITERATIONS):
        tilted, inverse_density, counts = run_e_step()
        gradient = counts + prior - total_weight * theta
        if np.abs(gradient).max() < CONVERGENCE_TOLERANCE:
            break
        curvature = likelihood.T * (weights * inverse_density**2)[:, None] @ likelihood
        curvature *= tilted[:, :, None] * tilted[:, None]
        curvature += np.maximum(prior, total_weight * theta - counts)[..., None] * np.eye(len(initial_theta))
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        theta *= 1 + step / np.maximum(-step.min(axis=1, keepdims=True) / _MAX_RELATIVE_DECREASE, 1)
    return theta / theta.sum(axis=1, keepdims=True)


def _compute_offset_factor(proba: Array, weights: Array, class_row_counts: Array) -> Array:
    """Return a factor (K, K) of Cov(b), from the batch's probabilities (n, K) and the training row counts (K,).

    H vanishes if all probabilities are 0 or 1. A ridge equivalent to one training row then bounds the offsets at about
    one nat.
    """
    weighted = proba * (weights / weights.sum())[:, None]
    theta, products = weighted.sum(axis=0), weighted.T @ proba
    class_means = products / np.maximum(theta, np.finfo(float).tiny)[:, None]
    error_covariance = (weighted * (proba @ (theta / class_row_counts))[:, None]).T @ proba
    error_covariance -= class_means.T * (theta**2 / class_row_counts) @ class_means
    jacobian = np.diag(theta + 1 / class_row_counts.sum()) - products
    factor = np.linalg.solve(jacobian, compute_psd_factor(error_covariance))
    return np.linalg.cholesky(factor @ factor.T + np.diag(_MISFIT_VARIANCE / class_row_counts))


def _warn_of_atypical_batch(fit: Fit, table: Table, groups: Array, training_row_count: float) -> None:
    """Warn if significantly more of the batch than is tolerated lies below a threshold of typicality in every class.

    All rows share the error of a typicality that was estimated from `training_row_count` rows, so their count is
    beta-binomial. A group is one trial. The thresholds have Bonferroni's correction.
    """
    row_indices = np.linspace(0, len(table) - 1, min(len(table), SUBSAMPLE_ROW_COUNT)).astype(int)
    data = table.data.iloc[row_indices] if isinstance(table.data, pd.DataFrame) else table.data[row_indices]
    typicality = compute_typicality(fit, replace(table, data=data, index=None)).values.max(axis=1)
    is_atypical = pd.DataFrame(typicality[:, None] < _TYPICALITY_THRESHOLDS)
    group_fractions = is_atypical.groupby(groups[row_indices]).mean().to_numpy()
    beta_parameters = (training_row_count + 1) * np.array([_TOLERATED_FRACTIONS, 1 - _TOLERATED_FRACTIONS])
    p_values = betabinom.sf(group_fractions.sum(axis=0).round() - 1, len(group_fractions), *beta_parameters)
    if (is_significant := p_values < FALSE_ALARM_RATE / len(p_values)).any():
        fraction, threshold = is_atypical[is_significant.argmax()].mean(), _TYPICALITY_THRESHOLDS[is_significant][0]
        warn(
            f"In X, {fraction:.0%} of the rows are atypical of every class (their typicality is below "
            f"{threshold:g}), where at most {threshold:.0%} are expected. The batch may contain an unknown "
            "class, or may have been measured differently from the training data. In either case the estimated "
            "proportions and their intervals are unreliable. Use typicality(X) to find these rows.",
            DataWarning,
        )


@progress_bar("Estimating class shares")
def draw_prevalence(fit: Fit, table: Table, groups: Array | None) -> xr.DataArray:
    """Draw the class proportions theta. Rows with the same id in `groups` (n,) form one member of the population."""
    n_classes = len(fit.labels)
    class_row_counts = EFFECTIVE_ROW_FRACTION * np.maximum(compute_effective_statistics(fit).counts, 1)
    likelihood = np.exp(compute_log_proba(fit, table, np.zeros(n_classes)))
    groups = np.arange(len(table)) if groups is None else groups
    weights = 1 / np.bincount(groups)[groups]
    prior = np.full(n_classes, min(1, _MAX_TOTAL_PSEUDOCOUNT / n_classes))

    def find_mode(likelihood: Array, weights: Array) -> Array:
        return _find_modes(likelihood, np.zeros((1, n_classes)), weights[None], prior[None], prior / prior.sum())[0]

    full_mode = find_mode(likelihood, weights)
    proba = likelihood * full_mode / (likelihood @ full_mode)[:, None]
    factor = _compute_offset_factor(proba, weights, class_row_counts)
    if fit.custom_variables is None:  # a custom model has no typicality
        _warn_of_atypical_batch(fit, table, groups, 1 / (full_mode**2 / class_row_counts).sum())

    # Allocate the subsample equally to the classes, so that all the likely rows of a rare class are included.
    rng = fit.make_rng("class shares")
    inclusion_probability = np.bincount(groups, weights * (proba @ (1 / (proba.sum(axis=0) + 1))))
    inclusion_probability = (
        np.ones(len(inclusion_probability))
        if len(table) <= SUBSAMPLE_ROW_COUNT
        else (inclusion_probability * SUBSAMPLE_ROW_COUNT / n_classes).clip(max=1)
    )
    # The subsample can be empty if there are only a few very large groups.
    if not (is_sampled := (rng.random(len(inclusion_probability)) < inclusion_probability)[groups]).any():
        inclusion_probability, is_sampled = np.ones(len(inclusion_probability)), ~is_sampled
    sampled_groups, groups = np.unique(groups[is_sampled], return_inverse=True)
    likelihood, weights, member_counts = (
        likelihood[is_sampled],
        weights[is_sampled],
        1 / inclusion_probability[sampled_groups],
    )
    subsample_mode = find_mode(likelihood, weights * member_counts[groups])

    n_draws = int(np.clip(_TARGET_PROPORTION_COUNT // n_classes, MIN_REPORT_DRAW_COUNT, MAX_REPORT_DRAW_COUNT))
    draws = np.empty((n_draws, n_classes))
    with progress_bar("Estimating class shares") as advance:
        for block in gen_batches(n_draws, max(BLOCK_SIZE // likelihood.size, 1)):
            shape = draws[block].shape
            offsets = rng.standard_normal(shape) @ factor.T
            row_weights = weights * rng.gamma(member_counts, size=(shape[0], len(member_counts)))[:, groups]
            # A Gamma draw can underflow to 0, which would make the Hessian singular.
            pseudocounts = rng.gamma(prior, size=shape) + CONVERGENCE_TOLERANCE
            draws[block] = _find_modes(likelihood, offsets, row_weights, pseudocounts, subsample_mode)
            advance(shape[0] / n_draws)
    draws *= full_mode / subsample_mode
    return label_draws(draws / draws.sum(axis=1, keepdims=True), 1, "share", label=fit.labels)


def tabulate_prevalence(draws: xr.DataArray, interval: Interval) -> pd.DataFrame:
    """Tabulate the draws, using an interval that ends at 0 or 1 wherever it is no wider than the two-sided one.

    An equal-tailed interval can never contain a proportion of exactly 0 or 1.
    """
    table = interval.tabulate(draws)
    values, width = draws.values[0], table["upper"] - table["lower"]
    low, high = np.quantile(values, [1 - interval.prob, interval.prob], axis=0)
    starts_at_zero, ends_at_one = high <= width, 1 - low <= width
    table["lower"] = np.select([starts_at_zero, ends_at_one], [0, low], table["lower"])
    table["upper"] = np.select([starts_at_zero, ends_at_one], [high, 1], table["upper"])
    return table
