"""Estimate the priors of the level probabilities, and the dependence of categorical features on all other features.

See `distributions/categorical_regression.py` for the model. Each class effect and each dependence is shrunk by its own
factor, under a horseshoe prior whose global scale is shared by all effects of that kind. An ordered feature has two
components, each with its own factors: the linear trend in the rank of its levels, and the remainder. Every step is
invariant to the order of the columns and to the choice of reference levels.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtri, softmax

from bayesda.distributions.categorical_regression import DiscreteRegression
from bayesda.distributions.levels import LevelCoding, LevelDistribution
from bayesda.empirical_bayes.shrinkage import estimate_shrinkage
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import (
    CONVERGENCE_TOLERANCE,
    JEFFREYS_PSEUDOCOUNT,
    MAX_ITERATIONS,
    POSITIVE_FLOOR,
    SIGNIFICANCE_LEVEL,
)

# The grid for the local and global scales of the horseshoe, in units of the standard error of an effect.
_SCALE_GRID = np.geomspace(0.01, 1e4, 60)


def estimate_shrinkage_factors(chi_squared: Array, df: Array) -> Array:
    """Return E[1 / (1 + s^2)], the fraction of noise, for each of the statistics `chi_squared` ~ (1 + s^2) chi^2(`df`).

    Each s is half-Cauchy with a common scale, which is standard half-Cauchy.
    """
    variances, ratios = 1 + _SCALE_GRID**2, _SCALE_GRID[:, None] / _SCALE_GRID
    likelihood = softmax(-(chi_squared[:, None] / variances + df[:, None] * np.log(variances)) / 2, axis=1)
    local_prior = 1 / (ratios + 1 / ratios)
    local_prior /= local_prior.sum(axis=0)
    marginal = likelihood @ local_prior
    global_posterior = softmax(np.log(marginal).sum(axis=0) - np.log(_SCALE_GRID + 1 / _SCALE_GRID))
    return (likelihood / variances) @ local_prior / marginal @ global_posterior


def estimate_categorical_regression(
    layout: FeatureLayout,
    statistics: Statistics,
    space: FeatureSpace,
    standardized: StandardizedStatistics,
    rows: Rows | None = None,
) -> DiscreteRegression:
    """Estimate the model of the categorical features in `layout`. `standardized` is `statistics` in `space`.

    If the model will impute the missing values of the training `rows`, pass them.
    """
    numeric, indicators, columns = layout.numeric_indices, layout.indicator_indices, statistics.columns
    coding = LevelCoding.from_layout(layout)
    coded_indices = space.column_indices[layout.indicator_features]
    low, high = np.array([columns.binary_values.get(columns.coded_names[j], (0, 1)) for j in coded_indices]).T
    center = (space.center[layout.indicator_features] - low) / (high - low)
    scale = space.scale[layout.indicator_features] / (high - low)

    observed_counts = statistics.observed.counts
    sizes = observed_counts[:, coded_indices[np.unique(coding.feature_indices, return_index=True)[1]]]
    proportions = coding.append_reference_levels(center + scale * standardized.means[:, indicators])
    counts = coding.normalize(proportions.clip(0)) * (sizes @ coding.membership.T)
    ranks = _get_level_ranks(statistics, coded_indices, coding)
    prior_counts, trend_error, signal = _estimate_level_priors(coding, counts, ranks)

    units = np.ones(standardized.n_axes)
    units[indicators] = scale
    scatter, df = standardized.pooled_scatter * np.outer(units, units), max(standardized.pooled_df, 1)
    numeric_count = observed_counts[:, space.column_indices[layout.numeric_features]].sum() / max(
        len(layout.numeric_features), 1
    )
    observed_fractions = np.r_[sizes.sum(axis=0), numeric_count] / statistics.counts.sum()
    imbalance = None if rows is None else scale * _compute_observed_imbalance(layout, rows, space)
    covariance, loadings, numeric_residual = _estimate_dependence(
        layout, coding, scatter, df, ranks, observed_fractions, imbalance
    )
    levels = LevelDistribution(
        coding=coding,
        prior_counts=prior_counts,
        counts=counts,
        trend_error=trend_error,
        covariance=covariance,
        scoring_order=np.argsort(-signal[coding.feature_indices], kind="stable"),
    )

    # The general location model: given the levels, the numeric features have the mean `loadings` u plus a class effect.
    numeric_covariance = loadings @ covariance @ loadings.T
    numeric_covariance += _shrink_scatter(df * numeric_residual, df, len(layout.numeric_features))
    cross_covariance = loadings @ covariance / scale
    slopes = np.linalg.solve(numeric_covariance, cross_covariance).T
    numeric_means = standardized.means[:, numeric]
    return DiscreteRegression(
        layout=layout,
        slopes=slopes,
        residual=covariance / np.outer(scale, scale) - slopes @ cross_covariance,
        effects=(levels.probabilities[:, : len(indicators)] - center) / scale - numeric_means @ slopes.T,
        levels=levels,
        center=center,
        scale=scale,
        numeric_means=numeric_means,
        numeric_covariance=numeric_covariance,
    )


def _get_level_ranks(statistics: Statistics, coded_indices: Array, coding: LevelCoding) -> Array:
    """Return each level's rank (m + J,) in its ordered feature, or 0 in an unordered one."""
    columns = statistics.columns
    ranks, totals = columns.level_ranks, statistics.counts @ statistics.means
    unmodeled_indices = np.setdiff1d(np.flatnonzero(columns.is_indicator), coded_indices)
    by_frequency = unmodeled_indices[np.argsort(totals[unmodeled_indices])]
    reference_ranks = dict(zip(columns.input_indices[by_frequency], ranks[by_frequency], strict=True))
    input_indices = np.unique(columns.input_indices[coded_indices])
    return np.r_[ranks[coded_indices], [reference_ranks.get(j, 0) for j in input_indices]]


