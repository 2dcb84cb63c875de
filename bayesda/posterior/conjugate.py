"""The closed-form posterior under an inverse-Wishart or Jeffreys prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.posterior.base import BasePosterior, validate_draw_memory
from bayesda.priors.inverse_wishart import InverseWishartPrior
from bayesda.priors.means import NormalMeansPrior
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.utils.arrays import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ConjugatePosterior(BasePosterior):
    """A normal-inverse-Wishart `distribution`, whose draws are made on first use.

    It conditions on the scales and centers of the prior. If those were estimated, `draws` adds their uncertainty:
    `log_variance_correction` (G,) is added to the variance of each log variance.
    """

    distribution: NormalInverseWishart
    log_variance_correction: Array

    @cached_property
    def exact_draws(self) -> GaussianDraws:
        """Draws from `distribution`, without the uncertainty of the prior."""
        validate_draw_memory(self.monte_carlo.n_draws, *self.distribution.axes.shape[:2])
        return self.distribution.draw(self.monte_carlo.n_draws, np.random.default_rng(self.monte_carlo.seed))

    @cached_property
    def draws(self) -> GaussianDraws:
        rng = np.random.default_rng([self.monte_carlo.seed, 1])
        return self.shift_means(self.exact_draws).perturb_variances(
            self.mean_location(), self.log_variance_correction, rng
        )

    def draw_center_shifts(self, draw_count: int) -> Array | None:
        """Draw the errors (S, K, q) that estimated prior centers cause in the means. Return None if there are none."""
        return self.require_prior().means.draw_mean_correction(
            draw_count, np.random.default_rng([self.monte_carlo.seed, 2])
        )

    def shift_means(self, draws: GaussianDraws) -> GaussianDraws:
        """Add the result of `draw_center_shifts` to the means of `draws`."""
        shifts = self.draw_center_shifts(len(draws))
        return draws if shifts is None else replace(draws, mean=draws.mean + shifts)

    @property
    def shared(self) -> bool:
        return self.distribution.n_groups == 1

    @property
    def n_null_dims(self) -> int:
        return self.distribution.n_null_dims

    def mean_location(self) -> Array:
        return self.distribution.location

    def mean_covariance(self) -> Array:
        return self.distribution.mean_covariance()

    def mean_precision(self) -> Array:
        return self.distribution.mean_precision()

    def mean_log_det(self) -> Array:
        return self.distribution.mean_log_det()

    def draw_feature_means(self, space: FeatureSpace, chain_length: int) -> Array:
        rng = np.random.default_rng(self.monte_carlo.seed)
        means = self.distribution.draw_feature_means(self.monte_carlo.n_chains * chain_length, space, rng)
        rng = np.random.default_rng([self.monte_carlo.seed, 2])
        for error in self.require_prior().means.center_errors:
            means += error.draw_features(len(means), space, rng)
        return means

    def compute_log_prior(self, draw_indices: Array) -> dict[str, Array]:
        return self.require_prior().compute_log_density(self.exact_draws.take(draw_indices), {})


def fit_default_conjugate_distribution(data: StandardizedStatistics, *, shared: bool) -> NormalInverseWishart:
    """Return the posterior of `data` under `InverseWishart()` and `NormalMeans()`."""
    means = NormalMeansPrior.estimate_common_center(data)
    return InverseWishartPrior.estimate(data, shared=shared).compute_conjugate_posterior(
        means.collapse(data, shared=shared)
    )
