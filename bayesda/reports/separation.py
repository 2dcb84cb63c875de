"""The Mahalanobis distance gamma between each pair of classes, in their pooled covariance.

The model's posterior draws depend strongly on the prior when the feature count is close to the row count. This module
therefore uses the sampling distribution of the sample distance, which is valid for any shared covariance. Duplicate
rows count as one observation.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.integrate import cumulative_trapezoid
from scipy.special import betaincinv, fdtrc, ndtri
from scipy.stats import ncf

from bayesda.evaluation.simulated_cv import EFFECTIVE_ROW_FRACTION, run_simulated_trials
from bayesda.inference.fit import Fit
from bayesda.inference.pipeline import fit_linear_surrogate
from bayesda.reports.canonical_variates import compute_pooled_factors
from bayesda.reports.effective_statistics import (
    compute_effective_standardized,
    compute_effective_statistics,
    compute_mean_weights,
)
from bayesda.scoring.intervals import QUANTILE_GRID, Interval, label_draws
from bayesda.statistics.collinearity import find_independent_columns
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_FINITE_VARIANCE_DF
from bayesda.utils.progress import progress_bar

# The posterior of gamma is evaluated on this many points, within this many approximate sd of its center.
_GRID_POINTS, _GRID_SDS = 100, 6
# Above this noncentrality the series for the F density is slow, and its normal limit is equally accurate.
_MAX_NONCENTRALITY = 1e5


class _ClassPairs(NamedTuple):
    """The class indices and the display name of every pair of classes."""

    first: Array
    second: Array
    names: list[str]

    @classmethod
    def from_fit(cls, fit: Fit) -> _ClassPairs:
        labels = fit.labels
        first, second = fit.class_order[np.array(np.triu_indices(len(labels), 1))]
        return cls(first, second, [f"{a} vs {b}" for a, b in zip(labels[first], labels[second], strict=True)])

    def compute_sizes(self, counts: Array) -> Array:
        """Return n_a n_b / (n_a + n_b) for each pair."""
        first, second = counts[self.first], counts[self.second]
        return first * second / np.maximum(first + second, np.finfo(float).tiny)


class _SampleDistances(NamedTuple):
    """Each pair's sample D^2 and size (NaN and 0 if a class has no rows), and the pooled degrees of freedom."""

    squared_distances: Array
    sizes: Array
    df: float


def _compute_sample_distances(fit: Fit, pairs: _ClassPairs) -> _SampleDistances | None:
    """Return the sample distances, or None if there are no statistics or the pooled covariance is near-singular."""
    if fit.standardized is None:
        return None
    data = compute_effective_standardized(fit)
    if (
        data.pooled_df < data.n_features + MIN_FINITE_VARIANCE_DF
        or not find_independent_columns(data.pooled_scatter).all()
    ):
        return None
    whitened = np.linalg.solve(np.linalg.cholesky(data.pooled_scatter / data.pooled_df), data.means.T).T
    whitened[data.counts == 0] = np.nan
    squared_distances = ((whitened[pairs.first] - whitened[pairs.second]) ** 2).sum(axis=1)
    return _SampleDistances(squared_distances, pairs.compute_sizes(compute_mean_weights(data)), data.pooled_df)


def _compute_gamma_quantiles(squared_distances: Array, sizes: Array, p: int, df: float) -> Array:
    """Return quantiles (1000, pairs) of gamma's posterior under a flat prior, given the sample D^2.

    Let m = n_a n_b / (n_a + n_b) be a pair's entry in `sizes`. By Hotelling, m D^2 (df - p + 1) / (df p) follows
    F(p, df - p + 1) with noncentrality m gamma^2.
    """
    denominator_df = df - p + 1
    center = np.sqrt(np.maximum(squared_distances * denominator_df / df - p / sizes, 0))
    approximate_sd = np.sqrt((1 + np.sqrt(p)) / sizes + squared_distances / df)
    grid = np.linspace(
        np.maximum(center - _GRID_SDS * approximate_sd, 0), center + _GRID_SDS * approximate_sd, _GRID_POINTS
    )
    statistic = squared_distances * sizes * denominator_df / (df * p)
    noncentrality = sizes * grid**2
    variance = 1 / sizes + center**2 / (2 * denominator_df)
    density = np.exp(-((grid - center) ** 2) / (2 * variance))
    # For means that are equal up to rounding, the F density is 0 or overflows for every gamma, so use the normal limit.
    use_exact_density = (noncentrality[-1] < _MAX_NONCENTRALITY) & (statistic > CANCELLATION_TOLERANCE)
    density[:, use_exact_density] = np.nan_to_num(
        ncf.pdf(statistic[use_exact_density], p, denominator_df, noncentrality[:, use_exact_density])
    )
    cumulative = cumulative_trapezoid(density, axis=0, initial=0)
    cdfs_and_grids = zip(cumulative.T, grid.T, strict=True)
    return np.reshape(
        [np.interp(QUANTILE_GRID * cdf[-1], cdf, points) for cdf, points in cdfs_and_grids], (-1, len(QUANTILE_GRID))
    ).T


