"""The Gibbs update of the horseshoe's variables, given the covariances. `priors/horseshoe.py` states the model.

With the means and the shifts marginalized, the sample means are independent:

    xbar_k ~ Normal(center, C_k),   C_k = Sigma_k (1 / n_k + 1 / kappa_0) + sum_j scale_j^2 v_kj b_j b_j'

Every scale is updated on that marginal, because it would mix slowly given its shifts. A change of one scale_j is a
rank-one change of C_k, whose inverse is updated with it. A change of kappa_0, or of the global scale together with
every feature's scale_j, needs a Cholesky factorization of C_k. The shifts are drawn last.

A global scale is slice sampled as the angle arctan(scale / prior scale). Its half-Cauchy prior is uniform on
(0, pi / 2), so the slice sampler needs no width, and accepts its first proposal where the data say little.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesda.kernels.array_operations import (
    add_outer_product,
    copy_array,
    dot,
    factorize_lower_triangle,
    invert_matrix,
    matvec,
    multiply_triangular,
    whiten_vector,
)
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.kernels.slice_sampling import draw_slice_step
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR

# A proposed step in a log scale is 0.5 to 1.5 times this long. Excluding short steps mixes faster than a normal
# proposal does (Yang and Rodriguez, 2013).
_LOG_SCALE_STEP, _SCALE_PROPOSAL_COUNT = 1.7, 2
# Indices of the global scales: of the features' shifts, and kappa_0^(-1/2), which is that of the normal term. Each is
# also a move of the slice sampler, whose third move changes both.
SPARSE, DENSE, _EXCHANGE = range(3)


class Model(NamedTuple):
    """The data and the constants of the prior.

    Attributes
    ----------
    sample_means, error_variances
        xbar (K, p), and 1 / n_k (K,).
    directions
        b (J, p). The first p are the feature axes.
    prior_scales, is_sampled
        (2,) each: the half-Cauchy scale of each global scale, and True; or its fixed value, and False.
    axis_scale, tail_df, center_sd
        The half-Cauchy scale of each principal axis, the degrees of freedom of the shifts, and the center's prior sd.
    """

    sample_means: Array
    error_variances: Array
    directions: Array
    prior_scales: Array
    is_sampled: Array
    axis_scale: float
    tail_df: float
    center_sd: float


class State(NamedTuple):
    """One chain's `center` (p,), `scales` (J,), `variances` v (K, J), shifted centers (K, p) and global scales (2,)."""

    center: Array
    scales: Array
    variances: Array
    class_centers: Array
    global_scales: Array


class Scratch(NamedTuple):
    """Scratch arrays for `update_state`.

    Attributes
    ----------
    covariances, precisions, deviations
        (K, p, p), (K, p, p) and (K, p): Sigma_k, C_k^-1, and xbar_k - center. Until the global scales are updated,
        `precisions` holds the terms of C_k that do not depend on them.
    vectors, scalars, matrices, vector
        (K, p), (3, K), (2, p, p) and (p,).
    """

    covariances: Array
    precisions: Array
    deviations: Array
    vectors: Array
    scalars: Array
    matrices: Array
    vector: Array


def allocate_scratch(model: Model) -> Scratch:
    """Allocate the scratch arrays for `model`."""
    class_count, p = model.sample_means.shape
    shapes = [*2 * [(class_count, p, p)], *2 * [(class_count, p)], (3, class_count), (2, p, p), (p,)]
    return Scratch(*map(np.zeros, shapes))


@compile_in_place_kernel
def get_strength(state: State) -> float:
    """Return kappa_0."""
    return 1 / state.global_scales[DENSE] ** 2


@compile_in_place_kernel
def _write_constant_terms(
    model: Model, state: State, factors: Array, error_factors: Array | None, scratch: Scratch
) -> None:
    """Write the lower triangles of Sigma_k, and of the terms of C_k for sampling error and the principal axes."""
    class_count, p = model.sample_means.shape
    for k in range(class_count):
        covariance, terms = scratch.covariances[k], scratch.precisions[k]
        if k < len(factors):
            multiply_triangular(factors[k], factors[k], covariance, True)
        else:
            copy_array(scratch.covariances[0], covariance)
        if error_factors is None:
            for i in range(p):
                for j in range(p):
                    terms[i, j] = model.error_variances[k] * covariance[i, j]
        else:
            multiply_triangular(error_factors[k], error_factors[k], terms, True)
        for j in range(p, len(model.directions)):
            add_outer_product(terms, state.scales[j] ** 2 * state.variances[k, j], model.directions[j])


