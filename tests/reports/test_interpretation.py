import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh
from sklearn.datasets import load_iris

from bayesda import InverseWishart, Jeffreys, theory
from bayesda.posterior import base
from bayesda.resampling.simulation import simulate_rows
from benchmarks.coverage import Design, measure_coverage, run_report_trial
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    convert_to_pandas,
    ignore_duplicate_warning,
    make_unbalanced_dataset,
    make_wide_dataset,
)


def test_log_odds_equal_fisher_function_plus_prior_odds():
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    model = LDA().fit(X, y)
    draws, draw = model.log_odds("oak", "ash"), model.idata_.posterior.isel(chain=1, draw=9)
    oak_mean, ash_mean = (draw["mu"].sel(label=label).values for label in ("oak", "ash"))
    slope = np.linalg.solve(draw["Sigma"].values, oak_mean - ash_mean)
    assert_allclose(draws["coef"][1, 9], slope)
    assert_allclose(draws["intercept"][1, 9], np.log(draw["pi"][2] / draw["pi"][0]) - slope @ (oak_mean + ash_mean) / 2)
    assert_allclose(
        (model.coef_[2] - model.coef_[0] - draws["coef"].mean(("chain", "draw")))
        / draws["coef"].std(("chain", "draw")),
        0,
        atol=0.07,
    )


@pytest.mark.parametrize("sizes", [(4000, 6000), (4000, 6000, 3000)])
def test_linear_rule_large_sample_matches_log_proba(sizes):
    X, y = make_unbalanced_dataset(sizes, spread=0)
    model = LDA().fit(X, y)
    linear_scores = X[:50] @ model.coef_.T + model.intercept_
    actual = linear_scores[:, 0] if len(sizes) == 2 else np.diff(linear_scores)[:, 0]
    assert_allclose(actual, np.diff(model.predict_log_proba(X[:50]))[:, 0], atol=0.05)


@pytest.mark.parametrize("make_model", [LDA, QDA])
@ignore_duplicate_warning
def test_canonical_variates_large_sample_match_r_mass(make_model):
    X, y = load_iris(return_X_y=True)
    # MASS 7.3-58.2, lda(iris)$scaling. Weighting keeps the covariance but changes its divisor from 147 to 150.
    mass_scalings = np.array(
        [[0.8293776, 1.5344731, -2.2012117, -2.8104603], [0.0241021, 2.1645212, -0.9319212, 2.8391879]]
    ).T
    rows, labels = np.tile(X, (400, 1)) + np.random.default_rng(0).normal(size=(60_000, 4)) * 1e-4, np.tile(y, 400)
    model = make_model().fit(rows, labels)
    assert_allclose(model.scalings_ * np.sign(model.scalings_[1]), mass_scalings * np.sqrt(150 / 147), atol=0.005)
    assert_allclose(model.explained_variance_ratio_, [0.9912, 0.0088], atol=0.00025)


def test_canonical_variates_at_posterior_means_solve_eigenproblem(make_any):
    X, y = make_unbalanced_dataset()
    model = make_any().fit(X, y)
    within_covariance = np.average(np.broadcast_to(model.covariance_, (3, 4, 4)), axis=0, weights=np.bincount(y))
    eigenvalues, eigenvectors = eigh(np.cov(model.means_.T, aweights=model.priors_, bias=True), within_covariance)
    assert_allclose(np.abs(model.scalings_), np.abs(eigenvectors[:, :1:-1]), atol=1e-9)
    assert_allclose(model.explained_variance_ratio_, eigenvalues[:1:-1] / eigenvalues.sum())


def test_standardized_and_structure_coefficients_match_definitions():
    X, y = make_unbalanced_dataset((5000, 8000, 3000), spread=0)
    model = LDA().fit(X, y)
    variates, scores = model.canonical_variates(), model.transform(X)
    residuals, score_residuals = (
        values - np.array([values[y == k].mean(0) for k in range(3)])[y] for values in (X, scores)
    )
    estimate = variates.sel(statistic="estimate")
    assert_allclose(np.cov(score_residuals.T), np.eye(2), atol=0.005)
    assert_allclose(estimate["standardized"], model.scalings_ * residuals.std(0)[:, None], atol=0.005)
    assert_allclose(estimate["structure"], np.corrcoef(residuals.T, score_residuals.T)[:4, 4:], atol=0.005)
    values = eigh(np.cov((X - residuals).T), np.cov(residuals.T))[0][::-1][:2]
    assert_allclose(estimate["explained"], values / values.sum(), atol=0.002)
    for name in ("scalings", "standardized", "structure", "explained"):
        assert (
            (variates[name].sel(statistic="lower") < estimate[name])
            & (estimate[name] < variates[name].sel(statistic="upper"))
        ).all()


def test_canonical_variates_tied_axes_are_aligned_across_draws():
    y = np.arange(900) % 3
    X = np.random.default_rng(0).normal(size=(900, 3))
    X[:, :2] += 2 * np.c_[np.cos(2 * np.pi * y / 3), np.sin(2 * np.pi * y / 3)]  # an equilateral triangle
    assert LDA().fit(X, y).canonical_variates(kind="draws")["scalings"].std(("chain", "draw")).max() < 0.07