def _draw_pair_distances(fit: Fit, pairs: _ClassPairs, sample: _SampleDistances | None) -> xr.DataArray:
    if sample is not None:
        has_rows = sample.sizes > 0
        quantiles = np.full((len(QUANTILE_GRID), len(has_rows)), np.nan)
        quantiles[:, has_rows] = _compute_gamma_quantiles(
            sample.squared_distances[has_rows], sample.sizes[has_rows], fit.space.n_features, sample.df
        )
        return label_draws(fit.make_rng("distance").permuted(quantiles, axis=0), 1, "gamma", pair=pairs.names)
    if fit.can_refit:
        raise ValueError(
            "separation(kind='draws') is not available, because the data bound the distances only from below. The "
            "pooled covariance matrix is singular or nearly so: there are too few rows for the number of features, or "
            "a column is constant within every class. Call separation() to get the lower bounds."
        )
    # An imported posterior cannot be refitted to compute a bound, so use its draws.
    whitened = np.linalg.solve(compute_pooled_factors(fit), fit.posterior.draws.mean.mT)
    gamma = np.linalg.norm(whitened[..., pairs.first] - whitened[..., pairs.second], axis=1)
    return label_draws(gamma, fit.posterior.monte_carlo.n_chains, "gamma", pair=pairs.names)


@progress_bar("Measuring distances")
def draw_distances(fit: Fit) -> xr.DataArray:
    """Draw gamma independently for each pair of classes."""
    pairs = _ClassPairs.from_fit(fit)
    return _draw_pair_distances(fit, pairs, _compute_sample_distances(fit, pairs))


def _compute_lower_bounds(fit: Fit, pairs: _ClassPairs, prob: float) -> Array:
    """Return a lower bound on each pair's gamma, from an upper bound on its cross-validated error rate.

    The bound holds because no linear rule has an error rate below Phi(-gamma / 2).
    """
    trials = run_simulated_trials(fit_linear_surrogate(fit, compute_effective_statistics(fit)))
    n_classes = len(fit.labels)
    counts = np.bincount(trials[0].rows.codes, minlength=n_classes).clip(1e-9)
    # Entry (a, b) is the fraction of class a's rows that score no higher for a than for b.
    confusion = np.zeros((n_classes, n_classes))
    for trial in trials:
        class_indices = trial.rows.codes
        log_likelihood = trial.log_proba - fit.log_pi
        is_outscored = log_likelihood >= np.take_along_axis(log_likelihood, class_indices[:, None], axis=1)
        np.add.at(confusion, class_indices, is_outscored / counts[class_indices, None] / len(trials))
    error = (confusion[pairs.first, pairs.second] + confusion[pairs.second, pairs.first]) / 2
    n_trials = EFFECTIVE_ROW_FRACTION * 4 * pairs.compute_sizes(counts)
    error_upper_bound = betaincinv(error * n_trials + 0.5, (1 - error).clip(0) * n_trials + 0.5, prob)
    return np.maximum(-2 * ndtri(error_upper_bound), 0)


def _find_nonsignificant_pairs(sample: _SampleDistances, p: int, prob: float) -> Array:
    """Return a mask of the pairs for which Hotelling's test does not reject gamma = 0 at level (1 - prob) / 2."""
    f_ratio = sample.squared_distances * sample.sizes * (sample.df - p + 1) / (sample.df * p)
    return fdtrc(p, sample.df - p + 1, f_ratio) > (1 - prob) / 2


@progress_bar("Measuring distances")
def tabulate_separation(fit: Fit, interval: Interval) -> pd.DataFrame:
    """Tabulate the distances with intervals and plug-in values, or only lower bounds if the covariance is singular."""
    pairs = _ClassPairs.from_fit(fit)
    if (sample := _compute_sample_distances(fit, pairs)) is not None:
        table = interval.tabulate(_draw_pair_distances(fit, pairs, sample)).assign(
            plugin=np.sqrt(sample.squared_distances)
        )
        table.loc[_find_nonsignificant_pairs(sample, fit.space.n_features, interval.prob), "lower"] = 0.0
        return table
    if not fit.can_refit:
        return interval.tabulate(_draw_pair_distances(fit, pairs, None)).assign(plugin=np.nan)
    columns = {
        "estimate": np.nan,
        "lower": _compute_lower_bounds(fit, pairs, interval.prob),
        "upper": np.inf,
        "plugin": np.nan,
    }
    return pd.DataFrame(columns, pd.Index(pairs.names, name="pair"))
