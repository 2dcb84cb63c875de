"""Missing values are marginalized in new rows, and training statistics are those of the observed cells."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from sklearn.metrics import log_loss

from bayesda import ClassStatistics, DataWarning, InverseWishart, Jeffreys, NormalMeans, plan
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    add_missing_values,
    convert_to_pandas,
    make_mixed_table,
    make_unbalanced_dataset,
    make_wide_dataset,
)

X, y = make_unbalanced_dataset()
X_MISSING = add_missing_values(X, 0.2)
FIXED_PRIORS = {"covariance_prior": InverseWishart(5, 3.0), "mean_prior": NormalMeans(4, 0.5)}


@pytest.mark.parametrize("make_model", [LDA, QDA])
@pytest.mark.parametrize(("rows", "labels"), [(X, y), make_wide_dataset((9, 14, 6), 260)], ids=["dense", "wide"])
def test_predict_missing_value_matches_fit_on_observed_columns(make_model, rows, labels):
    """The marginal of this prior is the same prior in fewer columns."""
    model = make_model(**FIXED_PRIORS).fit(rows, labels)
    X_test = rows[:4] + np.cos(np.arange(rows.shape[1]))
    X_missing = np.vstack(
        [
            add_missing_values(X_test[i : i + 1], missing_fraction, seed=i)
            for i, missing_fraction in enumerate([0.02, 0.3, 0.5, 0.7])
        ]
    )
    for row, log_proba, typicality in zip(
        X_missing, model.predict_log_proba(X_missing), model.typicality(X_missing), strict=True
    ):
        is_observed = ~np.isnan(row)
        reduced_model = make_model(**FIXED_PRIORS).fit(rows[:, is_observed], labels)
        assert_allclose(log_proba, reduced_model.predict_log_proba(row[None, is_observed])[0], atol=1e-6)
        assert_allclose(typicality, reduced_model.typicality(row[None, is_observed])[0], atol=1e-6)


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_sampled_predictive_missing_values_averages_marginal_densities(make_model):
    model = make_model().fit(X, y)
    mu, sigma = (model.idata_.posterior[name].values[:, ::4] for name in ("mu", "Sigma"))
    mu, sigma = mu.reshape(-1, 3, 4), np.broadcast_to(sigma.reshape(1000, -1, 4, 4), (1000, 3, 4, 4))
    for row in X_MISSING[np.isnan(X_MISSING).any(axis=1)][:3]:
        is_observed = ~np.isnan(row)
        log_densities = [
            [
                stats.multivariate_normal(m[is_observed], s[np.ix_(is_observed, is_observed)]).logpdf(row[is_observed])
                for m, s in zip(*draw, strict=True)
            ]
            for draw in zip(mu, sigma, strict=True)
        ]
        expected = softmax(logsumexp(log_densities, axis=0) + np.log(model.priors_))
        assert_allclose(model.predict_proba(row[None])[0], expected, atol=0.02)


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_plugin_scores_missing_value_match_fit_on_observed_columns(make_model):
    rows = np.where([True, False, True, True], X, np.nan)
    expected = make_model(Jeffreys()).fit(X[:, [0, 2, 3]], y).discriminant_scores(X[:, [0, 2, 3]], "plugin")
    assert_allclose(make_model(Jeffreys()).fit(X, y).discriminant_scores(rows, "plugin"), expected, atol=1e-8)


def test_predict_outlier_missing_training_value_keeps_heavy_tails():
    """The closed-form posterior of the complete data is exact, and has the same tails."""
    X_one_missing = X.copy()
    X_one_missing[0, 0] = np.nan
    outliers = X[:5] + np.array([0, 0, 0, 40 * X[:, 3].std()])
    exact, sampled = (LDA(**FIXED_PRIORS).fit(rows, y).predict_log_proba(outliers) for rows in (X, X_one_missing))
    assert sampled.min() > 1.5 * exact.min() - 1


def test_transform_missing_value_uses_regression_imputation():
    rows, labels = make_unbalanced_dataset((3000, 4000, 2000))
    model, X_missing = LDA(Jeffreys()).fit(rows, labels), np.where([True, True, False, True], rows, np.nan)
    design_matrix = np.c_[np.ones(len(rows)), rows[:, [0, 1, 3]]]
    X_imputed = np.where(
        np.isnan(X_missing), (design_matrix @ np.linalg.lstsq(design_matrix, rows[:, 2])[0])[:, None], rows
    )
    assert_allclose(model.transform(X_missing), model.transform(X_imputed), atol=0.01)


NULL_CONVERTERS = {
    "None": lambda table: table.astype(object).where(table.notna(), None),
    "NA": lambda table: table.convert_dtypes(),
    "blank": lambda table: table.astype(object).map(lambda cell: " " if pd.isna(cell) else repr(cell)),
    "masked": lambda table: np.ma.array(table.fillna(-1).to_numpy(), mask=table.isna().to_numpy()),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


@pytest.mark.parametrize("kind", NULL_CONVERTERS)
def test_fit_any_null_type_is_treated_as_missing(kind):
    table = NULL_CONVERTERS[kind](pd.DataFrame(X_MISSING).add_prefix("f"))
    expected = LDA(Jeffreys()).fit(X_MISSING, y).predict_proba(X_MISSING)
    assert_allclose(LDA(Jeffreys()).fit(table, y).predict_proba(table), expected, atol=1e-7)


@pytest.mark.parametrize("null_value", [np.nan, None, "", pd.NA, pd.NaT])
def test_predict_all_null_column_is_treated_as_missing(null_value):
    table, labels = make_mixed_table()
    model = RDA().fit(table, labels)
    expected = model.predict_proba(table.assign(mass=np.nan, color=np.nan))
    assert_allclose(model.predict_proba(table.assign(mass=null_value, color=null_value)), expected)


def make_mar_dataset(n, seed=0):
    """Return rows and labels whose second column is missing where the first exceeds its class mean."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 2
    errors = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], n)
    rows = errors + labels[:, None] * [0.5, 2]
    rows[errors[:, 0] > 0, 1] = np.nan
    return rows, labels


