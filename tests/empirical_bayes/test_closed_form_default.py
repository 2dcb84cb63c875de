"""The estimated hyperparameters of `InverseWishart()` with the default prior on the means."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from bayesda import InverseWishart, StudentT
from bayesda.empirical_bayes.held_out_variance import HeldOutMoments
from tests.datasets import LDA, QDA, ignore_duplicate_warning, make_unbalanced_dataset


def make_smooth_covariance(p):
    """Return a Matern covariance with a correlation length of a tenth of the features, and a little white noise."""
    distances = np.abs(np.subtract.outer(np.arange(p), np.arange(p))) * 17 / p
    return (1 + distances) * np.exp(-distances) + 1e-4 * np.eye(p)


def draw_rows(rng, means, covariance, row_count):
    y = np.arange(row_count) % len(means)
    return means[y] + rng.normal(size=(row_count, len(covariance))) @ np.linalg.cholesky(covariance).T, y


def test_held_out_moments_match_true_covariance():
    rng, covariance, ratios = np.random.default_rng(0), make_smooth_covariance(120), []
    for _ in range(10):
        rows = draw_rows(rng, np.zeros((1, 120)), covariance, 40)[0]
        whitened = np.linalg.solve(rows.T @ rows + 0.5 * np.eye(120), covariance)
        moments = HeldOutMoments.from_eigenvalues(np.linalg.eigvalsh(rows.T @ rows), 40, 120, 0.5)
        expected = [whitened.trace(), whitened.trace() ** 2 / (whitened @ whitened).trace()]
        ratios.append(np.divide([moments.mean_distance / moments.scale_bias, moments.effective_dimension], expected))
    assert (abs(np.mean(ratios, axis=0) - 1) < 4 * np.std(ratios, axis=0, ddof=1) / np.sqrt(10)).all()


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_smooth_spectra_with_shuffled_labels_have_chance_log_loss(make_model):
    rng, covariance, losses = np.random.default_rng(0), make_smooth_covariance(210), []
    for _ in range(5):
        X, y = draw_rows(rng, np.zeros((2, 210)), covariance, 240)
        losses.append(log_loss(y[40:], make_model().fit(X[:40], y[:40]).predict_proba(X[40:])))
    assert np.mean(losses) < np.log(2) + 0.1


def test_sparse_shift_under_strong_factor_is_detected():
    means = np.outer([0, 0.8], np.arange(100) < 3)
    X, y = draw_rows(np.random.default_rng(0), means, 0.9 + 0.1 * np.eye(100), 440)
    assert LDA().fit(X[:40], y[:40]).score(X[40:], y[40:]) > 0.9  # the Bayes rule scores 0.98


def test_inflation_divides_linear_coefficients():
    X, y = make_unbalanced_dataset()
    expected, actual = (LDA(InverseWishart(3.0, inflation=inflation)).fit(X, y).coef_ for inflation in (1, 2.5))
    assert_allclose(2.5 * (actual[1:] - actual[0]), expected[1:] - expected[0])


def test_inflation_below_one_raises():
    with pytest.raises(ValueError, match="inflation must be at least 1"):
        InverseWishart(inflation=0.5)


def test_qda_with_full_pooling_equals_lda():
    X, y = make_unbalanced_dataset()
    prior = InverseWishart(3.0, pooling=1)
    assert_allclose(QDA(prior).fit(X, y).predict_proba(X), LDA(prior).fit(X, y).predict_proba(X))


@pytest.mark.parametrize(("spread", "bounds"), [(0, (0.5, 1)), (1, (0, 0.02))])
def test_pooling_follows_covariance_differences_in_any_column_order(spread, bounds):
    X, y = make_unbalanced_dataset((200, 300, 150), spread=spread)
    forward, reverse = (
        QDA(InverseWishart()).fit(table, y).prior_["covariance_prior"].pooling for table in (X, X[:, ::-1])
    )
    assert bounds[0] < forward < bounds[1]
    assert reverse == pytest.approx(forward)


@ignore_duplicate_warning
@pytest.mark.parametrize("likelihood", [None, StudentT()])
def test_wide_qda_with_integer_weights_on_noise_has_chance_log_loss(likelihood):
    rng = np.random.default_rng(0)
    X, y = draw_rows(rng, np.zeros((2, 120)), 0.2 + 0.8 * np.eye(120), 360)
    model = QDA(likelihood=likelihood).fit(X[:60], y[:60], 1 + (rng.random(60) < 0.25))
    assert log_loss(y[60:], model.predict_proba(X[60:])) < np.log(2) + 0.1


@pytest.mark.parametrize("p", [40, 120])
def test_wide_student_t_nu_is_within_factor_of_two(p):
    rng = np.random.default_rng(0)
    X, y = draw_rows(rng, np.zeros((2, p)), 0.2 + 0.8 * np.eye(p), 36)
    X /= np.sqrt(rng.chisquare(5, (36, 1)) / 5)
    model = LDA(InverseWishart(), likelihood=StudentT(), draws=100).fit(X, y)
    assert 2.5 < model.idata_.posterior["nu"].median() < 10
