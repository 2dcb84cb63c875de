"""The posterior given rows with missing values is that of the observed cells."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import log_loss

from bayesda import DataWarning, InverseWishart, Jeffreys, NormalMeans, plan
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    add_missing_values,
    compute_z_scores,
    ignore_convergence_warning,
    ignore_rare_divergences,
    make_mixed_table,
    make_unbalanced_dataset,
)

X, y = make_unbalanced_dataset((14, 20, 10), 3)
X_MISSING = add_missing_values(X, 0.25)


@pytest.mark.slow
@ignore_rare_divergences
def test_default_posterior_missing_values_matches_nuts():
    rows = X_MISSING.copy()
    rows[y == 2, 1] = np.nan
    gibbs, nuts = QDA(draws=6000).fit(rows, y), QDA(sampler="nuts", draws=5000).fit(rows, y)
    assert not gibbs.idata_.sample_stats["diverging"].any()
    for name in ("mu", "Sigma", "center", "shift_scale"):
        actual, expected = (model.idata_.posterior[name] for model in (gibbs, nuts))
        median, quartile_range = (
            actual.median(("chain", "draw")),
            actual.quantile([0.25, 0.75], ("chain", "draw")).diff("quantile"),
        )
        for transform in (np.arctan, lambda v: np.arctan(v) ** 2):  # the raw tails are too heavy for standard errors
            pair = (
                transform((draws - median) / quartile_range.squeeze("quantile", drop=True))
                for draws in (actual, expected)
            )
            assert np.abs(compute_z_scores(*pair)).max() < 4.5, name


def test_normal_inverse_wishart_posterior_matches_importance_sampling():
    """Draws from the exact posterior of the complete rows are weighted by the other rows' observed cells."""
    priors = {"covariance_prior": InverseWishart(4, 3.0), "mean_prior": NormalMeans(5, 0.5)}
    rows = add_missing_values(X, 0.06)
    is_complete = ~np.isnan(rows).any(axis=1)
    proposal = LDA(**priors, draws=10_000).fit(rows[is_complete], y[is_complete]).idata_.posterior
    mu, sigma = proposal["mu"].values.reshape(-1, 3, 3), proposal["Sigma"].values.reshape(-1, 3, 3)
    log_weights = np.zeros(len(mu))
    for row, k in zip(rows[~is_complete], y[~is_complete], strict=True):
        is_observed = ~np.isnan(row)
        observed_sigma, offset = sigma[:, is_observed][:, :, is_observed], row[is_observed] - mu[:, k, is_observed]
        log_weights -= (
            np.linalg.slogdet(observed_sigma)[1]
            + np.vecdot(offset, np.linalg.solve(observed_sigma, offset[..., None])[..., 0])
        ) / 2
    weights = np.exp(log_weights - log_weights.max())
    relative_error = np.sqrt((weights**2).sum() / weights.sum() ** 2 + 1 / 10_000)
    actual = LDA(**priors, draws=4000).fit(rows, y).idata_.posterior
    for name, draws in (("mu", mu), ("Sigma", sigma)):
        mean = np.average(draws, axis=0, weights=weights)
        sd = np.sqrt(np.average((draws - mean) ** 2, axis=0, weights=weights))
        assert (abs(actual[name].mean(("chain", "draw")) - mean) < 4.5 * relative_error * sd).all()
        assert_allclose(actual[name].std(("chain", "draw")), sd, rtol=5 * relative_error)


@pytest.mark.usefixtures("interpreted")
def test_to_pymc_missing_values_has_marginal_density():
    model = LDA(draws=1000).fit(X_MISSING, y)
    with model.to_pymc(X_MISSING, y):
        short_trace = model.idata_.isel(draw=slice(5), missing_dims="ignore")
        pointwise = pm.compute_log_likelihood(short_trace, progressbar=False).log_likelihood["x"].values[0, 0]
    draw = model.idata_.posterior.isel(chain=0, draw=0)
    for row, k, actual in zip(X_MISSING, y, pointwise, strict=True):
        if (is_observed := ~np.isnan(row)).any():
            distribution = stats.multivariate_normal(
                draw["mu"].values[k, is_observed], draw["Sigma"].values[np.ix_(is_observed, is_observed)]
            )
            assert actual == pytest.approx(distribution.logpdf(row[is_observed]))
    with pytest.raises(ValueError, match=r"to_pymc\(X, y\)"):
        model.to_pymc()


