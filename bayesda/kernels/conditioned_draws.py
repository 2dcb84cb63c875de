"""Mahalanobis distances under posterior draws that an affine map T has conditioned on a new row."""

import numpy as np

from bayesda.kernels.compilation import compile_kernel
from bayesda.utils.arrays import Array


@compile_kernel
def compute_conditioned_distances(
    z: Array, labels: Array, maps: Array, locations: Array, offsets: Array, r: Array, whiteners: Array
) -> Array:
    """Return r |A (sqrt(r) T^-1 (z - location_k) - offset_k)|^2, shaped (K, S, n).

    Rows are the last axis, so that the loops vectorize.

    Parameters
    ----------
    z, labels
        (q, n) and (S, n): the rows, and the class of each row under each draw.
    maps
        (K, n, 3, q): v, u and the diagonal of D^-1 for each class and row, where T^-1 = (I - v u') D^-1.
    locations, offsets, r
        (S, K, q), (S, K, q) and (S, K). r applies to the class in `labels`, and is 1 for the other classes.
    whiteners
        A, (G, S, q, q). T is the identity for every covariance except that of the class in `labels`.
    """
    q, n = z.shape
    draw_count, class_count, _ = locations.shape
    is_shared = len(whiteners) == 1
    distances = np.zeros((class_count, draw_count, n))
    selected_maps, transformed, whitened = np.empty((3, q, n)), np.empty((q, n)), np.empty((q, n))
    is_mapped, root_r, projections = np.empty(n), np.empty(n), np.empty(n)
    for s in range(draw_count):
        for i in range(n):
            if s == 0 or labels[s, i] != labels[s - 1, i]:
                for component in range(3):
                    for j in range(q):
                        selected_maps[component, j, i] = maps[labels[s, i], i, component, j]
        for k in range(class_count):
            class_root_r = np.sqrt(r[s, k])
            for i in range(n):
                is_mapped[i] = is_shared or labels[s, i] == k
                root_r[i] = class_root_r if labels[s, i] == k else 1.0
                projections[i] = 0.0
            for j in range(q):
                row, values, center = transformed[j], z[j], locations[s, k, j]
                u, inverse_scale = selected_maps[1, j], selected_maps[2, j]
                for i in range(n):
                    row[i] = (values[i] - center) * (is_mapped[i] * inverse_scale[i] + (1 - is_mapped[i]))
                for i in range(n):
                    projections[i] += is_mapped[i] * u[i] * row[i]
            for j in range(q):
                row, v, offset = transformed[j], selected_maps[0, j], offsets[s, k, j]
                for i in range(n):
                    row[i] = root_r[i] * (row[i] - projections[i] * v[i]) - offset
            np.dot(whiteners[0 if is_shared else k, s], transformed, whitened)
            class_distances = distances[k, s]
            for j in range(q):
                row = whitened[j]
                for i in range(n):
                    class_distances[i] += (root_r[i] * row[i]) ** 2
    return distances
