"""Estimate LKJ's eta and the between-class variation of the scales. The posterior treats both as known."""

import numpy as np
from scipy.special import digamma, polygamma

from bayesda.empirical_bayes.low_variance_directions import MAX_SHRINKAGE_FRACTION, find_low_variance_contrasts
from bayesda.empirical_bayes.shrinkage import (
    ShrinkageLikelihood,
    compute_grid_posterior_mean,
    estimate_common_shrinkage,
)
from bayesda.statistics.feature_space import StandardizedStatistics

# Upper bound on eta per degree of freedom of a covariance. A larger eta effectively fixes the correlations at zero,
# which the data cannot establish, and slows the sampler.
MAX_ETA_PER_ROW = 5.0
# log sigma ~ Normal(log TYPICAL_SIGMA, 1): a class's sd typically differs from the pooled sd by a third.
TYPICAL_SIGMA = 0.3
_LOG_SIGMA_RANGE = (-4.0, 3.0)


def estimate_eta(standardized: StandardizedStatistics, pooled: StandardizedStatistics, *, shared: bool) -> float:
    """Return eta = 1 + lam / 2, where lam is the inverse-Wishart shrinkage estimated from the sample correlations.

    At that eta the two priors give |R| the same distribution, and the LKJ density depends only on |R|. The prior
    inflates the variance of a low-variance contrast by about 1 / (1 - 2 eta / df), so if the data have such a contrast,
    2 eta is capped at `MAX_SHRINKAGE_FRACTION` times df. `pooled` is `standardized` plus any borrowed rows.
    """
    p = standardized.n_features
    df = pooled.get_group_df(shared)
    likelihoods = []
    for scatter, group_df, variances in zip(
        pooled.get_group_scatter(shared), df, pooled.compute_group_variances(shared), strict=True
    ):
        is_varying = scatter.diagonal() > 0
        correlations = (scatter / np.sqrt(np.outer(variances, variances)))[np.ix_(is_varying, is_varying)]
        likelihoods.append(
            ShrinkageLikelihood.from_eigenvalues(np.linalg.eigvalsh(correlations), group_df, int(is_varying.sum()))
        )
    max_eta_excess = MAX_ETA_PER_ROW * max(df.max(), p)
    if len(find_low_variance_contrasts(standardized.pooled_scatter, standardized.pooled_df)):
        max_eta_excess = MAX_SHRINKAGE_FRACTION * df.mean() / 2
    return float(1 + min(estimate_common_shrinkage(likelihoods, p) / 2, max_eta_excess))


def estimate_sigma(standardized: StandardizedStatistics, pooling: float = 0.0) -> float:
    """Estimate sigma in log sd_kj ~ Normal(log of the pooled sd_j, sigma), for per-class covariances.

    With m = n_k - 1, the log of a sample sd is approximated as normal, with bias (digamma(m / 2) - log(m / 2)) / 2 and
    variance trigamma(m / 2) / 4. A class with a fraction f of the rows contributes that fraction of the pooled sd,
    which leaves about 1 - f of the variance of their ratio.

    The prior's effective sample size is 1 / (2 sigma^2). Its center is estimated from the other classes only, so sigma
    is bounded below such that this size does not exceed the part of their degrees of freedom that `pooling` leaves.
    """
    df = standardized.get_group_df(shared=False)
    is_measured = (np.einsum("kjj->kj", standardized.scatter) > 0) & (df >= 1)[:, None]
    class_indices = np.nonzero(is_measured)[0]
    half_df = df[class_indices] / 2
    log_ratios = (
        np.log(standardized.compute_group_variances(shared=False)[is_measured]) - digamma(half_df) + np.log(half_df)
    ) / 2
    sampling_variance = polygamma(1, half_df) / 4 * (1 - df[class_indices] / max(df.sum(), 1))

    def compute_log_posterior(log_sigma: np.ndarray) -> np.ndarray:
        variance = np.exp(2 * log_sigma)[:, None] + sampling_variance
        log_marginal = -(np.log(variance) + log_ratios**2 / variance).sum(axis=1) / 2
        return log_marginal - (log_sigma - np.log(TYPICAL_SIGMA)) ** 2 / 2

    min_sigma = (2 * max((1 - pooling) * (df.sum() - df.max()), 1)) ** -0.5
    return float(max(np.exp(compute_grid_posterior_mean(compute_log_posterior, *_LOG_SIGMA_RANGE)), min_sigma))
