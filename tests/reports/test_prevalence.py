"""Class proportions of an unlabeled batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import beta

from bayesda import Jeffreys
from bayesda.reports.prevalence import _find_modes
from benchmarks.questions import run_prevalence_trial
from tests.datasets import LDA, RDA, make_mixed_table, make_unbalanced_dataset


def test_find_modes_matches_scipy_minimize():
    rng = np.random.default_rng(0)
    likelihood, offsets = rng.dirichlet([0.5, 1, 2, 0.05], 60), rng.normal(size=(3, 4))
    weights, prior = rng.exponential(size=(3, 60)), rng.gamma(0.5, size=(3, 4))
    for actual, b, w, a in zip(
        _find_modes(likelihood, offsets, weights, prior, np.full(4, 0.25)), offsets, weights, prior, strict=True
    ):

        def compute_loss(logits, b=b, w=w, a=a):
            return -w @ np.log(likelihood @ (softmax(logits) * np.exp(b))) - a @ np.log(softmax(logits))

        assert_allclose(actual, softmax(minimize(compute_loss, np.zeros(4), tol=1e-10).x), atol=1e-3)


@pytest.mark.parametrize(("n", "rare_count"), [(50, 12), (40_000, 9)])
def test_class_shares_separated_classes_match_beta_posterior(n, rare_count):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    model = LDA(Jeffreys()).fit(rng.normal(size=(200, 2)) + 30 * y[:, None], y)
    batch = rng.normal(size=(n, 2)) + 30 * (np.arange(n) < rare_count)[:, None]
    exact_posterior = beta(rare_count + 1, n - rare_count + 1)
    expected = [exact_posterior.mean(), *exact_posterior.ppf([0.055, 0.945])]
    assert_allclose(
        model.class_shares(batch).loc[1], expected, atol=0.25 * exact_posterior.std()
    )  # 3 MCSE at 1,000 draws
    subject = np.repeat(np.arange(50), 1 + np.arange(50) % 4)
    assert_allclose(model.class_shares(batch[subject], groups=subject), model.class_shares(batch[:50]), atol=1e-4)


def test_class_shares_small_training_set_interval_has_coverage():
    is_covered = [run_prevalence_trial(LDA(Jeffreys()), (20, 20), 2, 1.5, 600, seed)["covered"] for seed in range(60)]
    assert np.mean(is_covered) > 0.77  # three standard errors


def test_class_shares_random_labels_give_wide_intervals():
    rng = np.random.default_rng(0)
    tables = [
        LDA(Jeffreys()).fit(rng.normal(size=(60, 3)), np.arange(60) % 2).class_shares(rng.normal(size=(500, 3)))
        for _ in range(12)
    ]
    assert np.mean([table["upper"] - table["lower"] for table in tables]) > 0.6


def test_class_shares_absent_class_has_zero_lower_bound(make_default):
    (X, y), (X_test, y_test) = (
        make_unbalanced_dataset(separation=3),
        make_unbalanced_dataset((60, 30, 1), separation=3, seed=1),
    )
    table = make_default().fit(X, y).class_shares(X_test[y_test < 2])
    assert table.loc[2, "lower"] == 0
    assert table.loc[0, "lower"] < 2 / 3 < table.loc[0, "upper"]
    assert table["estimate"].sum() == pytest.approx(1)


@pytest.mark.parametrize("model", [RDA(), LDA(Jeffreys())])
def test_predictions_accept_estimated_proportions_as_priors(model):
    X, y = make_mixed_table(200)
    model.fit(X, y)
    original_proba = model.predict_proba(X)
    proportions = model.class_shares(X[y != "ash"])["estimate"]
    assert proportions["ash"] < 0.15
    tilted = original_proba * proportions.to_numpy() / model.priors_
    assert_allclose(model.predict_proba(X, priors=proportions[::-1]), tilted / tilted.sum(axis=1, keepdims=True))
    assert (model.predict(X, priors=proportions) == model.decide(X, priors=proportions)).all()
    assert (model.predict_interval(X[:5], priors=proportions) < model.predict_interval(X[:5])).sel(label="ash").all()
    assert_allclose(model.predict_proba(X), original_proba)
