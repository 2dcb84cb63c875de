"""Tests on the class covariances: of their equality, and of near collinearity.

They need only the sufficient statistics. A finding must be both large and significant at `FALSE_ALARM_RATE`.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import fdtrc, gammaincc, polygamma

from bayesda.statistics.collinearity import find_independent_columns
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE, MIN_VARIANCE_DF, POSITIVE_FLOOR
from bayesda.validation.results import AssumptionTest

# Classes whose variances differ by less than this factor in every direction are classified about as well by LDA.
LARGE_VARIANCE_RATIO = 2.0
# The conventional limit of a variance inflation factor, at which the standard error of a weight is about tripled.
LARGE_VARIANCE_INFLATION = 10.0


def compute_box_p_value(log_determinants: Array, pooled_log_determinants: Array, df: Array, p: int) -> Array:
    """Return p-values (m,) of Box's M = sum_k df_k (log|S| - log|S_k|) for m sets of covariances of order `p`.

    `log_determinants` and `df` have shape (K, m), and a class with a `df` of 0 is omitted. For p = 1 this is Bartlett's
    test. Box's (1949) approximation is too liberal when p is near df, so a shifted gamma distribution is fitted to the
    first three cumulants of M. These are exact, because M is independent of the pooled covariance S, and the
    determinant of a Wishart matrix is a product of chi-squared variables.
    """

    def compute_cumulants(df: Array) -> Array:
        """Return the cumulants (3, ...) of df log|S| for a sample covariance S of white noise."""
        half_df = np.maximum(df, p)[..., None] / 2
        shapes = half_df - np.arange(p) / 2
        terms = [polygamma(0, shapes) - np.log(half_df), polygamma(1, shapes), polygamma(2, shapes)]
        return np.array([df ** (order + 1) * term.sum(axis=-1) for order, term in enumerate(terms)])

    statistic = (df * (pooled_log_determinants - log_determinants)).sum(axis=0)
    negative_mean, variance, negative_third = compute_cumulants(df).sum(axis=1) - compute_cumulants(df.sum(axis=0))
    scale = -negative_third / (2 * variance)
    shape = variance / scale**2
    return gammaincc(shape, np.maximum(shape + (statistic + negative_mean) / scale, 0))


def _compute_kurtosis_factor(squared_norms: Array, p: int) -> Array:
    """Return the variance (m,) of a sample covariance relative to that of Gaussian rows, or 1 if that is larger.

    `squared_norms` (n, m) are those of whitened residuals in `p` dimensions, and may be missing.
    """
    counts = (~np.isnan(squared_norms)).sum(axis=0)
    kurtosis = p**2 * counts * np.nansum(squared_norms**2, axis=0)
    kurtosis /= (np.nansum(squared_norms, axis=0) ** 2).clip(POSITIVE_FLOOR)
    return np.maximum((kurtosis - p) / (p * (p + 1)), 1)


def _compute_observed_df(statistics: Statistics, independent_counts: Array) -> Array:
    """Return the degrees of freedom (K, P) of each class's variance in each column."""
    fractions = independent_counts / statistics.counts.clip(POSITIVE_FLOOR)
    return (statistics.observed.counts * fractions[:, None] - 1).clip(0)


def find_complete_columns(statistics: Statistics) -> Array:
    return np.isclose(statistics.observed.counts, statistics.counts[:, None]).all(axis=0)


def _run_bartlett_test(
    statistics: Statistics, column_indices: Array, independent_counts: Array, residuals: Array | None
) -> AssumptionTest | None:
    """Test the observed values of each column. The statistic is the ratio of the extreme class variances."""
    sums_of_squares = (
        statistics.observed.sums_of_squares if statistics.student_t is None else statistics.compute_sums_of_squares()
    )
    variances = sums_of_squares / (statistics.observed.counts - 1).clip(POSITIVE_FLOOR)
    df = _compute_observed_df(statistics, independent_counts)
    df *= (df >= MIN_VARIANCE_DF) & statistics.find_varying_columns() & (variances > 0)
    column_indices = column_indices[np.count_nonzero(df[:, column_indices], axis=0) > 1]
    if not len(column_indices):
        return None
    df = df[:, column_indices]
    variances = np.where(df > 0, variances[:, column_indices], np.nan)
    pooled_variances = np.nansum(df * variances, axis=0) / df.sum(axis=0)
    if residuals is not None:
        df = df / _compute_kurtosis_factor(residuals[:, column_indices] ** 2 / pooled_variances, 1)
        df *= df >= 1
    if not (is_tested := np.count_nonzero(df, axis=0) > 1).any():
        return None
    df, variances = df[:, is_tested], variances[:, is_tested]
    ratios = np.nanmax(variances, axis=0) / np.nanmin(variances, axis=0)
    p_values = is_tested.sum() * compute_box_p_value(
        np.nan_to_num(np.log(variances)), np.log(np.nansum(df * variances, axis=0) / df.sum(axis=0)), df, 1
    )
    is_flagged = (ratios > LARGE_VARIANCE_RATIO) & (p_values < FALSE_ALARM_RATE / 2)
    return AssumptionTest.from_columns(column_indices[is_tested], ratios, p_values, is_flagged, np.sqrt(variances))


