"""The outputs that are recorded for each file in tests/saved by the release that wrote it."""

import numpy as np
import pandas as pd


def make_test_rows(model):
    """Return five deterministic rows near the class means."""
    means, columns = model.statistics_.means, model.statistics_.columns
    values = means[np.arange(5) % len(means)] + 0.3 * np.cos(np.outer(np.arange(1, 6), np.arange(1, len(columns) + 1)))
    table = pd.DataFrame(values, columns=columns.coded_names).reindex(columns=columns.input_names)
    for name, levels in columns.levels.items():
        table[name] = levels[0]
    if model.statistics_.missing is not None:
        table.iloc[3, 0] = np.nan
    return table


def compute_predictions(model):
    """Return the outputs of `model` that depend only on the saved file."""
    X_test, labels = make_test_rows(model), model.statistics_.labels
    outputs = {
        "log_proba": model.predict_log_proba(X_test).clip(-1e9),
        "scores": model.discriminant_scores(X_test),
        "interval": model.predict_interval(X_test),
        "typicality": model.typicality(X_test),
        "ratio": model.log_likelihood_ratio(X_test, labels[0], list(labels[1:])),
        "transform": model.transform(X_test),
        "means": model.means_[:, :4],
        "covariance": getattr(model, "covariance_", []),
        "priors": model.priors_,
        "mu": model.idata_.posterior["mu"][1, 2, :, :4],
    }
    return {name: np.ravel(values).tolist() for name, values in outputs.items()}


def compute_reports(model):
    """Return the predictions of `model`, and the summary tables, which are recomputed after loading."""
    summary = model.summary()
    tables = {"features": None if summary.features is None else summary.features[:3], "error": summary.error}
    table_values = {name: np.ravel(table).tolist() for name, table in tables.items() if table is not None}
    return compute_predictions(model) | table_values | {"separation": np.ravel(summary.separation).tolist()}
