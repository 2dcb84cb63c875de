"""Predictives that average class densities over the draws of a sampled posterior."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from scipy.special import chdtrc
from sklearn.utils import gen_batches

from bayesda.distributions.gaussian import (
    GaussianDraws,
    compute_gaussian_log_density,
    compute_predictive_inflation,
    get_covariance_index,
)
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.distributions.student_t_draws import StudentTDraws
from bayesda.plan import ASYMPTOTIC_ROWS_PER_FEATURE, LooPlan, plan_sampled_loo
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive import distant_rows, psis
from bayesda.predictive.averaging import Estimate, average_all_classes, average_in_stages, broadcast_to_rows
from bayesda.predictive.base import LooResult, Predictive, Scorer, center_scores
from bayesda.predictive.conditioned_draws import AffineMaps, compute_conditioned_log_joint, resample_by_row_density
from bayesda.predictive.importance_sampling import ImportanceSampler
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows, map_by_completeness, split_by_completeness
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import BLOCK_SIZE

# PSIS costs K n S, so with more classes it uses half of the draws.
_MAX_CLASSES_FOR_ALL_PSIS_DRAWS = 10


def _split_rows(row_count: int, draws: GaussianDraws) -> list[Array]:
    """Split the row indices into blocks whose distances under all `draws` have a bounded size."""
    block_size = max(16, BLOCK_SIZE // (len(draws) * sum(draws.mean.shape[1:])))
    return np.array_split(np.arange(row_count), -(-row_count // block_size))


@dataclass(frozen=True, eq=False)
class SampledPredictive(Predictive):
    """The draw weights and the leave-one-out method that Gaussian and Student-t classes have in common."""

    posterior: SampledPosterior

    def _compute_log_weights(self) -> Array:
        """Return the log weight (K, S) of each draw in the average of each class, in `monte_carlo.order`."""
        posterior = self.posterior
        if posterior.pi is None:
            return np.zeros((posterior.draws.n_classes, len(posterior.draws)))
        return np.log(posterior.pi[posterior.monte_carlo.order].T)  # E[pi density] is not E[pi] E[density]

    @cached_property
    def _centered_draws(self) -> tuple[GaussianDraws, Array]:
        """Draws centered at E[mu], and the covariance (K,) of a new row about E[mu] as a multiple of Sigma."""
        monte_carlo, location = self.posterior.monte_carlo, self.posterior.mean_location()
        draws, kappa = self.posterior.select_collapsed_draws(monte_carlo.order[: monte_carlo.typicality_draws])
        location_variance = draws.compute_paired_distances(location) / location.shape[1]
        return draws.replace_means(location), (compute_predictive_inflation(kappa) + location_variance).mean(axis=1)

    @property
    def _psis_draw_indices(self) -> Array:
        monte_carlo = self.posterior.monte_carlo
        divisor = 1 if self.posterior.draws.n_classes <= _MAX_CLASSES_FOR_ALL_PSIS_DRAWS else 2
        return monte_carlo.order[: monte_carlo.left_out_draws // divisor]

    def plan_leave_one_out(self, distinct_row_count: int, observation_count: float) -> LooPlan:
        if (prior := self.posterior.prior) is None:
            return LooPlan(shortcut="psis", has_pareto_k=True)
        feature_count = self.posterior.draws.mean.shape[-1]
        return plan_sampled_loo(observation_count, feature_count, is_prior_estimated=prior.is_estimated)

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        if len(self._psis_draw_indices) < psis.MIN_DRAWS:
            in_sample = self.compute_log_likelihood(z, log_pi).log_likelihood
            return LooResult(in_sample, is_reliable=np.zeros(len(z), bool), pareto_k=np.full(len(z), np.inf))
        rows = psis.TrainingRows(z, class_indices, weights)
        result = psis.concatenate_results(self._run_psis(rows, log_pi))
        return replace(result, log_likelihood=result.log_likelihood + self._compute_pooling_correction(rows))

    def _compute_pooling_correction(self, rows: psis.TrainingRows) -> Array | float:
        """Return the effect (K, n) of removing each row from the priors of the other classes, if they borrow it."""
        prior, location = self.posterior.prior, self.posterior.mean_location()
        if prior is None or not (pooling := prior.covariance.get_pooling())[0]:
            return 0.0
        draws, nu = self._centered_draws[0], self.posterior.nu
        densities = draws if nu is None else StudentTDraws(draws, nu[self.posterior.monte_carlo.order[: len(draws)]])
        blocks = map(rows.take, _split_rows(len(rows.codes), draws))
        return np.hstack([psis.compute_pooling_correction(densities, location, *pooling, block) for block in blocks])

    @abstractmethod
    def _run_psis(self, rows: psis.TrainingRows, log_pi: Array) -> list[LooResult]:
        """Return the Pareto-smoothed leave-one-out results of consecutive blocks of `rows`."""


class StudentTPredictive(SampledPredictive):
    """The predictive of Student-t classes. Their densities decay slowly, so a simple average has a low variance."""

    def _select_draws(self, draw_indices: Array) -> StudentTDraws:
        assert self.posterior.nu is not None
        return StudentTDraws(self.posterior.draws.take(draw_indices), self.posterior.nu[draw_indices])

    @cached_property
    def _stage_draws(self) -> list[StudentTDraws]:
        monte_carlo = self.posterior.monte_carlo
        return [self._select_draws(monte_carlo.order[stage]) for stage in monte_carlo.stages]

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        def compute_log_terms(stage: int, k: int, row_indices: Array) -> Array:
            draws = self._stage_draws[stage]
            blocks = _split_rows(len(row_indices), draws.gaussian_draws)
            return np.vstack([draws.compute_log_density(z[row_indices[block]], k)[0] for block in blocks])

        errors_cancel = self.posterior.shared and self._stage_draws[0].nu.shape[1] == 1
        monte_carlo, log_weights = self.posterior.monte_carlo, self._compute_log_weights()
        return average_all_classes(compute_log_terms, monte_carlo, log_weights, log_pi, len(z), precise, errors_cancel)

    def approximate_log_likelihood(self, z: WorkingRows) -> Array:
        """Return the Student-t log density at the posterior means of mu and Sigma, and the median of nu."""
        assert self.posterior.nu is not None
        mean_parameters = GaussianDraws.from_single_draw(
            self.posterior.mean_location(), self.posterior.mean_covariance()
        )
        median_nu = np.median(self.posterior.nu, axis=0, keepdims=True)
        return StudentTDraws(mean_parameters, median_nu).compute_log_density(z)[..., 0]

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        assert self.posterior.nu is not None
        centered_draws, inflation = self._centered_draws
        draws = StudentTDraws(
            centered_draws, self.posterior.nu[self.posterior.monte_carlo.order[: len(centered_draws)]]
        )
        blocks = _split_rows(len(z), centered_draws)
        return np.hstack([draws.compute_tail_probability(z[block], inflation).mean(axis=-1) for block in blocks])

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        return self._select_draws(draw_indices).compute_log_density

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        return make_resampling_scorer(self, log_pi_draws, log_pi, max_draw_count)

    def _run_psis(self, rows: psis.TrainingRows, log_pi: Array) -> list[LooResult]:
        draws = self._select_draws(self._psis_draw_indices)
        blocks = map(rows.take, _split_rows(len(rows.codes), draws.gaussian_draws))
        return [psis.reweight_densities(draws.compute_log_density(block.z), block, log_pi) for block in blocks]


def make_resampling_scorer(predictive: Predictive, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
    """Return a conditional scorer that resamples draws by the density of each row. Draw scores must be normalized."""
    draw_indices = predictive.posterior.monte_carlo.select_interval_draws(max_draw_count)
    score_rows, log_priors = predictive.make_draw_scorer(draw_indices), log_pi_draws[draw_indices].T[:, None]
    return lambda z: center_scores(predictive, z, resample_by_row_density(score_rows(z) + log_priors), log_pi)


class GaussianPredictive(SampledPredictive):
    """The predictive of Gaussian classes. Each row gets the first of three estimators that applies.

    1. A moment-matched Student t, if the posterior is concentrated and the row is close to its probable classes.
    2. Importance sampling (`importance_sampling.py`), if the row is complete and the potential of Sigma is exact.
    3. A simple average over the draws. If the row is incomplete or the sampler imputed training values, it is blended
       with an approximation for distant rows (`distant_rows.py`).
    """

    @cached_property
    def _effective_class_counts(self) -> Array:
        """The number of rows (K,) that the posterior precision of each class mean corresponds to."""
        _, inflation = self._centered_draws  # 1 + 1 / count
        return 1 / (inflation - 1).clip(np.finfo(float).eps)

    def _is_concentrated(self, min_rows_per_feature: float) -> bool:
        """Return whether each covariance has `min_rows_per_feature` degrees of freedom, and no class is small."""
        posterior, monte_carlo = self.posterior, self.posterior.monte_carlo
        if (
            posterior.prior is None
            or not monte_carlo.max_shared_variance
            or len(posterior.draws) < monte_carlo.first_stage_draw_count
        ):
            return False
        if self._effective_class_counts.min() < monte_carlo.min_concentrated_rows:
            return False
        min_df = posterior.moment_matched_distribution.predictive_df.min()
        return bool(min_df >= min_rows_per_feature * posterior.draws.mean.shape[-1])

    @cached_property
    def _max_matched_variance(self) -> float:
        """The variance over draws of the log density of a row below which the t is used. It is 0 if it never is."""
        monte_carlo = self.posterior.monte_carlo
        max_variance = monte_carlo.max_shared_variance if self.posterior.shared else monte_carlo.max_per_class_variance
        return max_variance if self._is_concentrated(monte_carlo.min_concentrated_rows) else 0.0

    def describe_approximations(self) -> list[str]:
        is_augmented, has_potential = self.posterior.is_augmented, self.posterior.potential is not None
        student_t = "A Student-t approximation to the predictive distribution is used for"
        cases = {
            f"{student_t} rows near a class mean.": bool(self._max_matched_variance),
            f"{student_t} rows far from a class.": is_augmented and not has_potential,
            "Very small probabilities and very large likelihood ratios of new rows are computed with an "
            "approximation.": is_augmented and has_potential,
        }
        return [sentence for sentence, applies in cases.items() if applies]

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool | Array = False) -> Estimate:
        """Estimate log p(z | k). `precise` may also be a mask (K, n)."""
        log_pi, precise_mask = broadcast_to_rows(log_pi, len(z)), np.broadcast_to(precise, (len(log_pi), len(z)))
        if precise is True or not self._max_matched_variance:
            return self._average_draws(z, log_pi, precise_mask)
        monte_carlo, row_predictive = (
            self.posterior.monte_carlo,
            self.posterior.moment_matched_distribution.compute_row_predictive(z),
        )
        log_likelihood = row_predictive.compute_log_density()
        log_joint = log_likelihood + log_pi
        is_probable = log_joint > log_joint.max(axis=0) - monte_carlo.max_log_joint_deficit
        is_distant = ~(distant_rows.compute_log_density_variance(row_predictive) < self._max_matched_variance)
        tolerance = np.full(len(z), monte_carlo.probability_tolerance)
        estimate = Estimate(log_likelihood, np.zeros(log_joint.shape), tolerance)
        if len(indices := np.flatnonzero((precise_mask | is_probable & is_distant).any(axis=0))):
            estimate.set_rows(indices, self._average_draws(z[indices], log_pi[:, indices], precise_mask[:, indices]))
        return estimate

    @cached_property
    def _importance_sampler(self) -> ImportanceSampler | None:
        posterior = self.posterior
        if posterior.potential is None:
            return None
        return ImportanceSampler(posterior.potential, posterior.draws, posterior.means, posterior.monte_carlo)

    def _average_draws(self, z: WorkingRows, log_pi: Array, precise: Array) -> Estimate:
        """Estimate log p(z | k) from the draws, by estimator 2 or 3. The other arguments are (K, n)."""
        estimate = Estimate(np.empty(log_pi.shape), np.empty(log_pi.shape), np.empty(len(z)))
        for indices, rows in split_by_completeness(z):
            if isinstance(rows, IncompleteRows) or self.posterior.is_augmented:
                subset = self._compute_blended_average(rows, log_pi[:, indices], precise[:, indices])
            elif self._importance_sampler is None:
                subset = self._compute_simple_average(rows, log_pi[:, indices], precise[:, indices])
            else:
                subset = self._importance_sampler.estimate(rows, log_pi[:, indices], precise[:, indices])
            estimate.set_rows(indices, subset)
        return estimate

    @cached_property
    def _stage_draws(self) -> list[tuple[GaussianDraws, Array]]:
        monte_carlo = self.posterior.monte_carlo
        return [self.posterior.select_collapsed_draws(monte_carlo.order[stage]) for stage in monte_carlo.stages]

    def _compute_log_terms(self, z: WorkingRows, stage: int, k: int, row_indices: Array) -> Array:
        draws, kappa = self._stage_draws[stage]
        inflation = compute_predictive_inflation(kappa[k])
        blocks = (
            draws.compute_observed_terms(z[row_indices[block]], k) for block in _split_rows(len(row_indices), draws)
        )
        return np.vstack([compute_gaussian_log_density(*terms, inflation)[0] for terms in blocks])

    def _compute_simple_average(self, z: WorkingRows, log_pi: Array, precise: Array) -> Estimate:
        monte_carlo, log_weights = self.posterior.monte_carlo, self._compute_log_weights()
        return average_all_classes(
            partial(self._compute_log_terms, z), monte_carlo, log_weights, log_pi, len(z), precise
        )

    def _compute_blended_average(self, z: WorkingRows, log_pi: Array, precise: Array) -> Estimate:
        posterior, monte_carlo = self.posterior, self.posterior.monte_carlo
        row_predictive = posterior.moment_matched_distribution.compute_row_predictive(z)
        average_weight = distant_rows.compute_average_weight(row_predictive, monte_carlo.fallback_variance)
        distant = Estimate(row_predictive.compute_log_density(), np.zeros(log_pi.shape), np.zeros(len(z)))
        is_distant = average_weight < 1
        if len(indices := np.flatnonzero(is_distant.any(axis=0))):
            rows, row_log_pi, subset = z[indices], log_pi[:, indices], distant.take(indices)
            error, _ = distant_rows.compute_matching_error(
                posterior, lambda batch: batch.compute_row_predictive(rows).compute_log_density()
            )
            if (sampler := self._importance_sampler) is None or isinstance(rows, IncompleteRows):
                subset = subset.add_error(error, row_log_pi)
            else:
                importance = sampler.estimate(rows, row_log_pi, (precise & is_distant)[:, indices])
                potential_error, _ = distant_rows.compute_batch_error(
                    sampler.compute_batch_exponents(rows), posterior.shared
                )
                subset = distant_rows.replace_unstable_estimates(
                    importance, potential_error, subset.log_likelihood, error, row_log_pi
                )
            distant.set_rows(indices, subset)
        average = average_in_stages(
            partial(self._compute_log_terms, z),
            monte_carlo,
            log_weights=self._compute_log_weights(),
            approximation=distant.log_likelihood,
            needs_draws=average_weight > 0,
            precise=precise,
            log_pi=log_pi,
        )
        return distant_rows.blend_estimates(average, distant, average_weight, log_pi)

    def approximate_log_likelihood(self, z: WorkingRows) -> Array:
        return self.posterior.moment_matched_distribution.compute_row_predictive(z).compute_log_density()

    def compute_delta_error(self, space: FeatureSpace, z: WorkingRows) -> Array:
        """Return the standard error of the mean over draws of log Normal(x | 0, Sigma), or 0 for QDA."""
        if not self.posterior.shared:
            return np.zeros(len(z))
        draws = self._centered_draws[0].center_at_point(space.score_origin)
        log_densities = (draws.compute_log_density(z[block])[0] for block in _split_rows(len(z), draws))
        log_det = self.posterior.draws.log_det[0]
        error_per_sd = self.posterior.monte_carlo.compute_standard_error(log_det) / max(
            log_det.std(), np.finfo(float).tiny
        )
        return np.concatenate([log_density.std(axis=1) for log_density in log_densities]) * error_per_sd

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        """Average over draws of Sigma the chi-squared tail probability of the distance from E[mu]."""
        draws, inflation = self._centered_draws
        probabilities = []
        for block in _split_rows(len(z), draws):
            distances, _, p = draws.compute_observed_terms(z[block])
            probabilities.append(np.where(p, chdtrc(p, distances / inflation[:, None, None]), 1).mean(axis=-1))
        return np.hstack(probabilities)

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        return self.posterior.draws.take(draw_indices).compute_scores

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        posterior, sampler = self.posterior, self._importance_sampler
        if posterior.is_augmented and sampler is None:
            return super().make_conditional_scorer(log_pi_draws, log_pi, max_draw_count)
        monte_carlo = posterior.monte_carlo
        indices = (
            monte_carlo.select_interval_draws(max_draw_count) if sampler is None else monte_carlo.order[:max_draw_count]
        )
        draws, means = posterior.draws.take(indices), posterior.means.take(indices)

        def propose_maps(z: Array, k: int) -> tuple[AffineMaps, Array]:
            """Return the affine map of the draws for each row in class `k`, and the log importance weights (n, S)."""
            if sampler is not None:
                maps = sampler.optimize_maps(z, k)[0]
                return maps, sampler.compute_log_weights(maps, k, len(draws))
            distances = draws.replace_means(means.location).compute_class_distances(z, k)
            log_det, inflation = (
                draws.log_det[get_covariance_index(k, draws.n_groups)],
                compute_predictive_inflation(means.kappa),
            )
            return AffineMaps.identity(z.shape), compute_gaussian_log_density(
                distances, log_det, z.shape[1], inflation[:, k]
            )

        def score_complete_rows(z: Array) -> Array:
            log_proba = log_softmax(self.compute_log_likelihood(z, log_pi).log_likelihood + log_pi[:, None])
            maps = [AffineMaps.identity(z.shape) for _ in log_pi]
            log_weights = np.zeros((*log_proba.shape, len(draws)))
            is_possible = log_proba > -np.log(100 * len(draws))  # no draw is assigned to a less probable class
            for k in np.flatnonzero(is_possible.any(axis=1)).tolist():
                class_maps, log_weights[k, is_possible[k]] = propose_maps(z[is_possible[k]], k)
                maps[k].set_rows(is_possible[k], class_maps)
            basis = None if sampler is None else sampler.potential.basis
            return compute_conditioned_log_joint(
                z, draws, means, log_pi_draws[indices].T, maps, log_weights, log_proba, basis
            )

        get_default_scorer = cache(partial(super().make_conditional_scorer, log_pi_draws, log_pi, len(indices)))
        return lambda z: map_by_completeness(z, score_complete_rows, lambda rows: get_default_scorer()(rows))

    @cached_property
    def _conjugate_approximation(self) -> NormalInverseWishart:
        """A conjugate posterior with the same means, covariances and effective row counts."""
        covariance = self.posterior.mean_covariance()
        row_counts = self.posterior.moment_matched_distribution.n_obs[: len(covariance)]
        return NormalInverseWishart.from_scatter(
            covariance * row_counts[:, None, None],
            location=self.posterior.mean_location(),
            kappa=self._effective_class_counts,
            target=np.ones(covariance.shape[:2]),
            n_obs=row_counts,
            n_features=covariance.shape[-1],
        )

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        """Use PSIS or, for a concentrated posterior, downdate all but the influential rows."""
        if not self._is_concentrated(ASYMPTOTIC_ROWS_PER_FEATURE):
            return super().leave_one_out(z, class_indices, weights, log_pi)
        downdated = self._conjugate_approximation.downdate(z, class_indices, weights)
        influence = weights**2 * distant_rows.compute_log_density_variance(downdated)[class_indices, np.arange(len(z))]
        needs_psis = ~(influence < self._max_matched_variance)
        pareto_k = np.full(len(z), np.nan)
        correction = self._compute_pooling_correction(psis.TrainingRows(z, class_indices, weights))
        result = LooResult(
            downdated.compute_log_density() + correction, np.ones(len(z), bool), pareto_k, is_downdated=~needs_psis
        )
        if needs_psis.any():
            reweighted = super().leave_one_out(z[needs_psis], class_indices[needs_psis], weights[needs_psis], log_pi)
            result.log_likelihood[:, needs_psis] = reweighted.log_likelihood
            result.is_reliable[needs_psis], pareto_k[needs_psis] = reweighted.is_reliable, reweighted.pareto_k
        return result

    @cached_property
    def _psis_draws(self) -> tuple[GaussianDraws, Array]:
        return self.posterior.select_collapsed_draws(self._psis_draw_indices)

    def _run_psis(self, rows: psis.TrainingRows, log_pi: Array) -> list[LooResult]:
        draws, kappa = self._psis_draws
        if self.posterior.shared or self.posterior.prior is None:  # a user-defined prior may couple the classes
            blocks = map(rows.take, _split_rows(len(rows.codes), draws))
            return [psis.reweight_all_classes(draws, kappa, block, log_pi) for block in blocks]

        def score_rows(z: Array, precise: bool | Array) -> Array:
            return self.compute_log_likelihood(z, log_pi, precise=precise).log_likelihood

        blocks = map(rows.take, gen_batches(len(rows.codes), max(BLOCK_SIZE // len(draws), 1)))
        return [psis.reweight_true_class(draws, kappa, block, log_pi, score_rows) for block in blocks]
