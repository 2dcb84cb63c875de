import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesda import LKJ, Dirichlet, InverseWishart, Jeffreys, LogNormal, NormalMeans
from tests.datasets import LDA, QDA, convert_to_pandas, make_unbalanced_dataset, make_wide_dataset


@pytest.mark.parametrize("prior", [LKJ(), InverseWishart(), Jeffreys()])
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_reported_priors_reproduce_fit(make_model, prior):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    model = make_model(prior).fit(X, y)
    assert_allclose(
        make_model().set_params(**model.prior_).fit(X, y).predict_proba(X), model.predict_proba(X), atol=1e-7
    )


def test_strong_priors_apply_in_user_units():
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    sd, center = {"f3": 40.0, "f0": 2.0, "f1": 5.0, "f2": 9.0}, X.mean() + 1
    model = LDA(
        LKJ(1e4, LogNormal(sd, 0.002)),
        mean_prior=NormalMeans(center, 1e6),
        proportion_prior=Dirichlet({"oak": 7e4, "ash": 2e4, "elm": 1e4}),
    ).fit(X, y)
    assert_allclose(np.sqrt(np.diag(model.covariance_)), [2, 5, 9, 40], rtol=0.01)
    assert abs(float(model.idata_.posterior["corr"].mean())) < 0.01
    assert_allclose(model.means_, np.tile(center, (3, 1)), rtol=1e-3)
    assert_allclose(model.priors_, [0.2, 0.1, 0.7], atol=1e-3)


def test_fixed_class_probabilities_change_only_prior_odds(make_exact):
    X, y = make_unbalanced_dataset()
    expected = make_exact(priors=[1 / 3] * 3).fit(X, y).predict_proba(X) * [0.1, 0.7, 0.2]
    model = make_exact(priors={2: 0.2, 0: 0.1, 1: 0.7}).fit(X, y)
    assert_allclose(model.predict_proba(X), expected / expected.sum(1, keepdims=True), atol=1e-10)
    assert_allclose(model.idata_.constant_data["pi"], [0.1, 0.7, 0.2])


def test_lda_many_classes_along_one_feature_stays_accurate():
    rng, y = np.random.default_rng(0), np.tile(np.arange(30), 20)
    X = rng.normal(size=(600, 20))
    X[:, 0] += 5 * y
    assert LDA().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.92


def test_qda_very_unequal_class_variances_stays_accurate():
    y = np.arange(600) % 3
    X = np.random.default_rng(0).normal(size=(600, 3)) * np.array([1e-3, 1e-3, 1])[y, None]
    X[:, 0] += np.array([0, 0.004, 3])[y]
    for prior in (LKJ(), InverseWishart()):
        assert QDA(prior).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize(
    ("make_settings", "message"),
    [
        (lambda: {"covariance_prior": LKJ(eta=0)}, "eta must be a positive"),
        (lambda: {"covariance_prior": LKJ(sd=2.0)}, "LogNormal or a PyMC"),
        (lambda: {"covariance_prior": "lkj"}, r"must be LKJ\(...\)"),
        (lambda: {"covariance_prior": InverseWishart(sd=[1, 2])}, "one finite number for each"),
        (lambda: {"covariance_prior": InverseWishart(sd=-1)}, "must be positive"),
        (lambda: {"covariance_prior": Jeffreys(), "mean_prior": NormalMeans(0)}, "flat in the means"),
        (lambda: {"proportion_prior": Dirichlet(0)}, "must be positive"),
        (lambda: {"priors": [0.5, 0.5]}, "priors needs"),
        (lambda: {"priors": [0.5, 0.5, 0.5]}, "sum to 1"),
        (lambda: {"priors": {0: 0.5, 1: 0.3, 9: 0.2}}, "priors has 9"),
        (lambda: {"sampler": "gibbs"}, "sampler must be"),
        (lambda: {"draws": 0}, "draws must be"),
        (lambda: {"n_components": 3}, "cannot exceed 2"),
    ],
)
def test_invalid_settings_raise_value_error(make_settings, message):
    with pytest.raises(ValueError, match=message):
        LDA(**make_settings()).fit(*make_unbalanced_dataset())


def test_lkj_size_limit_error_suggests_rda():
    with pytest.raises(ValueError, match=r"limited to 200.*BayesianRDA"):
        LDA(LKJ()).fit(*make_wide_dataset(p=201))
    with pytest.raises(ValueError, match=r"exceeds the limit of 1 GB.*BayesianRDA"):
        QDA(LKJ()).fit(*make_wide_dataset([30] * 10, p=150))