@compile_in_place_kernel
def _write_marginal_covariance(
    state: State, k: int, sparse_ratio: float, dense_ratio: float, scratch: Scratch, marginal: Array
) -> None:
    """Write the lower triangle of C_k to `marginal`, as if the global scales were multiplied by these ratios."""
    dense_variance = (dense_ratio * state.global_scales[DENSE]) ** 2
    for i in range(len(marginal)):
        for j in range(i + 1):
            marginal[i, j] = scratch.precisions[k, i, j] + dense_variance * scratch.covariances[k, i, j]
        marginal[i, i] += (sparse_ratio * state.scales[i]) ** 2 * state.variances[k, i]


@compile_in_place_kernel
def _compute_inverse_prior_density(scale: float, prior_scale: float) -> float:
    """Return 1 / p(log `scale`), up to a constant factor, where scale ~ HalfCauchy(prior_scale)."""
    return scale / prior_scale + prior_scale / scale


@compile_in_place_kernel
def _compute_tangent(model: Model, state: State, move: int) -> float:
    """Return the tangent of the angle that `move` changes: a global scale over its prior scale, or the two's ratio."""
    sparse = state.global_scales[SPARSE] / model.prior_scales[SPARSE]
    dense = state.global_scales[DENSE] / model.prior_scales[DENSE]
    return (sparse, dense, sparse / dense)[move]


@compile_in_place_kernel
def _compute_move_ratios(model: Model, state: State, move: int, step: float) -> tuple[float, float]:
    """Return the factors by which a `step` in the angle of `move` multiplies the sparse scale and the dense scale.

    `_EXCHANGE` changes the ratio of the two scales and preserves their sum of squares, as the data may not tell
    sparse differences from dense ones.
    """
    tangent, step_tangent = _compute_tangent(model, state, move), math.tan(step)
    ratio = (1 + step_tangent / tangent) / (1 - step_tangent * tangent)
    if move != _EXCHANGE:
        return (ratio, 1.0) if move == SPARSE else (1.0, ratio)
    sparse_variance, dense_variance = state.global_scales[SPARSE] ** 2, state.global_scales[DENSE] ** 2
    dense_ratio = math.sqrt((sparse_variance + dense_variance) / (ratio**2 * sparse_variance + dense_variance))
    return ratio * dense_ratio, dense_ratio


@compile_in_place_kernel
def _compute_exchange_prior_potential(sparse: float, dense: float) -> float:
    """Return the negative log prior of the angle of `_EXCHANGE`, given each global scale over its prior scale."""
    inverse_density = _compute_inverse_prior_density(sparse, 1.0) * _compute_inverse_prior_density(dense, 1.0)
    return math.log(inverse_density / _compute_inverse_prior_density(sparse, dense))


@compile_in_place_kernel
def _compute_marginal_potential(arguments: tuple[Model, State, Scratch], move: int, step: float) -> float:
    """Return the negative log posterior after a `step` of `move`. Each feature's scale_j follows the sparse scale."""
    model, state, scratch = arguments
    factor, deviation = scratch.matrices[0], scratch.vector
    sparse_ratio, dense_ratio = _compute_move_ratios(model, state, move, step)
    potential, product = 0.0, 1.0
    if move == _EXCHANGE:
        potential = _compute_exchange_prior_potential(
            sparse_ratio * _compute_tangent(model, state, SPARSE), dense_ratio * _compute_tangent(model, state, DENSE)
        )
    for k in range(len(model.sample_means)):
        _write_marginal_covariance(state, k, sparse_ratio, dense_ratio, scratch, factor)
        factorize_lower_triangle(factor)
        for i in range(len(deviation)):
            deviation[i] = model.sample_means[k, i] - state.center[i]
            potential, product = _multiply_in_range(potential, product, factor[i, i])
        whiten_vector(factor, deviation)
        potential += dot(deviation, deviation) / 2
    return potential + math.log(product)


