"""The sample means and their tests, and the posterior means and resolved priors of a fit, in the units of X."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc, stdtrit

from bayesda.dataset.replicates import sum_by_id
from bayesda.inference.fit import Fit
from bayesda.reports.effective_statistics import count_independent_rows
from bayesda.scoring.intervals import INTERVAL_COLUMNS, Interval
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.statistics.weights import normalize_within_classes
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR


def _iterate_reference_levels(fit: Fit) -> Iterator[tuple[int, Array]]:
    """Yield the column index of each one-hot feature's reference (most frequent) level, and its modeled indices."""
    columns = fit.columns
    for j in np.intersect1d(
        columns.input_indices[columns.get_coded_mask(columns.one_hot_levels)],
        columns.input_indices[fit.space.column_indices],
    ):
        level_indices = np.flatnonzero(columns.input_indices == j)
        dropped_indices = np.setdiff1d(level_indices, fit.space.column_indices)
        yield (
            dropped_indices[fit.require_statistics().center[dropped_indices].argmax()],
            np.intersect1d(level_indices, fit.space.column_indices),
        )


def _map_to_coded_columns(fit: Fit, vectors: Array) -> Array:
    """Map differences (..., p) of standardized features to all coded columns, in the units of X.

    A dropped column is constant, or is one minus the sum of the other levels' indicators, or is reconstructed by
    regression on the selected columns.
    """
    columns = fit.expand_columns(vectors * fit.space.scale)
    selected_indices, scale = fit.space.column_indices, fit.space.scale
    if len(selected_indices) == len(fit.columns):
        return columns
    statistics = fit.require_statistics()
    offsets = (statistics.means - statistics.center)[statistics.counts > 0]
    is_varying = statistics.find_varying_columns().any(axis=0) | (
        (offsets**2).mean(axis=0) > statistics.rounding_variance
    )
    collinear_indices = np.setdiff1d(
        np.flatnonzero(is_varying & fit.columns.get_coded_mask(fit.dropped_names)), selected_indices
    )
    for reference_index, modeled_indices in _iterate_reference_levels(fit):
        columns[..., reference_index] = -columns[..., modeled_indices].sum(axis=-1)
    if len(collinear_indices):

        def compute_cross_products(column_indices: Array) -> Array:
            total = (
                statistics.compute_pooled_cross_products(selected_indices, column_indices)
                + offsets[:, selected_indices].T @ offsets[:, column_indices]
            )
            return total / scale[:, None]

        columns[..., collinear_indices] = (
            vectors
            @ np.linalg.lstsq(
                compute_cross_products(selected_indices) / scale, compute_cross_products(collinear_indices)
            )[0]
        )
    return columns


def compute_class_means(fit: Fit) -> Array:
    """Return E[mu], with shape (all classes, all coded columns)."""
    center = np.zeros(len(fit.columns)) if fit.statistics is None else fit.statistics.center
    center[fit.space.column_indices] = fit.space.center
    for reference_index, modeled_indices in _iterate_reference_levels(fit):
        center[reference_index] = 1 - center[modeled_indices].sum()
    center[fit.columns.get_coded_mask(fit.columns.empty_names)] = np.nan
    means = center + _map_to_coded_columns(fit, fit.space.to_features(fit.posterior.mean_location()))
    return fit.expand_classes(means, np.nan)


def argsort_coded_columns(fit: Fit, column_indices: Array) -> Array:
    """Return the permutation of the increasing `column_indices` that puts the levels of ordered features in order."""
    return np.lexsort((fit.columns.level_ranks[column_indices], fit.columns.input_indices[column_indices]))


def _average_within_groups(rows: Rows) -> Rows:
    """Return one row for each (group, class) pair: the weighted mean of its observed values, with its mean weight."""
    rows = rows.take(rows.weights > 0)
    cell_ids, weights = rows.group_class_ids, rows.weights[:, None]
    with np.errstate(invalid="ignore"):  # the mean of no observed values is missing
        means = sum_by_id(cell_ids, weights * np.nan_to_num(rows.values)) / sum_by_id(
            cell_ids, weights * ~np.isnan(rows.values)
        )
    class_indices = rows.codes[np.unique(cell_ids, return_index=True)[1]]
    mean_weights = np.bincount(cell_ids, rows.weights) / np.bincount(cell_ids)
    return Rows(means, class_indices, normalize_within_classes(mean_weights, class_indices))


