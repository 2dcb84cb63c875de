"""Classification metrics on labeled rows. None of them assumes Gaussian classes."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtri
from sklearn.metrics import confusion_matrix

from bayesda.evaluation.diagnostic_accuracy import (
    ReweightedGroups,
    compute_min_tolerance_size,
    estimate_diagnostic_ratios,
    find_lower_tolerance_bound,
)
from bayesda.evaluation.roc_analysis import BinaryScores, estimate_mean_auc
from bayesda.resampling.groups import ObservationGroups
from bayesda.scoring.decisions import choose_classes, read_positive_mask, validate_threshold
from bayesda.scoring.display import Report, Section
from bayesda.scoring.intervals import INTERVAL_COLUMNS, Interval
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.tables.classes import Classes
from bayesda.utils.arrays import LOG_EPSILON, Array
from bayesda.utils.messages import DataWarning, format_names, warn

# Steps of 0.05, with finer steps near 0 and 1, which matter for rare classes and for detecting overconfidence.
_THRESHOLDS = np.r_[0.01, 0.02, np.arange(1, 20) / 20, 0.98, 0.99]
_CALIBRATION_EDGES = np.array([0, 0.01, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.99, 1])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Report):
    """The performance of a classifier on labeled rows, as returned by `bayesda.evaluate`.

    Print it for a report, or read its tables. They list the classes in the order of an ordered categorical `y`, and
    otherwise in sorted order. If `pos_label` is a list, they have two classes: the negative and the positive one.

    Attributes
    ----------
    confusion : DataFrame
        The confusion matrix, with the true classes in rows and the predicted classes in columns.
    metrics : DataFrame
        The `estimate`, `lower` and `upper` bound of the error rate, the AUC and the log-loss. If there is a positive
        class, it also has the sensitivity, the specificity, the predictive values (`PPV`, `NPV`) and the diagnostic
        likelihood ratios (`LR+`, `LR-`). The row `majority-class error` is the error of always predicting the most
        frequent class. The row `error the model expects` is the error rate that the predicted probabilities imply, so a
        value well below the observed error indicates overconfidence.
    by_class : DataFrame
        The sensitivity and specificity of each class against all others, with intervals.
    by_threshold : DataFrame
        The counts (`tn`, `fn`, `fp`, `tp`), error rate, sensitivity and specificity at a grid of thresholds. With more
        than two classes it requires a `pos_label`.
    roc : DataFrame
        The points of the ROC curve: `false_positive_rate`, `sensitivity` with its `lower` and `upper` bound, and the
        `threshold` that gives the point. With more than two classes it requires a `pos_label`.
    calibration : DataFrame
        For each range of predicted probability: the number of `rows`, their mean predicted probability (`stated`), and
        the `observed` frequency with its interval.
    pos_label : label or list of labels
        The positive class or classes.
    threshold : float or None
        The probability above which a row is classified as positive. It is None if the most probable class is chosen.
    labels : ndarray of shape (n_classes,)
        The sorted class labels.
    log_proba : ndarray of shape (n_samples, n_classes)
        The log probabilities of the labeled rows, in the order of `labels`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, evaluate
    >>> X, y = load_iris(return_X_y=True)
    >>> report = evaluate(BayesianLDA(Jeffreys()).fit(X, y), X, y, loo=True)
    >>> report.confusion.to_numpy().tolist()
    [[50, 0, 0], [0, 48, 2], [0, 1, 49]]
    """

    title: str
    labels: Array
    log_proba: Array
    interval: Interval
    threshold: float | None = None
    _classes: Classes
    _groups: ObservationGroups
    _positive_mask: Array | None
    _merges_classes: bool
    _priors: Array | None
    _is_in_sample: bool
    _has_probabilities: bool
    _model_decisions: Array | None

    def at(self, threshold: float, pos_label: Any = None) -> Evaluation:
        """Return the evaluation at another threshold, without scoring the rows again.

        Parameters
        ----------
        threshold : float
            A row is classified as positive if its probability of the positive class exceeds this value.
        pos_label : label or list of labels, optional
            The positive class or classes. The default is that of this evaluation.

        Returns
        -------
        Evaluation
            A new evaluation of the same rows.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys, evaluate
        >>> X, y = load_iris(return_X_y=True)
        >>> report = evaluate(BayesianLDA(Jeffreys()).fit(X, y), X, y, loo=True)
        >>> report.at(0.1, pos_label=2).confusion.loc[2].tolist()
        [0, 0, 50]
        """
        positive_mask = (
            self._require_positive_mask()
            if pos_label is None
            else read_positive_mask(self.labels, pos_label, self._classes.labels)
        )
        validate_threshold(threshold)
        self._require_probabilities()
        merges_classes = self._merges_classes if pos_label is None else pd.api.types.is_list_like(pos_label)
        return replace(self, _positive_mask=positive_mask, _merges_classes=merges_classes, threshold=threshold)

    def find_threshold(
        self, *, sensitivity: float | None = None, specificity: float | None = None, ci_prob: float | None = None
    ) -> float:
        """Find a threshold that reaches a target sensitivity or specificity on new rows, with probability `ci_prob`.

        A threshold that just reaches the target in the sample misses it on new rows in about half of all studies. This
        method allows for that sampling error with a distribution-free tolerance bound. The evaluation must be of test
        rows, or use ``loo=True``.

        Parameters
        ----------
        sensitivity, specificity : float, optional
            The target, between 0 and 1. Pass exactly one of the two.
        ci_prob : float, optional
            The required probability of reaching the target. The default is the `ci_prob` of this evaluation.

        Returns
        -------
        float
            A threshold on the probability of the positive class, for `at` or for the model's `decide` method.

        Raises
        ------
        ValueError
            If there are too few rows. The message gives the number needed: 21 positive rows for a sensitivity of 0.9
            with probability 0.89.

        Notes
        -----
        For a sensitivity, the threshold lies just below the k-th smallest probability among the n positive rows. Its
        sensitivity on new rows then has a Beta(n - k + 1, k) distribution, and k is the largest rank that reaches the
        target with probability `ci_prob`. A specificity uses the negative rows in the same way. With weights or groups,
        n is the effective sample size, in which a group counts once.

        References
        ----------
        Wilks (1941). Determination of sample sizes for setting tolerance limits. Annals of Mathematical Statistics 12,
        91-96.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys, evaluate
        >>> X, y = load_iris(return_X_y=True)
        >>> report = evaluate(BayesianLDA(Jeffreys()), X, y, loo=True, pos_label=2)
        >>> threshold = report.find_threshold(sensitivity=0.9)
        >>> float(report.at(threshold).metrics.loc["sensitivity", "estimate"])
        0.98
        """
        if (sensitivity is None) == (specificity is None):
            raise ValueError(
                "Pass exactly one of sensitivity and specificity, because either one determines the threshold; "
                f"got {sensitivity=} and {specificity=}."
            )
        is_sensitivity = specificity is None
        name, target = ("sensitivity", sensitivity) if is_sensitivity else ("specificity", specificity)
        if target is None or not (isinstance(target, Real) and 0 < target < 1):
            raise ValueError(f"{name} must lie strictly between 0 and 1; got {target!r}.")
        prob = self.interval.prob if ci_prob is None else Interval.from_arguments(ci_prob).prob
        self._require_probabilities()
        positive_mask, sign = self._require_positive_mask(), 1 if is_sensitivity else -1
        groups = self._population.restrict_to_rows(positive_mask[self.truth] == is_sensitivity)
        bound = find_lower_tolerance_bound(sign * self._sum_proba(positive_mask), groups, target, prob)
        if bound is None:
            raise ValueError(
                f"Reaching {name}={target:g} with probability ci_prob={prob:g} needs at least "
                f"{compute_min_tolerance_size(target, prob):,} independent "
                f"{'positive' if is_sensitivity else 'negative'} rows, but this evaluation has "
                f"{round(groups.effective_size, 1):g}. Add rows, or lower {name} or ci_prob."
            )
        # `compute_log_scores` floors the probabilities of an external classifier, which may be exactly 0.
        floor = 0 if self._model_decisions is None else len(self.labels) * np.exp(LOG_EPSILON)
        if is_sensitivity and bound <= floor:
            raise ValueError(
                f"No threshold reaches sensitivity={target:g}, because the model gives a probability of 0 to too many "
                "positive rows. Lower sensitivity, or use a model with smoother probabilities."
            )
        if self._is_in_sample:
            warn(
                f"The threshold was chosen on the training rows, so its {name} on new rows may be below {target:g}. "
                "Pass loo=True to evaluate, or evaluate on test rows.",
                DataWarning,
            )
        # The margin keeps rows that tie with the bound on its correct side, despite rounding.
        return min(abs(bound) * (1 - sign * CANCELLATION_TOLERANCE), 1.0)

    @property
    def truth(self) -> Array:
        """The index in `labels` of each row's true class."""
        return self._groups.codes

    @property
    def pos_label(self) -> Any:
        """The positive class, or the list of positive classes."""
        labels = self._positive_labels
        return labels.tolist() if self._merges_classes else labels[0]

    @property
    def _positive_labels(self) -> Array:
        return self.labels[self._class_order[self._require_positive_mask()[self._class_order]]]

    @cached_property
    def _class_order(self) -> Array:
        return self._classes.compute_display_order(self.labels)

    @cached_property
    def _reported_indices(self) -> Array:
        """The position (K,) of each class in the tables. Merged classes are 0 if negative and 1 if positive."""
        return self._require_positive_mask().astype(int) if self._merges_classes else np.argsort(self._class_order)

    @cached_property
    def _reported_labels(self) -> pd.Index:
        labels, indices = self.labels[self._class_order], self._reported_indices[self._class_order]
        if not self._merges_classes:
            return pd.Index(labels)
        sides = (labels[indices == index].tolist() for index in (0, 1))
        return pd.Index([side[0] if len(side) == 1 else " or ".join(map(str, side)) for side in sides])

    @cached_property
    def _population(self) -> ObservationGroups:
        """The groups that weight every rate. Counts use `_groups`, which `priors` does not reweight."""
        return self._groups if self._priors is None else ReweightedGroups.from_proportions(self._groups, self._priors)

    def _require_positive_mask(self) -> Array:
        if self._positive_mask is None:
            raise ValueError(
                "This result compares a positive class with the other classes. Pass pos_label= to evaluate, with one "
                f"or more of {format_names(self.labels)}."
            )
        return self._positive_mask

    def _require_probabilities(self) -> None:
        if not self._has_probabilities:
            raise ValueError(
                "This result needs class probabilities, but the model has no predict_proba method. "
                "Wrap the model in scikit-learn's CalibratedClassifierCV."
            )

    def _estimate_proportion(self, is_success: Array, row_mask: Array | None = None) -> Array:
        """Return the weighted mean of `is_success` (n,) in `row_mask`, with an interval that counts a group once."""
        groups = self._population if row_mask is None else self._population.restrict_to_rows(row_mask)
        return self._estimate_from_weight((groups.weights * is_success).sum(), groups)

    def _estimate_from_weight(self, success_weight: Array, groups: ObservationGroups) -> Array:
        """Return `success_weight` over the total weight of `groups`, with an interval from their effective size."""
        effective_size = groups.effective_size
        return self.interval.estimate_proportion(
            np.minimum(success_weight / (groups.weights.sum() or 1), 1) * effective_size, effective_size
        )

    @cached_property
    def _proba(self) -> Array:
        return np.exp(self.log_proba)

    def _sum_proba(self, class_mask: Array) -> Array:
        return self._proba[:, class_mask].sum(axis=1).clip(max=1)

    @cached_property
    def _decisions(self) -> Array:
        if self.threshold is None and self._model_decisions is not None:
            return self._model_decisions
        return choose_classes(self._proba, self._positive_mask, self.threshold)

    def _select_log_proba(self, class_indices: Array) -> Array:
        """Return each row's log probability (n,) of its class in `class_indices` (n,), plus any merged with it."""
        if not self._merges_classes:
            return self.log_proba[np.arange(len(class_indices)), class_indices]
        is_included = self._reported_indices == self._reported_indices[class_indices, None]
        return logsumexp(np.where(is_included, self.log_proba, -np.inf), axis=1).clip(max=0)

    def _build_positive_scores(self) -> BinaryScores:
        """Return the log odds of the positive classes, which still rank rows whose probabilities round to 0 or 1."""
        mask = self._require_positive_mask()
        log_odds = logsumexp(self.log_proba[:, mask], axis=1) - logsumexp(self.log_proba[:, ~mask], axis=1)
        return BinaryScores(log_odds, mask[self.truth], self._population, int(mask.argmax()))

    def _build_one_vs_rest_scores(self) -> list[BinaryScores]:
        log_proba = np.ascontiguousarray(self.log_proba.T)
        before = np.logaddexp.accumulate(log_proba[:-1])
        after = np.logaddexp.accumulate(log_proba[:0:-1])[::-1]
        log_odds = log_proba - np.vstack([after[:1], np.logaddexp(before[:-1], after[1:]), before[-1:]])
        return [BinaryScores(values, self.truth == k, self._population, k) for k, values in enumerate(log_odds)]

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix, with the true classes in rows and the predicted classes in columns."""
        labels, (truth, decisions) = self._reported_labels, self._reported_indices[[self.truth, self._decisions]]
        counts = confusion_matrix(truth, decisions, labels=np.arange(len(labels)), sample_weight=self._groups.weights)
        return pd.DataFrame(_cast_counts(counts), labels.rename("true"), labels.rename("predicted"))

    def _compute_rates(self, class_mask: Array) -> dict[str, Array]:
        """Return the sensitivity and specificity for the classes in `class_mask`, as (estimate, lower, upper)."""
        is_positive, is_predicted = class_mask[self.truth], class_mask[self._decisions]
        return {
            "sensitivity": self._estimate_proportion(is_predicted, is_positive),
            "specificity": self._estimate_proportion(~is_predicted, ~is_positive),
        }

    def _compute_prevalence(self) -> float:
        return float(np.average(self._require_positive_mask()[self.truth], weights=self._population.weights))

    def _compute_diagnostic_metrics(self, class_mask: Array) -> dict[str, Array]:
        rates = self._compute_rates(class_mask)
        is_positive, is_predicted = class_mask[self.truth], class_mask[self._decisions]
        sizes = [self._population.restrict_to_rows(rows).effective_size for rows in (is_positive, ~is_positive)]
        ratios = estimate_diagnostic_ratios(
            np.array([rate[0] for rate in rates.values()]), np.array(sizes), self._compute_prevalence(), self.interval
        )
        if self._priors is None:  # the prevalence is estimated too, so each predictive value is a simple proportion
            ratios["PPV"] = self._estimate_proportion(is_positive, is_predicted)
            ratios["NPV"] = self._estimate_proportion(~is_positive, ~is_predicted)
        return rates | ratios

    @cached_property
    def by_class(self) -> pd.DataFrame:
        """The sensitivity and specificity of each class against all others, with intervals."""
        rates = [self._compute_rates(self._reported_indices == k) for k in range(len(self._reported_labels))]
        columns = {name: np.array([class_rates[name] for class_rates in rates]) for name in rates[0]}
        return _tabulate_rates(columns, self._reported_labels.rename("label"))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The error rate, AUC, log-loss and, for a positive class, the measures of diagnostic accuracy."""
        weights, (truth, decisions) = self._population.weights, self._reported_indices[[self.truth, self._decisions]]
        expected_error = 1 - np.average(np.exp(self._select_log_proba(self._decisions)), weights=weights)
        rows = {
            "error": self._estimate_proportion(decisions != truth),
            "majority-class error": self._estimate_proportion(truth != np.bincount(truth, weights).argmax()),
            "error the model expects": np.array([expected_error, np.nan, np.nan]),
        }
        if self._priors is not None:  # the class proportions are then known
            rows["majority-class error"][1:] = np.nan
        if self._positive_mask is None:
            rows["AUC"] = estimate_mean_auc(self._build_one_vs_rest_scores(), self.interval)
        else:
            rows |= self._compute_diagnostic_metrics(self._positive_mask)
            rows["AUC"] = estimate_mean_auc([self._build_positive_scores()], self.interval)
        losses = -self._select_log_proba(self.truth)
        margin = ndtri((1 + self.interval.prob) / 2) * self._population.compute_standard_error(losses)
        rows["log-loss"] = np.maximum((losses @ weights + np.array([0, -margin, margin])) / weights.sum(), 0)
        table = pd.DataFrame.from_dict(rows, orient="index", columns=INTERVAL_COLUMNS)
        return table if self._has_probabilities else table.drop(["error the model expects", "log-loss"])

    @cached_property
    def roc(self) -> pd.DataFrame:
        """The points of the ROC curve, with a pointwise band for the sensitivity and the threshold of each point."""
        table = self._build_positive_scores().tabulate_curve(self.interval)
        return table if self._has_probabilities else table.drop(columns="threshold")

    @cached_property
    def by_threshold(self) -> pd.DataFrame:
        """The counts, error rate, sensitivity and specificity of the positive class, at a grid of thresholds."""
        positive_mask = self._require_positive_mask()
        self._require_probabilities()
        thresholds = np.unique(np.r_[_THRESHOLDS, 0.5 if self.threshold is None else self.threshold])
        bins, is_positive = np.searchsorted(thresholds, self._sum_proba(positive_mask)), positive_mask[self.truth]

        def sum_outcomes(weights: Array) -> dict[str, Array]:
            negatives, positives = (
                _cast_counts(np.bincount(bins, weights * rows, len(thresholds) + 1).cumsum())
                for rows in (~is_positive, is_positive)
            )
            tn, fn = negatives[:-1], positives[:-1]
            return {"tn": tn, "fn": fn, "fp": negatives[-1] - tn, "tp": positives[-1] - fn}

        population = self._population
        outcomes = sum_outcomes(population.weights)
        rates = {
            "error": self._estimate_from_weight(outcomes["fp"] + outcomes["fn"], population),
            "sensitivity": self._estimate_from_weight(outcomes["tp"], population.restrict_to_rows(is_positive)),
            "specificity": self._estimate_from_weight(outcomes["tn"], population.restrict_to_rows(~is_positive)),
        }
        index = pd.Index(thresholds, name="threshold")
        return pd.DataFrame(sum_outcomes(self._groups.weights), index).join(_tabulate_rates(rates, index))

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """The predicted probability and observed frequency of the positive class, or else of the predicted class."""
        self._require_probabilities()
        if self._positive_mask is None:
            predicted, is_observed = np.exp(self._select_log_proba(self._decisions)), self.truth == self._decisions
        else:
            predicted, is_observed = self._sum_proba(self._positive_mask), self._positive_mask[self.truth]
        bins = pd.cut(predicted.clip(0, 1), _CALIBRATION_EDGES, labels=False, include_lowest=True)
        rows = {}
        for i in np.unique(bins[self._groups.weights > 0]):
            rows[f"{_CALIBRATION_EDGES[i]:g} to {_CALIBRATION_EDGES[i + 1]:g}"] = [
                self._groups.weights[bins == i].sum(),
                np.average(predicted, weights=self._population.weights * (bins == i)),
                *self._estimate_proportion(is_observed, bins == i),
            ]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["rows", "stated", "observed", "lower", "upper"])
        return table.assign(rows=_cast_counts(table["rows"].to_numpy())).rename_axis("probability")

    def _describe_positive_class(self) -> str:
        return " or ".join(format_names([label]) for label in self._positive_labels)

    def _describe_settings(self) -> list[str]:
        """Return sentences on the positive class, the decision rule, the class proportions and the intervals."""
        sentences = []
        if self._positive_mask is not None:
            sentences.append(
                f"The positive class is {self._describe_positive_class()}. Pass pos_label= to choose another."
            )
        if self.threshold is not None:
            sentences.append(
                f"A row is classified as positive if its probability of that class exceeds {self.threshold:g}."
            )
        elif self._model_decisions is None:
            sentences.append("Each row is assigned to its most probable class.")
        else:
            sentences.append("Each row is assigned by the model's predict method.")
        if self._merges_classes:
            sentences.append("Every result is for two classes, positive and negative.")
        elif self._positive_mask is not None and len(self.labels) > 2:
            sentences.append(
                "The overall error rate counts every wrong class. In the table of thresholds, it counts only fp and fn."
            )
        if self._priors is not None:
            sentences.append(
                "Rates are reweighted to the class proportions in priors. The counts and the decisions are unchanged."
            )
        if self._positive_mask is not None:
            source = "as in these rows. Pass priors= for another" if self._priors is None else "as set by priors"
            sentences.append(f"PPV and NPV are for a prevalence of {100 * self._compute_prevalence():.3g}%, {source}.")
        return [*sentences, f"The {self.interval.description}s do not assume that the model is correct."]

    def _sections(self) -> tuple[str, list[Section]]:
        sections: list[Section] = [("Confusion matrix", self.confusion), ("Performance", self.metrics)]
        class_description = "the predicted class" if self._positive_mask is None else self._describe_positive_class()
        if self._positive_mask is None:
            table = self.by_class.rename(columns=lambda name: name.rpartition("_")[2])
            sections.append(("Each class against all others", table))
        elif self._has_probabilities:
            thresholds = sorted({0.05, 0.1, 0.2, 0.5, 0.8, 0.5 if self.threshold is None else self.threshold})
            table = self.by_threshold.loc[thresholds, ["tn", "fn", "fp", "tp", "error", "sensitivity", "specificity"]]
            sections.append((f"Thresholds on the probability of {class_description}", table))
        if self._has_probabilities:
            heading = f"Calibration for {class_description}: mean predicted probability (stated) and observed frequency"
            if self._priors is not None:
                heading += "\nOnly probabilities that assume the proportions in priors can match these frequencies."
            sections.append((heading, self.calibration))
        return "\n".join([self.title, *self._describe_settings()]), sections


def _tabulate_rates(rates: dict[str, Array], index: pd.Index) -> pd.DataFrame:
    names = [name + suffix for name in rates for suffix in ("", "_lower", "_upper")]
    return pd.DataFrame(np.hstack(list(rates.values())), index, names)


def _cast_counts(counts: Array) -> Array:
    """Cast `counts` to int, unless sample weights made any of them fractional."""
    return counts if (counts % 1).any() else counts.astype(int)