def test_expected_statistics_match_observed_data_mle():
    rows, labels = make_mar_dataset(8000)
    class_rows = rows[labels == 1]
    is_observed = ~np.isnan(class_rows[:, 1])

    def compute_loss(x):
        factor = np.array([[x[2], 0], [x[3], x[4]]])
        complete_log_likelihood = (
            stats.multivariate_normal(x[:2], factor @ factor.T).logpdf(class_rows[is_observed]).sum()
        )
        return -complete_log_likelihood - stats.norm(x[0], x[2]).logpdf(class_rows[~is_observed, 0]).sum()

    x = minimize(compute_loss, [0, 1, 1, 0.5, 1], method="Nelder-Mead", options={"maxiter": 4000}).x
    statistics = ClassStatistics.from_data(rows, labels)
    assert_allclose(statistics.means[1], x[:2], atol=0.01)  # half a standard error
    assert_allclose(np.linalg.cholesky(statistics.scatter[1] / len(class_rows))[np.tril_indices(2)], x[2:], atol=0.01)


def test_statistics_above_buffer_limit_match_in_memory_fit(monkeypatch):
    rows, labels = make_mar_dataset(40_000)
    expected = ClassStatistics.from_data(rows, labels)
    monkeypatch.setattr(plan, "MAX_BUFFERED_CELLS", 8000)
    streamed = LDA(Jeffreys())
    for start in range(0, len(rows), 1000):
        streamed.partial_fit(rows[start : start + 1000], labels[start : start + 1000])
        assert streamed._state.stream.row_buffer.n_rows <= 4000
    # The tolerances are one standard error of all rows for multiple passes, and two of 4,000 rows for a stream.
    for actual, tolerance in ((ClassStatistics.from_data(rows, labels), 0.012), (streamed.statistics_, 0.075)):
        assert_allclose(actual.means, expected.means, atol=tolerance)
        assert_allclose(actual.scatter / 20_000, expected.scatter / 20_000, atol=2 * tolerance)


def test_partial_fit_and_dask_mixed_table_match_single_fit(make_default):
    table, labels = make_mixed_table()
    order = table.sort_values(["color", "mass"]).index  # new levels appear late, and the last chunks have none
    table, labels = table.loc[order].reset_index(drop=True), labels[order].reset_index(drop=True)
    expected = make_default().fit(table, labels).predict_proba(table)
    dask_table = dd.from_pandas(table.assign(y=labels), 15)
    model = make_default().fit(dask_table[list(table)], dask_table["y"])
    assert_allclose(model.predict_proba(dask_table[list(table)]).compute(), expected, atol=0.04)
    if hasattr(streamed := make_default(), "partial_fit"):
        for start in range(0, len(table), 7):
            streamed.partial_fit(table[start : start + 7], labels[start : start + 7])
        assert_allclose(streamed.predict_proba(table), expected, atol=0.04)
        assert_allclose(streamed.statistics_.scatter, model.statistics_.scatter, rtol=1e-6, atol=1e-6)


