"""The result of leave-one-out cross-validation."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesda.evaluation.held_out import HeldOutScores, compute_held_out_scores
from bayesda.inference.fit import Fit
from bayesda.predictive.psis import GOOD_PARETO_K
from bayesda.resampling.groups import ObservationGroups
from bayesda.statistics.rows import Rows
from bayesda.statistics.weights import are_relative_weights, normalize_within_classes
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array

_METHOD_DESCRIPTIONS = {
    "exact": "exactly",
    "psis": "by Pareto-smoothed importance sampling",
    "downdate": "by an approximate update of the posterior",
    "refit": "by refitting the model",
    "folds": "by refitting the model without their fold",
    "alone": "by the prior class probabilities, because their class has no other observation",
    "unreliable": "by importance sampling that is unreliable",
}


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """The result of leave-one-out cross-validation, as returned by a model's `loo` method.

    The heading of the printed result says whether rows were left out singly or, where that is too slow, in folds.

    Attributes
    ----------
    proba : DataFrame
        The class probabilities of each training row, from a fit that excludes it. The columns are sorted by label.
    pointwise : DataFrame
        One row for each training row. `log_score` is the log probability of its true class, `correct` is whether that
        class is the most probable, and `weight` is its weight. `copies` is the total weight that was left out with it:
        that of its group or its duplicates. `method` is how it was scored: "exact", "psis" (importance sampling),
        "downdate" (an approximate update of the posterior), "refit", "folds" (ten-fold cross-validation), "alone" (the
        only observation of its class) or "unreliable". A sampled posterior adds the diagnostic `pareto_k`.
    elpd : float
        The expected log predictive density, which is the sum of the log scores. Higher is better. Weights that are not
        integers are first rescaled to sum to their effective sample size.
    se : float
        The standard error of `elpd`, in which a group counts once.
    log_loss : float
        The negative mean log score. Lower is better.
    error : float
        The weighted fraction of misclassified rows.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys
    >>> X, y = load_iris(return_X_y=True)
    >>> result = BayesianLDA(Jeffreys()).fit(X, y).loo(X, y)
    >>> result.pointwise.index[~result.pointwise["correct"]].tolist()
    [70, 83, 133]
    """

    proba: pd.DataFrame
    pointwise: pd.DataFrame
    _groups: ObservationGroups
    _method_description: str

    @property
    def elpd(self) -> float:
        """The expected log predictive density: the sum over the rows of the log probability of the true class."""
        return float(self.pointwise["log_score"] @ self.pointwise["weight"])

    @property
    def se(self) -> float:
        """The standard error of `elpd`."""
        return self._groups.compute_standard_error(self.pointwise["log_score"].to_numpy())

    @property
    def log_loss(self) -> float:
        """The mean over the rows of the negative log probability of the true class. Lower is better."""
        return -self.elpd / float(self.pointwise["weight"].sum())

    @property
    def error(self) -> float:
        """The weighted fraction of misclassified rows."""
        return float(np.average(~self.pointwise["correct"], weights=self.pointwise["weight"]))

    def __repr__(self) -> str:
        methods = self.pointwise["method"].value_counts()
        groups = f" in {self._groups.n_groups:,} groups" if self._groups.is_user_supplied else ""
        lines = [
            f"{self._method_description.capitalize()} of {len(self.proba):,} rows{groups}",
            f"The error rate is {self.error:.2%}, and the log-loss is {self.log_loss:.4f}.",
            f"The total log score (elpd) is {self.elpd:.2f}, with a standard error of {self.se:.2f}.",
        ]
        lines += [f"Rows scored {_METHOD_DESCRIPTIONS[str(name)]}: {count:,}." for name, count in methods.items()]
        if "pareto_k" in self.pointwise:
            count = (self.pointwise["pareto_k"] > GOOD_PARETO_K).sum()
            lines.append(f"Rows with a Pareto k above {GOOD_PARETO_K}, where importance sampling fails: {count:,}.")
        return "\n".join(lines)


def leave_one_out(fit: Fit, table: Table, rows: Rows) -> LeaveOneOut:
    """Run leave-one-out on the training `rows`, indexed like `table`. See `BayesianLDA.loo`."""
    return tabulate_loo(compute_held_out_scores(fit, rows), fit.labels, table.index)


def tabulate_loo(scores: HeldOutScores, labels: Array, index: pd.Index | None = None) -> LeaveOneOut:
    """Convert held-out `scores` to a LeaveOneOut with labeled tables."""
    groups = scores.groups
    if are_relative_weights(groups.weights):  # their scale is arbitrary, so elpd is summed over effective rows
        groups = replace(groups, weights=normalize_within_classes(groups.weights, np.zeros_like(groups.codes)))
    decisions = scores.log_proba.argmax(axis=1) if scores.decisions is None else scores.decisions
    columns = {
        "log_score": scores.log_proba[np.arange(len(groups.codes)), groups.codes],
        "correct": decisions == groups.codes,
        "weight": groups.weights,
        "copies": groups.compute_observation_weights() * (groups.weights > 0),
        "method": scores.method,
    }
    if scores.pareto_k is not None:
        columns["pareto_k"] = scores.pareto_k
    proba = pd.DataFrame(np.exp(scores.log_proba), index, pd.Index(labels, name="label"))
    return LeaveOneOut(proba, pd.DataFrame(columns, index), groups, scores.describe_method())
