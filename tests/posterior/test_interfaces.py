"""Tests of the interface of every posterior and predictive type. The draws of each posterior are the oracle."""

import inspect
import pickle
from dataclasses import fields, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax

import bayesda
from bayesda import InverseWishart, Jeffreys, StudentT
from bayesda.posterior.base import BasePosterior
from bayesda.posterior.sampled import CustomModelPosterior
from bayesda.predictive.base import Predictive
from bayesda.predictive.construction import build_predictive, make_corrected_draw_scorer, make_log_density_scorer
from bayesda.predictive.custom_model import CustomModelPredictive
from bayesda.reports.summary import _describe_prior, _describe_sampling
from bayesda.scoring.discriminant_scores import select_delta_map
from bayesda.storage.netcdf import load
from tests.datasets import LDA, QDA, RDA, add_missing_values, make_unbalanced_dataset, make_wide_dataset

DENSE = make_unbalanced_dataset((60, 90, 45), 2)
WIDE = make_wide_dataset((12, 16, 9), 230)
INCOMPLETE = add_missing_values(DENSE[0], 0.2), DENSE[1]
CATEGORICAL = pd.DataFrame({"x": DENSE[0][:, 0], "flag": DENSE[0][:, 1] > 5}), DENSE[1]


def fit_without_potential(make_model):
    """Fit a posterior with no potential, as a PyMC prior on the scales gives, without the cost of NUTS."""
    model = make_model().fit(*DENSE)
    posterior = replace(model._fit.posterior, base=replace(model._fit.posterior.base, potential=None))
    model._state.finalized_fit = replace(model._fit, posterior=posterior, predictive=build_predictive(posterior))
    return model


def import_posterior(make_model):
    return bayesda.from_posterior(make_model(InverseWishart()).fit(*DENSE).idata_, *DENSE)


MODELS = {
    "conjugate lda": lambda: LDA(InverseWishart()).fit(*DENSE),
    "conjugate qda": lambda: QDA(Jeffreys()).fit(*DENSE),
    "importance lda": lambda: LDA().fit(*DENSE),
    "importance qda": lambda: QDA().fit(*DENSE),
    "collapsed lda": lambda: fit_without_potential(LDA),
    "collapsed qda": lambda: fit_without_potential(QDA),
    "imported lda": lambda: import_posterior(LDA),
    "imported qda": lambda: import_posterior(QDA),
    "ensemble": lambda: RDA().fit(*DENSE),
    "augmented qda": lambda: QDA().fit(*INCOMPLETE),
    "corrected lda": lambda: LDA(Jeffreys()).fit(*INCOMPLETE),
    "categorical qda": lambda: QDA().fit(*CATEGORICAL),
    "categorical ensemble": lambda: RDA().fit(*CATEGORICAL),
    "student qda": lambda: QDA(likelihood=StudentT()).fit(*DENSE),
    "student em": lambda: LDA(Jeffreys(), likelihood=StudentT()).fit(*DENSE),
    "student imported": lambda: bayesda.from_posterior(LDA(likelihood=StudentT()).fit(*DENSE).idata_, *DENSE),
    "wide conjugate lda": lambda: LDA(InverseWishart(), draws=250).fit(*WIDE),
    "wide conjugate qda": lambda: QDA(InverseWishart(), draws=250).fit(*WIDE),
    "wide ensemble": lambda: RDA(draws=250).fit(*WIDE),
}
GAUSSIAN_DENSITY_MODELS = [name for name in MODELS if not {"ensemble", "wide", "student"} & set(name.split())]
parametrize_all_models = pytest.mark.parametrize("name", MODELS)


@cache
def get_fitted_model(name):
    """Return the model, its fit, and some training rows in the working space with their class indices."""
    model, (X, y) = MODELS[name](), WIDE if "wide" in name else DENSE
    X = CATEGORICAL[0].to_numpy(float) if "categorical" in name else X
    return model, model._fit, model._fit.space.embed(X[::5]), y[::5]


def find_concrete_subclasses(base):
    return {
        cls
        for subclass in base.__subclasses__()
        for cls in (subclass, *find_concrete_subclasses(subclass))
        if not inspect.isabstract(cls)
    }


def test_models_cover_every_posterior_and_predictive_type():
    fits = [get_fitted_model(name)[1] for name in MODELS]
    assert {type(fit.posterior.base) for fit in fits} == find_concrete_subclasses(BasePosterior) - {
        CustomModelPosterior
    }
    assert {type(fit.predictive) for fit in fits} == find_concrete_subclasses(Predictive) - {CustomModelPredictive}


