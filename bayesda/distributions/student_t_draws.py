"""Student-t classes, under each of many draws of their parameters. Results are laid out (class, row, draw)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from bayesda.distributions.gaussian import GaussianDraws, get_covariance_index
from bayesda.distributions.student_t import StudentTDensity
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.marginalization import WorkingRows
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class StudentTDraws:
    """Draws of Student-t classes. `gaussian_draws` has mu and the scale matrices, and `nu` is (S, 1) or (S, K).

    With a `layout`, the draws describe full rows, as returned by `IndicatorMoments.join_draws`. Only the numeric
    features have heavy tails.
    """

    gaussian_draws: GaussianDraws
    nu: Array
    layout: FeatureLayout | None = None

    @cached_property
    def _numeric_draws(self) -> GaussianDraws:
        if self.layout is None:
            return self.gaussian_draws
        numeric_indices = self.layout.numeric_indices
        return GaussianDraws(
            self.gaussian_draws.mean[..., numeric_indices],
            self.gaussian_draws.factor[..., numeric_indices, : len(numeric_indices)],
        )

    def _compute_terms(self, z: WorkingRows, k: int | None = None) -> tuple[Array, Array, int | Array, Array]:
        """Return `GaussianDraws.compute_observed_terms` of the numeric features, and nu (1 or K, 1, S).

        A marginal of a t has the same nu.
        """
        nu = self.nu.T if k is None else self.nu.T[[get_covariance_index(k, self.nu.shape[1])]]
        return *self._numeric_draws.compute_observed_terms(
            z if self.layout is None else self.layout.select_numeric_features(z), k
        ), nu[:, None]

    def compute_log_density(self, z: WorkingRows, k: int | None = None) -> Array:
        """Return log p(z | k), (K, n, S), with any missing values marginalized.

        `k` selects a single class, and requires that there are no categorical features.
        """
        distances, log_det, p, nu = self._compute_terms(z, k)
        student_t = StudentTDensity.from_scale(nu, np.zeros(1), nu, p)
        log_density = student_t.logpdf(distances[..., None])[..., 0] - log_det / 2
        if self.layout is None:
            return log_density
        return (
            log_density
            + self.gaussian_draws.compute_log_density(z)
            - self._numeric_draws.compute_log_density(self.layout.select_numeric_features(z))
        )

    def compute_row_weights(self, z: WorkingRows) -> Array:
        """Return E[w | z, k] = (nu + p) / (nu + distance), (K, n, S), where z ~ Normal(mu, Sigma / w)."""
        distances, _, p, nu = self._compute_terms(z)
        return (nu + p) / (nu + distances)

    def compute_tail_probability(self, z: WorkingRows, inflation: Array) -> Array:
        """Return the probability (K, n, S) of a larger distance. In a class, distance / (p inflation) ~ F(p, nu)."""
        distances, _, p, nu = self._compute_terms(z)
        return np.where(p, fdtrc(p, nu, distances / (np.maximum(p, 1) * inflation[:, None, None])), 1)