@compile_in_place_kernel
def _multiply_in_range(log_sum: float, product: float, multiplier: float) -> tuple[float, float]:
    """Multiply `product`, and move it to `log_sum` only near the limits of floating point, to save logarithms."""
    product *= multiplier
    return (log_sum, product) if 1e-100 < product < 1e100 else (log_sum + math.log(product), 1.0)


@compile_in_place_kernel
def _compute_centered_potential(arguments: tuple[Model, State], move: int, step: float) -> float:
    """Return the negative log posterior after a `step` in the angle of the sparse scale, with every scale_j fixed."""
    model, state = arguments
    global_scale = state.global_scales[SPARSE] * _compute_move_ratios(model, state, move, step)[0]
    potential, product = 0.0, 1.0
    for j in range(len(state.center)):
        multiplier = _compute_inverse_prior_density(state.scales[j], global_scale)
        potential, product = _multiply_in_range(potential, product, multiplier)
    return potential + math.log(product)


@compile_in_place_kernel
def _update_global_scales(model: Model, state: State, rng: np.random.Generator, scratch: Scratch) -> None:
    """Update the global scales that are sampled. Interweaving mixes whether or not the data determine the scale_j."""
    is_sparse_sampled, is_dense_sampled = model.is_sampled[SPARSE], model.is_sampled[DENSE]
    if not (is_sparse_sampled or is_dense_sampled):
        return
    # With both scales sampled, two of the three moves per sweep mix nearly as fast as all three.
    last_move = _EXCHANGE if is_sparse_sampled and is_dense_sampled and rng.random() < 0.5 else SPARSE
    arguments = (model, state, scratch)
    potential = _compute_marginal_potential(arguments, DENSE, 0.0)
    for move in (DENSE, last_move):
        if move == _EXCHANGE:
            sparse, dense = _compute_tangent(model, state, SPARSE), _compute_tangent(model, state, DENSE)
            potential += _compute_exchange_prior_potential(sparse, dense)
        elif not model.is_sampled[move]:
            continue
        low = -math.atan(_compute_tangent(model, state, move))
        step, potential = draw_slice_step(
            _compute_marginal_potential, arguments, move, potential, low, low + math.pi / 2, rng
        )
        sparse_ratio, dense_ratio = _compute_move_ratios(model, state, move, step)
        state.global_scales[SPARSE] *= sparse_ratio
        state.global_scales[DENSE] *= dense_ratio
        for j in range(len(state.center)):
            state.scales[j] *= sparse_ratio
    if is_sparse_sampled:
        potential = _compute_centered_potential((model, state), SPARSE, 0.0)
        low = -math.atan(_compute_tangent(model, state, SPARSE))
        step, _ = draw_slice_step(
            _compute_centered_potential, (model, state), SPARSE, potential, low, low + math.pi / 2, rng
        )
        state.global_scales[SPARSE] *= _compute_move_ratios(model, state, SPARSE, step)[0]


@compile_in_place_kernel
def _draw_center(model: Model, state: State, rng: np.random.Generator, scratch: Scratch) -> None:
    """Draw center ~ Normal(H^-1 sum_k C_k^-1 xbar_k, H^-1), where H = sum_k C_k^-1 + I / center_sd^2."""
    class_count, p = model.sample_means.shape
    factor, center = scratch.matrices[0], state.center
    for i in range(p):
        center[i] = 0.0
        for j in range(p):
            factor[i, j] = (i == j) / model.center_sd**2
        for k in range(class_count):
            center[i] += dot(scratch.precisions[k, i], model.sample_means[k])
            for j in range(p):
                factor[i, j] += scratch.precisions[k, i, j]
    factorize_lower_triangle(factor)
    whiten_vector(factor, center)
    for i in range(p):
        center[i] += rng.standard_normal()
    for i in range(p - 1, -1, -1):  # solve with the factor's transpose
        center[i] /= factor[i, i]
        for j in range(i):
            center[j] -= factor[i, j] * center[i]
        for k in range(class_count):
            scratch.deviations[k, i] = model.sample_means[k, i] - center[i]


class _Projection(NamedTuple):
    """The model along one direction b_j: estimates_k ~ Normal(offset, error_variances_k + scale_j^2 variances_k).

    The offset is a displacement of the center along b_j, with the prior Normal(offset_mean, 1 / offset_precision).
    """

    estimates: Array
    error_variances: Array
    variances: Array
    offset_mean: float
    offset_precision: float


