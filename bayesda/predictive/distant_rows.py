"""The predictive of rows too distant from a class for a simple Monte Carlo average, if cells are missing.

If a variance has nu degrees of freedom, the log density at a squared distance d^2 has variance d^4 / (2 nu) over the
draws. Above about log S, no draw has a large enough covariance: the average has a Gaussian tail, and is overconfident.
A distribution that was fitted to the draws then replaces it. For a complete row, that is the importance-sampling
predictive under the potential of `posterior/stein_matching.py`. For an incomplete row, or without a potential, it is
a Student t with the moments of the draws.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart, RowPredictiveParameters
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive.averaging import Estimate
from bayesda.utils.arrays import Array


def compute_log_density_variance(row_predictive: RowPredictiveParameters) -> Array:
    """Return d^4 / (2 nu), the variance (K, n) of the log density over draws."""
    return row_predictive.distances**2 * (row_predictive.predictive_df / 2)


def compute_average_weight(row_predictive: RowPredictiveParameters, max_variance: float) -> Array:
    """Return the weight (K, n) of the Monte Carlo average against the moment-matched Student t.

    It falls linearly from 1 to 0 as the variance of the log density over draws rises from `max_variance / 2` to
    `max_variance`.
    """
    return np.clip(2 - 2 * compute_log_density_variance(row_predictive) / max_variance, 0, 1)


def compute_matching_error(
    posterior: SampledPosterior, score_rows: Callable[[NormalInverseWishart], Array]
) -> tuple[Array, Array]:
    """Return `compute_batch_error` of the log densities that `score_rows` gives under the moment-matched t."""
    return compute_batch_error(np.array(list(map(score_rows, posterior.batch_matched_distributions))), posterior.shared)


def compute_batch_error(log_densities: Array, shared: bool) -> tuple[Array, Array]:
    """Return standard errors from the `log_densities` (B, K, n) of B batches of draws.

    With one covariance, the first (K, n) is of the difference from the nearest class, and the second (n,) is of that
    class's log density, which cancels in probabilities. Otherwise the second is 0.
    """
    batch_count, _, row_count = log_densities.shape
    common = shared * log_densities[:, log_densities.mean(axis=0).argmax(axis=0), np.arange(row_count)]
    divisor = np.sqrt(max(batch_count - 1, 1))
    return (log_densities - common[:, None]).std(axis=0) / divisor, common.std(axis=0) / divisor


def replace_unstable_estimates(
    importance: Estimate, potential_error: Array, student_t_log_density: Array, student_t_error: Array, log_pi: Array
) -> Estimate:
    """Move from the `importance` estimate to the Student t as its error rises from 1/2 to 1, where one draw dominates.

    That happens if the fitted potential is poor, as when a class has never observed a feature. The result includes the
    errors (K, n) from fitting the potential and the Student t to the draws.
    """
    assert importance.error is not None
    weight = np.clip(2 - 2 * importance.error, 0, 1)
    log_likelihood = weight * importance.log_likelihood + (1 - weight) * student_t_log_density
    blended = replace(importance, log_likelihood=log_likelihood, error=weight * importance.error)
    return blended.add_error(weight * potential_error + (1 - weight) * student_t_error, log_pi)


def blend_estimates(average: Estimate, distant: Estimate, average_weight: Array, log_pi: Array) -> Estimate:
    """Combine the estimates with the weights (K, n) of `compute_average_weight`.

    The larger error is reported. That of `average` is not weighted, as it is understated where its weight is small.
    """
    assert average.error is not None and distant.error is not None
    log_likelihood = average_weight * average.log_likelihood + (1 - average_weight) * distant.log_likelihood
    distant_error = (1 - average_weight) * distant.error
    blended = replace(average, log_likelihood=log_likelihood).add_error(distant_error, log_pi)
    return replace(blended, error=np.maximum(average.error, distant_error))
