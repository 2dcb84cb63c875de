"""Groups, class proportions, typicality and selection on simulated data: python -m benchmarks.questions [section]"""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone

from bayesda import BayesianLDA, BayesianRDA, select_features

MODELS = {"LDA": BayesianLDA(draws=250), "RDA": BayesianRDA()}
# Rows in each class, features, the distance of each class from the origin, and rows in the batch.
MIXTURES = {
    "overlapping": ((20, 20), 2, 1.0, 500),
    "unbalanced": ((200, 10), 5, 1.5, 200),
    "eight classes": ((15,) * 8, 8, 2.5, 200),
    "wide": ((15, 15), 300, 3.0, 200),
    "no signal": ((30, 30), 5, 0.0, 200),
}


def fit_model(model, X, y, seed, **fit_params):
    with warnings.catch_warnings(action="ignore"):
        return clone(model).set_params(random_state=seed).fit(X, y, **fit_params)


def run_prevalence_trial(model, sizes, p, distance, n_batch, seed):
    rng, n_classes = np.random.default_rng(seed), len(sizes)
    means, truth = distance * np.eye(n_classes, p), rng.dirichlet(np.ones(n_classes))
    y, batch_labels = np.repeat(np.arange(n_classes), sizes), rng.choice(n_classes, n_batch, p=truth)
    model = fit_model(model, means[y] + rng.normal(size=(len(y), p)), y, seed)
    with warnings.catch_warnings(action="ignore"):
        table = model.class_shares(means[batch_labels] + rng.normal(size=(n_batch, p)))
    covered = (table["lower"] <= truth) & (truth <= table["upper"])
    return {"covered": covered.mean(), "width": (table["upper"] - table["lower"]).mean()}


def run_explanation_trial(model, p, seed):
    """Return the coverage of the first four contributions. The features are independent, and two are informative."""
    rng, y = np.random.default_rng(seed), np.arange(60) % 2
    shift = np.r_[1.5, 1.0, np.zeros(p - 2)]
    model, row = fit_model(model, rng.normal(size=(60, p)) + np.outer(y, shift), y, seed), rng.normal(size=(1, p))
    lower, upper = np.quantile(model.explain(row, 1, 0, kind="draws").values[:, :, 0, :4], [0.055, 0.945], axis=(0, 1))
    truth = (shift * (row[0] - shift / 2))[:4]
    return np.mean((lower <= truth) & (truth <= upper))


def run_groups_trial(model, p, noise, seed):
    """Return coverage on 24 subjects with three rows each. One feature differs by 2 between-subject sd."""
    rng = np.random.default_rng(seed)

    def simulate_subjects(n_subjects, copies):
        subject = np.repeat(np.arange(n_subjects), copies)
        X = rng.normal(size=(n_subjects, p))[subject] + noise * rng.normal(size=(len(subject), p))
        return X + 2 * np.outer(subject % 2, np.arange(p) == 0), subject % 2, subject

    X, y, subject = simulate_subjects(24, 3)
    model_with_signal, null_model = (
        fit_model(model, X, labels, seed, groups=subject) for labels in (y, subject // 2 % 2)
    )

    def is_difference_covered(model):
        lower, upper = np.quantile(np.diff(model.idata_.posterior["mu"].values[..., 0]), [0.055, 0.945])
        return lower <= 2 <= upper

    with warnings.catch_warnings(action="ignore"):
        error, truth = (
            model_with_signal.error_rate(X, y, groups=subject).iloc[0],
            1 - model_with_signal.score(*simulate_subjects(2000, 1)[:2]),
        )
    return {
        "difference covered": is_difference_covered(model_with_signal),
        "by one row a subject": is_difference_covered(fit_model(model, X[::3], y[::3], seed)),
        "error covered": error["lower"] <= truth <= error["upper"],
        "false alarm": null_model.canonical_variates().n_dimensions > 0,
    }


def run_selection_trial(model, n, p, n_useful, seed):
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    X = rng.normal(size=(n, p)) + 1.2 * np.outer(y, np.arange(p) < n_useful)
    selected = np.array(select_features(clone(model).set_params(random_state=seed), X, y).selected)
    return {"useful": (selected < n_useful).sum(), "useless": (selected >= n_useful).sum(), "any": len(selected) > 0}


def run_typicality_trial(model, rows_per_class, p, seed):
    """Return the fraction of rows that `min_typicality=0.01` assigns, by their population's distance from class 0."""
    rng, y = np.random.default_rng(seed), np.arange(3 * rows_per_class) % 3
    means = np.eye(3, p) * 3 / np.sqrt(2)
    fitted = fit_model(model, rng.normal(size=(len(y), p)) + means[y], y, seed)
    X_new = rng.normal(size=(200, p)) + means[0]
    with warnings.catch_warnings(action="ignore"):
        return {
            f"{distance} sd": fitted.decide(X_new + distance * np.eye(p)[-1], min_typicality=0.01).notna().mean()
            for distance in (0, 3, 5)
        }


def average_trials(trial, runs, *arguments):
    return pd.DataFrame(Parallel(-1)(delayed(trial)(*arguments, seed) for seed in range(runs))).astype(float).mean()


SECTIONS = {
    "groups": (run_groups_trial, 60, {f"{p} features, noise {s}": (p, s) for p, s in ((5, 0.1), (5, 1), (100, 0.1))}),
    "shares": (run_prevalence_trial, 100, MIXTURES),
    "explanations": (run_explanation_trial, 60, {f"{p} features": (p,) for p in (4, 100)}),
    "typicality": (run_typicality_trial, 40, {f"{count} rows per class": (count, 10) for count in (5, 10, 30, 100)}),
    "selection": (run_selection_trial, 20, {"noise": (60, 100, 0), "three of 500": (100, 500, 3)}),
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        trial, runs, designs = SECTIONS[section]
        cases = {
            (design, name): average_trials(trial, runs, MODELS[name], *designs[design])
            for design in designs
            for name in MODELS
        }
        print(pd.DataFrame(cases).T.round(2).to_string(), flush=True)