def _estimate_level_priors(coding: LevelCoding, counts: Array, ranks: Array) -> tuple[Array, Array, Array]:
    """Return `prior_counts` and `trend_error` of `LevelDistribution`, and each feature's excess chi-squared (J,).

    The prior is centered on the pooled proportions, which are tilted by the class's trend if the feature is ordered.
    """
    membership = coding.membership
    sizes = counts @ membership
    safe_sizes, totals = sizes + POSITIVE_FLOOR, sizes.sum(axis=0) + POSITIVE_FLOOR
    pooled = coding.normalize(counts.sum(axis=0) + POSITIVE_FLOOR)
    scores = ranks - coding.sum_within_features(pooled * ranks)
    rank_variances = pooled * scores**2 @ membership
    is_ordered = rank_variances > POSITIVE_FLOOR**0.5
    scores *= membership @ (is_ordered / np.sqrt(rank_variances + POSITIVE_FLOOR))

    deviations = counts - sizes @ membership.T * pooled
    chi_squared = (deviations**2 / pooled @ membership / safe_sizes).sum(axis=0)
    trends = deviations * scores @ membership / safe_sizes
    trend_chi_squared = (sizes * trends**2).sum(axis=0)
    class_df = ((sizes > 0).sum(axis=0) - 1).clip(0)
    level_df = ((counts.sum(axis=0) > POSITIVE_FLOOR**0.5) @ membership - 1).clip(0)
    # The class size in a one-way analysis of variance of unbalanced classes.
    typical_sizes = np.maximum((totals - (sizes**2).sum(axis=0) / totals) / class_df.clip(1), 1)

    def estimate_prior_rows(statistic: Array, df: Array) -> Array:
        factors = estimate_shrinkage_factors(statistic, df)
        return typical_sizes * factors / (1 - factors)

    concentration = estimate_prior_rows(chi_squared - trend_chi_squared, class_df * (level_df - is_ordered))
    # The pseudocounts below supply part of that weight.
    concentration *= concentration / (concentration + membership.sum(axis=0) / (class_df + 1))
    trend_rows = sizes + estimate_prior_rows(trend_chi_squared, class_df * is_ordered)
    smoothed = coding.normalize(counts.sum(axis=0) + JEFFREYS_PSEUDOCOUNT)
    target_means = trends * sizes / trend_rows + smoothed * scores @ membership
    prior_means = _tilt_proportions(coding, smoothed, scores, target_means)
    # Each level gets one more row, split by class size. Equal parts would make a rare level favor the smallest class.
    pseudocounts = sizes / totals
    trend_sd = concentration / (concentration + sizes) / np.sqrt(trend_rows)
    return (
        membership @ concentration * prior_means + pseudocounts @ membership.T,
        trend_sd @ membership.T * scores,
        chi_squared - class_df * level_df,
    )


