"""The factor model on which imputation is centered, and imputation under that model alone for wide data.

Within a class, a standardized row is a few common factors plus independent noise. The factors are the principal
components above the Marchenko-Pastur edge, shrunk as in Gavish and Donoho (2017).
"""

from dataclasses import dataclass

import numpy as np

from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CONVERGENCE_TOLERANCE, MAX_ITERATIONS, MIN_STANDARDIZED_VARIANCE, POSITIVE_FLOOR


def _compute_signal_fractions(eigenvalues: Array, df: float, feature_count: int) -> Array:
    """Return the multiplier, from 0 to 1, that removes the noise from each principal component of a scatter.

    Let b = min(df, p) / max(df, p), and let e be an eigenvalue divided by the mean nonzero eigenvalue of noise alone.
    The multiplier is sqrt((e - b - 1)^2 - 4 b) / e above the edge (1 + sqrt(b))^2, and 0 below it. `eigenvalues` must
    be in ascending order.
    """
    rank = int(np.clip(np.round(df), 1, feature_count))
    aspect_ratio = rank / max(df, feature_count)
    noise_eigenvalue = np.median(eigenvalues[-rank:]) / (1 - aspect_ratio / 3)  # the Marchenko-Pastur median, to 2%
    edge = (1 + np.sqrt(aspect_ratio)) ** 2
    relative = np.maximum(eigenvalues / max(noise_eigenvalue, MIN_STANDARDIZED_VARIANCE), edge)
    return np.sqrt((relative - edge) * (relative - (1 - np.sqrt(aspect_ratio)) ** 2)) / relative


def shrink_to_factor_model(scatter: Array, df: float, max_shrinkage: float) -> tuple[Array, float]:
    """Return the covariance (p, p) of a standardized `scatter`, shrunk toward its factor model and the identity.

    The factor model also keeps any variance below the lower Marchenko-Pastur edge. Let D be the squared distance of the
    sample covariance from it, in its own units, in excess of the p (p + 1) / df that is due to chance. Its weight is
    p (p - 1) / (p + D) rows, about as in Ledoit and Wolf (2004), and that of the identity is one row. Together they add
    at most `max_shrinkage` to the scatter of a direction of low variance. Also return the mean leverage of a row.
    """
    if not (p := len(scatter)):
        return scatter, 0.0
    eigenvalues, axes = np.linalg.eigh(scatter / df)
    eigenvalues = eigenvalues.clip(POSITIVE_FLOOR)
    signal = eigenvalues * _compute_signal_fractions(eigenvalues, df, p) ** 2
    noise_variance = np.mean(eigenvalues - signal)
    lower_edge = max(1 - np.sqrt(p / df), POSITIVE_FLOOR) ** 2
    target = np.minimum(signal + noise_variance, eigenvalues / lower_edge)
    excess_distance = max(((eigenvalues / target - 1) ** 2).sum() - p * (p + 1) / df, 0)
    identity_weight = min(1, max_shrinkage)
    target_weight = min(p * (p - 1) / (p + excess_distance), (max_shrinkage - identity_weight) / target[0])
    scale = df * eigenvalues + target_weight * target + identity_weight
    return axes * scale @ axes.T / (df + target_weight + identity_weight), (eigenvalues / scale).sum()


