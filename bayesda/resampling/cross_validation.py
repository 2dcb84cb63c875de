"""The cross-validation loop that every held-out score uses.

`folds` is always an array (fold, n) of the weight that each fold holds out of each row. A row with a frequency weight
above 1 can therefore be in several folds.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from bayesda.utils.arrays import Array
from bayesda.utils.progress import collect_with_progress


class Fold(NamedTuple):
    """A fold's `position` among all the folds, its `holdout_weights` (n,), and the indices of the held-out rows."""

    position: int
    holdout_weights: Array
    row_indices: Array


# Fits without a fold, and returns arrays whose first axis is the fold's rows.
type FoldScorer = Callable[[Fold], tuple[Array, ...]]


def score_folds(
    folds: Array, score_fold: FoldScorer, title: str, map_function: Callable[..., Iterable] = map
) -> list[Array]:
    """Call `score_fold` on each fold that holds out any weight, and concatenate each of its outputs over the folds.

    The rows of the results are those of `np.nonzero(folds)`. `title` labels the progress bar, and `map_function` may
    run the folds in parallel.
    """
    nonempty_folds = [Fold(i, weights, np.flatnonzero(weights)) for i, weights in enumerate(folds) if weights.any()]
    fold_outputs = collect_with_progress(title, map_function(score_fold, nonempty_folds), len(nonempty_folds))
    return [np.concatenate(outputs) for outputs in zip(*fold_outputs, strict=True)]


def cross_validate(folds: Array, score_fold: FoldScorer, title: str, *defaults: Array) -> list[Array]:
    """Return the outputs of `score_fold` in row order, each shaped like its array (n, ...) in `defaults`.

    A row that is in no fold gets its default, and a row that is in several folds gets its last score.
    """
    results = [default.copy() for default in defaults]
    row_indices = np.nonzero(folds)[1]
    for result, output in zip(results, score_folds(folds, score_fold, title), strict=bool(len(row_indices))):
        result[row_indices] = output
    return results
