"""Time and memory against scikit-learn, in one run: python -m benchmarks.scale [section ...]"""

import subprocess
import sys
import tracemalloc
import warnings
from functools import partial
from itertools import product

import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, InverseWishart, evaluate
from benchmarks.calls import MODELS, make_table
from benchmarks.datasets import compute_min_ess, load_real_dataset, measure_seconds, simulate_dataset

LKJ_MODELS = {"LKJ LDA": BayesianLDA(random_state=0), "LKJ QDA": BayesianQDA(random_state=0)}
CLOSED_FORM = {
    "InverseWishart LDA": BayesianLDA(InverseWishart()),
    "InverseWishart QDA": BayesianQDA(InverseWishart()),
    "RDA": BayesianRDA(random_state=0),
}


def measure_peak_megabytes(function):
    """Return the peak memory of `function` in MB, excluding its inputs."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def importing():
    lines = ("from bayesda import BayesianLDA", "import sklearn.discriminant_analysis")
    starts = [partial(subprocess.run, [sys.executable, "-c", line], check=True) for line in lines]
    seconds, baseline_seconds = np.median([[measure_seconds(start, 1) for start in starts] for _ in range(9)], axis=0)
    print(f"{lines[0]}: {seconds:.2f} s, {seconds / baseline_seconds:.2f} times {lines[1]}")


def starting():
    for model in ("BayesianLDA", "BayesianRDA"):
        code = (
            f"import time, sklearn.datasets as d; from bayesda import {model}; X, y = d.load_iris(return_X_y=True); "
            f"t = time.time(); {model}().fit(X, y).predict(X); "
            f"print('first fit and prediction, {model}:', round(time.time() - t, 2), 's')"
        )
        subprocess.run([sys.executable, "-c", code], check=True)


def sampling():
    for name, step in (("cells", 10), ("digits", 1)):
        X, y = (values[::step] for values in load_real_dataset(name))
        for label, model in LKJ_MODELS.items():
            elapsed = measure_seconds(partial(model.fit, X, y), 1)
            print(f"{name} {X.shape}, {label}: {elapsed:.1f} s, min ESS {compute_min_ess(model.idata_):.0f}")


def fitting():
    for n in (200_000, 2_000_000):
        X, y = simulate_dataset(n, 50, 4)
        baseline_times = [
            measure_seconds(partial(LinearDiscriminantAnalysis(solver).fit, X, y), 1) for solver in ("svd", "lsqr")
        ]
        for name, model in ({"LKJ LDA": LKJ_MODELS["LKJ LDA"]} | CLOSED_FORM).items():
            seconds, memory = (
                measure_seconds(partial(model.fit, X, y), 3),
                measure_peak_megabytes(partial(model.fit, X, y)),
            )
            print(
                f"fit {n:,} x 50, {name}: {seconds:.2f} s, {memory:.0f} MB; "
                f"{baseline_times[0] / seconds:.1f}x svd, {baseline_times[1] / seconds:.1f}x lsqr"
            )
    rng, y = np.random.default_rng(0), np.arange(100) % 4
    X = rng.normal(size=(100, 20_000)) + y[:, None] / 10
    for name, model in CLOSED_FORM.items():
        function = partial(model.fit, X, y)
        print(
            f"fit 100 x 20,000, {name}: {measure_seconds(function, 3):.2f} s, {measure_peak_megabytes(function):.0f} MB"
        )


def _make_row_calls(model, X, y):
    """Return the calls to time, by name. The first call fits the model that the others use."""
    return {
        "fit": lambda: model.fit(X, y),
        "fit, groups": lambda: clone(model).fit(X, y, groups=np.arange(len(y)) // 2),
        "predict_proba": lambda: model.predict_proba(X),
        "class_shares": lambda: model.class_shares(X),
        "loo": lambda: model.loo(X, y),
        "evaluate": lambda: repr(evaluate(model, X, y)),
    }


def growing():
    """Compare 100,000 with 1,000,000 rows of ten features. The larger table is 80 MB."""
    for raw, name in product((False, True), ("LDA", "RDA")):
        for function in _make_row_calls(MODELS[name], *make_table(5000, 10, 3, raw)).values():  # load the kernels
            function()
        small, large = (
            {
                call: (measure_seconds(function, 1), measure_peak_megabytes(function))
                for call, function in _make_row_calls(MODELS[name], *make_table(n, 10, 3, raw)).items()
            }
            for n in (100_000, 1_000_000)
        )
        for call, (elapsed, memory) in large.items():
            print(
                f"{name}{', raw' * raw}, {call}: {elapsed:.2f} s, {elapsed / small[call][0]:.1f} times; "
                f"{memory:.0f} MB, {memory / small[call][1]:.1f} times"
            )


def simulate_similar_rows(X, y, n):
    """Simulate about `n` Gaussian rows with the class means and covariances of `X`."""
    rng = np.random.default_rng(0)
    return rng.permutation(
        np.vstack(
            [
                rng.multivariate_normal(X[y == k].mean(0), np.cov(X[y == k].T), n * (y == k).sum() // len(y))
                for k in np.unique(y)
            ]
        )
    )


def predicting():
    for name in ("iris", "wine", "Pima.te", "2,000 x 50"):
        X, y = simulate_dataset(2000, 50, 4) if name == "2,000 x 50" else load_real_dataset(name)
        rows, baseline = simulate_similar_rows(X, y, 1_000_000), QuadraticDiscriminantAnalysis(tol=0).fit(X, y)
        for label, model in (CLOSED_FORM | (LKJ_MODELS if X.shape[1] < 50 else {})).items():
            model.fit(X, y)
            ratios = []
            for n, repeats in ((1, 301), (100_000 if label in LKJ_MODELS else 1_000_000, 3)):
                seconds, baseline_seconds = (
                    measure_seconds(partial(m.predict_proba, rows[:n]), repeats) for m in (model, baseline)
                )
                ratios.append(f"{n:,} rows {seconds * 1e3:.2f} ms, {seconds / baseline_seconds:.2f} times QDA's")
            print(f"predict {name}, {label}: {'; '.join(ratios)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for section in (importing, starting, sampling, fitting, growing, predicting):
        if section.__name__ in sys.argv or len(sys.argv) == 1:
            section()
