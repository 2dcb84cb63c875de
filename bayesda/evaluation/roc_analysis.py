"""The ROC curve and its area, with intervals from the Bayesian bootstrap."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score, roc_curve

from bayesda.resampling.groups import ObservationGroups
from bayesda.scoring.intervals import Interval
from bayesda.utils.arrays import Array
from bayesda.utils.constants import JEFFREYS_PSEUDOCOUNT, MAX_REPORT_DRAW_COUNT, MIN_INTERVAL_DRAW_COUNT

# The number of score bins in the Bayesian bootstrap of the ROC curve, which is finer than a plot resolves.
_ROC_BINS = 500


@dataclass(frozen=True)
class BinaryScores:
    """Each row's `log_odds` (n,) of being positive, the mask `is_positive` (n,), and the `seed` of the bootstrap."""

    log_odds: Array
    is_positive: Array
    groups: ObservationGroups
    seed: int

    def bootstrap_rates(self, n_draws: int = MAX_REPORT_DRAW_COUNT) -> tuple[Array, Array]:
        """Return Bayesian-bootstrap draws (S, bins + 1) of the false and true positive rates, over binned scores."""
        score = -self.log_odds
        rng = np.random.default_rng(self.seed)
        distinct = np.unique(score[self.groups.weights > 0])
        edges = distinct[np.linspace(-1, len(distinct) - 1, min(len(distinct), _ROC_BINS) + 1)[1:].round().astype(int)]
        bins = np.searchsorted(edges, score).clip(max=len(edges) - 1)
        rates = []
        for row_mask in (~self.is_positive, self.is_positive):
            groups = self.groups.restrict_to_rows(row_mask)
            counts = np.bincount(bins, groups.weights, len(edges)) * groups.effective_size / (groups.weights.sum() or 1)
            # A prior count, spread over the bins, avoids a zero-width interval under perfect separation.
            mass = rng.dirichlet(counts + JEFFREYS_PSEUDOCOUNT / len(edges), n_draws)
            rates.append(np.pad(np.cumsum(mass, 1), ((0, 0), (1, 0))))
        return rates[0], rates[1]

    def tabulate_curve(self, interval: Interval) -> pd.DataFrame:
        """Return the points of the ROC curve, with a pointwise band for the sensitivity and a probability threshold."""
        fpr, tpr, log_odds = roc_curve(
            self.is_positive, self.log_odds, sample_weight=self.groups.weights, drop_intermediate=False
        )
        # A threshold midway between adjacent probabilities gives the same point after rounding, and with > or >=.
        proba = expit(log_odds[1:])
        thresholds = np.r_[1, (proba[:-1] + proba[1:]) / 2, 0]
        if len(fpr) > 2 * _ROC_BINS:  # subsample points evenly along the curve
            point_indices = np.unique(
                np.searchsorted(fpr + tpr, np.linspace(0, 2, 2 * _ROC_BINS)).clip(max=len(fpr) - 1)
            )
            fpr, tpr, thresholds = fpr[point_indices], tpr[point_indices], thresholds[point_indices]
        curves = np.array([np.interp(fpr, *draw) for draw in zip(*self.bootstrap_rates(), strict=True)])
        lower, upper = interval.compute_bounds(curves.T).T
        return pd.DataFrame(
            {
                "false_positive_rate": fpr,
                "sensitivity": tpr,
                "lower": np.minimum(lower, tpr),
                "upper": np.maximum(upper, tpr),
                "threshold": thresholds,
            }
        )


def estimate_mean_auc(contrasts: list[BinaryScores], interval: Interval) -> Array:
    """Return the mean AUC of the `contrasts` that have positive and negative rows, as (estimate, lower, upper)."""
    contrasts = [scores for scores in contrasts if np.ptp(scores.is_positive[scores.groups.weights > 0].astype(int))]
    if not contrasts:
        return np.full(3, np.nan)
    estimate = np.mean(
        [
            roc_auc_score(scores.is_positive, scores.log_odds, sample_weight=scores.groups.weights)
            for scores in contrasts
        ]
    )
    n_draws = max(MAX_REPORT_DRAW_COUNT // len(contrasts), MIN_INTERVAL_DRAW_COUNT)
    draws = np.array([np.trapezoid(*scores.bootstrap_rates(n_draws)[::-1]) for scores in contrasts])
    # The per-class AUCs are dependent. Assuming that they are comonotonic gives a conservative interval.
    lower, upper = interval.compute_bounds(np.sort(draws).mean(axis=0))
    return np.array([estimate, min(lower, estimate), max(upper, estimate)])