@compile_in_place_kernel
def _evaluate_scale(scale: float, prior_scale: float, projection: _Projection) -> tuple[float, float, float]:
    """Return the log posterior of log `scale` with the offset marginalized, and the offset's mean and precision."""
    # Sums are taken about the first estimate, as the estimates may lie far closer to each other than to 0.
    origin = projection.estimates[0]
    precision = projection.offset_precision
    weighted_sum = precision * (projection.offset_mean - origin)
    deviance = weighted_sum * (projection.offset_mean - origin)
    product = _compute_inverse_prior_density(scale, prior_scale) ** 2
    for k in range(len(projection.estimates)):
        variance = projection.error_variances[k] + scale**2 * projection.variances[k]
        weight, deviation = 1 / variance, projection.estimates[k] - origin
        precision += weight
        weighted_sum += weight * deviation
        deviance += weight * deviation**2
        deviance, product = _multiply_in_range(deviance, product, variance)
    mean = weighted_sum / precision
    return -(deviance - mean * weighted_sum + math.log(product * precision)) / 2, origin + mean, precision


@compile_in_place_kernel
def _update_direction(
    model: Model, state: State, j: int, prior_scale: float, rng: np.random.Generator, scratch: Scratch
) -> None:
    """Update scale_j, the center along b_j and the v_kj; and then C_k^-1, by the Sherman-Morrison formula."""
    class_count, p = model.sample_means.shape
    direction, variances = model.directions[j], state.variances[:, j]
    estimates, error_variances, old_variances = scratch.scalars[0], scratch.scalars[1], scratch.scalars[2]
    scale = state.scales[j]
    for k in range(class_count):
        column = scratch.vectors[k]  # C_k^-1 b_j
        if j < p:
            for i in range(p):
                column[i] = scratch.precisions[k, j, i]
        else:
            matvec(scratch.precisions[k], direction, column)
        old_variances[k] = 1 / (column[j] if j < p else dot(column, direction))
        estimates[k] = dot(column, scratch.deviations[k]) * old_variances[k]
        error_variances[k] = max(old_variances[k] - scale**2 * variances[k], POSITIVE_FLOOR * old_variances[k])
    squared_norm = dot(direction, direction)
    projection = _Projection(
        estimates,
        error_variances,
        variances,
        -dot(state.center, direction) / squared_norm,
        squared_norm / model.center_sd**2,
    )

    current = _evaluate_scale(scale, prior_scale, projection)
    for _ in range(_SCALE_PROPOSAL_COUNT):
        step = 2 * rng.random() - 1
        proposed_scale = scale * math.exp(_LOG_SCALE_STEP * (step + math.copysign(0.5, step)))
        proposal = _evaluate_scale(proposed_scale, prior_scale, projection)
        if proposal[0] > current[0] or rng.random() < math.exp(proposal[0] - current[0]):
            scale, current = proposed_scale, proposal
    state.scales[j] = scale
    offset = current[1] + rng.standard_normal() / math.sqrt(current[2])
    for i in range(j, j + 1) if j < p else range(p):
        state.center[i] += offset * direction[i]
        for k in range(class_count):
            scratch.deviations[k, i] -= offset * direction[i]

    for k in range(class_count):
        # v_kj is conjugate given the shift, so draw an auxiliary shift.
        prior_variance = scale**2 * variances[k]
        shrinkage_factor = prior_variance / (prior_variance + error_variances[k])
        shift_sd = math.sqrt(shrinkage_factor * error_variances[k])
        shift = shrinkage_factor * (estimates[k] - offset) + shift_sd * rng.standard_normal()
        variances[k] = (model.tail_df + (shift / scale) ** 2) / rng.chisquare(model.tail_df + 1)
        new_variance = error_variances[k] + scale**2 * variances[k]
        add_outer_product(
            scratch.precisions[k], old_variances[k] * (old_variances[k] / new_variance - 1), scratch.vectors[k]
        )


