"""Fisher's axes: the directions a that maximize a' B a / a' Sigma a, where B is the covariance of the means."""

from dataclasses import dataclass

import numpy as np

from bayesda.inference.fit import Fit
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.utils.arrays import Array
from bayesda.utils.progress import progress_bar


@dataclass(frozen=True)
class CanonicalAxes:
    """Canonical directions (..., r, q) of unit variance within classes, and their sd (..., r) between classes."""

    directions: Array
    singular_values: Array

    @classmethod
    def from_means(cls, means: Array, factor: Array, pi: Array) -> CanonicalAxes:
        """Solve Fisher's problem for means (..., K, q) and Sigma = factor factor', by an SVD of the whitened means."""
        centered = np.sqrt(pi)[:, None] * (means - (pi @ means)[..., None, :])
        left_vectors, singular_values, _ = np.linalg.svd(np.linalg.solve(factor, centered.mT), full_matrices=False)
        rank = min(len(pi) - 1, means.shape[-1])
        return cls(np.linalg.solve(factor.mT, left_vectors[..., :rank]).mT, singular_values[..., :rank])

    @property
    def explained_ratio(self) -> Array:
        """Each axis's fraction of the between-class variance; 0 if that variance is 0."""
        return self.singular_values**2 / np.maximum(
            (self.singular_values**2).sum(axis=-1, keepdims=True), np.finfo(float).tiny
        )


@dataclass(frozen=True)
class Projection:
    """The linear map of `transform`: `directions` (r, q), an `origin` (q,) and their `explained_ratio` (r,).

    Missing values are imputed by their best linear prediction under the `total_covariance` (q, q) of all classes.
    """

    directions: Array
    origin: Array
    explained_ratio: Array
    total_covariance: Array

    @classmethod
    @progress_bar("Finding canonical variates")
    def from_fit(cls, fit: Fit, component_count: int) -> Projection:
        """Project on the first `component_count` central axes, zero-padded if dropped columns leave too few."""
        covariance, means = compute_pooled_covariance(fit), fit.posterior.mean_location()
        axes = compute_central_axes(fit, covariance)
        padding = max(component_count - len(axes.singular_values), 0)
        return cls(
            directions=np.pad(axes.directions[:component_count], ((0, padding), (0, 0))),
            origin=fit.pi @ means,
            total_covariance=covariance + np.cov(means.T, aweights=fit.pi, ddof=0),
            explained_ratio=np.pad(axes.explained_ratio[:component_count], (0, padding)),
        )

    def apply(self, z: WorkingRows) -> Array:
        """Return the canonical scores (n, r) of rows `z` in the working space."""
        if isinstance(z, IncompleteRows):
            z = z.impute_conditional_mean(np.linalg.inv(self.total_covariance), self.origin)
        return (z - self.origin) @ self.directions.T


def compute_pooled_covariance(fit: Fit) -> Array:
    """Return the posterior's typical within-class covariance (q, q), pooled over classes."""
    covariance = fit.posterior.typical_covariance()
    return covariance[0] if fit.posterior.shared else np.tensordot(fit.pooling_weights, covariance, 1)


def compute_central_axes(fit: Fit, covariance: Array) -> CanonicalAxes:
    """Return the axes at the posterior means, signed so that the largest standardized coefficient is positive."""
    axes = CanonicalAxes.from_means(fit.posterior.mean_location(), np.linalg.cholesky(covariance), fit.pi)
    coefficients = fit.space.to_features(axes.directions)
    largest = np.take_along_axis(coefficients, np.abs(coefficients).argmax(axis=1, keepdims=True), axis=1)
    return CanonicalAxes(np.where(largest < 0, -1, 1) * axes.directions, axes.singular_values)
