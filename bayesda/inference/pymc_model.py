"""The PyMC model that defines the posterior. It observes the rows, or their class statistics at no cost per row."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from bayesda.distributions.categorical_regression import CategoricalRegression, DiscreteRegression, GaussianRegression
from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.distributions.symbolic import compute_half_squared_norm, compute_log_diagonal, compute_log_gram_jacobian
from bayesda.distributions.symbolic_rows import RowCorrection, compute_masked_gaussian_logp, observe_rows
from bayesda.distributions.whitening import Whitened, WhitenedCovariance
from bayesda.inference.generative_model import GenerativeModel
from bayesda.priors.base import CholeskyDistribution, Units, VariableNames
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array
from bayesda.utils.precision import use_float64


@use_float64()
def build_model(generative: GenerativeModel, rows: Rows | None = None, row_labels: pd.Index | None = None) -> pm.Model:
    """Build the PyMC model, observing `rows` or, if they are None, the class statistics.

    The free variables are those of `idata_`, in the user's units. Their transforms whiten them for NUTS.
    """
    units, regression = generative.units, generative.regression
    factor_prior = generative.prior.covariance.to_pymc()
    space = units.space.require_dense("A PyMC model")
    with pm.Model(coords={"class": units.labels}) as model:
        pi = generative.proportions.to_pymc()
        mean, chol = pt.zeros((len(units.labels), 0)), pt.zeros((1, 0, 0))
        if regression is None or len(regression.layout.numeric_indices):
            mean, chol = _add_numeric_parameters(generative, factor_prior)
        effects = log_probabilities = None
        if isinstance(regression, DiscreteRegression):
            effects, log_probabilities = _add_level_probabilities(regression, units)
        elif regression is not None:
            effects = _add_indicator_effects(regression, units)
        full_mean, full_factor = (
            (mean, chol) if regression is None else _join_parameters(regression, mean, chol, effects)
        )
        full_mean, full_factor = space.center + space.scale * full_mean, space.scale[:, None] * full_factor
        if regression is not None:
            _add_full_parameters(full_mean, full_factor, units, generative.shared)
        if rows is None:
            _observe_statistics(generative, pi, mean, chol, effects)
            if isinstance(regression, DiscreteRegression):
                pm.Potential("levels", (regression.levels.counts * log_probabilities).sum())
            return model

        rows = rows.take(np.repeat(np.arange(len(rows)), rows.weights.astype(int)))
        model.add_coord("obs", range(len(rows)) if row_labels is None else row_labels)
        # If the means were indexed by `y` itself, predictive draws of `x` would be for resampled labels.
        class_indices = pm.Data("class_code", rows.codes, dims="obs")
        pm.Categorical("y", pi, observed=class_indices, dims="obs")
        values = rows.values[:, space.column_indices].astype(float)
        row_mean, correction = model["mu"][class_indices], None
        if isinstance(regression, DiscreteRegression):  # the dependence of x on the levels is fixed
            correction = _build_level_correction(regression, units, log_probabilities, class_indices)
            shrunk_mean, sample_mean = (
                _join_parameters(regression, mean, chol, pt.as_tensor(fixed_effects))[0][class_indices]
                for fixed_effects in (
                    regression.effects,
                    regression.compute_sample_effects(generative.full_statistics.means),
                )
            )
            is_imputed = np.isnan(values[:, regression.layout.numeric_features]).any(axis=1, keepdims=True)
            row_mean = space.center + space.scale * (
                pt.where(is_imputed, sample_mean, shrunk_mean) if is_imputed.any() else shrunk_mean
            )
        observe_rows(
            values,
            row_mean,
            full_factor[0] if full_factor.type.shape[0] == 1 else full_factor[class_indices],
            generative.prior.degrees_of_freedom and generative.prior.degrees_of_freedom.to_pymc(),
            np.ones(space.n_features, bool) if regression is None else regression.layout.category_indices < 0,
            correction,
        )
    return model


def _add_full_parameters(mean: Any, factor: Any, units: Units, shared: bool) -> None:
    """Add `mu` and `Sigma` over both the numeric features and the indicator columns, as in `idata_`."""
    pm.modelcontext(None).add_coords(dict.fromkeys(("feature", "feature_bis"), units.features.tolist()))
    pm.Deterministic("mu", mean, dims=("class", "feature"))
    covariance = factor @ factor.mT
    if shared:
        pm.Deterministic("Sigma", covariance[0], dims=("feature", "feature_bis"))
    else:
        per_class_covariance = pt.broadcast_to(covariance, (len(units.labels), *covariance.shape[1:]))
        pm.Deterministic("Sigma", per_class_covariance, dims=("class", "feature", "feature_bis"))


def _add_numeric_parameters(generative: GenerativeModel, factor_prior: CholeskyDistribution) -> tuple[Any, Any]:
    """Add `mu`, `Sigma` and their priors. Return the standardized means (K, p) and Cholesky factors (G, p, p)."""
    prior, statistics, units = generative.prior, generative.numeric_statistics, generative.numeric_units
    names = generative.variable_names
    pm.modelcontext(None).add_coords(dict.fromkeys((names.feature, names.feature_bis), units.features.tolist()))
    collapsed = prior.means.collapse(statistics, shared=generative.shared)
    mode = prior.covariance.build_potential(collapsed).approximate_mode_factor()
    sd = (collapsed.n_obs + statistics.n_features) ** -0.5
    chol = _add_covariances(factor_prior, mode, sd, units.space.scale, generative.shared, names)
    mu = prior.means.to_pymc(chol, mode, statistics, units, names)
    return (mu - units.space.center) / units.space.scale, chol


def _add_level_probabilities(regression: DiscreteRegression, units: Units) -> tuple[Any, Any]:
    """Add `level_effect`, the log odds of Dirichlet probabilities. Return `effects` and the log probabilities."""
    levels, coding, m = regression.levels, regression.levels.coding, len(regression.residual)
    pm.modelcontext(None).add_coord("level", units.features[regression.layout.indicator_indices])

    def compute_log_probabilities(log_odds: Any) -> Any:
        padded = log_odds @ np.eye(m, len(coding.membership))
        return padded - pt.log(coding.sum_within_features(pt.exp(padded)))

    def dist(size: Any) -> Any:
        return coding.subtract_reference_levels(pt.log(pm.Gamma.dist(levels.prior_counts, 1)))

    variances = 1 / (levels.prior_counts + levels.counts)
    covariance = (
        variances[:, :m, None] * np.eye(m) + variances[:, m + coding.feature_indices, None] * coding.is_same_feature
    )
    log_odds = pm.CustomDist(
        "level_effect",
        dist=dist,
        logp=lambda value: (levels.prior_counts * compute_log_probabilities(value)).sum(axis=-1),
        support_point=lambda rv, size: pt.as_tensor(levels.log_odds),
        signature="->(m)",
        default_transform=Whitened(levels.log_odds, np.linalg.cholesky(covariance)),
        dims=("class", "level"),
    )
    log_probabilities = compute_log_probabilities(log_odds)
    changes = (pt.exp(log_probabilities) - levels.probabilities)[:, :m]
    return regression.effects + changes @ regression.error_map, log_probabilities


def _build_level_correction(
    regression: DiscreteRegression, units: Units, log_probabilities: Any, class_indices: Any
) -> RowCorrection:
    """Return the symbolic form of `DiscreteRegression.compute_level_correction`, in the user's units."""
    indices, gaussians = regression.layout.indicator_indices, regression.indicator_gaussians
    origin, scale, m = units.space.center[indices], units.space.scale[indices], len(indices)
    membership = regression.levels.coding.membership[:m]

    def logp(x: Any, observed_mask: Any, parameters: Any) -> Any:
        z, is_observed = (x[..., indices] - origin) / scale, observed_mask[..., indices]
        indicators = (regression.center + regression.scale * z) * is_observed
        references = (1 - indicators @ membership) * (is_observed @ membership > 0)
        level_logp = (pt.concatenate([indicators, references], axis=-1) * parameters[..., m:]).sum(-1)
        offsets, factor = scale * (z - parameters[..., :m]), scale[:, None] * gaussians.factor[0, 0]
        return level_logp - compute_masked_gaussian_logp(offsets, pt.as_tensor(factor), is_observed)

    return RowCorrection(logp, pt.concatenate([gaussians.mean[0], log_probabilities], axis=1)[class_indices])


