"""Wishart and inverse-Wishart matrices, for G groups at once."""

import numpy as np
from scipy.special import multigammaln

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.utils.arrays import Array
from bayesda.utils.threads import map_matrices


def draw_wishart_factors(df: Array, q: int, n_draws: int, rng: np.random.Generator) -> Array:
    """Draw lower Cholesky factors (S, G, q, q) of Wishart(df_g, I) matrices, by Bartlett's decomposition."""
    factor = np.zeros((n_draws, len(df), q, q))
    rows, columns = np.tril_indices(q, -1)
    diagonal = np.arange(q)
    factor[:, :, rows, columns] = rng.standard_normal((n_draws, len(df), len(rows)))
    factor[:, :, diagonal, diagonal] = np.sqrt(rng.chisquare(df[:, None] - diagonal, (n_draws, len(df), q)))
    return factor


def draw_inverse_wishart_factors(scale_factor: Array, df: Array, n_draws: int, rng: np.random.Generator) -> Array:
    """Draw F (S, G, q, q) with F F' ~ InverseWishart(df_g, Psi_g). `scale_factor` (G, q, q) is any factor of Psi."""
    bartlett = draw_wishart_factors(df, scale_factor.shape[-1], n_draws, rng)
    return map_matrices(lambda factors: np.linalg.solve(factors, scale_factor.mT).mT, bartlett)


def compute_inverse_wishart_log_density(draws: GaussianDraws, scale: Array, df: Array) -> Array:
    """Return sum_g log InverseWishart(Sigma_g | df_g, scale_g), shaped (S,)."""
    p = scale.shape[-1]
    log_kernel = -((df[:, None] + p + 1) * draws.log_det + draws.compute_precision_trace(scale)) / 2
    log_constant = df / 2 * np.linalg.slogdet(scale / 2).logabsdet - multigammaln(df / 2, p)
    return log_kernel.sum(axis=0) + log_constant.sum()
