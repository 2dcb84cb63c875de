"""The potential of the covariances, which both the sampler and the importance-sampling predictive use."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR


@dataclass(frozen=True)
class Basis:
    """An orthogonal matrix T: the product, in order, of the reflections I - 2 u u' in the unit `normals` u (r, p)."""

    normals: Array

    @classmethod
    def identity(cls, feature_count: int) -> Basis:
        """Return T = I."""
        return cls(np.zeros((0, feature_count)))

    @property
    def is_identity(self) -> bool:
        """Whether there are no reflections."""
        return not len(self.normals)

    @cached_property
    def inverse(self) -> Basis:
        """T', which maps features to coordinates in this basis."""
        return Basis(self.normals[::-1])

    @cached_property
    def matrix(self) -> Array:
        """T, (p, p)."""
        matrix = np.eye(self.normals.shape[1])
        for normal in self.normals:
            matrix -= 2 * np.outer(matrix @ normal, normal)
        return matrix

    def transform_vectors(self, vectors: Array) -> Array:
        """Return T v for each of `vectors` (..., p)."""
        return vectors if self.is_identity else vectors @ self.matrix.T

    def transform_matrices(self, matrices: Array) -> Array:
        """Return T M T' for each of `matrices` (..., p, p)."""
        return matrices if self.is_identity else self.matrix @ matrices @ self.matrix.T

    def transform_factors(self, factors: Array) -> Array:
        """Return the Cholesky factor of T L L' T' for each Cholesky factor L in `factors` (..., p, p)."""
        if self.is_identity:
            return factors
        transformed = np.linalg.qr((self.matrix @ factors).mT, mode="r").mT
        return transformed * np.sign(np.einsum("...jj->...j", transformed))[..., None, :]


@dataclass(frozen=True, kw_only=True)
class CovariancePotential:
    """The negative log posterior of G covariances, with respect to the invariant measure |Sigma|^(-(p+1)/2) dSigma.

        U_g = det_power_g / 2 log|Sigma| + tr(scatter_g Sigma^-1) / 2 + sum_j h_j((T' Sigma T)_jj)
        h_j(s) = (variance_power - tilt_gj) / 2 log s + (log s - log_variance_mean_j)^2 log_variance_precision / 2

    Attributes
    ----------
    det_power, n_obs
        (G,). `n_obs` is the row count of each covariance. It does not enter U, but sets step sizes.
    scatter
        (G, p, p), positive definite.
    variance_power, tilt, log_variance_mean, log_variance_precision
        A scalar, (G, p), (p,) and a scalar. All are 0 under an inverse-Wishart prior.
    basis
        T, or None for the identity.
    """

    det_power: Array
    scatter: Array
    n_obs: Array
    variance_power: float
    tilt: Array
    log_variance_mean: Array
    log_variance_precision: float
    basis: Basis | None = None

    @property
    def n_groups(self) -> int:
        """Return G, the number of covariances."""
        return len(self.scatter)

    @property
    def n_features(self) -> int:
        """Return p, the number of features."""
        return len(self.log_variance_mean)

    def get_basis(self) -> Basis:
        """Return T."""
        return self.basis or Basis.identity(self.n_features)

    def to_basis(self) -> CovariancePotential:
        """Return the potential of T' Sigma T."""
        return replace(self, scatter=self.get_basis().inverse.transform_matrices(self.scatter), basis=None)

    def get_variance_coefficients(self) -> Array:
        """Return the coefficients (G, 3, p) of h, in the layout of `kernels/hmc.py`."""
        rows = ((self.variance_power - self.tilt) / 2, self.log_variance_mean, self.log_variance_precision / 2)
        return np.stack(np.broadcast_arrays(*rows), axis=1)

    def compute_variance_term(self, variances: Array) -> Array:
        """Return sum_j h_j, over the last axis of `variances` (G, ..., p)."""
        from bayesda.kernels.hmc import compute_variance_potential

        groups = zip(np.log(variances), self.get_variance_coefficients(), strict=True)
        return np.array([compute_variance_potential(*group, slice(None)).sum(axis=-1) for group in groups])

    def approximate_mode_factor(self) -> Array:
        """Return Cholesky factors (G, p, p) near the mode.

        The scales are the sample sd, shrunk toward the prior with a weight of one row. In those units, with h' fixed at
        its value for a unit variance, each eigenvalue e of the scatter gives one x of Sigma by

            variance_power x^2 + det_power x = e
        """
        if self.basis is not None:
            return self.basis.transform_factors(self.to_basis().approximate_mode_factor())
        n_obs = self.n_obs[:, None]
        variance = np.einsum("gjj->gj", self.scatter) / np.maximum(n_obs, 1)
        sd = np.exp((n_obs * np.log(variance) + self.log_variance_mean) / (n_obs + 1) / 2)
        if self.variance_power:  # a tilt acts as a change of those units
            sd /= np.sqrt(1 - self.tilt / self.variance_power)
        eigenvalues, axes = np.linalg.eigh(self.scatter / sd[:, :, None] / sd[:, None, :])
        eigenvalues = np.maximum(eigenvalues, POSITIVE_FLOOR)
        linear = self.det_power[:, None]
        radical = np.sqrt(linear**2 + 4 * self.variance_power * eigenvalues)
        with np.errstate(divide="ignore", invalid="ignore"):  # each branch is stable for its sign of `linear`
            mode = np.where(
                linear > 0, 2 * eigenvalues / (radical + linear), (radical - linear) / (2 * self.variance_power)
            )
        return sd[:, :, None] * np.linalg.cholesky((axes * mode[:, None, :]) @ axes.mT)
