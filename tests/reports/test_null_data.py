"""Reports on data with a known truth: noise yields no findings, and invalid reports raise errors."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.cross_decomposition import CCA
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

import bayesda
from bayesda import DataWarning, InverseWishart, Jeffreys, plots
from tests.datasets import (
    CLOSED_FORM,
    LDA,
    QDA,
    RDA,
    ignore_duplicate_warning,
    make_unbalanced_dataset,
    make_wide_dataset,
)

WISHART = CLOSED_FORM["wishart-lda"]
ignore_data_warning = pytest.mark.filterwarnings("ignore::bayesda.DataWarning")


def make_clustered_dataset(seed, p=300):
    rng = np.random.default_rng(seed)
    return 30 * rng.normal(size=(12, p))[rng.integers(12, size=60)] + rng.normal(size=(60, p)), np.arange(60) % 3


@pytest.mark.parametrize("make_model", [LDA, WISHART])
def test_loo_single_noise_feature_is_at_chance_level(make_model):
    samples = [make_wide_dataset((12, 12), 1, seed, separation=0) for seed in range(40)]
    metrics = np.array(
        [
            bayesda.evaluate(make_model().fit(X, y), X, y, loo=True).metrics["estimate"][["error", "AUC"]]
            for X, y in samples
        ]
    )
    assert metrics[:, 0].mean() == pytest.approx(0.5, abs=0.07)
    assert 0.35 < metrics[:, 1].mean() < 0.55  # an AUC pooled over folds is biased downward
    assert metrics[:, 0].max() < 0.9


def test_canonical_correlations_and_wilks_test_match_classical_values():
    X, y = load_iris(return_X_y=True)
    variates = LDA(Jeffreys()).fit(X, y).canonical_variates()
    x_scores, y_scores = CCA(2, tol=1e-12).fit_transform(X, np.eye(3)[y][:, :2])
    assert_allclose(variates["correlation"], np.abs(np.corrcoef(x_scores.T, y_scores.T)[[0, 1], [2, 3]]), atol=1e-5)
    residuals = X - np.array([X[y == k].mean(0) for k in range(3)])[y]
    assert variates["wilks_lambda"][0] == pytest.approx(np.linalg.det(np.cov(residuals.T)) / np.linalg.det(np.cov(X.T)))
    X, y = make_unbalanced_dataset(p=1, separation=0.3, spread=0)
    expected = stats.f_oneway(*(X[y == k, 0] for k in range(3))).pvalue
    assert LDA(Jeffreys()).fit(X, y).canonical_variates()["p_value"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("sizes", "p", "repeat_count"), [((30,) * 4, 4, 1), ((10,) * 3, 60, 1), ((15,) * 3, 4, 3)])
@pytest.mark.parametrize("n_true", [0, 1])
@ignore_duplicate_warning
def test_canonical_variates_recover_true_dimension_count(sizes, p, repeat_count, n_true):
    """At the 5% level, the probability of more than 7 false positives in 40 runs is below 0.001."""
    dimension_counts = []
    for seed in range(40):
        X, y = make_wide_dataset(sizes, p, seed, separation=0)
        X[:, :3] += 2.5 * n_true * (y == 1)[:, None]
        dimension_counts.append(
            WISHART(draws=10).fit(X.repeat(repeat_count, 0), y.repeat(repeat_count)).canonical_variates().n_dimensions
        )
    assert min(dimension_counts) == n_true
    assert sum(n > n_true for n in dimension_counts) <= 7


def test_reports_on_noise_omit_feature_weights(make_default):
    X, y = make_wide_dataset((30, 30, 30), 4, separation=0)
    model = make_default().fit(X, y)
    summary = model.summary()
    assert summary.features is None
    assert "do not differ significantly" in repr(summary)
    assert "not clearly better" in summary._repr_html_()
    assert model.canonical_variates()["standardized"].isnull().all()
    assert model.canonical_variates(kind="draws")["scalings"].isnull().all()
    assert (model.separation()["lower"] == 0).all()
    assert "no coefficients" in plots.coefficients(model).texts[0].get_text()


@pytest.mark.parametrize(("mean_shift", "is_separated"), [(0.0, False), (0.5, True)])
def test_canonical_plot_wide_data_separates_only_distinct_classes(mean_shift, is_separated):
    X, y = make_wide_dataset((15, 15, 15), 300, separation=mean_shift)
    ax = plots.canonical(RDA().fit(X, y), X, y)
    p_value = stats.f_oneway(*(points.get_offsets()[:, 0] for points in ax.collections)).pvalue
    assert "held out" in ax.get_xlabel()
    assert p_value < 1e-10 if is_separated else p_value > 1e-3


@ignore_duplicate_warning
def test_clustered_rows_random_labels_show_no_separation_and_error_rate_raises():
    models = [RDA().fit(*make_clustered_dataset(seed)) for seed in range(5)]
    assert np.median([model.separation()["lower"].max() for model in models]) < 0.3
    with pytest.raises(ValueError, match=r"tight clusters.*error_rate\(X, y\)"):
        models[0].error_rate()


@ignore_data_warning
def test_error_rate_large_tight_clusters_raises():
    rng, cluster_indices = np.random.default_rng(0), np.repeat(np.arange(8), 30)
    X = rng.normal(size=(8, 20))[cluster_indices] + 0.1 * rng.normal(size=(240, 20))
    with pytest.raises(ValueError, match="tight clusters"):
        WISHART().fit(X, cluster_indices % 2).error_rate()


@ignore_data_warning
@pytest.mark.parametrize("violation", ["copies", "weights", "tied", "skew", "heavy tails"])
def test_error_rate_violated_assumptions_requires_rows(violation, tmp_path):
    rng = np.random.default_rng(0)
    X, y = make_wide_dataset((150, 150), 4, separation=0.5)
    weights = np.full(300, 3.0) if violation == "weights" else np.ones(300)
    if violation == "copies":
        X = X.reshape(-1, 3, 4)[:, [0, 0, 0]].reshape(-1, 4)
    columns = {
        "tied": rng.random(300) < 0.2 * y,
        "skew": rng.exponential(size=300),
        "heavy tails": stats.t(3).ppf((rng.permutation(300) + 0.5) / 300),
    }
    X[:, 3] = columns.get(violation, X[:, 3])
    WISHART().fit(X, y, weights).save(tmp_path / "model.nc")
    for model in (bayesda.load(tmp_path / "model.nc"), WISHART().partial_fit(X, y, sample_weight=weights)):
        with pytest.raises(
            ValueError, match="3 times through" if violation in ("copies", "weights") else f"{violation}.* in 'x3'"
        ):
            model.error_rate()
        assert model.summary().error is None
        assert "summary(X, y)" in model.summary().cautions[-1]
        assert list(model.error_rate(X, y, weights).index) == ["leave-one-out"]
    assert list(WISHART().fit_statistics(model.statistics_).error_rate().index) == ["Gaussian classes"]


@ignore_duplicate_warning
def test_repeat_factors_large_table_detect_duplicates_in_subsample():
    X, y = make_wide_dataset((2000, 2000), 3)
    violations = WISHART().fit(np.tile(X, (3, 1)), np.tile(y, 3))._fit.assessment.violations
    assert_allclose(violations.compute_repeat_factors([0, 1]), 3, atol=0.8)


@pytest.mark.parametrize("cause", ["wider", "oversampled"])
@ignore_duplicate_warning
def test_small_class_high_variance_or_oversampled_has_few_false_positives(cause):
    false_positive_counts = np.zeros(2)
    for seed in range(40):
        X, y = make_wide_dataset((200, 20), 5, seed, separation=0)
        factors = 1 + 3 * y
        model = WISHART(draws=10).fit(
            *((X * factors[:, None], y) if cause == "wider" else (X.repeat(factors, 0), y.repeat(factors)))
        )
        false_positive_counts += model.canonical_variates().n_dimensions, model.separation()["lower"].item() > 0
    assert false_positive_counts.max() <= 7


def test_separation_large_weight_in_stream_matches_batch_fit():
    X, y = make_unbalanced_dataset((300, 300), 3)
    weights, streamed = np.r_[10.0, np.ones(599)], WISHART()
    for rows in np.split(np.arange(600), 60):
        streamed.partial_fit(X[rows], y[rows], sample_weight=weights[rows])
    full_model = WISHART().fit(X, y, weights)
    assert_allclose(streamed.separation(), full_model.separation())


def test_separation_unobserved_class_leaves_other_pairs_unchanged():
    X, y = make_unbalanced_dataset((30, 30), 3)
    table = WISHART().partial_fit(X, y, classes=[0, 1, 2]).separation()
    assert_allclose(table.iloc[0], WISHART().fit(X, y).separation().iloc[0])
    assert table.iloc[1:].isna().all(axis=None)


def test_summary_too_few_rows_reports_no_test():
    assert "too few, to test" in repr(WISHART().fit(*make_wide_dataset((2, 2), 2, separation=1000)).summary())


@pytest.mark.parametrize(("sizes", "p"), [((10, 12), 3), ((30, 200), 12), ((12, 12, 12), 300), ((3000, 500), 5)])
def test_gaussian_rows_have_no_assumption_violations(sizes, p):
    for seed in range(25):
        assert (
            QDA(InverseWishart())
            .fit(*make_unbalanced_dataset(sizes, p, seed))
            ._fit.assessment.violations.describe_violations()
            == []
        )


def test_overconfidence_warning_on_skewed_classes_but_not_shuffled_labels():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(DataWarning, match=r"not Gaussian \(skewness in .*overconfident. Use BayesianRDA"):
        model = QDA(InverseWishart()).fit(X, y)
    result = model.loo(X, y)
    assert 1 - result.proba.max(axis=1).mean() < result.error / 2
    assert "overconfident" in model.summary().cautions[0]
    with warnings.catch_warnings(action="error", category=DataWarning):
        RDA().fit(X, y)
        for seed in range(5):
            QDA(InverseWishart()).fit(X, np.random.default_rng(seed).permutation(y))


@pytest.mark.parametrize("p", [10, 500])
@pytest.mark.parametrize("fit_method", ["rows", "statistics", "stack"])
def test_typicality_small_sample_is_uniform_for_members(p, fit_method):
    member_typicality, outlier_typicality = [], []
    for seed in range(20):
        (X, y), (X_test, y_test) = make_wide_dataset((10, 10), p, seed), make_wide_dataset((50, 50), p, seed + 100)
        model = (RDA if fit_method == "stack" else WISHART)().fit(X, y)
        if fit_method == "statistics":
            model.fit_statistics(model.statistics_)
        member_typicality.append(model.typicality(X_test).values[np.arange(100), y_test])
        outlier_typicality.append(model.typicality(X_test + 5).max("label"))
    assert np.mean(np.less(member_typicality, 0.01)) < 0.035
    assert np.mean(np.less(member_typicality, 0.5)) == pytest.approx(0.5, abs=0.12)
    assert np.mean(np.less(outlier_typicality, 0.05)) > 0.9


@ignore_data_warning
@pytest.mark.parametrize("make_model", [WISHART, CLOSED_FORM["wishart-qda"], RDA])
@pytest.mark.parametrize("load_dataset", [load_wine, load_breast_cancer])
def test_typicality_real_data_is_calibrated(make_model, load_dataset):
    X, y = load_dataset(return_X_y=True)
    member_typicality = []
    for seed in range(6):
        train, test = np.array_split(np.random.default_rng(seed).permutation(len(y)), 2)
        member_typicality.extend(
            make_model().fit(X[train], y[train]).typicality(X[test]).values[np.arange(len(test)), y[test]]
        )
    assert np.mean(np.less(member_typicality, 0.01)) < 0.03
    assert np.mean(np.less(member_typicality, 0.2)) == pytest.approx(0.2, abs=0.07)
