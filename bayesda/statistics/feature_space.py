"""The working space of every posterior: the user's columns, selected, standardized and, for wide data, projected.

It has q axes for the p features in use. Only the priors and posteriors, whose equations differ for wide data, depend on
whether q is less than p.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from bayesda.plan import MAX_DENSE_FEATURES
from bayesda.statistics.marginalization import IncompleteRows, ProjectedIncompleteRows, WorkingRows, wrap_missing_values
from bayesda.utils.arrays import Array

# NumPy has an overhead per contiguous run of elements, so rows up to this length are stored in column-major order.
_MAX_COLUMN_MAJOR_FEATURES = 16


class WideDataError(ValueError, AttributeError):
    """A result requires a p x p matrix. This is also an AttributeError, so that `hasattr` returns False."""


@dataclass(frozen=True)
class StandardizedStatistics:
    """Class statistics in the working space.

    Attributes
    ----------
    counts, means, scatter
        (K,), (K, q) and (K, q, q).
    feature_means
        (K, p): the standardized mean of each feature. Equal to `means` unless the space is projected.
    """

    counts: Array
    means: Array
    scatter: Array
    feature_means: Array

    @property
    def n_features(self) -> int:
        """Return the number of features, p."""
        return self.feature_means.shape[1]

    @property
    def n_axes(self) -> int:
        """Return the number of axes, q."""
        return self.means.shape[1]

    @property
    def n_null_dims(self) -> int:
        """Return p - q, the number of null-space directions that have no axis. No training row varies along them."""
        return self.n_features - self.n_axes

    @property
    def pooled_scatter(self) -> Array:
        """Return W = sum_k W_k, with shape (q, q)."""
        return self.scatter.sum(axis=0)

    @property
    def pooled_df(self) -> float:
        """Return the degrees of freedom of the pooled scatter, N - K."""
        return float(self.get_group_df(shared=True)[0])

    def add_imputation_covariance(self, covariance: Array | None) -> StandardizedStatistics:
        """Add to each class's covariance the extra `covariance` (K, q, q) of its mean due to missing values."""
        return (
            self
            if covariance is None
            else replace(self, scatter=self.scatter + self.counts[:, None, None] * covariance)
        )

    def scale_counts(self, fraction: float) -> StandardizedStatistics:
        """Return statistics with the same means and covariances, and with the counts multiplied by `fraction`."""
        counts = np.maximum(fraction * self.counts, np.minimum(self.counts, 1))
        df_fractions = np.divide(counts - 1, self.counts - 1, out=np.ones_like(counts), where=self.counts > 1)
        return replace(self, counts=counts, scatter=df_fractions[:, None, None] * self.scatter)

    def get_group_counts(self, shared: bool) -> Array:
        """Return the row count (G,) for each covariance."""
        return sum_by_group(self.counts, shared)

    def get_group_df(self, shared: bool) -> Array:
        """Return the degrees of freedom (G,) of each covariance's scatter."""
        return sum_by_group(np.maximum(self.counts - 1, 0), shared)

    def get_group_scatter(self, shared: bool) -> Array:
        """Return the scatter (G, q, q) for each covariance."""
        return sum_by_group(self.scatter, shared)

    def compute_group_variances(self, shared: bool) -> Array:
        """Return each covariance's sample variances (G, q), with zeros replaced by the pooled variance, which is 1."""
        sums_of_squares = sum_by_group(np.einsum("kjj->kj", self.scatter), shared)
        return np.where(sums_of_squares > 0, sums_of_squares / np.maximum(self.get_group_df(shared), 1)[:, None], 1)


def sum_by_group(values: Array, shared: bool) -> Array:
    """Sum values (K, ...) over the classes that share a covariance, giving (1, ...) or (K, ...)."""
    return values.sum(axis=0, keepdims=True) if shared else values


@dataclass(frozen=True)
class FeatureSpace(ABC):
    """A map from the user's rows whose first step is standardization: (x[column_indices] - center) / scale."""

    column_indices: Array
    center: Array
    scale: Array

    @property
    def n_features(self) -> int:
        """Return the number of features, p."""
        return len(self.column_indices)

    def standardize(self, values: Array) -> Array:
        """Map the user's rows (n, all columns) to standardized features (n, p)."""
        features = values if values.shape[1] == self.n_features else values[:, self.column_indices]
        is_column_major = self.n_features <= _MAX_COLUMN_MAJOR_FEATURES
        standardized = np.subtract(features, self.center, dtype=float, order="F" if is_column_major else "K")
        standardized /= self.scale
        return standardized

    @property
    @abstractmethod
    def n_axes(self) -> int:
        """Return the number of axes, q."""

    @property
    @abstractmethod
    def score_origin(self) -> Array:
        """Return the origin (q,) of LDA's linear scores."""

    @property
    @abstractmethod
    def has_feature_covariances(self) -> bool:
        """Return whether draws of Sigma are small enough to be reported as p x p matrices."""

    @abstractmethod
    def embed(self, values: Array) -> WorkingRows:
        """Map the user's rows (n, all columns) to (n, q). The result is `IncompleteRows` if any value is missing."""

    @abstractmethod
    def to_features(self, vectors: Array) -> Array:
        """Map vectors (..., q) to standardized features (..., p)."""

    @abstractmethod
    def draws_to_features(self, vectors: Array, rng: np.random.Generator) -> Array:
        """Map draws (S, ..., q) to standardized features, including their variance in the null space."""

    @abstractmethod
    def draw_null_space_noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw vectors (*shape, p) that are standard normal in the directions that the training rows do not span."""

    @abstractmethod
    def compute_feature_sd(self, factor: Array) -> Array:
        """Return the sd (..., p) of the standardized features under the covariance with `factor` (..., q, q)."""

    @abstractmethod
    def location_to_axes(self, location: Array) -> Array:
        """Map a prior's centers (m, p) from the user's units to (m, q)."""

    @abstractmethod
    def sd_to_axes(self, sd: Array) -> Array:
        """Map a prior's standard deviations (p,) from the user's units to (q,)."""

    @abstractmethod
    def sd_from_axes(self, sd: Array) -> Array:
        """Map standard deviations (q,) to the user's units (p,). This inverts `sd_to_axes`."""

    @abstractmethod
    def require_dense(self, result_name: str) -> DenseSpace:
        """Return this space if it is dense, and otherwise raise `WideDataError` naming `result_name`."""


