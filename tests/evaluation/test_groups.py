"""Repeated measurements (`groups`) and sample weights, in the fit and in every report."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesda
from bayesda import DataWarning, InverseWishart, Jeffreys, StudentT
from bayesda.dataset.passes import Dataset
from bayesda.dataset.replicates import Replicates, has_near_duplicates
from bayesda.dataset.source import InMemorySource
from bayesda.evaluation.cross_validation_data import CrossValidationData
from bayesda.statistics.rows import Rows
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    add_missing_values,
    make_mixed_table,
    make_replicated_dataset,
    make_unbalanced_dataset,
)


@pytest.mark.parametrize("rho", [0.0, 0.3, 0.9])
def test_replicates_estimate_recovers_intraclass_correlation(rho):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(600), rng.integers(1, 6, 600))
    X = np.sqrt(rho) * rng.normal(size=(600, 4))[subject] + np.sqrt(1 - rho) * rng.normal(size=(len(subject), 4))
    X = np.where(rng.random(X.shape) < 0.1, np.nan, X + 5 * (subject % 2)[:, None])
    replicates = Replicates.estimate(Rows(X, subject % 2, np.ones(len(X)), subject))
    assert replicates.correlation == pytest.approx(rho, abs=0.06)  # two standard errors, for one column at rho = 0


def make_subjects(seed, subject_count=12, shift=1.0):
    """Return 40 independent rows per subject in three columns, and a fourth column that is constant per subject."""
    rng, subject = np.random.default_rng(seed), np.arange(40 * subject_count) // 40
    X = np.c_[
        rng.normal(size=(len(subject), 3)) + shift * (subject % 2)[:, None], rng.normal(size=subject_count)[subject]
    ]
    return X, subject % 2, subject


def test_group_constant_column_sets_effective_sample_size_only_if_it_separates_classes():
    X, y, subject = make_subjects(0)
    X[:, 3] = subject // 2
    assert LDA(Jeffreys()).fit(X, y, groups=subject).statistics_.counts.sum() > 10 * 12
    for confounded in (X[:, 3] + 50 * y, y):
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            model = LDA(InverseWishart()).fit(np.c_[X[:, :3], confounded], y, groups=subject)
        assert_allclose(model.statistics_.counts, 6, rtol=0.02)


def test_group_constant_column_preserves_log_loss_with_labels_that_vary_in_groups():
    rng, subject = np.random.default_rng(0), np.arange(2400) // 100
    y = rng.integers(2, size=2400)
    X = np.c_[rng.normal(size=(2400, 10)) + 0.7 * np.outer(y, np.arange(10) < 3), rng.normal(size=24)[subject]]
    with_column, without_column = (
        log_loss(y[400:], RDA().fit(table[:400], y[:400], groups=subject[:400]).predict_proba(table[400:]))
        for table in (X, X[:, :10])
    )
    assert with_column < without_column + 0.02


def test_group_constant_column_interval_has_nominal_coverage():
    is_covered = []
    for seed in range(100):
        X, y, subject = make_subjects(seed, 20, shift=3)
        mu = LDA(Jeffreys(), draws=100).fit(X, y, groups=subject).idata_.posterior["mu"].values
        lower, upper = np.quantile(mu[..., 1, 3] - mu[..., 0, 3], [0.055, 0.945])
        is_covered.append(lower < 0 < upper)
    assert np.mean(is_covered) == pytest.approx(0.89, abs=0.095)  # three standard errors


def test_group_constant_column_gives_no_significant_dimension_on_noise():
    """At the 5% level, the probability of more than 7 false positives in 40 runs is below 0.001."""
    datasets = (make_subjects(seed, shift=0) for seed in range(40))
    models = (LDA(Jeffreys(), draws=10).fit(X, y, groups=subject) for X, y, subject in datasets)
    assert sum(model.canonical_variates().n_dimensions for model in models) <= 7


@pytest.mark.parametrize("shift", [0, 4])
def test_incomplete_column_observed_in_every_group_is_kept(shift):
    X, y, subject = make_subjects(0, shift=shift)
    X[:, 3] += 10 * y
    X[np.arange(len(y)) % 4 > 0, 0] = np.nan
    assert LDA(InverseWishart()).fit(X, y, groups=subject).dropped_features_ == []


def test_fit_duplicates_in_group_count_as_one_row(make_exact):
    X, y = make_unbalanced_dataset()
    subject = np.repeat(np.arange(len(y)), 1 + np.arange(len(y)) % 3)
    model = make_exact().fit(X[subject], y[subject], groups=subject)
    expected_model = make_exact().fit(X, y)
    assert_allclose(model.statistics_.means, expected_model.statistics_.means, rtol=1e-6)
    assert_allclose(model.predict_proba(X), expected_model.predict_proba(X), atol=1e-5)


def test_fit_with_groups_is_invariant_to_weight_scale():
    X, y, subject = make_replicated_dataset(separation=1)
    unscaled, scaled = (LDA(Jeffreys()).fit(X, y, scale * (1 + subject % 3), subject) for scale in (1, 100))
    assert_allclose(scaled.predict_proba(X), unscaled.predict_proba(X))
    assert scaled.statistics_.counts.sum() == pytest.approx(24, rel=0.02)


def test_evaluate_class_with_one_group_warns():
    X, y, subject = make_replicated_dataset(separation=20)
    with pytest.warns(DataWarning, match="48 rows are in a class that has only one group"):
        bayesda.evaluate(RDA(), X, y, groups=np.where(y, -1, subject), loo=True)


def test_class_proportions_count_groups_unless_groups_span_classes():
    X, y, subject = make_replicated_dataset(subjects=100, rows_per_subject=5)
    row_mask = (y == 0) | (np.arange(500) % 5 == 0)
    assert_allclose(RDA().fit(X[row_mask], y[row_mask], groups=subject[row_mask]).priors_, 0.5, atol=0.01)
    assert_allclose(RDA().fit(X, np.arange(500) % 5 == 4, groups=subject).priors_, [0.8, 0.2], atol=0.01)


def test_mean_difference_interval_with_groups_has_nominal_coverage():
    is_covered = []
    for seed in range(150):
        X, y, subject = make_replicated_dataset(seed, separation=1, p=2, noise=0.7)
        mu = LDA(Jeffreys(), draws=100).fit(X, y, groups=subject).idata_.posterior["mu"].values
        lower, upper = np.quantile(mu[..., 1, 0] - mu[..., 0, 0], [0.055, 0.945])
        is_covered.append(lower < 1 < upper)
    assert np.mean(is_covered) == pytest.approx(0.89, abs=0.08)  # three standard errors


def test_loo_grouped_noise_is_no_better_than_chance(make_kind):
    errors = []
    for seed in range(3):
        X, y, subject = make_replicated_dataset(seed, subjects=30)
        errors.append(make_kind().fit(X, y, groups=subject).loo(X, y, groups=subject).error)
    assert np.mean(errors) > 0.35  # three standard errors of 90 subjects


def test_loo_with_groups_equals_refit_and_se_counts_groups():
    X, y, subject = make_replicated_dataset(separation=1.5)
    with pytest.warns(DataWarning, match="groups="):
        model = LDA(Jeffreys()).fit(X, y)
    result = model.loo(X, y, groups=subject)
    with pytest.warns(DataWarning):
        refit = LDA(Jeffreys(), priors=model.priors_).fit(X[subject != 3], y[subject != 3])
    assert_allclose(result.proba[subject == 3], refit.predict_proba(X[subject == 3]))
    totals = result.pointwise["log_score"].groupby(subject).sum()
    assert result.se == pytest.approx(totals.std() * np.sqrt(24))
    report = bayesda.evaluate(model, X, y, groups=subject, loo=True)
    error_count = result.error * 24
    assert_allclose(report.metrics.loc["error"], report.interval.estimate_proportion(error_count, 24))
    assert "Pass groups to fit too" in " ".join(model.summary(X, y, groups=subject).cautions)


def test_folds_do_not_split_multiclass_groups():
    X, _, subject = make_replicated_dataset(subjects=37)
    y = np.random.default_rng(0).choice(3, len(X), p=[0.6, 0.3, 0.1])
    folds = CrossValidationData.from_source(InMemorySource.read(X, y, groups=subject)).folds
    assert_allclose(folds.sum(axis=0), 1)
    assert (pd.Series(folds.argmax(axis=0)).groupby(subject).nunique() == 1).all()
    assert len(np.unique(folds.argmax(axis=0)[y == 2])) > 5


def test_sample_rows_does_not_split_groups():
    X, y, subject = make_replicated_dataset(subjects=200)
    source = InMemorySource.read(X, y, groups=subject)
    sample = Dataset.from_source(source).sample_rows(np.array([0.3, 0.3]), seed=0)
    assert set(np.bincount(sample.groups)) == {0, 4}


def test_fit_is_invariant_to_row_order_and_group_names():
    X, y, subject = make_replicated_dataset(separation=1, noise=0.5)
    order = np.random.default_rng(0).permutation(len(y))
    names = pd.Series([f"bird {-number}" for number in subject[order]], dtype="category")
    first, second = RDA().fit(X, y, groups=subject), RDA().fit(1e3 * X[order], y[order], groups=names)
    assert_allclose(first.predict_proba(X), second.predict_proba(1e3 * X), atol=1e-6)
    assert_allclose(first.typicality(X), second.typicality(1e3 * X), atol=1e-6)


@pytest.mark.parametrize("make", [RDA, lambda: QDA(InverseWishart()), lambda: LDA(likelihood=StudentT(), draws=300)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_reports_accept_mixed_table_with_weights_and_groups(make, tmp_path):
    X, y = make_mixed_table(90)
    metadata = {"sample_weight": np.arange(90) % 4 / 2, "groups": np.arange(90) // 2}
    make().fit(X, y, **metadata).save(tmp_path / "model.nc")
    model = bayesda.load(tmp_path / "model.nc")
    result = model.loo(X, y, **metadata)
    assert 0.05 < result.error < 0.5
    metrics = bayesda.evaluate(model, X, y, loo=True, **metadata).metrics["estimate"]
    assert_allclose(metrics[["error", "log-loss"]], [result.error, result.log_loss])
    summary = model.summary(X, y, **metadata)
    assert "67 rows in 45 groups" in summary.title
    assert summary.error["lower"].item() < result.error < summary.error["upper"].item()
    assert model.inference_data(X, y, **metadata).log_likelihood["y"].sizes["group"] == 45


def test_evaluate_weighted_test_rows_equal_repeated_rows():
    X, y = make_unbalanced_dataset()
    weights = np.arange(len(y)) % 4
    model, row_indices = LDA(Jeffreys()).fit(*make_unbalanced_dataset(seed=1)), np.repeat(np.arange(len(y)), weights)
    weighted = bayesda.evaluate(model, X, y, sample_weight=weights, pos_label=1)
    repeated = bayesda.evaluate(model, X[row_indices], y[row_indices], pos_label=1)
    for name in ("confusion", "by_class", "by_threshold", "calibration"):
        pd.testing.assert_frame_equal(getattr(weighted, name), getattr(repeated, name))
    assert_allclose(weighted.metrics, repeated.metrics)


def test_compare_weights_equal_repeated_rows():
    X, y = make_unbalanced_dataset()
    weights = np.arange(len(y)) % 3
    row_indices, models = np.repeat(np.arange(len(y)), weights), {"lda": LDA(Jeffreys()), "qda": QDA(Jeffreys())}
    columns = ["elpd", "se", "elpd_diff", "dse", "weight", "error"]
    weighted, repeated = (
        bayesda.compare(models, X, y, sample_weight=weights),
        bayesda.compare(models, X[row_indices], y[row_indices]),
    )
    assert_allclose(weighted[columns], repeated[columns], atol=1e-4)


def test_plugin_loo_holds_out_groups():
    X, y, subject = make_replicated_dataset(subjects=20, separation=1)
    report = bayesda.evaluate(LDA(Jeffreys()), X, y, groups=subject, loo=True, kind="plugin")
    sklearn_report = bayesda.evaluate(LinearDiscriminantAnalysis(), X, y, groups=subject, loo=True)
    log_odds = [np.diff(result.log_proba).ravel() for result in (report, sklearn_report)]
    assert_allclose(log_odds[0], log_odds[1] * 16 / 18, rtol=0.01)  # N - K, for 18 subjects


def test_metadata_routing_passes_weights_and_groups():
    X, y, subject = make_replicated_dataset(separation=1)
    weights = 1 + subject % 3
    with sklearn.config_context(enable_metadata_routing=True):
        model = LDA(Jeffreys()).set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        metadata = {"groups": subject, "sample_weight": weights}
        folds = cross_validate(pipeline, X, y, cv=GroupKFold(3), params=metadata, return_estimator=True)
        routed = bayesda.evaluate(pipeline, X, y, loo=True, **metadata)
    assert_allclose(sum(fold[-1].statistics_.counts.sum() for fold in folds["estimator"]), 2 * 24, rtol=0.02)
    assert_allclose(routed.log_proba, bayesda.evaluate(pipeline, X, y, loo=True, **metadata).log_proba, atol=1e-6)


@pytest.mark.parametrize(("copies", "p"), [(2, 4), (3, 300), (8, 10)])
def test_fit_shuffled_near_duplicates_warn(copies, p):
    X, y, _ = make_replicated_dataset(subjects=30, rows_per_subject=copies, p=p)
    order = np.random.default_rng(0).permutation(len(y))
    with pytest.warns(DataWarning, match="groups="):
        RDA().fit(X[order], y[order])


def test_has_near_duplicates_is_false_for_independent_rows():
    rng = np.random.default_rng(0)
    for _ in range(40):
        X, y = make_unbalanced_dataset(
            rng.integers(8, 60, 3), p=rng.integers(3, 9), seed=rng.integers(1000), separation=5
        )
        for values in (X, np.exp(X / X.std(axis=0)), (2 * X / X.std(axis=0)).round(), add_missing_values(X, 0.5)):
            assert not has_near_duplicates(InMemorySource.read(values, y))


def test_invalid_or_omitted_groups_raise():
    X, y, subject = make_replicated_dataset()
    for groups, reason in [
        (y, "single group"),
        (subject[1:], "inconsistent"),
        (np.where(y, subject, np.nan), "missing"),
    ]:
        with pytest.raises(ValueError, match=reason):
            RDA().fit(X, y, groups=groups)
    model = RDA().fit(X, y, groups=subject)
    for report in (model.loo, model.summary, model.error_rate):
        with pytest.raises(ValueError, match="same groups="):
            report(X, y)
    with pytest.raises(ValueError, match="have groups"):
        model.error_rate()
    assert "optimistically biased" in bayesda.evaluate(model, X, y).title
