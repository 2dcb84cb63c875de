"""Data augmentation (Tanner and Wong, 1987): the rows that all latent variables share, and their statistics.

Given its latent variables, row i of class k is complete and Normal(mu_k, Sigma / w_i). Missing-value updates write
its cells, and Student-t updates write its weight w_i, which is otherwise 1.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesda.kernels import horseshoe
from bayesda.kernels.array_operations import add_outer_product, copy_array, dot
from bayesda.kernels.compilation import compile_in_place_kernel
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR


class RowState(NamedTuple):
    """One chain's rows with latent variables, sorted by class, and the statistics of the remaining, fixed rows.

    Attributes
    ----------
    values, weights
        (n, q) and (n,): the completed rows, and w. The p numeric features precede any indicator columns.
    class_starts
        (K + 1,): class k has the rows `class_starts[k] : class_starts[k + 1]`.
    means, counts
        (K, p) and (K,): the current draw of mu, and the total weight of each class, fixed rows included.
    fixed_counts, fixed_means, fixed_scatters
        (K,), (K, p) and (G, p, p): the statistics of the fixed rows. The scatters include the prior's.
    residuals, root_weights, deviation
        Scratch arrays (p, n), (n,) and (p,).
    """

    values: Array
    weights: Array
    class_starts: Array
    means: Array
    counts: Array
    fixed_counts: Array
    fixed_means: Array
    fixed_scatters: Array
    residuals: Array
    root_weights: Array
    deviation: Array


@compile_in_place_kernel
def write_sample_means(rows: RowState, sample_means: Array) -> None:
    """Update `rows.counts`, and write the weighted class means, fixed rows included, to `sample_means` (K, p)."""
    class_count, p = sample_means.shape
    for k in range(class_count):
        rows.counts[k] = rows.fixed_counts[k]
        for j in range(p):
            sample_means[k, j] = rows.fixed_means[k, j] * rows.fixed_counts[k]
        for i in range(rows.class_starts[k], rows.class_starts[k + 1]):
            rows.counts[k] += rows.weights[i]
            for j in range(p):
                sample_means[k, j] += rows.weights[i] * rows.values[i, j]
        for j in range(p):
            sample_means[k, j] /= max(rows.counts[k], POSITIVE_FLOOR)


@compile_in_place_kernel
def write_residuals(rows: RowState, means: Array) -> None:
    """Write the numeric features minus the class `means` to `rows.residuals`, transposed so that sums vectorize."""
    for k in range(len(means)):
        class_values = rows.values[rows.class_starts[k] : rows.class_starts[k + 1]]
        for j in range(len(rows.residuals)):
            class_residuals, mean = rows.residuals[j, rows.class_starts[k] :], means[k, j]
            for i in range(len(class_values)):
                class_residuals[i] = class_values[i, j] - mean


@compile_in_place_kernel
def write_sufficient_statistics(rows: RowState, model: horseshoe.Model, scatters: Array) -> None:
    """Write the sample means and their variances to `model`, and the lower triangles of `scatters` (G, p, p)."""
    residuals, root_weights, deviation = rows.residuals, rows.root_weights, rows.deviation
    write_sample_means(rows, model.sample_means)
    write_residuals(rows, model.sample_means)
    for i in range(len(root_weights)):
        root_weights[i] = math.sqrt(rows.weights[i])
    for j in range(len(residuals)):
        for i in range(len(root_weights)):
            residuals[j, i] *= root_weights[i]
    copy_array(rows.fixed_scatters, scatters)
    for k in range(len(model.sample_means)):
        model.error_variances[k] = 1 / max(rows.counts[k], POSITIVE_FLOOR)
        for j in range(len(deviation)):
            deviation[j] = rows.fixed_means[k, j] - model.sample_means[k, j]
        add_outer_product(scatters[k % len(scatters)], rows.fixed_counts[k], deviation)
    for g in range(len(scatters)):
        group_rows = slice(rows.class_starts[g], rows.class_starts[g + 1 if len(scatters) > 1 else -1])
        for i in range(len(residuals)):
            for j in range(i + 1):
                scatters[g, i, j] += dot(residuals[i, group_rows], residuals[j, group_rows])


@compile_in_place_kernel
def draw_class_means(
    rows: RowState, sample_means: Array, prior_means: Array, kappa_0: float, factors: Array, rng: np.random.Generator
) -> None:
    """Draw `rows.means` given the completed rows and the Cholesky `factors` (G, p, p) of the covariances.

    mu_k ~ Normal(prior_mean_k + n_k / kappa_k (sample_mean_k - prior_mean_k), Sigma / kappa_k), where n_k is the total
    weight of class k and kappa_k = n_k + kappa_0.
    """
    for k in range(len(prior_means)):
        mean, factor, kappa = rows.means[k], factors[k % len(factors)], rows.counts[k] + kappa_0
        for j in range(len(mean)):
            mean[j] = prior_means[k, j] + rows.counts[k] / kappa * (sample_means[k, j] - prior_means[k, j])
        for j in range(len(mean)):
            noise = rng.standard_normal() / math.sqrt(kappa)
            for i in range(j, len(mean)):
                mean[i] += factor[i, j] * noise
