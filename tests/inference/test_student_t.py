"""Student-t classes."""

import pickle
from functools import partial

import arviz as az
import dask.array as da
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_wine

import bayesda
from bayesda import ClassStatistics, DataWarning, InverseWishart, Jeffreys, NormalMeans, StudentT, plan
from tests.datasets import (
    LDA,
    QDA,
    add_missing_values,
    compute_z_scores,
    convert_to_pandas,
    ignore_convergence_warning,
    make_mixed_table,
    make_unbalanced_dataset,
)

SCALE_MATRIX, SHIFT = np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 4]]), np.array([2, 0, 1])
T_LDA, T_QDA = (partial(make_model, likelihood=StudentT()) for make_model in (LDA, QDA))
pytestmark = pytest.mark.filterwarnings("ignore:Some values lie so far")


def make_student_t_dataset(n, seed=0, nu=4):
    y = np.arange(n) % 3 // 2
    return stats.multivariate_t(np.zeros(3), SCALE_MATRIX, df=nu, seed=seed).rvs(n) + y[:, None] * SHIFT, y


def compute_log_loss(model, X, y):
    return -model.predict_log_proba(X)[np.arange(len(y)), y].mean()


@pytest.mark.parametrize(
    ("make_model", "missing_fraction"), [(T_LDA, 0), (partial(T_QDA, InverseWishart(), mean_prior=NormalMeans()), 0.15)]
)
@pytest.mark.slow
def test_sampler_matches_nuts(make_model, missing_fraction):
    X, y = make_student_t_dataset(45)
    X = add_missing_values(X[:, :2], missing_fraction)
    X[4] *= 30
    model = make_model().fit(X, y)
    nuts = pm.sample(1000, chains=4, cores=1, random_seed=0, quiet=True, model=model.to_pymc(X, y)).posterior
    gibbs = model.idata_.posterior
    for name in ("mu", "Sigma", "nu"):
        assert np.abs(compute_z_scores(gibbs[name], nuts[name])).max() < 4, name
        assert (
            np.abs(
                compute_z_scores(
                    *((posterior[name] - gibbs[name].mean(("chain", "draw"))) ** 2 for posterior in (gibbs, nuts))
                )
            ).max()
            < 4
        )


@ignore_convergence_warning
def test_predictive_matches_mean_scipy_density():
    X, y = make_student_t_dataset(60)
    model = T_QDA(draws=500).fit(X, y)
    draws = az.extract(model.idata_, var_names=["mu", "Sigma", "nu"]).transpose("sample", ...)
    rows = np.array([[1, 0, 0], [9, -4, 20], [1, np.nan, 3]])
    expected = np.empty((3, 2))
    for i, k in np.ndindex(3, 2):
        is_observed = ~np.isnan(rows[i])
        parameters = zip(draws["mu"].values[:, k], draws["Sigma"].values[:, k], draws["nu"].values, strict=True)
        distributions = (
            stats.multivariate_t(mu[is_observed], sigma[np.ix_(is_observed, is_observed)], nu)
            for mu, sigma, nu in parameters
        )
        expected[i, k] = logsumexp([distribution.logpdf(rows[i, is_observed]) for distribution in distributions])
    assert_allclose(model.predict_proba(rows), softmax(expected + np.log(model.priors_), axis=1), atol=0.012)
    lower, upper = np.moveaxis(model.predict_interval(rows).values, -1, 0)
    assert ((lower < model.predict_proba(rows)) & (model.predict_proba(rows) < upper)).all()


def test_em_matches_maximum_likelihood():
    X, y = make_student_t_dataset(900, nu=3)
    X = X[:, :1]

    def compute_loss(theta):
        return -stats.t.logpdf(X[:, 0], 3, theta[y], np.exp(theta[2])).sum()

    expected = minimize(compute_loss, [0, 2, 0]).x
    statistics = LDA(Jeffreys(), likelihood=StudentT(3)).fit(X, y).statistics_
    assert_allclose(statistics.means[:, 0], expected[:2], atol=0.005)  # a tenth of a standard error
    assert statistics.scatter.sum() / 900 == pytest.approx(np.exp(2 * expected[2]), rel=0.01)


@pytest.mark.parametrize("make_model", [T_LDA, T_QDA, partial(T_LDA, Jeffreys())])
def test_outliers_are_downweighted_and_reported(make_model):
    X, y = load_wine(return_X_y=True)
    X_contaminated = X[::2].copy()
    X_contaminated[3] *= 1000
    X_contaminated[40, 6] = -999
    with pytest.warns(DataWarning, match="StudentT downweights"):
        model = make_model().fit(X_contaminated, y[::2])
    assert compute_log_loss(model, X[1::2], y[1::2]) < 0.15
    assert np.flatnonzero(model.row_weights(X_contaminated, y[::2]) < 0.01).tolist() == [3, 40]
    assert any("rows 3 and 40" in caution for caution in model.summary(X_contaminated, y[::2]).cautions)
    assert model.separation()["lower"].min() > 3


