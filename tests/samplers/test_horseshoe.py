"""The Gibbs sweep targets the horseshoe's posterior, as the PyMC model and the generative model define it."""

from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import load_iris, load_wine

from bayesda import LKJ, Horseshoe, InverseWishart, LogNormal
from bayesda.distributions.covariance_potential import Basis
from bayesda.distributions.gaussian import draw_means
from bayesda.kernels import array_operations
from bayesda.priors.horseshoe import HorseshoePrior
from bayesda.priors.lkj import LKJPrior
from bayesda.priors.scales import LogNormalScales
from bayesda.samplers.gibbs import sample_gibbs
from bayesda.statistics.feature_space import StandardizedStatistics
from tests.datasets import (
    LDA,
    QDA,
    compute_z_scores,
    convert_to_pandas,
    ignore_convergence_warning,
    ignore_rare_divergences,
    make_unbalanced_dataset,
)


@pytest.mark.parametrize("p", [1, 3, 4, 11])
def test_array_operations_match_numpy(p):
    rng = np.random.default_rng(p)
    rows, vector = rng.normal(size=(p + 3, p)), rng.normal(size=p)
    inverse, factor, updated = (rows.T @ rows for _ in range(3))
    array_operations.invert_matrix(inverse, np.empty((p, p)))
    array_operations.factorize_cholesky(factor)
    array_operations.add_outer_product(updated, -0.3, vector)
    assert_allclose(inverse, np.linalg.inv(rows.T @ rows), atol=1e-10)
    assert_allclose(factor, np.linalg.cholesky(rows.T @ rows), atol=1e-10)
    assert_allclose(updated, rows.T @ rows - 0.3 * np.outer(vector, vector))


@pytest.mark.slow
@ignore_rare_divergences
def test_default_posterior_matches_nuts_in_all_free_variables():
    """`python -m bayesda` runs the same comparison for LDA."""
    X, y = convert_to_pandas(*make_unbalanced_dataset((7, 12, 9), 3))
    X[["f1", "f2"]] += np.outer(X["f0"], [8, 25])  # creates a principal axis and a nonzero tilt
    gibbs, nuts = QDA(draws=4000).fit(X, y), QDA(sampler="nuts", draws=1500).fit(X, y)
    assert not gibbs.idata_.sample_stats["diverging"].any()
    pymc_model = gibbs.to_pymc()
    assert gibbs.prior_["covariance_prior"].recenter
    assert gibbs.prior_["covariance_prior"].pooling > 0
    assert {"global_scale", "strength"} < {variable.name for variable in pymc_model.free_RVs}
    assert gibbs.idata_.posterior["direction"].values[-1] == "principal axis 1"
    for variable in pymc_model.free_RVs:
        actual, expected = (model.idata_.posterior[variable.name] for model in (gibbs, nuts))
        assert actual.dims[2:] == pymc_model.named_vars_to_dims.get(variable.name, ())
        median, quartile_range = (
            actual.median(("chain", "draw")),
            actual.quantile([0.25, 0.75], ("chain", "draw")).diff("quantile"),
        )
        for transform in (np.arctan, lambda v: np.arctan(v) ** 2):  # the raw tails are too heavy for standard errors
            pair = (
                transform((draws - median) / quartile_range.squeeze("quantile", drop=True))
                for draws in (actual, expected)
            )
            assert np.abs(compute_z_scores(*pair)).max() < 4.5, variable.name
    assert_allclose(nuts.predict_proba(X), gibbs.predict_proba(X), atol=0.025)


