"""Estimate the weight w of the other classes' rows in each class's covariance, by leave-one-out prediction.

The scale of class k is Psi_k = (1 - w) (W_k + lam_k I) + w (W + lam I), so w = 1 is LDA. The marginal likelihood is
unsuitable: with correlated features, it favors unequal covariances for any two samples. The criterion is the sum of two
leave-one-out log scores of the rows' offsets from their class means:

- that of the label, which rejects a difference between the covariances unless it predicts the class;
- that of the offset, per feature, which determines w where the labels are predicted equally well, or with many rows.

Given its scatter F'F, a Gaussian class's offsets are distributed as F'u, for u uniform on a sphere. Such rows replace
the training rows, so only the statistics are needed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, expit, gammaln, log_expit, log_softmax, softmax

from bayesda.empirical_bayes.held_out_variance import count_distinct_rows
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR, SUBSAMPLE_ROW_COUNT

# The range of logit w. At its ends, the other classes' scatter or the class's excess weight is near rounding error.
_LOGIT_RANGE = (-30, 20)
# In a scatter, rows of unequal weight or scale look like a covariance of their class alone. If the covariances are
# equal, the leverages allow for this relative variance of the rows' scales: that of a t with 8 degrees of freedom.
_ROW_SCALE_VARIANCE = 0.5


@dataclass(frozen=True)
class _ClassOffsets:
    """The `factor` F (r, q) of a class with `count` distinct offsets of weight `repeats`, and synthetic `rows` F'u."""

    factor: Array
    rows: Array
    count: float
    repeats: float

    @classmethod
    def from_scatter(cls, scatter: Array, mean: Array, df: float, p: int, row_count: int) -> _ClassOffsets:
        """Generate `row_count` rows. The class `mean` orients the axes, so the order of the features has no effect."""
        eigenvalues, axes = np.linalg.eigh(scatter)
        count, repeats = count_distinct_rows(eigenvalues, df, p)
        factor = (axes * np.copysign(np.sqrt(np.maximum(eigenvalues, 0)), mean @ axes)).T[::-1]
        factor = factor[: int(np.ceil(count))]
        coordinates = np.random.default_rng(0).standard_normal((len(factor), row_count))
        squared_norms = (coordinates**2).sum(axis=0)
        if (remaining_df := count - len(factor)) > 0:
            squared_norms += chdtri(remaining_df, (np.arange(row_count) + 0.5) / row_count)
        return cls(factor, (coordinates / np.sqrt(squared_norms)).T @ factor, count, repeats)


def _compute_held_out_log_density(
    distances: Array,
    weights: Array,
    repeats: Array | float,
    log_det: Array,
    wishart_df: Array,
    p: int,
    row_scale_variance: float,
) -> Array:
    """Return the log predictive density of rows, up to a constant, after removing each from the posterior.

    A row x with `repeats` copies has `distances` repeats x' Psi^-1 x, and each copy has the weight `weights` in Psi.
    """
    leverages = weights * distances
    determinant_ratio = np.maximum(1 - leverages, POSITIVE_FLOOR) / (1 + row_scale_variance * leverages)
    exponent = (wishart_df - weights * repeats + 1) / 2
    log_normalizer = gammaln(exponent) - gammaln(exponent - p / 2) - (log_det + np.log(determinant_ratio)) / 2
    return log_normalizer - exponent * np.log1p(distances / (repeats * determinant_ratio))


def _compute_equal_size_probability(classes: list[_ClassOffsets], pooled_eigenvalues: Array) -> float:
    """Return the probability that the classes have one total variance, against log totals that are standard normal."""
    counts = np.array([offsets.count for offsets in classes])
    totals = np.array([(offsets.factor**2).sum() / offsets.repeats for offsets in classes]) / counts
    log_totals = np.log(totals.clip(POSITIVE_FLOOR))
    # The relative variance of a row's squared norm.
    norm_variance = _ROW_SCALE_VARIANCE + 2 * (pooled_eigenvalues**2).sum() / pooled_eigenvalues.sum() ** 2
    precisions = 1 / (norm_variance / counts + np.array([[0], [1]]))
    residuals = log_totals - (precisions @ log_totals / precisions.sum(axis=1))[:, None]
    log_likelihood = (np.log(precisions) - precisions * residuals**2).sum(axis=1) - np.log(precisions.sum(axis=1))
    return float(softmax(log_likelihood / 2)[0])


def estimate_pooling(standardized: StandardizedStatistics, class_shrinkage: Array, pooled_shrinkage: float) -> float:
    """Return w at the mean of logit w, given lam_k (K,) and lam. The hyperprior is Beta(1/2, 1/2)."""
    p, df = standardized.n_features, standardized.get_group_df(shared=False)
    if len(class_indices := np.flatnonzero(df >= 1)) < 2 or not standardized.pooled_scatter.any():
        return 1.0
    row_count = -(-SUBSAMPLE_ROW_COUNT // len(class_indices))
    classes = [
        _ClassOffsets.from_scatter(standardized.scatter[k], standardized.means[k], df[k], p, row_count)
        for k in class_indices
    ]
    rows = np.vstack([offsets.rows for offsets in classes])
    repeats = np.array([offsets.repeats for offsets in classes])[:, None]
    eigenvalues, axes = np.linalg.eigh(standardized.pooled_scatter)
    whitener = axes / np.sqrt(np.maximum(eigenvalues, 0) + pooled_shrinkage)
    allowance = _ROW_SCALE_VARIANCE * _compute_equal_size_probability(classes, eigenvalues)
    logits = np.arange(*_LOGIT_RANGE, dtype=float)
    w, complement = expit(logits)[:, None, None], expit(-logits)[:, None, None]

    # Arrays are (grid, classes, rows). One basis per class makes Psi_k diagonal for every w.
    log_densities, offset_scores = [], np.zeros_like(w)
    for k, offsets in zip(class_indices, classes, strict=True):
        class_scale = standardized.scatter[k] + class_shrinkage[k] * np.eye(len(whitener))
        ratios, rotation = np.linalg.eigh(whitener.T @ class_scale @ whitener)
        basis, spectrum = whitener @ rotation, complement * np.maximum(ratios, 0) + w
        log_det = np.log(spectrum).sum(axis=-1, keepdims=True)
        log_det += standardized.n_null_dims * np.log(complement * class_shrinkage[k] / pooled_shrinkage + w)
        wishart_df = complement * (class_shrinkage[k] + df[k]) + w * (pooled_shrinkage + df.sum()) + p + 1
        distances = (1 / spectrum[:, 0] @ (basis.T @ rows.T) ** 2).reshape(len(logits), len(classes), row_count)
        weights = np.where((class_indices == k)[:, None], 1, w)
        log_densities.append(
            _compute_held_out_log_density(distances, weights, repeats, log_det, wishart_df, p, allowance)
        )
        mean_distance = (((offsets.factor @ basis) ** 2).sum(axis=0) / spectrum).sum(-1, keepdims=True) / offsets.count
        offset_scores += offsets.count * _compute_held_out_log_density(
            mean_distance, np.ones(1), offsets.repeats, log_det, wishart_df, p, allowance
        )
    # The synthetic rows of a class are no more informative than its distinct rows.
    counts = np.minimum([offsets.count for offsets in classes], row_count)
    log_proba = log_softmax(np.array(log_densities) + np.log(counts)[:, None, None, None], axis=0)
    label_scores = counts @ np.einsum("kgki->kg", log_proba) / row_count
    log_posterior = label_scores + offset_scores.ravel() / p + (log_expit(logits) + log_expit(-logits)) / 2
    return float(expit(softmax(log_posterior) @ logits))
