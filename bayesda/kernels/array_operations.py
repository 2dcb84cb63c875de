"""Array operations for the kernels: copying, small dense linear algebra, and ranking.

At these sizes the overhead of a BLAS call exceeds its work, and its lock serializes parallel chains.
"""

import math

import numpy as np
from numba.extending import register_jitable

from bayesda.kernels.compilation import compile_in_place_kernel, compile_kernel
from bayesda.utils.arrays import Array

# A pivot below this fraction of its diagonal entry is rounding error, and might be negative.
_MIN_RELATIVE_PIVOT = 1e-15


@compile_in_place_kernel
def copy_array(source: Array, target: Array) -> None:
    """Copy between two contiguous arrays. Slice assignment would take numba seconds longer to compile."""
    flat_source, flat_target = source.flat, target.flat
    for i in range(source.size):
        flat_target[i] = flat_source[i]


@compile_in_place_kernel
def factorize_cholesky(matrix: Array) -> None:
    """Overwrite a positive definite matrix (p, p) with its lower Cholesky factor."""
    factorize_lower_triangle(matrix)
    for i in range(len(matrix)):
        for j in range(i):
            matrix[j, i] = 0.0


@compile_in_place_kernel
def factorize_lower_triangle(matrix: Array) -> None:
    """Overwrite the lower triangle of a positive definite matrix (p, p) with its Cholesky factor."""
    last = len(matrix) - 1
    for j in range(0, last + 1, 2):  # 3 x 2 entries per pass, because loop overhead and memory access dominate
        next_j = min(j + 1, last)
        u, v = matrix[j], matrix[next_j]
        uu = uv = vv = 0.0
        for k in range(j):
            uu += u[k] * u[k]
            uv += u[k] * v[k]
            vv += v[k] * v[k]
        u[j] = math.sqrt(max(u[j] - uu, _MIN_RELATIVE_PIVOT * u[j]))
        if j == last:
            break
        v[j] = coupling = (v[j] - uv) / u[j]
        v[next_j] = math.sqrt(max(v[next_j] - vv - coupling**2, _MIN_RELATIVE_PIVOT * v[next_j]))
        u_inverse, v_inverse = 1 / u[j], 1 / v[next_j]
        for i in range(j + 2, last + 1, 3):
            a, b, c = matrix[i], matrix[min(i + 1, last)], matrix[min(i + 2, last)]
            au, bu, cu, av, bv, cv = a[j], b[j], c[j], a[next_j], b[next_j], c[next_j]
            for k in range(j):
                au, bu, cu = au - a[k] * u[k], bu - b[k] * u[k], cu - c[k] * u[k]
                av, bv, cv = av - a[k] * v[k], bv - b[k] * v[k], cv - c[k] * v[k]
            au, bu, cu = au * u_inverse, bu * u_inverse, cu * u_inverse
            a[j], a[next_j] = au, (av - au * coupling) * v_inverse
            b[j], b[next_j] = bu, (bv - bu * coupling) * v_inverse
            c[j], c[next_j] = cu, (cv - cu * coupling) * v_inverse


@register_jitable(inline="always")
def eliminate_row(entries: Array, solved: Array, i: int) -> None:
    """Subtract sum_{k<i} entries_k solved_k from row `i` of the lower-triangular `solved`, for forward substitution."""
    row = solved[i]
    blocked_count = i - i % 4
    for k in range(0, blocked_count, 4):  # four rows per pass, because memory access dominates
        a, b, c, d = entries[k], entries[k + 1], entries[k + 2], entries[k + 3]
        for j in range(k + 4):
            row[j] -= a * solved[k, j] + b * solved[k + 1, j] + c * solved[k + 2, j] + d * solved[k + 3, j]
    for k in range(blocked_count, i):
        a = entries[k]
        for j in range(k + 1):
            row[j] -= a * solved[k, j]


@compile_in_place_kernel
def solve_lower(factor: Array, matrix: Array) -> None:
    """Overwrite `matrix` with factor^-1 matrix. Both are lower triangular (p, p)."""
    for i in range(len(factor)):
        eliminate_row(factor[i], matrix, i)
        inverse = 1 / factor[i, i]
        for j in range(i + 1):
            matrix[i, j] *= inverse


