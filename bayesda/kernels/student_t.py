"""The Gibbs update for Student-t classes, written as Gaussian rows with weights w_i ~ Gamma(nu / 2, nu / 2).

Given the weights, nu and the overall scale of each Sigma would mix slowly, so both are updated with the weights
marginalized. A step in nu also multiplies Sigma by the change in (nu / (nu + p))^(2 / p), which makes it orthogonal
to the scale under the Fisher information of the rows.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesda.kernels.array_operations import copy_array, dot, solve_lower, whiten_vector
from bayesda.kernels.augmentation import RowState, write_residuals
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.kernels.hmc import (
    CURVATURE,
    CovarianceState,
    compute_basis_variance,
    compute_variance_potential_derivative,
    rescale_covariance,
)
from bayesda.kernels.slice_sampling import draw_slice_step
from bayesda.utils.arrays import Array

# The initial width of the slice sampler's interval: for a log scale in posterior sd, and for log nu.
_LOG_SCALE_WIDTH_IN_SD, _LOG_NU_WIDTH = 8.0, 3.0
# A coordinate of the slice sampler is the index of a covariance, for its log scale, or this value, for log nu.
_NU_COORDINATE = -1
# Indices of a, b and c in a t + b t^2 + c exp(-t), the potential of a log scale t apart from the rows' distances.
_LINEAR, _QUADRATIC, _INVERSE = range(3)


class StudentTScratch(NamedTuple):
    """Scratch arrays: squared Mahalanobis `distances` (n,), `scale_coefficients` (G, 3) and `log_scales` (G,)."""

    distances: Array
    scale_coefficients: Array
    log_scales: Array
    matrix: Array
    vector: Array


def allocate_scratch(row_count: int, group_count: int, p: int) -> StudentTScratch:
    """Allocate the scratch arrays for `row_count` rows and `group_count` covariances of `p` features."""
    return StudentTScratch(*map(np.zeros, [(row_count,), (group_count, 3), (group_count,), (p, p), (p,)]))


class StudentTState(NamedTuple):
    """One chain's Student-t variables. The current weights are in `RowState.weights`.

    Attributes
    ----------
    nu, is_nu_sampled
        (1,): the degrees of freedom; and whether they are updated.
    prior_shape, prior_rate, min_nu
        The prior on nu: Gamma(prior_shape, prior_rate), truncated below `min_nu`.
    multiplicities
        (n,): the number of observations that each row represents.
    group_starts, group_counts
        (G + 1,) and (G,): the index of the first row of each covariance, and the sum of its multiplicities.
    prior_factors
        (G, p, p): lower-triangular factors of the prior's scatters.
    """

    nu: Array
    is_nu_sampled: bool
    prior_shape: float
    prior_rate: float
    min_nu: float
    multiplicities: Array
    group_starts: Array
    group_counts: Array
    prior_factors: Array
    scratch: StudentTScratch


@compile_in_place_kernel
def _write_distances(state: StudentTState, rows: RowState, factors: Array) -> None:
    """Write (x_i - mu)' Sigma^-1 (x_i - mu), by forward substitution on all the rows of a covariance at once."""
    write_residuals(rows, rows.means)
    state.scratch.distances[:] = 0.0
    for g in range(len(factors)):
        factor, group_rows = factors[g], slice(state.group_starts[g], state.group_starts[g + 1])
        distances = state.scratch.distances[group_rows]
        for j in range(len(factor)):
            whitened = rows.residuals[j, group_rows]
            for previous in range(j):
                entry, solved = factor[j, previous], rows.residuals[previous, group_rows]
                for i in range(len(whitened)):
                    whitened[i] -= entry * solved[i]
            inverse = 1 / factor[j, j]
            for i in range(len(whitened)):
                whitened[i] *= inverse
                distances[i] += whitened[i] ** 2


@compile_in_place_kernel
def _write_scale_coefficients(
    state: StudentTState, rows: RowState, covariances: CovarianceState, g: int, prior_means: Array, kappa_0: float
) -> None:
    """Write how the determinants and the priors on Sigma and mu depend on t, if covariance `g` becomes exp(t) Sigma."""
    factor, coefficients = covariances.factors[g], state.scratch.scale_coefficients[g]
    whitened, deviation, p = state.scratch.matrix, state.scratch.vector, len(factor)
    copy_array(state.prior_factors[g], whitened)
    solve_lower(factor, whitened)
    coefficients[:] = 0.0
    for j in range(p):
        log_variance = math.log(compute_basis_variance(covariances.points[g], j))
        derivative = compute_variance_potential_derivative(log_variance, covariances.coefficients[g], j)
        coefficients[_LINEAR] += covariances.diagonal_powers[g, j] / 2 + derivative
        coefficients[_QUADRATIC] += covariances.coefficients[g, CURVATURE, j]
        coefficients[_INVERSE] += dot(whitened[j], whitened[j]) / 2
    for k in range(g, len(prior_means), len(covariances.factors)):
        for j in range(p):
            deviation[j] = rows.means[k, j] - prior_means[k, j]
        whiten_vector(factor, deviation)
        coefficients[_LINEAR] += p / 2
        coefficients[_INVERSE] += kappa_0 * dot(deviation, deviation) / 2


