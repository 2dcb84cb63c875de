"""Single-pass kernels for BayesianRDA's predictions. Rows are the last axis, so that the loops vectorize."""

import numpy as np

from bayesda.kernels.compilation import compile_in_place_kernel, compile_kernel
from bayesda.kernels.elementary import MAX_EXPONENT, exp, log
from bayesda.utils.arrays import Array

# The number of rows per tile, which keeps the scratch arrays in the L1 and L2 caches.
_TILE_SIZE = 128
# The number of features per pass over a tile. Loops are unrolled because memory access dominates.
UNROLL_STRIDE = 4
# Standardized values are clipped to this, so that no power overflows.
_MAX_MAGNITUDE = 1e30


@compile_kernel
def apply_yeo_johnson(z: Array, parameters: Array) -> Array:
    """Return (psi((z - center) / scale) - shift) / unit for `z` (p, n), where psi is the Yeo-Johnson transform.

    The columns of `parameters` (p, 5) are center, scale, skew = lambda - 1, shift and unit. NaN is preserved.
    """
    result = np.empty(z.shape)
    for j in range(len(z)):
        center, scale, skew, shift, unit = parameters[j]
        upper_factor, lower_factor = 1 / (unit * (skew + 1)), 1 / (unit * (skew - 1))
        inverse_scale, offset = 1 / scale, shift / unit
        for start in range(0, z.shape[1], _TILE_SIZE):
            inputs, outputs = z[j, start : start + _TILE_SIZE], result[j, start : start + _TILE_SIZE]
            for i in range(len(outputs)):  # two short loops pipeline better than one long loop
                magnitude = abs(inputs[i] - center) * inverse_scale
                outputs[i] = log(1 + (magnitude if magnitude < _MAX_MAGNITUDE else _MAX_MAGNITUDE))
            for i in range(len(outputs)):
                is_above_center = inputs[i] >= center
                power = exp(outputs[i] * (1 + skew if is_above_center else 1 - skew))
                transformed = (power - 1) * (upper_factor if is_above_center else lower_factor) - offset
                outputs[i] = transformed if inputs[i] == inputs[i] else np.nan
    return result


@compile_in_place_kernel
def _whiten_tile(whitener: Array, z: Array, tile: slice, whitened: Array) -> None:
    """Write whitener @ z[:, tile] to `whitened`, using a 2 x 4 block of the zero-padded `whitener` per pass."""
    last_feature = len(z) - 1
    for j in range(0, len(whitener), 2):
        first, second = whitened[j], whitened[j + 1]
        for m in range(j - j % UNROLL_STRIDE, len(whitener), UNROLL_STRIDE):
            a, b, c, d = whitener[j, m], whitener[j, m + 1], whitener[j, m + 2], whitener[j, m + 3]
            e, f, g, h = whitener[j + 1, m], whitener[j + 1, m + 1], whitener[j + 1, m + 2], whitener[j + 1, m + 3]
            v, w = z[m, tile], z[min(m + 1, last_feature), tile]
            x, y = z[min(m + 2, last_feature), tile], z[min(m + 3, last_feature), tile]
            for i in range(len(v)):
                upper = a * v[i] + b * w[i] + c * x[i] + d * y[i]
                lower = e * v[i] + f * w[i] + g * x[i] + h * y[i]
                if m <= j:
                    first[i], second[i] = upper, lower
                else:
                    first[i], second[i] = first[i] + upper, second[i] + lower


@compile_kernel
def write_scores(
    z: Array, whiteners: Array, group_indices: Array, centers: Array, student_t_parameters: Array, scores: Array
) -> None:
    """Write S Student-t log densities of `z` (p, n) to `scores` (S, n).

    Each is constant - exponent log(1 + rate |whiteners[group] z - center|^2), and `student_t_parameters` (S, 3) holds
    its constant, exponent and rate. `group_indices` (S,) is sorted. `centers` (S, q) and the upper-triangular
    `whiteners` (G, q, q) are zero-padded from p to a multiple of the unrolling stride.
    """
    q = centers.shape[1]
    whitened, distances = np.empty((q, _TILE_SIZE)), np.empty(_TILE_SIZE)
    for start in range(0, z.shape[1], _TILE_SIZE):
        tile = slice(start, start + _TILE_SIZE)
        for s in range(len(scores)):
            if s == 0 or group_indices[s] != group_indices[s - 1]:
                _whiten_tile(whiteners[group_indices[s]], z, tile, whitened)
            tile_scores = scores[s, tile]
            distances[:] = 0.0
            for j in range(0, q, UNROLL_STRIDE):
                a, b, c, d = centers[s, j], centers[s, j + 1], centers[s, j + 2], centers[s, j + 3]
                v, w, x, y = whitened[j], whitened[j + 1], whitened[j + 2], whitened[j + 3]
                for i in range(len(tile_scores)):
                    distances[i] += (v[i] - a) ** 2 + (w[i] - b) ** 2 + (x[i] - c) ** 2 + (y[i] - d) ** 2
            parameters = student_t_parameters[s]
            constant, exponent, rate = parameters[0], parameters[1], parameters[2]
            for i in range(len(tile_scores)):
                tile_scores[i] = constant - exponent * log(1 + rate * distances[i])


@compile_kernel
def compute_mixture_probabilities(scores: Array, weights: Array, return_log: bool) -> Array:
    """Return sum_m weights_m softmax_k(scores_m), shaped (K, n), for `scores` (M, K, n); or its log, if `return_log`.

    Odds are clipped below at about 1e-304.
    """
    member_count, class_count, n = scores.shape
    result = np.zeros((class_count, n))
    max_scores, normalizers, odds = np.empty(_TILE_SIZE), np.empty(_TILE_SIZE), np.empty((class_count, _TILE_SIZE))
    for start in range(0, n, _TILE_SIZE):
        row_count = min(_TILE_SIZE, n - start)
        for m in range(member_count):
            max_scores[:] = -np.inf
            normalizers[:] = 0.0
            for k in range(class_count):
                class_scores = scores[m, k, start:]
                for i in range(row_count):
                    max_scores[i] = class_scores[i] if class_scores[i] > max_scores[i] else max_scores[i]
            for k in range(class_count):
                class_scores, class_odds = scores[m, k, start:], odds[k]
                for i in range(row_count):
                    log_odds = class_scores[i] - max_scores[i]
                    class_odds[i] = exp(log_odds if log_odds > -MAX_EXPONENT else -MAX_EXPONENT)
                    normalizers[i] += class_odds[i]
            for i in range(row_count):
                normalizers[i] = weights[m] / normalizers[i]
            for k in range(class_count):
                proba, class_odds = result[k, start:], odds[k]
                for i in range(row_count):
                    proba[i] += normalizers[i] * class_odds[i]
        for k in range(class_count if return_log else 0):
            proba = result[k, start:]
            for i in range(row_count):
                proba[i] = log(proba[i])
    return result
