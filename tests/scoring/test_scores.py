import tracemalloc

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_wine

from bayesda import LKJ, InverseWishart, Jeffreys, LogNormal, MonteCarloWarning, NormalMeans
from tests.datasets import LDA, QDA, RDA, make_unbalanced_dataset, make_wide_dataset


def compute_textbook_scores(X, means, covariances, pi, linear):
    scores = []
    for mean, covariance, proportion in zip(means, covariances, pi, strict=True):
        if linear:
            slope = np.linalg.solve(covariance, mean)
            scores.append(X @ slope - mean @ slope / 2 + np.log(proportion))
        else:
            scores.append(
                stats.multivariate_normal(mean, covariance).logpdf(X)
                + len(mean) * np.log(2 * np.pi) / 2
                + np.log(proportion)
            )
    return np.transpose(scores)


@pytest.mark.parametrize("make", [LDA, QDA])
def test_plugin_and_draw_scores_match_textbook_formula(make):
    X, y = make_unbalanced_dataset()
    model, counts = make().fit(X, y), np.bincount(y)
    covariances = np.array([np.cov(X[y == k].T) for k in range(3)])
    if make is LDA:
        covariances[:] = np.tensordot(counts - 1, covariances, 1) / (len(y) - 3)
    expected = compute_textbook_scores(
        X, [X[y == k].mean(0) for k in range(3)], covariances, counts / len(y), make is LDA
    )
    assert_allclose(model.discriminant_scores(X, "plugin"), expected, rtol=1e-10)
    draw, scores = model.idata_.posterior.isel(chain=2, draw=17), model.discriminant_scores(X, "draws")
    expected = compute_textbook_scores(
        X, draw["mu"].values, np.broadcast_to(draw["Sigma"], (3, 4, 4)), draw["pi"].values, make is LDA
    )
    assert scores.dims == ("chain", "draw", "obs", "label")
    assert_allclose(scores[2, 17], expected, rtol=1e-9)


@pytest.mark.parametrize("prior", [LKJ(), Jeffreys()])
@pytest.mark.parametrize("make", [LDA, QDA])
def test_predictive_scores_converge_to_plugin_scores(make, prior):
    X_test, differences = make_unbalanced_dataset(seed=1)[0], []
    for n in (20, 2000, 200_000):
        model = make(prior).fit(*make_unbalanced_dataset((n, 2 * n, n)))
        scores = model.discriminant_scores(X_test)
        differences.append(float(abs(scores - model.discriminant_scores(X_test, "plugin")).max()))
    assert differences[0] > 10 * differences[1] > 100 * (differences[2] - 3 * np.max(scores.coords.get("mcse", 0)))
    assert differences[2] < 0.02


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")
@pytest.mark.parametrize("eta", [2.0, 30.0])
@pytest.mark.parametrize("make", [LDA, QDA])
def test_predictive_matches_brute_force_integration(make, eta):
    """Two features: integrate the joint density of the rows over a grid of (sd1, sd2, correlation)."""
    X, y = make_unbalanced_dataset((4, 7), 2)
    center, median, kappa = np.array([4.0, 6.0]), np.array([1.5, 4.0]), 0.5
    model = make(LKJ(eta, LogNormal(median), ridge=0), mean_prior=NormalMeans(center, kappa), priors=[0.3, 0.7]).fit(
        X, y
    )
    a, b, r = (grid.ravel() for grid in np.meshgrid(*[np.linspace(-4, 5, 70)] * 2, np.tanh(np.linspace(-5, 5, 70))))
    log_prior = -(a**2 + b**2) / 2 + eta * np.log1p(-(r**2))
    sd1, sd2 = median[0] * np.exp(a), median[1] * np.exp(b)

    def compute_log_marginal(rows):
        row_covariance = np.eye(len(rows)) + 1 / kappa  # the rows of a class are matrix normal
        s = (rows - center).T @ np.linalg.solve(row_covariance, rows - center)
        trace = (s[0, 0] / sd1**2 - 2 * r * s[0, 1] / sd1 / sd2 + s[1, 1] / sd2**2) / (1 - r**2)
        return (
            -len(rows) * np.log(2 * np.pi * sd1 * sd2 * np.sqrt(1 - r**2))
            - np.linalg.slogdet(row_covariance)[1]
            - trace / 2
        )

    X_test, expected = np.array([[5, 5], [7, 2], [0, 20], [40, -60.0]]), np.empty((4, 2))
    for k in range(2):
        log_weights = log_prior + (compute_log_marginal(X[y != k]) if make is LDA else 0)
        for i, row in enumerate(X_test):
            expected[i, k] = logsumexp(log_weights + compute_log_marginal(np.r_[X[y == k], [row]])) - logsumexp(
                log_weights + compute_log_marginal(X[y == k])
            )
    ratio = model.log_likelihood_ratio(X_test, 0, 1)
    assert (abs(ratio["log_ratio"] - (expected[:, 0] - expected[:, 1])) < 4 * ratio["mcse"] + 0.01).all()
    assert (ratio["mcse"] < [0.05, 0.05, 0.05, 0.3]).all()
    assert_allclose(model.predict_proba(X_test[:3]), softmax(expected + np.log([0.3, 0.7]), axis=1)[:3], atol=0.012)
    if make is QDA:
        scores = model.discriminant_scores(X_test)  # the last row is 20 sd from a class of four
        assert (abs(scores - expected - np.log([0.3, 0.7]) - np.log(2 * np.pi)) < 4 * scores["mcse"] + 0.02).all()


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")
@pytest.mark.parametrize("distance", [0.5, 5])
@pytest.mark.parametrize("make", [LDA, QDA])
def test_mcse_matches_sd_across_seeds(make, distance):
    X, y = make_unbalanced_dataset((4, 30), 6)
    X_test = X[:12] + distance * X.std(0) * np.random.default_rng(0).normal(size=(12, 6))
    runs = [make(random_state=seed).fit(X, y).discriminant_scores(X_test) for seed in range(10)]
    ratio = np.std(runs, axis=0, ddof=1) / np.sqrt(np.mean([run["mcse"] ** 2 for run in runs], axis=0))
    assert 0.6 < np.median(ratio) < 1.5
    assert ratio.max() < 2.2


