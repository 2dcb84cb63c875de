"""The exponent E in the importance weight of a covariance draw under the affine map Sigma -> T Sigma T'.

For a new row with the deviation d from its class location, T = D R. R = I + (g - 1) d u', with u'd = 1, scales by the
stretch g along d, and D is diagonal. W is the scatter. At D = I, and without the terms that vary with the means,

    E = -power log g + (1 - 1/g) cross_term - ((1 - 1/g)^2 u'Wu + 1/g^2) distance / 2 - sum_j h_j((T Sigma T')_jj)

where distance = d' Sigma^-1 d and cross_term = (W u)' Sigma^-1 d. Otherwise d stands for D^-1 d, W for D^-1 W D^-1,
and E gains -power log|D| minus half the change in tr(W Sigma^-1). `inverse_scale` is the diagonal of D^-1.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy.constants import golden_ratio

from bayesda.kernels.array_operations import dot, matvec
from bayesda.kernels.compilation import compile_in_place_kernel, compile_kernel
from bayesda.kernels.elementary import log
from bayesda.kernels.hmc import CURVATURE, compute_variance_potential
from bayesda.utils.arrays import Array

# The bracket of the golden-section search for D, in the log of the `fraction` of `_evaluate_fraction`.
_LOG_FRACTION_RANGE = (-9.0, 0.7)


class PosteriorMoments(NamedTuple):
    """One covariance's posterior means of Sigma^-1, Sigma and W, and the constants of its potential."""

    precision: Array
    covariance: Array
    scatter: Array
    coefficients: Array
    power: float
    n_obs: float


class SearchSettings(NamedTuple):
    """The settings of the search for g, which fits parabolas in log g, and of the search for D.

    Attributes
    ----------
    spacing, max_step
        The distance between a parabola's points, relative to the initial log g; and the longest step, in spacings.
    tolerance
        A search stops when its predicted gain, in nats, is below this.
    scale_step_count
        The number of golden-section steps for D. With 0, D = I.
    """

    spacing: float
    max_step: float
    tolerance: float
    scale_step_count: int


@register_jitable(inline="always")
def _compute_transformed_variance(variance: float, displacement: float, sigma_u: float, u_sigma_u: float) -> float:
    """Return (R Sigma R')_jj, where displacement = (g - 1) d_j and sigma_u = (Sigma u)_j."""
    return variance + displacement * (2 * sigma_u + displacement * u_sigma_u)


@compile_in_place_kernel
def _optimize_stretch(
    deviation: Array,
    inverse_scale: Array,
    u: Array,
    moments: PosteriorMoments,
    settings: SearchSettings,
    scratch: Array,
) -> tuple[float, float]:
    """Maximize E over g, for one row and a fixed D. Write `u`, and return g and E. `scratch` is (5, max(p, 3))."""
    p = len(deviation)
    d, sigma_u, squared_scales, values = scratch[0, :p], scratch[1, :p], scratch[2, :p], scratch[3]
    scaling_term = 0.0
    for j in range(p):
        d[j] = deviation[j] * inverse_scale[j]
        squared_scales[j] = 1 / inverse_scale[j] ** 2
        scaling_term += moments.power * log(inverse_scale[j])
    matvec(moments.precision, d, u)
    distance = dot(d, u)
    if distance < 1e-100:  # a row at the location needs no stretch, and has no direction
        distance = 0.0
    for j in range(p):
        u[j] /= distance if distance else 1.0
    u_scatter_u = 0.0
    for i in range(p):
        for j in range(p):
            scale_product = inverse_scale[i] * inverse_scale[j]
            u_scatter_u += moments.scatter[i, j] * scale_product * u[i] * u[j]
            scaling_term -= moments.scatter[i, j] * moments.precision[i, j] * (scale_product - 1) / 2
    matvec(moments.covariance, u, sigma_u)
    u_sigma_u = dot(u, sigma_u)

    # Start from the stretch that is exact under an inverse Wishart.
    log_stretch = math.log1p(1 / u_scatter_u) / 2 if u_scatter_u > 0 else 0.0
    spacing = settings.spacing * min(log_stretch, 1.0) + 1e-6  # never 0
    maximum = 0.0
    for _ in range(30):  # an iteration limit; a few usually suffice
        for point in range(3):
            log_g = log_stretch + (point - 1) * spacing
            stretch = math.exp(log_g)
            contraction = 1 - 1 / stretch
            # At the mean, Sigma^-1 d = distance u, and so cross_term = u'Wu distance.
            distance_coefficient = contraction * (2 - contraction) * u_scatter_u - 1 / stretch**2
            value = -moments.power * log_g + distance_coefficient * distance / 2
            for j in range(p):
                displacement = (stretch - 1) * d[j]
                variance = _compute_transformed_variance(moments.covariance[j, j], displacement, sigma_u[j], u_sigma_u)
                value -= compute_variance_potential(log(squared_scales[j] * variance), moments.coefficients, j)
            values[point] = value
        slope = (values[2] - values[0]) / 2
        curvature = 2 * values[1] - values[0] - values[2]
        is_within_limit = abs(slope) < settings.max_step * curvature
        newton_step = slope / curvature if is_within_limit else math.copysign(settings.max_step, slope)
        log_stretch += newton_step * spacing
        maximum = values[1] + newton_step * slope - newton_step * newton_step * max(curvature, 0.0) / 2
        if maximum - values[1] < settings.tolerance or abs(newton_step) < 1:
            break
    return math.exp(log_stretch), maximum + scaling_term