@dataclass(frozen=True)
class DenseSpace(FeatureSpace):
    """A space whose axes are the standardized features: q = p."""

    @property
    def n_axes(self) -> int:
        return self.n_features

    @property
    def score_origin(self) -> Array:
        return -self.center / self.scale  # the origin in the user's units, as in the textbook delta_k

    @property
    def has_feature_covariances(self) -> bool:
        return self.n_features <= MAX_DENSE_FEATURES

    def embed(self, values: Array) -> WorkingRows:
        return wrap_missing_values(self.standardize(values))

    def to_features(self, vectors: Array) -> Array:
        return vectors

    def draws_to_features(self, vectors: Array, rng: np.random.Generator) -> Array:
        return vectors

    def draw_null_space_noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return np.zeros((*shape, self.n_features))

    def compute_feature_sd(self, factor: Array) -> Array:
        return np.linalg.norm(factor, axis=-1)

    def location_to_axes(self, location: Array) -> Array:
        return (location - self.center) / self.scale

    def sd_to_axes(self, sd: Array) -> Array:
        return sd / self.scale

    def sd_from_axes(self, sd: Array) -> Array:
        return sd * self.scale

    def require_dense(self, result_name: str) -> DenseSpace:
        return self


@dataclass(frozen=True)
class ProjectedSpace(FeatureSpace):
    """A space for wide data: a row's coordinates in the span of the training rows, then the norm of its residual.

    `basis` (q - 1, p) is orthonormal. The data have no scatter outside the span, so under a prior that is isotropic
    about the origin all those directions are exchangeable, and the last axis represents them. To make the user's prior
    isotropic, its center and standard deviations are the `center` and `scale` of the space, and the span includes any
    per-class centers that it specifies.
    """

    basis: Array

    @property
    def n_axes(self) -> int:
        return len(self.basis) + 1

    @property
    def score_origin(self) -> Array:
        return np.zeros(self.n_axes)  # the origin in the user's units is outside the span

    @property
    def has_feature_covariances(self) -> bool:
        return False

    def embed(self, values: Array) -> WorkingRows:
        features = wrap_missing_values(self.standardize(values))
        if isinstance(features, IncompleteRows):
            return ProjectedIncompleteRows(self._project(features.zero_filled), features.is_missing, self.basis)
        return self._project(features)

    def _project(self, standardized: Array) -> Array:
        coordinates = standardized @ self.basis.T
        squared_residual_norms = np.einsum("ij,ij->i", standardized, standardized) - np.einsum(
            "ij,ij->i", coordinates, coordinates
        )
        return np.column_stack([coordinates, np.sqrt(np.maximum(squared_residual_norms, 0))])

    def to_features(self, vectors: Array) -> Array:
        flat = vectors.reshape(-1, self.n_axes)  # one matrix product, so that the basis is read only once
        return (flat[:, :-1] @ self.basis).reshape(*vectors.shape[:-1], self.n_features)

    def draws_to_features(self, vectors: Array, rng: np.random.Generator) -> Array:
        features = self.draw_null_space_noise(vectors.shape[:-1], rng)
        features *= np.sqrt((vectors[..., -1:] ** 2).mean(axis=0))  # each direction has the last axis's variance
        features += self.to_features(vectors)
        return features

    def draw_null_space_noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((int(np.prod(shape)), self.n_features))
        noise -= noise @ self.basis.T @ self.basis
        return noise.reshape(*shape, -1)

    def compute_feature_sd(self, factor: Array) -> Array:
        return np.ones(self.n_features)  # no covariance is formed, so `scale` is used as the sd

    def location_to_axes(self, location: Array) -> Array:
        return np.pad((location - self.center) / self.scale @ self.basis.T, ((0, 0), (0, 1)))

    def sd_to_axes(self, sd: Array) -> Array:
        return np.ones(self.n_axes)

    def sd_from_axes(self, sd: Array) -> Array:
        return self.scale

    def require_dense(self, result_name: str) -> DenseSpace:
        raise WideDataError(
            f"{result_name} is not available for data with over {MAX_DENSE_FEATURES} features and fewer rows than "
            "features, because the full covariance matrix is not computed. Refit with fewer features if you need it."
        )
