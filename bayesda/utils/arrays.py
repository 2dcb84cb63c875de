"""The array type, and fast versions of operations whose library overhead is significant in a fit or a prediction.

`python -m benchmarks.plumbing` times them. SciPy's softmax alone would make a one-row prediction a third slower.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

# The finite substitute for log(0). It is where scikit-learn's `log_loss` clips.
LOG_EPSILON = float(np.log(np.finfo(float).eps))
# The floor that keeps the logarithm of a probability finite.
MIN_PROBABILITY = float(np.finfo(float).tiny)
_TARGET_ROW_LENGTH = 1024


def log_softmax(scores: Array, axis: int = 0) -> Array:
    """Return scores - log sum exp(scores). The default `axis` is 0 because class scores have shape (K, n)."""
    shifted = scores - scores.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted


def softmax_in_place(scores: Array) -> Array:
    """Overwrite scores (K, ...) with exp(scores) / sum exp(scores), and return them."""
    scores -= scores.max(axis=0)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores


def sample_classes(weights: Array, thresholds: Array) -> Array:
    """Return the first class whose cumulative sum of `weights` (K, ...) reaches each threshold. cumsum is slower."""
    class_indices, cumulative_weights = np.zeros(thresholds.shape, int), np.zeros(weights.shape[1:])
    for class_weights in weights[:-1]:
        cumulative_weights += class_weights
        class_indices += cumulative_weights < thresholds
    return class_indices


def reshape_to_long_rows(values: Array) -> tuple[Array, Array]:
    """Split `values` (n, p) into two views: shape (n // m, m p), with m rows in each, and the remaining rows.

    A column-wise NumPy operation has an overhead per row, so a few long rows are much faster than many short ones.
    """
    n, p = values.shape
    m = max(_TARGET_ROW_LENGTH // p, 1) if values.flags.c_contiguous else 1
    return values[: n - n % m].reshape(-1, m * p), values[n - n % m :]


def compute_sum_of_squares(values: Array) -> float:
    """Return the sum of squares, which is the fastest single pass that detects a NaN, infinite or huge value."""
    flat = values.ravel("K")
    return float(np.vdot(flat, flat))
