"""The posterior that BayesianRDA reports: the Bayesian model average of closed-form LDA and QDA."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.distributions.wishart import compute_inverse_wishart_log_density, draw_inverse_wishart_factors
from bayesda.ensemble.candidates import make_centered_means_prior
from bayesda.posterior.base import BasePosterior, validate_draw_memory
from bayesda.priors.inverse_wishart import InverseWishartPrior, compute_log_variance_correction
from bayesda.priors.means import NormalMeansPrior
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import NEGLIGIBLE_PROBABILITY


@dataclass(frozen=True, kw_only=True)
class DescriptiveModel:
    """The probability, posterior and log variance correction of one model, and the weight of its prior on the means."""

    weight: float
    distribution: NormalInverseWishart
    log_variance_correction: Array
    kappa_0: float

    def compute_covariance_prior(self, data: StandardizedStatistics) -> tuple[Array, Array]:
        """Return the scale (G, q, q) and df (G,) of the prior, by subtracting `data` from the posterior."""
        collapsed = make_centered_means_prior(self.kappa_0, data.n_axes).collapse(
            data, shared=self.distribution.n_groups == 1
        )
        factor = self.distribution.compute_scale_factor()
        return factor @ factor.mT - collapsed.scatter, self.distribution.wishart_df - collapsed.n_obs


def fit_descriptive_models(data: StandardizedStatistics) -> tuple[DescriptiveModel, ...]:
    """Fit `InverseWishart()` with one covariance and with K covariances, at equal prior probabilities."""
    means = NormalMeansPrior.estimate_common_center(data)
    distributions = [
        InverseWishartPrior.estimate(data, shared=shared).compute_conjugate_posterior(
            means.collapse(data, shared=shared)
        )
        for shared in (True, False)
    ]
    weights = softmax([distribution.compute_log_marginal_likelihood() for distribution in distributions])
    weights = np.where(weights > NEGLIGIBLE_PROBABILITY, weights, 0)
    pairs = zip((weights / weights.sum()).tolist(), distributions, strict=True)
    return tuple(
        DescriptiveModel(
            weight=weight,
            distribution=distribution,
            log_variance_correction=compute_log_variance_correction(distribution, data),
            kappa_0=means.kappa_0,
        )
        for weight, distribution in pairs
        if weight
    )


def assign_draws(weights: list[float], draw_count: int, seed: int) -> dict[int, Array]:
    """Assign draws to models in proportion to `weights`, in random order. Return a mask (S,) per model index."""
    quantiles = (np.random.default_rng(seed).permutation(draw_count) + 0.5) / draw_count
    model_indices = np.searchsorted(np.cumsum(weights), quantiles).clip(max=len(weights) - 1)
    return {index: model_indices == index for index in np.unique(model_indices).tolist()}


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragedPosterior(BasePosterior):
    """The Bayesian model average of `descriptions`, which were fitted to the statistics `data`."""

    descriptions: tuple[DescriptiveModel, ...]
    data: StandardizedStatistics

    def _iterate_models(self, draw_count: int) -> Iterator[tuple[DescriptiveModel, Array, np.random.Generator]]:
        """Yield each model that has draws, with their mask (S,) and its random generator."""
        seed = self.monte_carlo.seed
        for index, mask in assign_draws([model.weight for model in self.descriptions], draw_count, seed).items():
            yield self.descriptions[index], mask, np.random.default_rng([seed, index])

    def _select_models(self, draw_indices: Array) -> list[tuple[DescriptiveModel, Array]]:
        """Return each model that has any of the selected draws, with a mask over `draw_indices`."""
        models = self._iterate_models(self.monte_carlo.n_draws)
        return [(model, mask[draw_indices]) for model, mask, _ in models if mask[draw_indices].any()]

    def _draw_parameters(self, *, correct_variances: bool) -> GaussianDraws:
        draw_count, (class_count, q) = self.monte_carlo.n_draws, self.data.means.shape
        validate_draw_memory(draw_count, class_count, q)
        mean, factor = np.empty((draw_count, class_count, q)), np.empty((draw_count, class_count, q, q))
        null_terms = np.zeros((2, draw_count, class_count))
        for model, mask, rng in self._iterate_models(draw_count):
            draws = model.distribution.draw(int(mask.sum()), rng)
            if correct_variances:
                draws = draws.perturb_variances(model.distribution.location, model.log_variance_correction, rng)
            mean[mask], factor[mask] = draws.mean, draws.factor
            if self.n_null_dims:
                null_terms[:, mask] = draws.null_log_det, draws.null_distance
        return GaussianDraws(mean, factor, *null_terms) if self.n_null_dims else GaussianDraws(mean, factor)

    @cached_property
    def draws(self) -> GaussianDraws:
        return self._draw_parameters(correct_variances=True)

    @property
    def shared(self) -> bool:
        return False

    @property
    def n_null_dims(self) -> int:
        return self.data.n_null_dims

    def mean_location(self) -> Array:
        return np.sum([model.weight * model.distribution.location for model in self.descriptions], axis=0)

    def mean_covariance(self) -> Array:
        terms = (model.weight * model.distribution.mean_covariance() for model in self.descriptions)
        return sum(terms, np.zeros_like(self.data.scatter))

    def draw_feature_means(self, space: FeatureSpace, chain_length: int) -> Array:
        means = np.empty((self.monte_carlo.n_chains * chain_length, *self.data.feature_means.shape))
        for model, mask, rng in self._iterate_models(len(means)):
            means[mask] = model.distribution.draw_feature_means(int(mask.sum()), space, rng)
        return means

    def draw_prior(self, draw_indices: Array, rng: np.random.Generator) -> GaussianDraws:
        class_count, q = self.data.means.shape
        mean, factor = np.empty((len(draw_indices), class_count, q)), np.empty((len(draw_indices), class_count, q, q))
        for model, mask in self._select_models(draw_indices):
            scale, df = model.compute_covariance_prior(self.data)
            factor[mask] = factors = draw_inverse_wishart_factors(np.linalg.cholesky(scale), df, int(mask.sum()), rng)
            mean[mask] = make_centered_means_prior(model.kappa_0, q).draw(factors, class_count, rng).mean
        return GaussianDraws(mean, factor)

    def compute_log_prior(self, draw_indices: Array) -> dict[str, Array]:
        draws = self._draw_parameters(correct_variances=False).take(draw_indices)
        log_prior = {"mu": np.empty(len(draws)), "Sigma": np.empty(len(draws))}
        for model, mask in self._select_models(draw_indices):
            model_draws = GaussianDraws(draws.mean[mask], draws.factor[mask, : model.distribution.n_groups])
            log_prior["mu"][mask] = make_centered_means_prior(model.kappa_0, self.data.n_axes).compute_log_density(
                model_draws, {}
            )["mu"]
            log_prior["Sigma"][mask] = compute_inverse_wishart_log_density(
                model_draws, *model.compute_covariance_prior(self.data)
            )
        return log_prior
