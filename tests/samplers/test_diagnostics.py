"""Convergence diagnostics agree with ArviZ's."""

import warnings

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

import bayesda
from bayesda.samplers.diagnostics import (
    MAX_R_HAT,
    compute_bulk_ess,
    compute_diagnostics,
    compute_r_hat_limit,
    compute_rank_statistics,
    compute_tail_ess,
)
from tests.datasets import QDA, make_unbalanced_dataset

NO_DIVERGENCES = np.zeros(1)


def make_chains(shape, autocorrelation=0.0, seed=0):
    """Return AR(1) draws (chain, draw, ...) with unit variance."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=1)


@pytest.mark.parametrize("chain_length", [9, 100, 251])
def test_r_hat_and_ess_match_arviz(chain_length):
    draws = make_chains((4, chain_length), 0.7)
    chain_offsets = np.arange(4)[:, None]
    series = np.array([draws, draws.round(), draws + chain_offsets, draws * 3**chain_offsets, np.exp(5 * draws)])
    assert_allclose(compute_rank_statistics(series)[0].max(axis=0), [az.rhat(values) for values in series], rtol=1e-10)
    series = np.concatenate([series, [make_chains((4, chain_length), -0.5), draws > 2]])
    dataset = az.from_dict({"posterior": {"x": np.moveaxis(series, 0, -1)}})
    assert_allclose(compute_bulk_ess(series), az.ess(dataset, method="bulk")["x"], rtol=1e-10)
    assert_allclose(compute_tail_ess(series), az.ess(dataset, method="tail")["x"], rtol=1e-10)


def test_ess_matches_the_slowest_quantity_in_arviz():
    series = make_chains((4, 500, 40))
    series[..., 17] = make_chains((4, 500), 0.9, seed=1)
    dataset, actual = az.from_dict({"posterior": {"x": series}}), compute_diagnostics(series, NO_DIVERGENCES)
    assert actual.min_bulk_ess == pytest.approx(az.ess(dataset, method="bulk")["x"].min())
    assert actual.min_tail_ess == pytest.approx(az.ess(dataset, method="tail")["x"].min())


@pytest.mark.parametrize("defect", [None, "two chains", "variance", "shift", "slow", "correlation", "pi", "divergence"])
def test_from_posterior_warns_when_arviz_does(defect):
    chain_count, chain_length = (2, 200) if defect == "two chains" else (4, 1000)
    shape = (chain_count, chain_length)
    is_last_chain = (np.arange(chain_count) == chain_count - 1)[:, None]
    mu = make_chains((*shape, 2, 2), 0.9 * (defect == "slow"))
    mu[-1] = mu[-1] * (3 if defect == "variance" else 1) + 0.45 * (defect == "shift")
    correlation = (0.5 + 0.05 * make_chains(shape, seed=1)) * (1 - 2 * is_last_chain * (defect == "correlation"))
    sigma = np.where(np.eye(2), 1.0, correlation[..., None, None]) * np.exp(0.1 * make_chains((*shape, 1, 1), seed=2))
    proportion = 0.5 + 0.02 * make_chains(shape, seed=3) + 0.1 * is_last_chain * (defect == "pi")
    diverging = np.zeros(shape, bool)
    diverging[0, 0] = defect == "divergence"
    posterior = {"mu": mu, "Sigma": sigma, "pi": np.stack([proportion, 1 - proportion], axis=-1)}
    trace = az.from_dict({"posterior": posterior, "sample_stats": {"diverging": diverging}})
    with warnings.catch_warnings(record=True, action="always") as records:
        bayesda.from_posterior(trace)
    has_warned = any(record.category is ConvergenceWarning for record in records)
    assert has_warned == az.diagnose(trace, show_diagnostics=False) == (defect not in (None, "two chains"))


def test_r_hat_limit_exceeds_arviz_only_where_independent_draws_do():
    assert compute_r_hat_limit(4, 1000, 10_000) == MAX_R_HAT
    r_hat = compute_diagnostics(make_chains((4, 250, 3000)), NO_DIVERGENCES).r_hat
    assert MAX_R_HAT < r_hat < compute_r_hat_limit(4, 250, 3000) < 1.025


def test_default_fit_passes_arviz_diagnose():
    assert not az.diagnose(QDA().fit(*make_unbalanced_dataset()).idata_, show_diagnostics=False)
