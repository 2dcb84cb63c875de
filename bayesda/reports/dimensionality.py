"""Canonical correlations, and tests of the number of dimensions in which the class means differ."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc, ndtr, ndtri

from bayesda.evaluation.held_out import TooFewRowsError, find_singleton_rows
from bayesda.inference.fit import Fit
from bayesda.inference.pipeline import fit_linear_surrogate
from bayesda.latent.missing_values import compute_complete_statistics
from bayesda.latent.training_data import TrainingData
from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.reports.effective_statistics import (
    compute_effective_standardized,
    compute_effective_statistics,
    compute_mean_weights,
)
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import make_stratified_folds
from bayesda.resampling.simulation import simulate_rows
from bayesda.scoring.projection import CanonicalAxes, Projection
from bayesda.statistics.collinearity import find_independent_columns
from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SIGNIFICANCE_LEVEL
from bayesda.utils.progress import progress_bar

# Under the null hypothesis each pair of rows contributes twice to a held-out correlation (each row is held out once),
# which doubles its variance.
_HELD_OUT_VARIANCE_FACTOR = 2.0
# With fewer rows the test has no power, and would report no difference between classes that are far apart.
_MIN_SCORED_ROWS = 6


def has_few_rows_per_feature(fit: Fit) -> bool:
    """Return whether there are so few rows per feature that in-sample canonical scores separate arbitrary labels."""
    if fit.standardized is None:
        return False
    return compute_effective_statistics(fit).within_df < WELL_CONDITIONED_ROWS_PER_FEATURE * fit.space.n_features


@progress_bar("Testing dimensions")
def compute_dimension_table(fit: Fit) -> pd.DataFrame:
    """Return the correlation, Wilks' lambda and p-value of each canonical variate.

    A variate is `supported` if its test and all preceding tests are significant. An imported posterior without training
    data has no tests, and all its variates are marked as supported.
    """
    rank = min(len(fit.labels) - 1, fit.space.n_features)
    table = pd.DataFrame(
        np.nan, pd.RangeIndex(1, rank + 1, name="component"), ["correlation", "wilks_lambda", "p_value"]
    )
    if (data := fit.standardized) is None:
        return table.assign(supported=True)
    wilks_weight = _compute_wilks_weight(fit) if find_independent_columns(data.pooled_scatter).all() else 0
    if wilks_weight == 1:
        table["correlation"], table["wilks_lambda"], table["p_value"] = _run_wilks_tests(fit, rank)
    else:
        table["correlation"], p_values = _run_held_out_tests(fit, rank)
        if wilks_weight:
            p_values = _combine_p_values(_run_wilks_tests(fit, rank)[2], p_values, wilks_weight)
        table["p_value"] = p_values
    return table.assign(supported=(table["p_value"] < SIGNIFICANCE_LEVEL).cummin())


def _compute_wilks_weight(fit: Fit) -> float:
    """Return the weight of Wilks' test, which has no power at one degree of freedom per feature."""
    df_per_feature = compute_effective_statistics(fit).within_df / fit.space.n_features
    return float(np.interp(df_per_feature, [1, WELL_CONDITIONED_ROWS_PER_FEATURE], [0, 1]))


def _combine_p_values(first: Array, second: Array, first_weight: float) -> Array:
    """Return the p-values of a weighted mean of two z scores, whose variance is at most 1 at any correlation."""
    z_scores = ndtri(np.clip([first, second], np.finfo(float).tiny, 1 - np.finfo(float).eps))
    return ndtr(np.array([first_weight, 1 - first_weight]) @ z_scores)


def _run_wilks_tests(fit: Fit, rank: int) -> tuple[Array, Array, Array]:
    """Return the sample correlations r_i, Lambda_i = prod_{j >= i} (1 - r_j^2), and p-values from Rao's (1951) F.

    The test weights the classes by `compute_mean_weights`, which equals the class counts unless a class has a
    significantly larger variance than the others.
    """
    data = compute_effective_standardized(fit)

    def compute_log_lambdas(weights: Array) -> Array:
        total = weights.sum()
        eigenvalues = (
            CanonicalAxes.from_means(
                data.means, np.linalg.cholesky(data.pooled_scatter / total), weights / total
            ).singular_values
            ** 2
        )
        return -np.cumsum(np.log1p(eigenvalues)[::-1])[::-1]

    n_classes = np.count_nonzero(data.counts)
    p = data.n_features - np.arange(rank)
    q = np.maximum(n_classes - 1 - np.arange(rank), 1)
    power = np.where(p * q > 2, np.sqrt(np.abs(p**2 * q**2 - 4) / np.maximum(p**2 + q**2 - 5, 1)), 1)
    df = (data.counts.sum() - 1 - (data.n_features + n_classes) / 2) * power - p * q / 2 + 1
    f_ratio = np.expm1(-compute_log_lambdas(compute_mean_weights(data)) / power) * df / (p * q)
    log_lambda = compute_log_lambdas(data.counts)
    correlations = np.sqrt(np.abs(np.expm1(-np.diff(log_lambda, append=0))))
    return correlations, np.exp(log_lambda), fdtrc(p * q, df, f_ratio)