@compile_in_place_kernel
def _write_variance_increases(deviation: Array, moments: PosteriorMoments, increases: Array) -> None:
    """Write D_jj^2 - 1 for uncorrelated features to `increases`: (d_j / sd_j)^2 / (n + the prior's weight).

    The weight of the log-normal prior grows with the increase, so this is a fixed-point iteration.
    """
    for j in range(len(deviation)):
        squared_z_score = deviation[j] ** 2 / moments.covariance[j, j]
        prior_weight = 4 * moments.coefficients[CURVATURE, j]
        increase = squared_z_score / (moments.n_obs + prior_weight)
        for _ in range(3):
            if increase > 0.1:
                increase = squared_z_score / (moments.n_obs + prior_weight * math.log1p(increase) * (1 + 1 / increase))
        increases[j] = increase


@compile_in_place_kernel
def _evaluate_fraction(
    log_fraction: float,
    deviation: Array,
    inverse_scale: Array,
    u: Array,
    moments: PosteriorMoments,
    settings: SearchSettings,
    scratch: Array,
) -> tuple[float, float]:
    """Return the optimal g and E when D_jj^2 - 1 = fraction * `scratch[4, j]`. Write `inverse_scale` and `u`."""
    fraction = math.exp(log_fraction)
    for j in range(len(deviation)):
        inverse_scale[j] = 1 / math.sqrt(1 + fraction * scratch[4, j])
    return _optimize_stretch(deviation, inverse_scale, u, moments, settings, scratch)


@compile_kernel
def optimize_affine_maps(
    deviations: Array, moments: PosteriorMoments, settings: SearchSettings
) -> tuple[Array, Array, Array, Array]:
    """Maximize E for each row at the posterior means. Return the diagonal of D^-1 and u (n, p), and g and E (n,)."""
    n, p = deviations.shape
    inverse_scales, directions = np.ones((n, p)), np.empty((n, p))
    stretches, exponents = np.empty(n), np.empty(n)
    scratch = np.empty((5, max(p, 3)))
    for i in range(n):
        deviation, inverse_scale, u = deviations[i], inverse_scales[i], directions[i]
        log_fraction = -np.inf
        stretches[i], exponents[i] = _optimize_stretch(deviation, inverse_scale, u, moments, settings, scratch)
        if not settings.scale_step_count:
            continue
        increases = scratch[4, :p]
        _write_variance_increases(deviation, moments, increases)
        if moments.n_obs * dot(increases, increases) / 4 < settings.tolerance:  # approximate maximum gain from D
            continue
        low, high = _LOG_FRACTION_RANGE
        inner = low + (high - low) / golden_ratio
        best_value = _evaluate_fraction(inner, deviation, inverse_scale, u, moments, settings, scratch)[1]
        for _ in range(settings.scale_step_count):
            mirrored = low + high - inner
            value = _evaluate_fraction(mirrored, deviation, inverse_scale, u, moments, settings, scratch)[1]
            if value > best_value:
                inner, mirrored, best_value = mirrored, inner, value
            low, high = (mirrored, high) if mirrored < inner else (low, mirrored)
        if best_value > exponents[i]:
            log_fraction = inner
        stretches[i], exponents[i] = _evaluate_fraction(
            log_fraction, deviation, inverse_scale, u, moments, settings, scratch
        )
    return inverse_scales, directions, stretches, exponents


