"""Held-out scores of the training rows, by the posterior's leave-one-out shortcut or by refitting.

The class proportions are fixed at those of the full fit. Re-estimating them without a row would bias the score against
the row's true class.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri
from sklearn.utils import gen_batches

from bayesda.inference.draw_limits import MIN_MCMC_CHAIN_LENGTH
from bayesda.inference.fit import Fit
from bayesda.inference.pipeline import make_refit_function
from bayesda.latent.training_data import TrainingData
from bayesda.plan import LooPlan
from bayesda.predictive import psis
from bayesda.predictive.base import LooResult
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import N_FOLDS, make_leave_one_out_folds, make_stratified_folds
from bayesda.resampling.groups import ObservationGroups, find_groups
from bayesda.scoring.probabilities import compute_log_proba, make_numeric_table
from bayesda.statistics.marginalization import restore_nan
from bayesda.statistics.rows import Rows
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import BLOCK_SIZE, SIGNIFICANCE_LEVEL
from bayesda.utils.messages import DataWarning, MonteCarloWarning, warn
from bayesda.utils.progress import collect_with_progress, progress_bar
from bayesda.utils.threads import thread_map_after_first


class TooFewRowsError(ValueError):
    """The training rows cannot support an estimate of error."""


@dataclass(frozen=True)
class HeldOutScores:
    """Held-out log probabilities (n, K) of the training rows, the `method` per row, and the observation `groups`."""

    log_proba: Array
    method: Array
    pareto_k: Array | None
    groups: ObservationGroups
    decisions: Array | None = None  # set if the prediction can differ from the most probable class
    fold_count: int = 0  # the number of folds that scored the rows whose `method` is "folds"

    def describe_method(self) -> str:
        """Return the name of the kind of cross-validation that scored the rows with a positive weight."""
        methods = set(self.method[self.groups.weights > 0]) - {"alone"}
        if "folds" not in methods:
            return "leave-one-out cross-validation"
        return f"{'leave-one-out and ' if len(methods) > 1 else ''}{self.fold_count}-fold cross-validation"


def is_training_data(fit: Fit, rows: Rows) -> bool:
    """Return whether `rows`, in any order, reproduce the sufficient statistics of `fit`."""
    if fit.statistics is None or (fit.replicates is not None and rows.groups is None):
        return False
    rows = fit.preprocess_rows(rows)
    counts = np.bincount(rows.codes, rows.weights, len(fit.labels))
    if not np.allclose(counts, fit.statistics.counts):  # rejects most other tables without summarizing them
        return False
    column_indices, statistics = fit.space.column_indices, fit.statistics.undiscounted
    # The rounding error due to an outlier is large relative to the sd of the other rows.
    scale = (
        fit.space.scale
        if statistics is fit.statistics
        else np.maximum(fit.space.scale, statistics.compute_within_class_sd()[column_indices])
    )
    return statistics.is_close_to(rows.summarize(statistics), column_indices, scale)


def read_training_rows(fit: Fit, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> tuple[Table, Rows]:
    """Read `X` and `y`, and raise ValueError unless they are the training data of `fit`."""
    fit.require_statistics()
    if fit.replicates is not None and groups is None:
        raise ValueError(
            "This model was fitted with groups, so the rows of each group must be held out together. "
            "Pass the same groups= as in fit."
        )
    table, rows = fit.read_rows(X, y, sample_weight, groups)
    if not is_training_data(fit, rows):
        raise ValueError(
            "X and y are not the training data, because their class sizes, means or covariances differ from those of "
            "the fit. If the model was fitted with sample_weight or groups, pass them too. To score test rows, use "
            "bayesda.evaluate(model, X, y)."
        )
    return table, rows


def find_singleton_rows(groups: ObservationGroups) -> Array:
    """Return a mask (n,) of the rows that are their class's only observation. Raise TooFewRowsError if all are.

    A fit without such a row has no data for its class, so the row is scored by the class proportions.
    """
    is_singleton = groups.find_singleton_rows()
    if is_singleton.all():
        raise TooFewRowsError(
            "Every class has only one distinct row or group, so none can be left out, and the within-class variance "
            "cannot be estimated. Error rates and distances need a class with at least two rows."
        )
    if groups.is_user_supplied and is_singleton.any():
        warn(
            f"{is_singleton.sum()} rows are in a class that has only one group. Holding it out leaves the class "
            "empty, so those rows are scored by the prior class probabilities and usually count as errors. "
            "Drop that class, or merge it with another.",
            DataWarning,
        )
    return is_singleton


def score_without_refitting(fit: Fit, rows: Rows, weights: Array) -> tuple[Array, LooResult]:
    """Return log probabilities (n, K) and the LooResult, removing `weights` (n,) of each row without refitting."""

    def score_block(block: slice) -> LooResult:
        z = restore_nan(fit.space.embed(rows.values[block]))
        return fit.predictive.leave_one_out(z, rows.codes[block], weights[block], fit.log_pi)

    blocks = list(gen_batches(len(rows), max(BLOCK_SIZE // (len(fit.labels) * len(fit.columns)), 500)))
    loo_result = psis.concatenate_results(
        collect_with_progress("Leaving rows out", thread_map_after_first(score_block, blocks), len(blocks))
    )
    with np.errstate(invalid="ignore"):
        return log_softmax(loo_result.log_likelihood + fit.log_pi[:, None]).T, loo_result


def score_by_refitting(
    fit: Fit, training: TrainingData, values: Array, folds: Array, draws: int = MIN_MCMC_CHAIN_LENGTH
) -> Array:
    """Return log probabilities (n, K) of the rows `values`, each from a refit that excludes the row's fold."""
    if fit.config is not None and fit.config.kind == "pymc":
        from bayesda.custom_model import fitting  # it imports PyMC, which is slow

        refit = fitting.make_refit_function(fit, training.require_rows(), draws)
    else:
        refit = make_refit_function(fit, training, draws)

    def score_fold(fold: Fold) -> tuple[Array]:
        try:
            fold_fit = refit(fold.holdout_weights)
        except ValueError as error:
            raise ValueError(
                f"Cross-validation failed, because the model could not be refitted without some of the rows. {error}"
            ) from error
        # Monte Carlo error only makes a held-out score pessimistic.
        with warnings.catch_warnings(action="ignore", category=MonteCarloWarning):
            return (compute_log_proba(fold_fit, make_numeric_table(values[fold.row_indices])),)

    return cross_validate(folds, score_fold, "Refitting", np.full((len(values), len(fit.labels)), np.nan))[0]


