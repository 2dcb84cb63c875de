"""How `evaluate` and `compare` treat the positive class, weights, groups and frozen estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import bayesda
from bayesda import Jeffreys
from tests.datasets import LDA, QDA, make_replicated_dataset, make_unbalanced_dataset

X, Y = make_unbalanced_dataset((30, 50), separation=0.5)
LABELS = np.array(["control", "case"])[Y]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 1.5, len(Y)) * (1 + 5 * Y)


@pytest.mark.parametrize("model", [LDA(Jeffreys()), LogisticRegression(solver="newton-cholesky")])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (LABELS, "control"),
        (pd.Categorical(LABELS, ["control", "case", "unused"], ordered=True), "case"),
        (pl.Series(LABELS, dtype=pl.Enum(["control", "case"])), "case"),
    ],
)
def test_evaluate_prints_positive_class_before_metrics(model, labels, expected):
    model.fit(X, LABELS)
    assert bayesda.evaluate(model, X, labels, loo=True).pos_label == expected
    report = bayesda.evaluate(model, X, labels)
    assert str(report).index(f"The positive class is '{expected}'") < str(report).index("sensitivity")
    sensitivity = report.metrics.loc["sensitivity", "estimate"]
    assert sensitivity == pytest.approx(recall_score(LABELS, model.predict(X), pos_label=expected))


def test_evaluate_uses_class_order_declared_in_fit():
    model = LDA(Jeffreys()).fit(X, pd.Categorical(LABELS, ["control", "case"], ordered=True))
    assert bayesda.evaluate(model, X, LABELS).pos_label == "case"


def test_nested_frozen_estimator_raises():
    frozen = FrozenEstimator(KNeighborsClassifier(1).fit(X, Y))
    for model in (
        CalibratedClassifierCV(frozen),
        make_pipeline(VotingClassifier([("frozen", frozen)], voting="soft")),
        make_pipeline(FrozenEstimator(SelectKBest(k=1).fit(X, Y)), LogisticRegression()),
        GridSearchCV(CalibratedClassifierCV(), {"estimator": [frozen]}),
    ):
        with pytest.raises(ValueError, match="FrozenEstimator"):
            bayesda.evaluate(model, X, Y, loo=True)
        with pytest.raises(ValueError, match="FrozenEstimator"):
            bayesda.compare({"frozen": model, "lda": LDA(Jeffreys())}, X, Y)


@pytest.mark.filterwarnings("error::UserWarning")
def test_compare_passes_weights_to_pipeline_without_probabilities():
    models = {"estimator": LinearSVC(random_state=0), "pipeline": make_pipeline(LinearSVC(random_state=0))}
    result = bayesda.compare(models, X, Y, sample_weight=WEIGHTS)
    assert result.loc["pipeline", "log_loss"] == pytest.approx(result.loc["estimator", "log_loss"])


def test_evaluate_passes_weights_to_meta_estimators():
    member = LogisticRegression(solver="newton-cholesky")
    voting = VotingClassifier([("logistic", member), ("unused", "drop")], voting="soft")
    actual, expected, stacked = (
        bayesda.evaluate(model, X, Y, sample_weight=WEIGHTS, loo=True).log_proba
        for model in (voting, member, StackingClassifier([("logistic", member)]))
    )
    assert_allclose(actual, expected)
    selector = RFE(member, n_features_to_select=X.shape[1])
    assert_allclose(bayesda.evaluate(selector, X, Y, sample_weight=WEIGHTS, loo=True).log_proba, expected)
    assert np.exp(stacked[:, 1]).mean() > 0.8  # the weighted proportion is 0.9, and the unweighted one 0.63
    with pytest.raises(ValueError, match="takes no sample_weight"):
        bayesda.evaluate(VotingClassifier([("knn", KNeighborsClassifier())]), X, Y, sample_weight=WEIGHTS, loo=True)


@pytest.mark.parametrize("method", ["stacking", "BB-pseudo-BMA", "pseudo-BMA"])
def test_compare_standard_error_counts_groups(method):
    features, y, groups = make_replicated_dataset(subjects=20, rows_per_subject=10, p=2, separation=1)
    models = {"lda": LDA(Jeffreys()).fit(features, y, groups=groups), "qda": QDA(Jeffreys())}
    result = bayesda.compare(models, features, y, groups=groups, method=method)
    totals = models["lda"].loo(features, y, groups=groups).pointwise["log_score"].groupby(groups).sum()
    assert result.loc["lda", "se"] == pytest.approx(totals.std() * np.sqrt(20))


def test_compare_names_failing_model():
    table = pd.DataFrame({"size": X[:, 0], "color": np.where(X[:, 1] > np.median(X[:, 1]), "red", "blue")})
    with pytest.raises(ValueError, match=r"(?s)could not convert.*encoder.*models\['logistic'\]"):
        bayesda.compare({"logistic": LogisticRegression(), "lda": LDA(Jeffreys())}, table, Y)
    with pytest.raises(ValueError, match=r"models\['invalid'\]"):
        bayesda.compare({"lda": LDA(Jeffreys()), "invalid": LDA(Jeffreys(), priors=[1, 1])}, X, Y)


@pytest.mark.parametrize(
    ("has_missing_value", "groups", "expected"),
    [
        (False, None, "leave-one-out"),
        (True, None, "10-fold"),
        (False, np.arange(len(Y)) // 5, "leave-one-out"),
        (True, np.arange(len(Y)) // 5, "10-fold"),
        (True, 7 * Y + np.arange(len(Y)) % 7, "7-fold"),
    ],
)
def test_headings_name_cross_validation_method(has_missing_value, groups, expected):
    rows, weights = X.copy(), np.arange(len(Y)) != 1
    if has_missing_value:
        rows[0, 0] = np.nan
    model = LDA(Jeffreys()).fit(rows, Y, weights)
    heading = repr(model.loo(rows, Y, weights, groups=groups)).splitlines()[0]
    assert heading.startswith(f"{expected.capitalize()} cross-validation of 80 rows")
    report = bayesda.evaluate(model, rows, Y, sample_weight=weights, groups=groups, loo=True)
    assert f"80 rows by {expected} cross-validation" in report.title
