"""Model comparison by the held-out log score of the label."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import arviz_stats as azs
import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr

from bayesda.evaluation.cross_validation_data import CrossValidationData
from bayesda.evaluation.external_classifiers import cross_validate_classifier, ensure_probabilities
from bayesda.evaluation.held_out import compute_held_out_scores, read_training_rows
from bayesda.evaluation.loo import LeaveOneOut, tabulate_loo
from bayesda.inference.fit import Fit
from bayesda.predictive.psis import GOOD_PARETO_K
from bayesda.scoring.probabilities import compute_log_proba
from bayesda.utils.arrays import MIN_PROBABILITY
from bayesda.utils.messages import format_names
from bayesda.utils.progress import progress_bar

# Enough resampled points for two-digit stacking weights, regardless of the scale of the sample weights.
_MAX_POINTS_PER_ROW = 20


@contextmanager
def add_model_name_to_errors(name: str) -> Iterator[None]:
    """Add a note to any exception in the block, which gives the model's key `name` in the argument `models`."""
    try:
        yield
    except Exception as error:
        error.add_note(f"compare failed on models[{name!r}].")
        raise


@progress_bar("Comparing")
def compare_models(
    models: Mapping[str, Any], X: Any, y: Any, sample_weight: Any, groups: Any, method: str
) -> pd.DataFrame:
    """Rank `models`, each a `Fit` or an external classifier. See `bayesda.compare`."""
    if len(models) < 2:
        raise ValueError(f"compare needs at least two models; got {format_names(models) or 'none'}.")
    has_only_fits = all(isinstance(model, Fit) for model in models.values())
    cv_data = None if has_only_fits else CrossValidationData.from_any_input(X, y, sample_weight, groups)
    results, entries = {}, {}
    for name, model in models.items():
        with add_model_name_to_errors(name):
            if isinstance(model, Fit):
                table, rows = read_training_rows(model, X, y, sample_weight, groups)
                scores = compute_held_out_scores(model, rows, None if cv_data is None else cv_data.folds)
                results[name] = tabulate_loo(scores, model.labels)
                log_scores = compute_log_proba(model, table)[np.arange(len(rows)), rows.codes]
                in_sample_score = log_scores @ results[name].pointwise["weight"]
            else:
                assert cv_data is not None
                scores = cross_validate_classifier(ensure_probabilities(model, cv_data), X, cv_data)
                results[name], in_sample_score = tabulate_loo(scores, cv_data.labels), np.nan
        entries[name] = _build_elpd_data(results[name], in_sample_score, method)
    ranking = azs.compare(entries, method=method, round_to="none")

    # ArviZ treats rows as independent, but a group, or a set of duplicate rows, is one observation.
    best = results[ranking.index[0]]
    for name in ranking.index[1:]:
        differences = results[name].pointwise["log_score"] - best.pointwise["log_score"]
        dse = best._groups.compute_standard_error(differences.to_numpy())
        ranking.loc[name, "dse"] = dse
        ranking.loc[name, "p_worse"] = ndtr((best.elpd - results[name].elpd) / dse) if dse else np.nan
    return ranking.assign(
        se=[results[name].se for name in ranking.index],
        elpd_diff=ranking["elpd"] - best.elpd,
        warning=[entries[name].warning for name in ranking.index],
        log_loss=[results[name].log_loss for name in ranking.index],
        error=[results[name].error for name in ranking.index],
    )


def _build_elpd_data(result: LeaveOneOut, in_sample_score: float, method: str) -> azs.ELPDDataLOO:
    """Convert `result` for `arviz.compare`, which takes no weights, so rows are repeated in proportion to weight."""
    log_scores, weights = (result.pointwise[name].to_numpy() for name in ("log_score", "weight"))
    groups = result._groups
    is_stacking = method.lower() == "stacking"
    if not is_stacking and groups.is_indivisible:  # the bootstrap must resample entire groups
        log_scores = np.bincount(groups.ids, weights * log_scores)
    elif (weights != 1).any():
        n_points = int(min(max(weights.sum().round(), len(weights)), _MAX_POINTS_PER_ROW * len(weights)))
        log_scores = log_scores[
            np.searchsorted(weights.cumsum() / weights.sum(), (np.arange(n_points) + 0.5) / n_points)
        ]
    return azs.ELPDDataLOO(
        elpd=result.elpd,
        se=result.se,
        p=float(in_sample_score - result.elpd),
        n_samples=1,
        n_data_points=len(log_scores),
        scale="log",
        warning=bool((result.pointwise["method"] == "unreliable").any()),
        good_k=GOOD_PARETO_K,
        # ArviZ's stacking exponentiates the scores, which must not underflow to zero for every model.
        elpd_i=xr.DataArray(log_scores.clip(np.log(MIN_PROBABILITY) if is_stacking else -np.inf), dims="obs"),
    )
