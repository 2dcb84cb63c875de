"""The potential and the means that are fitted to draws, and the predictive that uses them."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from bayesda import InverseWishart, NormalMeans
from bayesda.posterior.stein_matching import match_conditional_means, match_potential
from tests.datasets import LDA, QDA, add_missing_values, make_unbalanced_dataset

X, y = make_unbalanced_dataset()
MEAN_PRIOR = NormalMeans(4, 0.5)


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_match_potential_recovers_complete_data_posterior(make_model):
    posterior = make_model(mean_prior=MEAN_PRIOR, draws=2000).fit(X, y)._fit.posterior.base
    expected = posterior.potential
    initial = replace(
        expected, det_power=expected.det_power + 20, n_obs=expected.n_obs + 20, scatter=expected.scatter * 2
    )
    actual = match_potential(initial, posterior.draws)
    assert_allclose(actual.n_obs, expected.n_obs, rtol=0.1)
    ratios = np.linalg.eigvals(np.linalg.solve(expected.scatter, actual.scatter))
    assert_allclose(ratios.real, 1, atol=0.15)
    means = match_conditional_means(posterior.draws)
    assert_allclose(means.kappa[0], posterior.means.kappa[0], rtol=0.1)


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_distant_log_ratio_after_missing_cell_matches_quadrature(make_model):
    """Each value of the cell gives a closed form. Its posterior is the predictive of its row given the other rows."""
    model = make_model(InverseWishart(5, 3.0), mean_prior=MEAN_PRIOR, draws=2000)
    X_query = X[:5] + 15 * X.std(axis=0) * np.cos(np.arange(20).reshape(5, 4))

    def compute_log_density(rows, labels, query):
        fit = model.fit(rows, labels)._fit
        log_density = fit.predictive.compute_log_likelihood(fit.space.embed(query), fit.log_pi).log_likelihood
        return log_density - np.log(fit.space.scale).sum()

    grid = np.tile(X[0], (25, 1))
    grid[:, 0] += np.linspace(-6, 6, 25) * X[y == y[0], 0].std()
    log_weights = compute_log_density(X[1:], y[1:], grid)[y[0]]
    log_densities = np.array([compute_log_density(np.vstack([row, X[1:]]), y, X_query) for row in grid])
    expected = logsumexp(log_densities + log_weights[:, None, None], axis=0)
    X_missing = X.copy()
    X_missing[0, 0] = np.nan
    actual = model.fit(X_missing, y).log_likelihood_ratio(X_query, 1, 0)
    assert (abs(actual["log_ratio"] - (expected[1] - expected[0])) < 4 * actual["mcse"] + 0.1).all()


def test_distant_rows_after_missing_cells_have_mcse_like_spread_over_seeds():
    X_missing = add_missing_values(X, 0.1)
    X_query = X[:8] + 8 * X.std(axis=0) * np.cos(np.arange(32).reshape(8, 4))
    X_query[4:, 0] = np.nan
    tables = np.array(
        [QDA(random_state=seed).fit(X_missing, y).log_likelihood_ratio(X_query, 1, 0) for seed in range(10)]
    )
    ratios = tables[..., 0].std(axis=0, ddof=1) / tables[..., 1].mean(axis=0)
    complete_log_ratio, incomplete_log_ratio = np.log(ratios).reshape(2, 4).mean(axis=1)
    assert abs(incomplete_log_ratio) < np.log(2.5)
    assert abs(complete_log_ratio) < np.log(2.5)
