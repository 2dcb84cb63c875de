"""Seconds for every public call: python -m benchmarks.calls [rows,features,classes[,raw] ...] [LDA] [QDA] [RDA] [PyMC]

A raw table has 10% missing values, and its last feature is categorical with four levels. Prediction methods get 1,000
rows, or 100 for explanations and draws. A call that raises, or that the estimator lacks, shows as "-". A call that
exceeds the timeout is interrupted. "PyMC" is a PyMCClassifier of models/lda.py, and is timed only if named.
"""

import signal
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import gen_even_slices

import bayesda
from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, PyMCClassifier, StudentT, plots
from benchmarks.datasets import measure_seconds, simulate_dataset
from models import lda

MODELS = {"LDA": BayesianLDA(random_state=0), "QDA": BayesianQDA(random_state=0), "RDA": BayesianRDA(random_state=0)}
CUSTOM_MODELS = {"PyMC": PyMCClassifier(lda.build, random_state=0)}
SHAPES = (
    "10,1,2",
    "300,8,3,raw",
    "600,20,5",
    "3000,10,100",
    "1000,200,2",
    "100,20000,4",
    "20000,12,3,raw",
    "1000000,10,3",
)
TIMEOUT_SECONDS = 30


def make_table(n, p, n_classes, raw, seed=0):
    X, y = simulate_dataset(n, p, n_classes, seed)
    if not raw:
        return X, y
    frame = (
        pd.DataFrame(X[:, :-1])
        .add_prefix("x")
        .assign(kind=pd.cut(X[:, -1], [-np.inf, -1, 0, 1, np.inf], labels=list("abcd")))
    )
    return frame.mask(np.random.default_rng(seed).random(X.shape) < 0.1), y


def fit_in_batches(model, X, y):
    for rows in gen_even_slices(len(y), 5):
        model.partial_fit(X[rows], y[rows])
    return model.predict(X[:1])


def plot_rates(report):
    return [plot(report) for plot in (plots.roc, plots.thresholds, plots.calibration)]


def make_calls(model, X, y, X_test, path):
    return {
        "fit": lambda: model.fit(X, y),
        "fit, groups": lambda: clone(model).fit(X, y, groups=np.arange(len(y)) // 2),
        "fit, StudentT": lambda: clone(model).set_params(likelihood=StudentT()).fit(X, y),
        "partial_fit, five chunks": lambda: fit_in_batches(clone(model), X, y),
        "predict_proba, decide": lambda: model.predict_proba(X_test),
        "predict_interval": lambda: model.predict_interval(X_test),
        "scores, likelihood ratio": lambda: model.discriminant_scores(X_test),
        "score draws": lambda: model.discriminant_scores(X_test[:100], "draws"),
        "typicality": lambda: model.typicality(X_test),
        "transform": lambda: model.transform(X_test),
        "class_shares": lambda: model.class_shares(X_test),
        "explain": lambda: model.explain(X_test[:100], 0, 1),
        "row_weights": lambda: model.row_weights(X, y),
        "log_odds": lambda: model.log_odds(0, 1),
        "to_pymc": lambda: model.to_pymc(X, y),
        "idata_": lambda: model.idata_,
        "inference_data": lambda: model.inference_data(X, y),
        "separation": lambda: model.separation(),
        "canonical_variates": lambda: model.canonical_variates(),
        "loo, error_rate, compare": lambda: model.loo(X, y),
        "summary()": lambda: model.summary(),
        "evaluate": lambda: repr(bayesda.evaluate(model, X, y)),
        "select_features": lambda: bayesda.select_features(model, X, y),
        "plots.regions": lambda: plots.regions(model, X, y),
        "plots.canonical": lambda: plots.canonical(model, X, y),
        "plots.explanation": lambda: plots.explanation(model, X_test[:1], 0, 1),
        "plots.coefficients": lambda: plots.coefficients(model),
        "evaluate and its three plots": lambda: plot_rates(bayesda.evaluate(model, X, y, pos_label=1)),
        "save": lambda: model.save(path),
        "load": lambda: bayesda.load(path),
    }


def time_call(call, timeout):
    signal.alarm(timeout)
    try:
        return f"{measure_seconds(call, 1):.2f}"
    except KeyboardInterrupt:
        return f">{timeout}"
    except ValueError, TypeError, AttributeError, OSError:
        return "-"
    finally:
        signal.alarm(0)
        plt.close("all")


def time_all_calls(shape, model, output_directory, timeout=TIMEOUT_SECONDS):
    n, p, n_classes, *raw = shape.split(",")
    make_dataset = partial(make_table, p=int(p), n_classes=int(n_classes), raw=bool(raw))
    calls = make_calls(
        clone(model),
        *make_dataset(int(n)),
        make_dataset(1000, seed=1)[0],
        Path(output_directory, f"{shape} {type(model).__name__}.nc"),
    )
    return {name: time_call(call, timeout) for name, call in calls.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plt.switch_backend("Agg")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    all_models = MODELS | CUSTOM_MODELS
    models = {name: all_models[name] for name in sys.argv[1:] if name in all_models} or MODELS
    with tempfile.TemporaryDirectory() as output_directory:
        for model in models.values():  # load the libraries and kernels
            for shape in ("50,3,2", "50,3,2,raw"):
                time_all_calls(shape, model, output_directory, timeout=0)
        for shape in [name for name in sys.argv[1:] if name not in all_models] or SHAPES:
            columns = {name: time_all_calls(shape, model, output_directory) for name, model in models.items()}
            print(f"\n{shape}\n{pd.DataFrame(columns).to_string()}", flush=True)
