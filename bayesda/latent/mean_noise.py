"""Remove the sampling variance that missing values add to the differences between the class means.

A model of complete-data statistics expects a mean of n rows to have the variance 1 / n. With n_o observed cells it has
1 / n_o, and the model would take the excess for a difference between the classes. If the true means of a feature have
the variance t, multiplying their estimates by

    sqrt((t + 1 / n) / (t + 1 / n_o))

restores the variance of complete data. That leaves a significant difference almost unchanged. The method is original to
bayesda. The features' t are drawn from a distribution on a grid, which is estimated by EM.
"""

import numpy as np
from scipy.special import softmax

from bayesda.utils.arrays import Array
from bayesda.utils.constants import CONVERGENCE_TOLERANCE, MAX_ITERATIONS, MIN_STANDARDIZED_VARIANCE, POSITIVE_FLOOR


def compute_excess_noise(residual_means: Array, variances: Array, observed_counts: Array, counts: Array) -> Array:
    """Return the term (K, p) to subtract from standardized class means that were estimated from incomplete rows.

    Parameters
    ----------
    residual_means, variances
        (K, p) and (p,): the class means and the within-class variance of each feature's residual from its regression
        on the others. Imputation recovers the remainder of a missing cell, which therefore adds no noise.
    observed_counts, counts
        (K, p) and (K,): n_o and n.
    """
    total_counts = observed_counts.sum(axis=0).clip(POSITIVE_FLOOR)
    offsets = residual_means - (observed_counts * residual_means).sum(axis=0) / total_counts
    between_df = np.maximum((observed_counts > 0).sum(axis=0) - 1, 0)
    within_df = (observed_counts - 1).clip(0).sum(axis=0).clip(1)
    between_squares = (observed_counts * offsets**2).sum(axis=0) / variances.clip(MIN_STANDARDIZED_VARIANCE)
    # The mean square between the classes is (1 + t class_size) times an F ratio.
    class_size = (total_counts - (observed_counts**2).sum(axis=0) / total_counts) / between_df.clip(1)
    # From 0 by doubling, up to the t at which the multiplier is 1 within the tolerance.
    grid = (2 ** np.arange(-np.log2(CONVERGENCE_TOLERANCE)) - 1) / counts[counts > 0].mean()
    scales = 1 + grid[:, None] * class_size
    ratios = (between_squares / scales / within_df).clip(POSITIVE_FLOOR)
    probabilities = _compute_mixture_posterior(
        -(between_df * np.log(scales) + (between_df + within_df) * np.log1p(ratios)) / 2
    )
    # A variance from fewer cells also gives the ratio a heavier tail. Keeping df log(1 + ratio) keeps its p-value.
    df_fraction = np.minimum(within_df / max((counts - 1).clip(0).sum(), 1), 1)
    probabilities *= np.expm1(df_fraction * np.log1p(ratios)) / (df_fraction * ratios)
    excess = np.zeros_like(offsets)
    for k in np.flatnonzero(counts):
        variance_ratios = (grid[:, None] + 1 / counts[k]) / (
            grid[:, None] + 1 / observed_counts[k].clip(POSITIVE_FLOOR)
        )
        excess[k] = (1 - np.sqrt((probabilities * variance_ratios).sum(axis=0))) * offsets[k]
    return excess * (observed_counts > 0)


def _compute_mixture_posterior(log_likelihood: Array) -> Array:
    """Return the posterior (grid, p) of each feature's component. The mixture weights have one pseudocount in total."""
    likelihood = softmax(log_likelihood, axis=0)
    component_count, feature_count = likelihood.shape
    weights = np.full(component_count, 1 / component_count)
    for _ in range(MAX_ITERATIONS):
        weights = (weights * (likelihood @ (1 / (weights @ likelihood))) + 1 / component_count) / (feature_count + 1)
    return weights[:, None] * likelihood / (weights @ likelihood)
