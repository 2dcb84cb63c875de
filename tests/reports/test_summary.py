"""The tables and text of `summary`, against classical formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bayesda
from bayesda import Jeffreys, StudentT
from bayesda.reports.summary_text import find_significant_weights
from bayesda.scoring.intervals import Interval
from tests.datasets import (
    CLOSED_FORM,
    LDA,
    RDA,
    add_missing_values,
    make_mixed_table,
    make_replicated_dataset,
    make_unbalanced_dataset,
    make_wide_dataset,
)

WISHART = CLOSED_FORM["wishart-lda"]


def compute_t_interval(values):
    values = values[~np.isnan(values)]
    lower, upper = stats.ttest_1samp(values, 0).confidence_interval(0.89)
    return [values.mean(), lower, upper, values.std(ddof=1), len(values)]


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("make_model", [RDA, lambda: LDA(Jeffreys(), likelihood=StudentT(4))], ids=["rda", "student_t"])
def test_means_of_loaded_model_match_t_intervals(make_model, missing_fraction, tmp_path):
    X, y = make_unbalanced_dataset()
    X = add_missing_values(X, missing_fraction)
    make_model().fit(X, y).save(tmp_path / "model.nc")
    means = bayesda.load(tmp_path / "model.nc").summary().means
    assert_allclose(means, [compute_t_interval(X[y == k, j]) for k in range(3) for j in range(4)])


def test_means_with_groups_match_t_intervals_of_group_means():
    X, y, subject = (values[3:] for values in make_replicated_dataset(noise=1))
    summary = WISHART().fit(X, y, groups=subject).summary(X, y, groups=subject)
    group_means = pd.Series(X[y == 0, 2]).groupby(subject[y == 0]).mean().to_numpy()
    assert_allclose(summary.means.loc[(0, "x2")], compute_t_interval(group_means))


def test_means_with_relative_weights_use_effective_sample_size():
    X, y = make_unbalanced_dataset()
    weights = np.random.default_rng(0).uniform(0.2, 2, len(y))
    actual, class_weights = WISHART().fit(X, y, weights).summary().means.loc[(1, "x0")], weights[y == 1]
    expected_mean = np.average(X[y == 1, 0], weights=class_weights)
    assert_allclose(actual[["estimate", "rows"]], [expected_mean, class_weights.sum() ** 2 / (class_weights**2).sum()])


def test_means_of_levels_have_jeffreys_intervals():
    X, y = make_mixed_table()
    is_red = X.loc[y == "ash", "color"].dropna() == "red"
    expected = [is_red.mean(), *stats.beta.interval(0.89, is_red.sum() + 0.5, (~is_red).sum() + 0.5)]
    assert_allclose(RDA().fit(X, y).summary().means.loc[("ash", "color[red]")][:3], expected)


@pytest.mark.parametrize("p", [4, 300])
def test_discriminant_function_reproduces_transform(p):
    X, y = make_unbalanced_dataset(p=p)
    model = WISHART().fit(X, y)
    summary = model.summary()
    function = summary.discriminant_function.to_numpy()
    assert_allclose(X @ function[:-1] + function[-1], model.transform(X)[:, : function.shape[1]], atol=1e-8)
    assert_allclose(model.means_ @ function[:-1] + function[-1], summary.centroids, atol=1e-8)
    assert summary.cutoff is None


def test_cutoff_reproduces_classical_rule():
    X, y = make_unbalanced_dataset((1500, 500), spread=0, separation=0.5)
    summary = LDA(Jeffreys(), priors=[0.9, 0.1]).fit(X, y).summary()
    function, positive_class = summary.discriminant_function[1].to_numpy(), summary.centroids[1].idxmax()
    is_positive = X @ function[:-1] + function[-1] > summary.cutoff
    coefficients = LinearDiscriminantAnalysis().fit(X, y)
    log_odds = coefficients.decision_function(X) + np.log(0.1 / 0.9) - np.log(500 / 1500)
    assert np.mean(is_positive == ((log_odds > 0) == positive_class)) > 0.997
    assert f"Class {positive_class} lies at the positive end" in summary._repr_html_()


def test_discriminant_function_is_none_for_qda_and_rda():
    X, y = make_unbalanced_dataset((30, 30))
    for model in (CLOSED_FORM["wishart-qda"](), RDA()):
        summary = model.fit(X, y).summary()
        assert summary.discriminant_function is None and summary.cutoff is None
        assert summary.centroids.shape == (2, 1)


def test_error_with_few_groups_is_observed_error():
    X, y, subject = make_replicated_dataset(subjects=10, rows_per_subject=12, p=2, separation=5, noise=1)
    model = WISHART().fit(X, y, groups=subject)
    is_correct, summary = model.loo(X, y, groups=subject).pointwise["correct"], model.summary(X, y, groups=subject)
    assert_allclose(
        summary.error[["estimate", "misclassified", "rows"]], [[1 - is_correct.mean(), sum(~is_correct), 120]]
    )
    assert f"{sum(~is_correct)} of 120 rows" in summary._repr_html_()


def test_error_with_fixed_priors_weights_class_errors():
    X, y = make_unbalanced_dataset((60, 20), separation=0.4)
    model = WISHART(priors=[0.4, 0.6]).fit(X, y)
    class_errors = 1 - model.loo(X, y).pointwise["correct"].groupby(y).mean()
    assert model.error_rate(X, y)["estimate"].item() == pytest.approx(class_errors @ [0.4, 0.6])


def test_significant_weights_exclude_chance_findings():
    estimates, margin = np.random.default_rng(0).normal(size=500), stats.norm.ppf(0.945)
    estimates[0] = 6
    features = pd.DataFrame({"estimate": estimates, "lower": estimates - margin, "upper": estimates + margin})
    expected = stats.false_discovery_control(2 * stats.norm.sf(abs(estimates))) < 0.05
    assert find_significant_weights(features, Interval(0.89, "eti")).tolist() == expected.tolist()
    assert 0 < 10 * expected.sum() < (abs(estimates) > margin).sum()


def test_summary_of_diffuse_wide_signal_is_short_and_names_no_weights():
    text = repr(WISHART().fit(*make_wide_dataset((20, 20), separation=0.3)).summary())
    assert "largest" not in text
    assert len(text.splitlines()) < 100


def test_tables_follow_ordered_categorical_and_distances_are_sorted():
    stages, codes = ["minimal", "mild", "cirrhosis"], np.arange(90) % 3
    X = np.random.default_rng(0).normal(size=(90, 2)) + np.array([0, 5, 7])[codes, None]
    model = WISHART().fit(X, pd.Series(pd.Categorical.from_codes(codes, stages, ordered=True)))
    summary, shares = model.summary(), model.class_shares(X[codes < 2])
    for index in (summary.classes.index, summary.centroids.index, summary.means.index.unique("label"), shares.index):
        assert index.tolist() == stages
    assert summary.means.loc[("mild", "x0"), "estimate"] == pytest.approx(X[codes == 1, 0].mean())
    assert shares["estimate"].idxmin() == "cirrhosis"
    assert summary.separation.index.tolist() == ["minimal vs mild", "minimal vs cirrhosis", "mild vs cirrhosis"]
    displayed_pairs = sorted(summary.separation.index, key=repr(summary).index)
    assert displayed_pairs == summary.separation["estimate"].sort_values().index.tolist()


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
def test_anova_matches_scipy(missing_fraction):
    X, y = make_unbalanced_dataset()
    X = add_missing_values(X, missing_fraction)
    anova = LDA(Jeffreys()).fit(X, y).summary().anova
    expected = stats.f_oneway(*(X[y == k] for k in range(3)), nan_policy="omit")
    assert_allclose(anova[["F", "p_value"]].T, expected)
    assert_allclose(anova["df_within"], (~np.isnan(X)).sum(axis=0) - 3)
    assert_allclose(anova["wilks_lambda"], 1 / (1 + 2 * expected.statistic / anova["df_within"]))


def test_anova_with_groups_tests_group_means():
    X, y, subject = make_replicated_dataset(noise=1)
    anova = WISHART().fit(X, y, groups=subject).summary(X, y, groups=subject).anova
    group_means = [pd.DataFrame(X[y == k]).groupby(subject[y == k]).mean() for k in np.unique(y)]
    assert_allclose(anova[["F", "p_value"]].T, stats.f_oneway(*group_means))


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_anova_of_constant_or_empty_column_is_missing():
    X, y = make_unbalanced_dataset()
    anova = WISHART().fit(np.c_[X, np.full(len(y), 0.1), np.full(len(y), np.nan)], y).summary().anova
    assert anova["p_value"].isna().tolist() == [False] * 4 + [True] * 2


def test_summary_follows_ordered_levels_and_shows_observed_counts():
    levels, y = ["none", "mild", "severe"], np.arange(90) % 2
    codes = np.random.default_rng(0).choice(3, 90, p=[0.2, 0.2, 0.6])
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, levels, ordered=True)})
    X["size"] = np.where(np.arange(90) < 3, np.nan, np.random.default_rng(1).normal(3 * y))
    model = WISHART().fit(X, y)
    summary, names = model.summary(), [f"grade[{level}]" for level in levels]
    assert summary.means.loc[0].index.tolist() == summary.anova.index.tolist() == [*names, "size"]
    assert summary.means.loc[(0, "grade[none]"), "estimate"] == pytest.approx(np.mean(codes[y == 0] == 0))
    function = summary.discriminant_function[1]
    assert function.index.tolist() == [*names[:2], "size", "(constant)"]
    scores = np.c_[codes == 0, codes == 1, X["size"], np.ones(90)] @ function
    assert_allclose(scores[3:], np.ravel(model.transform(X))[3:], atol=1e-8)
    assert "(size observed) n = 43 n = 44" in " ".join(repr(summary).split())