@pytest.mark.parametrize(("shared", "is_hierarchical"), [(True, True), (False, True), (False, False)])
def test_horseshoe_passes_simulation_based_calibration(shared, is_hierarchical):
    """The prior does not depend on the data, and the true parameters are drawn from it with SciPy."""
    rng, p, eta, counts = np.random.default_rng(0), 2, 3.0, np.array([5, 8, 3])
    n_groups, directions = 1 if shared else 3, np.array([[1, 0], [0, 1], [0.9, 0.6]])
    means_prior = HorseshoePrior(
        directions=directions,
        scale=0.3,
        is_scale_sampled=is_hierarchical,
        kappa_0=None if is_hierarchical else 6.0,
        tail_df=2.0,
        center_sd=1.5,
    )
    normals = np.array([[0.8, 0.6], [1, 0]])
    basis, basis_matrix = Basis(normals), np.matmul(*(np.eye(p) - 2 * np.outer(normal, normal) for normal in normals))
    scales = LogNormalScales(log_median=np.zeros(p), sigma=0.5, is_estimated=False)
    zeros = np.zeros((n_groups, p, p))
    covariance_prior = LKJPrior(
        eta=eta, is_eta_estimated=False, scales=scales, ridge_fraction=0, ridge=zeros, tilt=zeros[:, 0], basis=basis
    )

    def compute_test_quantities(global_scales, center, scales, variances, mu, sigma):
        mean_difference = mu[..., 1, 0] - mu[..., 2, 0]
        values = (center[..., 1], scales[..., 0], scales[..., 2], variances[..., 1, 0], mu[..., 2, 1], mean_difference)
        values += (global_scales[..., 0], global_scales[..., 1]) if is_hierarchical else ()
        return np.stack([*values, sigma[..., 0, 0, 0], sigma[..., -1, 0, 1]], axis=-1)

    ranks = []
    for seed in range(500):
        wisharts = stats.wishart(p + 2 * eta - 1, np.eye(p)).rvs(3, rng)[:n_groups]
        factor = rng.lognormal(0, 0.5, (n_groups, p)) / np.sqrt(np.einsum("gjj->gj", wisharts))
        sigma = basis_matrix @ (wisharts * factor[:, :, None] * factor[:, None, :]) @ basis_matrix.T
        global_scales = stats.halfcauchy(scale=[0.3, 1]).rvs(2, rng) if is_hierarchical else np.array([0.3, 6**-0.5])
        prior_scales = [global_scales[0], global_scales[0], 1 if is_hierarchical else 0.3]
        center, shift_scales = rng.normal(0, 1.5, p), stats.halfcauchy(scale=prior_scales).rvs(3, rng)
        variances = stats.invgamma(1).rvs((3, 3), rng)
        centers = center + rng.normal(0, shift_scales * np.sqrt(variances)) @ directions
        mu = np.array(
            [rng.multivariate_normal(centers[k], sigma[k % n_groups] * global_scales[1] ** 2) for k in range(3)]
        )
        rows = [rng.multivariate_normal(mu[k], sigma[k % n_groups], n) for k, n in enumerate(counts)]
        xbar = np.array([values.mean(0) for values in rows])
        scatter = np.array([(len(values) - 1) * np.cov(values.T) for values in rows])
        data = StandardizedStatistics(counts.astype(float), xbar, scatter, xbar)

        potential = covariance_prior.build_potential(means_prior.collapse(data, shared=shared))
        trace, _ = sample_gibbs(
            potential, means_prior.build_sampler_model(data), 1, 380, seed, extend=False, show_progress=False
        )
        means = means_prior.read_sampler_trace(trace, data)[1]
        mu_draws = draw_means(means.location, means.kappa, trace.factors, rng)
        sampled_quantities = compute_test_quantities(
            trace.global_scales, trace.center, trace.scales, trace.variances, mu_draws, trace.factors @ trace.factors.mT
        )
        ranks.append(
            (
                sampled_quantities[19::20]
                < compute_test_quantities(global_scales, center, shift_scales, variances, mu, sigma)
            ).sum(0)
        )
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 2, minlength=10)).pvalue > 0.001


