"""The table of predictions for casework, with one row per specimen."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from bayesda.inference.fit import Fit
from bayesda.scoring.decisions import apply_priors, read_positive_mask, validate_min_typicality
from bayesda.scoring.discriminant_scores import (
    compute_positive_bounds,
    compute_probability_interval,
    compute_typicality,
)
from bayesda.scoring.intervals import Interval
from bayesda.scoring.probabilities import compute_log_proba
from bayesda.scoring.replicate_pooling import ReplicatePooling
from bayesda.tables.table import Table
from bayesda.utils.arrays import MIN_PROBABILITY, Array


def tabulate_predictions(
    fit: Fit,
    table: Table,
    interval: Interval,
    *,
    groups: Any,
    pos_label: Any,
    priors: Any,
    min_typicality: float | None,
) -> pd.DataFrame:
    """Return one row for each row of `table`, or for each of its `groups`. See `BayesianLDA.predict_table`."""
    validate_min_typicality(fit, min_typicality)
    positive_mask = None if pos_label is None else read_positive_mask(fit.labels, pos_label, fit.classes.labels)
    fit, pooling = apply_priors(fit, priors, positive_mask), ReplicatePooling.from_groups(fit, table, groups)
    log_proba = compute_log_proba(fit, table)
    pooled_log_proba = pooling.pool_log_proba(log_proba)
    class_indices = pooled_log_proba.argmax(axis=1)
    if positive_mask is None:
        cells = (np.arange(len(table)), class_indices[pooling.ids])
        probability, row_probability = np.exp(pooled_log_proba.max(axis=1)), np.exp(log_proba[cells])
        row_bounds = compute_probability_interval(fit, table, interval).values[cells]
    else:
        probability, row_probability = (
            np.exp(values[:, positive_mask]).sum(axis=1).clip(max=1) for values in (pooled_log_proba, log_proba)
        )
        row_bounds = compute_positive_bounds(fit, table, interval, positive_mask)
    # The replicates share the parameters, so their errors are taken as comonotonic on the log odds scale.
    offsets = pooling.average_values(_compute_log_odds(row_bounds) - _compute_log_odds(row_probability)[:, None])
    lower, upper = expit(_compute_log_odds(probability)[:, None] + offsets).T
    result = pd.DataFrame({"probability": probability, "lower": lower, "upper": upper}, pooling.index)
    if fit.custom_variables is None:
        typicality = pooling.pool_typicality(compute_typicality(fit, table).values)
        max_typicality = typicality.max(axis=1)
        is_atypical = max_typicality < (min_typicality or 0)
        result.iloc[is_atypical] = np.nan
        result["typicality"] = (
            typicality[np.arange(len(result)), class_indices] if positive_mask is None else max_typicality
        )
        class_indices[is_atypical] = -1
    # Beside the probability of the positive classes, a predicted class would be misread as having that probability.
    if positive_mask is None:
        result.insert(0, "predicted", fit.classes.build_categorical(fit.labels, class_indices))
    result.attrs = dict(interval.attrs.items())
    return result


def _compute_log_odds(proba: Array) -> Array:
    return logit(proba.clip(MIN_PROBABILITY, 1 - np.finfo(float).epsneg))
