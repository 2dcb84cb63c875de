import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.metrics import log_loss

import bayesda
from bayesda import DataWarning, InverseWishart, Jeffreys
from tests.datasets import LDA, QDA, RDA, convert_to_pandas, make_unbalanced_dataset, make_wide_dataset

DATASETS = {
    "small": lambda seed: make_unbalanced_dataset(seed=seed, spread=0.1),
    "large": lambda seed: make_unbalanced_dataset((200_000, 300_000, 100_000), seed=seed, spread=0.1),
    "wide": lambda seed: make_wide_dataset((30, 40), seed=seed),
}


@pytest.mark.parametrize("value", [-999, 99, 204.3])
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_gaussian_models_outlier_is_reported_and_not_replaced(make_model, value):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    X.loc["row7", "f0"] = value
    with pytest.warns(DataWarning, match=f"errors: {value} in column 'f0', row 'row7'\\. .*BayesianRDA"):
        model = make_model(Jeffreys()).fit(X, y)
    assert_allclose(model.means_, X.groupby(y).mean())


@pytest.mark.parametrize("shape", DATASETS)
def test_rda_outliers_of_mixed_magnitudes_preserve_log_loss(shape):
    (X, y), (X_test, y_test) = DATASETS[shape](0), (values[::-1][:2000] for values in DATASETS[shape](1))
    X_contaminated = X.copy()
    X_contaminated[-3, 0], X_contaminated[40, 0], X_contaminated[11, 1], X_contaminated[5, :3] = (
        -999,
        1e4,
        1e12,
        9999999,
    )
    with pytest.warns(DataWarning, match=f"-999 in column 'x0', row {len(y) - 3};.*median"):
        model = RDA().fit(X_contaminated, y)
    assert model.dropped_features_ == []
    assert (
        log_loss(y_test, model.predict_proba(X_test)) < log_loss(y_test, RDA().fit(X, y).predict_proba(X_test)) + 0.05
    )


@pytest.mark.filterwarnings("ignore:Some values lie")
def test_loo_loaded_model_with_replaced_outliers_accepts_training_rows(tmp_path):
    X, y = make_unbalanced_dataset()
    clean_result = RDA().fit(X, y).loo(X, y)
    X[7, 1] = -999
    RDA().fit(X, y).save(tmp_path / "model.nc")
    result = bayesda.load(tmp_path / "model.nc").loo(X, y)
    assert result.pointwise["log_score"].drop(7).mean() == pytest.approx(-clean_result.log_loss, abs=0.06)


def test_detect_outliers_within_overall_range_or_two_row_class_warns():
    y = np.repeat([0, 1, 2], [50, 50, 2])
    X = np.random.default_rng(0).normal(size=(102, 2)) + 1000 * (y[:, None] == 1)
    X[3, 0], X[101, 1] = 99, -999
    with pytest.warns(DataWarning, match="99 in column 'x0', row 3; -999 in column 'x1', row 101"):
        LDA(Jeffreys()).fit(X, y)


@pytest.mark.parametrize("size", [1, 40])
def test_partial_fit_outlier_in_later_batch_warns(size):
    X, y = make_unbalanced_dataset((60, 60))
    X[80, 2] = -999
    model = LDA().partial_fit(X[:80], y[:80])
    with pytest.warns(DataWarning, match="-999 in column 'x2', row 0"):
        model.partial_fit(X[80 : 80 + size], y[80 : 80 + size])


def emits_outlier_warning(X, y):
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        LDA(InverseWishart()).fit(X, y)
    return any("look like errors" in str(warning.message) for warning in caught_warnings)


@pytest.mark.parametrize(("n", "p"), [(8, 10), (60, 5), (3000, 5), (20, 1000)])
def test_detect_outliers_clean_data_has_bounded_false_alarm_rate(n, p):
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    assert not any(emits_outlier_warning(rng.normal(size=(n, p)), y) for _ in range(40))
    # The documented false-alarm rate for heavy tails is 8%, so more than 8 of 40 has probability 1/300.
    assert sum(emits_outlier_warning(rng.lognormal(size=(n, p)), y) for _ in range(40)) <= 8


