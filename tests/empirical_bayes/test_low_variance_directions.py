import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesda import LKJ, InverseWishart, Jeffreys
from tests.datasets import LDA, QDA, RDA, make_unbalanced_dataset


def make_duration_dataset(n, p, days=30, third_term=0):
    """Return start and end times whose difference determines the class, with a Bayes error rate of 2.3%."""
    rng, y = np.random.default_rng(0), np.arange(n + 500) % 2
    start, noise_features = rng.uniform(0, days * 86400, len(y)), rng.normal(size=(len(y), p - 2))
    end = start + 60 * (20 + 20 * y + 5 * rng.normal(size=len(y))) + third_term * noise_features[:, :1].sum(1)
    return np.c_[start, end, noise_features], y


@pytest.mark.parametrize(("p", "days", "third_term"), [(2, 30, 0), (2, 10_000, 0), (12, 30, 0), (12, 30, 5e5)])
@pytest.mark.parametrize("make_model", [LDA, QDA, RDA, lambda: LDA(InverseWishart())])
def test_signal_in_near_duplicate_columns_matches_classical_accuracy(make_model, p, days, third_term):
    X, y = make_duration_dataset(200, p, days, third_term)
    model, classical_model = make_model().fit(X[:200], y[:200]), LDA(Jeffreys()).fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > classical_model.score(X[200:], y[200:]) - 0.025 > 0.93


@pytest.mark.filterwarnings("ignore:.*constant within a class")
def test_qda_singular_class_preserves_low_variance_direction():
    X, y = make_duration_dataset(200, 3)
    X[y == 0, 2] = 0
    posterior = QDA().fit(X[:200], y[:200]).idata_.posterior
    duration_contrast = np.array([-1, 1, 0])
    sd = np.sqrt(duration_contrast @ posterior["Sigma"].values[:, :, 0] @ duration_contrast)
    assert np.median(sd) == pytest.approx(300, rel=0.2)
    assert float(posterior["sd"][..., 0, 2].min()) > 1e-3


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_lkj_ridge_full_rank_scatter_has_no_effect(make_model):
    X, y = make_unbalanced_dataset()
    assert_allclose(make_model(LKJ(ridge=5)).fit(X, y).covariance_, make_model(LKJ(ridge=0)).fit(X, y).covariance_)
