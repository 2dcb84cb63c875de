"""Hamiltonian Monte Carlo transitions for a Cholesky factor. `samplers/cholesky_hmc.py` explains the method.

A `point` (3, p, p) holds three lower-triangular matrices:

    FLIPPED    F = J L' J, where Sigma = L L' and J reverses the order of the features
    WHITENED   M = L^-1 C, where the scatter is C C'
    GRADIENT   of the potential, with respect to the step V in L -> L (I + V)

Here Sigma and the scatter are in the basis T of the `CovariancePotential`. Storing L as F lets one routine
update both matrices, by multiplication from the left.

Each variance s = Sigma_jj adds h_j(s) = a_j log s + c_j (log s - b_j)^2 to the potential. `coefficients` (3, p) has the
rows a, b and c. Kernels evaluate h on scalars, and NumPy code on arrays.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from bayesda.kernels.array_operations import (
    copy_array,
    dot,
    eliminate_row,
    factorize_cholesky,
    matvec,
    multiply_triangular,
    solve_lower,
)
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.utils.arrays import Array

FLIPPED, WHITENED, GRADIENT = range(3)
POWER, LOCATION, CURVATURE = range(3)
# The statistics of a transition, under their ArviZ names.
STAT_NAMES = ("acceptance_rate", "energy", "lp", "n_steps", "diverging", "step_size")
ACCEPTANCE, ENERGY, LOG_DENSITY, STEP_COUNT, DIVERGING, STEP_SIZE = range(len(STAT_NAMES))
# Indices of the scratch matrices. The first three hold the proposed point.
SCRATCH_MATRIX_COUNT = 12
_DERIVATIVES, _WEIGHTED, _PRIOR_TERM, _DATA_TERM = range(3, 7)
_SOLVED, _VELOCITY, _HALF_STEP, _HALF_STEP_FLIPPED, _PRODUCT = range(7, SCRATCH_MATRIX_COUNT)

# The relative jitter of step sizes and durations, which prevents periodic trajectories.
_STEP_JITTER = 0.15
_DURATION_JITTER = 0.5
# Bounds the time of one transition while the step size is still badly tuned.
_MAX_STEP_COUNT = 500
# Stan's threshold: an energy error this large means that the trajectory has diverged.
_MAX_ENERGY_ERROR = 1000.0


class CovarianceState(NamedTuple):
    """One chain's G covariances.

    Attributes
    ----------
    points, factors, potentials
        (G, 3, p, p), (G, p, p) and (G,): the current points, the Cholesky factors of their Sigma in the original
        basis, and their potentials.
    scatters
        (G, p, p), in the original basis, without the term that the horseshoe adds for the sample means.
    normals
        (r, p): the reflections of the basis T.
    diagonal_powers, coefficients
        (G, p) and (G, 3, p): the constants of `evaluate_potential`.
    step_sizes, durations, inverse_masses
        (G,), (G,) and (G, p, p): the tuning parameters. A duration is the integration time of a trajectory.
    scratch
        (SCRATCH_MATRIX_COUNT, p, p), initially zero.
    """

    points: Array
    factors: Array
    potentials: Array
    scatters: Array
    normals: Array
    diagonal_powers: Array
    coefficients: Array
    step_sizes: Array
    durations: Array
    inverse_masses: Array
    scratch: Array


@register_jitable(inline="always")
def compute_variance_potential(log_variance: Any, coefficients: Array, j: Any) -> Any:
    """Return h_j(s), where `log_variance` is log s."""
    deviation = log_variance - coefficients[LOCATION, j]
    return coefficients[POWER, j] * log_variance + coefficients[CURVATURE, j] * deviation**2


@register_jitable(inline="always")
def compute_variance_potential_derivative(log_variance: Any, coefficients: Array, j: Any) -> Any:
    """Return d h_j / d log s, where `log_variance` is log s."""
    deviation = log_variance - coefficients[LOCATION, j]
    return coefficients[POWER, j] + 2 * coefficients[CURVATURE, j] * deviation


@compile_in_place_kernel
def _apply_cayley_transform(matrix: Array, half_step: Array, solved: Array) -> None:
    """Replace `matrix` by (I + H)^-1 (I - H) matrix = 2 (I + H)^-1 matrix - matrix, where H is `half_step`.

    All are lower triangular, so forward substitution finds `solved` = (I + H)^-1 matrix row by row.
    """
    for i in range(len(matrix)):
        row, target, h = solved[i], matrix[i], half_step[i]
        for j in range(i + 1):
            row[j] = target[j]
        eliminate_row(h, solved, i)
        inverse = 1 / (1 + h[i])
        for j in range(i + 1):
            row[j] *= inverse
            target[j] = 2 * row[j] - target[j]


@compile_in_place_kernel
def evaluate_potential(point: Array, diagonal_powers: Array, coefficients: Array, scratch: Array) -> float:
    """Return the potential U at `point`, and write its gradient to `point[GRADIENT]`.

    U = sum_i diagonal_powers_i log L_ii + |M|^2 / 2 + sum_j h_j(Sigma_jj)
    dU/dV = lower triangle of diag(diagonal_powers) - M M' + L' diag(2 h_j'(Sigma_jj)) L
    """
    flipped, whitened, gradient = point[FLIPPED], point[WHITENED], point[GRADIENT]
    weighted, prior_term, data_term = scratch[_WEIGHTED], scratch[_PRIOR_TERM], scratch[_DATA_TERM]
    derivatives = scratch[_DERIVATIVES, 0]
    p = len(diagonal_powers)
    potential = 0.0
    for j in range(p):
        feature = p - 1 - j
        variance = compute_basis_variance(point, feature)
        log_variance = math.log(variance)
        potential += compute_variance_potential(log_variance, coefficients, feature)
        potential += diagonal_powers[feature] * math.log(flipped[j, j])
        derivatives[j] = 2 * compute_variance_potential_derivative(log_variance, coefficients, feature) / variance
    for i in range(p):
        for j in range(i + 1):
            weighted[i, j] = flipped[i, j] * derivatives[j]
    multiply_triangular(weighted, flipped, prior_term, True)
    multiply_triangular(whitened, whitened, data_term, True)
    for i in range(p):
        for j in range(i + 1):
            gradient[i, j] = prior_term[p - 1 - j, p - 1 - i] - data_term[i, j]
        gradient[i, i] += diagonal_powers[i]
        potential += data_term[i, i] / 2
    return potential


@compile_in_place_kernel
def update_covariance(state: CovarianceState, g: int, rng: np.random.Generator, stats: Array) -> float:
    """Apply one transition to covariance `g`, whose potential must be current, and return the acceptance probability.

    `stats` receives the statistics in `STAT_NAMES`. Step and divergence counts are added to its existing values.
    """
    point, potential, step_size, scratch = state.points[g], state.potentials[g], state.step_sizes[g], state.scratch
    diagonal_powers, coefficients = state.diagonal_powers[g], state.coefficients[g]
    inverse_mass, duration = state.inverse_masses[g], state.durations[g]
    p = len(diagonal_powers)
    proposal = scratch[:3]
    solved, velocity = scratch[_SOLVED], scratch[_VELOCITY]
    half_step, half_step_flipped = scratch[_HALF_STEP], scratch[_HALF_STEP_FLIPPED]
    copy_array(point, proposal)
    energy = potential
    for i in range(p):
        for j in range(i + 1):
            noise = rng.standard_normal()
            velocity[i, j] = noise * math.sqrt(inverse_mass[i, j])
            energy += noise * noise / 2
    jittered_step_size = step_size * (1 - _STEP_JITTER + 2 * _STEP_JITTER * rng.random())
    jittered_duration = duration * (1 - _DURATION_JITTER + 2 * _DURATION_JITTER * rng.random())
    step_count = min(max(1, int(jittered_duration / jittered_step_size + 0.5)), _MAX_STEP_COUNT)

    # Leapfrog: the first and the last momentum updates are half steps.
    proposal_potential = potential
    momentum_step_size = jittered_step_size / 2
    for _ in range(step_count):
        for i in range(p):
            for j in range(i + 1):
                velocity[i, j] -= momentum_step_size * inverse_mass[i, j] * proposal[GRADIENT, i, j]
                half_step[i, j] = jittered_step_size / 2 * velocity[i, j]
                half_step_flipped[p - 1 - j, p - 1 - i] = -half_step[i, j]
        _apply_cayley_transform(proposal[FLIPPED], half_step_flipped, solved)
        _apply_cayley_transform(proposal[WHITENED], half_step, solved)
        proposal_potential = evaluate_potential(proposal, diagonal_powers, coefficients, scratch)
        momentum_step_size = jittered_step_size
        if not math.isfinite(proposal_potential):  # a diagonal entry of L crossed zero
            break
    proposal_energy = proposal_potential
    for i in range(p):
        for j in range(i + 1):
            final_velocity = velocity[i, j] - jittered_step_size / 2 * inverse_mass[i, j] * proposal[GRADIENT, i, j]
            proposal_energy += final_velocity**2 / inverse_mass[i, j] / 2

    is_diverging = not proposal_energy - energy < _MAX_ENERGY_ERROR
    acceptance = 0.0 if is_diverging else math.exp(min(0.0, energy - proposal_energy))
    if rng.random() < acceptance:
        copy_array(proposal, point)
        _write_factor(state, g)
        state.potentials[g] = proposal_potential
        energy = proposal_energy
    stats[ACCEPTANCE] = acceptance
    stats[ENERGY] = energy
    stats[LOG_DENSITY] = -state.potentials[g]
    stats[STEP_COUNT] += step_count
    stats[DIVERGING] += is_diverging
    stats[STEP_SIZE] = step_size
    return acceptance


@compile_in_place_kernel
def rescale_covariance(state: CovarianceState, g: int, scale: float) -> None:
    """Multiply covariance `g` by `scale`. The caller must recompute its whitened scatter and potential."""
    entries = state.points[g, FLIPPED].reshape(-1)
    for i in range(len(entries)):
        entries[i] *= math.sqrt(scale)
    _write_factor(state, g)


@compile_in_place_kernel
def _change_basis(state: CovarianceState, is_inverse: bool, matrix: Array) -> None:
    """Replace the symmetric `matrix`, of which the lower triangle is read, by T matrix T', or by T' matrix T."""
    p, product = len(matrix), state.scratch[_DERIVATIVES, 0]
    for i in range(p):
        for j in range(i):
            matrix[j, i] = matrix[i, j]
    for r in range(len(state.normals)):
        normal = state.normals[r if is_inverse else len(state.normals) - 1 - r]
        matvec(matrix, normal, product)
        variance = dot(normal, product)
        for i in range(p):
            product[i] = 2 * (variance * normal[i] - product[i])
        for i in range(p):
            for j in range(p):
                matrix[i, j] += normal[i] * product[j] + product[i] * normal[j]


@compile_in_place_kernel
def _write_basis_factor(point: Array, factor: Array) -> None:
    """Write the Cholesky factor L of `point` to `factor` (p, p)."""
    p = len(factor)
    for i in range(p):
        for j in range(p):
            factor[i, j] = point[FLIPPED, p - 1 - j, p - 1 - i]


@compile_in_place_kernel
def _write_factor(state: CovarianceState, g: int) -> None:
    """Write `state.factors[g]` from the point of covariance `g`."""
    factor, product = state.factors[g], state.scratch[_PRODUCT]
    _write_basis_factor(state.points[g], factor)
    if len(state.normals):
        multiply_triangular(factor, factor, product, True)
        _change_basis(state, False, product)
        factorize_cholesky(product)
        copy_array(product, factor)


@compile_in_place_kernel
def refresh_potential(state: CovarianceState, g: int) -> None:
    """Recompute the point and potential of covariance `g`, whose `WHITENED` matrix holds a new scatter."""
    point, factor = state.points[g], state.scratch[_PRODUCT]
    _change_basis(state, True, point[WHITENED])
    factorize_cholesky(point[WHITENED])
    _write_basis_factor(point, factor)
    solve_lower(factor, point[WHITENED])
    state.potentials[g] = evaluate_potential(point, state.diagonal_powers[g], state.coefficients[g], state.scratch)


@compile_in_place_kernel
def compute_basis_variance(point: Array, j: int) -> float:
    """Return Sigma_jj at `point`, in the basis T."""
    p, variance = point.shape[1], 0.0
    for i in range(p - 1 - j, p):
        variance += point[FLIPPED, i, p - 1 - j] ** 2
    return variance
