"""The default sampler targets the posterior that the PyMC models define."""

import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning

from bayesda import LKJ, InverseWishart, LogNormal, NormalMeans, load
from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.kernels import hmc
from bayesda.samplers.cholesky_hmc import initialize_covariances
from bayesda.samplers.gibbs import sample_gibbs
from models import lda, qda
from tests.datasets import LDA, QDA, compute_z_scores, make_unbalanced_dataset

CENTER, SCALE, KAPPA, ETA = np.array([4.0, 6.0, 2.0]), np.array([2.0, 3.0, 12.0]), 0.7, 3.0
FIXED_PRIORS = {"covariance_prior": LKJ(ETA, LogNormal(SCALE), ridge=0), "mean_prior": NormalMeans(CENTER, KAPPA)}


def evaluate_kernel_potential(potential, group, factor):
    chain = initialize_covariances(potential, potential.approximate_mode_factor(), np.random.default_rng(0))
    point, scratch = chain.points[group], np.zeros((hmc.SCRATCH_MATRIX_COUNT, *factor.shape))
    factor, potential = potential.get_basis().inverse.transform_factors(factor), potential.to_basis()
    point[hmc.FLIPPED] = factor.T[::-1, ::-1]
    point[hmc.WHITENED] = np.tril(np.linalg.solve(factor, np.linalg.cholesky(potential.scatter[group])))
    return hmc.evaluate_potential(point, chain.diagonal_powers[group], chain.coefficients[group], scratch), point[
        hmc.GRADIENT
    ]


@pytest.mark.parametrize(("make_model", "sizes"), [(LDA, (5, 9)), (QDA, (2, 9))])  # the class with two rows has a ridge
@pytest.mark.slow
def test_potential_matches_pymc_up_to_constant_and_jacobian(make_model, sizes):
    model = make_model(
        LKJ(2.5, LogNormal(SCALE, 0.7), 0.3, recenter=True), mean_prior=FIXED_PRIORS["mean_prior"], priors=[0.5, 0.5]
    )
    fit = model.fit(*make_unbalanced_dataset(sizes, 3))._fit
    pymc_model, posterior = model.to_pymc(), fit.posterior.base
    logp = pymc_model.compile_logp(jacobian=False)
    differences = []
    for factors, means in zip(posterior.draws.factor[::500], posterior.draws.mean[::500], strict=True):
        user_factors = (fit.space.scale[:, None] * factors)[0 if make_model is LDA else slice(None)]
        values = {
            pymc_model["Sigma"]: user_factors @ user_factors.mT,
            pymc_model["mu"]: fit.space.center + fit.space.scale * means,
        }
        point = {
            pymc_model.rvs_to_values[v].name: pymc_model.rvs_to_transforms[v].forward(x).eval(mode="FAST_COMPILE")
            for v, x in values.items()
        }
        actual = -sum(
            evaluate_kernel_potential(posterior.potential, g, cholesky_factor)[0]
            for g, cholesky_factor in enumerate(factors)
        )
        actual -= (np.log(np.einsum("gjj->gj", factors)) * [6, 4, 2]).sum()  # right Haar measure against dSigma
        for k, mean in enumerate(means):  # the sampler draws the means from their exact conditional
            cholesky_factor = factors[k % len(factors)]
            location, kappa = posterior.means.location[0, k], posterior.means.kappa[0, k]
            actual += stats.multivariate_normal(location, cholesky_factor @ cholesky_factor.T / kappa).logpdf(mean)
        differences.append(logp(point) - actual)
    assert np.ptp(differences) < 1e-8


def test_gradient_matches_finite_differences():
    posterior = LDA().fit(*make_unbalanced_dataset(p=6))._fit.posterior.base
    cholesky_factor, potential = posterior.draws.factor[0, 0], posterior.potential.to_basis()
    value, gradient = evaluate_kernel_potential(potential, 0, cholesky_factor)
    for i, j in zip(*np.tril_indices(6), strict=True):
        step = np.eye(6)
        step[i, j] += 1e-7
        assert (evaluate_kernel_potential(potential, 0, cholesky_factor @ step)[0] - value) / 1e-7 == pytest.approx(
            gradient[i, j], abs=1e-3
        )


