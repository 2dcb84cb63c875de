"""Gaussian classes, under each of many draws of their parameters. Results are laid out (class, row, draw)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CACHE_BLOCK_SIZE
from bayesda.utils.threads import map_matrices

LOG_2PI = float(np.log(2 * np.pi))


def get_covariance_index(k: int, n_groups: int) -> int:
    """Return the index of class `k`'s covariance: LDA has one shared covariance, and QDA one per class."""
    return 0 if n_groups == 1 else k


def compute_gaussian_log_density(
    distances: Array, log_det: Array, p: int | Array, inflation: Array | float = 1.0
) -> Array:
    """Return log Normal(z | mu, inflation Sigma), from `distances` = (z - mu)' Sigma^-1 (z - mu) and log|Sigma|."""
    return -(distances / inflation + (log_det + p * (LOG_2PI + np.log(inflation)))) / 2


def compute_predictive_inflation(kappa: Array) -> Array:
    """Return 1 + 1 / kappa, the factor on Sigma in a new row's covariance if mu ~ Normal(location, Sigma / kappa)."""
    return 1 + 1 / kappa


def draw_means(location: Array, kappa: Array, factor: Array, rng: np.random.Generator) -> Array:
    """Draw mu_k ~ Normal(location_k, Sigma / kappa_k), shaped (S, K, q), for each `factor` (S, G, q, q) of Sigma.

    `location` (K, q) and `kappa` (K,) may also have a first axis of draws.
    """
    noise = rng.standard_normal((len(factor), *location.shape[-2:]))
    noise /= np.sqrt(kappa)[..., None]
    means = noise @ factor[:, 0].mT if factor.shape[1] == 1 else np.matvec(factor, noise)
    means += location
    return means


def compute_psd_factor(matrices: Array) -> Array:
    """Return F (..., p, p) with F F' = `matrices`, which may be singular. Its columns increase in norm."""
    eigenvalues, axes = np.linalg.eigh(matrices)
    return axes * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :]