def _run_box_test(
    statistics: Statistics, column_indices: Array, independent_counts: Array, residuals: Array | None
) -> AssumptionTest | None:
    """Test the classes whose sample covariance is nonsingular, and flag the pair of columns that differs most.

    The statistic is the classical M. Only the p-value is corrected for kurtosis, and it is NaN if that leaves a class
    fewer degrees of freedom than columns.
    """
    p, df = len(column_indices), independent_counts - 1
    is_tested = df >= max(p, MIN_VARIANCE_DF)
    if p < 2 or is_tested.sum() < 2:
        return None
    covariances = statistics.get_dense_scatter(column_indices)
    covariances = covariances / (statistics.counts - 1).clip(POSITIVE_FLOOR)[:, None, None]
    is_tested[is_tested] = [find_independent_columns(covariance).all() for covariance in covariances[is_tested]]
    if is_tested.sum() < 2:
        return None
    covariances, df = covariances[is_tested], df[is_tested]
    pooled = np.average(covariances, axis=0, weights=df)
    whitening = solve_triangular(np.linalg.cholesky(pooled), np.eye(p), lower=True)
    eigenvalues = np.linalg.eigvalsh(whitening @ covariances @ whitening.T).clip(POSITIVE_FLOOR)
    log_determinants = np.log(eigenvalues).sum(axis=1)
    statistic, p_value = float(-df @ log_determinants), np.nan
    if residuals is not None:
        squared_norms = ((residuals[:, column_indices] @ whitening.T) ** 2).sum(axis=1, keepdims=True)
        df = df / _compute_kurtosis_factor(squared_norms, p)
    if df.min() >= p:
        p_value = compute_box_p_value(log_determinants[:, None], np.zeros(1), df[:, None], p).item()
    if not (p_value < FALSE_ALARM_RATE / 2 and eigenvalues.max() > LARGE_VARIANCE_RATIO * eigenvalues.min()):
        return AssumptionTest(statistic=statistic, p_value=p_value, column_count=p)
    sd = np.sqrt(pooled.diagonal())
    deviations = np.tensordot(df, ((covariances - pooled) / sd / sd[:, None]) ** 2, 1)
    pair = np.unravel_index(np.triu(deviations, 1).argmax(), deviations.shape)
    return AssumptionTest(
        statistic=statistic, p_value=p_value, column_count=p, flagged_indices=column_indices[list(pair)]
    )


def run_equal_covariance_tests(
    statistics: Statistics, column_indices: Array, independent_counts: Array, sample: Rows | None
) -> tuple[AssumptionTest | None, AssumptionTest | None]:
    """Return Box's and Bartlett's test of the numeric `column_indices`, each at half of `FALSE_ALARM_RATE`.

    `independent_counts` (K,) are the effective class sizes. Heavy tails make both tests liberal, so the degrees of
    freedom are divided by a factor that is estimated from the kurtosis of a `sample` of the rows (Box, 1953). Student-t
    weights make them conservative instead. The scatter of a column with missing values is an expectation under the
    model, so only its observed values are tested, and not jointly.
    """
    complete_indices = column_indices[find_complete_columns(statistics)[column_indices]]
    residuals = None
    if statistics.student_t is not None:
        column_indices = complete_indices  # the observed moments have no Student-t weights
    elif sample is not None:
        residuals = sample.values - statistics.observed.means[sample.codes]
    return (
        _run_box_test(statistics, complete_indices, independent_counts, residuals),
        _run_bartlett_test(statistics, column_indices, independent_counts, residuals),
    )


def run_collinearity_test(statistics: Statistics, column_indices: Array, df: float) -> AssumptionTest | None:
    """Test whether each column's variance inflation factor, the statistic, exceeds `LARGE_VARIANCE_INFLATION`.

    The factor is 1 / (1 - R^2) for the regression of a column on the others within classes, with `df` degrees of
    freedom. For an R^2 near 1, its estimate is the true factor times df / (df - p + 1) times an F(df, df - p + 1).
    """
    if not 2 <= len(column_indices) <= df:
        return None
    scatter = statistics.compute_pooled_cross_products(column_indices, column_indices)
    if not (is_independent := find_independent_columns(scatter)).any():
        return None
    scatter, column_indices = scatter[np.ix_(is_independent, is_independent)], column_indices[is_independent]
    sd = np.sqrt(scatter.diagonal())
    factors = np.linalg.inv(scatter / sd / sd[:, None]).diagonal()
    residual_df = df - len(factors) + 1
    p_values = len(factors) * fdtrc(df, residual_df, factors * residual_df / df / LARGE_VARIANCE_INFLATION)
    return AssumptionTest.from_columns(column_indices, factors, p_values, p_values < FALSE_ALARM_RATE)