@pytest.mark.usefixtures("interpreted")
@ignore_convergence_warning
def test_to_pymc_missing_values_with_categories_has_sampler_likelihood():
    """Both impute with the level proportions of the sample, so they give the mean of `mass` the same posterior."""
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    site = rng.permutation(200) < 100
    site[:20] = labels[:20]  # an excess in one class, which the level probabilities shrink
    mass = np.where(np.arange(200) < 160, np.nan, rng.normal(size=200) + 2 * site)
    table = pd.DataFrame({"mass": mass, "site": site})
    model = LDA(InverseWishart(1e4, 1.4), mean_prior=NormalMeans(0, 1e-3)).fit(table, labels)
    graph = model.to_pymc(table, labels)
    compute_outputs = graph.compile_fn(
        [graph.logp(), *graph.replace_rvs_by_values([graph["mu_numbers"]])],
        inputs=graph.value_vars,
        mode="FAST_COMPILE",
    )
    start = graph.initial_point()
    (name,) = (name for name in start if name.startswith("mu"))
    log_densities, means = zip(
        *(compute_outputs(start | {name: start[name] + [[0], [t]]}) for t in (-1, 0, 1)), strict=True
    )
    curvature, slope, _ = np.polyfit(np.array(means)[:, 1, 0], log_densities, 2)
    draws = model._fit.posterior.base.draws.mean[:, 1, 0] * model._fit.space.scale[0] + model._fit.space.center[0]
    assert draws.mean() == pytest.approx(-slope / (2 * curvature), abs=5 * draws.std() / np.sqrt(len(draws)))


def count_covering_intervals(make_model, run_count):
    """Count the runs whose 89% interval covers a class mean, in a column whose missingness depends on a category."""
    covered_count = 0
    for seed in range(run_count):
        rng, labels = np.random.default_rng(seed), np.arange(120) % 2
        site = rng.random(120) < 0.5
        mass = rng.normal(size=120) + 1.5 * site + 2 * labels
        mass[rng.random(120) < np.where(site, 0.85, 0.3)] = np.nan
        table = pd.DataFrame({"mass": mass, "site": site, "other": rng.normal(size=120)})
        model = make_model().set_params(draws=500, random_state=seed)
        mu = model.fit(table, labels).idata_.posterior["mu"].sel(feature="mass", label=1)
        covered_count += np.quantile(mu, 0.055) < 2.75 < np.quantile(mu, 0.945)
    return covered_count


@pytest.mark.parametrize("make_model", [LDA, lambda: LDA(Jeffreys()), RDA])
@ignore_convergence_warning
def test_mean_interval_with_missingness_by_category_covers_more_than_observed_cells(make_model):
    """The interval from the observed cells alone covers 25%, and passes with probability under 3e-4."""
    assert count_covering_intervals(make_model, 30) > stats.binom.isf(3e-4, 30, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [LDA, lambda: LDA(Jeffreys()), RDA])
@ignore_convergence_warning
def test_mean_interval_with_missingness_by_category_has_nominal_coverage(make_model):
    assert count_covering_intervals(make_model, 150) >= stats.binom.ppf(1e-4, 150, 0.89)


def test_em_with_variance_correction_approximates_sampler(monkeypatch):
    rows, labels = make_unbalanced_dataset((150, 200, 120), 3)
    rows = add_missing_values(rows, np.array([0.1, 0.6, 0.3]))
    exact = LDA(draws=5000).fit(rows, labels).idata_.posterior["mu"]
    monkeypatch.setattr(plan, "MAX_SWEEP_COST", 0)
    approximate = LDA(draws=5000).fit(rows, labels).idata_.posterior["mu"]
    sd = exact.std(("chain", "draw"))
    assert (abs(approximate.mean(("chain", "draw")) - exact.mean(("chain", "draw"))) < 0.35 * sd).all()
    assert_allclose(approximate.std(("chain", "draw")), sd, rtol=0.15)