@parametrize_all_models
def test_log_likelihood_is_finite_and_batch_independent(name):
    _, fit, z, _ = get_fitted_model(name)
    estimate = fit.predictive.compute_log_likelihood(z, fit.log_pi)
    assert estimate.log_likelihood.shape == (3, len(z))
    assert np.isfinite(estimate.log_likelihood).all()
    assert (estimate.error is None) == (estimate.probability_error is None) == (fit.posterior.base.run is None)
    single_row_result = fit.predictive.compute_log_likelihood(z[3:4], fit.log_pi).log_likelihood
    assert_allclose(single_row_result[:, 0], estimate.log_likelihood[:, 3], atol=1e-8)


@pytest.mark.parametrize("name", GAUSSIAN_DENSITY_MODELS)
def test_log_likelihood_matches_mean_density_of_draws(name):
    _, fit, z, class_indices = get_fitted_model(name)
    draws = fit.posterior.draws.take(slice(None, None, 4))
    covariances = np.broadcast_to(draws.compute_covariance(), (len(draws), 3, 2, 2))
    log_densities = np.array(
        [
            [stats.multivariate_normal(m, s).logpdf(z) for m, s in zip(*draw, strict=True)]
            for draw in zip(draws.mean, covariances, strict=True)
        ]
    )
    if fit.posterior.categorical_regression is not None:  # a level has a probability, and no Gaussian density
        draw_indices = np.arange(len(fit.pi_draws))[::4]
        log_densities = make_log_density_scorer(fit.posterior, draw_indices, fit.standardized)(z).transpose(2, 0, 1)
    true_class_densities = log_densities[:, class_indices, np.arange(len(z))]
    expected = logsumexp(true_class_densities, axis=0) - np.log(len(true_class_densities))
    estimate = fit.predictive.compute_log_likelihood(z, fit.log_pi, precise=True)
    error = np.hypot(
        np.exp(true_class_densities - expected).std(axis=0) / np.sqrt(len(true_class_densities)),
        0 if estimate.error is None else estimate.error[class_indices, np.arange(len(z))],
    )
    assert (abs(estimate.log_likelihood[class_indices, np.arange(len(z))] - expected) < 5 * error).all()


@parametrize_all_models
def test_draw_score_quantiles_contain_predictive_probability(name):
    _, fit, z, _ = get_fitted_model(name)
    draw_indices = fit.posterior.monte_carlo.order[:1000]
    scores = make_corrected_draw_scorer(fit.posterior, fit.predictive, draw_indices)(z)
    assert scores.shape == (3, len(z), 1000)
    lower, upper = np.quantile(softmax(scores, axis=0), [0.01, 0.99], axis=-1)
    proba = softmax(fit.predictive.compute_log_likelihood(z, np.zeros(3)).log_likelihood, axis=0)
    assert ((lower - 0.01 <= proba) & (proba <= upper + 0.01)).all()


@parametrize_all_models
def test_log_likelihood_incomplete_rows_batch_independent_and_zero_if_empty(name):
    _, fit, _, _ = get_fitted_model(name)
    values = (WIDE if "wide" in name else CATEGORICAL if "categorical" in name else DENSE)[0][:6]
    values = np.array(values, float)
    values[0], values[1:3, ::2], values[3, 1::2] = np.nan, np.nan, np.nan
    batch_result = fit.predictive.compute_log_likelihood(fit.space.embed(values), fit.log_pi).log_likelihood
    single_row_result = [
        fit.predictive.compute_log_likelihood(fit.space.embed(row[None]), fit.log_pi).log_likelihood for row in values
    ]
    assert_allclose(batch_result, np.hstack(single_row_result), atol=1e-7)
    assert_allclose(batch_result[:, 0], 0, atol=1e-7 if "imported" not in name else 0.01)
    assert (fit.predictive.compute_tail_probability(fit.space.embed(values))[:, 0] == 1).all()


@parametrize_all_models
def test_delta_maps_preserve_log_odds(name):
    _, fit, z, _ = get_fitted_model(name)
    log_joint = fit.predictive.compute_log_likelihood(z, fit.log_pi).log_likelihood
    scores = make_corrected_draw_scorer(fit.posterior, fit.predictive, np.arange(fit.posterior.monte_carlo.n_draws))(z)
    for convert_to_delta, values in (
        (select_delta_map(fit), log_joint),
        (select_delta_map(fit, per_draw=True), scores),
    ):
        assert_allclose(log_softmax(convert_to_delta(values, z), axis=0), log_softmax(values, axis=0), atol=1e-7)


