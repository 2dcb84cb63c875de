"""Labeled results for new rows: discriminant scores, probability intervals and typicality."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesda.distributions.categorical_regression import DiscreteRegression
from bayesda.inference.fit import Fit
from bayesda.predictive import delta
from bayesda.predictive.averaging import Estimate
from bayesda.predictive.construction import (
    make_corrected_conditional_scorer,
    make_corrected_draw_scorer,
    make_row_weight_function,
)
from bayesda.scoring.intervals import Interval, label_draws
from bayesda.scoring.label_index import add_label_coordinate
from bayesda.scoring.plugin_rule import PluginRule
from bayesda.scoring.probabilities import map_blocks, map_predictive
from bayesda.statistics.marginalization import WorkingRows
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array, softmax_in_place
from bayesda.utils.constants import MAX_ARRAY_BYTES
from bayesda.utils.progress import progress_bar

# Plots of a model with more class means (classes x features) than this use fewer draws and a coarser grid.
SMALL_MODEL_MEANS = 40


class ScoreDraws(xr.DataArray):
    """A DataArray whose `label` dimension becomes `class` in a Dataset, as it is in `idata_`.

    `az.summary` (ArviZ 1.4) converts its input to a Dataset, and then fails on a dimension named `label`.
    """

    __slots__ = ()

    def to_dataset(self, dim: Any = None, **options: Any) -> xr.Dataset:
        """Convert to a Dataset as `xarray.DataArray.to_dataset` does, renaming `label` to `class`."""
        dataset = super().to_dataset(dim, **options)
        if "label" not in dataset.dims:
            return dataset
        return add_label_coordinate(dataset.rename(label="class"))


def _label_values(values: Array, fit: Fit, table: Table, name: str) -> xr.DataArray:
    return xr.DataArray(values, {"obs": table.row_labels, "label": fit.labels}, ("obs", "label"), name)


@progress_bar("Generating posterior draws")
def _reduce_draws(fit: Fit, table: Table, n_draws: int, reduce: Callable[[Array], Array]) -> Array:
    """Apply `reduce` to each block's class scores (K, n, S), from about `n_draws` draws conditioned on each row."""
    score = make_corrected_conditional_scorer(fit.posterior, fit.predictive, np.log(fit.pi_draws), fit.log_pi, n_draws)
    return map_blocks(fit, table, lambda z: reduce(score(z)), n_draws=n_draws)


def compute_probability_interval(fit: Fit, table: Table, interval: Interval) -> xr.DataArray:
    """Return credible intervals of the class probabilities, with dimensions (obs, label, ci_bound)."""

    def compute_bounds(scores: Array) -> Array:
        return interval.compute_bounds(softmax_in_place(scores)).swapaxes(0, 1)

    values = _reduce_draws(fit, table, fit.posterior.monte_carlo.interval_draws, compute_bounds)
    coords = {"obs": table.row_labels, "label": fit.labels, "ci_bound": ["lower", "upper"]}
    return xr.DataArray(values, coords, tuple(coords), "probability", interval.attrs)


def compute_positive_bounds(fit: Fit, table: Table, interval: Interval, positive_mask: Array) -> Array:
    """Return credible bounds (n, 2) of the total probability of the classes in `positive_mask` (K,)."""

    def compute_bounds(scores: Array) -> Array:
        return interval.compute_bounds(softmax_in_place(scores)[positive_mask].sum(axis=0))

    return _reduce_draws(fit, table, fit.posterior.monte_carlo.interval_draws, compute_bounds)


def compute_draw_agreement(fit: Fit, table: Table) -> Array:
    """Return, for each row, the largest fraction (n,) of draws that predict the same class."""
    is_small = len(fit.labels) * fit.space.n_features <= SMALL_MODEL_MEANS
    n_draws = fit.posterior.monte_carlo.interval_draws // (4 if is_small else 8)
    return _reduce_draws(fit, table, n_draws, lambda scores: (scores == scores.max(axis=0)).mean(axis=-1).max(axis=0))


def compute_typicality(fit: Fit, table: Table) -> xr.DataArray:
    """Return the predictive probability that a member of each class is more extreme than each row."""
    held_out_typicality = fit.assessment.typicality
    regression = fit.posterior.categorical_regression

    def compute_tail_probability(z: WorkingRows) -> Array:
        if held_out_typicality is None:
            tail = fit.predictive.compute_tail_probability(z)
        else:
            tail = held_out_typicality.compute_tail_probability(
                z if regression is None else regression.layout.select_numeric_features(z)
            )
        return regression.compute_tail_probability(z, tail) if isinstance(regression, DiscreteRegression) else tail

    return _label_values(map_blocks(fit, table, lambda z: compute_tail_probability(z).T), fit, table, "typicality")


