"""Cross-validated forward selection."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from bayesda import DataWarning, InverseWishart, Jeffreys, compare, select_features
from bayesda.evaluation import feature_selection
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    make_mixed_table,
    make_replicated_dataset,
    make_unbalanced_dataset,
    make_wide_dataset,
)

CONJUGATE_LDA = LDA(InverseWishart())


def test_select_features_finds_sparse_signal_and_estimates_test_loss():
    def make_gene_dataset(sizes, seed):
        X, y = make_wide_dataset(sizes, 1500, seed, separation=0)
        X[:, [7, 700]] += 1.8 * y[:, None]
        return X, y

    (X, y), (X_test, y_test) = make_gene_dataset((40, 60), 0), make_gene_dataset((400, 600), 1)
    result = select_features(CONJUGATE_LDA, X, y)
    assert sorted(result.selected) == [7, 700]
    assert result.stability[[7, 700]].min() > 2 * result.stability.drop([7, 700]).max()
    scores = LDA(InverseWishart()).fit(X[:, result.selected], y).predict_log_proba(X_test[:, result.selected])
    assert abs(result.path.loc[2, "log_loss"] + scores[np.arange(1000), y_test].mean()) < 3 * result.path.loc[2, "se"]


def test_select_features_on_noise_selects_none():
    results = [
        select_features(CONJUGATE_LDA, *make_wide_dataset((20, 30), 60, seed, separation=0)) for seed in range(6)
    ]
    assert sum(bool(result.selected) for result in results) <= 1
    assert np.mean([result.path["log_loss"].iloc[1:].mean() for result in results]) > results[0].path.loc[0, "log_loss"]
    assert "No features" in repr(results[0])


def test_select_features_on_grouped_noise_selects_none():
    X, y, subject = make_replicated_dataset(p=25, rows_per_subject=5)
    assert select_features(CONJUGATE_LDA, X, y, groups=subject).selected == []
    with pytest.warns(DataWarning, match="groups="):
        assert select_features(CONJUGATE_LDA, X, y, max_features=3).selected


def test_select_features_finds_suppressor_variable():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    X = rng.normal(size=(200, 12))
    X[:, 4] = X[:, 9] + 0.3 * X[:, 4] + y
    assert select_features(CONJUGATE_LDA, X, y).selected == [4, 9]


def test_select_features_variance_difference_requires_qda():
    X, y = make_wide_dataset((80, 80), 40, separation=0)
    X[:, 33] *= 1 + 3 * y
    assert select_features(QDA(InverseWishart()), X, y).selected == [33]
    assert select_features(CONJUGATE_LDA, X, y).selected == []


def test_select_features_near_duplicate_columns_split_stability():
    X, y = make_wide_dataset((60, 60), 6, separation=0)
    X[:, :2] = (X[:, 0] + 2 * y)[:, None] + 0.05 * X[:, [1, 2]]
    result = select_features(CONJUGATE_LDA, X, y)
    assert len(result.selected) == 1
    assert result.stability[[0, 1]].sum() == pytest.approx(1)
    assert result.stability.max() < 0.95


def test_select_features_dense_signal_selects_all():
    X, y = make_wide_dataset((100, 100), 300, separation=0.25)
    assert len(select_features(CONJUGATE_LDA, X, y).selected) == 300
    assert select_features(CONJUGATE_LDA, X, y, max_features=3).path.index.max() == 3


def test_select_features_full_set_loss_matches_compare():
    X, y = make_unbalanced_dataset((30, 30, 30))
    path = select_features(LDA(Jeffreys()), X, y).path
    table = compare({"ours": LDA(Jeffreys()), "other": LogisticRegression(solver="newton-cholesky")}, X, y)
    assert_allclose(
        path.loc[4, ["log_loss", "se"]].astype(float), table.loc["ours", ["log_loss", "se"]].astype(float) / [1, 90]
    )


def test_select_features_accepts_weighted_mixed_table():
    X, y = make_mixed_table(150)
    X = X.assign(empty=np.nan, same=1.0, twice=2 * X["mass"], dice=pd.Categorical(np.arange(150) % 6))
    X["twice"] += np.random.default_rng(0).normal(size=150) * 9
    result = select_features(RDA(), X, y, sample_weight=np.arange(150) % 3, max_features=3)
    assert result.path["features"].sum() == ["mass", "length", "color"]
    assert result.stability.index.sort_values().tolist() == sorted(X)


def test_select_features_handles_degenerate_folds():
    X, y = make_unbalanced_dataset()
    assert 0 in select_features(CONJUGATE_LDA, X, y, groups=np.arange(len(y)) % 2).path.index
    assert select_features(CONJUGATE_LDA, (np.arange(len(y)) == 3)[:, None], y).selected == []


def test_select_features_invalid_arguments_raise():
    X, y = make_unbalanced_dataset()
    with pytest.raises(TypeError, match="BayesianLDA"):
        select_features(LogisticRegression(), X, y)
    with pytest.raises(ValueError, match="max_features"):
        select_features(CONJUGATE_LDA, X, y, max_features=0)


@pytest.mark.parametrize("grouped", [False, True])
def test_select_features_subsampling_preserves_selection(grouped, monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.choice(3, 6000, p=[0.6, 0.3, 0.1]).repeat(2 if grouped else 1)
    X = pd.DataFrame(rng.normal(size=(len(y), 4)) + np.outer(y, [1, 0, 0.7, 0]), rng.permutation(len(y)), list("abcd"))
    X["kind"] = rng.choice(["u", "v"], len(y))
    groups = np.arange(len(y)) // 2 if grouped else None
    full = select_features(CONJUGATE_LDA, X, y, groups=groups)
    monkeypatch.setattr(feature_selection, "EVALUATION_ROW_COUNT", 1000)
    monkeypatch.setattr(feature_selection, "SUBSAMPLE_ROW_COUNT", 140)  # the rare class allows every fourth
    subsampled = select_features(CONJUGATE_LDA, X, y, groups=groups)
    assert subsampled.selected == full.selected == ["a", "c"]
    assert_allclose(subsampled.path.loc[2, "se"] / full.path.loc[2, "se"], 2, rtol=0.1)
    assert abs(subsampled.path.loc[2, "log_loss"] - full.path.loc[2, "log_loss"]) < 3 * subsampled.path.loc[2, "se"]
