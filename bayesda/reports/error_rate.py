"""The fitted classifier's held-out error rate, and the posterior of its error rate on new rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from bayesda.evaluation.held_out import compute_held_out_scores
from bayesda.evaluation.simulated_cv import EFFECTIVE_ROW_FRACTION, CrossValidationTrial, run_simulated_trials
from bayesda.inference.fit import Fit
from bayesda.reports.dimensionality import has_few_rows_per_feature
from bayesda.scoring.intervals import Interval, label_draws
from bayesda.statistics.rows import Rows
from bayesda.statistics.weights import are_relative_weights
from bayesda.utils.arrays import Array
from bayesda.utils.constants import JEFFREYS_PSEUDOCOUNT

# This draw count gives a Monte Carlo error of about 0.03 sd in the interval bounds.
_N_DRAWS = 4000
# Scales the trial count below two rows per feature, where single rows are influential and the held-out error has a
# higher variance.
_HIGH_DIMENSIONAL_TRIAL_FRACTION = 0.6


def _draw_rates_from_trials(trials: list[CrossValidationTrial], pi: Array, rng: np.random.Generator) -> Array:
    """Draw sum_k pi_k e_k (S,) for draws `pi` (S, K), where each class's error rate e_k has a beta posterior."""
    n_classes = pi.shape[1]
    error_counts, correct_counts = np.zeros((2, n_classes))
    for trial in trials:
        class_indices, weights = trial.rows.codes, trial.rows.weights
        is_correct = trial.log_proba.argmax(axis=1) == class_indices
        error_counts += np.bincount(class_indices, weights * ~is_correct, n_classes) / len(trials)
        correct_counts += np.bincount(class_indices, weights * is_correct, n_classes) / len(trials)
    pseudocount = JEFFREYS_PSEUDOCOUNT / n_classes  # so that the total does not grow with the number of classes
    return np.vecdot(
        pi,
        rng.beta(
            EFFECTIVE_ROW_FRACTION * error_counts + pseudocount,
            EFFECTIVE_ROW_FRACTION * correct_counts + pseudocount,
            pi.shape,
        ),
    )


def list_reasons_rows_are_required(fit: Fit) -> list[str]:
    """Return a phrase for each property of the training data that simulated Gaussian rows would not reproduce."""
    was_fitted_on_rows = bool(fit.assessment.violations.replication_sums)
    data_properties = {
        "groups": fit.replicates is not None,
        "missing values": fit.require_statistics().missing is not None,
        "categorical features": fit.posterior.categorical_regression is not None
        or (was_fitted_on_rows and bool(fit.columns.levels)),
    }
    return [
        *fit.assessment.violations.describe_violations(),
        *(phrase for phrase, is_present in data_properties.items() if is_present),
    ]


def _run_trials(fit: Fit, rows: Rows | None) -> list[CrossValidationTrial]:
    """Cross-validate the training `rows`, or simulated rows if it is None. The weights sum to the number of trials."""
    if rows is not None:
        scores = compute_held_out_scores(fit, rows)
        # A group or a set of duplicate rows is one trial, and unequal weights further reduce the trial count.
        n_trials = scores.groups.effective_size * (
            _HIGH_DIMENSIONAL_TRIAL_FRACTION if has_few_rows_per_feature(fit) else 1
        )
        weights = rows.weights * (n_trials / rows.weights.sum())
        return [CrossValidationTrial(replace(rows, weights=weights), scores.log_proba)]
    if fit.custom_variables is not None:
        raise ValueError("The error rate of a PyMCClassifier requires the training data. Call error_rate(X, y).")
    if reasons := list_reasons_rows_are_required(fit):
        raise ValueError(
            "Without X and y, error_rate assumes independent Gaussian rows, but the training data have "
            f"{'; '.join(reasons)}. Call error_rate(X, y) with the training data."
        )
    return run_simulated_trials(fit)


def _draw_labeled_rates(fit: Fit, trials: list[CrossValidationTrial], *, is_simulated: bool) -> xr.DataArray:
    pi = fit.pi_draws[np.arange(_N_DRAWS) % len(fit.pi_draws)]
    rates = _draw_rates_from_trials(trials, pi, fit.make_rng("error draws"))
    return label_draws(rates[:, None], 1, "error", basis=["Gaussian classes" if is_simulated else "leave-one-out"])


def draw_error_rate(fit: Fit, rows: Rows | None) -> xr.DataArray:
    """Draw the error rate by leave-one-out on the training `rows`, or on simulated Gaussian rows if `rows` is None."""
    return _draw_labeled_rates(fit, _run_trials(fit, rows), is_simulated=rows is None)


def compute_class_weights(fit: Fit, rows: Rows | None) -> Array:
    """Return the weight (K,) of each class in the error rate: its fixed probability, or its fraction of the `rows`."""
    if rows is None:
        return fit.pi
    totals = np.bincount(rows.codes, rows.weights, len(fit.labels))
    weights = fit.pi * (totals > 0) if fit.proportions.is_fixed else totals
    return weights / weights.sum()


def tabulate_error_rate(fit: Fit, rows: Rows | None, interval: Interval) -> pd.DataFrame:
    """Tabulate the error rate. With `rows`, the estimate is the observed held-out error, and has its counts.

    The posterior mean is not reported, because with few groups the prior moves it far from the observed error.
    """
    trials = _run_trials(fit, rows)
    table = interval.tabulate(_draw_labeled_rates(fit, trials, is_simulated=rows is None))
    if rows is None:
        return table
    is_error = trials[0].log_proba.argmax(axis=1) != rows.codes
    class_totals = np.bincount(rows.codes, rows.weights).clip(np.finfo(float).tiny)
    row_fractions = compute_class_weights(fit, rows)[rows.codes] * (rows.weights / class_totals[rows.codes])
    estimate = np.average(is_error, weights=row_fractions)
    row_counts = rows.weights > 0 if are_relative_weights(rows.weights) else rows.weights
    return table.assign(
        estimate=estimate,
        lower=table["lower"].clip(upper=estimate),
        upper=table["upper"].clip(lower=estimate),
        misclassified=int(row_counts[is_error].sum()),
        rows=int(row_counts.sum()),
    )