def test_detect_outliers_real_data_or_small_high_variance_class_does_not_warn():
    for load_dataset in (load_iris, load_wine, load_breast_cancer):
        assert not emits_outlier_warning(*load_dataset(return_X_y=True))
    y = np.repeat([0, 1], [200, 5])
    assert not emits_outlier_warning(np.random.default_rng(0).normal(size=(205, 3)) * 1000.0 ** y[:, None], y)


@pytest.mark.parametrize(
    ("n", "p", "outliers"),
    [(20, 10, [99]), (40, 500, [99]), (20, 500, [-999]), (20, 3, [-999, 99, 60]), (100, 3, [-999] * 20)],
)
def test_detect_outliers_short_column_or_repeated_sentinel_warns(n, p, outliers):
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    for _ in range(10):
        X = rng.normal(size=(n, p))
        X[: len(outliers), 0] = outliers
        assert emits_outlier_warning(X, y)


@pytest.mark.parametrize(("value", "is_outlier"), [(150, False), (999, True)])
def test_detect_outliers_sparse_column_requires_100_fold_ratio(value, is_outlier):
    X, y = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
    X[:, 0] = np.r_[value, 1, 1, 2, 3, np.zeros(95)]
    assert emits_outlier_warning(X, y) == is_outlier


def test_detect_outliers_second_mode_does_not_warn():
    X, y = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
    X[:20, 0] += 30
    assert not emits_outlier_warning(X, y)


@pytest.mark.parametrize(("n", "p"), [(30, 10), (40, 200)])
@pytest.mark.parametrize(("log_median", "sigma"), [(0, 1), (-1, 1.5)])
def test_detect_outliers_rounded_lognormal_data_has_bounded_false_alarm_rate(n, p, log_median, sigma):
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    tables = (rng.lognormal(log_median, sigma, (n, p)).round() for _ in range(40))
    assert sum(emits_outlier_warning(X, y) for X in tables) <= 8  # as for unrounded data


def test_detect_outliers_rounded_data_with_sentinel_warns():
    X = np.random.default_rng(0).lognormal(size=(40, 10)).round()
    X[3, 0] = -999
    assert emits_outlier_warning(X, np.arange(40) % 2)


@pytest.mark.filterwarnings("ignore:Some values lie")
@pytest.mark.parametrize("depends_on_class", [True, False])
def test_rda_replaces_large_values_only_if_independent_of_class(depends_on_class):
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    X = rng.normal(size=(400, 3)) + 0.5 * y[:, None]
    X[slice(1, 32, 2) if depends_on_class else slice(16), 2] = rng.lognormal(8, 0.3, 16)
    model = RDA().fit(X, y)
    if depends_on_class:
        assert model.statistics_.means[1, 2] == pytest.approx(X[y == 1, 2].mean())
        assert model.predict_proba([[0, 0, 3000]])[0, 1] > 0.9
    else:
        assert_allclose(model.statistics_.means[:, 2], [0, 0.5], atol=0.25)


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
@pytest.mark.parametrize(("weight", "is_replaced"), [(0, False), (3, True), (12, False)])
def test_rda_outlier_with_integer_weight_matches_repeated_rows(weight, is_replaced):
    X, y = np.random.default_rng(0).normal(size=(80, 3)), np.arange(80) % 2
    X[0, 0], weights = 40, np.r_[weight, 1 + np.arange(79) % 2]
    weighted, repeated = RDA().fit(X, y, weights), RDA().fit(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(weighted.statistics_.means, repeated.statistics_.means)
    mean = np.average(X[y == 0, 0], weights=weights[y == 0])
    assert np.isclose(weighted.statistics_.means[0, 0], mean) != is_replaced