def test_fit_no_complete_rows_and_unmeasured_column_keeps_accuracy(make_default):
    rows, labels = make_unbalanced_dataset((60, 70, 50), separation=2.5)
    X_missing = rows.copy()
    X_missing[np.arange(len(rows)), np.arange(len(rows)) % 4] = np.nan
    X_missing[labels == 0, 2] = np.nan
    model = make_default().fit(X_missing, labels)
    assert model.score(rows, labels) > make_default().fit(rows, labels).score(rows, labels) - 0.06
    posterior_sd = model.idata_.posterior["mu"].std(("chain", "draw")).values[:, 2]
    assert posterior_sd[0] > 4 * posterior_sd[1]
    assert "'x2' was never observed in class 0" in " ".join(model.summary().cautions)


def test_missingness_is_scored_only_by_rda_in_informative_columns(make_default):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    table = pd.DataFrame(rng.normal(size=(300, 2)), columns=["informative", "random"])
    table = table.mask(rng.random((300, 2)) < np.c_[0.1 + 0.7 * labels, np.full(300, 0.3)])
    model = make_default().fit(table, labels)
    proba_complete, proba_one_missing, proba_all_missing = model.predict_proba(
        pd.DataFrame([[0, 0], [0, None], [None, None]], columns=list(table))
    )
    assert_allclose(proba_complete, proba_one_missing, atol=0.05)
    assert (proba_all_missing[1] > 0.75) if make_default is RDA else (proba_all_missing[1] == pytest.approx(0.5))
    assert ("counts as evidence, in 'informative'" in " ".join(model.summary().title.split())) == (make_default is RDA)
    assert "evidence, in 'random'" not in model.summary().title


def test_mostly_missing_noise_columns_show_no_separation(make_default):
    """Imputing with a left-out row's label would bias the error, and counting imputed cells would bias the test."""
    errors, dimension_counts = [], []
    for seed in range(6):
        rows, labels = np.random.default_rng(seed).normal(size=(60, 4)), np.arange(60) % 2
        rows = add_missing_values(rows, np.array([0.1, 0.7, 0.7, 0.7]), seed)
        model = make_default().fit(rows, labels)
        errors.append(model.loo(rows, labels).error)
        dimension_counts.append(model.canonical_variates().n_dimensions)
    assert abs(np.mean(errors) - 0.5) < 0.08
    assert sum(dimension_counts) <= 2


def test_loo_altered_missing_values_raises():
    table, labels = make_mixed_table()
    model = RDA().fit(table, labels)
    assert model.loo(table[::-1], labels[::-1]).error < 0.45
    with pytest.raises(ValueError, match="not the training data"):
        model.loo(table.fillna({"mass": 0}), labels)


@pytest.mark.parametrize("n_observed", [2, 6, 12, 20])
def test_rarely_observed_noise_column_keeps_log_loss_below_chance(make_default, n_observed):
    losses = []
    for seed in range(4):
        rng, labels = np.random.default_rng(seed), np.arange(600) % 2
        rows = rng.normal(size=(600, 2)) + np.outer(labels, [1, 0])
        rows[n_observed:100, 1] = np.nan
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            model = make_default().fit(rows[:100], labels[:100])
        assert model.dropped_features_ == (["x1"] if n_observed < 10 else [])
        losses.append(log_loss(labels[100:], model.predict_proba(rows[100:])))
    assert np.mean(losses) < np.log(2)  # the first column alone gives 0.58


def test_rda_single_outlier_limits_probability():
    table, labels = make_mixed_table()
    model, row = (
        RDA().fit(table, labels),
        pd.DataFrame({"mass": [-1], "color": "blue", "length": 55, "is_tagged": False}),
    )
    proba_without_outlier = model.predict_proba(row.assign(length=None))
    assert (model.predict_proba(row.assign(length=-5500)) >= proba_without_outlier / 2 - 1e-9).all()
