"""Tests of the compiled kernels of BayesianRDA, and its fast paths for large covariances, against NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import yeojohnson

from bayesda import plan
from bayesda.ensemble import candidates
from bayesda.ensemble.yeo_johnson import YeoJohnson
from bayesda.kernels.ensemble_scores import compute_mixture_probabilities
from tests.datasets import RDA, make_unbalanced_dataset, make_wide_dataset


def test_mixture_probabilities_match_scipy_at_all_scales():
    scores = np.random.default_rng(0).normal(size=(3, 4, 700)) * np.geomspace(1e-3, 100, 700)
    weights = np.array([0.2, 0.7, 0.1])
    expected = np.tensordot(weights, softmax(scores, axis=1), 1)
    assert_allclose(compute_mixture_probabilities(scores, weights, False), expected, rtol=1e-12)
    assert_allclose(compute_mixture_probabilities(scores, weights, True), np.log(expected), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(("n", "p"), [(1, 3), (1000, 7), (5, 300)])
def test_yeo_johnson_transform_matches_scipy_and_preserves_nan(n, p):
    z, skew = np.random.default_rng(0).standard_cauchy((n, p)), np.linspace(-1.4, 1.4, p)
    expected = np.column_stack(
        [yeojohnson((column - 1) / 2, 1 + power) for column, power in zip(z.T, skew, strict=True)]
    )
    z[0, 1] = expected[0, 1] = np.nan
    actual = YeoJohnson(np.ones(p), np.full(p, 2.0), skew).transform(z, 3.0, 5.0)
    assert_allclose(actual, (expected - 3) / 5, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("p", [1, 4, 5, 11, 70])
def test_ensemble_log_likelihood_matches_member_formulas(p):
    X, y = make_unbalanced_dataset(p=p)
    fit = RDA().fit(np.exp(X / X.std(axis=0)), y)._fit
    ensemble = replace(fit.ensemble, outlier_bounds=None)  # the rule for outlying cells has its own tests
    z = np.random.default_rng(0).normal(size=(700, p)) * np.geomspace(0.1, 1e6, 700)[:, None]
    terms = []
    for member in ensemble.members:
        log_density = member.predictive.compute_log_density(ensemble._compute_features(z)[member.is_transformed])
        scores = member.inverse_temperature * log_density + member.intercept[:, None]
        terms.append(np.log(member.weight) + scores - logsumexp(scores, axis=0))
    actual = ensemble.compute_log_likelihood(z, fit.log_pi).log_likelihood + ensemble.log_training_proportions[:, None]
    assert_allclose(actual, logsumexp(terms, axis=0), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dataset", [make_unbalanced_dataset((90, 60, 70), 110), make_wide_dataset((60, 70), 300)])
def test_candidate_densities_cholesky_matches_eigendecomposition(dataset, monkeypatch):
    fit = RDA().fit(*dataset)._fit
    models, z = candidates.CandidateModels.fit(fit.standardized), fit.space.embed(dataset[0][:9] + 0.1)
    cholesky_densities = models.compute_log_densities(z)
    monkeypatch.setattr(candidates, "_MAX_EIGENDECOMPOSITION_AXES", 1000)
    assert_allclose(cholesky_densities, models.compute_log_densities(z), rtol=1e-8)


def test_rda_fold_subset_has_similar_log_loss(monkeypatch):
    (X, y), (X_test, y_test) = (
        make_unbalanced_dataset((400, 350, 300), 12),
        make_unbalanced_dataset((900, 800, 700), 12, seed=1),
    )

    def compute_losses():
        return -RDA().fit(X, y).predict_log_proba(X_test)[np.arange(len(X_test)), y_test]

    all_fold_losses = compute_losses()
    monkeypatch.setattr(plan, "_MAX_FOLD_FLOPS", 0)
    assert 0 < abs((compute_losses() - all_fold_losses).mean()) < 0.01


def test_yeo_johnson_estimate_many_features_requires_significant_skew():
    z, class_indices = np.random.default_rng(0).normal(size=(900, 600)), np.arange(900) % 3
    assert YeoJohnson.estimate(z, class_indices, np.ones(900)) is None
    z[:, 7] = np.exp(z[:, 7] / 3)
    assert YeoJohnson.estimate(z, class_indices, np.ones(900)).skew[7] < -0.2


def test_ensemble_with_nonconjugate_member_mixes_its_probabilities():
    class LaplacePredictive:
        def compute_log_density(self, z):
            return -abs(z - fit.posterior.mean_location()[:, None]).sum(axis=-1)

    fit = RDA().fit(*make_unbalanced_dataset(p=3))._fit
    z, members = np.random.default_rng(0).normal(size=(20, 3)), fit.ensemble.members
    added = replace(members[0], weight=0.5, predictive=LaplacePredictive(), is_transformed=False)
    extended = replace(
        fit.ensemble, members=(*(replace(member, weight=member.weight / 2) for member in members), added)
    )
    original, actual = (
        np.exp(
            ensemble.compute_log_likelihood(z, fit.log_pi).log_likelihood + ensemble.log_training_proportions[:, None]
        )
        for ensemble in (fit.ensemble, extended)
    )
    added_scores = added.inverse_temperature * added.predictive.compute_log_density(z) + added.intercept[:, None]
    assert_allclose(actual, (original + softmax(added_scores, axis=0)) / 2, rtol=1e-9)