@pytest.mark.parametrize(("make_model", "oracle"), [(LDA, lda), (QDA, qda)])
@pytest.mark.slow
def test_draws_match_nuts_on_row_level_model(make_model, oracle):
    X, y = make_unbalanced_dataset((5, 9), 3)
    with oracle.build(X, y, CENTER, SCALE, KAPPA, ETA):
        expected = pm.sample(2500, chains=4, cores=1, target_accept=0.92, random_seed=0, quiet=True).posterior
    actual = make_model(draws=10_000, **FIXED_PRIORS).fit(X, y).idata_.posterior
    for name, scale in (("mu", SCALE), ("Sigma", np.outer(SCALE, SCALE)), ("pi", 1)):
        for transform in (np.arctan, lambda v: np.arctan(v) ** 2):  # the raw tails are too heavy for standard errors
            assert (
                np.abs(compute_z_scores(transform(actual[name] / scale), transform(expected[name] / scale))).max() < 4.5
            )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("make_model", [LDA, QDA])
@pytest.mark.slow
def test_lkj_passes_simulation_based_calibration(make_model):
    rng, ranks = np.random.default_rng(0), []
    y, group_count = np.repeat([0, 1], [5, 8]), 1 if make_model is LDA else 2
    for seed in range(400):
        wisharts = stats.wishart(3 + 2 * ETA - 1, np.eye(3)).rvs(2, rng)[:group_count]
        factor = rng.lognormal(np.log(SCALE), 1, (group_count, 3)) / np.sqrt(np.einsum("gjj->gj", wisharts))
        sigma = wisharts * factor[:, :, None] * factor[:, None, :]
        mu = np.array([rng.multivariate_normal(CENTER, sigma[k % group_count] / KAPPA) for k in range(2)])
        X = np.array([rng.multivariate_normal(mu[k], sigma[k % group_count]) for k in y])
        posterior = make_model(draws=190, chains=1, random_state=seed, **FIXED_PRIORS).fit(X, y).idata_.posterior
        means, covariances = posterior["mu"].values[0, ::10], posterior["Sigma"].values[0, ::10].reshape(19, -1, 3, 3)

        def compute_test_quantities(m, s):
            return np.stack(
                [m[..., 0, 2], s[..., 0, 0, 0], s[..., -1, 2, 2], s[..., 0, 1, 2], np.linalg.det(s[..., 0, :, :])], -1
            )

        ranks.append((compute_test_quantities(means, covariances) < compute_test_quantities(mu, sigma)).sum(0))
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 2, minlength=10)).pvalue > 0.001


def test_sample_gibbs_without_data_recovers_prior():
    p, eta = 4, 2.0
    nu = p + 2 * eta - 1
    prior = CovariancePotential(
        det_power=np.array([-nu]),
        scatter=1e-12 * np.eye(p)[None],
        n_obs=np.zeros(1),
        variance_power=nu,
        tilt=np.zeros((1, p)),
        log_variance_mean=np.zeros(p),
        log_variance_precision=1 / 4,
    )
    factors = sample_gibbs(prior, None, 4, 20_000, 0, extend=False, show_progress=False)[0].factors[:, 0]
    sd = np.linalg.norm(factors, axis=-1)
    correlation = np.vecdot(factors[:, 1], factors[:, 3]) / sd[:, 1] / sd[:, 3]
    for values, expected in ((correlation**2, 1 / nu), (np.log(sd[:, 0]), 0), (np.log(sd[:, 3]) ** 2, 1)):
        assert abs(values.mean() - expected) < 4 * az.mcse(values.reshape(4, -1))


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine, load_breast_cancer])
@pytest.mark.parametrize("make_model", [LDA, QDA])
@pytest.mark.filterwarnings("ignore:The classes are not Gaussian")
def test_default_fit_converges_without_output(make_model, load_dataset, capfd):
    posterior = make_model().fit(*load_dataset(return_X_y=True)).idata_.posterior
    assert min(float(az.ess(posterior[name]).min()) for name in ("mu", "Sigma")) >= 400
    assert load_dataset is load_breast_cancer or capfd.readouterr() == ("", "")


def test_sampler_more_features_than_rows_extends_chains():
    X, y = load_breast_cancer(return_X_y=True)
    assert float(az.ess(LDA(LKJ()).fit(X[30:50], y[30:50]).idata_.posterior["Sigma"]).min()) >= 400


