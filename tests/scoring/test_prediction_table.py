import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp
from scipy.stats import gmean

from bayesda import InverseWishart, Jeffreys, load
from tests.datasets import LDA, QDA, convert_to_pandas, make_unbalanced_dataset

X, y = convert_to_pandas(*make_unbalanced_dataset())
NUMERIC_COLUMNS = ["probability", "lower", "upper", "typicality"]


@pytest.fixture(scope="module")
def model():
    return LDA(InverseWishart()).fit(X, y)


def test_predict_table_uses_priors_and_interval_settings(model):
    priors = {"oak": 0.05, "elm": 0.9, "ash": 0.05}
    table = model.predict_table(X, priors=priors, ci_prob=0.5, ci_kind="hdi")
    assert table["predicted"].tolist() == model.predict(X, priors=priors).tolist() != model.predict(X).tolist()
    cells = (np.arange(len(X)), np.searchsorted(model.classes_, table["predicted"].to_numpy(str)))
    assert_allclose(table[["lower", "upper"]], model.predict_interval(X, 0.5, "hdi", priors=priors).values[cells])
    assert table.attrs == {"ci_prob": 0.5, "ci_kind": "hdi"}


def test_predict_table_pools_replicates_by_geometric_mean(model):
    groups = pd.Series(["b", "a", "b", "c", "a", "b"], X.index[:6], name="sherd")
    table = model.predict_table(X[:6], groups=groups)
    assert (table.index.tolist(), table.index.name) == (["b", "a", "c"], "sherd")
    for name, row in table.iterrows():
        replicates = X[:6][groups == name]
        pooled = gmean(model.predict_proba(replicates))
        assert row["predicted"] == model.classes_[pooled.argmax()]
        assert row["probability"] == pytest.approx(pooled.max() / pooled.sum())
        assert row["typicality"] == pytest.approx(gmean(model.typicality(replicates).values)[pooled.argmax()])
        assert row["lower"] < row["probability"] < row["upper"]
    polars_table = model.predict_table(pl.DataFrame(X[:6].to_dict("list")), groups=pl.Series("sherd", groups.tolist()))
    pd.testing.assert_frame_equal(polars_table, table)


def test_predict_table_ignores_copies_and_empty_replicates(model):
    empty_rows = X[:3] * np.nan
    table = model.predict_table(pd.concat([X[:3], X[:3], empty_rows]), groups=np.tile(np.arange(3), 3))
    assert_allclose(table[NUMERIC_COLUMNS], model.predict_table(X[:3])[NUMERIC_COLUMNS])
    assert_allclose(model.predict_table(empty_rows, groups=[0, 0, 0])["probability"], model.priors_.max())