@dataclass(frozen=True)
class GaussianDraws:
    """S draws of the class means and covariances, in the working space.

    Attributes
    ----------
    mean
        mu, (S, K, q).
    factor
        (S, G, q, q), with Sigma = factor factor'.
    null_log_det, null_distance
        (S, K). For wide data: the contribution of the null space to log|Sigma_k|, and to any row's distance.
    """

    mean: Array
    factor: Array
    null_log_det: Array | None = None
    null_distance: Array | None = None

    @classmethod
    def from_single_draw(cls, mean: Array, covariance: Array) -> GaussianDraws:
        """Return a single draw with `mean` (K, q) and `covariance` (G, q, q)."""
        return cls(mean[None], np.linalg.cholesky(covariance)[None])

    def __len__(self) -> int:
        return len(self.mean)

    def __reduce__(self) -> tuple[type, tuple[Array | None, ...]]:
        # Omit the cached inverses.
        return GaussianDraws, (self.mean, self.factor, self.null_log_det, self.null_distance)

    @property
    def null_log_density(self) -> Array | None:
        """Return the null space's term (S, K) in each log density. `null_log_det` includes its factors of 2 pi."""
        if self.null_log_det is None or self.null_distance is None:
            return None
        return -(self.null_log_det + self.null_distance) / 2

    @property
    def n_classes(self) -> int:
        """Return K, the number of classes."""
        return self.mean.shape[1]

    @property
    def n_groups(self) -> int:
        """Return G, the number of covariances."""
        return self.factor.shape[1]

    def take(self, draw_indices: Array | slice) -> GaussianDraws:
        """Select draws."""
        null_terms = (None if term is None else term[draw_indices] for term in (self.null_log_det, self.null_distance))
        return GaussianDraws(self.mean[draw_indices], self.factor[draw_indices], *null_terms)

    def replace_means(self, location: Array) -> GaussianDraws:
        """Return a copy with the means set to `location`, which is (K, q) or (S, K, q)."""
        return replace(self, mean=np.broadcast_to(location, self.mean.shape))

    def center_at_point(self, point: Array) -> GaussianDraws:
        """Return draws of a single class, with the first covariance and its mean at `point` (q,)."""
        return GaussianDraws(np.broadcast_to(point, self.mean[:, :1].shape), self.factor[:, :1])

    def perturb_variances(self, location: Array, log_variance: Array, rng: np.random.Generator) -> GaussianDraws:
        """Multiply each variance by a log-normal of mean 1, whose log has the variance `log_variance` (G,) or (G, q).

        All covariances use the same noise for a feature, and the means are rescaled about `location` to match.
        """
        if not log_variance.any():
            return self
        noise = rng.standard_normal((len(self), 1, location.shape[-1]))
        log_variance = log_variance.reshape(len(log_variance), -1)
        sd_factors = np.exp((np.sqrt(log_variance) * noise - log_variance / 2) / 2)
        return GaussianDraws(location + sd_factors * (self.mean - location), sd_factors[..., None] * self.factor)

    def compute_covariance(self) -> Array:
        """Return Sigma, (S, G, q, q)."""
        return self.factor @ self.factor.mT

    def mean_covariance(self) -> Array:
        """Return the mean of Sigma over draws, (G, q, q)."""
        concatenated = self.factor.transpose(1, 2, 0, 3).reshape(self.n_groups, self.factor.shape[2], -1)
        return concatenated @ concatenated.mT / len(self)

    def mean_precision(self) -> Array:
        """Return the mean of Sigma^-1 over draws, (G, q, q)."""
        stacked = self.whitener.reshape(self.n_groups, -1, self.whitener.shape[-1])
        return stacked.mT @ stacked / len(self)

    def mean_log_det(self) -> Array:
        """Return the mean of log|Sigma| over draws, (G,)."""
        return self.log_det.mean(axis=1)

    def compute_precision_trace(self, matrices: Array) -> Array:
        """Return tr(matrices_g Sigma_g^-1), shaped (G, S), for `matrices` (G, q, q)."""
        return np.einsum("gsij,gsij->gs", self.whitener @ matrices[:, None], self.whitener)

    @cached_property
    def whitener(self) -> Array:
        """Return A = factor^-1, shaped (G, S, q, q), so that A'A = Sigma^-1."""
        return np.ascontiguousarray(map_matrices(np.linalg.inv, self.factor).swapaxes(0, 1))

    @cached_property
    def log_det(self) -> Array:
        """Return log|Sigma|, (G, S)."""
        return 2 * map_matrices(lambda factors: np.linalg.slogdet(factors).logabsdet, self.factor).T.copy()

    @cached_property
    def whitened_mean(self) -> Array:
        """Return `whitener` times mu, (K, S, q)."""
        return np.matvec(self.whitener, self.mean.swapaxes(0, 1))

    @cached_property
    def slope(self) -> Array:
        """Return Sigma^-1 mu, (K, S, q)."""
        return np.vecmat(self.whitened_mean, self.whitener)

    def _compute_squared_norms(self, z: Array, group: int, centers: Array | None) -> Array:
        """Return |A z - center|^2 (n, S) for `z` (n, q) and any `centers` (S, q), by one product per batch of draws."""
        n, q = z.shape
        squared_norms = np.empty((len(self), n))
        batch_size = max(CACHE_BLOCK_SIZE // max(n * q, 1), 1)
        for start in range(0, len(self), batch_size):
            batch = slice(start, start + batch_size)
            whiteners = self.whitener[group, batch]
            whitened = (whiteners.reshape(-1, q) @ z.T).reshape(len(whiteners), q, n)
            if centers is not None:
                whitened -= centers[batch, :, None]
            np.einsum("sqn,sqn->sn", whitened, whitened, out=squared_norms[batch])
        return squared_norms.T.copy()

    def compute_class_distances(self, z: Array, k: int) -> Array:
        """Return (z - mu_k)' Sigma_k^-1 (z - mu_k) for rows `z` (n, q), shaped (n, S)."""
        return self._compute_squared_norms(z, get_covariance_index(k, self.n_groups), self.whitened_mean[k])

    def compute_distances(self, z: Array) -> Array:
        """Return `compute_class_distances` for every class, (K, n, S)."""
        if self.n_groups > 1 or self.n_classes <= 2:
            return np.stack([self.compute_class_distances(z, k) for k in range(self.n_classes)])
        # With one covariance, whiten each row once and expand the square.
        distances = z @ (-2 * self.slope).mT
        distances += self._compute_squared_norms(z, 0, None)
        distances += np.vecdot(self.whitened_mean, self.whitened_mean)[:, None]
        return np.maximum(distances, 0, out=distances)

    def compute_paired_distances(self, points: Array) -> Array:
        """Return the squared distance (K, S) of each draw's mean from the corresponding one of `points` (S, K, q)."""
        whitened = np.matvec(self.whitener, (points - self.mean).swapaxes(0, 1))
        return np.vecdot(whitened, whitened)

    @cached_property
    def precision(self) -> Array:
        """Return Sigma^-1, (G, S, q, q)."""
        return self.whitener.mT @ self.whitener

    def compute_observed_terms(self, z: WorkingRows, k: int | None = None) -> tuple[Array, Array, int | Array]:
        """Return the distances (K, n, S), log|Sigma| and dimension of each row's observed features.

        If `k` is not None, only that class is evaluated.
        """
        classes = slice(None) if k is None else slice(k, k + 1)
        groups = classes if self.n_groups > 1 else slice(None)
        zero_filled = z.zero_filled if isinstance(z, IncompleteRows) else z
        distances = (
            self.compute_distances(zero_filled) if k is None else self.compute_class_distances(zero_filled, k)[None]
        )
        log_det = self.log_det[groups, None]
        if not isinstance(z, IncompleteRows):
            return distances, log_det, z.shape[1]
        q = zero_filled.shape[1]
        centers = (
            self.mean[:, classes] if self.n_groups == 1 else self.mean[:, classes].swapaxes(0, 1).reshape(-1, 1, q)
        )
        marginal = z.compute_marginal_correction(self.precision[groups].reshape(-1, q, q), centers)
        reductions = marginal.reduction.reshape(len(log_det), len(self), -1, len(z))
        distances -= reductions.transpose(0, 2, 3, 1).reshape(distances.shape)
        log_det = log_det + marginal.log_det.reshape(-1, len(self), len(z)).mT
        return np.maximum(distances, 0), log_det, z.n_observed[:, None]

    def compute_log_density(self, z: WorkingRows, k: int | None = None) -> Array:
        """Return log Normal(z | mu_k, Sigma_k), (K, n, S), with any missing values marginalized.

        `k` selects a single class, and requires that the space is not projected.
        """
        log_density = compute_gaussian_log_density(*self.compute_observed_terms(z, k))
        return log_density if self.null_log_density is None else log_density + self.null_log_density.T[:, None]

    def compute_mean_shift_gain(self, z: WorkingRows, shifts: Array) -> Array:
        """Return the first-order change (K, n, S) in a single draw's log densities if its means move by `shifts`.

        `shifts` is (S, K, q). With missing values at their conditional mean, the change is shift' Sigma^-1 (z - mu).
        """
        gains = []
        for k, mean in enumerate(self.mean[0]):
            precision = self.precision[get_covariance_index(k, self.n_groups), 0]
            rows = z.impute_conditional_mean(precision, mean) if isinstance(z, IncompleteRows) else z
            gains.append((rows - mean) @ precision @ shifts[:, k].T)
        return np.stack(gains)

    def compute_scores(self, z: WorkingRows) -> Array:
        """Return `compute_log_density` or, with a shared covariance, only its linear term.

        The linear term is z' Sigma^-1 mu_k - mu_k' Sigma^-1 mu_k / 2.
        """
        if isinstance(z, IncompleteRows) and self.null_log_density is not None:
            z = z.zero_filled  # sufficient for wide data, whose draws only determine the variance of the scores
        if self.n_groups > 1:
            return self.compute_log_density(z)
        if isinstance(z, IncompleteRows):
            return self.compute_log_density(z) - self.center_at_point(np.zeros(1)).compute_log_density(z)
        intercept = -(self.whitened_mean**2).sum(axis=-1) / 2
        if self.null_log_density is not None:
            intercept += (self.null_log_density - self.null_log_density.mean(axis=1, keepdims=True)).T
        return z @ self.slope.mT + intercept[:, None]
