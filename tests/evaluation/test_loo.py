import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import bayesda
from bayesda import InverseWishart, Jeffreys, NormalMeans
from tests.datasets import (
    CLOSED_FORM,
    DEFAULTS,
    LDA,
    QDA,
    RDA,
    convert_to_pandas,
    ignore_convergence_warning,
    ignore_duplicate_warning,
    make_unbalanced_dataset,
    make_wide_dataset,
)


def predict_by_refitting(model, X, y, row_indices):
    model = clone(model).set_params(priors=model.priors_)
    return np.vstack([clone(model).fit(np.delete(X, i, 0), np.delete(y, i)).predict_proba(X[[i]]) for i in row_indices])


@pytest.mark.parametrize(
    "settings",
    [
        {"covariance_prior": Jeffreys()},
        {"covariance_prior": InverseWishart()},
        {"covariance_prior": InverseWishart(3.0, 4.0), "mean_prior": NormalMeans(5.0, 0.5)},
    ],
)
@pytest.mark.parametrize("make", [LDA, QDA])
def test_loo_closed_form_equals_refits(make, settings):
    X, y = make_unbalanced_dataset()
    model = make(**settings).fit(X, y)
    result = model.loo(X, y)
    assert_allclose(result.proba[::7], predict_by_refitting(model, X, y, range(0, len(y), 7)), atol=1e-8)
    scores = np.log(result.proba.to_numpy()[np.arange(len(y)), y])
    assert_allclose([result.elpd, result.se], [scores.sum(), scores.std() * np.sqrt(len(y))])


@pytest.mark.parametrize("make", [LDA, QDA])
def test_loo_above_300_rows_equals_refits_with_fixed_prior(make):
    X, y = make_unbalanced_dataset((100, 140, 90), 30, separation=0.3)
    assert set(make(InverseWishart()).fit(X, y).loo(X, y).pointwise["method"]) == {"folds"}  # its centers are learned
    model, rows = make(InverseWishart(), mean_prior=NormalMeans()).fit(X, y), range(0, 330, 15)
    fixed_prior_model = clone(model).set_params(**model.prior_)
    result = model.loo(X, y)
    assert set(result.pointwise["method"]) == {"exact"}
    assert_allclose(result.proba.iloc[rows], predict_by_refitting(fixed_prior_model.fit(X, y), X, y, rows), atol=1e-8)
    # The optimistic bias from estimating the prior on all rows is far below the standard error of the score.
    reestimated_scores = np.log(predict_by_refitting(model, X, y, rows)[np.arange(22), y[rows]])
    assert abs(result.pointwise["log_score"].iloc[rows].mean() - reestimated_scores.mean()) < 0.25 * result.se / 330


@pytest.mark.parametrize("make", [LDA, QDA])
def test_loo_psis_matches_refits_and_refits_outlier(make):
    X, y = make_unbalanced_dataset()
    X[0] += [14, -40, 0, 0]
    model = make().fit(X, y)
    result = model.loo(X, y)
    assert result.pointwise["pareto_k"][0] > 0.7
    assert result.pointwise["method"][0] == "refit"
    assert (result.pointwise["method"] == "psis").mean() > 0.8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bayesda.scoring.probabilities.LARGE_PROBABILITY_ERROR", 1)
        assert_allclose(result.proba[1::4], predict_by_refitting(model, X, y, range(1, len(y), 4)), atol=0.05)


@pytest.mark.parametrize("make", [LDA, QDA])
def test_plugin_loo_equals_refits(make):
    X, y = make_unbalanced_dataset()
    model = make(Jeffreys(), priors=[0.2, 0.5, 0.3]).fit(X, y)
    actual = np.exp(bayesda.evaluate(model, X, y, loo=True, kind="plugin").log_proba)
    for i in range(0, len(y), 11):
        scores = clone(model).fit(np.delete(X, i, 0), np.delete(y, i)).discriminant_scores(X[[i]], "plugin")
        assert_allclose(actual[i], softmax(scores[0]), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "p", "copies"),
    [
        ("lda", 6, 1),
        ("lda", 16, 3),
        ("qda", 6, 1),
        ("rda", 10, 1),
        ("rda", 10, 3),
        ("rda", 2000, 1),
        ("wishart-lda", 2000, 1),
        ("wishart-qda", 2000, 3),
        ("wishart-qda", 60, 1),
        ("jeffreys-lda", 20, 3),
    ],
)
@ignore_duplicate_warning
def test_loo_on_noise_is_no_better_than_chance(name, p, copies):
    errors, losses = [], []
    for seed in range(5):
        X, y = make_wide_dataset((20, 20), p, seed, separation=0)
        X, y = np.tile(X, (copies, 1)), np.tile(y, copies)
        result = (DEFAULTS | CLOSED_FORM)[name]().fit(X, y).loo(X, y)
        errors.append(result.error)
        losses.append(result.log_loss)
    assert np.mean(errors) > 0.5 - 3 * 0.5 / np.sqrt(200)
    assert np.mean(losses) > np.log(2) - 0.02


