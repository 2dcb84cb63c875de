import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from sklearn import metrics

import bayesda
from bayesda import Jeffreys
from bayesda.scoring.intervals import Interval
from tests.datasets import LDA, QDA, convert_to_pandas, load_credit_default, make_unbalanced_dataset

X, y = convert_to_pandas(*make_unbalanced_dataset())


def test_decide_applies_thresholds_costs_priors_and_abstention(make_kind):
    model = make_kind().fit(X, y)
    proba = pd.DataFrame(model.predict_proba(X), X.index, model.classes_)
    assert list(model.decide(X)) == list(model.predict(X))
    expected = np.where(proba["elm"] > 0.1, "elm", proba.drop(columns="elm").idxmax(axis=1))
    assert list(model.decide(X, threshold=0.1, pos_label="elm")) == list(expected)
    costs = pd.DataFrame([[0, 1, 1], [9, 0, 1], [1, 3, 0]], ["oak", "elm", "ash"], ["oak", "elm", "ash"])
    expected = list((proba @ costs.loc[model.classes_]).idxmin(axis=1))
    assert (
        list(model.decide(X, costs=costs))
        == list(model.decide(X, costs={("elm", "oak"): 9, ("ash", "elm"): 3}))
        == expected
    )
    assert expected != list(model.predict(X))
    priors = {"oak": 0.05, "elm": 0.9, "ash": 0.05}
    assert list(model.decide(X, priors=priors)) == list(make_kind(priors=priors).fit(X, y).predict(X))
    assert list(model.decide(X, abstain_cost=0.2).isna()) == list(proba.max(axis=1) < 0.8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threshold": 0.2}, "pos_label="),
        ({"threshold": 20, "pos_label": "oak"}, "between 0 and 1"),
        ({"threshold": 0.2, "pos_label": "Oak"}, "pos_label has 'Oak'"),
        ({"threshold": 0.2, "pos_label": "oak", "costs": {}}, "either"),
        ({"costs": {"oak": 3}}, "pairs"),
        ({"costs": [[0, 1], [1, 0]]}, "a row"),
    ],
)
def test_decide_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        LDA(Jeffreys()).fit(X, y).decide(X, **arguments)


def test_log_likelihood_ratio_ignores_priors_and_does_not_saturate(make_kind):
    model, X_distant = make_kind().fit(X, y), X * 1.5
    ratio = model.log_likelihood_ratio(X_distant, ["oak", "elm"], "ash")
    assert_allclose(
        make_kind(priors=[0.9, 0.05, 0.05]).fit(X, y).log_likelihood_ratio(X_distant, ["oak", "elm"], "ash"), ratio
    )
    scores, pi = model.discriminant_scores(X_distant).values, model.priors_
    expected = logsumexp(scores[:, 1:], 1) - scores[:, 0] - np.log(pi[1:].sum() / pi[0])
    assert (abs(ratio["log_ratio"] - expected) <= 4 * ratio["mcse"] + 1e-9).all()
    rows, labels = make_unbalanced_dataset((500, 500), 1, separation=30, spread=0)
    separated_model = LDA(Jeffreys()).fit(rows, labels)
    scale = np.sqrt(sum(499 * rows[labels == k].var(ddof=1) for k in range(2)) / 998 * (1 + 1 / 500))
    first, second = (stats.t(998, rows[labels == k].mean(), scale).logpdf(rows[:9, 0]) for k in range(2))
    assert separated_model.predict_proba(rows[:9]).max(1).min() == 1
    assert_allclose(separated_model.log_likelihood_ratio(rows[:9], 0, 1)["log_ratio"], first - second)


def test_typicality_is_uniform_for_members_and_small_for_outliers(make_default):
    model, (X_test, y_test) = (
        make_default().fit(*make_unbalanced_dataset((900, 1200), spread=0)),
        make_unbalanced_dataset((500, 500), seed=1, spread=0),
    )
    assert stats.kstest(model.typicality(X_test).values[np.arange(1000), y_test], "uniform").statistic < 0.07
    assert model.typicality([[5, 40, -90, 5]]).max() < 1e-6