def test_gaussian_fit_outlier_warning_suggests_student_t():
    X, y = make_unbalanced_dataset()
    X[3, 0] = -9999
    with pytest.warns(DataWarning, match=r"likelihood=bayesda.StudentT\(\)"):
        assert (LDA().fit(X, y).row_weights(X, y) == 1).all()


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_student_t_gaussian_data_matches_gaussian_log_loss(make_model):
    X, y = make_unbalanced_dataset((40, 60, 30), spread=0)
    test_data = make_unbalanced_dataset((900, 1350, 675), seed=1, spread=0)
    assert compute_log_loss(make_model(likelihood=StudentT()).fit(X, y), *test_data) < 1.04 * compute_log_loss(
        make_model().fit(X, y), *test_data
    )


@pytest.mark.parametrize("make_model", [T_LDA, partial(T_QDA, InverseWishart(pooling=0))])
@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_em_with_variance_correction_approximates_sampler(make_model, missing_fraction, monkeypatch):
    X, y = make_student_t_dataset(900)
    X = add_missing_values(X, missing_fraction)
    sampled = make_model(draws=3000).fit(X, y)
    monkeypatch.setattr(plan, "MAX_SWEEP_COST", 0)
    model = make_model(draws=3000).fit(X, y)
    assert "EM" in model.summary().sampler
    for name in ("mu", "sd", "corr", "nu"):
        actual, expected = (
            estimator.idata_.posterior[name].stack(s=("chain", "draw")) for estimator in (model, sampled)
        )
        assert (abs(actual.mean("s") - expected.mean("s")) < 0.5 * expected.std("s")).all(), name
        assert_allclose(actual.std("s"), expected.std("s"), rtol=0.2, err_msg=name)
    assert np.abs(model.predict_proba(X) - sampled.predict_proba(X)).mean() < 0.005