def test_loo_accepts_only_training_rows_in_any_order(make_kind):
    X, y = make_unbalanced_dataset()
    model, order = make_kind().fit(X, y), np.random.default_rng(0).permutation(len(y))
    assert model.loo(X[order], y[order]).elpd == pytest.approx(model.loo(X, y).elpd, abs=0.3)
    scrambled = X.copy()
    scrambled[y == 0, 1] = X[y == 0, 1][::-1]
    for other in ((X[1:], y[1:]), (X + 0.01, y), (X, y[order]), (scrambled, y)):
        with pytest.raises(ValueError, match="not the training data"):
            model.loo(*other)


def test_loo_weights_equal_repeated_rows():
    X, y = make_unbalanced_dataset()
    weights = np.arange(len(y)) % 3
    repeated = np.repeat(X, weights, axis=0), np.repeat(y, weights)
    assert QDA(Jeffreys()).fit(X, y, weights).loo(X, y, weights).elpd == pytest.approx(
        QDA(Jeffreys()).fit(*repeated).loo(*repeated).elpd
    )


def test_loo_duplicates_do_not_narrow_intervals():
    X, y = make_unbalanced_dataset()
    unweighted, weighted = (LDA(Jeffreys()).fit(X, y, w) for w in (1, 50))
    assert weighted.loo(X, y, 50).se / 50 == pytest.approx(unweighted.loo(X, y).se, rel=0.3)
    widths = [
        np.ptp(m.error_rate(X, y, w).loc["leave-one-out", ["lower", "upper"]])
        for m, w in ((unweighted, 1), (weighted, 50))
    ]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_compare_handles_saturated_scores_and_ranks_models():
    X, y = load_iris(return_X_y=True)
    models = {name: make().fit(X, y) for name, make in DEFAULTS.items()}
    table = bayesda.compare(models, X, y)
    assert table.loc["lda", "elpd"] == pytest.approx(models["lda"].loo(X, y).elpd)
    assert np.isfinite(table[["elpd", "se", "dse", "weight"]].to_numpy(float)).all()
    table = bayesda.compare({"lda": LDA(), "qda": QDA()}, *make_unbalanced_dataset((60, 60), spread=2))
    assert table.index[0] == "qda"
    assert table.loc["lda", "elpd_diff"] < -2 * table.loc["lda", "dse"]


@pytest.mark.parametrize("priors", [None, [0.2, 0.5, 0.3]])
def test_idata_supports_arviz_summary_and_plots(make_kind, priors):
    idata = make_kind(priors=priors).fit(*convert_to_pandas(*make_unbalanced_dataset(p=2))).idata_
    table = az.summary(idata)
    assert table.notna().all().all()
    assert "mu[ash, f1]" in table.index
    assert "mu[ash, f1]" not in az.summary(idata, coords={"label": ["oak"]}, kind="stats").index
    assert idata.posterior["mu"].sel(label="oak", feature="f0").dims == ("chain", "draw")
    assert not az.diagnose(idata, show_diagnostics=False)
    if priors is None:
        for plot in (az.plot_trace, az.plot_rank, az.plot_forest):
            assert plot(idata, var_names=["pi", "corr"]).viz["figure"].item().axes
        plt.close("all")


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@ignore_convergence_warning
def test_inference_data_supports_arviz_diagnostics(make_kind):
    X, y = convert_to_pandas(*make_unbalanced_dataset(p=2))
    model = make_kind(draws=300).fit(X, y)
    tree = model.inference_data(X, y)
    draw, k = tree.posterior.isel(chain=1, draw=5), int(tree.observed_data["y"][3])
    density = stats.multivariate_normal(draw["mu"][k], np.broadcast_to(draw["Sigma"], (3, 2, 2))[k]).logpdf(X.iloc[3])
    assert tree.log_likelihood["y"][1, 5, 3] == pytest.approx(density + np.log(float(draw["pi"][k])))
    worse = LDA(InverseWishart(1e4, 30.0), draws=300).fit(X, y).inference_data(X, y)
    assert az.compare({"worse": worse, "ours": tree}).index[0] == "ours"
    assert np.isfinite(az.loo(tree).elpd)
    sensitivity = az.psense_summary(tree, var_names=["mu", "sd"])
    assert sensitivity[["prior", "likelihood"]].notna().all().all()
    assert_allclose(tree.posterior_predictive["x"].mean(("chain", "draw", "obs")), X.mean(), rtol=0.05)
    has_proper_prior = not isinstance(model, bayesda.BayesianRDA)
    assert ("prior_predictive" in tree) == has_proper_prior
    for group in ["posterior_predictive"] + ["prior_predictive"] * has_proper_prior:
        assert az.plot_ppc_dist(tree, var_names="x", group=group, num_samples=3).viz["figure"].item().axes
    assert az.plot_ppc_pava(tree, var_names="y", data_type="categorical").viz["figure"].item().axes
    plt.close("all")


