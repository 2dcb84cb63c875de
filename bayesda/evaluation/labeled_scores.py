"""Scoring of labeled rows for `evaluate`, held out or not, by a `Fit` or an external classifier."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayesda.evaluation import external_classifiers
from bayesda.evaluation.cross_validation_data import CrossValidationData, read_labels_only
from bayesda.evaluation.held_out import compute_held_out_scores, is_training_data, read_training_rows
from bayesda.evaluation.metrics import Evaluation
from bayesda.inference.fit import Fit
from bayesda.resampling.groups import ObservationGroups
from bayesda.scoring.decisions import read_positive_mask, split_prevalence
from bayesda.scoring.intervals import Interval
from bayesda.scoring.plugin_rule import PluginRule, compute_loo_plugin_log_proba
from bayesda.scoring.probabilities import compute_log_proba, map_blocks
from bayesda.tables.classes import Classes
from bayesda.tables.labels import factorize_labels, get_declared_order
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.messages import format_names
from bayesda.utils.progress import progress_bar

_TRAINING_ROWS_ADVICE = "the results are optimistically biased. Pass loo=True"


@dataclass(frozen=True, kw_only=True)
class LabeledScores:
    """Log probabilities (n, K) of the `labels`, with the sentences that describe them in the report.

    `classes` has any declared order of the labels, and any classes that were not fitted because their weight is zero.
    `is_in_sample` is true if the rows are known, or likely, to have been in the fit that scored them.
    """

    description: list[str]
    labels: Array
    classes: Classes
    log_proba: Array
    groups: ObservationGroups
    is_in_sample: bool = False
    has_probabilities: bool = True
    decisions: Array | None = None

    def build_report(
        self, threshold: float | None, pos_label: Any, priors: Any, interval: Interval, notes: list[str]
    ) -> Evaluation:
        """Build the report that `bayesda.evaluate` returns. `notes` are further sentences for its title."""
        if pos_label is None and len(self.labels) == 2:
            pos_label = self.labels[self.classes.compute_display_order(self.labels)[1]]
        positive_mask = None
        if pos_label is not None or threshold is not None:
            positive_mask = read_positive_mask(self.labels, pos_label, self.classes.labels)
        merges_classes = pd.api.types.is_list_like(pos_label)
        if merges_classes and threshold is None and self.has_probabilities:
            threshold = 0.5
        sentences = [*self.description, *notes]
        if self.groups.is_user_supplied:
            sentences.append(
                f"The rows are in {self.groups.n_groups:,} groups, and the intervals count each group once."
            )
        report = Evaluation(
            title="\n".join(sentences),
            labels=self.labels,
            log_proba=self.log_proba,
            interval=interval,
            _classes=self.classes,
            _groups=self.groups,
            _positive_mask=positive_mask,
            _merges_classes=merges_classes,
            _priors=None if priors is None else self._read_priors(priors, positive_mask),
            _is_in_sample=self.is_in_sample,
            _has_probabilities=self.has_probabilities,
            _model_decisions=self.decisions,
        )
        return report if threshold is None else report.at(threshold)

    def _read_priors(self, priors: Any, positive_mask: Array | None) -> Array:
        class_weights = np.bincount(self.groups.codes, self.groups.weights, len(self.labels))
        if isinstance(priors, Real):
            return split_prevalence(priors, positive_mask, class_weights)
        proportions = self.classes.read_probabilities(priors, self.labels)
        if (is_absent := class_weights == 0).any():
            raise ValueError(
                f"priors cannot be applied, because y has no rows of class {format_names(self.labels[is_absent])}. "
                "Evaluate rows of every class, or omit priors."
            )
        return proportions


@progress_bar("Evaluating")
def score_fit(fit: Fit, X: Any, y: Any, sample_weight: Any, groups: Any, *, loo: bool, plugin: bool) -> LabeledScores:
    """Score the rows by the posterior-predictive rule or, with `plugin`, by the classical plug-in rule."""
    subject = f"The {'classical plug-in rule' if plugin else 'model'} was evaluated on"
    is_in_sample = False
    if loo:
        rows = read_training_rows(fit, X, y, sample_weight, groups)[1]
    else:
        table, rows = fit.read_rows(X, y, sample_weight, groups)
        description = [f"{subject} {len(rows):,} test rows."]
        if is_in_sample := is_training_data(fit, rows):
            description = [f"{subject} its {len(rows):,} training rows, so {_TRAINING_ROWS_ADVICE}."]
        elif is_in_sample := groups is None and fit.replicates is not None and fit.replicates.matches_row_counts(rows):
            description = [
                f"{subject} {len(rows):,} rows.",
                f"If they are the training rows, {_TRAINING_ROWS_ADVICE} and groups=.",
            ]
    observations = ObservationGroups.from_test_rows(rows.codes, rows.weights, rows.groups)
    if loo and plugin:
        scores = compute_loo_plugin_log_proba(fit, rows)
        method = "leave-one-out cross-validation" if groups is None else "cross-validation in up to ten folds"
        description = [f"{subject} {len(rows):,} rows by {method}."]
    elif loo:
        held_out = compute_held_out_scores(fit, rows)
        scores, observations = held_out.log_proba, held_out.groups
        description = [f"{subject} {len(rows):,} rows by {held_out.describe_method()}."]
    elif plugin:
        plugin_rule = PluginRule.from_fit(fit)
        scores = map_blocks(fit, table, lambda z: log_softmax(plugin_rule.compute_log_joint(z)).T)
    else:
        scores = compute_log_proba(fit, table)
    return LabeledScores(
        description=description,
        labels=fit.labels,
        classes=fit.classes.update_declared_order(get_declared_order(y)),
        log_proba=scores,
        groups=observations,
        is_in_sample=is_in_sample,
    )


@progress_bar("Evaluating")
def score_classifier(
    model: Any, X: Any, y: Any, sample_weight: Any, groups: Any, *, loo: bool, fitted_order: list[Any] | None
) -> LabeledScores:
    """Score the rows by a scikit-learn classifier, cross-validated if `loo` is true.

    `fitted_order` is the declared class order of the training labels, if it is known.
    """
    subject = f"The {type(model).__name__} was evaluated on"
    if loo:
        cv_data = CrossValidationData.from_any_input(X, y, sample_weight, groups)
        held_out = external_classifiers.cross_validate_classifier(model, X, cv_data)
        labels, all_labels = cv_data.labels, factorize_labels(cv_data.source.labels)[0]
        scores, decisions, observations = held_out.log_proba, held_out.decisions, cv_data.groups
        description = [f"{subject} {len(scores):,} rows by {held_out.describe_method()}."]
    else:
        check_is_fitted(model)
        labels = all_labels = np.sort(model.classes_)
        rows = read_labels_only(X, y, sample_weight, groups).read_rows(labels)
        observations = ObservationGroups.from_test_rows(rows.codes, rows.weights, rows.groups)
        scores = external_classifiers.compute_log_scores(model, X, labels)
        decisions = external_classifiers.predict_class_indices(model, X, labels)
        description = [f"{subject} {len(rows):,} rows.", f"If they are the training rows, {_TRAINING_ROWS_ADVICE}."]
    return LabeledScores(
        description=description,
        labels=labels,
        classes=Classes(all_labels, fitted_order).update_declared_order(get_declared_order(y)),
        log_proba=scores,
        groups=observations,
        has_probabilities=hasattr(model, "predict_proba"),
        decisions=decisions,
    )
