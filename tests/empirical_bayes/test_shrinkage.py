import numpy as np
import pytest
from scipy import stats
from scipy.special import multigammaln, softmax

from bayesda import InverseWishart
from bayesda.empirical_bayes.shrinkage import estimate_kappa, estimate_shrinkage
from tests.datasets import LDA, make_unbalanced_dataset


@pytest.mark.parametrize(("df", "p"), [(30, 5), (6, 12)])
def test_estimate_shrinkage_matches_quadrature(df, p):
    rows = np.random.default_rng(0).normal(size=(df, p)) @ np.tri(p) / 2
    grid = np.linspace(-8, 14, 2000)

    def compute_log_density(lam):
        prior_df = lam + p + 1
        log_gamma_ratio = multigammaln((prior_df + df) / 2, p) - multigammaln(prior_df / 2, p)
        return (
            log_gamma_ratio
            + prior_df * p / 2 * np.log(lam)
            - (prior_df + df) / 2 * np.linalg.slogdet(lam * np.eye(p) + rows.T @ rows)[1]
        )

    weights = softmax([compute_log_density(np.exp(x)) for x in grid] + stats.norm(np.log(p), 3).logpdf(grid))
    assert np.log(estimate_shrinkage(np.linalg.eigvalsh(rows.T @ rows), df, p)) == pytest.approx(
        weights @ grid, abs=0.01
    )


def fit_standardized_statistics(X, y):
    return LDA(InverseWishart()).fit(X, y)._fit.standardized


def test_estimate_kappa_matches_matrix_t_quadrature():
    """With equal class sizes, the K - 1 contrasts of the means are exactly matrix-t given the scatter."""
    standardized = fit_standardized_statistics(*make_unbalanced_dataset((12, 12, 12), 5, separation=0.3, spread=0))
    kappa, lam = estimate_kappa(standardized, np.zeros(5))
    contrasts = np.linalg.qr(np.c_[np.ones(3), np.eye(3)[:, :2]])[0][:, 1:].T @ standardized.means
    scale, df, grid = standardized.scatter.sum(0) + lam * np.eye(5), lam + 2 + 33, np.linspace(-12, np.log(12) + 8, 600)
    log_likelihood = [
        stats.matrix_t(np.zeros((2, 5)), np.eye(2) * (1 / 12 + np.exp(-x)), scale, df).logpdf(contrasts) for x in grid
    ]
    shrinkage_factor = 1 / (1 + 12 * np.exp(-grid))
    weights = softmax(
        log_likelihood
        + stats.beta(0.5, 0.5).logpdf(shrinkage_factor)
        + np.log(shrinkage_factor * (1 - shrinkage_factor))
    )
    assert np.log(kappa) == pytest.approx(weights @ grid, abs=0.02)