@progress_bar("Leaving rows out")
def compute_held_out_scores(fit: Fit, rows: Rows, folds: Array | None = None) -> HeldOutScores:
    """Score each training row by leave-one-out, or by `folds` (fold, n). Zero-weight rows use the full fit."""
    has_weight = rows.weights > 0
    if has_weight.all():
        return _score_held_out_rows(fit, rows, folds)
    held_out = _score_held_out_rows(fit, rows.take(has_weight), None if folds is None else folds[:, has_weight])

    def expand_rows(values: Array, fill_value: Any) -> Array:
        expanded = np.full((len(rows), *values.shape[1:]), fill_value, values.dtype)
        expanded[has_weight] = values
        return expanded

    scores = expand_rows(held_out.log_proba, np.nan)
    scores[~has_weight] = compute_log_proba(fit, make_numeric_table(rows.values[~has_weight]))
    pareto_k = None if held_out.pareto_k is None else expand_rows(held_out.pareto_k, np.nan)
    return HeldOutScores(
        scores,
        expand_rows(held_out.method, "exact"),
        pareto_k,
        held_out.groups.restore_zero_weight_rows(has_weight, rows.codes),
        fold_count=held_out.fold_count,
    )


def _plan_leave_one_out(fit: Fit, groups: ObservationGroups, *, by_folds: bool) -> LooPlan:
    """Choose the leave-one-out method. The shortcuts apply only to single rows without missing values."""
    has_multirow_groups = groups.is_user_supplied and groups.n_groups < len(groups.ids)
    if (has_multirow_groups or by_folds) and not fit.can_refit:
        raise ValueError(
            "Cross-validation by groups or folds must refit the model, but a model from from_posterior cannot be "
            "refitted. Use PyMCClassifier instead."
        )
    if by_folds or fit.require_statistics().missing:
        return LooPlan()
    plan = fit.predictive.plan_leave_one_out(
        groups.n_groups, groups.n_groups if has_multirow_groups else groups.n_observations
    )
    return replace(plan, shortcut=None, has_pareto_k=False) if has_multirow_groups else plan


