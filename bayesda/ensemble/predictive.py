"""The predictive of BayesianRDA: a weighted mixture of the class probabilities of calibrated members."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.ensemble.descriptive_models import AveragedPosterior, assign_draws
from bayesda.ensemble.members import Member, MemberBatch, MemberPredictive, PowerTransform, group_members
from bayesda.ensemble.score_terms import ScoreTerms
from bayesda.ensemble.summary import EnsembleSummary
from bayesda.posterior.base import validate_draw_memory
from bayesda.predictive import delta
from bayesda.predictive.averaging import Estimate
from bayesda.predictive.base import Predictive, Scorer
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows, restore_nan
from bayesda.utils.arrays import Array, log_softmax

# The compiled mixture clips each member at -700, which does not affect a log probability above this.
_MIN_COMPILED_LOG_PROBABILITY = -640


@dataclass(frozen=True, eq=False, kw_only=True)
class EnsemblePredictive(Predictive):
    """p(k | z) = sum_m weight_m p_m(k | z). A draw of the scores selects a member by weight, then its parameters.

    Attributes
    ----------
    posterior
        The posterior that reports describe. The members are selected for prediction, and do not depend on it.
    members
        Members that differ only in shrinkage and tails are adjacent, and share their arrays.
    score_terms
        The score terms of categorical features and of missingness. The other fields cover the numeric features.
    mean_observed_count
        The mean number of observed features per training row. The estimated intercepts of a row with fewer are
        scaled down in proportion, so that an empty row gets the class proportions.
    outlier_bounds
        (2, q), or None: outlier bounds. A row with exactly one value outside them gets the mean of its probabilities
        with and without that value.
    power_transform
        The power transform. None unless a member has `is_transformed` set.
    log_training_proportions
        (K,): the log class proportions in training. Subtracting them converts log probabilities to log likelihoods.
    class_densities
        The closed-form QDA that gives the tail probabilities.
    """

    posterior: AveragedPosterior
    members: tuple[Member, ...]
    score_terms: ScoreTerms
    mean_observed_count: float
    outlier_bounds: Array | None
    power_transform: PowerTransform | None
    log_training_proportions: Array
    class_densities: NormalInverseWishart

    @cached_property
    def _weights(self) -> Array:
        return np.array([member.weight for member in self.members])

    @cached_property
    def _batches(self) -> list[MemberBatch[MemberPredictive]]:
        return group_members(self.members)

    def _compute_features(self, z: WorkingRows) -> dict[bool, WorkingRows]:
        """Return the numeric features of `z` for each value of `Member.is_transformed`."""
        x = self.score_terms.select_numeric_features(z)
        return {False: x} if self.power_transform is None else {False: x, True: self.power_transform.apply(x)}

    def _compute_member_scores(self, z: WorkingRows, features: dict[bool, WorkingRows]) -> Array:
        """Return the scores (M, K, n) of all members."""
        scores = np.empty((len(self.members), len(self.log_training_proportions), len(z)))
        start = 0
        for batch in self._batches:
            batch.write_scores(features[batch.members[0].is_transformed], scores[start : start + len(batch.members)])
            start += len(batch.members)
        if len(self.members[0].term_weights):
            terms = self.score_terms.compute_matching_terms(self.score_terms, z, len(self.log_training_proportions))
            scores += np.tensordot([member.term_weights for member in self.members], terms, 1)
        if isinstance(z, IncompleteRows):
            intercepts = np.array([member.intercept for member in self.members]) - self.log_training_proportions
            scores -= (
                intercepts[..., None] * (1 - z.n_observed / self.mean_observed_count).clip(0) * z.is_missing.any(axis=1)
            )
        return scores

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        log_proba = self._compute_log_proba(z)
        if self.outlier_bounds is not None:
            values = restore_nan(z)
            is_outlier = (values < self.outlier_bounds[0]) | (values > self.outlier_bounds[1])
            if (row_mask := is_outlier.sum(axis=1) == 1).any():
                rows, is_outlier = z[row_mask], is_outlier[row_mask]
                is_unseen_level = rows.is_unseen if isinstance(rows, IncompleteRows) else None
                is_unseen = is_outlier if is_unseen_level is None else is_outlier | is_unseen_level
                masked = np.where(is_outlier, np.nan, values[row_mask])
                rows = IncompleteRows(np.nan_to_num(masked), np.isnan(masked), is_unseen=is_unseen)
                log_proba[:, row_mask] = np.logaddexp(log_proba[:, row_mask], self._compute_log_proba(rows)) - np.log(2)
        return Estimate(log_proba - self.log_training_proportions[:, None])

    def _compute_log_proba(self, z: WorkingRows) -> Array:
        from bayesda.kernels.ensemble_scores import compute_mixture_probabilities

        scores = self._compute_member_scores(z, self._compute_features(z))
        log_proba = compute_mixture_probabilities(scores, self._weights, True)
        # Mixing on the log scale is slow, so it is limited to rows with a probability near underflow.
        if (underflows := log_proba.min(axis=0) < _MIN_COMPILED_LOG_PROBABILITY).any():
            terms = log_softmax(scores[..., underflows], axis=1) + np.log(self._weights)[:, None, None]
            log_proba[:, underflows] = np.logaddexp.reduce(terms)
        return log_proba

    def compute_probabilities(self, log_joint: Array) -> Array:
        """Use the compiled softmax, which is faster, since numba is already loaded."""
        from bayesda.kernels.ensemble_scores import compute_mixture_probabilities

        return compute_mixture_probabilities(np.ascontiguousarray(log_joint)[None], np.ones(1), False)

    def get_delta_map(self) -> delta.DeltaMap:
        return delta.map_to_log_probability

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        numeric_rows = self.score_terms.select_numeric_features(z)
        return self.class_densities.compute_row_predictive(numeric_rows).compute_tail_probability()

    def _make_rng(self, stream_index: int) -> np.random.Generator:
        return np.random.default_rng([self.posterior.monte_carlo.seed, stream_index])

    @cached_property
    def _member_draws(self) -> dict[int, tuple[Array, GaussianDraws]]:
        """The mask (S,) and the parameter draws of each member that has draws, by member index."""
        monte_carlo = self.posterior.monte_carlo
        covariance_count = max(member.predictive.covariance_count for member in self.members)
        validate_draw_memory(monte_carlo.n_draws, covariance_count, self.posterior.data.n_axes)
        return {
            index: (mask, self.members[index].predictive.draw_parameters(int(mask.sum()), self._make_rng(index)))
            for index, mask in assign_draws(self._weights.tolist(), monte_carlo.n_draws, monte_carlo.seed).items()
        }

    @cached_property
    def _effect_draws(self) -> Array:
        regression = self.score_terms.categorical_regression
        assert regression is not None
        return regression.draw_parameters(self.posterior.monte_carlo.n_draws, self._make_rng(len(self.members)))

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        selections, categorical_weights = [], np.zeros(len(draw_indices))
        for index, (mask, draws) in self._member_draws.items():
            if (is_selected := mask[draw_indices]).any():
                selections.append((index, is_selected, draws.take(np.cumsum(mask)[draw_indices[is_selected]] - 1)))
                categorical_weights[is_selected] = self.members[index].term_weights[:2].sum()

        def score_rows(z: WorkingRows) -> Array:
            features = self._compute_features(z)
            member_scores = self._compute_member_scores(z, features)
            scores = np.empty((len(self.log_training_proportions), len(z), len(draw_indices)))
            for index, is_selected, draws in selections:
                member = self.members[index]
                scores[..., is_selected] = member.predictive.compute_draw_scores(
                    features[member.is_transformed], draws, member_scores[index], member.inverse_temperature
                )
            if self.score_terms.regression is not None:
                scores += categorical_weights * self.score_terms.regression.compute_effect_gain(
                    z, self._effect_draws[draw_indices]
                )
            return scores - self.log_training_proportions[:, None, None]

        return score_rows

    def average_hyperparameters(self) -> EnsembleSummary:
        """Average the hyperparameters of the members by weight."""

        def compute_average(values: list[float]) -> float:
            return float(self._weights @ np.array(values, float))

        return EnsembleSummary(
            pooling=compute_average([member.pooling for member in self.members]),
            shrinkage=compute_average([member.predictive.shrinkage_fraction for member in self.members]),
            heavy_tails=compute_average([member.predictive.tail_df is not None for member in self.members]),
            unskewed=compute_average([member.is_transformed for member in self.members]),
            temperature=compute_average([member.inverse_temperature for member in self.members]),
        )

    def find_informative_missingness(self) -> Array:
        """Return the indices of the features in which a missing value changes the scores."""
        if self.score_terms.missingness is None or not any(member.term_weights[-1] for member in self.members):
            return np.zeros(0, int)
        return np.flatnonzero(self.score_terms.missingness.if_missing.any(axis=0))
