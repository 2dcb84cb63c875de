"""Missing cells of Gaussian rows: marginalization, imputation, and their Gibbs updates.

Let P be a precision matrix, m the missing features of a row, and d its deviation from the mean, with any values in the
missing cells. With r = (P d)_m, the missing cells are Normal(their current values - P_mm^-1 r, P_mm^-1), and
marginalizing them subtracts r' P_mm^-1 r from the squared distance d' P d.

Rows are grouped by pattern: pattern u has the rows `row_order[pattern_starts[u] : pattern_starts[u + 1]]`, and the
missing features `pattern_masks[u]`.

The Gibbs sampler draws mu with the missing cells marginalized, or the mean of a rarely observed feature would mix
slowly. The observed cells of class k are equivalent to one sample mean with the covariance I_k^-1, where the observed
information is I_k = n_k P - P A_k P, and A_k is the weighted sum of the conditional covariances of the missing cells.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesda.kernels import horseshoe
from bayesda.kernels.array_operations import (
    copy_array,
    dot,
    factorize_cholesky,
    invert_matrix,
    matvec,
    multiply_triangular,
    whiten_vector,
)
from bayesda.kernels.augmentation import RowState, write_sample_means
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.utils.arrays import Array

# The information, in rows, that keeps I_k invertible when a feature is never observed in class k.
_MIN_INFORMATION = 1e-6


class PatternScratch(NamedTuple):
    """Scratch arrays for one pattern: `missing_indices` (q,), `vectors` (2, q) and flattened `matrices` (2, q^2)."""

    missing_indices: Array
    vectors: Array
    matrices: Array


def allocate_pattern_scratch(q: int) -> PatternScratch:
    """Allocate the scratch arrays for rows of `q` columns."""
    return PatternScratch(np.zeros(q, int), np.zeros((2, q)), np.empty((2, q * q)))


@compile_in_place_kernel
def _extract_missing_block(precision: Array, mask: Array, scratch: PatternScratch) -> tuple[Array, Array]:
    """Return the indices (m,) where `mask` is true and the block P_mm of `precision`, as views of `scratch`."""
    m = 0
    for j in range(len(mask)):
        if mask[j]:
            scratch.missing_indices[m] = j
            m += 1
    indices, block = scratch.missing_indices[:m], scratch.matrices[0, : m * m].reshape(m, m)
    for i in range(m):
        for j in range(m):
            block[i, j] = precision[indices[i], indices[j]]
    return indices, block


@compile_in_place_kernel
def marginalize_missing_cells(
    values: Array,
    precisions: Array,
    precision_centers: Array,
    row_order: Array,
    pattern_starts: Array,
    pattern_masks: Array,
    distance_reductions: Array,
    log_dets: Array,
    scratch: PatternScratch,
) -> None:
    """Write r' P_mm^-1 r to `distance_reductions` (B, R, n) and log|P_mm| to `log_dets` (B, n), for `values` (n, q).

    Each of the B `precisions` (B, q, q) has R centers c, and `precision_centers` (B, R, q) holds the products P c.
    """
    for b in range(len(precisions)):
        for u in range(len(pattern_masks)):
            indices, factor = _extract_missing_block(precisions[b], pattern_masks[u], scratch)
            factorize_cholesky(factor)
            m = len(indices)
            pattern_log_det = 0.0
            for i in range(m):
                pattern_log_det += 2 * math.log(factor[i, i])
            precision_values, r = scratch.vectors[0, :m], scratch.vectors[1, :m]
            for row in row_order[pattern_starts[u] : pattern_starts[u + 1]]:
                log_dets[b, row] = pattern_log_det
                for i in range(m):
                    precision_values[i] = dot(precisions[b, indices[i]], values[row])
                for c in range(precision_centers.shape[1]):
                    for i in range(m):
                        r[i] = precision_values[i] - precision_centers[b, c, indices[i]]
                    whiten_vector(factor, r)
                    distance_reductions[b, c, row] = dot(r, r)


@compile_in_place_kernel
def impute_missing_cells(
    values: Array,
    weights: Array,
    row_order: Array,
    pattern_starts: Array,
    pattern_masks: Array,
    pattern_classes: Array,
    means: Array,
    precisions: Array,
    covariance_sums: Array,
    rng: np.random.Generator | None,
    scratch: PatternScratch,
) -> None:
    """Set the missing cells of `values` (n, q) to their conditional means or, with an `rng`, to conditional draws.

    `pattern_classes` (U,) indexes `means` (K, q) and `precisions` (G, q, q). Each row's conditional covariance P_mm^-1,
    multiplied by its entry in `weights` (n,), is added to `covariance_sums` (K, q, q).
    """
    for u in range(len(pattern_masks)):
        k = pattern_classes[u]
        precision = precisions[k % len(precisions)]
        indices, covariance = _extract_missing_block(precision, pattern_masks[u], scratch)
        m = len(indices)
        invert_matrix(covariance, scratch.matrices[1, : m * m].reshape(m, m))
        deviation, r = scratch.vectors[0], scratch.vectors[1, :m]
        pattern_weight = 0.0
        for row in row_order[pattern_starts[u] : pattern_starts[u + 1]]:
            pattern_weight += weights[row]
            for j in range(len(deviation)):
                deviation[j] = values[row, j] - means[k, j]
            for i in range(m):
                r[i] = dot(precision[indices[i]], deviation)
            for i in range(m):
                values[row, indices[i]] -= dot(covariance[i], r)
        for i in range(m):
            for j in range(m):
                covariance_sums[k, indices[i], indices[j]] += pattern_weight * covariance[i, j]
        if rng is not None:
            factor, noise = covariance, r
            factorize_cholesky(factor)
            for row in row_order[pattern_starts[u] : pattern_starts[u + 1]]:
                for i in range(m):
                    noise[i] = rng.standard_normal()
                for i in range(m):
                    values[row, indices[i]] += dot(factor[i], noise)


class GibbsScratch(NamedTuple):
    """Scratch arrays for the Gibbs updates of missing cells and of mu.

    Attributes
    ----------
    precisions
        (G, p, p): the inverse P of each Sigma.
    squared_weights, row_means, row_precision, covariance_sums
        (n,), (K, q), (1, q, q) and (K, q, q): the arguments of the imputation. The last is A_k.
    information, gradients
        (K, p, p) and (K, p): I_k, and the gradient in mu_k of the log likelihood of the observed cells.
    sample_means, error_factors
        (K, p) and (K, p, p): the horseshoe's xbar_k, and the Cholesky factors of I_k^-1.
    """

    precisions: Array
    squared_weights: Array
    row_means: Array
    row_precision: Array
    covariance_sums: Array
    information: Array
    gradients: Array
    sample_means: Array
    error_factors: Array
    matrix: Array
    vector: Array
    pattern: PatternScratch


def allocate_gibbs_scratch(rows: RowState) -> GibbsScratch:
    """Allocate the scratch arrays for the Gibbs updates of the missing cells of `rows`."""
    (n, q), (class_count, p) = rows.values.shape, rows.means.shape
    return GibbsScratch(
        precisions=np.zeros(rows.fixed_scatters.shape),
        squared_weights=np.zeros(n),
        row_means=np.zeros((class_count, q)),
        row_precision=np.zeros((1, q, q)),
        covariance_sums=np.zeros((class_count, q, q)),
        information=np.zeros((class_count, p, p)),
        gradients=np.zeros((class_count, p)),
        sample_means=np.zeros((class_count, p)),
        error_factors=np.zeros((class_count, p, p)),
        matrix=np.zeros((p, p)),
        vector=np.zeros(p),
        pattern=allocate_pattern_scratch(q),
    )


class MissingValueState(NamedTuple):
    """One chain's missing cells. Their current values are in `RowState.values`.

    Attributes
    ----------
    row_order, pattern_starts, pattern_masks, pattern_classes
        The patterns. All the rows of a pattern have the same class and the same weight.
    indicator_slopes, indicator_effects
        (q - p, p) and (K, q - p): the regression of the indicator columns on the numeric features.
    indicator_precision
        (q, q): the term that this regression adds to the precision matrix of a row.
    """

    row_order: Array
    pattern_starts: Array
    pattern_masks: Array
    pattern_classes: Array
    indicator_slopes: Array
    indicator_effects: Array
    indicator_precision: Array
    scratch: GibbsScratch


@compile_in_place_kernel
def write_precisions(factors: Array, scratch: GibbsScratch) -> None:
    """Write the inverse of each Sigma to `scratch`, given the Cholesky `factors` (G, p, p)."""
    for g in range(len(factors)):
        multiply_triangular(factors[g], factors[g], scratch.precisions[g], True)
        invert_matrix(scratch.precisions[g], scratch.matrix)


@compile_in_place_kernel
def draw_missing_cells(state: MissingValueState, rows: RowState, rng: np.random.Generator | None) -> None:
    """Draw the missing cells of `rows` or, if `rng` is None, set them to their conditional means.

    A row of weight w has the precision matrix w P + `state.indicator_precision`. `write_precisions` provides P.
    """
    scratch = state.scratch
    class_count, p = rows.means.shape
    scratch.covariance_sums.reshape(-1)[:] = 0.0
    for k in range(class_count):
        for j in range(p):
            scratch.row_means[k, j] = rows.means[k, j]
        for j in range(len(state.indicator_slopes)):
            scratch.row_means[k, p + j] = state.indicator_effects[k, j] + dot(state.indicator_slopes[j], rows.means[k])
    for i in range(len(rows.weights)):
        scratch.squared_weights[i] = rows.weights[i] ** 2
    previous_key = (-1, 0.0)
    for u in range(len(state.pattern_classes)):
        g = state.pattern_classes[u] % len(scratch.precisions)
        weight = rows.weights[state.row_order[state.pattern_starts[u]]]
        if (g, weight) != previous_key:
            copy_array(state.indicator_precision, scratch.row_precision[0])
            for i in range(p):
                for j in range(p):
                    scratch.row_precision[0, i, j] += weight * scratch.precisions[g, i, j]
            previous_key = (g, weight)
        impute_missing_cells(
            rows.values,
            scratch.squared_weights,
            state.row_order,
            state.pattern_starts[u : u + 2],
            state.pattern_masks[u : u + 1],
            state.pattern_classes[u : u + 1],
            scratch.row_means,
            scratch.row_precision,
            scratch.covariance_sums,
            rng,
            scratch.pattern,
        )


@compile_in_place_kernel
def _write_observed_information(rows: RowState, k: int, scratch: GibbsScratch) -> None:
    """Write I_k and the gradient n_k P (xbar_k - mu_k), where xbar_k has the missing cells at their expectation."""
    precision, product, deviation = scratch.precisions[k % len(scratch.precisions)], scratch.matrix, scratch.vector
    information, p = scratch.information[k], len(precision)
    for i in range(p):
        deviation[i] = rows.counts[k] * (scratch.sample_means[k, i] - rows.means[k, i])
        for j in range(p):
            product[i, j] = dot(precision[i], scratch.covariance_sums[k, j])
    for i in range(p):
        for j in range(p):
            information[i, j] = (rows.counts[k] + _MIN_INFORMATION) * precision[i, j] - dot(product[i], precision[j])
    matvec(precision, deviation, scratch.gradients[k])


@compile_in_place_kernel
def _write_equivalent_sample_mean(rows: RowState, k: int, scratch: GibbsScratch) -> None:
    """Write class k's sample mean mu_k + I_k^-1 gradient, and the Cholesky factor of I_k^-1."""
    error = scratch.error_factors[k]
    copy_array(scratch.information[k], error)
    invert_matrix(error, scratch.matrix)
    for i in range(len(error)):
        scratch.sample_means[k, i] = rows.means[k, i] + dot(error[i], scratch.gradients[k])
    factorize_cholesky(error)


