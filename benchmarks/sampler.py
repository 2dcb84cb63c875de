"""Effective draws per second, against textbook PyMC: python -m benchmarks.sampler [auto|nuts|tails] [task]"""

import sys
import time
import warnings
from functools import partial

import pymc as pm
from scipy.stats import gmean

from bayesda import BayesianLDA, BayesianQDA, StudentT
from benchmarks.datasets import compute_min_ess, load_real_dataset, measure_seconds, simulate_dataset
from models import lda, qda, student_t

# Each estimator, with its textbook PyMC model.
LDA, QDA = (BayesianLDA(), lda.build), (BayesianQDA(), qda.build)
T_LDA = BayesianLDA(likelihood=StudentT()), student_t.build
T_QDA = BayesianQDA(likelihood=StudentT()), partial(qda.build, heavy_tails=True)
TASKS = {
    "auto": [("iris", *LDA), ("iris", *QDA), ("wine", *LDA), ("wine", *QDA)],
    "tails": [("iris", *T_LDA), ("iris", *T_QDA), ("wine", *T_LDA), ("wine", *T_QDA)],
    "nuts": [("breast_cancer", *LDA), ("100,000 rows", *LDA)],
}


def measure_textbook_rate(build, X, y):
    """Return the ESS per second of a model in models/, on standardized data, under nutpie with a warm cache."""
    X = (X - X.mean(0)) / X.std(0)
    for draws, tune in ((2, 2), (1000, 400)):
        start = time.perf_counter()
        idata = pm.sample(draws, tune=tune, chains=4, quiet=True, random_seed=0, model=build(X, y))
    elapsed = time.perf_counter() - start
    return compute_min_ess(idata) / elapsed


def measure_speedup(name, model, build, use_nuts):
    X, y = simulate_dataset(100_000, 5, 3) if name == "100,000 rows" else load_real_dataset(name)
    model.set_params(sampler="nuts" if use_nuts else "auto", random_state=0).fit(X, y)
    elapsed = measure_seconds(lambda: model.fit(X, y).idata_, 1 if use_nuts else 5)
    bayesda_rate, textbook_rate = compute_min_ess(model.idata_) / elapsed, measure_textbook_rate(build, X, y)
    print(
        f"{name}, {type(model).__name__}: {elapsed:.3f} s, "
        f"{bayesda_rate:,.0f}/s to {textbook_rate:,.1f}/s, {bayesda_rate / textbook_rate:,.0f}x"
    )
    return bayesda_rate / textbook_rate


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sampler = sys.argv[1] if len(sys.argv) > 1 else "auto"
    tasks = [task for task in TASKS[sampler] if task[0] in sys.argv[2:] or len(sys.argv) < 3]
    print(f"geometric mean {gmean([measure_speedup(*task, sampler == 'nuts') for task in tasks]):,.0f}x")
