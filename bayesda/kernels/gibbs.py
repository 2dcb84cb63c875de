"""The Gibbs loop. It is compiled because the overhead of a Python loop would exceed the cost of a small sweep.

Each sweep updates the latent variables of the rows and then the parameters:

    1. cell values   missing cells, given the row weights and the parameters
    2. row weights   Student-t row weights and nu, given the completed rows and the parameters
    3. parameters    the horseshoe, each Sigma and mu, given the weighted statistics of the completed rows

With missing values, step 3 updates each Sigma first, and then the horseshoe and mu with those cells marginalized.

A latent variable is an optional state tuple, and one update that writes to the shared `RowState`. Numba prunes the
branch of an argument that is None, so a fit compiles only the updates of the latent variables that it has.

Censored cells and class assignments are not implemented. A censored cell has a truncated conditional distribution, and
would belong in step 1. Assignments would precede step 1, because every later step conditions on them. Their update must
keep `RowState` sorted by class, and the missing-value patterns consistent with that order.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesda.kernels import hmc, horseshoe
from bayesda.kernels.array_operations import copy_array
from bayesda.kernels.augmentation import RowState, draw_class_means, write_sufficient_statistics
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.kernels.hmc import CovarianceState
from bayesda.kernels.missing_values import (
    MissingValueState,
    draw_missing_cells,
    update_means_given_observed,
    write_precisions,
)
from bayesda.kernels.student_t import StudentTState, update_scales
from bayesda.utils.arrays import Array

# The default of Stan and PyMC.
TARGET_ACCEPTANCE = 0.8


class Trace(NamedTuple):
    """Output arrays for S draws.

    Attributes
    ----------
    factors, sample_stats
        (S, G, p, p) and (S, G, 6): the Cholesky factor of each Sigma, and its statistics in `hmc.STAT_NAMES`.
    center, scales, variances, class_centers, global_scales
        The fields of `horseshoe.State`, each with a leading axis S.
    means
        (S, K, p): mu. Without latent variables it is (S, 0, p), because mu can be drawn after sampling.
    nu
        (S, 1) for a Student-t likelihood, and otherwise (S, 0).
    """

    factors: Array
    sample_stats: Array
    center: Array
    scales: Array
    variances: Array
    class_centers: Array
    global_scales: Array
    means: Array
    nu: Array


@compile_in_place_kernel
def _refresh_potential(
    covariances: CovarianceState, g: int, model: horseshoe.Model, state: horseshoe.State, scratch: Array
) -> None:
    """Recompute the whitened scatter, potential and gradient of covariance `g`. `scratch` is (p,)."""
    scatter = covariances.points[g, hmc.WHITENED]
    copy_array(covariances.scatters[g], scatter)
    horseshoe.add_mean_scatter(model, state, g, len(covariances.points), scatter, scratch)
    hmc.refresh_potential(covariances, g)


@compile_in_place_kernel
def run_chain(
    covariances: CovarianceState,
    model: horseshoe.Model,
    state: horseshoe.State,
    scratch: horseshoe.Scratch,
    rows: RowState | None,
    missing_values: MissingValueState | None,
    student_t: StudentTState | None,
    update_counts: Array,
    adaptation_rate: float,
    rng: np.random.Generator,
    trace: Trace,
) -> None:
    """Advance one chain in place, and write its draws to `trace`, whose `sample_stats` must start at zero.

    Parameters
    ----------
    covariances
        The state of the G covariances.
    model, state, scratch
        The horseshoe. A `model` without directions is a normal prior on mu, with the fixed `state.class_centers`.
    rows
        The rows that have latent variables, or None if the sufficient statistics are constant.
    missing_values, student_t
        The state of each latent variable, or None if the model lacks it. Both require `rows`.
    update_counts
        (G + 1,): the number of updates per draw of each covariance and, last, of the horseshoe. The largest is the
        number of sweeps per draw. With `rows`, they must all be equal.
    adaptation_rate
        Each transition adds `adaptation_rate * (acceptance - TARGET_ACCEPTANCE)` to its log step size.
    """
    covariances.potentials[:] = np.nan  # NaN marks a potential whose scatter has changed
    if missing_values is not None:
        write_precisions(covariances.factors, missing_values.scratch)
    for draw in range(len(trace.factors)):
        for sweep in range(max(update_counts)):
            if rows is not None:
                # 1. Cell values.
                if missing_values is not None:
                    draw_missing_cells(missing_values, rows, rng)
                # 2. Scales.
                if student_t is not None:
                    update_scales(student_t, rows, covariances, state.class_centers, horseshoe.get_strength(state), rng)
                write_sufficient_statistics(rows, model, covariances.scatters)
                covariances.potentials[:] = np.nan

            # 3. Parameters. With missing values the horseshoe is updated below, together with mu.
            if missing_values is None and sweep < update_counts[-1] and len(model.directions):
                horseshoe.update_state(model, state, covariances.factors, None, rng, scratch)
                covariances.potentials[:] = np.nan
            for g in range(len(covariances.points)):
                if sweep < update_counts[g]:
                    if math.isnan(covariances.potentials[g]):
                        _refresh_potential(covariances, g, model, state, scratch.vector)
                    acceptance = hmc.update_covariance(covariances, g, rng, trace.sample_stats[draw, g])
                    covariances.step_sizes[g] *= math.exp(adaptation_rate * (acceptance - TARGET_ACCEPTANCE))
            if rows is not None:
                if missing_values is not None:
                    update_means_given_observed(missing_values, rows, covariances.factors, model, state, rng, scratch)
                else:
                    kappa_0 = horseshoe.get_strength(state)
                    draw_class_means(rows, model.sample_means, state.class_centers, kappa_0, covariances.factors, rng)

        copy_array(covariances.factors, trace.factors[draw])
        copy_array(state.center, trace.center[draw])
        copy_array(state.scales, trace.scales[draw])
        copy_array(state.variances, trace.variances[draw])
        copy_array(state.class_centers, trace.class_centers[draw])
        copy_array(state.global_scales, trace.global_scales[draw])
        if rows is not None:
            copy_array(rows.means, trace.means[draw])
        if student_t is not None:
            trace.nu[draw, 0] = student_t.nu[0]