@compile_in_place_kernel
def _interweave_scale(model: Model, state: State, j: int, prior_scale: float, rng: np.random.Generator) -> None:
    """Update scale_j with every product scale_j^2 v_kj fixed, which leaves the likelihood unchanged.

    The prior on the v_kj gives scale_j^2 a gamma distribution, which is the proposal. The half-Cauchy prior gives
    the acceptance ratio.
    """
    variances, scale = state.variances[:, j], state.scales[j]
    rate = 0.0
    for variance in variances:
        rate += model.tail_df / variance
    ratio = rng.chisquare(model.tail_df * len(variances)) / rate
    proposal = scale * math.sqrt(ratio)
    threshold = rng.random() * _compute_inverse_prior_density(proposal, prior_scale)
    if threshold < _compute_inverse_prior_density(scale, prior_scale):
        state.scales[j] = proposal
        for k in range(len(variances)):
            variances[k] /= ratio


@compile_in_place_kernel
def _draw_class_center(
    model: Model,
    state: State,
    k: int,
    factor: Array,
    error_factors: Array | None,
    rng: np.random.Generator,
    scratch: Scratch,
) -> None:
    """Draw the center plus the shifts of class `k`, by the method of Bhattacharya, Chakraborty and Mallick (2016).

    It draws shifts and a sample mean from the prior, and then adds the regression of the shifts on the residual
    between xbar_k and that sample mean.
    """
    p = len(factor)
    center, residual = state.class_centers[k], scratch.deviations[k]
    noise, precision_residual = scratch.vectors[k], scratch.vector
    sd = math.sqrt(1 / get_strength(state) + (model.error_variances[k] if error_factors is None else 0.0))
    for i in range(p):
        center[i] = state.center[i] + state.scales[i] * math.sqrt(state.variances[k, i]) * rng.standard_normal()
        noise[i] = sd * rng.standard_normal()
    for j in range(p, len(model.directions)):
        shift = state.scales[j] * math.sqrt(state.variances[k, j]) * rng.standard_normal()
        for i in range(p):
            center[i] += shift * model.directions[j, i]
    for i in range(p):
        residual[i] = model.sample_means[k, i] - center[i] - dot(factor[i], noise)
    if error_factors is not None:
        for i in range(p):
            noise[i] = rng.standard_normal()
            residual[i] -= dot(noise[: i + 1], error_factors[k, i])

    matvec(scratch.precisions[k], residual, precision_residual)
    for i in range(p):
        center[i] += state.scales[i] ** 2 * state.variances[k, i] * precision_residual[i]
    for j in range(p, len(model.directions)):
        correction = state.scales[j] ** 2 * state.variances[k, j] * dot(model.directions[j], precision_residual)
        for i in range(p):
            center[i] += correction * model.directions[j, i]


@compile_in_place_kernel
def update_state(
    model: Model, state: State, factors: Array, error_factors: Array | None, rng: np.random.Generator, scratch: Scratch
) -> None:
    """Update every variable in `state` once, given the Cholesky `factors` (G, p, p) of the covariances.

    `error_factors` (K, p, p) are the Cholesky factors of the sample means' covariances, if not Sigma_k / n_k.
    """
    class_count, p = model.sample_means.shape
    _write_constant_terms(model, state, factors, error_factors, scratch)
    _update_global_scales(model, state, rng, scratch)
    for k in range(class_count):
        _write_marginal_covariance(state, k, 1.0, 1.0, scratch, scratch.precisions[k])
        invert_matrix(scratch.precisions[k], scratch.matrices[1])
    _draw_center(model, state, rng, scratch)
    for j in range(len(model.directions)):
        prior_scale = state.global_scales[SPARSE] if j < p else model.axis_scale
        _update_direction(model, state, j, prior_scale, rng, scratch)
        _interweave_scale(model, state, j, prior_scale, rng)
    for k in range(class_count):
        _draw_class_center(model, state, k, factors[k % len(factors)], error_factors, rng, scratch)


@compile_in_place_kernel
def add_mean_scatter(model: Model, state: State, g: int, group_count: int, scatter: Array, deviation: Array) -> None:
    """Add the scatter of the sample means about their class centers to `scatter` (p, p), for covariance `g`."""
    for k in range(g, len(model.sample_means), group_count):
        for i in range(len(deviation)):
            deviation[i] = model.sample_means[k, i] - state.class_centers[k, i]
        add_outer_product(scatter, 1 / (model.error_variances[k] + 1 / get_strength(state)), deviation)
