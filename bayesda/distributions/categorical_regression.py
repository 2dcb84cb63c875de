"""The score term of a row's categorical features, with indicator columns u, given its class k and numeric features x.

In the general location model, u is discrete and x given u is Gaussian, with a mean that is linear in u:

    log p(x, u | k) = log p(x | k) + log P(u | k) + log[p(x | u, k) / p(x | k)]

The first term is the model of the numeric features, and the second is in `levels.py`. The third is the dependence of x
on u, which is estimated in `empirical_bayes/categorical_effects.py` and then held fixed. It is shared by the classes,
so the categorical features enter every score linearly. It equals log[Normal(u | x, k) / Normal(u | k)] under the
Gaussian with the means and covariance of the full rows, which also marginalizes missing values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.levels import LevelDistribution
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows, restore_nan, wrap_missing_values
from bayesda.utils.arrays import MIN_PROBABILITY, Array


@dataclass(frozen=True, kw_only=True)
class IndicatorMoments:
    """The linear regression of m indicator columns on p numeric features, in the working space.

    u has the mean `effects` (K, m) + `slopes` (m, p) x, and the covariance `residual` (m, m).
    """

    layout: FeatureLayout
    slopes: Array
    residual: Array
    effects: Array

    @cached_property
    def residual_factor(self) -> Array:
        """Return the Cholesky factor of `residual`."""
        return np.linalg.cholesky(self.residual)

    def join_means(self, numeric_means: Array, effects: Array) -> Array:
        """Return the means (..., q) of full rows, from `numeric_means` (..., p) and `effects` (..., m)."""
        numeric_means = numeric_means[..., : len(self.layout.numeric_indices)]
        means = np.empty((*numeric_means.shape[:-1], len(self.layout.category_indices)))
        means[..., self.layout.numeric_indices] = numeric_means
        means[..., self.layout.indicator_indices] = effects + numeric_means @ self.slopes.T
        return means

    def compute_sample_effects(self, sample_means: Array) -> Array:
        """Return the `effects` (K, m) that fit the `sample_means` (K, q) of full rows without shrinkage.

        Imputation uses these. Under shrunk effects, it would attribute a chance excess of a level to the missing x.
        """
        numeric_means = sample_means[:, self.layout.numeric_indices]
        return sample_means[:, self.layout.indicator_indices] - numeric_means @ self.slopes.T

    def join_draws(self, numeric_draws: GaussianDraws, effects: Array) -> GaussianDraws:
        """Return Gaussians with the moments of full rows, from `numeric_draws` and `effects` (S, K, m) or (K, m)."""
        p, q = len(self.layout.numeric_indices), len(self.layout.category_indices)
        factor = np.zeros((*numeric_draws.factor.shape[:2], q, q))
        factor[..., self.layout.numeric_indices, :p] = numeric_draws.factor[..., :p, :p]
        factor[..., self.layout.indicator_indices, :p] = self.slopes @ numeric_draws.factor[..., :p, :p]
        factor[..., self.layout.indicator_indices, p:] = self.residual_factor
        means = self.join_means(numeric_draws.mean, effects)
        return GaussianDraws(means, factor, numeric_draws.null_log_det, numeric_draws.null_distance)


@dataclass(frozen=True, kw_only=True)
class DiscreteRegression(IndicatorMoments):
    """The model of the categorical features. Its parameters, `level_effect`, are the log odds (K, m) of the levels.

    Attributes
    ----------
    center, scale
        (m,): a 0/1 indicator is `center` + `scale` z.
    numeric_means, numeric_covariance
        (K, p) and (p, p): the moments of the numeric features in the estimated dependence.
    """

    levels: LevelDistribution
    center: Array
    scale: Array
    numeric_means: Array
    numeric_covariance: Array

    def draw_parameters(self, draw_count: int, rng: np.random.Generator, *, prior: bool = False) -> Array:
        """Draw `level_effect` (S, K, m) from its posterior or, if `prior` is true, its prior."""
        return self.levels.draw_log_odds(draw_count, rng, prior=prior)

    @cached_property
    def _feature_factor(self) -> Array:
        """The Cholesky factor (m, m) of the covariance of the 0/1 indicators if the features were independent."""
        return np.linalg.cholesky(self.levels.covariance * self.levels.coding.is_same_feature)

    @cached_property
    def error_map(self) -> Array:
        """The matrix (m, m) that gives errors in the features' probabilities the correlations of `residual`."""
        return np.linalg.solve(self._feature_factor.T, self.residual_factor.T)

    def _convert_to_probabilities(self, parameters: Array) -> Array:
        coding = self.levels.coding
        reference_weights = np.ones((*parameters.shape[:-1], coding.membership.shape[1]))
        odds = np.exp(parameters.clip(max=np.log(np.finfo(float).max) / 2))
        return coding.normalize(np.concatenate([odds, reference_weights], axis=-1))

    def convert_to_effects(self, parameters: Array) -> Array:
        """Return the `effects` (S, K, m) under draws of `level_effect`."""
        changes = self._convert_to_probabilities(parameters) - self.levels.probabilities
        return self.effects + changes[..., : len(self.residual)] @ self.error_map

    def compute_level_correction(self, z: WorkingRows, parameters: Array) -> Array:
        """Return sum_j log P(u_j | k) - log Normal(u | k), (K, n, S), under draws (S, K, m) of `level_effect`.

        Added to the Gaussian log density of the rows `z`, it gives the likelihood of the parameters.
        """
        indicators, coding = self.layout.select_indicators(z), self.levels.coding
        is_observed = ~np.isnan(indicators)
        levels = coding.append_reference_levels(np.nan_to_num(self.center + self.scale * indicators))
        levels *= np.c_[is_observed, is_observed @ coding.membership[: len(self.residual)] > 0]
        log_probabilities = np.log(self._convert_to_probabilities(parameters).clip(MIN_PROBABILITY))
        gaussian = self.indicator_gaussians.compute_log_density(wrap_missing_values(indicators))
        return levels @ log_probabilities.transpose(1, 2, 0) - gaussian

    @cached_property
    def _numeric_gaussians(self) -> GaussianDraws:
        return GaussianDraws.from_single_draw(self.numeric_means, self.numeric_covariance[None])

    @cached_property
    def _joint_gaussians(self) -> GaussianDraws:
        return self.join_draws(self._numeric_gaussians, self.effects)

    @cached_property
    def indicator_gaussians(self) -> GaussianDraws:
        """Normal(u | k), which the levels' probabilities replace in the Gaussian density of a full row."""
        means = self._joint_gaussians.mean[0][:, self.layout.indicator_indices]
        return GaussianDraws.from_single_draw(means, self.levels.covariance[None] / np.outer(self.scale, self.scale))

    def __call__(self, z: WorkingRows) -> Array:
        """Return the score term (K, n) of the rows `z`."""
        indicators = self.layout.select_indicators(z)
        term = self.levels.compute_log_probability(self.center + self.scale * indicators)
        if not len(self.layout.numeric_indices):
            return term
        dependence = (
            self._joint_gaussians.compute_log_density(z)
            - self._numeric_gaussians.compute_log_density(self.layout.select_numeric_features(z))
            - self.indicator_gaussians.compute_log_density(wrap_missing_values(indicators))
        )
        return term + dependence[..., 0]

    def compute_independent_term(self, z: WorkingRows) -> Array:
        """Return the score term (K, n) that the rows `z` would have if all features were independent in each class."""
        indicators, coding = self.center + self.scale * self.layout.select_indicators(z), self.levels.coding
        is_feature_observed = ~np.isnan(indicators) @ coding.membership[: len(self.residual)] > 0
        log_reference_probabilities = np.log(self.levels.probabilities[:, len(self.residual) :])
        return self.levels.log_odds @ np.nan_to_num(indicators).T + log_reference_probabilities @ is_feature_observed.T

    def compute_effect_gain(self, z: WorkingRows, parameters: Array) -> Array:
        """Return the first-order change (K, n, S) in the score term under draws (S, K, m) of `level_effect`."""
        shifts = (parameters - self.levels.log_odds) @ self._feature_factor @ self.residual_factor.T
        numeric_shifts = np.zeros((*shifts.shape[:2], len(self.layout.numeric_indices)))
        return self._joint_gaussians.compute_mean_shift_gain(z, self.join_means(numeric_shifts, shifts))

    def compute_tail_probability(self, z: WorkingRows, numeric_tail: Array) -> Array:
        """Combine the tail probabilities `numeric_tail` (K, n) of the numeric features with the levels of `z`."""
        indicators = self.center + self.scale * self.layout.select_indicators(z)
        is_unseen = np.zeros(indicators.shape, bool)
        numeric_counts = np.full(len(z), len(self.layout.numeric_features))
        if isinstance(z, IncompleteRows):
            numeric_counts -= z.is_missing[:, self.layout.numeric_features].sum(axis=1)
            is_unseen = is_unseen if z.is_unseen is None else z.is_unseen[:, self.layout.indicator_features]
        return self.levels.compute_tail_probability(indicators, is_unseen, numeric_tail, numeric_counts)


