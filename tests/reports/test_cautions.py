"""The level and power of the tests behind the cautions of `summary`, and of the warnings on replicates and batches."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayesda import DataWarning, Jeffreys, StudentT
from bayesda.dataset.replicates import compute_run_p_value
from bayesda.reports.assumption_tests import run_assumption_tests
from bayesda.reports.cautions import list_cautions
from bayesda.validation.covariances import compute_box_p_value
from tests.datasets import CLOSED_FORM, LDA, RDA, add_missing_values, make_replicated_dataset, make_wide_dataset

WISHART, WISHART_QDA = CLOSED_FORM["wishart-lda"], CLOSED_FORM["wishart-qda"]


def get_cautions(model, X, y, **metadata):
    fit = model.fit(X, y, **metadata)._fit
    training = fit.read_rows(X, y, **metadata)
    return " ".join(list_cautions(fit, training, run_assumption_tests(fit, training[1])))


def make_classes(sizes=(60, 60), p=3, seed=0):
    return make_wide_dataset(sizes, p, seed, separation=1)


@pytest.mark.parametrize(("df", "p"), [((4, 200), 1), ((5, 5, 5), 5), ((12, 100), 10)])
def test_box_p_value_is_uniform_for_wishart_matrices(df, p):
    rng, draw_count = np.random.default_rng(0), 10_000
    scatters = [stats.wishart(n, np.eye(p)).rvs(draw_count, rng).reshape(-1, p, p) for n in df]
    log_determinants = np.array([np.linalg.slogdet(scatter / n)[1] for scatter, n in zip(scatters, df, strict=True)])
    pooled = np.linalg.slogdet(sum(scatters) / sum(df))[1]
    p_values = compute_box_p_value(log_determinants, pooled, np.array(df, float)[:, None], p)
    for level in (0.5, 0.05, 0.002):
        assert (p_values < level).mean() == pytest.approx(level, abs=4 * np.sqrt(level * (1 - level) / draw_count))


def test_box_p_value_for_one_column_matches_bartlett():
    samples = np.random.default_rng(0).normal(size=(3, 80)) * [[1], [1.2], [1.4]]
    variances = samples.var(axis=1, ddof=1, keepdims=True)
    actual = compute_box_p_value(np.log(variances), np.log(variances.mean(axis=0)), np.full((3, 1), 79.0), 1)
    assert actual.item() == pytest.approx(stats.bartlett(*samples).pvalue, rel=0.01)


@pytest.mark.parametrize(("sizes", "p"), [((5, 5), 3), ((200, 12), 10), ((25, 25, 25), 22), ((20, 20), 300)])
def test_gaussian_classes_have_no_cautions(sizes, p):
    assert [get_cautions(WISHART(), *make_classes(sizes, p, seed)) for seed in range(8)] == [""] * 8


def test_rounded_incomplete_weighted_or_grouped_gaussian_classes_have_no_cautions():
    X, y = make_classes((200, 200), 6)
    assert not get_cautions(WISHART(), X[:, :4].round(), y)
    assert not get_cautions(LDA(Jeffreys()), add_missing_values(X, 0.2), y)
    assert not get_cautions(WISHART(), X, y, sample_weight=np.random.default_rng(0).exponential(size=400))
    X, y, subject = make_replicated_dataset(subjects=12, rows_per_subject=30)
    assert not get_cautions(WISHART(), X, y, groups=subject)


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_heavy_tails_or_skewness_alone_give_no_other_caution():
    for seed in range(6):
        X, y = make_wide_dataset((150, 150), 4, seed, separation=0)
        heavy_tailed = X / np.sqrt(np.random.default_rng(seed + 100).chisquare(4, (300, 1)) / 4)
        for values in (heavy_tailed, np.exp(X)):
            cautions = get_cautions(WISHART(), values + y[:, None], y)
            assert "equal covariance" not in cautions and "clusters" not in cautions
        assert "do not follow" not in get_cautions(LDA(Jeffreys(), likelihood=StudentT(4)), heavy_tailed, y)


@pytest.mark.parametrize("p", [3, 300])
def test_unequal_variances_are_named_for_lda_only(p):
    X, y = make_classes(p=p)
    X[y == 1, 1] *= 4
    assert "variances differ in the column 'x1' (" in get_cautions(WISHART(), X, y)
    assert "BayesianQDA" in WISHART().fit(X, y).summary().cautions[0]
    assert not get_cautions(WISHART_QDA(), X, y)


def test_unequal_correlations_are_named():
    X, y = make_classes()
    X[:, 2] += (2 * y - 1) * (X[:, 0] - y)
    assert "covariance of the columns 'x0' and 'x2'" in get_cautions(WISHART(), X, y)


def test_collinear_columns_are_named_without_rows():
    X, y = make_classes()
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(total=(X[:, 0] + X[:, 1]).round(2))
    (caution,) = WISHART_QDA().fit(table, y).summary().cautions
    assert caution.startswith("The columns 'total', ") and "collinear" in caution and "'c'" not in caution
    residuals = table - table.groupby(y).transform("mean")
    assert f"{np.linalg.inv(residuals.corr())[3, 3]:,.0f}" in caution


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_clusters_in_one_column_are_named(missing_fraction):
    X, y = make_classes((80, 80))
    X[:40, 1] += 7
    cautions = get_cautions(RDA(), add_missing_values(X, missing_fraction), y)
    assert "class 0 consists of several separate clusters" in cautions and "in the column 'x1'." in cautions


def test_clusters_along_principal_axis_of_wide_data_are_detected():
    X, y = make_classes((40, 40), 300)
    X[:20] += 1
    assert "class 0 consists of several separate clusters" in get_cautions(WISHART(), X, y)


def test_values_missing_below_detection_limit_are_named():
    X, y = make_classes()
    X[X[:, 1] + y < 0, 1] = np.nan
    cautions = " ".join(LDA(Jeffreys()).fit(X, y).summary().cautions)
    assert "differs between the classes in the column 'x1'" in cautions
    assert f"{np.isnan(X[y == 0, 1]).mean():.0%} in class 0" in cautions


def test_single_row_class_is_flagged_unless_classes_are_all_small():
    X, codes = make_classes((30, 30))
    labels = np.array(["female", "male"], object)[codes]
    labels[-1] = "mael"
    assert "'mael' has only one row, so its label may be a typing error for 'male'" in get_cautions(RDA(), X, labels)
    assert not get_cautions(WISHART(), X[:9], [f"site {k}" for k in (1, 2, 2, 3, 3, 3, 4, 4, 4)])


def make_replicate_spectra(seed, rows_per_subject):
    """Return spectra in which drift between replicates is larger than the differences between subjects."""
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(50), rows_per_subject)
    drift = 3 * rng.normal(size=(len(subject), 3)) @ rng.normal(size=(3, 250))
    signal = rng.normal(size=(50, 20)) @ rng.normal(size=(20, 250)) / 5
    return drift + signal[subject] + rng.normal(size=drift.shape), subject % 2, subject


@pytest.mark.parametrize("rows_per_subject", [2, 3])
def test_replicate_spectra_warn_and_have_caution(rows_per_subject):
    X, y, subject = make_replicate_spectra(0, rows_per_subject)
    with pytest.warns(DataWarning, match="groups="):
        assert "Pass groups=" in get_cautions(WISHART(), X, y)
    assert not get_cautions(WISHART(), X, y, groups=subject)


def test_run_test_ignores_sorting_and_trends():
    for seed in range(20):
        X, y = make_classes((100, 100), 8, seed)
        assert compute_run_p_value(X[np.argsort(X[:, 0])], y) > 1e-3
        assert compute_run_p_value(X.cumsum(axis=0), y) > 1e-3


@pytest.mark.parametrize("make_model", [WISHART, RDA])
def test_class_shares_warns_only_of_atypical_batch(make_model):
    model, batch = make_model().fit(*make_classes(p=6)), make_classes((1000, 1000), 6, seed=1)[0]
    model.class_shares(batch)
    batch[::3, 0] += 10
    with pytest.warns(DataWarning, match=r"3\d% of the rows are atypical of every class"):
        model.class_shares(batch)


def test_class_shares_warns_of_moderately_atypical_batch():
    X, y = make_wide_dataset((25, 25), 6, separation=4)
    model, candidates = WISHART().fit(X, y), make_wide_dataset((2000, 2000), 6, 1, separation=4)[0]
    typicality = model.typicality(candidates).values.max(axis=1)
    model.class_shares(candidates[::80])
    with pytest.warns(DataWarning, match=r"100% of the rows are atypical of every class .* below 0.05"):
        model.class_shares(candidates[(typicality > 0.03) & (typicality < 0.05)][:50])


def test_class_shares_is_quiet_for_members_with_few_training_rows():
    for seed in range(10):
        model = LDA(Jeffreys()).fit(*make_classes((8, 8), 6, seed))
        model.class_shares(make_classes((40, 40), 6, seed + 100)[0])


def test_percentages_with_nearly_constant_sum_are_collinear():
    X, y = make_classes((25, 25), 7)
    remainder = 100 - X.sum(axis=1) + np.random.default_rng(1).normal(0, 0.35, len(X))
    summary = WISHART().fit(pd.DataFrame(X).add_prefix("x").assign(major=remainder), y).summary()
    assert 40 < summary.assumptions.loc["collinearity", "statistic"] < 100
    assert "'major'" in summary.cautions[0] and "sum to about 100" in summary.cautions[0]


def test_assumption_table_matches_classical_statistics():
    X, y = make_classes((150, 100))
    X[y == 1, 1] *= 1.3
    table = WISHART().fit(X, y).summary(X, y).assumptions
    classes = [X[y == k] for k in range(2)]
    covariances, df = np.array([np.cov(values.T) for values in classes]), np.array([149, 99])
    pooled = np.average(covariances, axis=0, weights=df)
    residuals = np.vstack([stats.zscore(values) for values in classes])
    j = np.abs(stats.skew(residuals)).argmax()
    expected = {
        "covariances": df @ np.log(np.linalg.det(pooled) / np.linalg.det(covariances)),
        "variances": covariances[1, 1, 1] / covariances[0, 1, 1],
        "skewness": stats.skew(residuals[:, j]),
        "kurtosis": stats.kurtosis(residuals).max(),
        "clusters": 0,
        "collinearity": (np.linalg.inv(pooled) * pooled).diagonal().max(),
    }
    assert table["statistic"].to_dict() == pytest.approx(expected)
    assert table.loc["skewness", "p_value"] == pytest.approx(min(3 * stats.skewtest(residuals[:, j]).pvalue, 1))
    uncorrected = WISHART().fit(X, y).summary().assumptions.loc["variances"]
    assert uncorrected["feature"] == "x1"
    assert uncorrected["p_value"] == pytest.approx(
        3 * stats.bartlett(*(values[:, 1] for values in classes))[1], rel=0.02
    )
    assert table.loc["variances", "p_value"] >= uncorrected["p_value"]


def test_assumption_table_matches_fisher_exact_test():
    X, y = make_classes()
    X[:3, 1] = X[-12:, 1] = np.nan
    actual = WISHART_QDA().fit(X, y).summary().assumptions
    assert actual.index.tolist() == ["collinearity", "missingness"]
    expected = [9 / 60, stats.fisher_exact([[3, 57], [12, 48]]).pvalue]
    assert actual.loc["missingness", ["statistic", "p_value"]].tolist() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_skewness_of_observed_values_has_caution():
    X, y = make_classes((200, 200))
    X[:, 1] = np.tile(np.repeat(stats.beta.ppf((np.arange(100) + 0.5) / 100, 1, 5), 2), 2)
    X[::2, 1] = np.nan
    model = LDA(Jeffreys()).fit(X, y)
    assert "skewness" not in " ".join(model.summary().cautions)
    assert "skewness in 'x1'" in model.summary(X, y).cautions[0]
