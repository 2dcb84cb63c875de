import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal, multivariate_t
from sklearn.base import clone

import bayesda
from tests.datasets import CLOSED_FORM, LDA, convert_to_pandas, make_unbalanced_dataset


@pytest.fixture(params=["wishart-lda", "wishart-qda"])
def exact_fit(request):
    X, y = convert_to_pandas(*make_unbalanced_dataset((60, 80, 50), 2))
    return CLOSED_FORM[request.param]().fit(X, y), X, y


@pytest.mark.filterwarnings("ignore:.*PSIS. is unreliable for 1 of")
def test_from_posterior_permuted_classes_matches_exact_model(exact_fit, tmp_path):
    exact_model, X, y = exact_fit
    model = bayesda.from_posterior(
        exact_model.idata_.posterior.to_dataset().isel({"class": [2, 0, 1]}), X[["f1", "f0"]], y
    )
    assert isinstance(model, type(exact_model))
    assert list(model.classes_) == ["ash", "elm", "oak"]
    assert_allclose(model.predict_proba(X), exact_model.predict_proba(X), atol=0.02)
    assert_allclose(model.typicality(X), exact_model.typicality(X), atol=0.02)
    assert_allclose(model.discriminant_scores(X, "plugin"), exact_model.discriminant_scores(X, "plugin"), atol=1e-8)
    result = model.loo(X, y)
    is_psis = result.pointwise["method"] == "psis"  # these have a Monte Carlo error of at most 0.02
    assert is_psis.mean() > 0.98
    # Fix the prior, since PSIS cannot re-estimate it without a row.
    fixed_prior_model = clone(exact_model).set_params(**exact_model.prior_).fit(X, y)
    assert_allclose(result.proba[is_psis], fixed_prior_model.loo(X, y).proba[is_psis], atol=0.03)
    # The class proportions alone would change the elpd by 2 nats.
    assert result.elpd == pytest.approx(fixed_prior_model.loo(X, y).elpd, abs=0.5)
    assert "your own model" in repr(model.summary(X, y))
    model.save(tmp_path / "model.nc")
    assert (bayesda.load(tmp_path / "model.nc").predict_proba(X) == model.predict_proba(X)).all()


def test_from_posterior_without_data_predicts_but_plugin_raises(exact_fit):
    exact_model, X, _ = exact_fit
    model = bayesda.from_posterior(exact_model.idata_)
    assert_allclose(model.predict_proba(X), exact_model.predict_proba(X), atol=0.02)
    assert_allclose(model.means_, exact_model.means_, rtol=0.01)
    assert model.summary().error is None
    with pytest.raises(ValueError, match="Pass X and y"):
        model.discriminant_scores(X, "plugin")


def test_from_posterior_dependent_pi_and_mu_are_averaged_jointly():
    state = np.random.default_rng(0).integers(2, size=(4, 2000))
    mu, pi = np.array([[[0.0], [1]], [[3], [1]]])[state], np.array([[0.9, 0.1], [0.1, 0.9]])[state]
    draw_dims = ("chain", "draw")
    posterior = xr.Dataset(
        {
            "mu": ((*draw_dims, "k", "j"), mu),
            "pi": ((*draw_dims, "k"), pi),
            "Sigma": ((*draw_dims, "j", "i"), np.ones((4, 2000, 1, 1))),
        }
    )
    expected = softmax(np.log((pi * multivariate_normal(0.2).pdf(mu)).mean((0, 1))))
    assert_allclose(bayesda.from_posterior(posterior).predict_proba([[0.2]])[0], expected, atol=0.012)


def test_from_posterior_invalid_trace_raises_value_error(exact_fit):
    exact_model, X, y = exact_fit
    posterior = exact_model.idata_.posterior.to_dataset()
    with pytest.raises(ValueError, match="lacks 'Sigma'"):
        bayesda.from_posterior(posterior.drop_vars("Sigma"))
    with pytest.raises(ValueError, match="Cholesky"):
        bayesda.from_posterior(
            posterior.assign(Sigma=posterior["Sigma"].copy(data=np.linalg.cholesky(posterior["Sigma"].values)))
        )
    with pytest.raises(ValueError, match="units of X"):
        bayesda.from_posterior(posterior, X * 100, y)


def make_minimal_posterior(model, **extra_variables):
    posterior = model.idata_.posterior.to_dataset()[["mu", "Sigma", "pi"]]
    return posterior.assign({name: value + 0 * posterior["pi"] for name, value in extra_variables.items()})