@pytest.mark.parametrize("make_model", [LDA, QDA])
@pytest.mark.parametrize("slopes", [[0, 0, 0], [0, 3, 10]], ids=["moderate correlations", "strong correlations"])
def test_importance_sampling_predictive_matches_monte_carlo_average(make_model, slopes):
    (X, y), X_test = make_unbalanced_dataset((9, 14, 7), 3), make_unbalanced_dataset((2, 2, 2), 3, seed=1)[0]
    X, X_test = (values + np.outer(values[:, 0], slopes) for values in (X, X_test))
    model = make_model().fit(X, y)
    assert not model._fit.posterior.base.potential.basis.is_identity
    reference_fit = make_model(draws=40_000, random_state=1).fit(X, y)._fit
    log_density = reference_fit.posterior.draws.compute_log_density(reference_fit.space.embed(X_test))
    expected = logsumexp(log_density, axis=-1)
    errors = np.exp(log_density - expected[..., None]).std(axis=-1) * np.sqrt(4 * log_density.shape[-1])  # ESS S / 4
    ratio = model.log_likelihood_ratio(X_test, 0, 1)
    tolerance = 4 * np.sqrt(ratio["mcse"] ** 2 + errors[0] ** 2 + errors[1] ** 2)
    assert (abs(ratio["log_ratio"] - (expected[0] - expected[1])) < tolerance).all()
    assert np.median(tolerance) < 0.2


@pytest.mark.usefixtures("interpreted")
@ignore_convergence_warning
@pytest.mark.parametrize(
    ("mean_prior", "global_names"), [(Horseshoe(0.3, 4.0), []), (Horseshoe(), ["global_scale", "strength"])]
)
def test_log_prior_matches_pymc_up_to_constant(mean_prior, global_names):
    X, y = make_unbalanced_dataset((7, 12, 9), 3)
    model = LDA(InverseWishart(5.0, 3.0), mean_prior=mean_prior, draws=400).fit(X, y)
    names = ["mu", "Sigma", "center", "shift_scale", "shift_variance", *global_names]
    expected = pm.stats.compute_log_prior(
        model.idata_.isel(draw=slice(5)),
        var_names=names,
        model=model.to_pymc(),
        extend_inferencedata=False,
        progressbar=False,
    )
    actual = model.inference_data(X, y).log_prior.isel(draw=slice(5))
    for name in names:
        total = expected[name].values.reshape(4, 5, -1).sum(axis=-1)
        assert np.ptp(total - actual[name].values) < 1e-6, name


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine])
@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_default_fit_converges_in_all_variables(make_model, load_dataset):
    posterior = make_model().fit(*load_dataset(return_X_y=True)).idata_.posterior
    assert {"global_scale", "strength", "center", "shift_scale", "shift_variance"} < set(posterior.data_vars)
    for name in posterior.data_vars:
        assert az.ess(posterior[name]).min() > 400
        assert az.rhat(posterior[name]).max() < 1.02


def test_horseshoe_shrinks_noise_and_preserves_signal():
    y = np.arange(60) % 2
    X = np.random.default_rng(0).normal(size=(60, 30))
    X[:, 0] += 2 * y
    observed, shrunk = X[y == 1].mean(0) - X[y == 0].mean(0), np.diff(LDA().fit(X, y).means_, axis=0)[0]
    assert shrunk[0] > 0.9 * observed[0]
    assert np.linalg.norm(shrunk[1:]) < 0.7 * np.linalg.norm(observed[1:])


def test_refit_with_resolved_prior_reproduces_posterior():
    X, y = make_unbalanced_dataset()
    model = QDA().fit(X, y)
    assert isinstance(model.prior_["mean_prior"], Horseshoe)
    assert_allclose(QDA(**model.prior_).fit(X, y).means_, model.means_, rtol=1e-6)
    strong_prior = replace(model.prior_["mean_prior"], scale=1e-4, strength=1e4)
    assert (
        np.ptp(
            QDA(LKJ(sd=LogNormal()), mean_prior=strong_prior).fit(*make_unbalanced_dataset(separation=0)).means_[:, 0]
        )
        < 0.02
    )