def _run_held_out_tests(fit: Fit, rank: int) -> tuple[Array, Array]:
    """Return the correlations, with p-values, between held-out scores and the scores of the class means.

    The rows are simulated from the training statistics; see `evaluation/simulated_cv.py`.
    """
    rows = simulate_rows(compute_effective_statistics(fit), fit.space, fit.make_rng("dimensions"))
    if (np.bincount(rows.codes) > 1).sum() < 2:  # held-out rows of a single class cannot show a difference
        return np.full(rank, np.nan), np.full(rank, np.nan)
    try:
        held_out = compute_held_out_variates(fit, rows)
    except TooFewRowsError:
        return np.full(rank, np.nan), np.full(rank, np.nan)
    scores, class_scores = (values[held_out.is_scored, :rank] for values in (held_out.scores, held_out.class_scores))
    fisher_df = len(scores) - 3
    if len(scores) < _MIN_SCORED_ROWS:
        return np.full(rank, np.nan), np.full(rank, np.nan)
    products = scores * class_scores
    norm_products = np.sqrt((scores**2).sum(axis=0) * (class_scores**2).sum(axis=0))
    correlations = products.sum(axis=0) / np.maximum(norm_products, np.finfo(float).tiny)
    z = np.arctanh(correlations.clip(-1 + 1e-12, 1 - 1e-12)) * np.sqrt(fisher_df / _HELD_OUT_VARIANCE_FACTOR)
    return np.maximum(correlations, 0), ndtr(-z)


@dataclass(frozen=True)
class HeldOutVariates:
    """Cross-validated canonical scores.

    `scores` (n, r) come from the fold that excludes each row, and `class_scores` (n, r) are the scores of the row's
    class mean in that fold. `aligned_scores` (n, r) are `scores` rotated to the axes of the full fit. `is_scored` (n,)
    masks the rows that could be held out. `unlabeled_scores` (m, r) are the aligned scores of the unlabeled rows,
    averaged over the folds.
    """

    scores: Array
    class_scores: Array
    aligned_scores: Array
    is_scored: Array
    unlabeled_scores: Array


@progress_bar("Leaving rows out")
def compute_held_out_variates(fit: Fit, rows: Rows, unlabeled_values: Array | None = None) -> HeldOutVariates:
    """Cross-validate the canonical variates of closed-form LDA. Rows of singleton classes are not scored."""
    preprocessed_rows = fit.preprocess_rows(rows)
    training = TrainingData(compute_complete_statistics(preprocessed_rows, fit.require_statistics()), preprocessed_rows)
    groups = training.assign_groups(fit.space).require_groups()
    is_scored = ~find_singleton_rows(groups)
    rank = min(len(fit.labels) - 1, fit.space.n_features)
    full_fit_centers = Projection.from_fit(fit, rank).apply(fit.posterior.mean_location())
    unlabeled_values = rows.values[:0] if unlabeled_values is None else unlabeled_values
    unlabeled_scores_by_fold = []

    def score_fold(fold: Fold) -> tuple[Array, Array, Array]:
        fold_fit = fit_linear_surrogate(fit, training.exclude_fold(fold.holdout_weights).statistics)
        projection = Projection.from_fit(fold_fit, rank)
        centers = projection.apply(fold_fit.require_standardized().means)
        centers /= np.maximum(np.sqrt(fit.pi @ centers**2), np.finfo(float).tiny)
        left, _, right = np.linalg.svd(centers.T @ (fit.pi[:, None] * full_fit_centers))
        if len(unlabeled_values):
            unlabeled_scores_by_fold.append(projection.apply(fold_fit.space.embed(unlabeled_values)) @ left @ right)
        fold_scores = projection.apply(fold_fit.space.embed(rows.values[fold.row_indices]))
        return fold_scores, centers[rows.codes[fold.row_indices]], fold_scores @ left @ right

    folds = make_stratified_folds(groups) * is_scored
    scores, class_scores, aligned_scores = cross_validate(
        folds, score_fold, "Refitting", *np.zeros((3, len(rows), rank))
    )
    unlabeled_scores = np.mean(unlabeled_scores_by_fold, axis=0) if unlabeled_scores_by_fold else aligned_scores[:0]
    return HeldOutVariates(scores, class_scores, aligned_scores, is_scored, unlabeled_scores)
