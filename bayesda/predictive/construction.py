"""Build the predictive of a posterior, with the score terms of categorical features and missing training values."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.distributions.categorical_regression import DiscreteRegression, GaussianTerm
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.student_t_draws import StudentTDraws
from bayesda.posterior.conjugate import ConjugatePosterior
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive.averaging import Estimate
from bayesda.predictive.base import LooResult, Predictive, Scorer, center_scores
from bayesda.predictive.closed_form import ConjugatePredictive, CorrectedStudentTPredictive
from bayesda.predictive.sampled import GaussianPredictive, StudentTPredictive
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.utils.arrays import Array


def build_predictive(posterior: ParameterPosterior) -> Predictive:
    """Return the predictive of a conjugate or sampled `posterior`, without its `missing_value_correction`."""
    base = posterior.base
    if posterior.missing_value_correction is not None:
        posterior = replace(posterior, missing_value_correction=None)
    if posterior.categorical_regression is not None:
        return CategoricalPredictive(posterior, build_predictive(replace(posterior, categorical_regression=None)))
    if posterior.student_t_correction is not None:
        return CorrectedStudentTPredictive(posterior, posterior.student_t_correction)
    if isinstance(base, ConjugatePosterior):
        return ConjugatePredictive(base)
    assert isinstance(base, SampledPosterior)
    return GaussianPredictive(base) if base.nu is None else StudentTPredictive(base)


@dataclass(frozen=True, eq=False)
class CategoricalPredictive(Predictive):
    """The sum of log p(x | k) from the `numeric` predictive and the score term of the categorical features."""

    posterior: ParameterPosterior
    numeric: Predictive

    @cached_property
    def _term(self) -> DiscreteRegression | GaussianTerm:
        base, regression = self.posterior.base, self.posterior.categorical_regression
        assert regression is not None
        if isinstance(regression, DiscreteRegression):
            return regression
        return GaussianTerm(regression, GaussianDraws.from_single_draw(base.mean_location(), base.mean_covariance()))

    @property
    def _layout(self) -> FeatureLayout:
        return self._term.layout

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        term = self._term(z)
        log_pi = log_pi.reshape(len(log_pi), -1) + term
        estimate = self.numeric.compute_log_likelihood(self._layout.select_numeric_features(z), log_pi, precise=precise)
        return replace(estimate, log_likelihood=estimate.log_likelihood + term)

    def approximate_log_likelihood(self, z: WorkingRows) -> Array:
        return self.numeric.approximate_log_likelihood(self._layout.select_numeric_features(z)) + self._term(z)

    def describe_approximations(self) -> list[str]:
        return self.numeric.describe_approximations()

    def compute_delta_error(self, space: FeatureSpace, z: WorkingRows) -> Array:
        """Return the error of the numeric features. The slopes and residual of the regression are not sampled."""
        return self.numeric.compute_delta_error(
            self._layout.select_numeric_space(space), self._layout.select_numeric_features(z)
        )

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        """Return the tail probability of the numeric features, to which `typicality` adds the levels."""
        return self.numeric.compute_tail_probability(self._layout.select_numeric_features(z))

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        if isinstance(self._term, GaussianTerm):
            return _make_parameter_scorer(self.posterior, draw_indices)
        return _add_categorical_term(self.posterior, self.numeric.make_draw_scorer(draw_indices), draw_indices)

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        """Add the categorical term, under draws of its effects, to the conditional scores of the numeric features."""
        score_numeric_features = self.numeric.make_conditional_scorer(log_pi_draws, log_pi, max_draw_count)

        def score_rows(z: WorkingRows) -> Array:
            scores = score_numeric_features(self._layout.select_numeric_features(z))
            effects = self.posterior.effect_draws[self.posterior.monte_carlo.order[: scores.shape[-1]]]
            scores += self._term(z)[..., None] + self._term.compute_effect_gain(z, effects)
            return center_scores(self, z, scores, log_pi)

        return score_rows

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        """Remove each row from the numeric posterior only. That is biased, so `plan_leave_one_out` refits."""
        result = self.numeric.leave_one_out(z[:, self._layout.numeric_indices], class_indices, weights, log_pi)
        return replace(result, log_likelihood=result.log_likelihood + self._term(z))


def select_class_densities(posterior: ParameterPosterior, draw_indices: Array) -> GaussianDraws | StudentTDraws:
    """Return the Gaussian or Student-t class densities of all features under the selected draws."""
    draws = posterior.draws.take(draw_indices)
    if posterior.nu is None:
        return draws
    layout = None if posterior.categorical_regression is None else posterior.categorical_regression.layout
    return StudentTDraws(draws, posterior.nu[draw_indices], layout)


def _add_categorical_term(posterior: ParameterPosterior, score_numeric_features: Scorer, draw_indices: Array) -> Scorer:
    regression, parameters = posterior.categorical_regression, posterior.effect_draws[draw_indices]
    assert isinstance(regression, DiscreteRegression)
    return lambda z: (
        score_numeric_features(regression.layout.select_numeric_features(z))
        + regression(z)[..., None]
        + regression.compute_effect_gain(z, parameters)
    )


def make_log_density_scorer(
    posterior: ParameterPosterior, draw_indices: Array, standardized: StandardizedStatistics | None
) -> Scorer:
    """Return a function from rows to log p(z | k, draw), (K, n, S). Levels have probabilities, and not densities.

    As in fitting, a row with a missing numeric value uses the level effects of the `standardized` sample.
    """
    if not isinstance(regression := posterior.categorical_regression, DiscreteRegression):
        return select_class_densities(posterior, draw_indices).compute_log_density
    assert standardized is not None
    draws, numeric_indices = posterior.draws.take(draw_indices), regression.layout.numeric_indices
    numeric_draws = GaussianDraws(draws.mean[..., numeric_indices], draws.factor[..., numeric_indices, :])

    def build_densities(effects: Array) -> GaussianDraws | StudentTDraws:
        joined = regression.join_draws(numeric_draws, effects)
        return joined if posterior.nu is None else StudentTDraws(joined, posterior.nu[draw_indices], regression.layout)

    complete_densities = build_densities(regression.effects)
    incomplete_densities = build_densities(regression.compute_sample_effects(standardized.means))
    parameters, numeric_features = posterior.effect_draws[draw_indices], regression.layout.numeric_features

    def compute_log_density(z: WorkingRows) -> Array:
        log_density = complete_densities.compute_log_density(z)
        if isinstance(z, IncompleteRows) and (is_incomplete := z.is_missing[:, numeric_features].any(axis=1)).any():
            log_density[:, is_incomplete] = incomplete_densities.compute_log_density(z[is_incomplete])
        return log_density + regression.compute_level_correction(z, parameters)

    return compute_log_density


def _make_parameter_scorer(posterior: ParameterPosterior, draw_indices: Array) -> Scorer:
    densities = select_class_densities(posterior, draw_indices)
    return densities.compute_scores if isinstance(densities, GaussianDraws) else densities.compute_log_density


def make_row_weight_function(posterior: ParameterPosterior) -> Scorer:
    """Return a function from rows to their mean Student-t weights (K, n) in each class, or 1 for Gaussian classes."""
    if posterior.nu is None:
        return lambda z: np.ones((len(posterior.mean_location()), len(z)))
    monte_carlo = posterior.monte_carlo
    densities = select_class_densities(posterior, monte_carlo.order[: monte_carlo.typicality_draws])
    assert isinstance(densities, StudentTDraws)
    return lambda z: densities.compute_row_weights(z).mean(axis=-1)


def _add_missing_value_term(posterior: ParameterPosterior, score_rows: Scorer) -> Scorer:
    """Add to `score_rows` the first-order effect of the mean shifts of `posterior.missing_value_correction`."""
    if (correction := posterior.missing_value_correction) is None or posterior.base.n_null_dims:
        return score_rows
    mean_parameters = GaussianDraws.from_single_draw(posterior.mean_location(), posterior.mean_covariance())
    compute_row_weights = make_row_weight_function(posterior)

    def compute_corrected_scores(z: WorkingRows) -> Array:
        scores = score_rows(z)
        shifts = correction.draw_mean_shifts(scores.shape[-1], posterior.monte_carlo)
        return scores + compute_row_weights(z)[..., None] * mean_parameters.compute_mean_shift_gain(z, shifts)

    return compute_corrected_scores


def make_corrected_draw_scorer(posterior: ParameterPosterior, predictive: Predictive, draw_indices: Array) -> Scorer:
    """Return `predictive.make_draw_scorer`, with the variance of any `posterior.missing_value_correction`."""
    is_gaussian = not isinstance(posterior.categorical_regression, DiscreteRegression)
    if (
        posterior.missing_value_correction is not None
        and posterior.shared
        and is_gaussian
        and not posterior.base.n_null_dims
    ):
        # `delta.map_draws_to_linear_scores` needs the corrected draws.
        return _make_parameter_scorer(posterior, draw_indices)
    return _add_missing_value_term(posterior, predictive.make_draw_scorer(draw_indices))


def make_corrected_conditional_scorer(
    posterior: ParameterPosterior, predictive: Predictive, log_pi_draws: Array, log_pi: Array, max_draw_count: int
) -> Scorer:
    """Return `predictive.make_conditional_scorer`, with the variance of any `posterior.missing_value_correction`."""
    score_rows = predictive.make_conditional_scorer(log_pi_draws, log_pi, max_draw_count)
    if posterior.missing_value_correction is None:
        return score_rows
    compute_corrected_scores = _add_missing_value_term(posterior, score_rows)
    return lambda z: center_scores(predictive, z, compute_corrected_scores(z), log_pi)