@compile_in_place_kernel
def _compute_group_potential(state: StudentTState, g: int, nu: float, log_scale: float) -> float:
    """Return the negative log posterior of covariance `g` and its rows, with the weights marginalized."""
    p, distances, inverse_scale = state.prior_factors.shape[1], state.scratch.distances, math.exp(-log_scale)
    rate, log_sum, product = inverse_scale / nu, 0.0, 1.0
    for i in range(state.group_starts[g], state.group_starts[g + 1]):
        if state.multiplicities[i] != 1:
            log_sum += state.multiplicities[i] * math.log1p(rate * distances[i])
            continue
        product *= 1 + rate * distances[i]
        if product > 1e50:  # take one logarithm for many rows, before their product overflows
            log_sum += math.log(product)
            product = 1.0
    log_constant = math.lgamma((nu + p) / 2) - math.lgamma(nu / 2) - p / 2 * math.log(nu)
    row_potential = (nu + p) / 2 * (log_sum + math.log(product)) - state.group_counts[g] * log_constant
    coefficients = state.scratch.scale_coefficients[g]
    return (
        row_potential
        + coefficients[_LINEAR] * log_scale
        + coefficients[_QUADRATIC] * log_scale**2
        + coefficients[_INVERSE] * inverse_scale
    )


@compile_in_place_kernel
def _compute_log_scale_step(nu: float, log_nu_step: float, p: int) -> float:
    """Return the step in every log scale that accompanies `log_nu_step`."""
    return 2 / p * (math.log1p(p / nu) - math.log1p(p / nu * math.exp(-log_nu_step)))


@compile_in_place_kernel
def _compute_potential(state: StudentTState, coordinate: int, step: float) -> float:
    """Return the negative log posterior, up to a constant, after a `step` along `coordinate`."""
    log_scales = state.scratch.log_scales
    if coordinate != _NU_COORDINATE:
        return _compute_group_potential(state, coordinate, state.nu[0], log_scales[coordinate] + step)
    nu = state.nu[0] * math.exp(step)
    if nu < state.min_nu:
        return math.inf
    log_scale_step = _compute_log_scale_step(state.nu[0], step, state.prior_factors.shape[1])
    potential = state.prior_rate * nu - state.prior_shape * math.log(nu)
    for g in range(len(log_scales)):
        potential += _compute_group_potential(state, g, nu, log_scales[g] + log_scale_step)
    return potential


@compile_in_place_kernel
def _draw_step(state: StudentTState, coordinate: int, width: float, rng: np.random.Generator) -> float:
    """Draw a step along `coordinate` by slice sampling, from an interval of this `width`."""
    potential, low = _compute_potential(state, coordinate, 0.0), -width * rng.random()
    return draw_slice_step(_compute_potential, state, coordinate, potential, low, low + width, rng)[0]


@compile_in_place_kernel
def update_scales(
    state: StudentTState,
    rows: RowState,
    covariances: CovarianceState,
    prior_means: Array,
    kappa_0: float,
    rng: np.random.Generator,
) -> None:
    """Update nu and the scale of each covariance, and then draw `rows.weights`.

    `prior_means` (K, p) and `kappa_0` are the prior on mu. Each observation has
    w ~ Gamma((nu + p) / 2, (nu + distance) / 2), and a row's weight is the sum over its observations.
    """
    group_count, p, _ = covariances.factors.shape
    distances, log_scales = state.scratch.distances, state.scratch.log_scales
    for g in range(group_count):
        _write_scale_coefficients(state, rows, covariances, g, prior_means, kappa_0)
    _write_distances(state, rows, covariances.factors)
    log_scales[:] = 0.0
    if state.is_nu_sampled:
        log_nu_step = _draw_step(state, _NU_COORDINATE, _LOG_NU_WIDTH, rng)
        log_scales[:] = _compute_log_scale_step(state.nu[0], log_nu_step, p)
        state.nu[0] *= math.exp(log_nu_step)
    nu = state.nu[0]
    for g in range(group_count):
        posterior_sd = math.sqrt(2 * (nu + p + 2) / (nu * p * max(state.group_counts[g], 1.0)))
        scale = math.exp(log_scales[g] + _draw_step(state, g, _LOG_SCALE_WIDTH_IN_SD * posterior_sd, rng))
        rescale_covariance(covariances, g, scale)
        for i in range(state.group_starts[g], state.group_starts[g + 1]):
            shape = state.multiplicities[i] * (nu + p) / 2
            rows.weights[i] = 2 * rng.standard_gamma(shape) / (nu + distances[i] / scale)