def test_evaluate_plugin_rule_reproduces_islr():
    table, default = load_credit_default()
    report = bayesda.evaluate(LDA().fit(table, default), table, default, kind="plugin")
    actual = report.metrics["estimate"]
    assert report.confusion.to_numpy().tolist() == [[9644, 23], [252, 81]]
    assert_allclose(actual[["error", "majority-class error"]], [0.0275, 0.0333])
    assert actual[["sensitivity", "specificity"]].round(3).tolist() == [0.243, 0.998]
    assert actual["AUC"] == pytest.approx(0.949558, abs=1e-6)
    assert report.by_threshold.loc[0.2, ["tn", "fn", "fp", "tp"]].tolist() == [9432, 138, 235, 195]
    assert report.at(0.2).confusion.loc["Yes", "No"] == 138
    assert "training rows" in repr(report)


def test_lda_underestimates_default_rate_at_high_balance():
    table, default = load_credit_default()
    is_high_balance = table["balance"] > 1800
    assert (default[is_high_balance] == "Yes").mean() == pytest.approx(0.56, abs=0.005)
    assert LDA().fit(table, default).predict_proba(table[is_high_balance])[:, 1].mean() == pytest.approx(
        0.45, abs=0.015
    )


def test_evaluate_multiclass_matches_scikit_learn(make_kind):
    model, (X_test, y_test) = make_kind().fit(X, y), convert_to_pandas(*make_unbalanced_dataset((70, 90, 60), seed=1))
    report, proba = bayesda.evaluate(model, X_test, y_test), model.predict_proba(X_test)
    expected = [
        1 - model.score(X_test, y_test),
        metrics.roc_auc_score(y_test, proba, multi_class="ovr"),
        metrics.log_loss(y_test, proba),
    ]
    assert_allclose(report.metrics.loc[["error", "AUC", "log-loss"], "estimate"], expected)
    assert_allclose(report.by_class["sensitivity"], metrics.recall_score(y_test, model.predict(X_test), average=None))
    assert report.calibration["rows"] @ report.calibration["observed"] == pytest.approx(
        220 * model.score(X_test, y_test)
    )
    curve = report.at(0.3, "elm").roc
    assert np.trapezoid(curve["sensitivity"], curve["false_positive_rate"]) == pytest.approx(
        metrics.roc_auc_score(y_test == "elm", proba[:, 1])
    )
    with pytest.raises(ValueError, match="pos_label"):
        _ = report.roc


def test_evaluate_intervals_have_nominal_coverage():
    model = QDA(Jeffreys()).fit(*make_unbalanced_dataset((40, 60), separation=0.6))
    names = ["error", "sensitivity", "specificity", "AUC", "log-loss"]
    true_metrics = bayesda.evaluate(
        model, *make_unbalanced_dataset((40_000, 60_000), seed=999, separation=0.6)
    ).metrics.loc[names, "estimate"]
    tables = [
        bayesda.evaluate(model, *make_unbalanced_dataset((60, 90), seed=seed, separation=0.6), ci_prob=0.9).metrics.loc[
            names
        ]
        for seed in range(1, 101)
    ]
    coverage = np.mean([true_metrics.between(table["lower"], table["upper"]) for table in tables], axis=0)
    assert (abs(coverage - 0.9) < 3 * np.sqrt(0.09 / 100)).all()


def test_interval_matches_arviz():
    draws = np.random.default_rng(0).gamma(2, size=(3, 1000))
    assert_allclose(Interval.from_arguments().compute_bounds(draws), az.eti(draws))
    with az.rc_context({"stats.ci_prob": 0.6, "stats.ci_kind": "hdi"}):
        assert_allclose(Interval.from_arguments().compute_bounds(draws), az.hdi(draws))
        assert LDA(Jeffreys()).fit(X, y).predict_interval(X).attrs == {"ci_prob": 0.6, "ci_kind": "hdi"}
    with pytest.raises(ValueError, match="between 0 and 1"):
        Interval.from_arguments(95)
