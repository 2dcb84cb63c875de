"""Incomplete tables with about as many features as rows, or more, give statistics like those of complete tables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from bayesda import ClassStatistics
from bayesda.latent.imputation import compute_excess_mean_noise
from tests.datasets import LDA, QDA, add_missing_values


def make_factor_rows(row_count, feature_count, correlation, seed=0):
    """Return rows with unit variances and one common factor, and alternating labels that are independent of them."""
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(row_count, feature_count))
    return X + np.sqrt(correlation) * rng.normal(size=(row_count, 1)), np.arange(row_count) % 2


def compute_mean_difference(X, y):
    """Return the difference between the class means that a model is fitted to."""
    statistics = ClassStatistics.from_data(X, y)
    is_expected = statistics.missing is not None and statistics.missing.imputed_scatter is not None
    return np.diff(statistics.means - (compute_excess_mean_noise(statistics) if is_expected else 0), axis=0)[0]


@pytest.mark.parametrize("correlation", [0.1, 0.7])
@pytest.mark.parametrize("shape", [(60, 300), (120, 100)], ids=["wide", "square"])
def test_mean_difference_of_noise_has_complete_data_variance(shape, correlation):
    """The means of the observed cells have 1.43 times that variance, or more."""
    variances = []
    for seed in range(1200 // shape[1]):
        X, y = make_factor_rows(*shape, correlation, seed)
        variances.append(compute_mean_difference(add_missing_values(X, 0.3, seed + 100), y).var())
    assert np.mean(variances) == pytest.approx((1 - correlation) * 4 / shape[0], rel=4.5 * np.sqrt(2 / 1200))


@pytest.mark.parametrize("shape", [(60, 300), (120, 100)], ids=["wide", "square"])
def test_significant_mean_difference_is_not_shrunk(shape):
    X, y = make_factor_rows(*shape, 0)
    X[:, :10] += 3 * y[:, None]
    difference = compute_mean_difference(add_missing_values(X, 0.3, 1), y)[:10]
    assert difference.mean() == pytest.approx(3, abs=4 * np.sqrt(4 / (0.7 * shape[0] * 10)))


@pytest.mark.parametrize("missing_fractions", [(0, 0.4, 0, 0.4), (0, 0, 0.7, 0.7)], ids=["by_class", "by_row"])
def test_wide_scatter_has_complete_data_spectrum(missing_fractions):
    X, y = make_factor_rows(60, 600, 0.5)
    X_missing = add_missing_values(X, np.tile(missing_fractions, 15)[:, None], 1)
    actual, expected = (ClassStatistics.from_data(rows, y).factors for rows in (X_missing, X))
    for factors in zip(actual, expected, strict=True):
        actual_eigenvalues, expected_eigenvalues = (np.linalg.svdvals(factor)[:29] ** 2 for factor in factors)
        assert_allclose(actual_eigenvalues, expected_eigenvalues, rtol=0.2)  # the Marchenko-Pastur range is 0.6 to 1.5


def test_wide_statistics_with_weights_match_repeated_rows_in_any_order():
    X, y = make_factor_rows(30, 250, 0.5)
    X, weights = add_missing_values(X, 0.2, 1), np.arange(30) % 3
    expected = ClassStatistics.from_data(X, y, weights)
    actual = ClassStatistics.from_data(np.repeat(X, weights, axis=0)[::-1, ::-1], np.repeat(y, weights)[::-1])
    assert_allclose(actual.means[:, ::-1], expected.means, atol=1e-8)
    assert_allclose(actual.get_dense_scatter()[:, ::-1, ::-1], expected.get_dense_scatter(), atol=1e-7)


@pytest.mark.parametrize(("row_count", "feature_count"), [(60, 100), (40, 300)], ids=["dense", "projected"])
@pytest.mark.parametrize("sd_ratio", [1, 2])
def test_wide_qda_with_columns_missing_in_one_class_beats_or_equals_chance(row_count, feature_count, sd_ratio):
    """The larger class lacks a third of the columns, and the classes differ at most in their sd."""
    X, y = make_factor_rows(row_count + 400, feature_count, 0)[0], np.arange(row_count + 400) % 4 > 0
    X[y] *= sd_ratio
    X_missing = np.where(np.outer(y, np.arange(feature_count) % 3 == 0), np.nan, X)
    model = QDA().fit(X_missing[:row_count], y[:row_count])
    chance_loss = log_loss(y, np.full(len(y), y.mean()))
    assert log_loss(y[row_count:], model.predict_proba(X[row_count:])) < chance_loss + 0.05


def test_wide_scatter_with_columns_missing_in_one_class_has_class_variances():
    X, y = make_factor_rows(60, 600, 0)
    X[y == 1] *= 2
    X[y == 1, :200] = np.nan
    variances = np.einsum("kjj->kj", ClassStatistics.from_data(X, y).get_dense_scatter()) / 29
    assert_allclose(variances[:, :200].mean(axis=1), [1, 4], rtol=0.1)
    assert_allclose(variances[:, 200:].mean(axis=1), [1, 4], rtol=0.1)


def test_wide_typicality_after_missing_training_cells_is_calibrated():
    X, y = make_factor_rows(260, 300, 0.1)
    model = LDA().fit(add_missing_values(X[:60], 0.3, 1), y[:60])
    assert np.mean(model.typicality(X[60:]).values[np.arange(200), y[60:]] < 0.01) < 0.1