@compile_in_place_kernel
def _draw_class_mean(
    rows: RowState, k: int, prior_mean: Array, kappa_0: float, rng: np.random.Generator, scratch: GibbsScratch
) -> None:
    """Draw mu_k ~ Normal(mu_k + H^-1 (gradient + kappa_0 P (prior_mean - mu_k)), H^-1), where H = I_k + kappa_0 P."""
    p = len(prior_mean)
    precision, mean = scratch.precisions[k % len(scratch.precisions)], rows.means[k]
    matrix, gradient, vector = scratch.information[k], scratch.gradients[k], scratch.vector
    for i in range(p):
        vector[i] = kappa_0 * (prior_mean[i] - mean[i])
    for i in range(p):
        gradient[i] += dot(precision[i], vector)
        for j in range(p):
            matrix[i, j] += kappa_0 * precision[i, j]
    invert_matrix(matrix, scratch.matrix)
    for i in range(p):
        mean[i] += dot(matrix[i], gradient)
        vector[i] = rng.standard_normal()
    factorize_cholesky(matrix)
    for i in range(p):
        mean[i] += dot(matrix[i], vector)


@compile_in_place_kernel
def update_means_given_observed(
    state: MissingValueState,
    rows: RowState,
    factors: Array,
    model: horseshoe.Model,
    horseshoe_state: horseshoe.State,
    rng: np.random.Generator,
    horseshoe_scratch: horseshoe.Scratch,
) -> None:
    """Update `horseshoe_state` and `rows.means` with the missing cells marginalized, given the Cholesky `factors`.

    The missing cells are left at their conditional means, and `model.sample_means` at the equivalent sample means, so
    both must be written again before they are next used.
    """
    scratch = state.scratch
    write_precisions(factors, scratch)
    draw_missing_cells(state, rows, None)
    write_sample_means(rows, scratch.sample_means)
    for k in range(len(rows.means)):
        _write_observed_information(rows, k, scratch)
    if len(model.directions):
        for k in range(len(rows.means)):
            _write_equivalent_sample_mean(rows, k, scratch)
        copy_array(scratch.sample_means, model.sample_means)
        horseshoe.update_state(model, horseshoe_state, factors, scratch.error_factors, rng, horseshoe_scratch)
    for k in range(len(rows.means)):
        _draw_class_mean(
            rows, k, horseshoe_state.class_centers[k], horseshoe.get_strength(horseshoe_state), rng, scratch
        )
