import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from bayesda import InverseWishart, Jeffreys, NormalMeans
from tests.datasets import LDA, QDA, RDA, make_unbalanced_dataset, make_wide_dataset


def compute_dense_posterior(X, y, shared, shrinkage, sd, center, kappa):
    """Return (location, kappa, Psi, df) for each class, by the textbook conjugate update."""
    p, class_parameters = X.shape[1], []
    for k in np.unique(y):
        rows, n = X[y == k], (y == k).sum()
        mean_difference = rows.mean(0) - center
        scatter = (n - 1) * np.cov(rows.T) + n * kappa / (n + kappa) * np.outer(mean_difference, mean_difference)
        class_parameters.append((center + n / (n + kappa) * mean_difference, n + kappa, scatter, n))
    total = sum(parameters[2] for parameters in class_parameters), len(y)
    return [
        (
            mean,
            posterior_kappa,
            shrinkage * np.diag(sd**2) + (total[0] if shared else scatter),
            shrinkage + p + 1 + (total[1] if shared else n),
        )
        for mean, posterior_kappa, scatter, n in class_parameters
    ]


def make_student_t(mean, posterior_kappa, psi, df):
    df = df - len(mean) + 1
    return stats.multivariate_t(mean, psi * (1 + 1 / posterior_kappa) / df, df=df)


@pytest.mark.parametrize(
    "make_dataset", [make_unbalanced_dataset, lambda seed: make_wide_dataset(p=230, seed=seed)], ids=["narrow", "wide"]
)
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_predictive_and_typicality_match_scipy_student_t(make_model, make_dataset):
    (X, y), X_test = make_dataset(seed=0), make_dataset(seed=1)[0]
    sd, center = 1.3 * X.std(0), X.mean(0) + 0.2
    model = make_model(InverseWishart(25.0, sd), mean_prior=NormalMeans(center, 0.6)).fit(X, y)
    distributions = [
        make_student_t(*parameters)
        for parameters in compute_dense_posterior(X, y, make_model is LDA, 25.0, sd, center, 0.6)
    ]
    log_joint = np.transpose([distribution.logpdf(X_test) for distribution in distributions]) + np.log(
        np.bincount(y) + 1
    )
    assert_allclose(model.predict_proba(X_test), softmax(log_joint, axis=1), atol=1e-8)
    for k, distribution in enumerate(distributions):
        distance = np.vecdot(
            X_test - distribution.loc, np.linalg.solve(distribution.shape, (X_test - distribution.loc).T).T
        )
        assert_allclose(
            model.typicality(X_test)[:, k], stats.f(X.shape[1], distribution.df).sf(distance / X.shape[1]), atol=1e-8
        )


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_jeffreys_predictive_matches_geisser(make_model):
    X, y = make_unbalanced_dataset()
    scatters, log_joint = [((y == k).sum() - 1) * np.cov(X[y == k].T) for k in range(3)], []
    for k, n in enumerate(np.bincount(y)):
        psi, df = (sum(scatters), len(y) - 3) if make_model is LDA else (scatters[k], n - 1)
        log_joint.append(make_student_t(X[y == k].mean(0), n, psi, df).logpdf(X))
    assert_allclose(
        make_model(Jeffreys(), priors=[1 / 3] * 3).fit(X, y).predict_proba(X), softmax(log_joint, axis=0).T, atol=1e-10
    )


@pytest.mark.parametrize("p", [3, 230])
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_conjugate_draws_match_exact_marginals(make_model, p):
    X, y = make_wide_dataset(p=p)
    sd, center = np.linspace(0.5, 2, p), np.zeros(p)
    posterior = (
        make_model(InverseWishart(3.0, sd), mean_prior=NormalMeans(center, 2.0), draws=500).fit(X, y).idata_.posterior
    )
    mean, posterior_kappa, psi, df = compute_dense_posterior(X, y, make_model is LDA, 3.0, sd, center, 2.0)[1]
    df -= p - 1
    for direction in (np.eye(p)[-1], np.linalg.eigh(psi)[1][:, 0]):
        distribution = stats.t(df, mean @ direction, np.sqrt(direction @ psi @ direction / posterior_kappa / df))
        assert stats.kstest(posterior["mu"].values[:, :, 1].reshape(-1, p) @ direction, distribution.cdf).pvalue > 0.001
    assert ("Sigma" in posterior) == (p == 3)
    if p == 3:
        variance = posterior["Sigma"].values.reshape(2000, -1, p, p)[:, -1, 2, 2]
        assert stats.kstest(variance, stats.invgamma(df / 2, scale=psi[2, 2] / 2).cdf).pvalue > 0.001


def test_coefficient_draws_wide_data_match_dense_distribution():
    X, y = make_wide_dataset(p=205)
    model = LDA(InverseWishart(40.0, 1.0), mean_prior=NormalMeans(0.0, 1.0), draws=500).fit(X, y)
    (m0, k0, psi, df), (m1, k1, *_) = compute_dense_posterior(X, y, True, 40.0, np.ones(205), np.zeros(205), 1.0)
    rng = np.random.default_rng(0)
    precisions = stats.wishart(df, np.linalg.inv(psi)).rvs(300, rng)
    dense = precisions[:, 7] @ (m1 - m0) + rng.normal(size=300) * np.sqrt(precisions[:, 7, 7] * (1 / k0 + 1 / k1))
    assert stats.ks_2samp(model.log_odds(1, 0)["coef"].values[..., 7].ravel(), dense).pvalue > 0.001


def test_jeffreys_improper_posterior_raises():
    X, y = make_unbalanced_dataset((3, 30))
    with pytest.raises(ValueError, match=r"class 0 is singular: 4 features need at least 5.*InverseWishart"):
        QDA(Jeffreys()).fit(X, y)
    with pytest.raises(ValueError, match="improper"):
        LDA(Jeffreys()).fit(X, y).to_pymc()


@pytest.mark.parametrize("make_model", [RDA, lambda: LDA(InverseWishart()), lambda: QDA(InverseWishart())])
def test_fit_20000_features_allocates_no_square_matrix(make_model):
    X, y = make_wide_dataset((50, 50), 20_000, separation=0.15)
    tracemalloc.start()
    model = make_model().fit(X, y)
    posterior = model.idata_.posterior
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8e9
    assert "Sigma" not in posterior
    assert not hasattr(model, "covariance_")
    assert model.score(*make_wide_dataset((50, 50), 20_000, seed=1, separation=0.15)) > 0.95


def test_conjugate_draws_are_lazy(make_exact):
    model = make_exact().fit(*make_unbalanced_dataset())
    model.predict_proba(make_unbalanced_dataset()[0])
    model._repr_html_()
    assert "draws" not in vars(model._fit.posterior) | vars(model._fit.posterior.base)
    assert model.idata_.posterior["mu"].shape == (4, 1000, 3, 4)


def test_covariance_empty_class_equals_prior_mean():
    model = QDA(InverseWishart(0.1, sd=2)).partial_fit(*make_unbalanced_dataset(), classes=[0, 1, 2, 3])
    assert_allclose(model.covariance_[3], 4 * np.eye(4), atol=1e-9)
