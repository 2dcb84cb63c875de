"""Fitting and scoring of any scikit-learn classifier or Pipeline, for comparison with bayesda's estimators."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from bayesda.evaluation.cross_validation_data import CrossValidationData
from bayesda.evaluation.held_out import HeldOutScores
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import INNER_FOLD_COUNT
from bayesda.statistics.weights import are_relative_weights
from bayesda.tables.classes import find_class_indices
from bayesda.utils.arrays import LOG_EPSILON, Array, log_softmax


def validate_classifier(model: Any) -> None:
    """Raise TypeError unless `model` is a scikit-learn classifier instance."""
    if isinstance(model, type) or not (hasattr(model, "__sklearn_tags__") and is_classifier(model)):
        raise TypeError(f"model must be a bayesda estimator, or a scikit-learn classifier or Pipeline; got {model!r}.")


def _get_fit_keywords(model: Any, name: str) -> list[str]:
    """Return the keywords under which `model.fit` takes the metadata `name`, or none if it does not use it."""
    if get_config()["enable_metadata_routing"] and isinstance(routing := get_routing_for_object(model), MetadataRouter):
        return list(routing.consumes("fit", [name]))
    if isinstance(model, Pipeline):
        steps = [(label, step) for label, step in model.steps if hasattr(step, "fit")]
        if not _get_fit_keywords(steps[-1][1], name):
            return []
        return [f"{label}__{keyword}" for label, step in steps for keyword in _get_fit_keywords(step, name)]
    is_search = hasattr(type(model), "n_features_in_") and hasattr(model, "refit") and hasattr(model, "cv")
    if name == "sample_weight":
        if is_search or type(model) is RFE:  # they forward every keyword; RFECV takes none
            return _get_fit_keywords(model.estimator, name)
        if isinstance(model, CalibratedClassifierCV) and model.estimator is not None:
            inner_keywords = _get_fit_keywords(model.estimator, name)
            return inner_keywords and [name, *inner_keywords]  # the first is for the calibration step
        if isinstance(model, VotingClassifier | StackingClassifier):  # they forward only the unprefixed keyword
            members = [*dict(model.estimators).values(), getattr(model, "final_estimator", None)]
            return (
                [name]
                if all(name in _get_fit_keywords(member, name) for member in members if hasattr(member, "fit"))
                else []
            )
    return [name] if is_search or has_fit_parameter(model, name) else []


def _contains_frozen_estimator(value: Any) -> bool:
    """Return whether `value`, or any parameter nested in it, is a FrozenEstimator."""
    if isinstance(value, FrozenEstimator):
        return True
    if isinstance(value, BaseEstimator):
        value = value.get_params(deep=False)
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_contains_frozen_estimator, value))


def _fit_clone(model: Any, X: Any, cv_data: CrossValidationData, weights: Array) -> Any:
    """Fit a clone to the rows with positive `weights` (n,). Repeat rows if `model` takes no `sample_weight`."""
    row_indices = np.flatnonzero(weights > 0)
    keywords = {name: _get_fit_keywords(model, name) for name in ("sample_weight", "groups")}
    if not keywords["sample_weight"]:
        if are_relative_weights(weights):
            raise ValueError(
                f"{model!r} takes no sample_weight, so each row is repeated according to its weight. "
                "The weights must therefore be whole numbers."
            )
        row_indices = np.repeat(row_indices, weights[row_indices].astype(int))
    y, sample_weight, groups = cv_data.get_fit_arguments(row_indices, weights)
    arguments = {"sample_weight": sample_weight, "groups": groups}
    metadata = {key: values for name, values in arguments.items() if values is not None for key in keywords[name]}
    with warnings.catch_warnings():
        # CalibratedClassifierCV warns about a Pipeline even when the steps receive their weights by keyword.
        warnings.filterwarnings("ignore", "Since Pipeline does not appear to accept sample_weight")
        try:
            return clone(model).fit(_safe_indexing(X, row_indices), y, **metadata)
        except (ValueError, TypeError) as error:
            if cv_data.source.table.columns.levels or np.isnan(cv_data.rows.values).any():
                error.add_note(
                    f"X has categorical columns or missing values, and the {type(model).__name__} gets them unchanged. "
                    "If it does not accept them, give it an encoder and an imputer in a Pipeline."
                )
            raise


def _ensure_one_vs_rest(model: Any) -> Any:
    """Return `model`, or a copy with `decision_function_shape="ovr"` if it contains an SVC set to "ovo"."""
    shapes = {name: value for name, value in model.get_params().items() if name.endswith("decision_function_shape")}
    return deepcopy(model).set_params(**dict.fromkeys(shapes, "ovr")) if "ovo" in shapes.values() else model


def predict_class_indices(model: Any, X: Any, labels: Array) -> Array:
    """Return the indices (n,) of `model.predict(X)`, which can differ from the argmax under a tuned threshold."""
    return find_class_indices(model.predict(X), labels, "The model")


def compute_log_scores(model: Any, X: Any, labels: Array) -> Array:
    """Return a fitted model's log probabilities (n, K) or, without `predict_proba`, scores valid only for ranking."""
    if hasattr(model, "predict_proba"):
        model_scores = np.log(np.maximum(model.predict_proba(X), np.exp(LOG_EPSILON)))
    elif hasattr(model, "decision_function"):
        margins = _ensure_one_vs_rest(model).decision_function(X)
        model_scores = log_softmax(np.c_[np.zeros(len(margins)), margins] if margins.ndim == 1 else margins, axis=1)
    else:
        model_scores = np.where(model.predict(X)[:, None] == model.classes_, 0, LOG_EPSILON)
    scores = np.full((len(model_scores), len(labels)), LOG_EPSILON)
    scores[:, find_class_indices(model.classes_, labels, "The model")] = model_scores
    return scores


