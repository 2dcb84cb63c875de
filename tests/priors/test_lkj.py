"""The parts of the default LKJ prior that come from the data: its principal axes, and pooling across classes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import log_loss

from bayesda import LKJ, NormalMeans
from tests.datasets import LDA, QDA, ignore_convergence_warning

pytestmark = ignore_convergence_warning


def make_factor_classes(rng, row_count, feature_count, sd_ratio=1.0):
    """Return two classes with equal means and one factor that explains 80% of every variance."""
    y = np.arange(row_count) % 2
    X = np.sqrt(0.2) * rng.normal(size=(row_count, feature_count)) + np.sqrt(0.8) * rng.normal(size=(row_count, 1))
    return X * sd_ratio ** y[:, None], y


def get_pooling(X, y):
    return QDA(draws=10).fit(X, y).prior_["covariance_prior"].pooling


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_default_prior_on_correlated_noise_has_log_loss_near_chance(make_model):
    rng, losses = np.random.default_rng(0), []
    for _ in range(8):
        (X, y), (X_test, y_test) = make_factor_classes(rng, 36, 20), make_factor_classes(rng, 60, 20)
        losses.append(log_loss(y_test, make_model(draws=60).fit(X, y).predict_proba(X_test)))
    assert np.mean(losses) < np.log(2) + 0.12


def test_default_prior_with_few_rows_keeps_variance_of_principal_axis():
    X, y = make_factor_classes(np.random.default_rng(0), 36, 25)
    total = X.sum(axis=1)
    sample_variance = (total[y == 0].var(ddof=1) + total[y == 1].var(ddof=1)) / 2
    assert LDA(draws=100).fit(X, y).covariance_.sum() == pytest.approx(sample_variance, rel=np.sqrt(2 / 34))


def test_basis_has_leading_axes_as_coordinates():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 12)) + 0.5 * rng.normal(size=(200, 12))
    fit = LDA(draws=10).fit(X, np.arange(200) % 2)._fit
    basis, scatter = fit.posterior.base.potential.basis, fit.standardized.pooled_scatter
    assert len(basis.normals) > 1
    variances = np.sort((basis.matrix.T @ scatter @ basis.matrix).diagonal())
    assert_allclose(variances[-len(basis.normals) :], np.linalg.eigvalsh(scatter)[-len(basis.normals) :])


@pytest.mark.parametrize("sd_ratio", [1, 1.5, 100])
def test_pooling_with_equal_correlations_is_near_one_for_any_sizes(sd_ratio):
    assert get_pooling(*make_factor_classes(np.random.default_rng(0), 40, 12, sd_ratio)) > 0.7


def test_pooling_with_opposite_correlations_is_near_zero():
    X, y = make_factor_classes(np.random.default_rng(0), 80, 6)
    X[y == 1, :3] *= -1
    assert get_pooling(X, y) < 0.15


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")
def test_pooled_qda_detects_unequal_sizes_almost_as_well_as_true_parameters():
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = make_factor_classes(rng, 36, 15, 1.5), make_factor_classes(rng, 300, 15, 1.5)
    covariance = 0.8 + 0.2 * np.eye(15)
    true_proba = softmax([stats.multivariate_normal(cov=c * covariance).logpdf(X_test) for c in (1, 2.25)], axis=0).T
    loss = log_loss(y_test, QDA(draws=100).fit(X, y).predict_proba(X_test))
    assert loss < log_loss(y_test, true_proba) + 0.1


def test_pooling_with_many_rows_borrows_a_bounded_number():
    assert get_pooling(*make_factor_classes(np.random.default_rng(0), 20_000, 2)) * 9_999 <= 100


def test_loo_of_pooled_qda_matches_refits_on_average():
    """A row that stayed in the other class's prior would lower the log odds of its own class, here by about 0.4."""
    X, y = make_factor_classes(np.random.default_rng(0), 40, 6)
    parameters = {"mean_prior": NormalMeans(0, 1.0), "priors": [0.5, 0.5], "draws": 300}
    X[y == 1] += 0.6 * (-1) ** np.arange(6)
    model = QDA(LKJ(1.0, pooling=1.0), **parameters).fit(X, y)
    predictive, rows = model._fit.predictive, np.arange(len(y))
    log_likelihood = predictive.leave_one_out(model._fit.space.embed(X), y, np.ones(len(y)), np.zeros(2)).log_likelihood
    refits = [model.fit(X[rows != i], y[rows != i]).decision_function(X[[i]])[0] for i in rows]
    errors = (log_likelihood[1] - log_likelihood[0] - refits) * (2 * y - 1)
    assert abs(np.median(errors)) < 0.12


def test_refit_with_resolved_prior_keeps_principal_axes_and_pooling():
    X, y = make_factor_classes(np.random.default_rng(0), 40, 6)
    model = QDA(draws=50).fit(X, y)
    assert_allclose(QDA(draws=50, **model.prior_).fit(X, y).covariance_, model.covariance_, rtol=1e-6)


def test_lkj_with_given_eta_has_no_pooling_and_accepts_recentering():
    X, y = make_factor_classes(np.random.default_rng(0), 40, 6)
    prior = QDA(LKJ(2, recenter=True), draws=10).fit(X, y).prior_["covariance_prior"]
    assert (prior.pooling, prior.recenter) == (None, True)
    with pytest.raises(ValueError, match="pooling must be at most 1"):
        LKJ(pooling=2)
