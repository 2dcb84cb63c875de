"""Weights that are not integers are relative, and add no information."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.ensemble import AdaBoostClassifier
from sklearn.utils.class_weight import compute_sample_weight

import bayesda
from bayesda import ClassStatistics, InverseWishart, Jeffreys, StudentT
from tests.datasets import LDA, QDA, RDA, add_missing_values, make_unbalanced_dataset, make_wide_dataset

X, Y = make_unbalanced_dataset()
WEIGHTS = np.random.default_rng(0).lognormal(0, 0.7, len(Y)) * (1 + 5 * Y)


def test_fit_balanced_weights_equal_uniform_priors(make_default):
    X_train, y = make_unbalanced_dataset((300, 10))
    model = make_default().fit(X_train, y, compute_sample_weight("balanced", y))
    expected = make_default(priors=[0.5, 0.5]).fit(X_train, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)
    assert_allclose(model.loo(X_train, y, compute_sample_weight("balanced", y)).proba, expected.loo(X_train, y).proba)


@pytest.mark.parametrize("scale", [1e-30, 1 / WEIGHTS.sum(), 1e6])
def test_fit_and_reports_relative_weights_are_scale_invariant(make_exact, scale):
    def compute_results(weights):
        model = make_exact().fit(X, Y, weights)
        result = model.loo(X, Y, weights)
        return model.predict_proba(X), result.proba, [result.elpd, result.se], model.error_rate(X, Y, weights)

    for actual, expected in zip(compute_results(scale * WEIGHTS), compute_results(WEIGHTS), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_statistics_relative_weights_match_numpy_aweights():
    statistics = QDA(Jeffreys()).fit(X, Y, WEIGHTS).statistics_
    for k in range(3):
        weights = WEIGHTS[k == Y]
        assert statistics.counts[k] == pytest.approx(weights.sum() ** 2 / (weights @ weights))
        assert_allclose(statistics.means[k], np.average(X[k == Y], axis=0, weights=weights))
        assert_allclose(statistics.scatter[k] / (statistics.counts[k] - 1), np.cov(X[k == Y].T, aweights=weights))


def test_priors_relative_weights_follow_weight_totals():
    pseudo_counts = 1 + np.bincount(Y, WEIGHTS) * WEIGHTS.sum() / (WEIGHTS @ WEIGHTS)
    assert_allclose(RDA().fit(X, Y, WEIGHTS).priors_, pseudo_counts / pseudo_counts.sum())


def test_mean_interval_relative_weights_has_nominal_coverage():
    trial_count, covered_count = 300, 0
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        y, weights = np.arange(80) % 2, 100 * rng.lognormal(0, 0.8, 80)
        statistics = ClassStatistics.from_data(rng.normal(size=(80, 1)), y, weights)
        mu = LDA(Jeffreys(), draws=100).fit_statistics(statistics).idata_.posterior["mu"].values[..., 0, 0]
        lower, upper = np.quantile(mu, [0.055, 0.945])
        covered_count += lower < 0 < upper
    assert stats.binomtest(int(covered_count), trial_count, 0.89).pvalue > 0.002


@pytest.mark.parametrize("first_weight", [None, 3.0])
@pytest.mark.parametrize("data", ["complete", "missing", "wide", "student t"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_partial_fit_with_relative_weights_equals_fit(data, first_weight):
    features = {"missing": add_missing_values(X, 0.1), "wide": make_wide_dataset((len(Y),))[0]}.get(data, X)
    weights = np.r_[np.full(30, first_weight or 1), WEIGHTS[30:]]
    parameters = {"likelihood": StudentT(5)} if data == "student t" else {}
    streamed = LDA(InverseWishart(), **parameters).partial_fit(features[:30], Y[:30], sample_weight=first_weight)
    for rows in (slice(30, 35), slice(35, None)):
        streamed.partial_fit(features[rows], Y[rows], sample_weight=weights[rows])
    expected = LDA(InverseWishart(), **parameters).fit(features, Y, weights)
    assert_allclose(streamed.statistics_.counts, expected.statistics_.counts)
    assert_allclose(streamed.predict_proba(features), expected.predict_proba(features), atol=1e-5)


def test_dask_summed_and_loaded_statistics_with_relative_weights_equal_fit(tmp_path):
    first, second = (X[:40], Y[:40], WEIGHTS[:40]), (X[40:], Y[40:], WEIGHTS[40:])
    QDA(Jeffreys()).fit(*first).save(tmp_path / "model.nc")
    models = [
        QDA(Jeffreys()).fit(*(da.from_array(values, 20) for values in (X, Y, WEIGHTS))),
        QDA(Jeffreys()).fit_statistics(ClassStatistics.from_data(*first) + ClassStatistics.from_data(*second)),
        bayesda.load(tmp_path / "model.nc").partial_fit(*second[:2], sample_weight=second[2]),
    ]
    for model in models:
        assert_allclose(model.predict_proba(X), QDA(Jeffreys()).fit(X, Y, WEIGHTS).predict_proba(X), atol=1e-9)


def test_evaluate_intervals_count_rows_under_balanced_weights():
    X_test, y = make_unbalanced_dataset((200, 15), seed=1)
    model = LDA(Jeffreys()).fit(*make_unbalanced_dataset((40, 40)))
    weighted = bayesda.evaluate(model, X_test, y, sample_weight=compute_sample_weight("balanced", y))
    assert_allclose(weighted.by_class, bayesda.evaluate(model, X_test, y).by_class)


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_loo_discrete_row_holds_out_full_relative_weight():
    features = np.random.default_rng(0).integers(2, size=(len(Y), 5)).astype(float)
    result = LDA(Jeffreys()).fit(features, Y, WEIGHTS).loo(features, Y, WEIGHTS).pointwise
    assert_allclose(result["copies"], result["weight"])


@pytest.mark.parametrize("feature_count", [20, 250])
def test_canonical_variates_one_dominant_weight_has_no_dimensions(feature_count):
    features, y = make_wide_dataset((20, 20), feature_count, separation=0)
    model = LDA(InverseWishart(), draws=50).fit(features, y, np.r_[1e4, np.full(39, 0.5)])
    assert model.canonical_variates().n_dimensions == 0


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")  # late rounds have few effective rows
def test_adaboost_fits_default_estimators(make_default):
    booster = AdaBoostClassifier(make_default(), n_estimators=4, random_state=0).fit(
        *make_unbalanced_dataset((90, 90), separation=2)
    )
    assert len(booster.estimators_) > 1
    assert booster.score(*make_unbalanced_dataset((200, 200), separation=2, seed=1)) > 0.85
