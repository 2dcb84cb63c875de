"""Posteriors that are represented by the draws of a sampler."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

import numpy as np

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws, compute_predictive_inflation
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.posterior.base import NOT_GAUSSIAN_MESSAGE, BasePosterior
from bayesda.priors.base import Units
from bayesda.priors.means import LabeledDraws
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_FINITE_VARIANCE_DF


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledPosterior(BasePosterior):
    """Draws of mu and Sigma. For Student-t classes, Sigma is the scale matrix.

    Attributes
    ----------
    means
        The distribution of mu given each draw of Sigma. It is a point mass if mu cannot be integrated out.
    hyperparameters
        Draws (S, ...) of the hyperparameters of the prior on mu.
    potential
        The negative log posterior density of Sigma, if it is known.
    is_augmented
        Whether the sampler imputed missing training values of Gaussian classes. Any `potential`, and with it `means`,
        were then fitted to the draws: see `stein_matching.py`.
    pi
        (S, K): the class probabilities of an imported posterior, which may depend on the other parameters.
    """

    draws: GaussianDraws
    means: ConditionalMeans
    hyperparameters: dict[str, Array] = field(default_factory=dict)
    potential: CovariancePotential | None = None
    is_augmented: bool = False
    pi: Array | None = None

    @property
    def shared(self) -> bool:
        return self.draws.n_groups == 1

    @cached_property
    def _mean_location(self) -> Array:
        return self.means.location.mean(axis=0)

    def mean_location(self) -> Array:
        return self._mean_location

    def draw_feature_means(self, space: FeatureSpace, chain_length: int) -> Array:
        return self.draws.mean[self.monte_carlo.get_thinned_indices(chain_length)]

    def _select_hyperparameters(self, draw_indices: Array | slice) -> dict[str, Array]:
        return {name: values[draw_indices] for name, values in self.hyperparameters.items()}

    def label_hyperparameters(self, draw_indices: Array | slice, units: Units) -> dict[str, LabeledDraws]:
        if self.prior is None:
            return {}
        return self.prior.means.label_hyperparameters(self._select_hyperparameters(draw_indices), units)

    def compute_log_prior(self, draw_indices: Array) -> dict[str, Array]:
        if self.prior is None:
            return {}
        return self.prior.compute_log_density(self.draws.take(draw_indices), self._select_hyperparameters(draw_indices))

    def select_collapsed_draws(self, draw_indices: Array) -> tuple[GaussianDraws, Array]:
        """Return the selected draws with mu at its conditional mean, and kappa (K, S).

        With mu integrated out, a new Gaussian row has (1 + 1 / kappa) times the covariance of such a draw.
        """
        means = self.means.take(draw_indices)
        return self.draws.take(draw_indices).replace_means(means.location), means.kappa.T

    @cached_property
    def moment_matched_distribution(self) -> NormalInverseWishart:
        """A closed form whose predictive has the mean and covariance of the Gaussian predictive of the draws.

        Its degrees of freedom are those of a chi-squared variable with the variance of the log precisions.
        """
        return self._match_moments(self.monte_carlo.order[: self.monte_carlo.left_out_draws])

    @cached_property
    def batch_matched_distributions(self) -> list[NormalInverseWishart]:
        """The `moment_matched_distribution` of each of S^(1/3) batches of consecutive draws."""
        draw_indices = np.sort(self.monte_carlo.order[: self.monte_carlo.left_out_draws])
        return list(map(self._match_moments, np.array_split(draw_indices, round(len(draw_indices) ** (1 / 3)))))

    def _match_moments(self, draw_indices: Array) -> NormalInverseWishart:
        draws, kappa = self.select_collapsed_draws(draw_indices)
        class_count, feature_count = draws.mean.shape[1:]
        location = draws.mean.mean(axis=0)
        offsets = (draws.mean - location).swapaxes(0, 1)
        covariance = draws.mean_covariance() * compute_predictive_inflation(kappa).mean(axis=1)[:, None, None]
        covariance += offsets.mT @ offsets / len(draws)
        log_precisions = np.log(np.einsum("gsjj->gsj", draws.precision))
        df = np.maximum(2 / log_precisions.var(axis=1).mean(axis=1).clip(1e-12), MIN_FINITE_VARIANCE_DF) * np.ones(
            class_count
        )
        return NormalInverseWishart.from_scatter(
            covariance * (df - 2)[:, None, None],
            location=location,
            kappa=np.full(class_count, np.inf),
            target=np.ones((class_count, feature_count)),
            n_obs=df - 2,
            n_features=feature_count,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomModelPosterior(BasePosterior):
    """Draws of the `variables` of a user-defined PyMC model. Any request for mu or Sigma raises ValueError."""

    variables: dict[str, LabeledDraws]

    def _raise_not_gaussian(self, *arguments: object) -> NoReturn:
        raise ValueError(NOT_GAUSSIAN_MESSAGE)

    mean_location = draw_feature_means = _raise_not_gaussian  # type: ignore[assignment]
    draws = shared = property(_raise_not_gaussian)  # type: ignore[assignment]
