"""Held-out log-loss against scikit-learn's models: python -m benchmarks.quality [seen|unseen]

Five stratified splits of each data set, with 10 or 100 training rows per class (at most half of the
rows). Ratios are geometric means of (bayesda loss + 0.01) / (baseline loss + 0.01), so that a data
set on which every loss is near zero does not dominate them.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayesda import BayesianLDA, BayesianQDA, BayesianRDA
from benchmarks.datasets import RDATASETS, SKLEARN, UNSEEN, load_real_dataset

SHRINKAGE_MODELS = {
    "shrunk LDA": LinearDiscriminantAnalysis("lsqr", "auto"),
    "shrunk QDA": QuadraticDiscriminantAnalysis(solver="eigen", shrinkage="auto"),
}
BASELINES = {
    "LDA": LinearDiscriminantAnalysis(),
    **SHRINKAGE_MODELS,
    "logistic": LogisticRegressionCV(cv=4, scoring="neg_log_loss", max_iter=300),
}
BASELINES |= {
    f"calibrated {name}": CalibratedClassifierCV(baseline, method="temperature", cv=4, ensemble=False)
    for name, baseline in SHRINKAGE_MODELS.items()
}
BAYESDA_MODELS = {
    estimator_class.__name__: estimator_class(random_state=0)
    for estimator_class in (BayesianRDA, BayesianLDA, BayesianQDA)
}
MAX_LKJ_FEATURES = 30  # limits the running time


def compute_losses(name, rows_per_class, seed):
    warnings.simplefilter("ignore")
    X, y = load_real_dataset(name)
    order, counts = np.random.default_rng(seed).permutation(len(y)), np.bincount(y)
    quota = np.maximum(np.round(counts * min(rows_per_class * len(counts) / len(y), 0.5)), 4)
    is_training = pd.Series(y[order]).groupby(y[order]).cumcount().to_numpy() < quota[y[order]]
    train, test, result = order[is_training], order[~is_training][:400], {"set": name, "rows": rows_per_class}
    for label, model in (
        BAYESDA_MODELS | {label: make_pipeline(StandardScaler(), baseline) for label, baseline in BASELINES.items()}
    ).items():
        if label in ("BayesianLDA", "BayesianQDA") and X.shape[1] > MAX_LKJ_FEATURES:
            continue
        try:
            proba = clone(model).fit(X[train], y[train]).predict_proba(X[test])
            result[label] = log_loss(y[test], proba, labels=np.arange(len(counts)))
        except ValueError, np.linalg.LinAlgError:
            if label in BAYESDA_MODELS:
                raise
    return result


if __name__ == "__main__":
    names = list(UNSEEN) if sys.argv[1:] == ["unseen"] else [*SKLEARN, *RDATASETS]
    runs = Parallel(-1)(
        delayed(compute_losses)(name, rows, seed) for rows in (10, 100) for name in names for seed in range(5)
    )
    for rows, table in pd.DataFrame(runs).groupby("rows"):
        means = table.drop(columns="rows").groupby("set").mean()
        means["best peer"] = means[list(BASELINES)].min(axis=1)
        ratios = {
            model_name: {
                baseline: gmean(((means[model_name] + 0.01) / (means[baseline] + 0.01)).dropna())
                for baseline in [*BASELINES, "best peer"]
            }
            for model_name in BAYESDA_MODELS
        }
        print(
            f"\n{rows} rows per class\n{means[[*BAYESDA_MODELS, 'best peer']].round(3)}"
            f"\n{pd.DataFrame(ratios).round(2)}"
        )