@pytest.mark.parametrize("make_model", [LDA, QDA])
def test_sampler_nearly_collinear_columns_mixes(make_model):
    X, y = make_unbalanced_dataset((100, 200))
    X = np.c_[X, np.round(X * 0.17, 3)]  # for example call minutes and their rounded cost
    model = make_model().fit(X, y)
    assert float(az.ess(model.idata_.posterior["Sigma"]).min()) >= 400
    assert model.score(X, y) > 0.7


@pytest.mark.parametrize("draws", [3, 40])
def test_fit_too_few_draws_warns_with_advice(draws):
    with pytest.warns(ConvergenceWarning, match="larger value of draws"):
        LDA(draws=draws).fit(*make_unbalanced_dataset())


@pytest.mark.slow
def test_pymc_scale_prior_in_user_units_matches_quadrature(tmp_path):
    """One feature, so that the posterior is a one-dimensional integral. The constant column is dropped."""
    X, y = make_unbalanced_dataset((4, 6), 1)
    X = 50 * X
    with pytest.warns(UserWarning, match="dropped"):
        model = LDA(LKJ(sd=pm.Gamma.dist([1, 9], [1, 0.1]), ridge=0), mean_prior=NormalMeans(200, 0.5)).fit(
            np.c_[np.ones(10), X], y
        )
    grid = np.linspace(10, 300, 600)
    density = stats.gamma(9, scale=10).pdf(grid)
    for k in range(2):
        n = (y == k).sum()
        density *= [stats.multivariate_normal(np.full(n, 200), s**2 * (np.eye(n) + 2)).pdf(X[y == k, 0]) for s in grid]
    draws = model.idata_.posterior["sd"]
    assert abs(float(draws.mean()) - grid @ density / density.sum()) < 4 * az.mcse(draws).item()
    prior = model.inference_data(np.c_[np.ones(10), X], y).prior["sd"]
    assert float(prior.mean()) == pytest.approx(90, abs=4 * 30 / np.sqrt(prior.size))
    model.save(tmp_path / "model.nc")
    for copy in (pickle.loads(pickle.dumps(model)), loaded := load(tmp_path / "model.nc")):
        assert (copy.predict_proba([[1, 300]]) == model.predict_proba([[1, 300]])).all()
    with pytest.raises(ValueError, match="only the name of its PyMC prior"):
        loaded.to_pymc()


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
@pytest.mark.slow
def test_to_pymc_samples_prior_with_named_dimensions():
    model = QDA(**FIXED_PRIORS).fit(*make_unbalanced_dataset((5, 9), 3))
    prior = pm.sample_prior_predictive(2000, model=model.to_pymc(), random_seed=0).prior
    assert prior["Sigma"].dims == ("chain", "draw", "class", "feature", "feature_bis")
    sigma = prior["Sigma"].values[0, :, 1]
    assert stats.kstest(np.log(sigma[:, 2, 2]) / 2, stats.norm(np.log(SCALE[2])).cdf).pvalue > 0.001
    correlation = sigma[:, 0, 2] / np.sqrt(sigma[:, 0, 0] * sigma[:, 2, 2])
    assert stats.kstest(correlation, stats.beta(ETA + 0.5, ETA + 0.5, -1, 2).cdf).pvalue > 0.001


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
@pytest.mark.slow
def test_inverse_wishart_pymc_model_matches_closed_form():
    X, y = make_unbalanced_dataset((6, 9), 3)
    exact = LDA(InverseWishart(4.0, SCALE)).fit(X, y)
    sampled = LDA(InverseWishart(4.0, SCALE), sampler="nuts").fit(X, y)
    for name in ("mu", "sd", "corr"):
        assert np.abs(compute_z_scores(exact.idata_.posterior[name], sampled.idata_.posterior[name])).max() < 4.5
    assert_allclose(sampled.predict_proba(X), exact.predict_proba(X), atol=0.015)
    with pytest.warns(ConvergenceWarning, match="larger value of draws"):
        sampled.set_params(draws=20).fit(X, y)
    prior = pm.sample_prior_predictive(2000, model=exact.to_pymc(), random_seed=0).prior["Sigma"].values[0]
    for j in (0, 2):
        assert stats.kstest(prior[:, j, j], stats.invgamma(3, scale=2 * SCALE[j] ** 2).cdf).pvalue > 0.001