def _score_held_out_rows(fit: Fit, rows: Rows, common_folds: Array | None) -> HeldOutScores:
    statistics = fit.require_statistics()
    groups = find_groups(rows, statistics, fit.space)
    is_singleton = find_singleton_rows(groups) if common_folds is None else ~common_folds.any(axis=0)
    plan = _plan_leave_one_out(fit, groups, by_folds=common_folds is not None)
    # Refits train on rows with outliers replaced, as the fit did, but held-out rows are scored unmodified. If the fit
    # had no `groups`, the refits have none either.
    fitted_rows = fit.preprocess_rows(rows if fit.replicates else replace(rows, groups=None))

    def convert_weights(weights: Array) -> Array:
        """Convert the user's weights (..., n) to the scale of the fit."""
        return weights / rows.weights * fitted_rows.weights

    method = np.full(len(rows), plan.shortcut, object)
    if plan.shortcut is None:
        scores = np.empty((len(rows), len(fit.labels)))
        needs_refit = ~is_singleton
        pareto_k = np.full(len(rows), np.nan) if plan.has_pareto_k else None
    else:
        scores, loo_result = score_without_refitting(fit, rows, convert_weights(groups.compute_observation_weights()))
        needs_refit = ~loo_result.is_reliable & ~is_singleton
        pareto_k = loo_result.pareto_k
        if loo_result.is_downdated is not None:
            method[loo_result.is_downdated] = "downdate"
    scores[is_singleton] = fit.log_pi
    method[is_singleton] = "alone"
    fold_count = 0

    def refit_without(needs_refit: Array, folds: Array, name: str) -> None:
        nonlocal fold_count
        fold_count = int(folds.any(axis=1).sum())
        training = TrainingData(statistics.undiscounted, fitted_rows)
        scores[needs_refit] = score_by_refitting(fit, training, rows.values, convert_weights(folds))[needs_refit]
        method[needs_refit] = name

    if common_folds is not None:
        refit_without(needs_refit, common_folds, "folds")
    elif needs_refit.any() and not fit.can_refit:
        method[needs_refit] = "unreliable"
        warn(
            "The leave-one-out approximation by Pareto-smoothed importance sampling (PSIS) is unreliable for "
            f"{needs_refit.sum()} of {len(rows)} rows, so the log score may be too high. The table `pointwise` marks "
            "them. A model from from_posterior cannot be refitted, so sample more draws or use PyMCClassifier.",
            MonteCarloWarning,
        )
    elif needs_refit.any() and (plan.refit_every_row or len(np.unique(groups.ids[needs_refit])) <= N_FOLDS):
        refit_without(needs_refit, make_leave_one_out_folds(groups, needs_refit), plan.refit)
    elif needs_refit.any():
        refit_without(needs_refit, make_stratified_folds(groups) * needs_refit, "folds")

    can_use_folds = plan.folds_on_noise and fit.refit_cost != "prohibitive" and (method[~is_singleton] != "folds").any()
    if can_use_folds and _is_worse_than_chance(scores - fit.log_pi, groups):
        refit_without(~is_singleton, make_stratified_folds(groups) * ~is_singleton, "folds")
    return HeldOutScores(scores, method, pareto_k, groups, fold_count=fold_count)


def _is_worse_than_chance(log_likelihood: Array, groups: ObservationGroups) -> bool:
    """Return whether `log_likelihood` (n, K) ranks the true class significantly lower than chance would.

    Leaving a row out moves its class mean away from it. If the class means nearly coincide, that shift misclassifies
    every row. A stratified fold removes rows from every class, so the shifts mostly cancel.
    """
    true_class_scores = np.take_along_axis(log_likelihood, groups.codes[:, None], axis=1)
    outranked_fraction = (log_likelihood > true_class_scores).sum(axis=1) / (log_likelihood.shape[1] - 1)
    mean = np.average(outranked_fraction, weights=groups.weights)
    standard_error = outranked_fraction.std() / np.sqrt(groups.effective_size)
    return bool(mean - 0.5 > ndtri(1 - SIGNIFICANCE_LEVEL) * standard_error)