@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_transform_dropped_columns_preserves_output_width():
    X, y = make_unbalanced_dataset(p=1)
    assert LDA().fit(np.c_[X, X], y).transform(np.c_[X, X]).shape == (83, 2)
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    assert list(QDA(n_components=1).set_output(transform="pandas").fit_transform(X, y)) == ["bayesianqda0"]


@pytest.mark.parametrize(
    "make_dataset", [make_unbalanced_dataset, make_wide_dataset, lambda: make_unbalanced_dataset((3, 30), 6)]
)
def test_simulate_rows_reproduces_training_statistics(make_dataset):
    fit = LDA(InverseWishart()).fit(*make_dataset())._fit
    actual = simulate_rows(fit.statistics, fit.space, np.random.default_rng(0)).summarize(fit.statistics)
    assert_allclose(actual.means, fit.statistics.means, atol=1e-9)
    assert_allclose(actual.get_dense_scatter(), fit.statistics.get_dense_scatter(), atol=1e-7)


@pytest.mark.parametrize(("prior", "correlation", "p"), [(InverseWishart(), 0.8, 110), (Jeffreys(), 0.0, 80)])
@pytest.mark.slow
def test_error_and_distance_intervals_high_dimension_have_coverage(prior, correlation, p):
    design = Design([160, 160], p, 1.0, 2, correlation)
    results = measure_coverage(run_report_trial, LDA(prior), design, runs=80)
    assert min(results["error, rows"], results["error, no rows"]) >= 0.8
    assert results["gamma"] >= 0.8
    assert results["plugin bias"] < -0.05 < -0.02 < results["bias"] < 0.03


@pytest.mark.slow
def test_error_interval_default_model_has_coverage_and_binomial_width():
    """A true coverage of 89% fails this bound in about 1% of runs, and a coverage of 60% passes it as rarely."""
    results = measure_coverage(run_report_trial, LDA(), Design([25, 25], 8, 0.7, 2, 0.8), runs=60)
    assert min(results["error, rows"], results["error, no rows"]) >= 47 / 60
    binomial_width = 2 * 1.598 * np.sqrt(results["true error"] * (1 - results["true error"]) / 50)
    assert results["width"] < 1.25 * binomial_width


def test_summary_wraps_text_and_escapes_html(make_kind):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    X, y = X.rename(columns={"f0": "<b>f0</b>"}), y.replace("oak", "<script>")
    model = make_kind().fit(X, y)
    summary = model.summary(X, y)
    assert max(map(len, repr(summary).splitlines())) <= 100
    assert list(summary.error.index) == ["leave-one-out"]
    assert summary.error["estimate"].iloc[0] == pytest.approx(model.loo(X, y).error)
    html = summary._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<b>f0" not in html
    assert "<script>'" not in model._repr_html_()


def test_separation_wide_data_returns_only_lower_bound():
    model = LDA(InverseWishart()).fit(*make_wide_dataset((40, 40), separation=0.25))  # gamma = 5
    lower, upper = model.separation().iloc[0][["lower", "upper"]]
    assert 2 < lower < 5 < upper
    with pytest.raises(ValueError, match="only from below"):
        model.separation(kind="draws")


def test_summary_wide_data_ranks_informative_feature_first():
    X, y = make_wide_dataset(separation=0)
    X[:, 5] += 6 * y
    for model in (RDA(), LDA(InverseWishart())):
        assert model.fit(X, y).summary().features.index[0] == "x5"


def test_error_formulas_match_simulation():
    rng, p, gamma, alphas = np.random.default_rng(0), 200, 2.0, np.array([0.25, 1.0])
    mean_difference = np.full(p, gamma / np.sqrt(p))
    assert (rng.normal(size=400_000) > gamma / 2).mean() == pytest.approx(theory.bayes_error(gamma), abs=0.002)
    errors = np.empty((2, 2, 30))
    for alpha_index, n in enumerate((p / alphas).astype(int)):
        for run in range(30):
            first_sample, second_sample = rng.normal(size=(2, n, p))
            means = first_sample.mean(0), second_sample.mean(0) + mean_difference
            for covariance_index, covariance in enumerate(
                (np.eye(p), (np.cov(first_sample.T) + np.cov(second_sample.T)) / 2)
            ):
                slope = np.linalg.solve(covariance, means[1] - means[0])
                margins = (
                    np.array([1, -1])
                    * ((means[0] + means[1]) / 2 - [0 * mean_difference, mean_difference]).dot(slope)
                    / np.linalg.norm(slope)
                )
                errors[covariance_index, alpha_index, run] = theory.ndtr(-margins).mean()
    for actual, covariance in zip(errors, ("known", "estimated"), strict=True):
        expected = theory.kolmogorov_error(gamma, alphas, covariance)
        assert (abs(actual.mean(1) - expected) < 4 * actual.std(1) / np.sqrt(30) + 1 / (2 * p)).all()
    assert_allclose(theory.kolmogorov_error([0, 2], [[0], [1]])[:, 0], 0.5)
    with pytest.raises(ValueError, match="singular"):
        theory.kolmogorov_error(2, 2.5, "estimated")


def test_summary_draw_limit_exceeded_omits_only_features(monkeypatch):
    model = RDA().fit(*make_unbalanced_dataset())
    monkeypatch.setattr(base, "MAX_DRAW_BYTES", 1000)
    summary = model.summary()
    assert summary.features is None and summary.error is not None
    assert "too many features" in repr(summary)
    with pytest.raises(ValueError, match="exceeds the limit"):
        model.canonical_variates()