@compile_in_place_kernel
def whiten_vector(factor: Array, vector: Array) -> None:
    """Overwrite `vector` with factor^-1 vector, for a lower-triangular factor."""
    for i in range(len(vector)):
        remainder = vector[i]
        for k in range(i):
            remainder -= factor[i, k] * vector[k]
        vector[i] = remainder / factor[i, i]


@compile_in_place_kernel
def multiply_triangular(first: Array, second: Array, product: Array, is_lower: bool) -> None:
    """Write the lower triangle of first second' to `product`. Both (p, p) are lower triangular, or both upper."""
    p = len(first)
    for i in range(0, p, 2):  # 2 x 2 entries per pass, because memory access dominates
        next_i = min(i + 1, p - 1)
        for j in range(0, i + 1, 2):
            next_j = min(j + 1, p - 1)
            columns = slice(0, next_j + 1) if is_lower else slice(i, p)
            a, b, c, d = first[i, columns], first[next_i, columns], second[j, columns], second[next_j, columns]
            ac = ad = bc = bd = 0.0
            for k in range(len(a)):
                ac += a[k] * c[k]
                ad += a[k] * d[k]
                bc += b[k] * c[k]
                bd += b[k] * d[k]
            product[i, j], product[i, next_j], product[next_i, j], product[next_i, next_j] = ac, ad, bc, bd


@compile_in_place_kernel
def invert_matrix(matrix: Array, scratch: Array) -> None:
    """Overwrite a positive definite matrix (p, p), of which the lower triangle is read, with its inverse."""
    p = len(matrix)
    factorize_lower_triangle(matrix)
    for i in range(p):
        for j in range(p):
            scratch[i, j] = i == j
    solve_lower(matrix, scratch)
    for i in range(p):
        for j in range(i):
            scratch[j, i], scratch[i, j] = scratch[i, j], 0.0
    multiply_triangular(scratch, scratch, matrix, False)
    for i in range(p):
        for j in range(i):
            matrix[j, i] = matrix[i, j]


@compile_in_place_kernel
def add_outer_product(matrix: Array, weight: float, vector: Array) -> None:
    """Add weight * vector vector' to `matrix`."""
    p = len(vector)
    blocked_count = p - p % 4
    for i in range(0, blocked_count, 4):
        a, b, c, d = weight * vector[i], weight * vector[i + 1], weight * vector[i + 2], weight * vector[i + 3]
        for j in range(p):
            entry = vector[j]
            matrix[i, j] += a * entry
            matrix[i + 1, j] += b * entry
            matrix[i + 2, j] += c * entry
            matrix[i + 3, j] += d * entry
    for i in range(blocked_count, p):
        a = weight * vector[i]
        for j in range(p):
            matrix[i, j] += a * vector[j]


@compile_in_place_kernel
def dot(first: Array, second: Array) -> float:
    """Return the inner product of two vectors, over the length of `first`."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@compile_in_place_kernel
def matvec(matrix: Array, vector: Array, product: Array) -> None:
    """Write matrix @ vector to `product`."""
    for i in range(len(matrix)):
        total = 0.0
        for j in range(len(vector)):
            total += matrix[i, j] * vector[j]
        product[i] = total


@compile_kernel
def assign_rank_scores(values: Array, order: Array, score_table: Array, scores: Array) -> None:
    """Fill `scores` (2, m, S) from the ranks within each row of `values`, and of their distances from its median.

    `order` is the argsort of `values`, and S is even. Ties get their average rank r, whose score is
    `score_table[2 (r - 1)]`.
    """
    row_count, draw_count = values.shape
    keys, indices = np.empty((2, draw_count)), np.empty((2, draw_count), np.intp)
    for row in range(row_count):
        for i in range(draw_count):
            keys[0, i], indices[0, i] = values[row, order[row, i]], order[row, i]
        below, above = draw_count // 2 - 1, draw_count // 2
        median = (keys[0, below] + keys[0, above]) / 2
        for i in range(draw_count):  # merge the two halves, outwards from the median
            is_below = above == draw_count or (below >= 0 and median - keys[0, below] < keys[0, above] - median)
            position = below if is_below else above
            below, above = below - is_below, above + (not is_below)
            keys[1, i], indices[1, i] = abs(keys[0, position] - median), indices[0, position]
        for kind in range(2):
            start = 0
            for stop in range(1, draw_count + 1):
                if stop == draw_count or keys[kind, stop] != keys[kind, start]:
                    for position in range(start, stop):
                        scores[kind, row, indices[kind, position]] = score_table[start + stop - 1]
                    start = stop
