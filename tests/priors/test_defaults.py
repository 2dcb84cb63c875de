"""Hyperparameter estimates and interval coverage of the default priors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import log_loss

import bayesda
from bayesda import LKJ, BayesianLDA, Horseshoe, InverseWishart, Jeffreys, NormalMeans
from benchmarks.coverage import DESIGNS, MODELS, PROB, Design, measure_coverage, run_parameter_trial
from tests.datasets import LDA, QDA, RDA, convert_to_pandas, make_unbalanced_dataset, make_wide_dataset

ignore_short_chain_warning = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


COVERAGE_CASES = [("LDA", "twelve classes"), ("LDA", "unbalanced"), ("Wishart", "sparse"), ("RDA", "twelve classes")]

# The hierarchical prior shrinks a difference of a few standard errors, so nominal coverage needs a clear one.
CLEAR_DESIGNS = DESIGNS | {"unbalanced": DESIGNS["unbalanced"]._replace(shift=2.5)}


@cache
def simulate_coverage(model, design, run_count):
    return measure_coverage(run_parameter_trial, MODELS[model], CLEAR_DESIGNS[design], runs=run_count)


@pytest.mark.parametrize("quantity", ["difference", "sd", "probability"])
@pytest.mark.parametrize(("model", "design"), COVERAGE_CASES)
@pytest.mark.parametrize("run_count", [50, pytest.param(150, marks=pytest.mark.slow)])
def test_default_interval_coverage_is_within_binomial_error_of_nominal(model, design, quantity, run_count):
    """An interval with nominal coverage fails with probability under 1e-4. "probability" is `predict_interval`."""
    covered_count = round(simulate_coverage(model, design, run_count)[quantity] * run_count)
    assert covered_count >= stats.binom.ppf(1e-4, run_count, PROB)


@pytest.mark.parametrize(("model", "design"), COVERAGE_CASES)
def test_default_interval_of_mean_difference_has_about_classical_width(model, design):
    assert 0.8 < simulate_coverage(model, design, 50)["width"] < 1.2


@ignore_short_chain_warning
@pytest.mark.parametrize("eta", [2, 20])
def test_lkj_eta_estimate_is_within_factor_of_two(eta):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(5):
        covariance = stats.wishart(10 + 2 * eta - 1, np.eye(10)).rvs(random_state=rng)
        X = rng.multivariate_normal(np.zeros(10), covariance, 300)
        estimates.append(LDA(LKJ(recenter=False), draws=10).fit(X, np.arange(300) % 2).prior_["covariance_prior"].eta)
    assert eta / 2 < np.median(estimates) < 2 * eta


@ignore_short_chain_warning
@pytest.mark.parametrize("sigma", [0.2, 1.0])
def test_qda_sigma_estimate_matches_scale_variation(sigma):
    rng, y = np.random.default_rng(0), np.arange(600) % 6
    log_sd = rng.normal(0, sigma, (6, 8))
    X = rng.normal(size=(600, 8)) * np.exp(log_sd)[y]
    # The root mean square deviation of the log sd from the log of the pooled sd.
    expected_sigma = np.sqrt(((log_sd - np.log(np.exp(2 * log_sd).mean(axis=0)) / 2) ** 2).mean())
    assert QDA(draws=10).fit(X, y).prior_["covariance_prior"].sd.sigma == pytest.approx(expected_sigma, rel=0.2)


def test_qda_null_data_is_not_overconfident():
    X, y = make_wide_dataset((20, 20), 25, separation=0)
    assert (QDA().fit(X, y).predict_proba(make_wide_dataset((50, 50), 25, 1, 0)[0]).max(1) > 0.99).mean() < 0.02


def test_lkj_recentering_correlated_features_removes_sd_bias():
    X, y = Design([25, 25], 15, 0.0, 0, 0.8).draw(np.random.default_rng(0))
    sample_sd = np.sqrt((X[y == 0].var(0, ddof=1) + X[y == 1].var(0, ddof=1)) / 2)
    log_ratios = [
        np.log(LDA(prior).fit(X, y).idata_.posterior["sd"] / sample_sd) for prior in (LKJ(), LKJ(recenter=False))
    ]
    standard_error = (2 * 48) ** -0.5
    assert abs(log_ratios[0].mean()) < 0.5 * standard_error
    assert 0.8 < log_ratios[0].std(("chain", "draw")).mean() / standard_error < 1.2
    assert log_ratios[1].mean() < -2 * standard_error


@ignore_short_chain_warning
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_default_prior_wide_data_is_conjugate_unless_overridden(make_model):
    X, y = make_wide_dataset((5, 6), 12)
    assert {type(prior) for prior in make_model().fit(X, y).prior_.values()} == {
        InverseWishart,
        NormalMeans,
        bayesda.Dirichlet,
    }
    assert_allclose(make_model().fit(X, y).predict_proba(X), make_model(InverseWishart()).fit(X, y).predict_proba(X))
    for model in (make_model(LKJ(), draws=20), make_model(mean_prior=Horseshoe(), draws=20)):
        assert isinstance(model.fit(X, y).prior_["covariance_prior"], LKJ)
    assert isinstance(make_model(draws=20).fit(X[:, :11], y).prior_["covariance_prior"], LKJ)


def test_partial_fit_wide_first_batch_avoids_sampler_limit():
    X, y = make_wide_dataset((150, 150), 210)
    model = LDA().partial_fit(X[::3], y[::3]).partial_fit(X[1::3], y[1::3]).partial_fit(X[2::3], y[2::3])
    assert_allclose(model.predict_proba(X[:5]), LDA().fit(X, y).predict_proba(X[:5]), atol=1e-8)


@pytest.mark.parametrize("p", [4, 230])
def test_normal_means_per_class_centers_accept_all_formats(p, tmp_path):
    X, y = convert_to_pandas(*make_wide_dataset((6, 9), p))
    centers = pd.DataFrame(np.random.default_rng(1).normal(size=(2, p)), ["ash", "oak"], X.columns)
    grouped = X.groupby(y)
    expected = (grouped.sum() + 3 * centers).div(grouped.size() + 3, axis=0)
    center_formats = (
        centers[::-1],
        centers.to_numpy(),
        centers.to_dict("index"),
        dict(zip(centers.index, centers.values, strict=True)),
    )
    for center in center_formats:
        model = LDA(InverseWishart(), mean_prior=NormalMeans(center, 3)).fit(X, y)
        assert_allclose(model.means_, expected, atol=1e-8)
        model.save(tmp_path / "model.nc")
        assert_allclose(bayesda.load(tmp_path / "model.nc").fit(X, y).means_, expected, atol=1e-8)
    assert_allclose(LDA(**model.prior_).fit(X, y).predict_proba(X), model.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean_prior": NormalMeans({"oak": [1, 2, 3, 4]})}, "lacks the class 'ash', 'elm'"),
        ({"mean_prior": NormalMeans(np.zeros((2, 4)))}, "has 2 rows"),
        ({"covariance_prior": Jeffreys(), "mean_prior": Horseshoe()}, "flat in the means"),
    ],
)
def test_mean_prior_invalid_raises_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        LDA(**settings).fit(*convert_to_pandas(*make_unbalanced_dataset()))


def test_set_params_nested_field_selects_prior_type():
    assert BayesianLDA().set_params(mean_prior__center=0).mean_prior == NormalMeans(center=0)
    assert BayesianLDA().set_params(mean_prior__scale=1).mean_prior == Horseshoe(scale=1)


def test_marginal_likelihood_equals_product_of_sequential_predictives():
    X, y = make_unbalanced_dataset((4, 5), 2)
    differences = []
    for make_model in (LDA, QDA):
        model = make_model(InverseWishart(3.0, [2, 5]), mean_prior=NormalMeans([4, 6], 0.5))
        sequential_log_likelihood = sum(
            model.fit(X, y, 1.0 * (np.arange(9) < i))
            ._fit.predictive.compute_log_likelihood(model._fit.space.embed(X[[i]]), np.zeros(2))
            .log_likelihood[y[i], 0]
            - np.log(model._fit.space.scale).sum()
            for i in range(6, 9)
        )
        fits = [model.fit(X[:n], y[:n])._fit for n in (6, 9)]
        first, last = (
            fit.posterior.base.distribution.compute_log_marginal_likelihood() - n * np.log(fit.space.scale).sum()
            for fit, n in zip(fits, (6, 9), strict=True)
        )
        differences.append(sequential_log_likelihood - (last - first))
    assert differences[0] == pytest.approx(differences[1])  # the omitted constant depends only on the counts


@pytest.mark.parametrize(("covariance_variation", "n_groups"), [(0.0, 1), (0.6, 3)])
def test_rda_descriptive_model_matches_covariance_structure(covariance_variation, n_groups):
    X, y = make_unbalanced_dataset((60, 80, 50), spread=covariance_variation)
    model = RDA().fit(X, y)
    assert (
        max(model._fit.posterior.base.descriptions, key=lambda description: description.weight).distribution.n_groups
        == n_groups
    )
    reference_prior = (LDA if n_groups == 1 else QDA)(InverseWishart(pooling=0)).fit(X, y).prior_["covariance_prior"]
    shrinkage = pd.Series(reference_prior.shrinkage).to_numpy()[:, None, None]
    scatter, df = model.statistics_.scatter, np.bincount(y)[:, None, None] - 1
    target = np.diag(scatter.sum(axis=0).diagonal()) / df.sum()
    if n_groups == 1:
        scatter, df = scatter.sum(axis=0), df.sum()
    expected = (scatter + shrinkage * target) / (df + shrinkage)  # the posterior mean under a flat prior on the means
    assert_allclose(model.covariance_, np.broadcast_to(expected, (3, 4, 4)), rtol=0.01)


def test_normal_means_positional_centers_include_zero_weight_class():
    X, y = make_unbalanced_dataset()
    model = LDA(InverseWishart(), mean_prior=NormalMeans(np.outer([1, 2, 3], np.ones(4)), 1e9)).fit(X, y, y != 1)
    assert_allclose(model.means_[[0, 2], 0], [1, 3], atol=1e-5)


def test_default_prior_near_duplicate_columns_few_rows_is_conjugate():
    X, y = make_wide_dataset((210, 210), 6, separation=0.5)
    X = np.c_[X, np.round(0.17 * X[:, :3], 4)]  # e.g. call durations and their rounded charges
    model = LDA().fit(X[::21], y[::21])
    assert isinstance(model.prior_["covariance_prior"], InverseWishart)
    assert isinstance(LDA().fit(X, y).prior_["mean_prior"], Horseshoe)


@pytest.mark.parametrize("p", [60, 500])
def test_default_prior_sparse_signal_beats_normal_prior(p):
    design, losses = Design([15, 15], p, 1.5, 5), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        (X, y), (X_test, y_test) = design.draw(rng), design.draw(rng, 10)
        models = (BayesianLDA(), BayesianLDA(mean_prior=NormalMeans()))
        losses.append([log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in models])
    default_loss, normal_prior_loss = np.mean(losses, axis=0)
    assert default_loss < min(normal_prior_loss, 0.45)  # chance is 0.69


def test_closed_form_distinct_feature_has_classical_interval():
    X, y = Design([15, 15], 400, 4.0, 1).draw(np.random.default_rng(0))
    mu = BayesianLDA(random_state=0).fit(X, y).idata_.posterior["mu"].values
    mean_difference = (mu[..., 1, :] - mu[..., 0, :]).reshape(-1, 400)
    standard_error = np.sqrt((X[y == 0].var(axis=0, ddof=1) + X[y == 1].var(axis=0, ddof=1)) / 15)
    z = (X[y == 1, 0].mean() - X[y == 0, 0].mean()) / standard_error[0]
    # A horseshoe shrinks a large difference by 2 df / ((df - 3) z) standard errors, and here df is 28.
    assert abs(mean_difference[:, 0].mean() / standard_error[0] - (z - 2 * 28 / (25 * z))) < 0.1
    assert_allclose(mean_difference[:, 0].std(), stats.t(28).std() * standard_error[0], rtol=0.1)
    assert np.median(mean_difference.std(axis=0) / standard_error) < 0.6


@pytest.mark.parametrize("p", [60, 400])
def test_wide_qda_matches_lda_on_noise_and_detects_unequal_variances(p):
    design, rng = Design([18, 18], p, 0.0, 0, correlation=0.5), np.random.default_rng(0)
    (X, y), (X_test, y_test) = design.draw(rng), design.draw(rng, 10)
    model = QDA().fit(X, y)
    assert_allclose(model.predict_proba(X_test), LDA().fit(X, y).predict_proba(X_test), atol=0.1)
    assert_allclose(
        QDA().set_params(**model.prior_).fit(X, y).predict_proba(X_test), model.predict_proba(X_test), atol=1e-6
    )
    X[y == 1] *= 2
    X_test[y_test == 1] *= 2
    assert QDA().fit(X, y).score(X_test, y_test) > 0.9  # chance is 0.5
