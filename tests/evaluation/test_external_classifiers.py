"""`evaluate` and `compare` with external scikit-learn classifiers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    PredefinedSplit,
    cross_val_predict,
)
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import bayesda
from bayesda import Jeffreys
from bayesda.dataset.source import InMemorySource
from bayesda.evaluation.cross_validation_data import CrossValidationData
from tests.datasets import LDA, RDA, convert_to_pandas, make_replicated_dataset, make_unbalanced_dataset


def test_compare_matches_cross_val_predict_on_same_folds():
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    split = PredefinedSplit(CrossValidationData.from_source(InMemorySource.read(X, y)).folds.argmax(axis=0))
    bayesian_lda = LDA(Jeffreys(), priors=[0.3, 0.3, 0.4])
    models = {"ours": bayesian_lda, "lda": LinearDiscriminantAnalysis(), "knn": KNeighborsClassifier(3)}
    table = bayesda.compare(models, X, y)
    for name, model in models.items():
        proba = cross_val_predict(model, X, y, cv=split, method="predict_proba")
        assert table.loc[name, "log_loss"] == pytest.approx(log_loss(y, proba))
    assert table.index[-1] == "knn"
    assert not hasattr(models["lda"], "classes_")


def test_evaluate_uses_same_folds_inside_pipeline():
    X, y = make_unbalanced_dataset()
    expected = bayesda.evaluate(RDA(priors=[0.3, 0.3, 0.4]), X, y, loo=True)
    actual = bayesda.evaluate(make_pipeline(RDA(priors=[0.3, 0.3, 0.4])), X, y, loo=True)
    assert_allclose(np.exp(expected.log_proba), np.exp(actual.log_proba), atol=1e-6)


def test_evaluate_pipeline_feature_selection_does_not_leak():
    X, y = np.random.default_rng(1).normal(size=(80, 1500)), np.arange(80) % 2
    pipeline = make_pipeline(SelectKBest(k=10), LogisticRegression()).fit(X, y)
    assert pipeline.score(X, y) > 0.85
    assert bayesda.evaluate(pipeline, X, y, loo=True).metrics.loc["error", "upper"] > 0.45


def test_evaluate_holds_out_groups_and_passes_them_to_grid_search():
    X, y, subject = make_replicated_dataset(subjects=60)
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3]}, cv=GroupKFold(2))
    with pytest.warns(bayesda.DataWarning, match="groups="):
        assert bayesda.evaluate(KNeighborsClassifier(1), X, y, loo=True).metrics.loc["error", "estimate"] < 0.05
    assert bayesda.evaluate(search, X, y, groups=subject, loo=True).metrics.loc["error", "estimate"] > 0.3


@pytest.mark.parametrize(
    "model", [LinearDiscriminantAnalysis(), make_pipeline(LogisticRegression(solver="newton-cholesky"))]
)
def test_evaluate_weights_equal_repeated_rows(model):
    X, y = make_unbalanced_dataset()
    weights = np.arange(len(y)) % 3
    row_indices = np.repeat(np.arange(len(y)), weights)
    weighted = bayesda.evaluate(model, X, y, sample_weight=weights, loo=True)
    repeated = bayesda.evaluate(model, X[row_indices], y[row_indices], loo=True)
    assert_allclose(weighted.metrics["estimate"], repeated.metrics["estimate"], rtol=1e-4)


def test_evaluate_without_predict_proba_omits_probability_metrics():
    (X, y), (X_test, y_test) = make_unbalanced_dataset((30, 40)), make_unbalanced_dataset((30, 40), seed=1)
    model = SVC().fit(X, y)
    report = bayesda.evaluate(model, X_test, y_test)
    expected = [1 - model.score(X_test, y_test), roc_auc_score(y_test, model.decision_function(X_test))]
    assert_allclose(report.metrics.loc[["error", "AUC"], "estimate"], expected)
    assert "log-loss" not in repr(report)
    with pytest.raises(ValueError, match="CalibratedClassifierCV"):
        report.at(0.2)
    assert bayesda.compare({"svm": model, "lda": LDA(Jeffreys())}, X, y).loc["svm", "log_loss"] < 0.8


def test_evaluate_uses_classifier_predictions():
    X, y = make_unbalanced_dataset((20, 30, 25, 15))
    pairwise, thresholded = (
        SVC(decision_function_shape="ovo"),
        FixedThresholdClassifier(LinearDiscriminantAnalysis(), threshold=0.9),
    )
    for model, labels in ((pairwise, y), (thresholded, y == 1)):
        report = bayesda.evaluate(model.fit(X, labels), X, labels)
        assert report.metrics.loc["error", "estimate"] == pytest.approx(1 - model.score(X, labels))
        assert report.metrics.loc["AUC", "estimate"] > 0.7
    assert report.at(0.5).confusion[True].sum() > report.confusion[True].sum()


def test_evaluate_passes_weights_through_grid_search_to_pipeline():
    X, y = make_unbalanced_dataset()
    pipeline, weights = make_pipeline(LogisticRegression(solver="newton-cholesky")), 0.5 + np.arange(len(y)) % 3
    search = GridSearchCV(pipeline, {"logisticregression__tol": [1e-4]}, cv=2)
    assert_allclose(
        *(bayesda.evaluate(model, X, y, sample_weight=weights, loo=True).log_proba for model in (pipeline, search))
    )


def test_evaluate_pipeline_accepts_raw_text():
    texts = [f"{'good' if i % 2 else 'bad'} film number {i}" for i in range(40)]
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB())
    assert bayesda.evaluate(pipeline, texts, np.arange(40) % 2, loo=True).metrics.loc["error", "estimate"] == 0


def test_evaluate_unsupported_classifier_or_arguments_raise():
    X, y = make_unbalanced_dataset()
    with pytest.raises(TypeError, match="classifier"):
        bayesda.evaluate(LinearRegression(), X, y, loo=True)
    with pytest.raises(ValueError, match="whole numbers"):
        bayesda.evaluate(KNeighborsClassifier(), X, y, sample_weight=1.5, loo=True)
    with pytest.raises(ValueError, match="Frozen"):
        bayesda.evaluate(FrozenEstimator(SVC().fit(X, y)), X, y, loo=True)
    with pytest.raises(ValueError, match="plugin"):
        bayesda.evaluate(SVC(), X, y, kind="plugin")