@ignore_convergence_warning
def test_log_prior_and_prior_draws_match_scipy():
    X, y = make_unbalanced_dataset(p=2)
    tree = (
        LDA(InverseWishart(3.0, [1, 2]), mean_prior=NormalMeans([4, 6], 0.5), draws=300).fit(X, y).inference_data(X, y)
    )
    sigma, mu = tree.posterior["Sigma"].values[0, :9], tree.posterior["mu"].values[0, :9]
    assert (
        np.ptp(tree.log_prior["Sigma"].values[0, :9] - [stats.invwishart(6, np.diag([3, 12])).logpdf(s) for s in sigma])
        < 1e-9
    )
    expected = [stats.multivariate_normal([4, 6], 2 * s).logpdf(m).sum() for m, s in zip(mu, sigma, strict=True)]
    assert np.ptp(tree.log_prior["mu"].values[0, :9] - expected) < 1e-9
    assert stats.kstest(tree.prior["Sigma"].values[..., 1, 1].ravel(), stats.invgamma(2.5, scale=6).cdf).pvalue > 0.001
    tree = LDA(bayesda.LKJ(3, bayesda.LogNormal([1, 2]), 0), draws=300).fit(X, y).inference_data(X, y)
    distribution, draws = stats.beta(3, 3, -1, 2), tree.posterior
    expected = distribution.logpdf(draws["corr"][..., 0]) + stats.lognorm(1, scale=[1, 2]).logpdf(draws["sd"]).sum(-1)
    assert np.ptp(tree.log_prior["Sigma"].values - expected) < 1e-9
    assert stats.kstest(tree.prior["corr"].values.ravel(), distribution.cdf).pvalue > 0.001


def test_rda_loo_uses_folds():
    X, y = make_unbalanced_dataset()
    assert set(RDA().fit(X, y).loo(X, y).pointwise["method"]) == {"folds"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::bayesda.MonteCarloWarning")
def test_loo_too_few_draws_for_psis_uses_folds():
    X, y = make_unbalanced_dataset()
    result = LDA(draws=5).fit(X, y).loo(X, y)
    assert set(result.pointwise["method"]) == {"folds"}
    assert result.log_loss == pytest.approx(LDA().fit(X, y).loo(X, y).log_loss, abs=0.05)


@pytest.mark.parametrize("p", [1, 2, 4])
@ignore_duplicate_warning
def test_compare_counts_duplicates_once(p):
    X, y = make_unbalanced_dataset((15, 20), p)
    models, groups = {"lda": LDA(Jeffreys()), "qda": QDA(Jeffreys())}, np.repeat(np.arange(35), 8)
    table = bayesda.compare(models, X[groups], y[groups])
    scores = []
    for model in models.values():
        fixed_prior_model = clone(model).set_params(priors=clone(model).fit(X[groups], y[groups]).priors_)
        proba = cross_val_predict(
            fixed_prior_model, X[groups], y[groups], groups=groups, cv=LeaveOneGroupOut(), method="predict_proba"
        )
        scores.append(8 * np.log(proba[::8][np.arange(35), y]))
    differences = scores[0] - scores[1]
    assert table["dse"].iloc[1] == pytest.approx(differences.std() * np.sqrt(35))
    assert table["p_worse"].iloc[1] == pytest.approx(stats.norm.cdf(abs(differences.sum()) / table["dse"].iloc[1]))
    assert not table["warning"].any()


def test_error_rate_dominant_weight_gives_wide_interval():
    X, y = make_unbalanced_dataset()
    weights = np.r_[500, np.ones(81), 0]
    model = LDA().fit(X, y, weights)
    assert np.ptp(model.error_rate(X, y, weights).loc["leave-one-out", ["lower", "upper"]]) > 0.3
    assert "pareto_k" in model.loo(X, y, weights).pointwise
