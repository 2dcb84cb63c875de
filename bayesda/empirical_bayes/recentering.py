"""Correction for the bias of the standard deviations under the LKJ prior. The method is original to this package.

Few correlation matrices have many large entries, so LKJ gives strong correlations low probability at any eta. The data
determine the low-variance directions, so the posterior weakens the correlations by underestimating the variances: by
half, for 50 rows of 15 features with correlation 0.8. A factor prod_j sd_j^tilt_j in the prior cancels that bias.

In units of the sample sd, with nu = p + 2 eta - 1 and Lambda = diag((nu - tilt) / target_variances), the
posterior is close to

    |Sigma|^(-a / 2) exp(-tr(W Sigma^-1) / 2 - tr(Lambda Sigma) / 2),    a = df - nu

against the invariant measure. Let e and y be the eigenvalues of W and of E[Sigma], both scaled by Lambda^(1/2) on
each side. Integrating by parts, with a normal approximation to the variances of the entries, gives

    y_i^2 + (a - r_i) y_i = e_i,    r_i = sum_j (1 + [i = j]) (a + y_i) / (a + y_i + y_j)

The tilt is chosen so that E[Sigma] has the diagonal `target_variances`, which are near 1.
"""

import numpy as np

from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_VARIANCE_DF

# Iteration stops once every variance is within `_TOLERANCE` standard errors of its target, usually after a few steps.
_TOLERANCE, _MAX_STEPS = 0.2, 30
# The maximum step size in log Lambda, and the number of updates of r per step.
_MAX_STEP_SIZE, _INNER_STEPS = 0.7, 3


def compute_recentering_tilt(scatter: Array, df: float, nu: float, target_variances: Array) -> Array:
    """Return the tilt (p,) for a positive definite `scatter` (p, p) with `df` degrees of freedom."""
    p = len(scatter)
    if df < MIN_VARIANCE_DF or p == 1:
        return np.zeros(p)
    standardized_scatter = df * scatter / np.sqrt(np.outer(scatter.diagonal(), scatter.diagonal()))
    a = df - nu
    lambda_diagonal = nu / target_variances  # the diagonal of Lambda
    r = np.zeros(p)
    for _ in range(_MAX_STEPS):
        e, axes = np.linalg.eigh(standardized_scatter * np.sqrt(np.outer(lambda_diagonal, lambda_diagonal)))
        e = np.maximum(e, np.finfo(float).eps * e[-1])
        for _ in range(_INNER_STEPS):
            radical = np.sqrt((a - r) ** 2 + 4 * e)
            # Choose the form of the root that avoids cancellation.
            y = (radical - (a - r)) / 2 if a <= p + 1 else 2 * e / (radical + a - r)
            ratios = np.maximum(a + y, 0)[:, None] / (np.maximum(a + y, 0)[:, None] + y)
            r = ratios.sum(axis=1) + ratios.diagonal()
        contributions = axes**2 * y
        log_variances = np.log(contributions.sum(axis=1) / (lambda_diagonal * target_variances))
        # -d log variance / d log Lambda, if all entries of Lambda change by the same factor.
        sensitivity = contributions @ (y / radical) / contributions.sum(axis=1)
        # The true Lambda is inversely proportional to the variances, which amplifies their error at a fixed Lambda.
        if (np.abs(log_variances) < (1 - sensitivity) * _TOLERANCE * np.sqrt(2 / df)).all():
            break
        lambda_diagonal *= np.exp(np.clip(log_variances / sensitivity, -_MAX_STEP_SIZE, _MAX_STEP_SIZE))
    return nu - lambda_diagonal * target_variances
