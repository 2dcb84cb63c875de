"""Coverage of the 89% intervals on Gaussian classes: python -m benchmarks.coverage [parameters|reports]

`parameters` tests the posterior's intervals, and `reports` those of `error_rate` and `separation`.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import softmax
from scipy.stats import t
from sklearn.base import clone

from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, InverseWishart
from bayesda.theory import bayes_error

PROB = 0.89
QUANTILES = (1 + np.array([-PROB, PROB])) / 2


class Design(NamedTuple):
    """Gaussian classes in which class 1 is offset by `shift` in `n_shifted` features.

    The `correlation` is that of every pair of features or, if `is_smooth`, of adjacent ones in an autoregression.
    """

    sizes: list[int]
    p: int
    shift: float
    n_shifted: int
    correlation: float = 0.0
    is_smooth: bool = False

    @property
    def covariance(self):
        lags = np.abs(np.arange(self.p)[:, None] - np.arange(self.p))
        return self.correlation ** (lags if self.is_smooth else lags > 0)

    @property
    def means(self):
        means = np.zeros((len(self.sizes), self.p))
        means[1, : self.n_shifted] = self.shift
        return means

    @property
    def slopes(self):
        """Sigma^-1 mu_k, (K, p)."""
        return np.linalg.solve(self.covariance, self.means.T).T

    def draw(self, rng, times=1):
        y = np.repeat(np.arange(len(self.sizes)), np.multiply(self.sizes, times))
        independent, common = rng.normal(size=(len(y), self.p)), rng.normal(size=(len(y), 1))
        if self.is_smooth:
            return self.means[y] + independent @ np.linalg.cholesky(self.covariance).T, y
        return self.means[y] + np.sqrt(1 - self.correlation) * independent + np.sqrt(self.correlation) * common, y

    def compute_proba(self, X):
        return softmax(X @ self.slopes.T - np.vecdot(self.slopes, self.means) / 2 + np.log(self.sizes), axis=1)


DESIGNS = {
    "sparse": Design([20, 20], 20, 2.0, 1),
    "sparse, faint": Design([20, 20], 10, 0.8, 1),
    "dense": Design([20, 20], 20, 0.4, 20),
    "overall size": Design([25, 25], 15, 1.3, 15, 0.8),
    "correlated, sparse": Design([20, 20], 20, 0.8, 2, 0.8),
    "smooth": Design([20, 20], 20, 1.2, 5, 0.9, is_smooth=True),
    "unbalanced": Design([200, 6], 6, 1.5, 1),
    "twelve classes": Design([8] * 12, 4, 2.0, 1),
    "wide, sparse": Design([15, 15], 300, 2.0, 5),
    "wide, dense": Design([15, 15], 300, 0.3, 300),
}
MODELS = {"LDA": BayesianLDA(), "QDA": BayesianQDA(), "Wishart": BayesianLDA(InverseWishart()), "RDA": BayesianRDA()}


def interval_contains(draws, truth):
    lower, upper = np.quantile(draws, QUANTILES)
    return lower <= truth <= upper


def run_parameter_trial(model, design, seed):
    """Return coverage of the first feature's mean difference and sd, and of class 1's probability for new rows."""
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"):  # short chains are sufficient
        fitted = clone(model).set_params(random_state=seed, draws=150).fit(*design.draw(rng))
    posterior = fitted.idata_.posterior
    mean_difference = posterior["mu"].values[..., 1, 0] - posterior["mu"].values[..., 0, 0]
    sizes = np.array(design.sizes[:2])
    classical_width = 2 * t.ppf(QUANTILES[1], sum(design.sizes) - len(design.sizes)) * np.sqrt((1 / sizes).sum())
    trial = {
        "difference": interval_contains(mean_difference, design.shift),
        "width": np.ptp(np.quantile(mean_difference, QUANTILES)) / classical_width,
    }
    if "sd" in posterior:
        trial["sd"] = interval_contains(posterior["sd"].isel({"feature": 0, "class": 1}, missing_dims="ignore"), 1)
    if isinstance(model, BayesianLDA):
        trial["coefficient"] = interval_contains(fitted.log_odds(1, 0)["coef"][..., 0], design.slopes[1, 0])
    X_test = rng.permutation(design.draw(rng)[0])[:10]
    lower, upper = fitted.predict_interval(X_test, PROB).values[:, 1].T
    truth = design.compute_proba(X_test)[:, 1]
    return trial | {"probability": np.mean((lower <= truth) & (truth <= upper))}


def run_report_trial(model, design, seed, copies=1):
    """Return coverage of the error rate, with rows and (if `copies` is 1) without, and of the class distance."""
    rng = np.random.default_rng(seed)
    X, y = (np.repeat(values, copies, axis=0) for values in design.draw(rng))
    with warnings.catch_warnings(action="ignore"):
        fitted = clone(model).set_params(random_state=seed, draws=150).fit(X, y)
        truth = 1 - fitted.score(*design.draw(rng, 2000 // len(y) * copies + 1))
        errors = {"error, rows": fitted.error_rate(X, y, ci_prob=PROB).iloc[0]}
    if copies == 1:
        errors["error, no rows"] = fitted.error_rate(ci_prob=PROB).iloc[0]
    distance = fitted.separation(ci_prob=PROB).iloc[0]
    gamma = np.sqrt(design.slopes[1] @ design.means[1])
    return {
        **{name: error["lower"] <= truth <= error["upper"] for name, error in errors.items()},
        "gamma": distance["lower"] <= gamma <= distance["upper"],
        "true error": truth,
        "width": errors["error, rows"]["upper"] - errors["error, rows"]["lower"],
        "bias": errors["error, rows"]["estimate"] - truth,
        "plugin bias": np.nan if np.isnan(distance["plugin"]) else bayes_error(distance["plugin"]) - truth,
    }


def measure_coverage(trial, model, design, runs, n_jobs=1, **options):
    """Return the mean of each result of `trial` over `runs` simulations."""
    trials = Parallel(n_jobs)(delayed(trial)(model, design, seed, **options) for seed in range(runs))
    return pd.DataFrame(trials).astype(float).mean()


if __name__ == "__main__":
    sections = sys.argv[1:] or ["parameters", "reports"]
    if "parameters" in sections:
        cases = {
            (design, model): measure_coverage(run_parameter_trial, MODELS[model], DESIGNS[design], 150, -1)
            for design in DESIGNS
            for model in MODELS
        }
        print(pd.DataFrame(cases).T.round(2).to_string(), flush=True)
    if "reports" in sections:
        cases = {
            (design, copies, model): measure_coverage(
                run_report_trial, MODELS[model], DESIGNS[design], 60, -1, copies=copies
            )
            for design, copies in (("sparse", 1), ("dense", 3), ("unbalanced", 1), ("wide, dense", 1))
            for model in ("LDA", "RDA")
        }
        print(pd.DataFrame(cases).T.round(2).to_string())