@compile_kernel
def compute_importance_exponents(
    d: Array,
    u: Array,
    inverse_scale: Array,
    stretches: Array,
    precision_d: Array,
    sigma_u: Array,
    scatter_u: Array,
    variances: Array,
    location_offsets: Array,
    inflation_ratios: Array,
    coefficients: Array,
    power: float,
) -> Array:
    """Return E for each row and draw, (n, S), without the quadratic forms in `inverse_scale` and the offsets alone.

    Draws are the last axis, so that the inner loops vectorize.

    Parameters
    ----------
    d, u, inverse_scale, stretches
        (n, p), (n, p), (n, p) and (n,): the map T of each row.
    precision_d, sigma_u, scatter_u
        (n, p, S): Sigma^-1 d, Sigma u and W D^-1 u.
    variances, location_offsets
        (p, S): the diagonal of Sigma, and each draw's location minus the mean location, in the units of d.
    inflation_ratios
        (S,): the mean variance inflation 1 + 1 / kappa, divided by that of each draw.
    """
    n, p, draw_count = precision_d.shape
    exponents = np.empty((n, draw_count))
    quadratic_forms = np.empty((6, draw_count))
    distance, cross_term, u_scatter_u = quadratic_forms[0], quadratic_forms[1], quadratic_forms[2]
    u_sigma_u, u_offset, offset_cross = quadratic_forms[3], quadratic_forms[4], quadratic_forms[5]
    for i in range(n):
        quadratic_forms[:] = 0.0
        log_volume = math.log(stretches[i])
        for j in range(p):
            d_j, u_j, inverse_scale_j = d[i, j], u[i, j], inverse_scale[i, j]
            log_volume -= math.log(inverse_scale_j)
            for s in range(draw_count):
                distance[s] += d_j * precision_d[i, j, s]
                cross_term[s] += inverse_scale_j * scatter_u[i, j, s] * precision_d[i, j, s]
                u_scatter_u[s] += inverse_scale_j * u_j * scatter_u[i, j, s]
            for s in range(draw_count):
                u_sigma_u[s] += u_j * sigma_u[i, j, s]
                u_offset[s] += inverse_scale_j * u_j * location_offsets[j, s]
                offset_cross[s] += inverse_scale_j * location_offsets[j, s] * precision_d[i, j, s]
        row, contraction = exponents[i], 1 - 1 / stretches[i]
        for s in range(draw_count):
            # T^-1 maps the new row to d_coefficient d - D^-1 location_offset.
            d_coefficient = 1 / stretches[i] + contraction * u_offset[s]
            new_row_term = inflation_ratios[s] * d_coefficient * (d_coefficient * distance[s] - 2 * offset_cross[s])
            scatter_term = contraction * contraction * u_scatter_u[s] * distance[s]
            row[s] = -power * log_volume + contraction * cross_term[s] - (scatter_term + new_row_term) / 2
        for j in range(p):
            displacement, squared_scale = (stretches[i] - 1) * d[i, j], 1 / inverse_scale[i, j] ** 2
            for s in range(draw_count):
                variance = _compute_transformed_variance(variances[j, s], displacement, sigma_u[i, j, s], u_sigma_u[s])
                row[s] -= compute_variance_potential(log(squared_scale * variance), coefficients, j)
    return exponents