def compute_row_weights(fit: Fit, table: Table, class_indices: Array) -> pd.Series:
    """Return each row's Student-t weight in its class. See `BayesianLDA.row_weights`."""
    compute_weights = make_row_weight_function(fit.posterior)
    weights = map_blocks(fit, table, lambda z: compute_weights(z).T, n_draws=fit.posterior.monte_carlo.typicality_draws)
    return pd.Series(weights[np.arange(len(class_indices)), class_indices], table.index, name="weight")


def compute_discriminant_scores(fit: Fit, table: Table, kind: str) -> xr.DataArray:
    """Return the discriminant scores of the requested `kind`. See `BayesianLDA.discriminant_scores`."""
    scorers = {
        "predictive": _compute_predictive_scores,
        "plugin": _compute_plugin_scores,
        "draws": _compute_per_draw_scores,
    }
    if kind not in scorers:
        raise ValueError(f"kind must be 'predictive', 'plugin' or 'draws'; got {kind!r}.")
    return scorers[kind](fit, table)


def select_delta_map(fit: Fit, *, per_draw: bool = False) -> delta.DeltaMap:
    """Return the map from log joint densities to discriminant scores; with `per_draw`, from those of each draw."""
    return fit.predictive.get_delta_map() or delta.select_classical_map(fit.posterior, fit.space, per_draw=per_draw)


@progress_bar("Scoring rows")
def _compute_predictive_scores(fit: Fit, table: Table) -> xr.DataArray:
    to_delta = select_delta_map(fit)

    def stack_scores_and_errors(estimate: Estimate, z: WorkingRows) -> Array:
        scores = to_delta(estimate.log_likelihood + fit.log_pi[:, None], z)
        errors = np.full_like(scores, np.nan) if estimate.error is None else estimate.error  # NaN marks exact scores
        return np.stack([scores, np.hypot(errors, fit.predictive.compute_delta_error(fit.space, z))]).T

    scores, errors = np.moveaxis(map_predictive(fit, table, fit.log_pi, stack_scores_and_errors, precise=True), -1, 0)
    labeled = _label_values(scores, fit, table, "score")
    return labeled if np.isnan(errors).all() else labeled.assign_coords(mcse=(labeled.dims, errors))


def _compute_plugin_scores(fit: Fit, table: Table) -> xr.DataArray:
    rule = PluginRule.from_fit(fit)
    if fit.posterior.shared:
        to_delta = delta.map_to_linear_scores(fit.space, rule.gaussians)
    else:
        to_delta = fit.predictive.get_delta_map() or delta.map_to_quadratic_scores(fit.space)
    return _label_values(
        map_blocks(fit, table, lambda z: to_delta(rule.compute_log_joint(z), z).T), fit, table, "score"
    )


def validate_result_size(n_draws: int, n_rows: int, column_count: int) -> None:
    """Raise ValueError if a float64 array (n_draws, n_rows, column_count) would exceed `MAX_ARRAY_BYTES`."""
    if (size := 8 * n_draws * n_rows * column_count) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"The result for {n_rows:,} rows and {n_draws:,} posterior draws would need {size / 2**30:.1f} GB of "
            f"memory, which exceeds the limit of {MAX_ARRAY_BYTES / 2**30:g} GB. Pass fewer rows at a time."
        )


@progress_bar("Generating posterior draws")
def _compute_per_draw_scores(fit: Fit, table: Table) -> xr.DataArray:
    monte_carlo = fit.posterior.monte_carlo
    validate_result_size(monte_carlo.n_draws, len(table), len(fit.labels))
    score = make_corrected_draw_scorer(fit.posterior, fit.predictive, np.arange(monte_carlo.n_draws))
    to_delta = select_delta_map(fit, per_draw=True)
    log_pi = np.log(fit.pi_draws.T)[:, None]
    scores = map_blocks(fit, table, lambda z: to_delta(score(z) + log_pi, z).T, n_draws=monte_carlo.n_draws, axis=1)
    return ScoreDraws(label_draws(scores, monte_carlo.n_chains, "score", obs=table.row_labels, label=fit.labels))
