"""The power transform of Yeo and Johnson (2000), to make skewed features more Gaussian within their classes.

    psi(x) = ((1 + x)^lambda - 1) / lambda                  for x >= 0
    psi(x) = -((1 - x)^(2 - lambda) - 1) / (2 - lambda)     for x < 0

So with skew = lambda - 1 and power = sign(x) + skew, psi(x) = (exp(power sign(x) log(1 + |x|)) - 1) / power.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, logit, logsumexp, softmax

from bayesda.utils.arrays import Array
from bayesda.utils.constants import SUBSAMPLE_ROW_COUNT

# The grid of lambda - 1, scaled slightly so that no power is 0. Its midpoint is the identity.
_SKEWS = np.linspace(-1.5, 1.5, 13) * 0.999
# The sd of the normal prior on a skewed feature's lambda, which has mean 1. A logarithm (lambda = 0) remains plausible.
_SKEW_PRIOR_SD = 0.7
# The weight of the pooled variance, which prevents a class that is constant in a feature from determining lambda.
_POOLED_VARIANCE_WEIGHT = 0.2


@dataclass(frozen=True)
class YeoJohnson:
    """The transform psi((z - center) / scale) of each feature. `skew` is lambda - 1, and all fields are (p,)."""

    center: Array
    scale: Array
    skew: Array

    def transform(self, z: Array, shift: Array | float = 0.0, divisor: Array | float = 1.0) -> Array:
        """Return (psi - shift) / divisor for the rows `z` (n, p). Missing values remain NaN.

        `python -m benchmarks.plumbing` compares its speed with that of SciPy.
        """
        from bayesda.kernels.ensemble_scores import apply_yeo_johnson

        skew = np.where(np.abs(self.skew) == 1, self.skew * (1 - 1e-8), self.skew)  # avoids a power of exactly 0
        parameters = np.column_stack(np.broadcast_arrays(self.center, self.scale, skew, shift, divisor))
        return apply_yeo_johnson(np.require(z.T, float, ("C", "W")), parameters).T

    @classmethod
    def estimate(cls, z: Array, class_indices: Array, weights: Array) -> YeoJohnson | None:
        """Estimate each lambda by its posterior mean, for Gaussian classes with separate means and variances v_k.

            log p(rows | lambda) = (lambda - 1) sum_i sign(x_i) log(1 + |x_i|) - sum_k n_k log(v_k) / 2

        Missing values are ignored. Return None if the identity is the nearest grid point to every estimate.
        """
        step = -(-len(z) // SUBSAMPLE_ROW_COUNT)
        if step > 1:  # a systematic subsample by norm, which does not depend on row order
            row_indices = np.argsort(np.nansum(z**2, axis=1), kind="stable")[step // 2 :: step]
            z, class_indices, weights = z[row_indices], class_indices[row_indices], weights[row_indices]
        is_observed = ~np.isnan(z)
        total_weights = (weights @ is_observed).clip(1e-300)
        center = weights @ np.where(is_observed, z, 0) / total_weights
        z = np.asfortranarray(np.where(is_observed, z, center))  # every transform maps the center to 0
        is_observed = np.asfortranarray(is_observed)
        scale = np.sqrt(weights @ (z - center) ** 2 / total_weights)
        scale[scale == 0] = 1
        class_indices = np.unique(class_indices, return_inverse=True)[1]
        membership = (class_indices == np.arange(class_indices.max() + 1)[:, None]) * weights
        counts = (membership @ is_observed).clip(1e-300)
        log_jacobian_slope = weights @ (np.sign(z - center) * np.log1p(np.abs(z - center) / scale))

        log_likelihood = np.empty((len(_SKEWS), z.shape[1]))
        for i, skew in enumerate(_SKEWS):
            transformed = cls(center, scale, np.full_like(center, skew)).transform(z)
            means = membership @ transformed / counts
            variances = membership @ (is_observed * (transformed - means[class_indices]) ** 2) / counts
            pooled = (counts * variances).sum(axis=0) / total_weights
            blended = (1 - _POOLED_VARIANCE_WEIGHT) * variances + _POOLED_VARIANCE_WEIGHT * pooled + 1e-20
            log_likelihood[i] = skew * log_jacobian_slope - (counts * np.log(blended)).sum(axis=0) / 2
        skews = _compute_posterior_mean_skews(log_likelihood)
        return cls(center, scale, skews) if np.abs(skews).max() > np.diff(_SKEWS)[0] / 2 else None


def _compute_posterior_mean_skews(log_likelihood: Array) -> Array:
    """Return E[lambda - 1] (p,) from the `log_likelihood` (grid, p), if an unknown fraction of the features is skewed.

    The fraction has a uniform prior, and the other features have lambda = 1. So among many Gaussian features, those
    that appear skewed by chance are not transformed.
    """
    log_joint = log_likelihood + log_softmax(-((_SKEWS / _SKEW_PRIOR_SD) ** 2) / 2)[:, None]
    log_bayes_factors = logsumexp(log_joint, axis=0) - log_likelihood[len(_SKEWS) // 2]
    fractions = expit(np.linspace(-1, 1, len(_SKEWS)) * np.log(len(log_bayes_factors)))[:, None]
    log_odds = logit(fractions) + log_bayes_factors
    log_marginal = (np.log1p(-fractions) + np.logaddexp(0, log_odds)).sum(axis=1)
    posterior = softmax(log_marginal + np.log(fractions * (1 - fractions))[:, 0])  # the grid is uniform in the logit
    return posterior @ expit(log_odds) * (_SKEWS @ softmax(log_joint, axis=0))
