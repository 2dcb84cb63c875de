"""Per-feature contributions to a row's log odds."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

from bayesda import InverseWishart, StudentT
from bayesda.scoring.aumann_shapley import CovarianceSpectrum, decompose_log_ratio
from bayesda.scoring.shapley import ShapleyDesign
from benchmarks.questions import run_explanation_trial
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    add_missing_values,
    convert_to_pandas,
    ignore_convergence_warning,
    make_mixed_table,
    make_unbalanced_dataset,
    make_wide_dataset,
)


def compute_log_odds(model, X, a, b):
    scores = pd.DataFrame(model.predict_log_proba(X), columns=model.classes_)
    return (scores[a] - scores[b]).to_numpy()


def test_explain_equals_average_over_permutations(make_exact):
    X, y = make_unbalanced_dataset()
    model, expected = make_exact().fit(X, y), np.zeros(4)
    for order in permutations(range(4)):
        rows = np.where(np.argsort(order) < np.arange(5)[:, None], X[0], np.nan)
        expected[list(order)] += np.diff(compute_log_odds(model, rows, 2, 0)) / 24
    assert_allclose(model.explain(X[:1], 2, 0).iloc[0, :4], expected, atol=1e-8)


def test_shapley_design_is_exact_for_pairwise_games():
    interactions = np.random.default_rng(0).normal(size=(17, 17))
    design = ShapleyDesign.from_player_count(17)
    scores = np.einsum("si,ij,sj->s", design.subsets, interactions, design.subsets)
    assert_allclose(design.weights @ scores, (interactions + interactions.T).sum(axis=1) / 2)


def test_aumann_shapley_sums_to_log_ratio_and_separates_independent_features():
    rng = np.random.default_rng(0)
    rows, means, factors = rng.normal(size=(3, 6)), rng.normal(size=(2, 6)), rng.normal(size=(2, 6, 9))
    covariances = factors @ factors.mT
    contributions = decompose_log_ratio(
        rows, means, [CovarianceSpectrum.from_covariance(covariance, np.eye(6)) for covariance in covariances]
    )
    first, second = map(multivariate_normal, means, covariances, strict=True)
    assert_allclose(contributions.sum(axis=1), first.logpdf(rows) - second.logpdf(rows), atol=2e-3)
    sd = np.abs(factors[..., 0]) + 0.5
    contributions = decompose_log_ratio(
        rows, means, [CovarianceSpectrum.from_covariance(np.diag(class_sd**2), np.eye(6)) for class_sd in sd]
    )
    assert_allclose(contributions, norm.logpdf(rows, means[0], sd[0]) - norm.logpdf(rows, means[1], sd[1]), atol=2e-3)


@pytest.mark.parametrize("make", [LDA, QDA, RDA, lambda: LDA(likelihood=StudentT())])
def test_explain_on_mixed_incomplete_table_matches_shapley_values(make):
    X, y = make_mixed_table()
    model = make().fit(X, y)
    contributions = model.explain(X[:40].assign(spare=1).iloc[:, ::-1], "elm", "oak")
    assert contributions.columns.tolist() == [*X, "prior"]
    assert_allclose(contributions.sum(axis=1), compute_log_odds(model, X[:40], "elm", "oak"), atol=1e-8)
    # `explain` redistributes its residual, so the sum holds by construction. Average over feature orders instead.
    positions = np.argsort(list(permutations(range(4))))
    is_hidden = (positions[:, None] >= np.arange(5)[:, None]).reshape(-1, 4)
    masks, mask_indices = np.unique(is_hidden, axis=0, return_inverse=True)
    X_masked = pd.concat([X[:8].mask(np.tile(mask, (8, 1))) for mask in masks])
    log_ratios = model.log_likelihood_ratio(X_masked, "elm", "oak")["log_ratio"].to_numpy().reshape(len(masks), 8)
    increments = np.diff(log_ratios[mask_indices].reshape(24, 5, 8), axis=1)
    expected = np.take_along_axis(increments, positions[..., None], axis=1).mean(axis=0).T
    # A sampled log density has a standard error of up to 0.02, so a difference of two ratios has 0.04. Allow double.
    assert np.abs(contributions[X.columns][:8] - expected).mean(axis=None) < (1e-8 if make is RDA else 2 * 0.04)
    assert ((contributions[X.columns] == 0) == X[:40].isna()).all(axis=None)
    assert_allclose(model.explain(X[:40], "oak", "elm"), -contributions, atol=1e-8)
    assert_allclose(
        model.explain(X[:2], "elm", "oak", kind="draws").mean(("chain", "draw")), contributions[:2], atol=0.05
    )


@pytest.mark.parametrize("p", [3, 40])
def test_explain_informative_missingness_has_contribution(p):
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    X = rng.normal(size=(300, p))
    X[rng.random(300) < 0.1 + 0.7 * y, 1] = np.nan
    row = np.r_[0, np.nan, np.zeros(p - 2)][None]
    assert RDA().fit(X, y).explain(row, 1, 0)["x1"].item() == pytest.approx(np.log(8), abs=0.8)
    assert LDA(InverseWishart()).fit(X, y).explain(row, 1, 0)["x1"].item() == 0


@pytest.mark.parametrize("p", [14, 50, 400])
@pytest.mark.parametrize("make", [RDA, lambda: QDA(InverseWishart())])
def test_explain_wide_data_ranks_informative_features_first(make, p):
    X, y = make_wide_dataset((40, 50), p, separation=0)
    X[:, [3, 9]] += 3 * y[:, None]
    model = make().fit(X, y)
    X_test = add_missing_values(make_wide_dataset((1, 5), p, seed=1, separation=0)[0], 0.1)
    X_test[:, [3, 9]] = 3
    contributions = model.explain(X_test, 1, 0)
    assert set(contributions.mean().nlargest(2).index) == {"x3", "x9"}
    assert not contributions.to_numpy()[:, :-1][np.isnan(X_test)].any()
    assert_allclose(contributions.sum(axis=1), model.decision_function(X_test), atol=1e-8)


def test_explain_is_invariant_to_units_and_column_order():
    X, y = convert_to_pandas(*make_unbalanced_dataset(p=12))
    X_transformed = 1000 * X.iloc[:, ::-1] - 7
    contributions = [
        QDA(InverseWishart()).fit(features, y).explain(features[:3], "oak", "ash") for features in (X, X_transformed)
    ]
    pd.testing.assert_frame_equal(*contributions, check_like=True, atol=1e-6)


@ignore_convergence_warning
def test_explain_intervals_have_nominal_coverage():
    assert (
        np.mean([run_explanation_trial(LDA(draws=300), 4, seed) for seed in range(25)]) > 0.77
    )  # 3 standard errors for 100 features


def test_explain_labels_columns_and_validates_classes():
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    model = RDA().fit(X := X.rename(columns={"f1": "prior"}), y)
    assert model.explain(X[:1], "oak", "ash").columns[[1, -1]].tolist() == ["prior (feature)", "prior"]
    X_integer_columns = X.set_axis([10, 20, 30, 40], axis=1)
    assert RDA().fit(X_integer_columns, y).explain(X_integer_columns[:1], "oak", "ash").columns.tolist() == [
        10,
        20,
        30,
        40,
        "prior",
    ]
    with pytest.raises(ValueError, match="two different"):
        model.explain(X, "oak", "oak")
    with pytest.raises(ValueError, match="the classes are"):
        model.explain(X, "oak", "yew")
