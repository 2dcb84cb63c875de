"""Accuracy and time with missing values: python -m benchmarks.missing_values [approximations|coverage|wide|speed]"""

import sys
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.impute import IterativeImputer
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from bayesda import BayesianLDA, BayesianRDA, ClassStatistics, plan
from benchmarks.coverage import MODELS, Design, interval_contains
from benchmarks.datasets import measure_seconds, simulate_dataset

# The missingness probability of column 0 where column 1 is low and where it is high. Columns 2 and up use their mean.
MECHANISMS = {"a fifth, by chance": (0.2, 0.2), "half, by chance": (0.5, 0.5), "half, by another column": (0.2, 0.8)}


def add_missing_values(X, mechanism, rng):
    low, high = MECHANISMS[mechanism]
    probabilities = np.full(X.shape, (low + high) / 2)
    probabilities[:, 0], probabilities[:, 1] = np.where(X[:, 1] > 0, high, low), 0
    return np.where(rng.random(X.shape) < probabilities, np.nan, X)


def compare_approximations(mechanism):
    """Return each approximation's largest class mean error, in posterior sd, and its range of sd ratios."""
    rng = np.random.default_rng(0)

    def compute_moments(model):
        mu = model.idata_.posterior["mu"]
        return mu.mean(("chain", "draw")).values, mu.std(("chain", "draw")).values

    def format_comparison(model, exact):
        (mean, sd), (exact_mean, exact_sd) = compute_moments(model), compute_moments(exact)
        errors, ratios = abs(mean - exact_mean) / exact_sd, sd / exact_sd
        return f"{errors.max():.2f} sd; {ratios.min():.2f} to {ratios.max():.2f}"

    def fit_in_batches(X, y, batch_size):
        model = BayesianLDA(random_state=0)
        for start in range(0, len(y), batch_size):
            model.partial_fit(X[start : start + batch_size], y[start : start + batch_size])
        return model

    X, y = Design([1000, 1000], 5, 1.0, 1, 0.5).draw(rng)
    order = rng.permutation(len(y))
    X, y = add_missing_values(X[order], mechanism, rng), y[order]
    exact, results = BayesianLDA(random_state=0).fit(X, y), {}
    with patch.object(plan, "MAX_SWEEP_COST", 0):
        results["expected statistics"] = format_comparison(BayesianLDA(random_state=0).fit(X, y), exact)
    with patch.object(plan, "MAX_BUFFERED_CELLS", X.size // 10):
        results["ten times the row buffer, in passes"] = format_comparison(BayesianLDA(random_state=0).fit(X, y), exact)
        results["the same, as a stream"] = format_comparison(fit_in_batches(X, y, 50), exact)
    summed_statistics = sum(ClassStatistics.from_data(X[i::10], y[i::10]) for i in range(10))
    results["a sum of ten ClassStatistics"] = format_comparison(
        BayesianLDA(random_state=0).fit_statistics(summed_statistics), exact
    )
    return results


def is_mean_covered(model, mechanism, seed):
    """Return whether the interval of class 1's mean in the first column contains the true value."""
    rng, design = np.random.default_rng(seed), Design([40, 40], 5, 1.5, 1, 0.5)
    X, y = design.draw(rng)
    with warnings.catch_warnings(action="ignore"):
        fitted = clone(model).set_params(random_state=seed, draws=300).fit(add_missing_values(X, mechanism, rng), y)
    return interval_contains(fitted.idata_.posterior["mu"].values[..., 1, 0], design.shift)


def compute_wide_log_loss(model, missing_fraction, seed):
    rng, design = np.random.default_rng(seed), Design([20, 20], 500, 1.2, 20, 0.5)
    (X, y), (X_test, y_test) = design.draw(rng), design.draw(rng, 10)
    return log_loss(
        y_test, model.fit(np.where(rng.random(X.shape) < missing_fraction, np.nan, X), y).predict_proba(X_test)
    )


def benchmark_speed():
    X, y = simulate_dataset(200_000, 20, 3)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    baseline = make_pipeline(IterativeImputer(), QuadraticDiscriminantAnalysis())
    for model, repeats in ((BayesianRDA(random_state=0), 3), (BayesianLDA(random_state=0), 1), (baseline, 1)):
        print(
            f"{model}: {measure_seconds(lambda model=model: model.fit(X, y).predict_proba(X), repeats):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    sections = sys.argv[1:] or ["approximations", "coverage", "wide", "speed"]
    if "approximations" in sections:
        print(
            pd.DataFrame({mechanism: compare_approximations(mechanism) for mechanism in MECHANISMS}).to_string(),
            flush=True,
        )
    if "coverage" in sections:
        for mechanism in MECHANISMS:
            runs = {
                name: Parallel(-1)(delayed(is_mean_covered)(model, mechanism, seed) for seed in range(100))
                for name, model in MODELS.items()
            }
            print(mechanism, pd.DataFrame(runs).mean().to_dict(), flush=True)
    if "wide" in sections:
        for name in ("LDA", "RDA"):
            print(
                name,
                {
                    missing_fraction: np.mean(
                        [compute_wide_log_loss(MODELS[name], missing_fraction, seed) for seed in range(10)]
                    ).round(3)
                    for missing_fraction in (0, 0.1, 0.3)
                },
            )
    if "speed" in sections:
        benchmark_speed()
