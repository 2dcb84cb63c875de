"""Decomposition of each row's log odds into contributions of the input columns.

A column is removed by marginalization, which needs no refit and no background data. With few columns, the contributions
are Shapley values of the model's scores. With many, they are the Aumann-Shapley values (see
`scoring/aumann_shapley.py`) of Gaussian classes with the model's means and covariances. In between they are a weighted
mean of both. The residual of the model's log odds is distributed in proportion to the absolute contributions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import gen_batches

from bayesda.dataset.replicates import sum_by_id
from bayesda.inference.fit import Fit
from bayesda.scoring.aumann_shapley import CovarianceSpectrum, decompose_log_ratio
from bayesda.scoring.discriminant_scores import validate_result_size
from bayesda.scoring.intervals import label_draws
from bayesda.scoring.probabilities import compute_log_proba
from bayesda.scoring.shapley import ShapleyDesign
from bayesda.statistics.marginalization import IncompleteRows, MissingPatterns
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE, MIN_REPORT_DRAW_COUNT
from bayesda.utils.progress import collect_with_progress, progress_bar
from bayesda.utils.threads import thread_map_after_first

# Balanced permutations score 2 m^2 subsets of m columns, each with a linear solve. So the weight of the Shapley values
# falls linearly from 1 to 0 over this range of m.
_SHAPLEY_COLUMN_RANGE = (32, 40)
_PRIOR_LABEL = "prior"


@dataclass(frozen=True)
class _Contrast:
    """The log likelihood ratio of the first class in `pair` (2,) against the second.

    Methods take coded rows `values` (n, P) and a mask `is_unseen` of the missing values to treat as uninformative.
    Contributions have shape (n, input columns).
    """

    fit: Fit
    pair: Array

    @cached_property
    def input_indices(self) -> Array:
        """The index (p,) of each feature's input column."""
        return self.fit.columns.input_indices[self.fit.space.column_indices]

    def sum_by_column(self, contributions: Array) -> Array:
        """Sum feature `contributions` (n, p) by input column."""
        summed = sum_by_id(self.input_indices, contributions.T).T
        return np.pad(summed, ((0, 0), (0, len(self.fit.columns.input_names) - summed.shape[1])))

    def compute_log_ratio(self, values: Array, is_unseen: Array) -> Array:
        """Return the approximate log likelihood ratio (n,) of the two classes."""
        z = self.fit.space.embed(values)
        if isinstance(z, IncompleteRows):
            z = replace(z, is_unseen=is_unseen[:, self.fit.space.column_indices])
        first, second = self.fit.predictive.approximate_log_likelihood(z)[self.pair]
        return first - second

    @cached_property
    def player_indices(self) -> Array:
        """Indices of the input columns in use, sorted by name so that results do not depend on column order."""
        column_indices = np.unique(self.input_indices)
        return column_indices[np.argsort(np.array(self.fit.columns.input_names)[column_indices])]

    @cached_property
    def design(self) -> ShapleyDesign:
        return ShapleyDesign.from_player_count(len(self.player_indices))

    def compute_shapley_values(self, values: Array, is_unseen: Array) -> Array:
        is_hidden = ~self.design.subsets @ (self.player_indices[:, None] == self.fit.columns.input_indices)
        masked = np.where(is_hidden[:, None], np.nan, values).reshape(-1, values.shape[1])
        scores = self.compute_log_ratio(masked, (is_hidden[:, None] | is_unseen).reshape(masked.shape))
        contributions = np.zeros((len(values), len(self.fit.columns.input_names)))
        contributions[:, self.player_indices] = (self.design.weights @ scores.reshape(len(is_hidden), -1)).T
        return contributions

    @cached_property
    def _loadings(self) -> Array:
        return self.fit.space.to_features(np.eye(self.fit.space.n_axes))

    def _select_pair(self, covariances: Array) -> Array:
        return covariances if len(covariances) == 1 else covariances[self.pair]

    @cached_property
    def _covariances(self) -> Array:
        return self._select_pair(self.fit.posterior.mean_covariance())

    @cached_property
    def _spectra(self) -> list[CovarianceSpectrum]:
        return [CovarianceSpectrum.from_covariance(covariance, self._loadings) for covariance in self._covariances]

    @cached_property
    def _means(self) -> Array:
        return self.fit.space.to_features(self.fit.posterior.mean_location()[self.pair])

    def compute_gaussian_contributions(self, values: Array, means: Array, covariances: Array | None = None) -> Array:
        """Return the contributions for Gaussian classes with standardized `means` (2, p).

        `covariances` defaults to the posterior mean covariances.
        """
        rows = self.fit.space.standardize(values)
        contributions = np.zeros(rows.shape)
        is_missing = np.isnan(rows)
        order, starts, _ = MissingPatterns.from_mask(is_missing)
        complete_indices = np.flatnonzero(~is_missing.any(axis=1))
        for row_indices in filter(len, [complete_indices, *np.split(order, starts[1:-1])]):
            is_observed = ~is_missing[row_indices[0]]
            if is_observed.all() and covariances is None:
                contributions[row_indices] = decompose_log_ratio(rows[row_indices], means, self._spectra)
            elif is_observed.any():
                matrices = self._covariances if covariances is None else covariances
                spectra = [
                    CovarianceSpectrum.from_covariance(matrix, self._loadings[:, is_observed]) for matrix in matrices
                ]
                contributions[np.ix_(row_indices, is_observed)] = decompose_log_ratio(
                    rows[np.ix_(row_indices, is_observed)], means[:, is_observed], spectra
                )
        return self.sum_by_column(contributions)

    @cached_property
    def temperature(self) -> float:
        """The change in the model's log ratio between the two class means, divided by that of the Gaussian classes."""
        space = self.fit.space
        values = self.fit.expand_columns(self._means * space.scale + space.center)
        model_ratios = self.compute_log_ratio(values, np.zeros(values.shape, bool))
        gaussian_ratios = self.compute_gaussian_contributions(values, self._means).sum(axis=1)
        return max(model_ratios[0] - model_ratios[1], 0) / max(
            gaussian_ratios[0] - gaussian_ratios[1], np.finfo(float).tiny
        )

    @cached_property
    def informative_indices(self) -> Array:
        """Indices of the input columns with informative missingness."""
        return self.input_indices[self.fit.find_informative_missingness()]

    def compute_aumann_shapley_values(self, values: Array, is_unseen: Array) -> Array:
        contributions = self.temperature * self.compute_gaussian_contributions(values, self._means)
        for column in self.informative_indices:
            is_missing = np.isnan(values) & (self.fit.columns.input_indices == column)
            contributions[:, column] += self.compute_log_ratio(values, is_unseen) - self.compute_log_ratio(
                values, is_unseen | is_missing
            )
        return contributions

    def draw_parameters(self) -> list[tuple[Array, Array | None]]:
        """Return posterior draws of the pair's means and covariances. The covariances are None for wide data."""
        posterior = self.fit.posterior
        # Each draw costs an eigendecomposition.
        draws_per_chain = posterior.monte_carlo.compute_thinned_length(MIN_REPORT_DRAW_COUNT)
        if not self.fit.space.has_feature_covariances:
            return [(means[self.pair], None) for means in posterior.draw_feature_means(self.fit.space, draws_per_chain)]
        draws = posterior.draws.take(posterior.monte_carlo.get_thinned_indices(draws_per_chain))
        return [
            (mean[self.pair], self._select_pair(covariance))
            for mean, covariance in zip(draws.mean, draws.compute_covariance(), strict=True)
        ]


