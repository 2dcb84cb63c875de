"""Decision rules on class probabilities, and log likelihood ratios."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from bayesda.inference.fit import Fit
from bayesda.predictive.averaging import Estimate
from bayesda.scoring.discriminant_scores import compute_typicality
from bayesda.scoring.probabilities import compute_log_proba, map_predictive
from bayesda.scoring.replicate_pooling import ReplicatePooling
from bayesda.statistics.marginalization import WorkingRows
from bayesda.tables.classes import align_by_name, find_class_indices
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names


def read_positive_mask(labels: Array, pos_label: Any, all_labels: Array) -> Array:
    """Return the mask (K,) of the fitted `labels` in `pos_label`. For `all_labels`, see `find_class_indices`."""
    if pos_label is None:
        raise ValueError(
            f"threshold needs a positive class. Pass pos_label= with one or more of {format_names(labels)}."
        )
    mask = np.isin(np.arange(len(labels)), find_class_indices(pos_label, labels, "pos_label", all_labels))
    if mask.all() or not mask.any():
        raise ValueError(
            f"pos_label must include at least one of the classes {format_names(labels)}, but not all of them; "
            f"got {pos_label!r}."
        )
    return mask


def validate_threshold(threshold: float, argument_name: str = "threshold") -> None:
    """Raise ValueError unless `threshold` is a number in [0, 1]."""
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise ValueError(f"{argument_name} must lie between 0 and 1; got {threshold!r}.")


def validate_min_typicality(fit: Fit, min_typicality: float | None) -> None:
    """Raise ValueError unless `min_typicality` is None, or is in [0, 1] and `fit` has a typicality."""
    if min_typicality is not None:
        validate_threshold(min_typicality, "min_typicality")
        if fit.custom_variables is not None:
            raise ValueError("min_typicality needs class means and covariances, which a PyMCClassifier does not have.")


def split_prevalence(prevalence: Any, positive_mask: Array | None, class_weights: Array) -> Array:
    """Return class proportions (K,) that sum to `prevalence` in `positive_mask` (K,).

    Among the positive classes, and among the others, they are proportional to `class_weights` (K,).
    """
    if not 0 < prevalence < 1:
        raise ValueError(
            f"A single number as priors is a prevalence, and must lie strictly between 0 and 1; got {prevalence!r}."
        )
    if positive_mask is None:
        raise ValueError(f"priors={prevalence!r} is the prevalence of the positive class, so pass pos_label= too.")
    positive_weight, negative_weight = class_weights[positive_mask].sum(), class_weights[~positive_mask].sum()
    if not (positive_weight and negative_weight):
        raise ValueError(
            f"priors={prevalence!r} cannot be applied, because y has no "
            f"{'negative' if positive_weight else 'positive'} rows. Evaluate rows of both kinds, or omit priors."
        )
    return class_weights * np.where(positive_mask, prevalence / positive_weight, (1 - prevalence) / negative_weight)


def apply_priors(fit: Fit, priors: Any, positive_mask: Array | None) -> Fit:
    """Return `fit.replace_priors(priors)`, where a number is the prevalence of the classes in `positive_mask` (K,)."""
    if isinstance(priors, Real):
        priors = dict(zip(fit.labels, split_prevalence(priors, positive_mask, fit.pi), strict=True))
    return fit.replace_priors(priors)


def choose_classes(proba: Array, positive_mask: Array | None, threshold: float | None) -> Array:
    """Return the index (n,) of the predicted class for `proba` (n, K).

    This is the most probable class in `positive_mask` (K,) if their total probability exceeds `threshold`, and
    otherwise the most probable other class. If either argument is None, it is the most probable class.
    """
    if positive_mask is None or threshold is None:
        return proba.argmax(axis=1)
    is_positive = proba[:, positive_mask].sum(axis=1).clip(max=1) > threshold
    return np.where(positive_mask == is_positive[:, None], proba, -1).argmax(axis=1)


def read_costs(costs: Any, labels: Array, all_labels: Array) -> Array:
    """Return the cost matrix (true, decided) for the fitted `labels`. For `all_labels`, see `find_class_indices`."""
    matrix = 1 - np.eye(len(labels))
    if isinstance(costs, pd.DataFrame):
        find_class_indices([*costs.index, *costs.columns], labels, "costs", all_labels)
        rows = {true_label: align_by_name(row, labels, "costs") for true_label, row in costs.iterrows()}
        align_by_name(dict.fromkeys(rows, 0), labels, "costs")  # raises for any class without a row
        return np.array([rows[label] for label in labels])
    if isinstance(costs, Mapping):
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in costs):
            raise ValueError(f"The keys of costs must be (true, predicted) pairs of labels; got {format_names(costs)}.")
        for pair, cost in costs.items():
            matrix[tuple(find_class_indices(pair, labels, "costs", all_labels))] = cost
    else:
        matrix = np.asarray(costs, float)
    if matrix.shape != (len(labels),) * 2 or not np.isfinite(matrix).all():
        raise ValueError(
            "costs must be a matrix of finite numbers, with a row (the true class) and a column (the predicted class) "
            f"for each of {format_names(labels)}; got shape {matrix.shape}."
        )
    return matrix


def decide(
    fit: Fit,
    table: Table,
    *,
    groups: Any,
    threshold: float | None,
    pos_label: Any,
    costs: Any,
    priors: Any,
    abstain_cost: float | None,
    min_typicality: float | None,
) -> pd.Series:
    """Return the decision for each row of `table`, or for each of its `groups`. See `BayesianLDA.decide`."""
    if costs is not None and (threshold is not None or pos_label is not None):
        raise ValueError("Pass either threshold and pos_label, or costs, because a threshold implies a cost matrix.")
    if abstain_cost is not None and not abstain_cost >= 0:
        raise ValueError(f"abstain_cost must not be negative; got {abstain_cost!r}.")
    validate_min_typicality(fit, min_typicality)
    fit.classes.validate_positional_order(costs, "costs")
    if pos_label is not None and threshold is None:
        threshold = 0.5
    cost_matrix = read_costs({} if costs is None else costs, fit.labels, fit.classes.labels)
    positive_mask = None
    if threshold is not None:  # the costs implied by the threshold, which are 0-1 loss at 0.5
        validate_threshold(threshold)
        positive_mask = read_positive_mask(fit.labels, pos_label, fit.classes.labels)
        if pd.api.types.is_list_like(pos_label):  # a binary problem, in which only the wrong side is an error
            cost_matrix[:] = 0
        cost_matrix[np.ix_(~positive_mask, positive_mask)] = 2 * threshold
        cost_matrix[np.ix_(positive_mask, ~positive_mask)] = 2 * (1 - threshold)
    pooling = ReplicatePooling.from_groups(fit, table, groups)
    proba = np.exp(pooling.pool_log_proba(compute_log_proba(apply_priors(fit, priors, positive_mask), table)))
    risk = proba @ cost_matrix
    class_indices = choose_classes(proba, positive_mask, threshold) if costs is None else risk.argmin(axis=1)
    if abstain_cost is not None:
        class_indices[risk[np.arange(len(risk)), class_indices] > abstain_cost] = -1
    if min_typicality is not None:
        typicality = pooling.pool_typicality(compute_typicality(fit, table).values)
        class_indices[typicality.max(axis=1) < min_typicality] = -1
    return pd.Series(fit.classes.build_categorical(fit.labels, class_indices), pooling.index, name="decision")


def compute_log_likelihood_ratio(fit: Fit, table: Table, a: Any, b: Any, groups: Any) -> pd.DataFrame:
    """Return log p(x | a) - log p(x | b) and its Monte Carlo error. See `BayesianLDA.log_likelihood_ratio`."""
    indices_a, indices_b = np.unique(fit.get_class_indices(a, "a")), np.unique(fit.get_class_indices(b, "b"))
    if not (len(indices_a) and len(indices_b)) or np.isin(indices_a, indices_b).any():
        raise ValueError(f"a and b must each name at least one class, and no class may be in both; got {a=} and {b=}.")
    class_indices, pooling = np.r_[indices_a, indices_b], ReplicatePooling.from_groups(fit, table, groups)

    def select_densities_and_errors(estimate: Estimate, _: WorkingRows) -> Array:
        log_densities = estimate.log_likelihood[class_indices]
        errors = np.zeros_like(log_densities) if estimate.error is None else estimate.error[class_indices]
        return np.vstack([log_densities, errors]).T

    # A uniform log_pi makes the number of draws used per row independent of the class priors.
    values = map_predictive(fit, table, np.zeros(len(fit.labels)), select_densities_and_errors, precise=True)
    # Each class is pooled before the classes are mixed, because all replicates of a specimen are from one class.
    log_densities, errors = np.hsplit(pooling.average_values(values), 2)

    def compute_log_mixture(columns: slice) -> tuple[Array, Array]:
        """Return log sum_k pi_k p(x | k) over `columns`, and its error assuming perfectly correlated class errors."""
        proportions = fit.training_proportions[class_indices[columns]]
        terms = log_densities[:, columns] + np.log(proportions / proportions.sum())
        total = logsumexp(terms, axis=1)
        return total, (np.exp(terms - total[:, None]) * errors[:, columns]).sum(axis=1)

    log_a, error_a = compute_log_mixture(slice(len(indices_a)))
    log_b, error_b = compute_log_mixture(slice(len(indices_a), None))
    return pd.DataFrame({"log_ratio": log_a - log_b, "mcse": np.hypot(error_a, error_b)}, pooling.index)