@dataclass(frozen=True, kw_only=True)
class GaussianRegression(IndicatorMoments):
    """The model of files up to format version 7, where u | x, k is Gaussian and `level_effect` is `effects`.

    Attributes
    ----------
    prior_center, prior_covariance, effect_covariance
        (m,), (m, m) and (K, m, m): the normal prior of the effects, and their posterior covariance.
    max_extrapolation_sd
        Numeric features are clipped to this many sd beyond the range of the class means.
    """

    prior_center: Array
    prior_covariance: Array
    effect_covariance: Array
    max_extrapolation_sd: float

    def draw_parameters(self, draw_count: int, rng: np.random.Generator, *, prior: bool = False) -> Array:
        """Draw `level_effect` (S, K, m) from its posterior or, if `prior` is true, its prior."""
        noise = rng.standard_normal((len(self.effects), draw_count, len(self.residual)))
        factor = np.linalg.cholesky(self.prior_covariance if prior else self.effect_covariance)
        return (noise @ factor.mT).swapaxes(0, 1) + (self.prior_center if prior else self.effects)

    def convert_to_effects(self, parameters: Array) -> Array:
        """Return the draws of `level_effect` unchanged."""
        return parameters


type CategoricalRegression = DiscreteRegression | GaussianRegression


@dataclass(frozen=True)
class GaussianTerm:
    """log p(u | x, k) of a `GaussianRegression`. Missing x are marginalized under the one draw in `numeric_draws`."""

    regression: GaussianRegression
    numeric_draws: GaussianDraws

    @property
    def layout(self) -> FeatureLayout:
        """The layout of the regression."""
        return self.regression.layout

    @cached_property
    def _joint_draws(self) -> GaussianDraws:
        return self.regression.join_draws(self.numeric_draws, self.regression.effects)

    def _clip_numeric_features(self, z: WorkingRows) -> WorkingRows:
        numeric_indices, margin = self.regression.layout.numeric_indices, self.regression.max_extrapolation_sd
        means, rows = self.numeric_draws.mean[0, :, : len(numeric_indices)], restore_nan(z).copy()
        rows[:, numeric_indices] = rows[:, numeric_indices].clip(means.min(axis=0) - margin, means.max(axis=0) + margin)
        return wrap_missing_values(rows)

    def __call__(self, z: WorkingRows) -> Array:
        """Return log p(u | x, k) for the rows `z`, shaped (K, n)."""
        z = self._clip_numeric_features(z)
        return (
            self._joint_draws.compute_log_density(z)
            - self.numeric_draws.compute_log_density(self.regression.layout.select_numeric_features(z))
        )[..., 0]

    def compute_effect_gain(self, z: WorkingRows, effects: Array) -> Array:
        """Return the first-order change (K, n, S) in the log likelihood under other `effects` (S, K, m)."""
        numeric_shifts = np.zeros((*effects.shape[:2], self.numeric_draws.mean.shape[-1]))
        return self._joint_draws.compute_mean_shift_gain(
            self._clip_numeric_features(z),
            self.regression.join_means(numeric_shifts, effects - self.regression.effects),
        )
