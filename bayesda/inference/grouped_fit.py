"""The fit to grouped rows, whose columns differ in their effective sample size.

The row weights give all columns one effective sample size; see `dataset/replicates.py`. A column that varies less
within groups has a smaller one, and a column that varies more has a larger one.
"""

from dataclasses import replace

import numpy as np

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.inference.fit import Fit
from bayesda.posterior.parameters import MissingValueCorrection
from bayesda.statistics.feature_space import FeatureSpace, sum_by_group
from bayesda.statistics.standardization import standardize_statistics
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_VARIANCE_DF


def select_grouped_columns(statistics: Statistics, effective_counts: Array) -> FeatureSpace | None:
    """Return a space without the columns that are rarely observed according to `effective_counts` (K, P).

    Return None if no value is missing, because the selection then does not depend on the counts.
    """
    if (missing := statistics.missing) is None:
        return None
    observed = replace(missing.observed, counts=effective_counts)
    return standardize_statistics(replace(statistics, missing=replace(missing, observed=observed)))[0]


def add_group_variance(fit: Fit, effective_counts: Array) -> Fit:
    """Add to the draws the variance of each column whose `effective_counts` (K, P) are below the fitted counts.

    With n_j in place of n, a mean gains the variance sigma_j^2 (1 / n_j - 1 / n), and a log variance 2 / n_j - 2 / n.
    """
    posterior = fit.posterior
    counts = np.array([effective_counts, fit.require_statistics().observed.counts])[..., fit.space.column_indices]
    effective_df, fitted_df = (
        sum_by_group((values - 1).clip(0), posterior.shared).clip(MIN_VARIANCE_DF) for values in counts
    )
    relative_sd = np.sqrt(np.subtract(*1 / counts.clip(1)).clip(0))
    if not relative_sd.any():
        return fit
    log_variance = (2 / effective_df - 2 / fitted_df).clip(0) * ~fit.columns.is_indicator[fit.space.column_indices]
    is_wide = bool(posterior.base.n_null_dims)
    factor = relative_sd if is_wide else relative_sd[..., None] * compute_psd_factor(posterior.mean_covariance())
    if (existing := posterior.missing_value_correction) is not None:
        other = existing.mean_factor
        factor = np.hypot(factor, other) if is_wide else compute_psd_factor(factor @ factor.mT + other @ other.mT)
        log_variance += existing.log_variance_correction
    correction = MissingValueCorrection(factor, log_variance)
    return replace(fit, posterior=replace(posterior, missing_value_correction=correction))