def _tilt_proportions(coding: LevelCoding, proportions: Array, scores: Array, target_means: Array) -> Array:
    """Return `proportions` times exp(theta `scores`), (K, m + J), such that the scores have `target_means` (K, J)."""
    tilted = np.tile(proportions, (len(target_means), 1))
    for _ in range(MAX_ITERATIONS):
        means = tilted * scores @ coding.membership
        errors = target_means - means
        if np.abs(errors).max() < CONVERGENCE_TOLERANCE**2:
            break
        steps = errors / (tilted * scores**2 @ coding.membership - means**2 + POSITIVE_FLOOR)
        # The limit on Newton's step keeps a rare extreme level from overshooting.
        max_steps = 1 / (np.abs(scores)[:, None] * coding.membership).max(axis=0).clip(1)
        tilted = coding.normalize(tilted * np.exp(steps.clip(-max_steps, max_steps) @ coding.membership.T * scores))
    return tilted


def _compute_observed_imbalance(layout: FeatureLayout, rows: Rows, space: FeatureSpace) -> Array:
    """Return the mean (K, p, m) of each centered indicator over the rows of a class that observe a numeric feature.

    It is scaled so that, under missingness completely at random, its covariance is at most that of one row.
    """
    z = space.standardize(rows.values)
    imbalances = []
    for k in np.unique(rows.codes[rows.weights > 0]):
        class_rows, weights = z[rows.codes == k], rows.weights[rows.codes == k]
        indicators, count = class_rows[:, layout.indicator_features], weights.sum()
        indicators -= weights @ np.nan_to_num(indicators) / (weights @ ~np.isnan(indicators)).clip(POSITIVE_FLOOR)
        observed_weights = weights * ~np.isnan(class_rows[:, layout.numeric_features]).T
        observed_counts = observed_weights.sum(axis=1, keepdims=True).clip(POSITIVE_FLOOR)
        variances = observed_counts * np.maximum(observed_counts, count - observed_counts) / count
        imbalances.append(observed_weights @ np.nan_to_num(indicators) / np.sqrt(variances))
    return np.array(imbalances)


