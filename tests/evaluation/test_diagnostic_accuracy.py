import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import bayesda
from bayesda import DataWarning, InverseWishart
from tests.datasets import LDA, make_unbalanced_dataset

STAGES = ["minimal", "mild", "moderate", "cirrhosis"]
X, CLASS_INDICES = make_unbalanced_dataset((40, 50, 30, 40), separation=0.8, spread=0)
Y = pd.Series(pd.Categorical.from_codes(CLASS_INDICES, STAGES, ordered=True))
IS_ADVANCED = CLASS_INDICES >= 2


class ProbabilityColumnClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose probability of class 1 is the first column of X."""

    def fit(self, X=None, y=None):
        self.classes_ = np.arange(2)
        return self

    def predict_proba(self, X):
        return np.c_[1 - X[:, 0], X[:, 0]]

    def predict(self, X):
        return (X[:, 0] > 0.5).astype(int)


def evaluate_probabilities(probabilities, y, **options):
    return bayesda.evaluate(ProbabilityColumnClassifier().fit(), np.asarray(probabilities)[:, None], y, **options)


def evaluate_counts(tn, fp, fn, tp, **options):
    counts = [tn, fp, fn, tp]
    return evaluate_probabilities(np.repeat([0.2, 0.8, 0.2, 0.8], counts), np.repeat([0, 0, 1, 1], counts), **options)


@pytest.fixture(scope="module")
def model():
    return LDA(InverseWishart()).fit(X, Y)


def test_predictive_values_have_jeffreys_intervals():
    table = evaluate_counts(70, 10, 5, 35, ci_prob=0.9).metrics
    assert_allclose(table.loc["PPV"], [35 / 45, *stats.beta.interval(0.9, 35.5, 10.5)])
    assert_allclose(table.loc["NPV"], [70 / 75, *stats.beta.interval(0.9, 70.5, 5.5)])


def test_ratios_at_another_prevalence_match_simulated_posterior():
    report, observed_report = evaluate_counts(70, 10, 5, 35, priors={0: 0.95, 1: 0.05}), evaluate_counts(70, 10, 5, 35)
    rng = np.random.default_rng(0)
    sensitivity, specificity = (np.r_[a / (a + b), rng.beta(a + 0.5, b + 0.5, 400_000)] for a, b in [(35, 5), (70, 10)])
    expected = {
        "PPV": 1 / (1 + 19 * (1 - specificity) / sensitivity),
        "NPV": 1 / (1 + (1 - sensitivity) / specificity / 19),
        "LR+": sensitivity / (1 - specificity),
        "LR-": (1 - sensitivity) / specificity,
    }
    for name, values in expected.items():
        assert_allclose(report.metrics.loc[name], [values[0], *np.quantile(values[1:], [0.055, 0.945])], rtol=0.01)
    invariant_names = ["sensitivity", "specificity", "LR+", "LR-", "AUC"]
    assert_allclose(report.metrics.loc[invariant_names], observed_report.metrics.loc[invariant_names])
    assert_array_equal(report.confusion, observed_report.confusion)
    assert "prevalence of 5%" in repr(report)


def test_likelihood_ratios_of_perfect_and_constant_tests():
    perfect = evaluate_counts(20, 0, 0, 20).metrics
    assert perfect.loc[["LR+", "LR-"], "estimate"].tolist() == [np.inf, 0]
    assert 1 < perfect.loc["LR+", "lower"] < np.inf and 0 < perfect.loc["LR-", "upper"] < 1
    for priors in (None, "equal"):
        assert evaluate_counts(20, 0, 20, 0, priors=priors).metrics.loc[["PPV", "LR+"]].isna().all(axis=None)


def test_ratio_intervals_count_each_group_once_and_integer_weights_as_rows():
    options, counts = {"priors": [0.9, 0.1]}, np.array([30, 6, 4, 20])
    expected = evaluate_counts(*counts, **options).metrics[:-2]
    assert_allclose(evaluate_counts(*3 * counts, groups=np.arange(180) // 3, **options).metrics[:-2], expected)
    assert_allclose(evaluate_counts(1, 1, 1, 1, sample_weight=counts, **options).metrics[:-2], expected)


def test_priors_reweight_each_of_several_classes(model):
    priors = dict(zip(STAGES, [0.6, 0.25, 0.1, 0.05], strict=True))
    table = bayesda.evaluate(model, X, Y, pos_label=STAGES[2:], priors=priors).metrics["estimate"]
    weights = (np.array([*priors.values()]) / np.bincount(CLASS_INDICES))[CLASS_INDICES]
    is_predicted = model.predict_proba(X)[:, np.isin(model.classes_, STAGES[2:])].sum(axis=1) > 0.5
    assert table["PPV"] == pytest.approx(metrics.precision_score(IS_ADVANCED, is_predicted, sample_weight=weights))
    assert table["NPV"] == pytest.approx(metrics.precision_score(~IS_ADVANCED, ~is_predicted, sample_weight=weights))
    assert table["error"] == pytest.approx(metrics.zero_one_loss(IS_ADVANCED, is_predicted, sample_weight=weights))
    error = bayesda.evaluate(model, X, Y, priors=priors).metrics.loc["error", "estimate"]
    assert error == pytest.approx(1 - model.score(X, Y, weights))


@pytest.mark.parametrize("pos_label", [STAGES[2:], "mild"])
@pytest.mark.parametrize("weights", [None, (Y != "minimal") * (1 + np.arange(len(Y)) % 3)])
def test_prevalence_changes_predictive_values_but_not_sensitivity(model, pos_label, weights):
    observed, actual = (
        bayesda.evaluate(model, X, Y, sample_weight=weights, pos_label=pos_label, priors=priors).metrics
        for priors in (None, 0.2)
    )
    invariant_names = ["sensitivity", "specificity", "LR+", "LR-", "AUC"]
    assert_allclose(actual.loc[invariant_names], observed.loc[invariant_names])
    assert actual.loc["PPV", "estimate"] == pytest.approx(1 / (1 + 4 / observed.loc["LR+", "estimate"]))


def test_prevalence_applies_to_default_positive_class():
    expected = evaluate_counts(70, 10, 5, 35, priors={0: 0.95, 1: 0.05}).metrics
    pd.testing.assert_frame_equal(evaluate_counts(70, 10, 5, 35, priors=0.05).metrics, expected)


def test_evaluate_with_estimator_priors_matches_error_rate():
    model = LDA(bayesda.Jeffreys(), priors="equal").fit(X, Y)
    actual = bayesda.evaluate(model, X, Y, loo=True, priors="equal").metrics.loc["error", "estimate"]
    assert actual == pytest.approx(model.error_rate(X, Y)["estimate"].iloc[0])


def test_roc_thresholds_reproduce_their_points(model):
    report = bayesda.evaluate(model, X, Y, pos_label=STAGES[2:])
    probability = model.predict_proba(X)[:, np.isin(model.classes_, STAGES[2:])].sum(axis=1)
    is_predicted = probability[:, None] > report.roc["threshold"].to_numpy()
    assert_allclose(report.roc["sensitivity"], is_predicted[IS_ADVANCED].mean(axis=0))
    assert_allclose(report.roc["false_positive_rate"], is_predicted[~IS_ADVANCED].mean(axis=0))
    assert "threshold" not in bayesda.evaluate(LinearSVC().fit(X, IS_ADVANCED), X, IS_ADVANCED).roc


@pytest.mark.parametrize(("row_count", "target", "prob"), [(21, 0.9, 0.89), (80, 0.9, 0.89), (150, 0.8, 0.95)])
def test_find_threshold_selects_binomial_order_statistic(row_count, target, prob):
    probabilities, y = np.random.default_rng(0).random(2 * row_count), np.arange(2 * row_count) % 2
    max_error_count = (stats.binom.cdf(np.arange(row_count), row_count, 1 - target) <= 1 - prob).sum() - 1
    report = evaluate_probabilities(probabilities, y, ci_prob=prob)
    assert report.at(report.find_threshold(sensitivity=target)).confusion.loc[1, 0] == max_error_count
    assert report.at(report.find_threshold(specificity=target)).confusion.loc[0, 1] == max_error_count
    repeated = evaluate_probabilities(probabilities.repeat(2), y.repeat(2), groups=np.arange(len(y)).repeat(2))
    assert repeated.find_threshold(sensitivity=target, ci_prob=prob) == report.find_threshold(sensitivity=target)


def test_find_threshold_reaches_target_with_stated_probability():
    rng, y, study_count = np.random.default_rng(0), np.arange(100) % 2, 300
    thresholds = [
        evaluate_probabilities(rng.random(100), y).find_threshold(sensitivity=0.8) for _ in range(study_count)
    ]
    success_rate = np.mean(1 - np.array(thresholds) >= 0.8)  # the probabilities are uniform in both classes
    assert success_rate == pytest.approx(0.89, abs=3 * np.sqrt(0.89 * 0.11 / study_count))


def test_find_threshold_keeps_tied_rows_on_correct_side():
    report = evaluate_counts(50, 50, 50, 50)
    for name in ("sensitivity", "specificity"):
        assert report.at(report.find_threshold(**{name: 0.7})).metrics.loc[name, "estimate"] == 1
    with pytest.raises(ValueError, match="probability of 0"):
        evaluate_probabilities(np.arange(200) // 100, np.arange(200) % 2).find_threshold(sensitivity=0.7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensitivity": 0.9}, "at least 21 independent positive rows, but this evaluation has 20"),
        ({"specificity": 0.95, "ci_prob": 0.95}, "at least 59 independent negative rows, but this evaluation has 30"),
        ({}, "exactly one"),
        ({"sensitivity": 0.5, "specificity": 0.5}, "exactly one"),
        ({"sensitivity": 90}, "sensitivity must lie strictly between 0 and 1; got 90"),
    ],
)
def test_find_threshold_invalid_target_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_counts(25, 5, 5, 15).find_threshold(**arguments)


def test_find_threshold_on_training_rows_warns(model):
    with pytest.warns(DataWarning, match="loo=True"):
        bayesda.evaluate(model, X, Y, pos_label="mild").find_threshold(sensitivity=0.8)
    assert 0 < bayesda.evaluate(model, X, Y, pos_label="mild", loo=True).find_threshold(sensitivity=0.8) < 1


def test_pos_label_list_sums_probabilities(model):
    probability = model.predict_proba(X)[:, np.isin(model.classes_, STAGES[2:])].sum(axis=1)
    report = bayesda.evaluate(model, X, Y, pos_label=["cirrhosis", "moderate"], threshold=0.3)
    assert report.pos_label == STAGES[2:]
    expected = metrics.class_likelihood_ratios(IS_ADVANCED, probability > 0.3)
    assert_allclose(report.metrics.loc[["LR+", "LR-"], "estimate"], expected)
    assert report.metrics.loc["AUC", "estimate"] == pytest.approx(metrics.roc_auc_score(IS_ADVANCED, probability))
    assert report.by_threshold.loc[0.3, "tp"] == (probability[IS_ADVANCED] > 0.3).sum()
    assert report.calibration["rows"] @ report.calibration["stated"] == pytest.approx(probability.sum())
    decisions = model.decide(X, threshold=0.3, pos_label=STAGES[2:])
    assert_array_equal(decisions >= "moderate", probability > 0.3)
    assert_array_equal(pd.crosstab(IS_ADVANCED, decisions >= "moderate"), report.confusion)
    assert report.confusion.index.tolist() == ["minimal or mild", "moderate or cirrhosis"]


@pytest.mark.parametrize("pos_label", [STAGES[2:], ["mild"]])
@pytest.mark.parametrize("priors", [None, 0.2])
def test_pos_label_list_equals_binary_evaluation(model, pos_label, priors):
    probability = model.predict_proba(X)[:, np.isin(model.classes_, pos_label)].sum(axis=1)
    expected = evaluate_probabilities(probability, Y.isin(pos_label).to_numpy(int), priors=priors)
    report = bayesda.evaluate(model, X, Y, pos_label=pos_label, priors=priors)
    assert (report.threshold, report.pos_label) == (0.5, pos_label)
    for name in ("confusion", "by_class", "by_threshold", "calibration"):
        assert_allclose(getattr(report, name), getattr(expected, name), err_msg=name)
    assert_allclose(report.metrics["estimate"], expected.metrics["estimate"])
    assert_allclose(report.metrics.drop("AUC"), expected.metrics.drop("AUC"))  # the seeds of its bootstrap differ


def test_single_pos_label_keeps_all_classes(model):
    report = bayesda.evaluate(model, X, Y, pos_label="mild")
    assert report.metrics.loc["error", "estimate"] == pytest.approx(1 - model.score(X, Y))
    merged = report.at(0.3, STAGES[2:])
    assert merged.at(0.4).confusion.shape == (2, 2)
    pd.testing.assert_frame_equal(merged.at(0.3, "mild").metrics, report.at(0.3).metrics)


def test_pos_label_list_without_probabilities_merges_predictions():
    classifier = LinearSVC().fit(X, Y)
    expected = metrics.confusion_matrix(IS_ADVANCED, np.isin(classifier.predict(X), STAGES[2:]))
    assert_array_equal(bayesda.evaluate(classifier, X, Y, pos_label=STAGES[2:]).confusion, expected)


def test_printed_report_has_per_class_intervals(model):
    report = bayesda.evaluate(model, X, Y)
    section = repr(report).split("Each class against all others\n")[1].splitlines()
    assert section[0].split() == ["sensitivity", "lower", "upper", "specificity", "lower", "upper"]
    assert section[2].split() == ["minimal", *(f"{value:.3g}" for value in report.by_class.loc["minimal"])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pos_label": []}, "at least one"),
        ({"pos_label": STAGES}, "not all of them"),
        ({"pos_label": ["mild", "severe"]}, "pos_label has 'severe'"),
        ({"priors": 0.2}, "pass pos_label="),
        ({"priors": 20, "pos_label": "mild"}, "strictly between 0 and 1; got 20"),
        ({"priors": 0.2, "pos_label": "mild", "sample_weight": Y != "mild"}, "no positive rows"),
        ({"priors": "balanced"}, "priors must be 'equal'"),
        ({"priors": [0.4, 0.3, 0.2, 0.1]}, "Give priors by label"),
        ({"priors": "equal", "sample_weight": Y != "mild"}, "no rows of class 'mild'"),
    ],
)
def test_evaluate_invalid_arguments_raise(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        bayesda.evaluate(model, X, Y, **arguments)


def test_tables_follow_ordered_classes(model):
    labels = Y.to_numpy(str)
    expected = metrics.confusion_matrix(labels, model.predict(X), labels=STAGES)
    pipeline = make_pipeline(StandardScaler(), LDA(InverseWishart())).fit(X, Y)
    for classifier in (model, pipeline):
        report = bayesda.evaluate(classifier, X, labels)
        assert report.confusion.columns.tolist() == report.by_class.index.tolist() == STAGES
        assert_array_equal(report.confusion, expected)
        assert_allclose(report.by_class["sensitivity"], expected.diagonal() / expected.sum(axis=1))
    proportions = model.class_shares(X)["estimate"]
    assert proportions.index.tolist() == STAGES
    assert_allclose(model.predict_proba(X, priors=proportions), model.predict_proba(X, priors=proportions.to_dict()))
    assert bayesda.from_posterior(model.idata_, X, Y).decide(X).dtype == Y.dtype


IS_LABELED = np.arange(len(Y)) % 8 > 0
PARTIAL_Y = Y.where(IS_LABELED)
PARTIAL_LIST = [label if is_labeled else None for label, is_labeled in zip(Y, IS_LABELED, strict=True)]


@pytest.mark.parametrize(
    ("table", "y"),
    [
        (pd.DataFrame(X), PARTIAL_Y),
        (pl.DataFrame(X), pl.Series(PARTIAL_LIST, dtype=pl.Enum(STAGES))),
        (X.tolist(), PARTIAL_LIST),
        (xr.DataArray(X), np.where(IS_LABELED, Y.to_numpy(str), " ")),
    ],
)
def test_score_and_evaluate_skip_unlabeled_rows(model, table, y):
    weights, groups = 1 + np.arange(len(Y)) % 3, np.where(IS_LABELED, np.arange(len(Y)) // 2, np.nan)
    with pytest.warns(DataWarning, match="Skipped 20 of the 160 rows"):
        assert model.score(table, y, weights) == model.score(X[IS_LABELED], Y[IS_LABELED], weights[IS_LABELED])
    with pytest.warns(DataWarning, match="Skipped 20 of the 160 rows"):
        report = bayesda.evaluate(model, table, y, sample_weight=weights, groups=groups)
    expected = bayesda.evaluate(
        model, X[IS_LABELED], Y[IS_LABELED], sample_weight=weights[IS_LABELED], groups=groups[IS_LABELED]
    )
    pd.testing.assert_frame_equal(report.metrics, expected.metrics)
    assert "Skipped 20 of the 160 rows" in repr(report)


@pytest.mark.parametrize("classifier", [LDA(bayesda.Jeffreys()), make_pipeline(StandardScaler(), LinearSVC())])
@pytest.mark.parametrize("y", [Y, pd.Series(CLASS_INDICES, dtype="Int64"), pd.Series(IS_ADVANCED, dtype="boolean")])
def test_cross_validation_skips_unlabeled_rows(classifier, y):
    with pytest.warns(DataWarning, match="Skipped 20"):
        report = bayesda.evaluate(classifier, X, y.where(IS_LABELED), loo=True)
    expected = bayesda.evaluate(classifier, X[IS_LABELED], y[IS_LABELED], loo=True)
    pd.testing.assert_frame_equal(report.confusion, expected.confusion)


def test_score_skips_unlabeled_dask_rows(model):
    import dask.dataframe as dd

    frame = dd.from_pandas(pd.DataFrame(X).assign(stage=PARTIAL_LIST), npartitions=3)
    with pytest.warns(DataWarning, match="Skipped 20 of the 160 rows"):
        assert model.score(frame[[0, 1, 2, 3]], frame["stage"]) == model.score(X[IS_LABELED], Y[IS_LABELED])


def test_score_without_labels_or_with_wrong_length_raises(model):
    with pytest.raises(ValueError, match="All 160 labels in y are missing"):
        model.score(X, [None] * 160)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        model.score(X[1:], PARTIAL_LIST)