def _map_with_progress[T](function: Callable[[T], Array], items: list[T]) -> list[Array]:
    return collect_with_progress("Explaining", thread_map_after_first(function, items), len(items))


def _build_contrast(fit: Fit, a: Any, b: Any) -> _Contrast:
    pair = np.concatenate([fit.get_class_indices(label, name) for name, label in (("a", a), ("b", b))])
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"a and b must be two different classes; got {a=} and {b=}.")
    return _Contrast(fit, pair)


@progress_bar("Explaining")
def explain(fit: Fit, table: Table, a: Any, b: Any) -> pd.DataFrame:
    """Return each column's contribution to the log odds of `a` against `b`. See `BayesianLDA.explain`."""
    contrast = _build_contrast(fit, a, b)
    shapley_weight = np.interp(len(contrast.player_indices), _SHAPLEY_COLUMN_RANGE, [1, 0])
    methods = [
        (shapley_weight, contrast.compute_shapley_values),
        (1 - shapley_weight, contrast.compute_aumann_shapley_values),
    ]

    def explain_batch(rows: slice) -> Array:
        values, is_unseen = table.read_finite_block(rows), table.find_unseen_levels(rows)
        has_missing, has_no_unseen_level = (
            contrast.sum_by_column(mask[:, fit.space.column_indices]) > 0 for mask in (np.isnan(values), ~is_unseen)
        )
        is_uninformative = has_missing & ~(
            has_no_unseen_level & np.isin(np.arange(has_missing.shape[1]), contrast.informative_indices)
        )
        return np.where(
            is_uninformative, 0, sum(weight * decompose(values, is_unseen) for weight, decompose in methods if weight)
        )

    cells_per_row = len(fit.columns) * (len(contrast.design.subsets) if shapley_weight else 8)
    contributions = np.vstack(
        _map_with_progress(explain_batch, list(gen_batches(len(table), max(BLOCK_SIZE // cells_per_row, 1))))
    )
    (log_a, log_b), prior = compute_log_proba(fit, table)[:, contrast.pair].T, -np.diff(fit.log_pi[contrast.pair])
    residual = log_a - log_b - prior - contributions.sum(axis=1)
    absolute_sums = np.abs(contributions).sum(axis=1)
    contributions += np.abs(contributions) * (residual / np.where(absolute_sums > 0, absolute_sums, np.inf))[:, None]
    prior = prior + np.where(absolute_sums > 0, 0, residual)

    names = [f"{name} (feature)" if name == _PRIOR_LABEL else name for name in table.column_labels]
    explanation = pd.DataFrame(
        np.c_[contributions, prior], table.index, pd.Index([*names, _PRIOR_LABEL], tupleize_cols=False)
    )
    explanation.attrs = {"a": a, "b": b}
    return explanation


@progress_bar("Explaining")
def draw_explanations(fit: Fit, table: Table, a: Any, b: Any) -> xr.DataArray:
    """Return draws of the contributions, centered on `explain`, with the posterior spread of Gaussian classes."""
    contrast = _build_contrast(fit, a, b)
    parameters = contrast.draw_parameters()
    validate_result_size(len(parameters), len(table), len(fit.columns.input_names) + 1)
    point_estimate, values = explain(fit, table, a, b), table.read_finite_block()
    draws = contrast.temperature * np.array(
        _map_with_progress(lambda draw: contrast.compute_gaussian_contributions(values, *draw), parameters)
    )
    first, second = np.log(fit.pi_draws[: len(draws), contrast.pair]).T
    draws = np.dstack([draws, np.outer(first - second, np.ones(len(table)))])
    draws += point_estimate.to_numpy() - draws.mean(axis=0)
    labeled = label_draws(
        draws, fit.posterior.monte_carlo.n_chains, "part", obs=table.row_labels, feature=point_estimate.columns
    )
    return labeled.assign_attrs(point_estimate.attrs)
