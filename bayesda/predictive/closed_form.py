"""Student-t predictives in closed form."""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.gaussian import compute_predictive_inflation
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart, RowPredictiveParameters
from bayesda.distributions.student_t import StudentTDensity
from bayesda.distributions.student_t_draws import StudentTDraws
from bayesda.plan import LooPlan, plan_conjugate_loo
from bayesda.posterior.conjugate import ConjugatePosterior
from bayesda.posterior.parameters import ParameterPosterior, StudentTCorrection
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive.averaging import Estimate
from bayesda.predictive.base import LooResult, Predictive, Scorer
from bayesda.predictive.conditioned_draws import AffineMaps, compute_conditioned_log_joint, shift_to_mean_probability
from bayesda.predictive.distant_rows import compute_matching_error
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows, map_by_completeness
from bayesda.utils.arrays import Array, log_softmax


@dataclass(frozen=True, eq=False)
class ConjugatePredictive(Predictive):
    """The exact predictive of a normal-inverse-Wishart posterior."""

    posterior: ConjugatePosterior

    @cached_property
    def _student_t(self) -> StudentTDensity:
        return self.posterior.distribution.compute_predictive()

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        if isinstance(z, IncompleteRows):
            return Estimate(self.posterior.distribution.compute_row_predictive(z).compute_log_density())
        return Estimate(self._student_t.logpdf(self.posterior.distribution.compute_distances(z)))

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        return self.posterior.distribution.compute_row_predictive(z).compute_tail_probability()

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        distribution, draws = self.posterior.distribution, self.posterior.draws.take(draw_indices)
        if not distribution.n_null_dims:
            return draws.compute_scores
        # In thousands of dimensions, the Gaussian of one draw is far from the predictive.
        return lambda z: distribution.draw_scores_about(
            distribution.compute_row_predictive(z).compute_log_density(), self._student_t, draws, z
        )

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        """Condition each draw on a row by scaling it along d, the offset of the row, by sqrt(1 + d' Psi^-1 d).

        That adds d d' to Psi. The added degree of freedom gives the importance weights |Sigma|^(-1/2).
        """
        posterior, distribution = self.posterior, self.posterior.distribution
        draw_indices = posterior.monte_carlo.order[:max_draw_count]
        draws = posterior.shift_means(posterior.exact_draws.take(draw_indices))
        means = ConditionalMeans.from_location(distribution.location[None], distribution.kappa[None]).take(draw_indices)
        log_det = draws.log_det if draws.null_log_det is None else draws.log_det + draws.null_log_det.T
        has_center_shifts = posterior.draw_center_shifts(1) is not None  # they bias the mean probability
        inverse_scale = distribution.mean_precision() / distribution.wishart_df[:, None, None]

        def score_complete_rows(z: Array) -> Array:
            inflation = compute_predictive_inflation(distribution.kappa)
            d = (z - distribution.location[:, None]) / np.sqrt(inflation)[:, None, None]
            u = d @ inverse_scale
            distances = np.vecdot(d, u)
            u /= np.maximum(distances, np.finfo(float).tiny)[..., None]
            maps = [AffineMaps(*terms, np.ones_like(z)) for terms in zip(d, u, np.sqrt(1 + distances), strict=True)]
            log_proba = log_softmax(self.compute_log_likelihood(z, log_pi).log_likelihood + log_pi[:, None])
            log_weights = np.broadcast_to(-log_det[:, None] / 2, (*log_proba.shape, len(draws)))
            scores = compute_conditioned_log_joint(
                z, draws, means, log_pi_draws[draw_indices].T, maps, log_weights, log_proba
            )
            return shift_to_mean_probability(scores, log_proba) if has_center_shifts else scores

        get_default_scorer = cache(partial(super().make_conditional_scorer, log_pi_draws, log_pi, max_draw_count))
        return lambda z: map_by_completeness(z, score_complete_rows, lambda rows: get_default_scorer()(rows))

    def plan_leave_one_out(self, distinct_row_count: int, observation_count: float) -> LooPlan:
        distribution = self.posterior.distribution
        class_count, axis_count = distribution.location.shape
        return plan_conjugate_loo(
            distinct_row_count,
            observation_count,
            distribution.n_features,
            refit_flops=class_count * axis_count**3,
            is_prior_estimated=self.posterior.require_prior().is_estimated,
            has_estimated_centers=bool(self.posterior.require_prior().means.center_errors),
        )

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        pooling = self.posterior.require_prior().covariance.get_pooling()[0]
        downdated = self.posterior.distribution.downdate(z, class_indices, weights, pooling)
        log_likelihood = downdated.compute_log_density()
        is_proper = downdated.predictive_df.min(axis=0) > 0
        return LooResult(log_likelihood, is_reliable=is_proper & np.isfinite(log_likelihood).all(axis=0))


@dataclass(frozen=True, eq=False)
class CorrectedStudentTPredictive(Predictive):
    """The approximate predictive of Student-t classes whose row weights were estimated by EM.

    It is a t with 1 / df = 1 / nu + 1 / df_0, where df_0 is that of the Gaussian predictive. That approximately
    matches the variance of the product of the two scale mixtures.
    """

    posterior: ParameterPosterior
    correction: StudentTCorrection

    def _compute_row_predictive(
        self, z: WorkingRows, distribution: NormalInverseWishart | None = None
    ) -> RowPredictiveParameters:
        row_predictive = (distribution or self.correction.distribution).compute_row_predictive(z)
        return row_predictive.replace_df(1 / (1 / self.correction.nu_estimate + 1 / row_predictive.predictive_df))

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        log_likelihood = self._compute_row_predictive(z).compute_log_density()
        if not precise or (errors := self._compute_errors(z)) is None:
            return Estimate(log_likelihood)
        return Estimate(log_likelihood, np.zeros_like(log_likelihood), np.zeros(len(z))).add_error(errors[0], log_pi)

    def _compute_errors(self, z: WorkingRows) -> tuple[Array, Array] | None:
        """Return the result of `compute_matching_error`, or None if the Gaussian posterior was not sampled."""
        if not isinstance(base := self.posterior.base, SampledPosterior):
            return None
        return compute_matching_error(base, lambda batch: self._compute_row_predictive(z, batch).compute_log_density())

    def compute_delta_error(self, space: FeatureSpace, z: WorkingRows) -> Array:
        return np.zeros(len(z)) if (errors := self._compute_errors(z)) is None else errors[1]

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        return self._compute_row_predictive(z).compute_tail_probability()

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        draws = self.posterior.draws.take(draw_indices)
        return StudentTDraws(draws, self.correction.nu_draws[draw_indices]).compute_log_density
