"""Draws from the posterior given the training data and one new, unlabeled row. The method is original to bayesda.

The predictive probability of a class is the mean of p(k | z, theta) over that posterior, so its interval must come from
the same posterior. It is a mixture over the class c of the row. Within each component, a draw is transformed by the map
T of `importance_sampling.py`, with r = kappa_c / (kappa_c + 1):

    Sigma_c -> T Sigma_c T'
    mu_c    -> location_c + (1 - r) (z - location_c) + sqrt(r) T (mu_c - location_c)
    mu_k    -> location_k + T (mu_k - location_k),   for any other class that shares Sigma_c

The remaining density ratio is an importance weight, by which the draws are resampled.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.covariance_potential import Basis
from bayesda.distributions.gaussian import GaussianDraws, compute_predictive_inflation
from bayesda.utils.arrays import Array, sample_classes, softmax_in_place


class AffineMaps(NamedTuple):
    """T = diag(1 / shrink) (I + (stretch - 1) d u') for each of n rows. `stretch` is (n,), and the others (n, q)."""

    d: Array
    u: Array
    stretch: Array
    shrink: Array

    @classmethod
    def identity(cls, shape: tuple[int, ...]) -> AffineMaps:
        """Return T = I for rows of shape `shape`."""
        return cls(np.zeros(shape), np.zeros(shape), np.ones(shape[0]), np.ones(shape))

    def take(self, row_indices: Array | slice) -> AffineMaps:
        """Select the maps at `row_indices`."""
        return AffineMaps(*(values[row_indices] for values in self))

    def set_rows(self, row_indices: Array, other: AffineMaps) -> None:
        """Overwrite the maps at `row_indices` with `other`."""
        for values, new_values in zip(self, other, strict=True):
            values[row_indices] = new_values


def compute_conditioned_log_joint(
    z: Array,
    draws: GaussianDraws,
    means: ConditionalMeans,
    log_pi: Array,
    class_maps: list[AffineMaps],
    log_weights: Array,
    log_proba: Array,
    basis: Basis | None = None,
) -> Array:
    """Return log pi_k + log Normal(z | mu_k, Sigma_k), (K, n, S), under S draws per row, up to a term per draw.

    Parameters
    ----------
    log_pi
        (K, S): the log class probabilities of each draw.
    class_maps, log_weights
        For each class, its maps T and their log importance weights (n, S), up to a term per row.
    log_proba
        (K, n): the log predictive probabilities, which weight the mixture components.
    basis
        The basis of the maps, if it is not the identity.
    """
    weights = log_weights + log_pi[:, None]
    weights -= weights.max(axis=-1, keepdims=True)
    np.exp(weights, out=weights)
    weights *= (np.exp(log_proba) / weights.sum(axis=-1))[..., None]
    draw_weights = weights.sum(axis=0)
    maps = AffineMaps(*map(np.stack, zip(*class_maps, strict=True)))

    def compute_scores(row_selection: Array | slice, labels: Array) -> Array:
        row_maps = AffineMaps(*(values[:, row_selection] for values in maps))
        scores = _compute_log_densities(
            z[row_selection], labels, row_maps, draws, means, basis or Basis.identity(z.shape[1])
        )
        scores += log_pi[:, None]
        return scores

    # A low-discrepancy sequence replaces random numbers, so that the result for a row is deterministic.
    uniforms = (np.arange(len(draws)) + 0.5) * 2**0.5 % 1
    labels = sample_classes(weights, uniforms * draw_weights)  # (n, S)
    scores = _resample_draws(compute_scores(slice(None), labels), draw_weights)

    # If a few draws have most of the weight, one label per draw omits components of the mixture. Such a row resamples
    # the pairs of a label and a draw, which costs one pass per label.
    row_indices = np.flatnonzero(draw_weights.max(axis=1) > len(draws) ** -0.5)
    pair_weights = weights[:, row_indices].swapaxes(0, 1).reshape(len(row_indices), len(weights) * len(draws))
    _, labels, draw_indices = np.unravel_index(
        _resample_indices(pair_weights, len(draws)), (len(row_indices), len(weights), len(draws))
    )
    for k in np.unique(labels):
        is_labeled = labels == k
        row_mask = is_labeled.any(axis=1)
        class_scores = compute_scores(row_indices[row_mask], np.full((row_mask.sum(), len(draws)), k))
        positions, columns = np.nonzero(is_labeled[row_mask])
        scores[:, row_indices[row_mask][positions], columns] = class_scores[:, positions, draw_indices[is_labeled]]
    return scores


def _compute_log_densities(
    z: Array, labels: Array, maps: AffineMaps, draws: GaussianDraws, means: ConditionalMeans, basis: Basis
) -> Array:
    """Return log densities (K, n, S) under draws transformed by the `maps` (K, n, ...) that `labels` (n, S) select."""
    from bayesda.kernels.conditioned_draws import compute_conditioned_distances

    vectors = np.stack([(1 - 1 / maps.stretch[..., None]) * maps.d, maps.u, maps.shrink], axis=2)
    r = 1 / compute_predictive_inflation(means.kappa)
    z, location, offsets = map(basis.inverse.transform_vectors, (z, means.location, draws.mean - means.location))
    arrays = (z.T, labels.T, vectors, location, offsets, r, basis.inverse.transform_vectors(draws.whitener))
    distances = compute_conditioned_distances(*(np.require(array, requirements=("C", "W")) for array in arrays))
    log_densities = np.add(distances.mT, draws.log_det[:, None], order="C")
    log_densities *= -0.5
    if draws.null_distance is not None and draws.null_log_det is not None:
        null_distance = draws.null_distance.T[:, None] * np.where(_encode_one_hot(labels, len(maps.d)), r.T[:, None], 1)
        log_densities -= (null_distance + draws.null_log_det.T[:, None]) / 2
    if draws.n_groups > 1:  # otherwise every class has the same |T|
        log_det_maps = np.log(maps.stretch) - np.log(maps.shrink).sum(axis=-1)
        log_densities -= _encode_one_hot(labels, draws.n_classes) * log_det_maps[..., None]
    return log_densities


def _encode_one_hot(labels: Array, n_classes: int) -> Array:
    return labels == np.arange(n_classes)[:, None, None]


def resample_by_row_density(log_joint: Array) -> Array:
    """Resample the draws of log p(z, k), (K, n, S), by the density of each row, without transforming them."""
    log_weights = logsumexp(log_joint, axis=0)
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return _resample_draws(log_joint, weights)


def _resample_draws(scores: Array, weights: Array) -> Array:
    """Resample `scores` (K, n, S) systematically by the draw `weights` (n, S), giving equally weighted draws."""
    return scores.reshape(len(scores), -1).take(_resample_indices(weights, weights.shape[1]), axis=1)


def _resample_indices(weights: Array, sample_size: int) -> Array:
    """Return flat indices (n, `sample_size`) into `weights` (n, m), sampled systematically within each row."""
    cumulative = np.cumsum(weights, axis=1)
    ends = np.floor(sample_size * cumulative / cumulative[:, -1:] + 0.5).astype(int)
    return np.repeat(np.arange(weights.size), np.diff(ends, prepend=0).ravel()).reshape(-1, sample_size)


def shift_to_mean_probability(scores: Array, log_proba: Array) -> Array:
    """Shift `scores` (K, n, S) in place until the class probabilities of each row have the mean exp(`log_proba`).

    Iterative proportional fitting stops for each row at a tolerance of 0.005. Each step is capped at 2, to avoid
    overshooting for a class that is improbable under every draw.
    """
    proba = np.exp(log_proba)
    row_indices = np.arange(scores.shape[1])
    for _ in range(100):  # an iteration limit: most rows converge in a few
        mean = softmax_in_place(scores[:, row_indices]).mean(axis=-1)
        is_unconverged = np.abs(mean - proba[:, row_indices]).max(axis=0) > 0.005
        row_indices, mean = row_indices[is_unconverged], mean[:, is_unconverged]
        if not len(row_indices):
            break
        scores[:, row_indices] += (log_proba[:, row_indices] - np.log(np.maximum(mean, 1e-300))).clip(-2, 2)[..., None]
    return scores