@parametrize_all_models
def test_posterior_moments_match_draws(name):
    _, fit, _, _ = get_fitted_model(name)
    posterior, draws = fit.posterior, fit.posterior.draws
    assert draws.mean.shape == (posterior.monte_carlo.n_draws, 3, fit.space.n_axes)
    assert draws.n_groups == (1 if posterior.shared else 3)
    pairs = [
        (draws.mean, posterior.mean_location()),
        (np.linalg.inv(draws.compute_covariance()), posterior.mean_precision()),
    ]
    if "wide" not in name:
        pairs += [
            (draws.compute_covariance(), posterior.mean_covariance()),
            (draws.log_det.T, posterior.mean_log_det()),
        ]
    means = posterior.draw_feature_means(fit.space, posterior.monte_carlo.chain_length // 2)
    pairs.append((means, fit.space.to_features(posterior.mean_location())))
    for values, expected in pairs:
        # The draws are nearly independent, and the largest comparison has 4,000 entries.
        assert (abs(values.mean(axis=0) - expected) <= 5.5 * values.std(axis=0) / np.sqrt(len(values)) + 1e-9).all()
    assert np.linalg.eigvalsh(posterior.typical_covariance()).min() > 0


@parametrize_all_models
def test_tail_probability_decreases_from_one_at_center_to_zero(name):
    _, fit, z, class_indices = get_fitted_model(name)
    centers = fit.posterior.mean_location()
    if fit.ensemble is not None:  # its tail probabilities are of a separate model, with shrunk means
        regression = fit.posterior.categorical_regression
        axes = slice(None) if regression is None else regression.layout.numeric_indices
        centers[:, axes] = fit.ensemble.class_densities.location
    center = centers[class_indices[0]]
    ray = center + np.array([0, 0.5, 1, 2, 100])[:, None] * (z[0] - center)
    tail_probabilities = fit.predictive.compute_tail_probability(ray)[class_indices[0]]
    assert tail_probabilities[0] > 0.99 > (1e-4 if "student" in name else 1e-6) > tail_probabilities[-1]
    assert (np.diff(tail_probabilities) <= 0).all()


@parametrize_all_models
def test_leave_one_out_lowers_true_class_likelihood(name):
    _, fit, z, class_indices = get_fitted_model(name)
    loo_result = fit.predictive.leave_one_out(z, class_indices, np.ones(len(z)), fit.log_pi)
    plan = fit.predictive.plan_leave_one_out(10_000, 10_000)
    if name == "categorical qda":  # its shortcut is used only if the prior cannot be refitted
        plan = fit.predictive.numeric.plan_leave_one_out(10_000, 10_000)
    assert (loo_result.pareto_k is not None) == plan.has_pareto_k
    has_shortcut = plan.shortcut or plan.refit == "exact"  # a closed form with learned centers does not use its own
    assert loo_result.is_reliable.mean() > 0.9 if has_shortcut else not loo_result.is_reliable.any()
    if has_shortcut:
        in_sample = fit.predictive.compute_log_likelihood(z, fit.log_pi, precise=True).log_likelihood
        assert (loo_result.log_likelihood - in_sample)[class_indices, np.arange(len(z))][
            loo_result.is_reliable
        ].mean() < -0.01


@pytest.mark.parametrize("name", [name for name in MODELS if "wide" not in name])
def test_prior_and_sampler_have_descriptions(name):
    _, fit, _, _ = get_fitted_model(name)
    posterior, draw_indices = fit.posterior, np.arange(50)
    assert _describe_prior(fit)
    assert ("chains" in _describe_sampling(fit)) == (posterior.base.run is not None)
    log_prior, draws = (
        posterior.base.compute_log_prior(draw_indices),
        posterior.draw_prior(draw_indices, np.random.default_rng(0)),
    )
    assert set(log_prior) == (
        set()
        if "imported" in name
        else {"mu", "Sigma", *posterior.base.label_hyperparameters(draw_indices, fit.select_numeric().units)}
    )
    assert all(np.isfinite(values).sum() == 50 for values in log_prior.values())
    assert draws is None or draws.factor.shape == posterior.draws.take(draw_indices).factor.shape


@parametrize_all_models
def test_fit_pickle_and_save_round_trip_without_caches(name, tmp_path):
    model, fit, z, _ = get_fitted_model(name)
    expected = fit.predictive.compute_log_likelihood(z, fit.log_pi).log_likelihood
    model.save(tmp_path / "model.nc")
    for copy in (pickle.loads(pickle.dumps(fit)), load(tmp_path / "model.nc").fit):
        assert type(copy.posterior.base) is type(fit.posterior.base)
        assert type(copy.predictive) is type(fit.predictive)
        for record in (copy.posterior, copy.posterior.base, copy.predictive):
            assert set(vars(record)) == {field.name for field in fields(record)}
        assert_array_equal(copy.predictive.compute_log_likelihood(z, fit.log_pi).log_likelihood, expected)
        assert_array_equal(copy.posterior.draws.mean, fit.posterior.draws.mean)


def test_lda_score_mcse_with_categorical_feature_matches_spread_over_seeds():
    X, y = CATEGORICAL[0].assign(x=CATEGORICAL[0]["x"] + 100), CATEGORICAL[1]
    scores = [LDA(draws=1000, random_state=seed).fit(X, y).discriminant_scores(X[:5]) for seed in range(20)]
    ratios = np.std(scores, axis=0, ddof=1) / np.mean([score["mcse"] for score in scores], axis=0)
    assert ((ratios > 0.5) & (ratios < 2)).all()