def ensure_probabilities(model: Any, cv_data: CrossValidationData) -> Any:
    """Return `model`, wrapped in Platt scaling if it has `decision_function` but no `predict_proba`."""
    if hasattr(model, "predict_proba") or not hasattr(model, "decision_function"):
        return model
    min_class_size = min(
        int(np.bincount(cv_data.rows.codes[cv_data.rows.weights > holdout]).min()) for holdout in cv_data.folds
    )
    if min_class_size < 2:
        raise ValueError(
            f"{model!r} has no predict_proba method, and the smallest class has too few rows to calibrate its scores. "
            "Use evaluate(model, X, y, loo=True), which needs no probabilities."
        )
    return CalibratedClassifierCV(_ensure_one_vs_rest(model), cv=min(min_class_size, INNER_FOLD_COUNT), ensemble=False)


def cross_validate_classifier(model: Any, X: Any, cv_data: CrossValidationData) -> HeldOutScores:
    """Return held-out scores from refitting a clone of `model` in each fold of `cv_data`."""
    if _contains_frozen_estimator(model):
        raise ValueError(
            "The model contains a FrozenEstimator, which is not refitted and may have seen the held-out rows. "
            "Replace it with its .estimator, or evaluate on test rows with loo=False. If it is a transformer that was "
            "fitted to other data, apply it to X first."
        )

    def score_fold(fold: Fold) -> tuple[Array, Array]:
        fold_model = _fit_clone(model, X, cv_data, cv_data.rows.weights - fold.holdout_weights)
        X_test = _safe_indexing(X, fold.row_indices)
        return compute_log_scores(fold_model, X_test, cv_data.labels), predict_class_indices(
            fold_model, X_test, cv_data.labels
        )

    title, baseline_scores = f"Cross-validating {type(model).__name__}", cv_data.compute_baseline_scores()
    scores, decisions = cross_validate(
        cv_data.folds, score_fold, title, baseline_scores, baseline_scores.argmax(axis=1)
    )
    method = np.where(cv_data.folds.any(axis=0), "folds", "alone")
    return HeldOutScores(scores, method, None, cv_data.groups, decisions, len(cv_data.folds))
