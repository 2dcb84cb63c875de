"""Variance corrections of a posterior that was fitted to the expected statistics from EM."""

from dataclasses import replace

import numpy as np

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.latent.imputation import (
    ImputationModel,
    compute_excess_mean_noise,
    compute_mean_covariance_correction,
    compute_slope_variance_correction,
)
from bayesda.latent.student_t import MIN_NU, compute_relative_efficiency, compute_scale_adjustment
from bayesda.posterior.conjugate import ConjugatePosterior
from bayesda.posterior.parameters import MissingValueCorrection, ParameterPosterior, StudentTCorrection
from bayesda.posterior.sampled import SampledPosterior
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, StandardizedStatistics, sum_by_group
from bayesda.statistics.sufficient_statistics import Statistics, StudentTStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_VARIANCE_DF


def compute_student_t_correction(
    base: ConjugatePosterior | SampledPosterior, student_t: StudentTStatistics, counts: Array
) -> StudentTCorrection:
    """Correct a Gaussian posterior of downweighted statistics for Student-t classes, to first order in 1 / n.

    `counts` (G,) has the row count n of each covariance. By the Fisher information of the t (Lange, Little and
    Taylor, 1989), n rows are equivalent to n (nu + p) / (nu + p + 2) Gaussian rows for mu and the shape of Sigma, and
    to n nu / (nu + p + 2) for its size. `base` was fitted with the first count, so only the size needs more variance.
    """
    distribution = base.distribution if isinstance(base, ConjugatePosterior) else base.moment_matched_distribution
    rng, p, nu = base.monte_carlo.make_rng("tails"), distribution.n_features, student_t.nu
    nu_draws = nu * np.exp(np.sqrt(student_t.log_nu_variance) * rng.standard_normal((base.monte_carlo.n_draws, 1)))
    nu_draws = np.where(nu_draws < min(MIN_NU, nu), MIN_NU**2 / nu_draws, nu_draws)  # reflected at the lower bound
    counts, borrowed_df = np.maximum(counts, 1), base.require_prior().covariance.borrowed_row_counts
    size_counts, shape_counts = counts * nu / (nu + p + 2), counts * compute_relative_efficiency(nu, p)
    variance = 2 / p * (1 / (size_counts + borrowed_df) - 1 / (shape_counts + borrowed_df))
    multipliers = compute_scale_adjustment(nu_draws, p) * np.exp(
        np.sqrt(variance) * rng.standard_normal((len(nu_draws), len(counts)))
    )
    return StudentTCorrection(distribution, nu, nu_draws, multipliers / multipliers.mean(axis=0))


def compute_standardized_mean_correction(statistics: Statistics, space: FeatureSpace) -> Array | None:
    """Return the covariance (K, q, q) that missing values add to the standardized means.

    Return None for complete data and for wide data.
    """
    if statistics.missing is None or statistics.missing.imputed_scatter is None or not isinstance(space, DenseSpace):
        return None
    correction = compute_mean_covariance_correction(statistics, statistics.missing)[
        :, space.column_indices[:, None], space.column_indices
    ]
    return correction / np.outer(space.scale, space.scale)


def correct_expected_statistics(
    data: StandardizedStatistics, statistics: Statistics, space: FeatureSpace, mean_correction: Array | None
) -> StandardizedStatistics:
    """Prepare `data`, the standardized `statistics`, for a model that assumes complete rows.

    The class means lose the noise of `latent/mean_noise.py`, and each covariance gains the `mean_correction` of
    `compute_standardized_mean_correction`. If that is None, `data` needs no change.
    """
    if mean_correction is None:
        return data
    means = data.means - compute_excess_mean_noise(statistics)[:, space.column_indices] / space.scale
    return replace(data.add_imputation_covariance(mean_correction), means=means, feature_means=means)


def compute_missing_value_correction(
    posterior: ParameterPosterior, statistics: Statistics, space: FeatureSpace, added_covariance: Array | None
) -> MissingValueCorrection:
    """Compute the variance that missing values add to a `posterior` of expected statistics.

    `added_covariance` (K, q, q) is that of the means, and is exact given Sigma. A variance that was observed in n_j
    of n rows gains 2 / n_j - 2 / n on the log scale. Correlations and categorical effects are not corrected.
    """
    observed_counts, counts = statistics.observed.counts[:, space.column_indices], statistics.counts[:, None]
    regression = posterior.categorical_regression
    is_numeric = ~np.isin(range(space.n_features), [] if regression is None else regression.layout.indicator_features)
    observed_df, complete_df = (
        sum_by_group((row_counts - 1).clip(0), posterior.shared).clip(MIN_VARIANCE_DF)
        for row_counts in (observed_counts, counts)
    )
    if added_covariance is None:
        factor = np.sqrt((1 / observed_counts.clip(1) - 1 / counts.clip(1)).clip(0)) * is_numeric
        factor = factor if posterior.base.n_null_dims else factor[..., None] * np.eye(len(is_numeric))
    else:
        slope_variances = _compute_class_slope_variance(statistics)[:, space.column_indices] / space.scale**2
        added_covariance = added_covariance + slope_variances[..., None] * np.eye(space.n_features)
        factor = compute_psd_factor(added_covariance * np.outer(is_numeric, is_numeric))
    if regression is not None and factor.ndim == 3:  # the indicator means are linear in the numeric means
        factor[:, regression.layout.indicator_indices] = (
            regression.slopes @ factor[:, regression.layout.numeric_indices]
        )
    return MissingValueCorrection(factor, (2 / observed_df - 2 / complete_df).clip(0) * is_numeric)


def _compute_class_slope_variance(statistics: Statistics) -> Array:
    """Return the variance (K, P) of each mean beyond `compute_slope_variance_correction`, which pools the slopes.

    EM imputes each class mostly from its n observed rows. Their regression estimates the shift s from the observed mean
    with the variance s^2 (1 - R^2) / (R^2 (n - 1)), where R^2 excludes the variance between observed and imputed cells.
    """
    model, observed = ImputationModel.from_statistics(statistics), statistics.observed
    column_indices, variances = model.units.column_indices, np.einsum("kjj->kj", model.covariance)
    unexplained = 1 / (np.einsum("kjj->kj", model.precision) * variances)
    counts = observed.counts[:, column_indices]
    squared_shifts = (statistics.means - observed.means)[:, column_indices] ** 2 * (counts > 0)
    between = squared_shifts * counts / (statistics.counts[:, None] - counts).clip(1) / model.units.scale**2
    explained = (1 - unexplained - between / variances).clip(0)
    total = np.zeros_like(statistics.means)
    total[:, column_indices] = squared_shifts * unexplained / (1 + explained * (counts - 1).clip(0))
    return (total - compute_slope_variance_correction(statistics, model)).clip(0)


def compute_slope_correction(
    posterior: ParameterPosterior, statistics: Statistics, space: FeatureSpace
) -> MissingValueCorrection:
    """Compute the correction of a `posterior` that sampled the missing values with the categorical slopes fixed."""
    variances = (
        compute_slope_variance_correction(statistics, ImputationModel.from_statistics(statistics))[
            :, space.column_indices
        ]
        / space.scale**2
    )
    added_covariance = variances[..., None] * np.eye(space.n_features)
    correction = compute_missing_value_correction(posterior, statistics, space, added_covariance)
    return replace(correction, log_variance_correction=np.zeros_like(correction.log_variance_correction))
