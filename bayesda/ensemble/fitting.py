"""Selection of the members of BayesianRDA: cross-validate every candidate, then calibrate and stack them."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.ensemble import stacking
from bayesda.ensemble.calibration import HeldOutLabels, calibrate
from bayesda.ensemble.candidates import (
    CANDIDATES,
    POOLED,
    SEPARATE,
    SEPARATE_ON_POOLED_SCALES,
    Candidate,
    CandidateModels,
)
from bayesda.ensemble.descriptive_models import AveragedPosterior, fit_descriptive_models
from bayesda.ensemble.members import ConjugateMemberPredictive, Member, PowerTransform
from bayesda.ensemble.predictive import EnsemblePredictive
from bayesda.ensemble.score_terms import ScoreTerms
from bayesda.ensemble.yeo_johnson import YeoJohnson
from bayesda.latent.missing_values import compute_complete_statistics
from bayesda.latent.training_data import TrainingData
from bayesda.plan import MIN_FOLD_DF, compute_max_classical_weight, compute_stacking_rates, count_stacking_folds
from bayesda.posterior.conjugate import fit_default_conjugate_distribution
from bayesda.posterior.corrections import compute_standardized_mean_correction, correct_expected_statistics
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.resampling.cross_validation import Fold, score_folds
from bayesda.resampling.folds import N_FOLDS, make_stratified_folds
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, StandardizedStatistics
from bayesda.statistics.marginalization import restore_nan
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE, Statistics, summarize_rows
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_VARIANCE_DF, ROBUST_NU
from bayesda.utils.threads import serial_blas, thread_map

# The candidates that equal classical LDA and QDA.
CLASSICAL_CANDIDATES = (Candidate(POOLED, None, "minimal"), Candidate(SEPARATE, None, "minimal"))
# The members to use if there are too few rows to cross-validate.
FALLBACK_CANDIDATES = (
    Candidate(POOLED, ROBUST_NU, "estimated"),
    Candidate(SEPARATE_ON_POOLED_SCALES, ROBUST_NU, "estimated"),
)
# A new numeric value is a possible outlier if it is this many sd from every class mean, by both the class sd and the
# pooled sd.
OUTLIER_SD_COUNT = 6.0

# Threads are faster only when the linear algebra, which releases the GIL, outweighs the Python overhead.
_MIN_THREADED_FEATURES = 30


def compute_sampling_rates(statistics: Statistics) -> Array:
    """Return the fraction (K,) of each class on which to fit the stacking weights.

    Small and wide data are used in full, and a rare class is sampled at a higher rate.
    """
    if statistics.factors is not None:  # the folds of wide data are summarized from the rows
        return np.ones(len(statistics.counts))
    return compute_stacking_rates(statistics.counts)


class _FittedCandidates(NamedTuple):
    """The candidates fitted to the numeric features of one training set, and its other score terms."""

    models: CandidateModels
    score_terms: ScoreTerms

    @classmethod
    def from_statistics(
        cls, statistics: Statistics, space: FeatureSpace, data: StandardizedStatistics
    ) -> _FittedCandidates:
        mean_correction = compute_standardized_mean_correction(statistics, space)
        score_terms = ScoreTerms.estimate(statistics, space, data)
        corrected = correct_expected_statistics(data, statistics, space, mean_correction)
        return cls(CandidateModels.fit(score_terms.select_numeric_statistics(corrected)), score_terms)


@dataclass(frozen=True)
class _TrainingView:
    """The original or power-transformed training data, with the weights (fold, n) that each fold holds out."""

    training: TrainingData
    space: FeatureSpace
    data: StandardizedStatistics
    folds: Array
    power_transform: PowerTransform | None = None
    scored_fraction: float = 1.0  # of the rows; below 1 if folds were dropped to save time

    @cached_property
    def fitted(self) -> _FittedCandidates:
        return _FittedCandidates.from_statistics(self.training.statistics, self.space, self.data)

    def map[T, R](self, function: Callable[[T], R], items: list[T]) -> Iterator[R]:
        return thread_map(function, items) if self.space.n_features >= _MIN_THREADED_FEATURES else map(function, items)

    def compute_held_out_scores(self, score_terms: ScoreTerms) -> tuple[Array, Array]:
        """Return the candidate log densities (M, K, n) and terms (J, K, n) of the held-out rows, in fold order.

        `score_terms` determines which terms are computed. Each fold estimates the center, scales and priors again,
        because on wide data any of them would leak the held-out rows.
        """

        def score_fold(fold: Fold) -> tuple[Array, Array]:
            statistics = self.training.exclude_fold(fold.holdout_weights, approximate=True).statistics
            space, data = standardize_statistics(statistics, parent=self.space)
            models, fold_terms = _FittedCandidates.from_statistics(statistics, space, data)
            z = space.embed(self.training.require_rows().values[fold.row_indices])
            log_densities = models.compute_log_densities(fold_terms.select_numeric_features(z))
            return log_densities.T, fold_terms.compute_matching_terms(score_terms, z, len(data.counts)).T

        scores, terms = score_folds(self.folds, score_fold, "Scoring folds", self.map)
        return np.ascontiguousarray(scores.T), np.ascontiguousarray(terms.T)


@dataclass(frozen=True, kw_only=True)
class _Selection:
    """A selected candidate on one view, with its weight and calibration."""

    view: _TrainingView
    candidate: Candidate
    weight: float
    term_weights: Array
    inverse_temperature: float = 1.0
    intercept: Array | float = 0.0


def fit_ensemble(
    training: TrainingData, space: FeatureSpace, data: StandardizedStatistics, log_pi: Array, monte_carlo: MonteCarlo
) -> tuple[ParameterPosterior, EnsemblePredictive]:
    """Select and fit the members. `log_pi` (K,) has the log class proportions of the training population."""
    sampling_rates = compute_sampling_rates(training.statistics)
    training = training.subsample_rows(sampling_rates, monte_carlo.seed).assign_groups(space)
    usable_folds = _make_usable_folds(training)
    folds = usable_folds[: count_stacking_folds((usable_folds > 0).sum(axis=1), len(data.counts), data.n_axes)]
    scored_fraction = 1.0 if len(folds) == len(usable_folds) else folds.sum() / training.require_rows().weights.sum()
    raw_view = _TrainingView(training, space, data, folds, scored_fraction=scored_fraction)
    with serial_blas():
        selections = (
            _select_candidates([raw_view, *_build_transformed_views(raw_view)], log_pi)
            if len(raw_view.folds)
            else _select_fallback_candidates(raw_view)
        )
        score_terms = raw_view.fitted.score_terms
        numeric_statistics = score_terms.select_numeric_statistics(data)
        tasks: list[Callable[[], Any]] = [
            partial(fit_descriptive_models, numeric_statistics),
            partial(_build_members, selections, raw_view, log_pi),
            partial(fit_default_conjugate_distribution, numeric_statistics, shared=False),
        ]
        descriptions, members, class_densities = raw_view.map(operator.call, tasks)
    observed_counts = training.statistics.observed.counts[:, space.column_indices]
    posterior = AveragedPosterior(descriptions=descriptions, data=numeric_statistics, monte_carlo=monte_carlo)
    predictive = EnsemblePredictive(
        posterior=posterior,
        members=members,
        score_terms=score_terms,
        mean_observed_count=float(observed_counts.sum() / data.counts.sum()),
        outlier_bounds=_compute_outlier_bounds(training.statistics, space, data),
        power_transform=selections[-1].view.power_transform,
        log_training_proportions=log_pi,
        class_densities=class_densities,
    )
    return ParameterPosterior(posterior, categorical_regression=score_terms.categorical_regression), predictive


def _compute_outlier_bounds(statistics: Statistics, space: FeatureSpace, data: StandardizedStatistics) -> Array | None:
    """Return the lower and upper outlier bounds (2, q), or None for wide data, whose axes are not features."""
    if data.n_null_dims:
        return None
    is_indicator = statistics.columns.is_indicator[space.column_indices]
    margin = OUTLIER_SD_COUNT * np.sqrt(np.maximum(data.compute_group_variances(shared=False), 1))
    return np.where(
        is_indicator, [[-np.inf], [np.inf]], [(data.means - margin).min(axis=0), (data.means + margin).max(axis=0)]
    )


def _make_usable_folds(training: TrainingData) -> Array:
    """Return the holdout weights (fold, n) of the nonempty folds. There are none if the rows are too few."""
    groups = training.require_groups()
    counts = training.statistics.counts
    folds = make_stratified_folds(groups)
    sizes = groups.compute_class_sizes()
    min_df = np.maximum(sizes - np.ceil(sizes / N_FOLDS) - 1, 0).sum()
    if min_df < MIN_FOLD_DF:
        return folds[:0]
    for holdout_weights in folds:  # a class with a single observation must keep it for training
        is_emptied = np.bincount(groups.codes, holdout_weights, len(counts)) > counts * (1 - CANCELLATION_TOLERANCE)
        holdout_weights[is_emptied[groups.codes]] = 0
    return folds[folds.any(axis=1)]


def _build_transformed_views(raw_view: _TrainingView) -> list[_TrainingView]:
    """Return the Yeo-Johnson view of the sampled rows in a list, which is empty if no feature is skewed."""
    if raw_view.data.n_null_dims:  # the axes are not features
        return []
    rows = raw_view.training.require_rows()
    assert raw_view.training.sampling_rates is not None
    # A row with a large weight is more likely to be sampled, so its weight within the class is reduced.
    weights = (
        rows.weights * raw_view.training.sampling_rates[rows.codes] / raw_view.training.compute_inclusion_probability()
    )
    z = restore_nan(raw_view.fitted.score_terms.select_numeric_features(raw_view.space.embed(rows.values)))
    if np.isnan(z).all() or (transform := YeoJohnson.estimate(z, rows.codes, weights)) is None:
        return []
    p = z.shape[1]
    transformed = Rows(transform.transform(z), rows.codes, weights)
    labels = raw_view.training.statistics.labels
    statistics = summarize_rows(transformed.values, rows.codes, weights, labels, Columns.from_count(p))
    statistics = statistics if statistics.missing is None else compute_complete_statistics(transformed, statistics)
    space, data = standardize_statistics(statistics, parent=DenseSpace(np.arange(p), transform.center, transform.scale))
    folds = raw_view.folds * weights / rows.weights
    return [_TrainingView(TrainingData(statistics, transformed), space, data, folds, PowerTransform(transform, space))]


def _count_observations(training: TrainingData) -> float:
    """Return the number of independent observations. A subsampled row counts as one, regardless of its weight."""
    return min(training.require_groups().n_observations, len(training.require_rows()) if training.is_sample else np.inf)


def _select_candidates(views: list[_TrainingView], log_pi: Array) -> list[_Selection]:
    """Calibrate and stack every candidate on every view. The raw view is first, in `views` and in the result."""
    raw_view = views[0]
    n_observations = _count_observations(raw_view.training) * raw_view.scored_fraction
    fold_indices, row_indices = np.nonzero(raw_view.folds)
    weights = raw_view.folds[fold_indices, row_indices] / raw_view.training.compute_inclusion_probability()[row_indices]
    weights *= n_observations / weights.sum()
    held_out = HeldOutLabels(raw_view.training.require_rows().codes[row_indices], weights, log_pi)

    options = [(view, candidate) for view in views for candidate in CANDIDATES]
    score_terms = raw_view.fitted.score_terms
    raw_scores, terms = raw_view.compute_held_out_scores(score_terms)
    scores = np.concatenate([raw_scores, *(view.compute_held_out_scores(ScoreTerms())[0] for view in views[1:])])
    calibration = calibrate(scores, score_terms.prior_weights[:, None, None] * terms, held_out)
    # The power transform and per-class covariances each add to the prediction time.
    cost = np.array([(view is not raw_view) + (candidate.structure.pooling < 1) for view, candidate in options])
    stacked = stacking.stack_models(calibration.log_proba, held_out, cost)

    # With many rows, tuning that is not significantly better than a classical rule only adds variance.
    classical_indices = [CANDIDATES.index(candidate) for candidate in CLASSICAL_CANDIDATES]
    classical_scores = scores[classical_indices] + np.tensordot(score_terms.classical_weights, terms, 1)
    classical_weights = compute_max_classical_weight(n_observations) * stacking.compute_classical_weights(
        classical_scores, calibration.log_proba[classical_indices], held_out, stacked.log_score
    )
    stack_weights = (1 - classical_weights.sum()) * stacked.weights

    selections = [
        _Selection(view=raw_view, candidate=candidate, weight=weight, term_weights=score_terms.classical_weights)
        for candidate, weight in zip(CLASSICAL_CANDIDATES, classical_weights.tolist(), strict=True)
    ]
    for m, weight in sorted(zip(stacked.model_indices.tolist(), stack_weights.tolist(), strict=True)):
        view, candidate = options[m]
        selections.append(
            _Selection(
                view=view,
                candidate=candidate,
                weight=weight,
                term_weights=score_terms.prior_weights * calibration.term_weights[m],
                inverse_temperature=float(calibration.inverse_temperature[m]),
                intercept=calibration.intercept[m],
            )
        )
    return [selection for selection in selections if selection.weight > 0]


def _select_fallback_candidates(raw_view: _TrainingView) -> list[_Selection]:
    df = max(_count_observations(raw_view.training) - len(raw_view.data.counts), 0)
    # These members treat the variances as known, so their scores are tempered when df is small.
    inverse_temperature = (df + 1) / (df + 1 + MIN_VARIANCE_DF)
    weight = 1 / len(FALLBACK_CANDIDATES)
    term_weights = inverse_temperature * raw_view.fitted.score_terms.prior_weights
    return [
        _Selection(
            view=raw_view,
            candidate=candidate,
            weight=weight,
            term_weights=term_weights,
            inverse_temperature=inverse_temperature,
        )
        for candidate in FALLBACK_CANDIDATES
    ]


def _build_members(selections: list[_Selection], raw_view: _TrainingView, log_pi: Array) -> tuple[Member, ...]:
    """Build the members. Selections with the same view and structure share one decomposition."""
    members: list[Member] = []
    for (_, structure), group in groupby(
        selections, lambda selection: (id(selection.view), selection.candidate.structure)
    ):
        group_selections = list(group)
        distribution = group_selections[0].view.fitted.models.build_distribution(structure)
        members += [_build_member(selection, distribution, raw_view, log_pi) for selection in group_selections]
    return tuple(members)


def _build_member(
    selection: _Selection, distribution: NormalInverseWishart, raw_view: _TrainingView, log_pi: Array
) -> Member:
    structure = selection.candidate.structure
    shrinkage = selection.view.fitted.models.shrinkages[selection.candidate.shrinkage]
    return Member(
        weight=selection.weight,
        predictive=ConjugateMemberPredictive(
            distribution.replace_shrinkage(shrinkage), selection.candidate.tail_df, selection.view.data.counts.clip(1)
        ),
        is_transformed=selection.view is not raw_view,
        inverse_temperature=selection.inverse_temperature,
        term_weights=selection.term_weights,
        intercept=selection.intercept + log_pi,
        pooling=structure.pooling,
    )