def _estimate_dependence(
    layout: FeatureLayout,
    coding: LevelCoding,
    scatter: Array,
    df: float,
    ranks: Array,
    observed_fractions: Array,
    imbalance: Array | None,
) -> tuple[Array, Array, Array]:
    """Return the covariance (m, m) of the 0/1 indicators, and the slopes (p, m) and residual (p, p) of x on them.

    The covariance between each pair of components is shrunk to 0, with all numeric features x as one component.
    `observed_fractions` (J + 1,) has the fraction of observed cells of each feature, and then of the numeric ones.

    If a component predicts the missingness of a numeric feature, shrinking that slope biases the imputed mean. So the
    shrinkage is divided by the ratio of the chi-squared of their `imbalance` to its critical value, if that exceeds 1.
    """
    numeric, indicators = layout.numeric_indices, layout.indicator_indices
    indicator_scatter, rank_contrasts = scatter[np.ix_(indicators, indicators)], coding.subtract_reference_levels(ranks)
    factors, is_trend = [], np.zeros(len(indicators), bool)
    for block in layout.category_blocks:
        # One more row of each level is a unit-information prior on its slopes, which shrinks those of a rare level.
        ridge = np.eye(len(block)) - 1 / (len(block) + 1)
        factor = np.linalg.cholesky((indicator_scatter[np.ix_(block, block)] + ridge) / df)
        is_trend[block[0]] = rank_contrasts[block].any()
        factors.append(factor @ np.linalg.qr((rank_contrasts[block] @ factor)[:, None], mode="complete").Q)
    factor, whitener = block_diag(*factors), block_diag(*map(np.linalg.inv, factors))
    correlation = whitener @ indicator_scatter @ whitener.T / df
    cross_covariance = scatter[np.ix_(numeric, indicators)] @ whitener.T / df

    component_ids, component_indices = np.unique(2 * coding.feature_indices + is_trend, return_inverse=True)
    membership = np.eye(len(component_ids))[component_indices]
    # Correlated numeric features have Satterthwaite's degrees of freedom.
    numeric_covariance = scatter[np.ix_(numeric, numeric)] / df
    numeric_scale = (numeric_covariance**2).sum() / (np.trace(numeric_covariance) + POSITIVE_FLOOR) + POSITIVE_FLOOR
    dimensions = np.r_[correlation.diagonal() @ membership, np.trace(numeric_covariance) / numeric_scale]
    squares = np.c_[membership.T @ correlation**2 @ membership, (cross_covariance**2 @ membership).sum(axis=0)]
    squares[:, -1] /= numeric_scale
    features, kinds = np.r_[component_ids // 2, -1], np.r_[component_ids % 2, 3]
    first, second = np.triu_indices(len(features), 1)
    chi_squared = (
        df * squares[first, second] * observed_fractions[features[first]] * observed_fractions[features[second]]
    )
    pair_df = dimensions[first] * dimensions[second] * (features[first] != features[second])
    weights = np.eye(len(features))
    for kind in np.unique(pair_kinds := kinds[first] + kinds[second]):
        pairs = np.flatnonzero(pair_kinds == kind)
        weights[second[pairs], first[pairs]] = 1 - estimate_shrinkage_factors(chi_squared[pairs], pair_df[pairs])
    weights = np.maximum(weights, weights.T)

    shrunk = correlation * weights[np.ix_(component_indices, component_indices)]
    identity, is_same_feature = np.eye(len(indicators)), coding.is_same_feature
    shrunk = _bound_eigenvalues(*(np.where(is_same_feature, identity, matrix) for matrix in (shrunk, correlation)))
    slope_weights = weights[-1, :-1]
    if imbalance is not None:
        critical_values = chdtri(len(imbalance) * membership.sum(axis=0), SIGNIFICANCE_LEVEL)
        ratios = ((imbalance @ whitener.T) ** 2).sum(axis=0) @ membership / critical_values
        slope_weights = 1 - (1 - slope_weights) / ratios.clip(1)
    # The slopes are treated as known, so they are also discounted for the degrees of freedom of their regression.
    shrunk_cross_covariance = cross_covariance * slope_weights[..., component_indices] * df / (df + dimensions.sum())
    slopes = np.linalg.solve(shrunk, shrunk_cross_covariance.T).T
    residual = _bound_eigenvalues(
        numeric_covariance - slopes @ shrunk @ slopes.T,
        numeric_covariance + (slopes @ correlation - cross_covariance) @ slopes.T - slopes @ cross_covariance.T,
    )
    return factor @ shrunk @ factor.T, slopes @ whitener, residual


def _bound_eigenvalues(shrunk: Array, sample: Array) -> Array:
    """Raise each eigenvalue of the covariance `shrunk` to 1 or to the variance under `sample`, whichever is less.

    Shrinking its entries by different factors can otherwise make a covariance indefinite.
    """
    eigenvalues, axes = np.linalg.eigh(shrunk)
    return axes * np.maximum(eigenvalues, np.vecdot(axes.T, axes.T @ sample).clip(0, 1)) @ axes.T


def _shrink_scatter(scatter: Array, df: float, feature_count: int) -> Array:
    """Return the posterior mean covariance under an inverse-Wishart prior that is centered on the identity."""
    if not feature_count:
        return scatter
    shrinkage = estimate_shrinkage(np.linalg.eigvalsh(scatter), df, feature_count)
    return (scatter + shrinkage * np.eye(len(scatter))) / (df + shrinkage)
