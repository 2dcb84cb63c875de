"""Initialization and tuning of Hamiltonian Monte Carlo for a covariance matrix. The method is original to bayesda.

Write Sigma = L L'. Lower-triangular matrices form a group, and a leapfrog step of size e moves along it:

    L -> L (I - e V / 2)^-1 (I + e V / 2)

for a lower-triangular velocity V. This Cayley map is reversible and preserves the group's right Haar measure, so
the usual Metropolis test applies to the potential with respect to that measure. A step is relative to L, so the
posterior is nearly isotropic for any correlations, and only the step size needs adaptation.

A Gibbs sweep may change the scatter between transitions. The caller is responsible for warm-up and thinning.
"""

import numpy as np

from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.kernels import hmc
from bayesda.utils.arrays import Array

# With many rows every direction has frequency 1, and a third of a period gives nearly independent draws.
_DURATION = 2.0
# The scales oscillate more slowly when the prior dominates, so the duration grows at this rate with the ratio of the
# prior's curvature to the data's.
_DURATION_GROWTH = 1.2
# The best step size falls as (number of parameters)^(-1/4). Warm-up starts from this value divided by sqrt(p).
_INITIAL_STEP_SIZE = 1.4


def initialize_covariances(
    potential: CovariancePotential, mode: Array, rng: np.random.Generator
) -> hmc.CovarianceState:
    """Return one chain's initial state, about one posterior sd from the Cholesky factors `mode` (G, p, p)."""
    group_count, p, _ = mode.shape
    basis, n_obs = potential.get_basis(), potential.n_obs[:, None]
    mode = basis.inverse.transform_factors(mode)
    curvature = n_obs + potential.variance_power
    # Scale columns, as a step would. Scaling the features would move far from the mode if they are nearly collinear.
    factor = mode * np.exp(rng.normal(size=(group_count, p)) / np.sqrt(curvature))[:, None, :]
    points = np.zeros((group_count, 3, p, p))
    points[:, hmc.FLIPPED] = factor.mT[:, ::-1, ::-1]

    prior_curvature = _compute_prior_scale_curvature(potential, mode)
    mass = np.tile(curvature[..., None], (1, p, p))
    mass[:, np.arange(p), np.arange(p)] = 2 * (n_obs + prior_curvature) + 4 * potential.log_variance_precision
    data_curvature = np.maximum(potential.n_obs, 1) + 2 * potential.log_variance_precision
    duration_factor = 1 + _DURATION_GROWTH * prior_curvature.mean(axis=1) / data_curvature
    return hmc.CovarianceState(
        points=points,
        factors=np.ascontiguousarray(basis.transform_factors(factor)),
        step_sizes=np.full(group_count, min(1.0, _INITIAL_STEP_SIZE / p**0.5)),
        potentials=np.zeros(group_count),
        scatters=potential.scatter.copy(),
        normals=basis.normals.copy(),
        # These include the change from the invariant to the right Haar measure.
        diagonal_powers=potential.det_power[:, None] - (p - 1 - 2 * np.arange(p)),
        coefficients=potential.get_variance_coefficients(),
        inverse_masses=1 / mass,
        durations=_DURATION * duration_factor,
        scratch=np.zeros((hmc.SCRATCH_MATRIX_COUNT, p, p)),
    )


def _compute_prior_scale_curvature(potential: CovariancePotential, mode: Array) -> Array:
    """Return the curvature (G, p), in rows, of the correlation prior with respect to the scale of each column of L.

    With nu = `variance_power` and f_ij = L_ij^2 / Sigma_ii, that is nu sum_i f_ij (1 - f_ij), and about p more in a
    draw than at the mode. Without correlations a column is a feature, whose scale even a strong prior leaves free.
    """
    fractions = mode**2 / (mode**2).sum(axis=-1, keepdims=True)
    nu = potential.variance_power
    return np.minimum(nu * (fractions * (1 - fractions)).sum(axis=1) + potential.n_features, nu)
