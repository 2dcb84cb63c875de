"""The variance of new rows in the metric of a shrunk scatter, by generalized cross-validation (Golub et al., 1979).

An inverse Wishart expects new rows to vary equally in all directions that the training rows do not span. Strongly
correlated features concentrate that variance in a few directions. The estimates here do not assume an inverse Wishart,
and need only the scatter W: with Psi = W + shrinkage I, removing a row of leverage h divides its scores by 1 - h, and
the mean leverage follows from the eigenvalues.
"""

from dataclasses import dataclass

import numpy as np

from bayesda.empirical_bayes.shrinkage import ShrinkageLikelihood
from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.statistics.collinearity import ROUNDED_COLLINEARITY_TOLERANCE
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_VARIANCE_DF, POSITIVE_FLOOR


def count_distinct_rows(eigenvalues: Array, df: float, p: int) -> tuple[float, float]:
    """Return the degrees of freedom of a scatter's distinct rows, and the number of rows per distinct row.

    With many rows per feature, zero `eigenvalues` are attributed to collinear columns and not to duplicate rows.
    """
    if df >= WELL_CONDITIONED_ROWS_PER_FEATURE * p:
        return df, 1.0
    likelihood = ShrinkageLikelihood.from_eigenvalues(eigenvalues, df, p)
    return likelihood.df, likelihood.repeats


@dataclass(frozen=True)
class HeldOutMoments:
    """Moments of M = Psi^-1 Sigma, where Sigma is the covariance of new rows.

    Attributes
    ----------
    mean_distance
        tr(M), the mean of x' Psi^-1 x.
    effective_dimension
        tr(M)^2 / tr(M^2), the degrees of freedom of that distance.
    mean_leverage
        The mean of h, which is below 1.
    scale_bias
        The mean of Sigma_jj / s_j^2. The features are scaled by the sd s_j of the same rows, which h does not reflect.
    repeats
        The number of rows per distinct row, where the rank of W determines it, and otherwise 1.
    """

    mean_distance: float
    effective_dimension: float
    mean_leverage: float
    scale_bias: float
    repeats: float

    @classmethod
    def from_eigenvalues(cls, eigenvalues: Array, df: float, p: int, shrinkage: float) -> HeldOutMoments:
        """Estimate the moments from the `eigenvalues` of a scatter of `p` features with `df` degrees of freedom."""
        distinct_df, repeats = count_distinct_rows(eigenvalues, df, p)
        leverages = np.sort(1 - shrinkage / (np.maximum(eigenvalues, 0) + shrinkage))[::-1]
        # Weights under 1 leave more eigenvalues than degrees of freedom. The largest represent the independent rows,
        # and the remainder, such as the differences between replicates, have a mean leverage of their own.
        leading, remainder = np.split(leverages, [int(np.ceil(distinct_df))])
        remainder_leverage = float(remainder @ remainder / max(remainder.sum(), POSITIVE_FLOOR))
        mean_leverage = float(leading.sum() / distinct_df)
        complement = max(1 - mean_leverage, POSITIVE_FLOOR)
        scale_bias = 1 / (1 - 2 / max(distinct_df, MIN_VARIANCE_DF))
        # The off-diagonal entries of the hat matrix estimate tr(M^2).
        dispersion = ((leading - mean_leverage) ** 2).sum() + (distinct_df - len(leading)) * mean_leverage**2
        held_out_sum = leading.sum() / complement + remainder.sum() / max(1 - remainder_leverage, POSITIVE_FLOOR)
        squared_trace = (leading.sum() * complement) ** 2
        return cls(
            mean_distance=scale_bias * held_out_sum / df,
            effective_dimension=squared_trace / dispersion if p * dispersion > squared_trace else p,
            mean_leverage=1 - complement,
            scale_bias=scale_bias,
            repeats=repeats,
        )


def estimate_inflation(
    standardized: StandardizedStatistics, shrinkage: float, location: Array, kappa: Array, axis_shifts: Array
) -> float:
    """Return the factor, at least 1, by which LDA's predictive understates the variance of its discriminant scores.

    The posterior has mu_k ~ Normal(location_k, Sigma / kappa_k) and Sigma ~ InverseWishart(nu, Psi_n). For a typical
    row, the log odds of two classes whose means differ by d have the gradient

        b = s Psi_n^-1 d,   s = (nu + 1) / (1 + tr(Psi^-1 Sigma))

    They are calibrated if their variance b' Sigma b equals the difference b' d between their class means. The ratio is
    averaged over the discriminant directions. One of squared length D^2 has the weight D^2 / (1 + D^2).

    `axis_shifts` (K, q) is the part of the prior's centers that was placed along leading principal axes of W. Those
    axes move with the rows, so the scores from that part need no leverage correction.
    """
    scatter, p, is_present = standardized.pooled_scatter, standardized.n_features, standardized.counts > 0
    counts, location, axis_shifts = standardized.counts[is_present], location[is_present], axis_shifts[is_present]
    moments = HeldOutMoments.from_eigenvalues(np.linalg.eigvalsh(scatter), standardized.pooled_df, p, shrinkage)
    center_weights = np.maximum(1 - counts / kappa[is_present], POSITIVE_FLOOR)[:, None]
    residuals = standardized.means[is_present] - location
    scale = scatter + shrinkage * np.eye(len(scatter))
    posterior_scale = scale + residuals.T @ (counts[:, None] / center_weights * residuals)
    slope = (shrinkage + counts.sum() + p + 2) / (1 + moments.mean_distance)

    centering = np.eye(len(counts)) - 1 / len(counts)
    gradients = np.linalg.solve(posterior_scale, location.T @ centering)
    squared_lengths, contrasts = np.linalg.eigh(slope * centering @ location @ gradients)
    # Psi b is a combination of the sample means and the centers. These are the weights of the centers.
    weights = center_weights * centering + counts[:, None] * residuals @ gradients
    axis_gradients = np.linalg.solve(scale, axis_shifts.T @ weights)
    held_out = slope * (axis_gradients + (gradients - axis_gradients) / (1 - moments.mean_leverage)) @ contrasts
    variances = moments.scale_bias / standardized.pooled_df * np.vecdot(held_out.T, held_out.T @ scatter)
    weights = 1 / (1 + np.maximum(squared_lengths, 0))
    return float(max(weights @ variances / max(weights @ squared_lengths, POSITIVE_FLOOR), 1))


def compute_discriminant_scatter(location: Array, scale: Array) -> Array:
    """Return the part (G, q, q) of each `scale` Psi that lies along the differences D of the means `location` (K, q).

    It is D' (D Psi^-1 D')^+ D. Adding c - 1 times it to Psi divides Psi^-1 D' by c, and changes no other direction.
    """
    offsets = location - location.mean(axis=0)
    gram = offsets @ np.linalg.solve(scale, offsets.T)
    return offsets.T @ np.linalg.pinv(gram, ROUNDED_COLLINEARITY_TOLERANCE, hermitian=True) @ offsets