def test_integer_weights_match_repeated_rows():
    X, y = make_student_t_dataset(60)
    weights = np.arange(60) % 4
    weighted, repeated = T_LDA().fit(X, y, weights), T_LDA().fit(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(weighted.statistics_.scatter, repeated.statistics_.scatter, rtol=1e-6)
    for name in ("mu", "Sigma", "nu"):
        assert np.abs(compute_z_scores(weighted.idata_.posterior[name], repeated.idata_.posterior[name])).max() < 4


def test_fit_is_invariant_to_units_and_redundant_columns():
    X, y = make_student_t_dataset(90)
    X_transformed = np.c_[X * [1e6, 1, 1e-4] + [0, 1e5, 0], X[:, 0] - X[:, 1], np.ones(90)]
    with pytest.warns(DataWarning, match="dropped"):
        model = T_QDA(Jeffreys()).fit(X_transformed, y)
    assert_allclose(model.predict_proba(X_transformed), T_QDA(Jeffreys()).fit(X, y).predict_proba(X), atol=1e-5)


def test_partial_fit_matches_fit_and_fit_statistics_raises():
    X, y = make_student_t_dataset(120)
    streamed = T_LDA()
    for rows in np.split(np.arange(120), 4):
        streamed.partial_fit(X[rows], y[rows])
    assert_allclose(streamed.predict_proba(X), T_LDA().fit(X, y).predict_proba(X), atol=0.02)
    assert_array_equal(pickle.loads(pickle.dumps(streamed)).predict_proba(X), streamed.predict_proba(X))
    with pytest.raises(ValueError, match="fit_statistics does not support likelihood=StudentT"):
        T_LDA().fit_statistics(ClassStatistics.from_data(X, y))


def test_partial_fit_single_outlier_is_downweighted():
    X, y = make_student_t_dataset(300)
    X[-1, 0] = 1e5
    model = T_LDA().fit(X[:-1], y[:-1]).partial_fit(X[-1:], y[-1:])
    assert np.abs(model.predict_proba(X) - T_LDA().fit(X, y).predict_proba(X)).mean() < 0.01


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.slow
def test_fit_above_buffer_limit_recovers_parameters(missing_fraction, monkeypatch):
    X, y = make_student_t_dataset(30_000)
    X = add_missing_values(X, missing_fraction)
    X[5::1000] *= 1e4
    monkeypatch.setattr(plan, "MAX_BUFFERED_CELLS", 15_000)
    streamed = T_LDA(InverseWishart())
    for rows in np.split(np.arange(len(y)), 15):
        streamed.partial_fit(X[rows], y[rows])
    dask_model = T_LDA(InverseWishart()).fit(da.from_array(X, (7000, 3)), da.from_array(y, 7000))
    for model in (streamed, dask_model):
        assert 3.3 < float(model.idata_.posterior["nu"].mean()) < 4.4  # the outliers lower nu
        assert_allclose(model.means_, [0 * SHIFT, SHIFT], atol=0.07)
        assert_allclose(model.covariance_, SCALE_MATRIX, rtol=0.07, atol=0.04)
    assert dask_model.loo(X, y).error < 0.2


@pytest.mark.parametrize("make_model", [T_LDA, T_QDA, partial(T_LDA, Jeffreys()), partial(LDA, likelihood=StudentT(5))])
@pytest.mark.parametrize(
    "data", [make_mixed_table(), convert_to_pandas(*make_unbalanced_dataset((30, 40, 25), 2))], ids=["raw", "numeric"]
)
@ignore_convergence_warning
def test_reports_are_finite_and_unchanged_after_save(make_model, data, tmp_path):
    X, y = data
    model = make_model(draws=400).fit(X, y)
    model.save(tmp_path / "model.nc")
    loaded = bayesda.load(tmp_path / "model.nc")
    assert loaded.likelihood == model.likelihood == model.prior_["likelihood"]
    for report in (
        lambda estimator: estimator.predict_interval(X[:9]),
        lambda estimator: estimator.typicality(X[:9]),
        lambda estimator: estimator.row_weights(X, y),
        lambda estimator: estimator.transform(X),
        lambda estimator: estimator.separation(),
        *(
            partial(lambda estimator, kind: estimator.discriminant_scores(X[:9], kind), kind=k)
            for k in ("draws", "plugin", "predictive")
        ),
    ):
        assert np.isfinite(np.asarray(report(model))).all()
        assert_array_equal(report(loaded), report(model))
    assert "Student-t classes" in loaded.summary(X, y).title
    tree = model.inference_data(X, y)
    assert "nu" in (tree.constant_data if model.likelihood.nu else tree.log_prior)
    assert np.isfinite(tree.log_likelihood["y"]).all()


def test_psis_loo_approximates_refitting():
    X, y = make_student_t_dataset(60)
    model = T_LDA().fit(X, y)
    result = model.loo(X, y)
    assert (result.pointwise["method"] == "psis").mean() > 0.9
    for i in result.pointwise["log_score"].nsmallest(3).index:
        refitted = (
            T_LDA().set_params(**model.prior_ | {"priors": model.priors_}).fit(np.delete(X, i, 0), np.delete(y, i))
        )
        assert_allclose(result.proba.loc[i], refitted.predict_proba(X[[i]])[0], atol=0.04)


def test_typicality_true_class_is_uniform():
    X_test, labels = make_student_t_dataset(3000, seed=1)
    tail_probabilities = T_LDA().fit(*make_student_t_dataset(600)).typicality(X_test).values[np.arange(3000), labels]
    thresholds = np.array([0.01, 0.05, 0.5])
    sd = np.sqrt(thresholds * (1 - thresholds) * (1 / 600 + 1 / 3000))  # sampling error of the training and test rows
    assert (abs((tail_probabilities[:, None] < thresholds).mean(axis=0) - thresholds) < 3 * sd).all()


def test_shuffled_labels_support_no_dimension():
    is_supported = []
    for seed in range(40):
        X, y = make_student_t_dataset(45, seed, nu=3)
        model = T_LDA(InverseWishart()).fit(X, np.random.default_rng(seed).permutation(y))
        is_supported.append(bayesda.reports.dimensionality.compute_dimension_table(model._fit)["supported"].any())
    assert sum(is_supported) <= 6  # 2 are expected, and more than 6 once in 300 times


def test_fit_tied_values_keeps_positive_scale():
    X, y = make_student_t_dataset(90)
    X[:, 2] = np.random.default_rng(0).poisson(0.3, 90)
    table = pd.DataFrame(X).assign(flag=(np.arange(90) % 8 == 0) * 1.0)
    model = T_LDA().fit(table, y)
    assert model.covariance_[2, 2] > 0.03
    assert np.isfinite(model.predict_log_proba(table)).all()


def test_fit_too_many_features_raises():
    with pytest.raises(ValueError, match=r"limited to 200.*BayesianRDA"):
        T_LDA().fit(np.random.default_rng(0).normal(size=(20, 201)), np.arange(20) % 2)