@dataclass(frozen=True)
class FactorFit:
    """Rows decomposed as z_i = means_k + common_i + residuals_i, where k is the class of row i.

    Attributes
    ----------
    means
        (K, p).
    common, residuals
        (n, p): the term of the factors, and the remainder, which is 0 in a missing cell.
    loadings
        (r, p): the common term of a deviation d is d loadings' loadings.
    fitted_fraction
        The fraction of the degrees of freedom of a complete column that fitting its loadings uses.
    """

    means: Array
    common: Array
    residuals: Array
    loadings: Array
    fitted_fraction: float

    @classmethod
    def from_rows(cls, z: Array, class_weights: Array, observed_means: Array, observed_counts: Array) -> FactorFit:
        """Fit distinct rows `z` (n, p) with NaN, by alternating imputation and principal components.

        Each iteration costs O(n^2 p). `class_weights` (K, n) has each row's weight in its class, and 0 elsewhere.
        `observed_means` and `observed_counts` (K, p) may also include rows that are not in `z`.
        """
        is_missing, class_indices = np.isnan(z), class_weights.argmax(axis=0)
        df = max(len(z) - int(class_weights.any(axis=1).sum()), 1)
        averaging_weights = class_weights / class_weights.sum(axis=1, keepdims=True).clip(POSITIVE_FLOOR)
        # The copies of a row have the same noise, which a weight above 1 would turn into a factor.
        weights = np.minimum(class_weights.sum(axis=0), 1)
        means, common, imputed = observed_means, np.zeros_like(z), np.zeros_like(z)
        residuals = np.where(is_missing, 0, z - means[class_indices])
        for _ in range(MAX_ITERATIONS):
            deviations = common + residuals
            gram = deviations @ deviations.T
            # Without the variance of the missing cells, the more complete rows would appear to be factors.
            variances = weights @ residuals**2 / (weights @ ~is_missing).clip(POSITIVE_FLOOR)
            gram[np.diag_indices(len(z))] += is_missing @ variances
            eigenvalues, axes = np.linalg.eigh(gram * np.sqrt(np.outer(weights, weights)))
            fractions = _compute_signal_fractions(eigenvalues, df, z.shape[1])
            is_factor = fractions > 0
            coefficients = axes[:, is_factor] * np.sqrt(
                np.outer(weights, fractions[is_factor] / eigenvalues[is_factor])
            )
            loadings = coefficients.T @ deviations
            scores = gram @ coefficients
            common = (scores - (averaging_weights @ scores)[class_indices]) @ loadings
            previous, imputed = imputed, common * is_missing
            # The common terms of a class sum to 0, so those of its observed cells sum to minus those of the others.
            means = observed_means + class_weights @ imputed / np.where(observed_counts > 0, observed_counts, np.inf)
            residuals = np.where(is_missing, 0, z - means[class_indices] - common)
            change = imputed - previous
            if weights @ (np.vecdot(change, change) - CONVERGENCE_TOLERANCE * np.vecdot(residuals, residuals)) <= 0:
                break
        return cls(means, common, residuals, loadings, (1 - (1 - fractions) ** 2).sum() / (df + 1))


def complete_residuals(residuals: Array, is_missing: Array, class_weights: Array, cell_df: Array) -> Array:
    """Return residuals (n, p) with the expected sum of squares of complete data, in each class and column.

    The observed `residuals` of a class are inflated, but by no more than the missing fraction of all classes requires.
    If a class observes a column less often than that, its missing cells get synthetic residuals with the remaining
    variance. Otherwise the classes would appear to have different covariances.

    `class_weights` (K, n) has each row's weight in its class, and `cell_df` (n, p) is from `compute_cell_df`.
    """
    class_indices, is_member = class_weights.argmax(axis=0), class_weights > 0
    row_df = compute_cell_df(class_weights, np.ones((len(residuals), 1)))
    observed_df, complete_df = is_member @ cell_df, is_member @ row_df
    inflated_df = np.minimum(
        observed_df * complete_df.sum() / observed_df.sum(axis=0).clip(POSITIVE_FLOOR), complete_df
    )
    variances = _estimate_cell_variances(class_weights @ residuals**2, observed_df)
    noise = _generate_noise(residuals / np.sqrt(variances)[class_indices], np.minimum(class_weights.sum(axis=0), 1))
    # Without the tolerance, the square root would magnify a rounding error in this difference.
    synthetic_df = (complete_df * (1 - CANCELLATION_TOLERANCE) - inflated_df).clip(0)
    noise_variances = variances * synthetic_df / (complete_df - observed_df).clip(POSITIVE_FLOOR)
    completed = np.where(is_missing, noise * np.sqrt(noise_variances)[class_indices], residuals)
    for k in np.flatnonzero(complete_df):
        mask = is_member[k]
        completed[mask] *= np.sqrt(_compute_residual_inflation(cell_df[mask], row_df[mask, 0], inflated_df[k]))
    return completed


