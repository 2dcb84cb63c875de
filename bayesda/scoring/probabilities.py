"""Class probabilities for the rows of a table, in blocks so that memory stays bounded."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from sklearn.utils import gen_batches

from bayesda.dataset.source import Batch, Source
from bayesda.inference.fit import Fit
from bayesda.predictive.averaging import Estimate
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.tables.columns import Columns
from bayesda.tables.containers import is_dask
from bayesda.tables.labels import find_unlabeled_rows, report_unlabeled_rows
from bayesda.tables.table import Table, read_table
from bayesda.utils.arrays import LOG_EPSILON, Array, log_softmax
from bayesda.utils.constants import BLOCK_SIZE
from bayesda.utils.messages import MonteCarloWarning, warn
from bayesda.utils.progress import progress_bar
from bayesda.utils.threads import thread_map_after_first

type Method = Literal["predict", "predict_proba", "predict_log_proba", "decision_function"]

# A Monte Carlo standard error this large can move a probability across a decision threshold.
LARGE_PROBABILITY_ERROR = 0.05
# A block has at least this many rows, to amortize the cost of reading the model.
_MIN_BLOCK_ROWS = 256
# The same minimum for scores under each of many draws.
_MIN_PER_DRAW_BLOCK_ROWS = 32
_MAX_ROWS_WITHOUT_PROGRESS = 16


def compute_block_row_count(fit: Fit, n_draws: int = 0) -> int:
    """Return the number of rows per block, which is smaller if each row is scored under `n_draws` draws."""
    if n_draws:
        return max(BLOCK_SIZE // (len(fit.labels) * n_draws), _MIN_PER_DRAW_BLOCK_ROWS)
    return max(BLOCK_SIZE // max(len(fit.labels) * (fit.space.n_axes + 4), len(fit.columns)), _MIN_BLOCK_ROWS)


def map_blocks(
    fit: Fit, table: Table, function: Callable[[WorkingRows], Array], *, n_draws: int = 0, axis: int = 0
) -> Array:
    """Apply `function` to blocks of rows in the working space, and concatenate the results along `axis`."""
    block_row_count = compute_block_row_count(fit, n_draws)

    def process_block(rows: slice) -> Array:
        z = fit.space.embed(table.read_finite_block(rows))
        if table.columns_with_unseen_levels and isinstance(z, IncompleteRows):
            z = replace(z, is_unseen=table.find_unseen_levels(rows)[:, fit.space.column_indices])
        return function(z)

    if len(table) <= _MAX_ROWS_WITHOUT_PROGRESS:  # a progress bar would double the run time
        return process_block(slice(block_row_count))
    blocks = list(gen_batches(len(table), block_row_count))
    with progress_bar("Scoring rows") as advance:
        for rows, values in zip(blocks, thread_map_after_first(process_block, blocks), strict=True):
            if not rows.start:
                result = np.empty_like(values, shape=(*values.shape[:axis], len(table), *values.shape[axis + 1 :]))
            result.swapaxes(0, axis)[rows] = values.swapaxes(0, axis)
            advance(1 / len(blocks))
    return result


def map_predictive(
    fit: Fit,
    table: Table,
    log_pi: Array,
    postprocess: Callable[[Estimate, WorkingRows], Array],
    *,
    precise: bool = False,
) -> Array:
    """Estimate each block's class log likelihoods, and concatenate the results of `postprocess(estimate, z)`.

    Warn if the Monte Carlo standard error of any probability exceeds `LARGE_PROBABILITY_ERROR`.
    """
    large_errors: list[Array] = []

    def process_block(z: WorkingRows) -> Array:
        estimate = fit.predictive.compute_log_likelihood(z, log_pi, precise=precise)
        if (error := estimate.probability_error) is not None:
            large_errors.append(error[error > LARGE_PROBABILITY_ERROR])
        return postprocess(estimate, z)

    result = map_blocks(fit, table, process_block)
    if noisy_row_count := sum(map(len, large_errors)):
        warn(
            f"The probabilities of {noisy_row_count} of {len(table)} rows have a Monte Carlo standard error above "
            f"{LARGE_PROBABILITY_ERROR} (up to {np.concatenate(large_errors).max():.2f}). This happens if a row is "
            "far from every class, so check the typicality of the rows: more draws do not help such a row. It also "
            "happens if a class has few rows for the number of features. Then refit with a larger value of draws, or "
            "use BayesianRDA, whose probabilities have no Monte Carlo error.",
            MonteCarloWarning,
        )
    return result


def compute_log_proba(fit: Fit, table: Table, log_pi: Array | None = None) -> Array:
    """Return posterior-predictive log probabilities (n, K) of the fitted classes. `log_pi` defaults to `fit.log_pi`."""
    log_proportions = fit.log_pi if log_pi is None else log_pi

    def normalize_estimate(estimate: Estimate, _: WorkingRows) -> Array:
        return log_softmax(estimate.log_likelihood + log_proportions[:, None]).T

    return map_predictive(fit, table, log_proportions, normalize_estimate)


def make_numeric_table(values: Array) -> Table:
    """Wrap already coded rows (n, all columns) in a Table."""
    return Table(values, Columns.from_count(values.shape[1]))


def _convert_log_joint(fit: Fit, method: Method, log_joint: Array) -> Array:
    """Convert log pi_k + log p(x | k), shaped (K, n), to the return value of the scikit-learn `method`."""
    if method == "predict":
        return fit.labels[log_joint.argmax(axis=0)]
    as_proba = method == "predict_proba"
    scores = fit.predictive.compute_probabilities(log_joint) if as_proba else log_joint
    if len(fit.classes.labels) > len(scores):
        if method == "decision_function":  # BaggingClassifier averages these scores, so they must be finite
            scores = fit.expand_classes(log_softmax(scores), LOG_EPSILON)
        else:
            scores = fit.expand_classes(scores, 0.0 if as_proba else -np.inf)
    if method == "decision_function" and len(scores) == 2:
        return scores[1] - scores[0]
    return (scores if as_proba else log_softmax(scores)).T


def classify(fit: Fit, method: Method, X: Any) -> Any:
    """Evaluate the scikit-learn `method` on `X`, lazily if `X` is a Dask collection."""
    if is_dask(X):
        from bayesda.dataset.dask_source import map_rows

        empty_result = _convert_log_joint(fit, method, np.zeros((len(fit.labels), 0)))
        return map_rows(X, partial(classify, fit, method), empty_result, fit.classes.labels)

    def convert_estimate(estimate: Estimate, _: WorkingRows) -> Array:
        return _convert_log_joint(fit, method, estimate.log_likelihood + fit.log_pi[:, None])

    return map_predictive(fit, read_table(X, fit.columns), fit.log_pi, convert_estimate)


def compute_accuracy(fit: Fit, source: Source) -> float:
    """Return the weighted fraction of labeled rows predicted correctly, in one pass that keeps labels aligned."""

    def count_correct(batch: Batch) -> Array:
        predicted = compute_log_proba(fit, make_numeric_table(batch.table.read_finite_block(batch.rows))).argmax(axis=1)
        labels = np.asarray(batch.source.labels)[batch.rows]
        is_labeled = ~find_unlabeled_rows(labels)
        is_correct = fit.labels[predicted[is_labeled]] == labels[is_labeled]
        weights = None if batch.weights is None else batch.weights[is_labeled]
        return np.r_[np.bincount(is_correct, weights, minlength=2), (~is_labeled).sum(), len(labels)]

    incorrect_weight, correct_weight, unlabeled_count, row_count = source.reduce(
        count_correct, operator.add, fit.columns
    )
    if unlabeled_count:
        report_unlabeled_rows(int(unlabeled_count), int(row_count))
    return float(correct_weight / (correct_weight + incorrect_weight))
