"""Fit the form of a complete-data posterior to the draws of a sampler that imputed missing cells.

The importance-sampling predictive needs the potential of Sigma, and the means given Sigma. With missing cells both
depend on the incomplete rows, which a model must not store. They are replaced by those of the complete data that the
draws resemble most. The method is original to bayesda, and is consistent as the fraction of missing cells tends to 0.
"""

from dataclasses import replace

import numpy as np

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.utils.constants import POSITIVE_FLOOR


def match_conditional_means(draws: GaussianDraws) -> ConditionalMeans:
    """Split the covariance of each mu_k into the largest possible Sigma / kappa_k and that of a location."""
    center = draws.mean.mean(axis=0)
    factor = np.linalg.cholesky(draws.mean_covariance())
    offsets = np.linalg.solve(factor, (draws.mean - center).transpose(1, 2, 0))  # (K, q, S)
    variances, axes = np.linalg.eigh(offsets @ offsets.mT / len(draws))
    variances = variances.clip(POSITIVE_FLOOR)
    contraction = axes * np.sqrt(1 - variances[:, :1] / variances)[:, None] @ axes.mT
    location = center + (factor @ contraction @ offsets).transpose(2, 0, 1)
    return ConditionalMeans.from_location(location, np.tile(1 / variances[:, 0], (len(draws), 1)))


def match_potential(potential: CovariancePotential, draws: GaussianDraws) -> CovariancePotential:
    """Return the complete-data `potential`, with the scatter W and the power a of |Sigma| fitted to the `draws`.

    Stein's identities for the maps Sigma -> T Sigma T' and Sigma -> Sigma + t H are linear in a and W. With
    P = Sigma^-1, H = E[P]^-1 and D the diagonal matrix of the derivatives h_j'(Sigma_jj), they are

        W = (a I + 2 E[Sigma D]) H,      E tr(P W P H) = (a + p + 1) p + 2 tr(E[D] H)
    """
    if (basis := potential.basis) is not None:
        matched = match_potential(
            potential.to_basis(), replace(draws, factor=basis.inverse.transform_factors(draws.factor))
        )
        return replace(matched, scatter=basis.transform_matrices(matched.scatter), basis=basis)
    p, covariances = potential.n_features, draws.compute_covariance().swapaxes(0, 1)  # (G, S, p, p)
    variances = np.einsum("gsjj->gsj", covariances)
    power, log_mean, curvature = potential.get_variance_coefficients().swapaxes(0, 1)[:, :, None]
    derivatives = (power + 2 * curvature * (np.log(variances) - log_mean)) / variances
    harmonic_mean = np.linalg.inv(draws.mean_precision())
    variance_scatter = np.einsum("gsij,gsj->gij", covariances, derivatives) / len(draws) @ harmonic_mean
    variance_scatter += variance_scatter.mT.copy()
    products = (draws.precision @ harmonic_mean[:, None] @ draws.precision).mean(axis=1)
    numerator = p * (p + 1) + 2 * np.einsum("gsj,gjj->g", derivatives, harmonic_mean) / len(draws)
    numerator -= (products * variance_scatter).sum(axis=(1, 2))
    dispersion = ((products * harmonic_mean).sum(axis=(1, 2)) - p).clip(POSITIVE_FLOOR)
    lost_rows = (potential.det_power - numerator / dispersion).clip(0, potential.n_obs)
    det_power = potential.det_power - lost_rows

    factor = np.linalg.cholesky(harmonic_mean)
    whitened = np.linalg.solve(factor, np.linalg.solve(factor, variance_scatter).mT)
    eigenvalues, axes = np.linalg.eigh(whitened)
    root = factor @ axes * np.sqrt((eigenvalues + det_power[:, None]).clip(POSITIVE_FLOOR))[:, None]
    return replace(potential, det_power=det_power, scatter=root @ root.mT, n_obs=potential.n_obs - lost_rows)