def _add_indicator_effects(regression: GaussianRegression, units: Units) -> Any:
    pm.modelcontext(None).add_coord("level", units.features[regression.layout.indicator_indices])
    return pm.MvNormal(
        "level_effect",
        regression.prior_center,
        regression.prior_covariance,
        default_transform=Whitened(regression.effects, np.linalg.cholesky(regression.effect_covariance)),
        dims=("class", "level"),
    )


def _join_parameters(regression: CategoricalRegression, mean: Any, chol: Any, effects: Any) -> tuple[Any, Any]:
    """Combine the numeric parameters and indicator effects symbolically, as `CategoricalRegression.join_draws` does."""
    layout = regression.layout
    identity = np.eye(len(layout.category_indices))
    numeric_map = identity[:, layout.numeric_indices] + identity[:, layout.indicator_indices] @ regression.slopes
    residual_factor = (
        identity[:, layout.indicator_indices] @ regression.residual_factor @ identity[layout.indicator_indices]
    )
    if not len(layout.numeric_indices):
        return effects, pt.as_tensor(residual_factor[None])
    return (
        mean @ numeric_map.T + effects @ identity[layout.indicator_indices],
        numeric_map @ chol @ identity[layout.numeric_indices] + residual_factor,
    )


def _observe_statistics(generative: GenerativeModel, pi: Any, mean: Any, chol: Any, effects: Any) -> None:
    regression, full_statistics = generative.regression, generative.full_statistics
    if not generative.proportions.is_fixed:
        pm.Potential("labels", full_statistics.counts @ pt.log(pi))
    if regression is None or len(regression.layout.numeric_indices):
        pm.Potential("rows", _compute_log_likelihood(chol, mean, generative.numeric_statistics, generative.shared))
    if isinstance(regression, GaussianRegression):
        layout = regression.layout
        residuals = (
            full_statistics.means[:, layout.indicator_indices]
            - full_statistics.means[:, layout.numeric_indices] @ regression.slopes.T
            - effects
        )
        whitened = residuals @ np.linalg.inv(regression.residual_factor).T
        pm.Potential("levels", -full_statistics.counts @ (whitened**2).sum(axis=1) / 2)


