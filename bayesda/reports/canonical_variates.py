"""The posterior of the canonical variates, expressed as coefficients per feature."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesda.inference.fit import Fit
from bayesda.reports.parameters import argsort_coded_columns
from bayesda.scoring.intervals import SIGNIFICANT_Z_SCORE, Interval, label_draws
from bayesda.scoring.projection import CanonicalAxes, Projection, compute_central_axes, compute_pooled_covariance
from bayesda.utils.arrays import Array


class DiscriminantFunctions(NamedTuple):
    """The scores of `transform` as linear functions of X. Both tables have one column per canonical variate.

    `coefficients` has one row per feature, and the constant in its last row. `centroids` has the score of each class's
    posterior mean. `cutoff` is the score at which two classes are equally probable, and is None for more classes.
    """

    coefficients: pd.DataFrame
    centroids: pd.DataFrame
    cutoff: float | None


def compute_discriminant_functions(fit: Fit, component_count: int) -> DiscriminantFunctions:
    """Return the first `component_count` canonical variates in the units of X.

    Scores have unit variance within a class, so the log odds of class b against class a at the score s are
    (m_b - m_a) (s - (m_a + m_b) / 2) + log(pi_b / pi_a), where m are the centroids.
    """
    projection = Projection.from_fit(fit, component_count)
    slopes = fit.space.to_features(projection.directions) / fit.space.scale
    constants = -slopes @ fit.space.center - projection.directions @ projection.origin
    centroids = projection.apply(fit.posterior.mean_location())
    cutoff = None
    if len(centroids) == 2 and np.ptp(centroids[:, 0]):
        cutoff = float(centroids[:, 0].mean() - np.diff(fit.log_pi).item() / np.diff(centroids[:, 0]).item())
    components = pd.RangeIndex(1, component_count + 1, name="component")
    order = argsort_coded_columns(fit, fit.space.column_indices)
    feature_index = pd.Index([*fit.feature_names[order], "(constant)"], name="feature")
    return DiscriminantFunctions(
        pd.DataFrame(np.vstack([slopes.T[order], constants]), feature_index, components),
        pd.DataFrame(centroids, pd.Index(fit.labels, name="label"), components).iloc[fit.class_order],
        cutoff,
    )


def compute_pooled_factors(fit: Fit) -> Array:
    """Return a factor (S, q, q) of each draw's covariance, pooled over the classes unless it is shared."""
    factor = fit.posterior.draws.factor
    if fit.posterior.shared:
        return factor[:, 0]
    return np.linalg.cholesky(
        sum(weight * factor[:, k] @ factor[:, k].mT for k, weight in enumerate(fit.pooling_weights))
    )


def _align_directions(draws: CanonicalAxes, central: CanonicalAxes, covariance: Array) -> Array:
    """Rotate each draw's directions (S, r, q) to align with the `central` axes.

    Axes whose singular values do not differ significantly have no identifiable order, so each such group is rotated
    jointly (orthogonal Procrustes). A single axis can only change sign.
    """
    sd = draws.singular_values.std(axis=0)
    is_distinct = -np.diff(central.singular_values) > SIGNIFICANT_Z_SCORE * np.hypot(sd[:-1], sd[1:])
    overlap = central.directions @ covariance @ draws.directions.mT
    aligned = np.empty_like(draws.directions)
    for group in np.split(np.arange(len(sd)), np.flatnonzero(is_distinct) + 1):
        left, _, right = np.linalg.svd(overlap[:, group[:, None], group])
        aligned[:, group] = left @ right @ draws.directions[:, group]
    return aligned


def _compute_feature_coefficients(
    fit: Fit, directions: Array, factor: Array, rng: np.random.Generator | None
) -> dict[str, Array]:
    """Return the raw, standardized and structure coefficients of `directions` a (..., r, q).

    `factor` is the factor of Sigma. Pass `rng` for posterior draws and None for a point estimate. The structure
    coefficient is the within-class correlation of feature j with the variate, (Sigma a)_j / sd_j.
    """

    def map_to_features(vectors: Array) -> Array:
        return fit.space.to_features(vectors) if rng is None else fit.space.draws_to_features(vectors, rng)

    coefficients = map_to_features(directions)
    covariances = map_to_features(directions @ factor @ factor.mT)
    sd = fit.space.compute_feature_sd(factor)[..., None, :]
    return {
        "scalings": coefficients / fit.space.scale,
        "standardized": coefficients * sd,
        "structure": np.clip(covariances / sd, -1, 1),
    }


def compute_canonical_variates(
    fit: Fit, dimensions: pd.DataFrame, interval: Interval | None, n_components: int | None = None
) -> xr.Dataset:
    """Return draws of the leading canonical variates or, with `interval`, their summary around the central axes.

    Aligning the draws understates the uncertainty of an axis that is pure noise, so the coefficients are NaN for
    components that are not `supported` in `dimensions`.
    """
    covariance = compute_pooled_covariance(fit)
    central = compute_central_axes(fit, covariance)
    factors = compute_pooled_factors(fit)
    axes = CanonicalAxes.from_means(fit.posterior.draws.mean, factors, fit.pi)
    component_slice = slice(n_components or fit.n_components)
    components = np.arange(1, len(central.singular_values) + 1)[component_slice]
    n_chains = fit.posterior.monte_carlo.n_chains

    aligned = _align_directions(axes, central, covariance)[:, component_slice]
    draws = {
        name: label_draws(values.mT, n_chains, feature=fit.feature_names, component=components)
        for name, values in _compute_feature_coefficients(fit, aligned, factors, fit.make_rng("axes")).items()
    }
    draws["explained"] = label_draws(axes.explained_ratio[:, component_slice], n_chains, component=components)
    if interval is not None:
        estimates = _compute_feature_coefficients(
            fit, central.directions[component_slice], np.linalg.cholesky(covariance), None
        )
        estimates["explained"] = central.explained_ratio[component_slice]
        draws = {name: interval.summarize(values, estimates[name].T) for name, values in draws.items()}
    tests = dimensions.loc[components].to_xarray()
    coefficients = {
        name: values if name == "explained" else values.where(tests["supported"]) for name, values in draws.items()
    }
    attrs = {"n_dimensions": int(dimensions["supported"].sum()), **({} if interval is None else interval.attrs)}
    return xr.Dataset(coefficients if interval is None else {**tests, **coefficients}, attrs=attrs)
