"""Check a fit against a sample of its training rows, while they are still available.

Cross-validating the model itself could cost ten fits, so a closed-form surrogate of the same classes is used instead.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtrc, fdtrc

from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.inference.fit import Assessment, Fit
from bayesda.latent.missing_values import compute_complete_statistics
from bayesda.latent.training_data import TrainingData
from bayesda.posterior.conjugate import fit_default_conjugate_distribution
from bayesda.predictive.typicality import HeldOutTypicality, compute_standardized_distance
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import INNER_FOLD_COUNT, make_stratified_folds
from bayesda.resampling.groups import ObservationGroups, find_groups
from bayesda.resampling.simulation import simulate_rows
from bayesda.statistics.marginalization import restore_nan
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import SIGNIFICANCE_LEVEL, SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.threads import serial_blas
from bayesda.validation.assumptions import AssumptionViolations, find_assumption_violations

# Scales estimated from df rows put a new row sqrt(2 p) / df sd farther out than the F formula predicts. Above this
# shift, the scales are also re-estimated in each fold.
_MAX_NEGLIGIBLE_SHIFT = 0.2
# Binomial tests compare the number of rows beyond each of these tail probabilities with its expectation.
_TAIL_PROBABILITIES = np.array([0.001, 0.01, 0.05])
# With fewer rows that test would miss tails that are several times too light.
_MIN_ROWS_FOR_TAIL_TEST = 100
# Probabilities are overconfident if tempering improves the log score by this many nats in total, and per row.
_MIN_TOTAL_GAIN, _MIN_GAIN_PER_ROW = 7.0, 0.03
_TEMPERING_GRID = np.geomspace(0.02, 1, 12)


@dataclass(frozen=True)
class _HeldOutRows:
    """Held-out rows, with their F ratios and degrees of freedom (n,) in the true class, and log likelihoods (K, n)."""

    rows: Rows
    f_ratio: Array
    n_observed: Array
    df: Array
    log_likelihood: Array


def assess_fit(fit: Fit, sample: Rows) -> Assessment:
    """Detect assumption violations and overconfidence, and calibrate typicality, from a `sample` of each class."""
    with serial_blas():
        if fit.posterior.nu is not None:
            return _assess_student_t_fit(fit, sample)
        violations = find_assumption_violations(sample, fit.require_statistics())
        if not _has_numeric_features(fit):
            return Assessment(violations=violations)
        fit = fit.select_numeric()
        surrogate = _fit_surrogate(fit)
        held_out = _score_held_out_rows(fit, surrogate, sample)
        is_gaussian_model = fit.config is not None and fit.config.kind != "rda"
        should_calibrate = not is_gaussian_model or _needs_typicality_calibration(fit, held_out)
        return Assessment(
            violations=violations,
            is_overconfident=is_gaussian_model
            and bool(violations.describe_shape_violations())
            and _is_overconfident(fit, held_out.rows, held_out.log_likelihood),
            typicality=_calibrate_typicality(surrogate, held_out) if should_calibrate else None,
        )


def _assess_student_t_fit(fit: Fit, sample: Rows) -> Assessment:
    """Assess a Student-t fit in sample, because it has no Gaussian surrogate.

    A model that is overconfident on its training rows is also overconfident on new rows.
    """
    violations = find_assumption_violations(sample, fit.require_statistics())
    if not replace(violations, heavy_tailed=()).describe_shape_violations():
        return Assessment(violations=violations)
    log_likelihood = fit.predictive.approximate_log_likelihood(fit.space.embed(sample.values))
    return Assessment(violations=violations, is_overconfident=_is_overconfident(fit, sample, log_likelihood))


def assess_statistics(fit: Fit, violations: AssumptionViolations) -> Assessment:
    """Assess a fit that has no rows. Simulated rows calibrate typicality for the error in the estimated scales."""
    if not (_has_numeric_features(fit) and _ignores_scale_uncertainty(fit := fit.select_numeric())):
        return Assessment(violations=violations)
    surrogate = _fit_surrogate(fit)
    rows = simulate_rows(fit.require_statistics(), fit.space, fit.make_rng("typicality"))
    return Assessment(
        violations=violations, typicality=_calibrate_typicality(surrogate, _score_held_out_rows(fit, surrogate, rows))
    )


def _has_numeric_features(fit: Fit) -> bool:
    return fit.posterior.categorical_regression is None or bool(
        len(fit.posterior.categorical_regression.layout.numeric_indices)
    )


def _fit_surrogate(fit: Fit) -> NormalInverseWishart:
    if fit.ensemble is not None:
        return fit.ensemble.class_densities
    return fit_default_conjugate_distribution(fit.require_standardized(), shared=fit.posterior.shared)


def _has_noisy_scales(fit: Fit) -> bool:
    return bool(np.sqrt(2 * fit.space.n_features) > _MAX_NEGLIGIBLE_SHIFT * fit.require_statistics().within_df)


def _ignores_scale_uncertainty(fit: Fit) -> bool:
    """Return whether the fit treats noisy estimated scales as known, as a closed form does and a sampler does not."""
    return fit.refit_cost == "slight" and fit.posterior.base.require_prior().is_estimated and _has_noisy_scales(fit)


def _compute_variance_inflation(df: float) -> float:
    """Return E[sigma^2 / s^2] = df / (df - 2), capped at 2 for very small samples."""
    return max(df, 4) / (max(df, 4) - 2)


def _score_by_folds(fit: Fit, sample: Rows, groups: ObservationGroups) -> tuple[Array, Array, Array]:
    """Return F ratios, degrees of freedom and log likelihoods, each (K, n), refitting surrogate and scales per fold."""
    statistics = fit.require_statistics()
    training = TrainingData(compute_complete_statistics(sample, statistics), sample)
    full_inflation = _compute_variance_inflation(statistics.within_df)

    def score_fold(fold: Fold) -> tuple[Array, Array, Array]:
        space, standardized = standardize_statistics(
            training.exclude_fold(fold.holdout_weights, approximate=True).statistics, parent=fit.space
        )
        distribution = fit_default_conjugate_distribution(standardized, shared=fit.posterior.shared)
        row_predictive = distribution.compute_row_predictive(space.embed(sample.values[fold.row_indices]))
        relative_inflation = (
            _compute_variance_inflation(standardized.pooled_df) / full_inflation
        )  # a fold's scales are noisier than the fit's
        f_ratio = row_predictive.f_ratio / relative_inflation
        return (
            f_ratio.T,
            np.broadcast_to(row_predictive.predictive_df, f_ratio.shape).T,
            row_predictive.compute_log_density().T,
        )

    folds = (
        make_stratified_folds(groups).reshape(-1, INNER_FOLD_COUNT, len(sample)).sum(axis=0)
        * ~groups.find_singleton_rows()
    )
    defaults = np.full((3, len(sample), len(fit.labels)), np.nan)
    f_ratio, df, log_likelihood = cross_validate(folds, score_fold, "Checking the fit", *defaults)
    return f_ratio.T, df.T, log_likelihood.T


def _score_held_out_rows(fit: Fit, surrogate: NormalInverseWishart, sample: Rows) -> _HeldOutRows:
    """Score each row with itself and its duplicates held out. Omit the rows that cannot be held out."""
    groups = find_groups(sample, fit.require_statistics(), fit.space)
    true_class_index = (sample.codes, np.arange(len(sample)))
    n_observed = (~np.isnan(sample.values[:, fit.space.column_indices])).sum(axis=1)
    if _has_noisy_scales(fit) or n_observed.min() < fit.space.n_features:
        f_ratio, df, log_likelihood = _score_by_folds(fit, sample, groups)
    else:
        downdated = surrogate.downdate(
            restore_nan(fit.space.embed(sample.values)), sample.codes, groups.compute_observation_weights()
        )
        f_ratio, df, log_likelihood = downdated.f_ratio, downdated.predictive_df, downdated.compute_log_density()
    is_scored = np.isfinite(log_likelihood).all(axis=0) & ~groups.find_singleton_rows() & (n_observed > 0)
    if groups.is_indivisible:  # duplicates count as one observation
        is_scored &= np.isin(true_class_index[1], np.unique(groups.ids, return_index=True)[1])
        sample = replace(sample, weights=groups.compute_group_weights())
    return _HeldOutRows(
        sample.take(is_scored),
        f_ratio[true_class_index][is_scored],
        n_observed[is_scored],
        df[true_class_index][is_scored],
        log_likelihood[:, is_scored],
    )


def _needs_typicality_calibration(fit: Fit, held_out: _HeldOutRows) -> bool:
    """Return whether the F formula for typicality fails on the held-out rows, or they are too few to test it."""
    if not fit.posterior.base.require_prior().is_estimated:  # the formula is exact for a fixed or Jeffreys prior
        return False
    n = len(held_out.rows)
    if _ignores_scale_uncertainty(fit) or n < _MIN_ROWS_FOR_TAIL_TEST:
        return True
    exceedance_counts = (fdtrc(held_out.n_observed, held_out.df, held_out.f_ratio)[:, None] < _TAIL_PROBABILITIES).sum(
        axis=0
    )
    p_values = bdtrc(exceedance_counts - 1, max(n, 1), _TAIL_PROBABILITIES)
    return bool(p_values.min() < SIGNIFICANCE_LEVEL / len(p_values))  # Bonferroni's correction


def _calibrate_typicality(surrogate: NormalInverseWishart, held_out: _HeldOutRows) -> HeldOutTypicality | None:
    if len(held_out.rows) < SMALL_SAMPLE_ROW_COUNT:
        return None
    distances = compute_standardized_distance(held_out.f_ratio, held_out.n_observed, held_out.df)
    return HeldOutTypicality.estimate(surrogate, distances, held_out.rows.codes, held_out.rows.weights)


def _is_overconfident(fit: Fit, rows: Rows, log_likelihood: Array) -> bool:
    """Return whether the probabilities are informative, and their log score improves significantly when tempered.

    Tempering raises the likelihoods to a power or, to allow for a few outliers, mixes in the class proportions.
    """
    n = len(rows)
    if n < SMALL_SAMPLE_ROW_COUNT:
        return False
    class_weights = np.bincount(rows.codes, rows.weights, len(fit.labels))
    weights = rows.weights * (fit.training_proportions / np.maximum(class_weights, 1e-300))[rows.codes]
    weights *= n / weights.sum()
    log_proportions = np.log(fit.training_proportions)
    tempered = log_softmax(_TEMPERING_GRID[:, None, None] * log_likelihood + log_proportions[:, None], axis=1)
    true_class_scores = tempered[:, rows.codes, np.arange(n)]
    mixing_weights = _TEMPERING_GRID[:-1, None]
    mixed = np.logaddexp(
        np.log1p(-mixing_weights) + true_class_scores[-1], np.log(mixing_weights) + log_proportions[rows.codes]
    )
    best_score = (np.vstack([true_class_scores, mixed]) @ weights).max()
    has_signal = best_score - log_proportions[rows.codes] @ weights > _MIN_TOTAL_GAIN
    return bool(
        has_signal and best_score - true_class_scores[-1] @ weights > max(_MIN_TOTAL_GAIN, _MIN_GAIN_PER_ROW * n)
    )