def tabulate_sample_means(fit: Fit, rows: Rows | None, interval: Interval) -> pd.DataFrame:
    """Tabulate the sample mean of each class and coded column, with a t interval that uses no prior and no pooling.

    The mean of an indicator column is a proportion, and gets Jeffreys' interval. If the training `rows` have groups,
    the observations are the group means.
    """
    statistics = fit.require_statistics().undiscounted
    if rows is not None and rows.groups is not None:
        rows = rows if fit.outlier_replacement is None else fit.outlier_replacement.apply_to_rows(rows)
        observed = _average_within_groups(rows).summarize(statistics).observed
        counts = observed.counts
    else:
        observed = statistics.observed
        counts = observed.counts * (count_independent_rows(fit, None) / statistics.counts.clip(POSITIVE_FLOOR))[:, None]
    counts = counts * ~fit.columns.get_coded_mask(fit.columns.empty_names)
    means = np.where(counts > 0, observed.means, np.nan)
    df = np.where(counts > 1 + CANCELLATION_TOLERANCE, counts - 1, np.nan)
    standard_errors = np.sqrt(observed.sums_of_squares.clip(0) / observed.counts.clip(POSITIVE_FLOOR) / df)
    margins = stdtrit(df, (1 + interval.prob) / 2) * standard_errors
    estimates = np.stack([means, means - margins, means + margins], axis=-1)
    is_proportion = fit.columns.is_indicator & (counts > 0)
    estimates[is_proportion] = interval.estimate_proportion(
        (means.clip(0, 1) * counts)[is_proportion], counts[is_proportion]
    )
    values = np.dstack([estimates, standard_errors * np.sqrt(counts), counts])[fit.class_order]
    column_order = argsort_coded_columns(fit, np.arange(len(fit.columns)))
    values, names = values[:, column_order], [fit.columns.coded_names[j] for j in column_order]
    index = pd.MultiIndex.from_product([fit.labels[fit.class_order], names], names=["label", "feature"])
    return pd.DataFrame(values.reshape(len(index), -1), index, [*INTERVAL_COLUMNS, "sd", "rows"])


def tabulate_anova(means: pd.DataFrame, class_count: int) -> pd.DataFrame:
    """Return the one-way analysis of variance of each feature, from the table of `tabulate_sample_means`."""
    estimates, sd, counts = (means[name].to_numpy().reshape(class_count, -1) for name in ("estimate", "sd", "rows"))
    offsets = np.nan_to_num(estimates - np.fmin.reduce(estimates))
    offsets *= offsets > POSITIVE_FLOOR * np.abs(estimates)  # the means of a constant column differ by rounding error
    df_between, df_within = (np.count_nonzero(counts, axis=0) - 1).clip(0), (counts - 1).clip(0).sum(axis=0)
    within = np.nansum((counts - 1) * sd**2, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant or empty column has no test
        between = (counts * (offsets - (counts * offsets).sum(axis=0) / counts.sum(axis=0)) ** 2).sum(axis=0)
        wilks_lambda, f_ratio = within / (within + between), between / df_between / (within / df_within)
    columns = {
        "wilks_lambda": np.where(np.isnan(f_ratio), np.nan, wilks_lambda),
        "F": f_ratio,
        "df_between": df_between,
        "df_within": df_within,
        "p_value": fdtrc(df_between, df_within, f_ratio),
    }
    return pd.DataFrame(columns, means.index.get_level_values("feature")[: counts.shape[1]])


def compute_class_covariances(fit: Fit) -> Array:
    """Return E[Sigma] over all coded columns: (p, p) if it is shared, otherwise (K, p, p)."""
    loadings = _map_to_coded_columns(fit, np.eye(fit.space.require_dense("covariance_").n_features))
    covariances = loadings.T @ fit.posterior.mean_covariance() @ loadings
    return covariances[0] if fit.posterior.shared else fit.expand_classes(covariances, np.nan)


def get_resolved_priors(fit: Fit) -> dict[str, Any]:
    """Return the priors with all defaults resolved, keyed by estimator parameter name."""
    return fit.posterior.get_prior_arguments(fit.units) | fit.proportions.to_user_units(fit.units)