@pytest.mark.parametrize("nu", [3.0, [2.0, 30.0, 5.0]])
def test_from_posterior_with_nu_uses_student_t(nu, tmp_path):
    X, y = convert_to_pandas(*make_unbalanced_dataset((600, 800, 500), 2))
    exact_model = CLOSED_FORM["jeffreys-qda"]().fit(X, y)
    posterior = make_minimal_posterior(exact_model, nu=nu if np.isscalar(nu) else xr.DataArray(nu, dims="class"))
    if np.isscalar(nu):
        posterior["nu"] = posterior["nu"].isel({"class": 0}, drop=True)
    model = bayesda.from_posterior(posterior)
    distributions = map(
        multivariate_t, exact_model.means_, exact_model.covariance_, np.broadcast_to(nu, 3), strict=True
    )
    expected = softmax(
        np.transpose([distribution.logpdf(X[:200]) for distribution in distributions]) + np.log(exact_model.priors_),
        axis=1,
    )
    assert_allclose(model.predict_proba(X[:200]), expected, atol=0.02)
    model.save(tmp_path / "model.nc")
    assert (bayesda.load(tmp_path / "model.nc").predict_proba(X[:9]) == model.predict_proba(X[:9])).all()


def test_from_posterior_reads_fixed_nu_from_constant_data():
    X, y = make_unbalanced_dataset()
    model = LDA(likelihood=bayesda.StudentT(2)).fit(X, y)
    assert_allclose(bayesda.from_posterior(model.idata_, X, y).predict_proba(X), model.predict_proba(X), atol=0.02)


def test_from_posterior_unknown_variable_warns_or_raises(exact_fit):
    exact_model, X, y = exact_fit
    with pytest.raises(ValueError, match="'df' change the density"):
        bayesda.from_posterior(make_minimal_posterior(exact_model, df=3))
    with pytest.warns(UserWarning, match="without 'tau'"):
        bayesda.from_posterior(make_minimal_posterior(exact_model, tau=1), X, y)
    posterior = make_minimal_posterior(exact_model, beta=1)
    with pytest.raises(ValueError, match="'beta' seems to change the density"):
        bayesda.from_posterior(posterior.assign(Sigma=posterior["Sigma"] / 2), X, y)


@pytest.mark.filterwarnings("error::UserWarning")
def test_from_posterior_log_likelihood_validates_unknown_variables(exact_fit):
    exact_model, X, y = exact_fit
    tree = exact_model.inference_data(X, y)
    tree["posterior"] = make_minimal_posterior(exact_model, df_of_prior=3)
    assert_allclose(bayesda.from_posterior(tree, X, y).predict_proba(X), exact_model.predict_proba(X), atol=0.02)
    tree["log_likelihood"] = tree["log_likelihood"].to_dataset() * 1.1
    with pytest.raises(ValueError, match="log likelihood is not that of"):
        bayesda.from_posterior(tree, X, y)


def test_imported_model_refit_raises_value_error(exact_fit, tmp_path):
    exact_model, X, y = exact_fit
    model = bayesda.from_posterior(exact_model.idata_, X, y)
    model.save(tmp_path / "model.nc")
    for imported_model in (model, clone(model), bayesda.load(tmp_path / "model.nc")):
        for method in (imported_model.fit, imported_model.partial_fit, imported_model.to_pymc):
            with pytest.raises(ValueError, match="PyMCClassifier"):
                method(X, y)
    assert model.score(X, y) > 0.5


def test_imported_model_loo_matches_exact_model():
    y = np.arange(240) % 6
    X = np.random.default_rng(0).normal(size=(240, 2)) + np.c_[y % 3, y // 3]
    exact_model = CLOSED_FORM["jeffreys-lda"]().fit(X, y)
    # Each row's probabilities have a Monte Carlo error near 0.003. Also leaving each row out of the class proportions
    # would cost 5 nats.
    assert bayesda.from_posterior(exact_model.idata_, X, y).loo(X, y).elpd == pytest.approx(
        exact_model.loo(X, y).elpd, abs=0.6
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::bayesda.MonteCarloWarning")
def test_compare_unreliable_psis_sets_warning(exact_fit):
    exact_model, X, y = exact_fit
    short_chain_model = bayesda.from_posterior(exact_model.idata_.posterior.to_dataset().isel(draw=slice(5)), X, y)
    with pytest.warns(bayesda.MonteCarloWarning, match=r"\(PSIS\) is unreliable for 190 of 190"):
        assert set(short_chain_model.loo(X, y).pointwise["method"]) == {"unreliable"}
    assert bayesda.compare({"exact": exact_model, "short": short_chain_model}, X, y)["warning"].to_dict() == {
        "exact": False,
        "short": True,
    }