def compute_cell_df(class_weights: Array, is_observed: Array) -> Array:
    """Return w (1 - w / sum w), (n, p): each observed cell's degrees of freedom about the mean of its class."""
    weights = class_weights.sum(axis=0)[:, None] * is_observed
    fractions = 1 - weights / (class_weights @ is_observed).clip(POSITIVE_FLOOR)[class_weights.argmax(axis=0)]
    return np.where(fractions > CANCELLATION_TOLERANCE, weights * fractions, 0)


def _estimate_cell_variances(sums_of_squares: Array, df: Array) -> Array:
    """Fit variances c_k v_j (K, p) to `sums_of_squares` with `df` (K, p). The prior c_k = 1 is worth one cell."""
    class_sizes = np.ones((len(df), 1))
    for _ in range(MAX_ITERATIONS):
        previous = class_sizes
        variances = (sums_of_squares / class_sizes).sum(axis=0) / df.sum(axis=0).clip(POSITIVE_FLOOR)
        variances = variances.clip(MIN_STANDARDIZED_VARIANCE)
        class_sizes = ((sums_of_squares / variances).sum(axis=1, keepdims=True) + 1) / (df.sum(axis=1)[:, None] + 1)
        if np.allclose(class_sizes, previous, rtol=CONVERGENCE_TOLERANCE):
            break
    return class_sizes * variances


def _generate_noise(residuals: Array, weights: Array) -> Array:
    """Return values (n, p) of unit variance that are nearly uncorrelated with each other and with `residuals`.

    Random numbers would make the statistics depend on the order of the rows and columns. Instead, each cell takes a sum
    t of the other rows' standardized `residuals` in its column, weighted by their inner products with its row and by
    `weights` (n,). For a standard normal t, sin(pi t) has the variance 1/2, and a correlation of 0.03 with t.
    """
    gram = residuals @ residuals.T * weights
    np.fill_diagonal(gram, 0)
    sd = np.sqrt(gram**2 @ (residuals**2).mean(axis=1)).clip(MIN_STANDARDIZED_VARIANCE)
    return np.sqrt(2) * np.sin(np.pi * gram @ residuals / sd[:, None])


def _compute_residual_inflation(cell_df: Array, row_df: Array, column_totals: Array) -> Array:
    """Return the multipliers a_i b_j (n, p) that give squared residuals the expected sums of complete data.

    Each residual has `cell_df` (n, p) degrees of freedom, where a complete row has `row_df` (n,) per cell. Iterative
    proportional fitting gives each column its entry in `column_totals` (p,), and each row a total in proportion to its
    `row_df`. No a_i exceeds sqrt(n), at which one cell would halve the precision of the variance of its column.
    """
    row_multipliers = np.ones(len(row_df))
    column_multipliers = np.ones(len(column_totals))
    for _ in range(MAX_ITERATIONS):
        previous = row_multipliers
        row_multipliers = row_df.clip(POSITIVE_FLOOR) / (cell_df @ column_multipliers).clip(POSITIVE_FLOOR**2)
        row_multipliers = np.minimum(row_multipliers / row_multipliers.min(), np.sqrt(len(row_df)))
        column_multipliers = column_totals / (row_multipliers @ cell_df).clip(POSITIVE_FLOOR)
        if np.allclose(row_multipliers, previous, rtol=CONVERGENCE_TOLERANCE):
            break
    return np.where(cell_df > 0, np.outer(row_multipliers, column_multipliers), 1)
