"""The linear rule of classes that share a covariance: Fisher's discriminant function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesda.distributions.categorical_regression import DiscreteRegression
from bayesda.inference.fit import Fit
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.scoring.intervals import label_draws
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names
from bayesda.utils.progress import progress_bar


class LinearRule(NamedTuple):
    """The linear scores coef x + intercept in the units of X, with one row per class."""

    coef: Array
    intercept: Array


def _select_gaussian_posterior(fit: Fit) -> ParameterPosterior:
    is_discrete = isinstance(fit.posterior.categorical_regression, DiscreteRegression)
    return fit.posterior.select_numeric() if is_discrete else fit.posterior


def _add_linear_term(
    regression: DiscreteRegression, compute_term: Callable[[Array], Array], numeric_slopes: Array, offsets: Array
) -> tuple[Array, Array]:
    """Add the score term of the categorical features to `numeric_slopes` (K, ..., p) and `offsets` (K, ...).

    `compute_term` maps rows to (K, n, ...). It is linear once its mean over the classes is subtracted.
    """
    layout, axis_count = regression.layout, len(regression.layout.category_indices)
    term = np.moveaxis(compute_term(np.eye(axis_count + 1, axis_count)), 1, -1)  # the last row is the origin
    term -= term.mean(axis=0)
    slopes = term[..., :-1] - term[..., -1:]
    slopes[..., layout.numeric_indices] += numeric_slopes[..., : len(layout.numeric_indices)]
    return slopes, offsets * bool(len(layout.numeric_indices)) + term[..., -1]


def compute_linear_rule(fit: Fit) -> LinearRule:
    """Return the rule at E[mu] and E[Sigma^-1]. For two classes it has one row: the log odds of the second class."""
    posterior = _select_gaussian_posterior(fit)
    means = posterior.mean_location()
    slopes = means @ posterior.mean_precision()[0]
    offsets = -np.vecdot(slopes, means) / 2
    if isinstance(regression := fit.posterior.categorical_regression, DiscreteRegression):
        slopes, offsets = _add_linear_term(regression, regression, slopes, offsets)
    coef = fit.space.to_features(slopes) / fit.space.scale
    intercept = fit.log_pi + offsets - coef @ fit.space.center
    rule = LinearRule(fit.expand_classes(fit.expand_columns(coef), 0.0), fit.expand_classes(intercept, -np.inf))
    return LinearRule(np.diff(rule.coef, axis=0), np.diff(rule.intercept)) if len(rule.coef) == 2 else rule


def aggregate_level_coefficients(coef: Array, fit: Fit) -> Array:
    """Reduce `coef` (classes, coded features) to one column for each column of X.

    A categorical feature gets the range of its levels' coefficients: the largest change that it can make to a score.
    """
    columns = fit.columns
    starts = np.searchsorted(columns.input_indices, np.arange(len(columns.input_names)))
    ranges = np.maximum.reduceat(coef, starts, axis=1) - np.minimum.reduceat(coef, starts, axis=1)
    return np.where(columns.get_coded_mask(columns.one_hot_levels)[starts], ranges, coef[:, starts])


@progress_bar("Generating posterior draws")
def draw_log_odds(fit: Fit, a: Any, b: Any) -> xr.Dataset:
    """Draw the terms of log p(a | x) / p(b | x) = intercept + coef' x.

    coef = Sigma^-1 (mu_a - mu_b)
    intercept = log(pi_a / pi_b) - (mu_a' Sigma^-1 mu_a - mu_b' Sigma^-1 mu_b) / 2

    Categorical features add their score term, which is linear too.
    """
    first_index, second_index = fit.get_class_indices([a, b], "log_odds")
    if first_index == second_index:
        raise ValueError(f"log_odds requires two different classes, but a and b are both {format_names([a])}.")
    draws = _select_gaussian_posterior(fit).draws
    slopes, offsets = draws.slope, -(draws.whitened_mean**2).sum(axis=-1) / 2
    if isinstance(regression := fit.posterior.categorical_regression, DiscreteRegression):
        slopes, offsets = _add_linear_term(
            regression,
            lambda z: regression(z)[..., None] + regression.compute_effect_gain(z, fit.posterior.effect_draws),
            slopes,
            offsets,
        )
    coef = (
        fit.space.draws_to_features(slopes[first_index] - slopes[second_index], fit.make_rng("log odds"))
        / fit.space.scale
    )
    prior_log_odds = np.log(fit.pi_draws[:, first_index] / fit.pi_draws[:, second_index])
    intercept = prior_log_odds + offsets[first_index] - offsets[second_index] - coef @ fit.space.center
    n_chains = fit.posterior.monte_carlo.n_chains
    return xr.Dataset(
        {"intercept": label_draws(intercept, n_chains), "coef": label_draws(coef, n_chains, feature=fit.feature_names)}
    )