def test_predict_table_pooling_does_not_favor_narrow_class():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    model = QDA(InverseWishart()).fit(rng.normal(size=(400, 8)) * (1 + labels[:, None]), labels)
    table = model.predict_table(2 * rng.normal(size=(200, 8)), groups=np.arange(200) // 5)
    assert (table["predicted"] == 1).all()


def test_predict_table_pooled_interval_covers_true_probability():
    rng, labels, study_count, is_covered = np.random.default_rng(0), np.arange(200) % 2, 60, []
    for _ in range(study_count):
        rows = rng.normal(size=(200, 2)) + np.outer(labels - 0.5, [2, 0])
        replicates = rng.normal(size=2) + 0.4 * rng.normal(size=(3, 2))
        model = LDA(InverseWishart(), priors="equal", draws=100).fit(rows, labels)
        row = model.predict_table(replicates, groups=[0, 0, 0]).iloc[0]
        expected = expit(2 * replicates[:, 0].mean() * (2 * row["predicted"] - 1))
        is_covered.append(row["lower"] <= expected <= row["upper"])
    assert np.mean(is_covered) > 0.89 - 3 * np.sqrt(0.89 * 0.11 / study_count)


def test_decide_leaves_rows_atypical_of_every_class_unassigned(model):
    rows = pd.concat([X, X[:1] * 30])
    decisions, is_atypical = model.decide(rows, min_typicality=0.2), model.typicality(rows).values.max(axis=1) < 0.2
    assert is_atypical[-1] and not is_atypical.all()
    assert_array_equal(decisions.isna(), is_atypical)
    assert_array_equal(decisions[~is_atypical], model.predict(rows)[~is_atypical])
    for invalid_value in (5, -0.1, np.nan, "0.01"):
        with pytest.raises(ValueError, match="min_typicality must lie between 0 and 1"):
            model.decide(X, min_typicality=invalid_value)


def test_predict_table_pos_label_interval_is_complement_of_other_class(model):
    table = model.predict_table(X, pos_label=["ash", "oak"])
    assert table.columns.tolist() == NUMERIC_COLUMNS
    assert_allclose(table["probability"], 1 - model.predict_proba(X)[:, 1])
    assert_allclose(table[["upper", "lower"]], 1 - model.predict_interval(X).sel(label="elm"), atol=1e-9)
    assert_allclose(table["typicality"], model.typicality(X).max("label"))
    pooled = model.predict_table(X[:3], groups=[0, 0, 0], pos_label=["ash", "oak"]).iloc[0]
    expected = gmean(model.predict_proba(X[:3]))
    assert pooled["probability"] == pytest.approx(1 - expected[1] / expected.sum())
    assert pooled["lower"] < pooled["probability"] < pooled["upper"]


def test_prevalence_multiplies_odds_of_positive_classes(model):
    positive = ["ash", "oak"]
    odds = np.exp(model.log_likelihood_ratio(X, positive, "elm")["log_ratio"]) / 4
    assert_allclose(model.predict_table(X, pos_label=positive, priors=0.2)["probability"], odds / (1 + odds))
    assert_array_equal(model.decide(X, pos_label=positive, priors=0.2).isin(positive), odds > 1)
    with pytest.raises(ValueError, match="pass pos_label="):
        model.predict_table(X, priors=0.2)


def test_decide_with_pos_label_list_abstains_only_between_sides(model):
    probability = model.predict_proba(X)[:, 1]
    decisions = model.decide(X, pos_label=["ash", "oak"], abstain_cost=0.1)
    assert_array_equal(decisions.isna(), np.minimum(probability, 1 - probability) > 0.1)


@pytest.mark.parametrize("groups", [None, np.arange(len(X)) // 2])
def test_decide_and_predict_table_reject_same_specimens(model, groups):
    table, unfiltered = (model.predict_table(X, groups=groups, min_typicality=value) for value in (0.4, None))
    decisions = model.decide(X, groups=groups, min_typicality=0.4)
    pd.testing.assert_series_equal(decisions, table["predicted"], check_names=False)
    is_rejected = decisions.isna()
    assert 0 < is_rejected.sum() < len(table)
    assert table.loc[is_rejected, NUMERIC_COLUMNS[:3]].isna().all(axis=None)
    assert_array_equal(table["typicality"], unfiltered["typicality"])
    pd.testing.assert_frame_equal(table[~is_rejected], unfiltered[~is_rejected])
    with pytest.raises(ValueError, match="min_typicality must lie between 0 and 1"):
        model.predict_table(X, min_typicality=5)


def test_log_likelihood_ratio_pools_each_class_before_mixing():
    model, groups = LDA(Jeffreys()).fit(X, y), np.arange(len(X)) // 3
    scores = (model.discriminant_scores(X).to_pandas() - np.log(model.priors_)).groupby(groups).mean()
    proportions = model.priors_[1:] / model.priors_[1:].sum()
    expected = scores["ash"] - logsumexp(scores[["elm", "oak"]], axis=1, b=proportions)
    ratios = model.log_likelihood_ratio(X, "ash", ["elm", "oak"], groups=groups)
    assert_allclose(ratios["log_ratio"], expected)
    assert ratios.index.equals(model.predict_table(X, groups=groups).index)


def test_log_likelihood_ratio_ignores_copies_and_empty_replicates(make_kind):
    model, rows = make_kind().fit(X, y), pd.concat([X[:3], X[:3], X[:3] * np.nan])
    actual = model.log_likelihood_ratio(rows, "ash", ["elm", "oak"], groups=np.tile(np.arange(3), 3))
    assert_allclose(actual, model.log_likelihood_ratio(rows, "ash", ["elm", "oak"])[:3], atol=1e-9)


def test_equal_priors_match_explicit_priors(make_kind, tmp_path):
    make_kind(priors="equal").fit(X, y).save(tmp_path / "model.nc")
    model, expected = load(tmp_path / "model.nc"), make_kind(priors=[1 / 3] * 3).fit(X, y)
    assert model.priors == "equal"
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert_allclose(expected.predict_proba(X, priors="equal"), expected.predict_proba(X))