def test_pickled_stream_contains_no_rows_and_resumes():
    rows, labels = make_mar_dataset(2000)
    model = LDA().partial_fit(rows[:1000], labels[:1000])
    pickled = pickle.dumps(model)
    assert not any(cell.tobytes() in pickled for cell in rows[:1000, 0])
    restored = pickle.loads(pickled)
    assert_allclose(restored.predict_proba(rows), model.predict_proba(rows))
    expected = ClassStatistics.from_data(rows, labels)
    assert_allclose(restored.partial_fit(rows[1000:], labels[1000:]).statistics_.means, expected.means, atol=0.03)


def test_add_statistics_of_small_incomplete_chunk_raises():
    rows, labels = make_mar_dataset(1000)
    small, large = (ClassStatistics.from_data(rows[span], labels[span]) for span in (slice(12), slice(12, None)))
    for first, second in ((small, large), (large, small)):
        with pytest.raises(ValueError, match=r"12 rows with \d+ missing values.*partial_fit"):
            first + second


def test_partial_fit_after_pickling_small_incomplete_stream_raises_and_keeps_model():
    rows, labels = make_mar_dataset(1000)
    model = LDA(Jeffreys()).partial_fit(rows[:24], labels[:24])
    restored = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match=r"missing values.*unchanged"):
        restored.partial_fit(rows[24:], labels[24:])
    assert_allclose(restored.predict_proba(rows), model.predict_proba(rows))
    expected = ClassStatistics.from_data(rows, labels)
    assert_allclose(model.partial_fit(rows[24:], labels[24:]).statistics_.means, expected.means)


def test_add_statistics_unmeasured_column_matches_full_data():
    rows, labels = make_unbalanced_dataset((400, 500, 300))
    rows[:600, 3] = np.nan
    actual = ClassStatistics.from_data(rows[:600], labels[:600]) + ClassStatistics.from_data(rows[600:], labels[600:])
    expected = ClassStatistics.from_data(rows, labels)
    assert_allclose(actual.means, expected.means, atol=0.01 * np.nanstd(rows[:, 3]))
    assert_allclose(actual.compute_sums_of_squares(), expected.compute_sums_of_squares(), rtol=0.02)


def test_fit_is_invariant_to_units_row_order_and_weighting():
    weights = 1 + np.arange(len(y)) % 3
    expected = (
        LDA(Jeffreys()).fit(np.repeat(X_MISSING, weights, axis=0), np.repeat(y, weights)).predict_proba(X_MISSING)
    )
    X_rescaled = X_MISSING * [1e-6, 1, 1e5, -3] + [0, 1e6, 0, 2]
    model = LDA(Jeffreys()).fit(X_rescaled[::-1], y[::-1], weights[::-1])
    assert_allclose(model.predict_proba(X_rescaled), expected, atol=1e-3)


def test_fit_missing_values_detects_redundant_columns_and_outliers(make_default):
    table, labels = convert_to_pandas(add_missing_values(X, 0.08), y)
    with pytest.warns(DataWarning, match="'pounds' was dropped"):
        make_default().fit(table.assign(pounds=2.2 * table["f1"]), labels)
    table.iloc[7, 2] = -999
    with pytest.warns(DataWarning, match="-999 in column 'f2', row 'row7'"):
        make_default().fit(table, labels)


def test_fit_missing_values_preserves_low_variance_direction(make_default):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    baseline = rng.normal(size=400) * 1000
    rows = np.c_[baseline, baseline + 4 * labels + rng.normal(size=400), rng.normal(size=400)]
    assert make_default().fit(add_missing_values(rows, 0.1), labels).score(rows, labels) > 0.95


def test_wide_data_missing_values_keep_accuracy_without_overfitting(make_default):
    (rows, labels), (X_test, y_test) = make_wide_dataset(), make_wide_dataset((60, 60), seed=1)
    complete_model, incomplete_model = (
        make_default().fit(X_train, labels) for X_train in (rows, add_missing_values(rows, 0.15))
    )
    assert (
        incomplete_model.score(add_missing_values(X_test, 0.15), y_test) > complete_model.score(X_test, y_test) - 0.08
    )
    noise = add_missing_values(make_wide_dataset((18, 18), separation=0)[0], 0.3)
    model = make_default().fit(noise, np.arange(36) % 2)
    assert log_loss(y_test, model.predict_proba(make_wide_dataset((60, 60), seed=1, separation=0)[0])) < 0.85
    assert model.loo(noise, np.arange(36) % 2).error > 0.25
