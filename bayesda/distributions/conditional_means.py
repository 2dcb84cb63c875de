"""The class means given the covariances, under a normal prior whose centers may vary from draw to draw."""

from dataclasses import dataclass

import numpy as np

from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class ConditionalMeans:
    """mu_k | Sigma, rows ~ Normal(location_k, Sigma / kappa_k), under each of S draws.

    Attributes
    ----------
    location, kappa
        (S, K, q) and (S, K). S is 1 where all draws are equal.
    residual
        (S, K, q): integrating mu_k out adds residual_k residual_k' to its class's scatter.
    """

    location: Array
    kappa: Array
    residual: Array

    @classmethod
    def from_prior(cls, counts: Array, sample_means: Array, centers: Array, kappa_0: Array | float) -> ConditionalMeans:
        """Update mu_k ~ Normal(centers_k, Sigma / kappa_0). `centers` is (S, K, q), and `kappa_0` may be (S, 1).

        kappa_k = n_k + kappa_0
        location_k = centers_k + n_k / kappa_k (xbar_k - centers_k)
        residual_k = sqrt(n_k kappa_0 / kappa_k) (xbar_k - centers_k)
        """
        offsets = sample_means - centers
        kappa = counts + kappa_0
        data_weight = counts / kappa
        residual = np.sqrt(kappa_0 * data_weight)[..., None] * offsets
        offsets *= data_weight[..., None]
        offsets += centers
        return cls(offsets, kappa * np.ones((len(offsets), 1)), residual)

    @classmethod
    def from_location(cls, location: Array, kappa: Array) -> ConditionalMeans:
        """Return means with zero `residual`, whose contribution to the scatter, if any, is already included in it."""
        return cls(location, kappa, np.zeros_like(location))

    @classmethod
    def from_draws(cls, mean_draws: Array) -> ConditionalMeans:
        """Return point masses at `mean_draws` (S, K, q), for means that cannot be integrated out."""
        return cls.from_location(mean_draws, np.full(mean_draws.shape[:2], np.inf))

    def take(self, draw_indices: Array) -> ConditionalMeans:
        """Select draws by index. The result has one entry per index, even if S is 1."""
        draw_indices = draw_indices % len(self.location)
        return ConditionalMeans(self.location[draw_indices], self.kappa[draw_indices], self.residual[draw_indices])

    def compute_scatter(self, shared: bool) -> Array:
        """Return the contribution (S, G, q, q) of the means to each covariance's scatter."""
        group_residuals = self.residual[:, None] if shared else self.residual[:, :, None]
        return group_residuals.mT @ group_residuals