@pytest.mark.parametrize("make", [LDA, QDA])
def test_predict_proba_screening_error_is_negligible(make):
    X, y = load_wine(return_X_y=True)
    model, rng = make().fit(X[::2], y[::2]), np.random.default_rng(0)
    X_test = X[rng.integers(178, size=500)] + rng.normal(size=(500, 13)) * X.std(0) * 0.3
    screened, full = model.predict_proba(X_test), softmax(model.discriminant_scores(X_test), axis=1)
    assert_allclose(screened, full, atol=0.015)
    assert full[screened < 1e-4].max() < 1e-3


def test_predict_proba_large_monte_carlo_error_warns():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(MonteCarloWarning, match="^(?!.*InverseWishart).*BayesianRDA"):
        QDA(LKJ(ridge=1e-3)).fit(X[35:60], y[35:60]).predict_proba(X)


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")  # for the row a billion times too large
def test_predict_log_proba_is_batch_invariant_and_finite_for_outliers(make_any):
    X, y = make_unbalanced_dataset()
    model = make_any().fit(X, y)
    X_large = np.r_[X[:1] * 1e9, model.means_, np.tile(X, (160, 1))]
    batch_log_proba = model.predict_log_proba(X_large)
    assert np.isfinite(batch_log_proba).all()
    assert_allclose(batch_log_proba[-3:], np.vstack([model.predict_log_proba(row[None]) for row in X[-3:]]), atol=1e-9)


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning", "ignore:Some values lie so far")
@pytest.mark.parametrize("prior", [LKJ(20, LogNormal([2, 3, 12]), recenter=False), InverseWishart(4.0, [2, 3, 12])])
@pytest.mark.parametrize("make", [LDA, QDA])
def test_predict_interval_matches_refit_with_row_in_each_class(make, prior):
    """Compare interval bounds by the fraction of the refits' draws below each bound."""
    X, y = make_unbalanced_dataset((6, 12, 9), 3)
    model = make(prior, mean_prior=NormalMeans([4, 6, 2], 0.7)).fit(X, y)
    for row in np.array([[5, 7, 0], [12, -9, 60], [-30, 60, 200.0]]):
        proba, bounds = model.predict_proba([row])[0], model.predict_interval([row], 0.8).values[0]
        fraction_below = np.zeros((3, 2))
        for k in range(3):
            refit = clone(model).set_params(random_state=1).fit(np.r_[X, [row]], np.r_[y, k])
            proba_draws = softmax(refit.discriminant_scores([row], "draws").values.reshape(-1, 3), axis=1)
            fraction_below += proba[k] * (proba_draws[..., None] < bounds).mean(axis=0)
        is_unsaturated = (bounds > 1e-12) & (bounds < 1 - 1e-12)
        assert np.abs(fraction_below - [0.1, 0.9])[is_unsaturated].max(initial=0) < 0.055


@pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")
@pytest.mark.parametrize(
    "problem",
    [
        make_unbalanced_dataset,
        lambda seed=0: make_wide_dataset((12, 9), 230, seed, 0.2),
        lambda seed=0: make_wide_dataset([3] * 10, 3, seed, 2),
    ],
    ids=["narrow", "wide", "many small classes"],
)
def test_predict_proba_equals_mean_of_interval_draws(make_default, problem, request):
    """Half of the test rows are outliers."""
    if request.node.callspec.id == "lda-many small classes":
        reason = "An extreme outlier moves the horseshoe's scales beyond the draws, so its probabilities are noisy."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=False))
    (X, y), X_test = problem(), problem(seed=1)[0][::2]
    X_test[::2] += 6 * X.std(0) * np.random.default_rng(0).normal(size=X_test[::2].shape)
    model = make_default(draws=1000).fit(X, y)
    fit, proba, bounds = model._fit, model.predict_proba(X_test), model.predict_interval(X_test).values
    assert np.maximum(bounds[..., 0] - proba, proba - bounds[..., 1]).max() < 0.07
    scores = fit.predictive.make_conditional_scorer(np.log(fit.pi_draws), fit.log_pi, 4000)(fit.space.embed(X_test))
    error = fit.predictive.compute_log_likelihood(fit.space.embed(X_test), fit.log_pi).probability_error
    differences = np.abs(softmax(scores, axis=0).mean(axis=-1).T - proba).max(axis=1)
    assert (differences < 0.04 + (0 if error is None else 3 * error)).all()


def test_predict_proba_memory_is_independent_of_row_count(make_kind):
    X, y = make_unbalanced_dataset(p=8, separation=3)
    model, peaks = make_kind().fit(X, y), []
    for repeat_count in (600, 2400):
        X_large = np.tile(X, (repeat_count, 1))
        tracemalloc.start()
        result_bytes = model.predict_proba(X_large).nbytes
        peaks.append(tracemalloc.get_traced_memory()[1] - result_bytes)
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] + 5e6


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_plugin_singular_covariance_error_names_cause():
    X, y = make_unbalanced_dataset()
    with pytest.raises(ValueError, match="class 1 is singular: column 'x4' is constant"):
        QDA().fit(np.c_[X, np.sin(X[:, 0]) * (y != 1)], y).discriminant_scores(np.c_[X, y], "plugin")
    with pytest.raises(ValueError, match="class 2 is singular: column 'x4' is a linear combination"):
        QDA().fit(np.c_[X, X[:, 0] + np.sin(X[:, 1]) * (y != 2)], y).discriminant_scores(np.c_[X, y], "plugin")
    with pytest.raises(ValueError, match="pooled covariance is singular: 9 features need at least 11"):
        LDA().fit(*(small := make_unbalanced_dataset((4, 4), 9))).discriminant_scores(small[0], "plugin")


def test_rda_scores_are_log_probabilities():
    X, y = make_unbalanced_dataset()
    model = RDA().fit(X, y)
    assert_allclose(model.discriminant_scores(X), model.predict_log_proba(X), atol=1e-12)
    for kind in ("plugin", "draws"):
        assert_allclose(np.exp(model.discriminant_scores(X, kind)).sum("label"), 1)


def test_score_draws_support_arviz_summary(make_kind):
    X, y = make_unbalanced_dataset()
    scores = make_kind().fit(X, y).discriminant_scores(X[:2], "draws")
    assert_allclose(az.summary(scores)["mean"], scores.mean(("chain", "draw")).values.ravel())
    assert len(az.summary(scores.isel(obs=0))) == 3
    assert (scores - scores.max("label")).sel(label=1).dims == ("chain", "draw", "obs")