def _add_covariances(
    factor_prior: CholeskyDistribution, mode: Array, sd: Array, scale: Array, shared: bool, names: VariableNames
) -> Any:
    """Add `Sigma` to the current model, and return its standardized Cholesky factors (G, p, p)."""
    group = 0 if shared else slice(None)
    user_mode = (scale[:, None] * mode)[group]

    def compute_standardized_factors(covariance: Any) -> Any:
        covariance = pt.specify_shape(covariance, user_mode.shape) / np.outer(scale, scale)
        return pt.specify_shape(pt.linalg.cholesky(covariance[None] if shared else covariance), mode.shape)

    def dist(size: Any) -> Any:
        factor = (scale[:, None] * factor_prior.dist(size))[group]
        return factor @ factor.mT

    def logp(covariance: Any) -> Any:
        chol = compute_standardized_factors(covariance)
        return (factor_prior.logp(chol) - compute_log_gram_jacobian(chol) - (len(scale) + 1) * np.log(scale).sum())[
            group
        ]

    covariance = pm.CustomDist(
        names.sigma,
        dist=dist,
        logp=logp,
        support_point=lambda rv, size: pt.as_tensor(user_mode @ user_mode.mT),
        signature="->(p,p)",
        default_transform=WhitenedCovariance(user_mode, sd[group]),
        dims=(*(() if shared else ("class",)), names.feature, names.feature_bis),
    )
    return compute_standardized_factors(covariance)


def _compute_log_likelihood(chol: Any, mu: Any, statistics: StandardizedStatistics, shared: bool) -> Any:
    """Return -sum_k [n_k log|Sigma| + tr(W_k Sigma^-1) + n_k (xbar_k - mu_k)' Sigma^-1 (xbar_k - mu_k)] / 2."""
    mean_differences = np.sqrt(statistics.counts)[:, None] * (statistics.means - mu)
    differences_by_group = (
        mean_differences.T[None] if shared else mean_differences[..., None]
    )  # (G, p, classes in the group)
    half_log_det = compute_log_diagonal(chol).sum(-1)
    within = compute_half_squared_norm(chol, compute_psd_factor(statistics.get_group_scatter(shared)))
    return -(
        statistics.get_group_counts(shared) * half_log_det
        + within
        + compute_half_squared_norm(chol, differences_by_group)
    ).sum()
