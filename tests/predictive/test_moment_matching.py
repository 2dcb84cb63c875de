"""Tests of the closed-form approximations that replace draws under a concentrated posterior."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from bayesda import LKJ, InverseWishart
from bayesda.predictive.sampled import GaussianPredictive
from tests.datasets import LDA, QDA, add_missing_values, make_unbalanced_dataset, make_wide_dataset


def build_monte_carlo_predictive(fit, **settings):
    settings = replace(fit.posterior.monte_carlo, max_shared_variance=0.0, **settings)
    return GaussianPredictive(replace(fit.posterior.base, monte_carlo=settings))


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_moment_matched_probabilities_match_monte_carlo(make_model, missing_fraction):
    fit = make_model().fit(*make_unbalanced_dataset((160, 300, 200), separation=0.7))._fit
    z = fit.space.embed(
        add_missing_values(make_unbalanced_dataset((100, 100, 100), seed=1, spread=1)[0], missing_fraction)
    )
    actual = fit.predictive.compute_log_likelihood(z, fit.log_pi)
    expected = build_monte_carlo_predictive(fit, probability_tolerance=0.0, class_tolerance=0.0).compute_log_likelihood(
        z, fit.log_pi
    )
    is_approximated = ~actual.error.any(axis=0)
    assert 0.3 < is_approximated.mean() < 1
    proba = [
        softmax(estimate.log_likelihood + fit.log_pi[:, None], axis=0)[:, is_approximated]
        for estimate in (actual, expected)
    ]
    assert_allclose(*proba, atol=3 * fit.posterior.monte_carlo.probability_tolerance)


def test_predictive_small_class_or_precise_score_uses_draws():
    X, y = make_unbalanced_dataset((600, 8))
    fit = LDA().fit(X, y)._fit
    assert not fit.predictive._max_matched_variance
    assert (LDA().fit(*make_unbalanced_dataset((300, 300))).discriminant_scores(X[:5])["mcse"] > 0).all()


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_loo_downdate_matches_psis_and_skips_distant_rows(make_model):
    X, y = make_unbalanced_dataset((400, 500), 3, spread=0, separation=0.5)
    X[0] += 4.5 * X.std(axis=0) * [1, -1, 1]
    model = make_model().fit(X, y)
    result = model.loo(X, y)
    assert result.pointwise["method"][0] != "downdate"
    is_downdated = result.pointwise["method"] == "downdate"
    assert is_downdated.mean() > 0.9
    fit = model._fit
    psis_result = build_monte_carlo_predictive(fit).leave_one_out(fit.space.embed(X), y, np.ones(len(y)), fit.log_pi)
    expected = softmax(psis_result.log_likelihood + fit.log_pi[:, None], axis=0).T
    assert_allclose(result.proba[is_downdated], expected[is_downdated], atol=0.009)
    optimism = [
        np.log(model.predict_proba(X) / loo_proba)[is_downdated, y[is_downdated]].sum()
        for loo_proba in (result.proba.values, expected)
    ]
    assert optimism[0] == pytest.approx(optimism[1], rel=0.25)


def test_default_prior_many_features_is_conjugate():
    assert isinstance(LDA().fit(*make_wide_dataset((100, 100), 81)).prior_["covariance_prior"], InverseWishart)
    assert isinstance(LDA(LKJ(), draws=5)._build_config().apply_default_priors(200, 81).covariance_prior, LKJ)
